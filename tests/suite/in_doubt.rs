//! Records whose delivery is in doubt, and duplicate responses whose owner is uncertain.

use crate::support::*;

/// Responses that leave a write in doubt, each with the cause recorded in the ledger.
fn list_ambiguous_responses() -> [(Response, &'static str); 5] {
    [
        (Response::Stall, "timeout"),
        (Response::Drop, "connection_lost"),
        (Response::Raw(b"HTTP/1.1 201 Created\r\nContent-Length: 99\r\n\r\n{".into()), "connection_lost"),
        (Response::status(500), "http_500"),
        (Response::status(502), "http_502"),
    ]
}

/// Five users. The first request for user 2 gets `fault`.
fn create_fixture_with_fault(fault: Fault, duplicates: Duplicates) -> HttpFixture {
    let fixture = HttpFixture::with_config(Config { duplicates, ..Config::default() }, 5).with("target.timeout = '1s'");
    fixture.api.inject_faults(inject_once(fault_for_user(2, fault)));
    fixture
}

#[test]
fn lost_response_makes_record_unknown_and_it_is_not_resent() {
    for (response, cause) in list_ambiguous_responses() {
        let fixture = create_fixture_with_fault(Fault::After(response), Duplicates::Store);
        for command in ["run", "run", "retry"] {
            fixture.job.run_command(&[command, "--json"]).assert_totals(done(4).unknown(1));
        }
        fixture.assert_record(2, "unknown", cause);
        assert_eq!((fixture.api.stats().registrations, fixture.db.count_rows("user_guid")), (5, 4));
    }
}

#[test]
fn lookup_finds_record_after_lost_response() {
    for (response, _) in list_ambiguous_responses() {
        let fixture = create_fixture_with_fault(Fault::After(response), Duplicates::Store).with_lookup();
        fixture.assert_completes(5);
        assert_eq!(fixture.api.stats().registrations, 5);
    }
}

#[test]
fn record_absent_from_lookup_is_resent() {
    for (response, _) in list_ambiguous_responses() {
        create_fixture_with_fault(Fault::Before(response), Duplicates::Store).with_lookup().assert_completes(5);
    }
}

#[test]
fn record_in_doubt_is_resent_to_idempotent_target() {
    for fault in [Fault::Before(Response::Drop), Fault::After(Response::Drop), Fault::After(Response::status(502))] {
        let fixture = create_fixture_with_fault(fault, Duplicates::Ignore).with("target.idempotent = true");
        fixture.assert_completes(5);
        assert_eq!(fixture.api.stats().registrations, 6);
    }
}

#[test]
fn only_missing_records_of_partly_stored_batch_are_resent() {
    let fixture = HttpFixture::batched(30).with_lookup();
    fixture.api.inject_faults(inject_once(fault_for_user(15, Fault::Midway(Response::Drop))));
    fixture.assert_completes(30);
}

#[test]
fn status_429_after_storing_causes_no_duplicate_with_outcome_doubt() {
    for response_format in [ResponseFormat::Single, ResponseFormat::ByGuid] {
        let fixture = HttpFixture::with_format(response_format, 20).with_lookup();
        fixture.job.set(r#"target.reply.outcome = "{{ 'doubt' if status == 429 }}""#);
        fixture.api.inject_faults(inject_once(fault_for_user(15, Fault::After(Response::status(429)))));
        fixture.assert_completes(20);
    }
}

#[test]
fn record_in_doubt_does_not_block_other_records() {
    let fixture = HttpFixture::new(200)
        .with_lookup()
        .with("target.lookup.wait = '10m'\ntarget.concurrency = 1\nsource.chunk_rows = 10");
    fixture.api.inject_faults(inject_once(fault_for_user(2, Fault::Before(Response::Drop))));
    let mut run = fixture.job.start();
    run.wait_until("the other 199 users are stored", || fixture.api.user_count() == 199);
    assert!(fixture.api.users().iter().all(|user| user.email != format_email(2)));
}

#[test]
fn persistent_500_fails_absent_record_after_bounded_retries() {
    let fixture = HttpFixture::new(20).with_lookup().with("target.lookup.wait = '100ms'");
    fixture.api.inject_faults(fault_for_user(2, Fault::Before(Response::status(500))));
    fixture.job.run().assert_totals(done(19).failed(1));
    fixture.assert_record(2, "failed", "http_500");
    assert!(fixture.api.stats().registrations <= 19 + 11, "{:?}", fixture.api.stats());
}

#[test]
fn persistent_500_from_idempotent_target_makes_record_unknown() {
    let fixture = HttpFixture::new(20).with("target.idempotent = true");
    fixture.api.inject_faults(fault_for_user(2, Fault::Before(Response::status(500))));
    fixture.job.run().assert_totals(done(19).unknown(1));
}

#[test]
fn record_that_causes_batch_500_fails_individually() {
    let fixture = HttpFixture::batched(30).with_lookup().with("target.lookup.wait = '100ms'");
    fixture.api.inject_faults(fault_for_user(15, Fault::Before(Response::status(500))));
    fixture.job.run().assert_totals(done(29).failed(1));
    fixture.assert_associations_match();
}

/// Five users. The API already has user 2's email address under the GUID derived from `owner_name`.
fn create_fixture_with_duplicate(owner_name: &str, response_format: ResponseFormat) -> HttpFixture {
    let fixture =
        HttpFixture::with_config(Config { response_format, duplicates: Duplicates::Conflict, ..Config::default() }, 5);
    fixture.api.insert_user(&json!({"guid": derive_guid(owner_name), "email": format_email(2)}));
    fixture
}

#[test]
fn duplicate_of_foreign_record_fails_as_conflict_without_association() {
    for response_format in
        [ResponseFormat::Single, ResponseFormat::ByGuid, ResponseFormat::Coded, ResponseFormat::Atomic]
    {
        let create_fixture = || create_fixture_with_duplicate("foreign", response_format);
        for fixture in
            [create_fixture(), create_fixture().with_lookup(), create_fixture().with("target.idempotent = true")]
        {
            fixture.job.run().assert_totals(done(4).failed(1));
            fixture.assert_record(2, "failed", "conflict");
            assert_eq!(fixture.db.query_column("SELECT id FROM user_guid ORDER BY id"), ["1", "3", "4", "5"]);
        }
    }
}

#[test]
fn duplicate_is_done_if_lookup_finds_its_guid() {
    for response_format in [ResponseFormat::Single, ResponseFormat::ByGuid] {
        // An idempotent job skips the startup check for records of a lost ledger.
        create_fixture_with_duplicate("users/2", response_format)
            .with_lookup()
            .with("target.idempotent = true")
            .assert_completes(5);
    }
}

#[test]
fn duplicate_of_record_in_doubt_is_done_with_outcome_done() {
    let fixture =
        create_fixture_with_fault(Fault::After(Response::Drop), Duplicates::Conflict).with("target.idempotent = true");
    fixture.job.unset("target.reply.remote_id");
    fixture.job.set(r#"target.reply.outcome = "{{ 'done' if status == 409 }}""#);
    fixture.job.run().assert_totals(done(5));
    assert_eq!((fixture.api.user_count(), fixture.db.count_rows("user_guid")), (5, 5));
}
