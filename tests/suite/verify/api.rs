//! `verify` with an HTTP target and an association table.

use super::*;

fn create_completed_fixture(user_count: usize) -> HttpFixture {
    let fixture = HttpFixture::batched(user_count).with_lookup();
    fixture.assert_completes(user_count);
    fixture
}

#[test]
fn repair_registers_lost_users_once() {
    let fixture = create_completed_fixture(60);
    assert_eq!(get_counts(&run_verify(&fixture.job, &[], 0)), [60, 0, 0, 0]);
    [7, 41].into_iter().for_each(|id| fixture.api.delete_user(&derive_guid(&format!("users/{id}"))));
    assert_eq!(list_differences(&run_verify(&fixture.job, &[], 4)), ["missing 41", "missing 7"]);
    assert_eq!(run_verify(&fixture.job, &["--repair"], 0)["repaired"], 2);
    fixture.assert_exactly_once();
}

#[test]
fn killed_repair_is_completed_by_next_run() {
    for failpoint in ["read", "sent", "recorded"] {
        let fixture = create_completed_fixture(12);
        fixture.api.delete_user(&derive_guid("users/3"));
        let mut command = fixture.job.build_command(&["verify", "--repair", "--wait=0"]);
        let output = ChildProcess::spawn(command.env("ROWFERRY_CRASH_AT", failpoint)).wait();
        assert!(output.was_killed());
        fixture.assert_completes(12);
    }
}

#[test]
fn repair_restores_association_rows_and_deletes_none() {
    let fixture = create_completed_fixture(20);
    fixture.db.execute(
        "DELETE FROM user_guid WHERE id = 2; UPDATE user_guid SET guid = UUID() WHERE id = 3;
         UPDATE user_guid SET remote_id = 'wrong' WHERE id = 4; DELETE FROM users WHERE id = 5",
    );
    assert_eq!(
        list_differences(&run_verify(&fixture.job, &[], 4)),
        ["different 3 guid", "different 4 remote_id", "extra 5", "missing 2"]
    );
    let request_count = fixture.api.stats().registrations;
    assert_eq!(list_differences(&run_verify(&fixture.job, &["--repair"], 4)), ["extra 5"]);
    assert_eq!(fixture.api.stats().registrations, request_count);
    fixture.assert_associations_match();
    fixture.db.execute("DROP TABLE user_guid");
    assert_eq!(get_counts(&run_verify(&fixture.job, &["--repair"], 4)), [19, 0, 1, 0]);
    fixture.assert_associations_match();
}

#[test]
fn unchecked_records_are_reported_and_not_counted_as_matching() {
    let fixture = HttpFixture::batched(15);
    fixture.assert_completes(15);
    fixture
        .job
        .run_command(&["verify"])
        .assert_exit_code(1)
        .assert_stdout_contains("0 of 15 records were checked: the job has no `[target.lookup]`");
    add_users(&fixture.db, [16]);
    fixture.db.execute("DELETE FROM user_guid WHERE id = 1");
    let report = run_verify(&fixture.job, &[], 4);
    assert_eq!((get_counts(&report), &report["unchecked"]), ([0, 2, 0, 0], &json!(16)));
    assert_eq!(get_counts(&run_verify(&fixture.job, &["--repair"], 1)), [0, 0, 0, 0]);
    fixture.assert_exactly_once();
}

#[test]
fn lookup_that_finds_no_record_prevents_repair() {
    let fixture = create_completed_fixture(12);
    fixture.api.inject_lookup_faults(|_| Some(Response::status(404)));
    fixture
        .job
        .run_command(&["verify", "--repair", "--wait=0"])
        .assert_exit_code(1)
        .assert_stderr_contains("finds none of the delivered records");
    fixture.api.clear_faults();
    fixture.assert_completes(12);
}

#[test]
fn throttled_or_failed_lookup_is_retried() {
    let fixture = create_completed_fixture(30);
    let calls = std::sync::atomic::AtomicUsize::new(0);
    fixture.api.inject_lookup_faults(move |_| match calls.fetch_add(1, std::sync::atomic::Ordering::SeqCst) {
        5..9 => Some(Response::status(429)),
        15..18 => Some(Response::status(502)),
        _ => None,
    });
    assert_eq!(get_counts(&run_verify(&fixture.job, &[], 0)), [30, 0, 0, 0]);
}

#[test]
fn records_acknowledged_but_not_stored_are_detected() {
    let fixture = HttpFixture::with_format(ResponseFormat::Atomic, 3);
    fixture.api.inject_faults(|_| Some(Fault::Before(Response::status(200))));
    fixture.job.run().assert_totals(done(3));
    let fixture = fixture.with_lookup();
    fixture.api.insert_user(&json!({ "guid": derive_guid("users/1") }));
    assert_eq!(list_differences(&run_verify(&fixture.job, &[], 4)), ["missing 2", "missing 3"]);
    fixture.api.clear_faults();
    run_verify(&fixture.job, &["--repair"], 0);
    fixture.assert_no_duplicates();
    assert_eq!(fixture.api.user_count(), 3);
}

#[test]
fn adopted_guids_are_used_for_verification() {
    let fixture = create_completed_fixture(3);
    let foreign = "0e5f1b0c-7c55-4d7e-9f57-3f1d6a1c2b3d";
    fixture.api.delete_user(&derive_guid("users/2"));
    fixture.api.insert_user(&json!({ "guid": foreign, "email": format_email(2) }));
    let id = fixture.api.users().pop().unwrap().id;
    fixture.db.execute(&format!("UPDATE user_guid SET guid = '{foreign}', remote_id = '{id}' WHERE id = 2"));
    fixture.job.run_command(&["reset", "--yes"]).assert_exit_code(0);
    fixture.job.run_command(&["run", "--adopt"]).assert_exit_code(0);
    fixture.db.execute("DELETE FROM user_guid WHERE id = 2");
    assert_eq!(get_counts(&run_verify(&fixture.job, &["--repair"], 0)), [3, 0, 0, 0]);
    assert_eq!(fixture.db.query_value("SELECT guid FROM user_guid WHERE id = 2"), foreign);
}
