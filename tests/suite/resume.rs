//! Resuming after kills at points that expose checkpoint bugs.

use crate::association::has_guid_index;
use crate::support::cases::Case;
use crate::support::*;

/// Neither stores nor responds to requests whose user ids all satisfy `should_stall`.
fn stall_requests(fixture: &HttpFixture, should_stall: fn(usize) -> bool) {
    let emails: Vec<_> = (1..=10).filter(|&id| should_stall(id)).map(format_email).collect();
    fixture.api.inject_faults(move |call| {
        call.users.iter().all(|user| emails.contains(&user.email)).then_some(Fault::Before(Response::Stall))
    });
}

#[test]
fn finished_later_chunk_does_not_hide_unfinished_earlier_chunk() {
    let fixture = HttpFixture::new(6).with_lookup().with("source.chunk_rows = 2\ntarget.concurrency = 4");
    stall_requests(&fixture, |id| id == 3 || id == 4);
    let mut run = fixture.job.start();
    run.wait_until("the other four users have association rows", || {
        fixture.api.user_count() == 4 && fixture.db.count_rows("user_guid") == 4
    });
    run.kill();

    fixture.api.clear_faults();
    fixture.assert_completes(6);
}

#[test]
fn unfinished_source_resumes_without_resending_finished_source() {
    let fixture = HttpFixture::new(0).with_lookup();
    let other = HttpFixture::new(0);
    add_users(&fixture.db, [1, 3, 5, 7]);
    add_users(&other.db, [2, 4, 6, 8]);
    fixture.job.unset("source.url");
    fixture.job.set(&format!(
        "source.urls = {{ a = '{}', b = '{}' }}\ntarget.concurrency = 4",
        fixture.db.url(),
        other.db.url()
    ));
    stall_requests(&fixture, |id| id == 5 || id == 7);
    let mut run = fixture.job.start();
    run.wait_until("the other six users are stored", || fixture.api.user_count() == 6);
    run.kill();

    fixture.api.clear_faults();
    fixture.job.run().assert_totals(done(8));
    assert_eq!(
        sorted(fixture.api.users().into_iter().map(|user| user.email)),
        Vec::from_iter((1..=8).map(format_email))
    );
    assert_eq!((fixture.db.count_rows("user_guid"), other.db.count_rows("user_guid")), (4, 4));
}

#[test]
fn user_stored_just_before_kill_keeps_guid_and_remote_id() {
    let fixture = HttpFixture::new(3).with_lookup().with("target.concurrency = 1");
    assert!(fixture.job.run_crashing_at("sent:2").was_killed());
    assert_eq!(fixture.api.user_count(), 2);
    fixture.assert_completes(3);
}

#[test]
fn user_in_flight_at_kill_is_unknown_without_lookup() {
    let fixture = HttpFixture::new(1);
    assert!(fixture.job.run_crashing_at("sent:1").was_killed());
    fixture.job.run().assert_totals(done(0).unknown(1));
    fixture.assert_record(1, "unknown", "interrupted");
    assert_eq!(fixture.api.user_count(), 1);
}

#[test]
fn row_deleted_after_delivery_still_gets_association() {
    for failpoint in ["sent:1", "recorded:1"] {
        let fixture = HttpFixture::batched(5).with_lookup();
        assert!(fixture.job.run_crashing_at(failpoint).was_killed());
        fixture.db.execute("DELETE FROM users WHERE id = 3");
        fixture.job.run().assert_totals(done(5));
        fixture.assert_associations_match();
    }
}

#[test]
fn row_deleted_while_in_doubt_is_skipped_if_absent_and_unknown_without_lookup() {
    for (fixture, state) in [(HttpFixture::batched(15).with_lookup(), "skipped"), (HttpFixture::batched(15), "unknown")]
    {
        assert!(fixture.job.run_crashing_at("gated:1").was_killed());
        fixture.db.execute("DELETE FROM users WHERE id = 3");
        assert_eq!(fixture.job.run().parse_totals().pending, 0);
        assert_eq!(fixture.query_record(3)["state"], state);
    }
}

#[test]
fn guid_index_is_created_by_next_run_after_kill() {
    let fixture = HttpFixture::new(5);
    assert!(fixture.job.run_crashing_at("indexing:1").was_killed());
    assert!(!has_guid_index(&fixture));
    fixture.assert_completes(5);
    assert!(has_guid_index(&fixture));
}

#[test]
fn ambiguous_binary_keys_resume_after_kill_at_each_key() {
    let case = Case::load_all("keys").into_iter().find(|case| case.name.contains("lookalike-bytes")).unwrap();
    for send_number in 1..=7 {
        let fixture = HttpFixture::from_parts(case.load(mysql::mariadb()), Api::start(Config::default())).with_lookup();
        fixture.job.unset("table.fields.email");
        fixture.job.set("table.name = 't'\nsource.chunk_rows = 1\ntarget.concurrency = 1");
        assert!(fixture.job.run_crashing_at(&format!("sent:{send_number}")).was_killed());
        fixture.job.run().assert_totals(done(7));
        fixture.assert_associations_match();
        assert_eq!(fixture.db.count_rows("t JOIN user_guid USING (tag)"), 7);
    }
}

#[test]
fn run_stops_at_initial_max_key_and_next_run_finds_late_commits() {
    let fixture = HttpFixture::new(49).with("source.chunk_rows = 2\ntarget.concurrency = 1");
    let uncommitted_session = fixture.db.open_session();
    uncommitted_session.execute(&format!("BEGIN; INSERT INTO users (id, email) VALUES (50, '{}')", format_email(50)));
    add_users(&fixture.db, [51]);

    let (run, latch) = fixture.start_and_block(1);
    add_users(&fixture.db, 52..=60);
    latch.open();
    run.wait().assert_totals(done(50));

    uncommitted_session.execute("COMMIT");
    fixture.assert_completes(60);
}
