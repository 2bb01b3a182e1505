//! `retry` and `resolve`.

use crate::inspect::create_mixed_state_fixture;
use crate::support::*;

#[test]
fn retry_sends_corrected_rows_with_same_guids() {
    let fixture = HttpFixture::batched(50).with("source.chunk_rows = 7");
    fixture.set_invalid_emails("1, 20, 21, 50");
    fixture.job.run().assert_totals(done(46).failed(4));
    fixture.job.run_command(&["retry", "--json"]).assert_totals(done(46).failed(4));

    fixture.restore_emails();
    fixture.job.run_command(&["retry", "--json"]).assert_totals(done(50));
    fixture.assert_exactly_once();
    assert_eq!(fixture.query_record(20)["cause"], Value::Null);
}

#[test]
fn retry_uses_changed_fields_and_ignores_new_rows() {
    let fixture = HttpFixture::new(3);
    fixture.set_invalid_emails("2");
    fixture.job.run().assert_totals(done(2).failed(1));
    add_users(&fixture.db, [4]);
    fixture.job.set("table.fields.email = '{{ row.email }}@example.test'");
    fixture.job.run_command(&["retry", "--json"]).assert_totals(done(3));
    assert_eq!(fixture.api.users()[2].email, "broken2@example.test");
}

#[test]
fn retry_filters_by_cause() {
    let fixture = HttpFixture::new(5);
    fixture.set_invalid_emails("2");
    fixture.api.inject_faults(inject_once(fault_for_user(4, Fault::Before(Response::status(422)))));
    fixture.job.run().assert_totals(done(3).failed(2));
    fixture.restore_emails();
    fixture.job.run_command(&["retry", "--json", "--cause", "http_422"]).assert_totals(done(4).failed(1));
    fixture.assert_record(2, "failed", "http_400");
}

#[test]
fn retry_skips_failed_row_that_was_deleted() {
    let fixture = HttpFixture::new(3);
    fixture.set_invalid_emails("2");
    fixture.job.run().assert_totals(done(2).failed(1));
    fixture.db.execute("DELETE FROM users WHERE id = 2");
    fixture.job.run_command(&["retry", "--json"]).assert_totals(done(2).skipped(1));
    fixture.assert_record(2, "skipped", "row_gone");
}

#[test]
fn killed_retry_causes_no_duplicate() {
    let fixture = HttpFixture::batched(30).with_lookup();
    fixture.set_invalid_emails("5, 6, 25");
    fixture.job.run().assert_totals(done(27).failed(3));
    fixture.restore_emails();
    assert!(
        ChildProcess::spawn(fixture.job.build_command(&["retry"]).env("ROWFERRY_CRASH_AT", "sent:1"))
            .wait()
            .was_killed()
    );
    fixture.job.run_command(&["retry", "--json"]).assert_totals(done(30));
    fixture.assert_exactly_once();
}

/// Users 1 to 4, of whom 2 and 3 are unknown. The API stored user 2 only.
fn create_fixture_with_unknowns() -> HttpFixture {
    let fixture = HttpFixture::new(4);
    let stored = fault_for_user(2, Fault::After(Response::Drop));
    let absent = fault_for_user(3, Fault::Before(Response::Drop));
    fixture.api.inject_faults(move |call| stored(call).or_else(|| absent(call)));
    fixture.job.run().assert_totals(done(2).unknown(2));
    fixture.api.clear_faults();
    fixture
}

#[test]
fn unknown_records_are_looked_up_before_retry() {
    let fixture = create_fixture_with_unknowns().with_lookup();
    fixture.job.run_command(&["retry", "--json", "--unknown"]).assert_totals(done(4));
    fixture.assert_exactly_once();
}

#[test]
fn unknown_records_can_be_resolved_manually_without_lookup() {
    let fixture = create_fixture_with_unknowns();
    let id = fixture.api.users().into_iter().find(|user| user.email == format_email(2)).unwrap().id;
    let resolved = fixture.job.run_command(&["resolve", "--json", "--as", "done", "--key", "2", "--remote-id", &id]);
    assert_eq!(resolved.parse_totals(), done(3).unknown(1));
    fixture.job.run_command(&["retry", "--json", "--unknown"]).assert_totals(done(4));
    fixture.assert_exactly_once();
}

#[test]
fn record_resolved_as_skipped_is_not_sent() {
    let fixture = create_mixed_state_fixture();
    fixture.job.write("skip.csv", "key\n2\n5\n");
    assert_eq!(
        fixture.job.run_command(&["resolve", "--json", "--as", "skipped", "--from", "skip.csv"]).parse_totals(),
        done(3).failed(1).skipped(2)
    );
    fixture.assert_record(2, "skipped", "operator");

    fixture.restore_emails();
    fixture.job.run_command(&["retry", "--json", "--unknown"]).assert_totals(done(4).skipped(2));
    fixture.job.run().assert_totals(done(4).skipped(2));
    assert_eq!(fixture.api.user_count(), 5);
}

#[test]
fn resolve_as_done_requires_remote_id_and_accepts_it_from_csv() {
    let fixture = create_mixed_state_fixture();
    fixture
        .job
        .run_command(&["resolve", "--as", "done", "--key", "5"])
        .assert_exit_code(2)
        .assert_stderr_contains("remote");
    fixture.job.write("found.csv", "key,remote_id\n5,found-5\n2,found-2\n");
    assert_eq!(
        fixture.job.run_command(&["resolve", "--json", "--as", "done", "--from", "found.csv"]).parse_totals(),
        done(5).failed(1)
    );
    assert_eq!(
        fixture.db.query_column("SELECT remote_id FROM user_guid WHERE id IN (2, 5) ORDER BY id"),
        ["found-2", "found-5"]
    );
}

#[test]
fn done_record_cannot_be_resolved_or_retried() {
    let fixture = create_mixed_state_fixture();
    fixture.job.write("done.csv", "key\n1\n");
    fixture.job.run_command(&["resolve", "--as", "skipped", "--key", "1"]);
    fixture.job.run_command(&["retry", "--from", "done.csv"]);
    assert_eq!(fixture.query_record(1)["state"], "done");
    fixture.assert_no_duplicates();
}

#[test]
fn records_skipped_by_pipe_are_retried_only_by_cause() {
    let fixture = HttpFixture::new(4).with("table.pipe = ['python3', 'child.py']\nsource.chunk_rows = 2");
    write_child_script(&fixture.job);
    fixture.db.execute(r#"UPDATE users SET note = '{"skip": "draft"}' WHERE id > 1"#);
    fixture.job.run().assert_totals(done(1).skipped(3));
    fixture.job.run_command(&["resolve", "--as", "skipped", "--key", "4"]).assert_exit_code(0);
    fixture.db.execute("UPDATE users SET note = NULL WHERE id IN (2, 4)");

    fixture.job.run_command(&["retry", "--json"]).assert_totals(done(1).skipped(3));
    fixture.job.run_command(&["retry", "--json", "--cause", "operator"]).assert_totals(done(1).skipped(3));
    fixture.job.run_command(&["retry", "--json", "--cause", "pipe_skip"]).assert_totals(done(2).skipped(2));
    assert_eq!(query_causes(&fixture.job, "skipped"), ["3 pipe_skip", "4 operator"]);
    assert_eq!(sorted(fixture.api.users().into_iter().map(|user| user.email)), [1, 2].map(format_email));
}
