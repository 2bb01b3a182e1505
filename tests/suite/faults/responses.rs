//! Responses that falsely appear to mean success or absence.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::*;

#[test]
fn unfamiliar_success_response_is_confirmed_by_lookup() {
    let replies = [
        create_html_response(200),
        Response::json(200, &json!({"ok": false})),
        Response::json(201, &json!({"id": null, "error": "quota"})),
        Response::status(204),
    ];
    for response in replies {
        let fixture = create_status_only_job(150);
        fixture
            .api
            .inject_faults(move |call| (51..=100).contains(&call.number).then(|| Fault::Before(response.clone())));
        fixture.job.run().assert_totals(done(150));
        assert_stored_once(&fixture);
    }
}

#[test]
fn persistent_html_response_stops_run_and_marks_no_record_done() {
    let fixture = create_status_only_job(200);
    fixture.api.inject_faults(|call| (call.number > 20).then(|| Fault::Before(create_html_response(200))));
    assert_eq!(
        fixture.job.run().assert_exit_code(1).assert_stderr_contains("lookup does not find").parse_totals().done,
        20
    );
    fixture.api.clear_faults();
    fixture.job.run();
    fixture.job.run_command(&["retry", "--json"]).assert_totals(done(200));
    assert_stored_once(&fixture);
}

#[test]
fn html_or_negative_response_without_lookup_makes_record_unknown() {
    for response in [create_html_response(200), Response::json(200, &json!({"ok": false}))] {
        let fixture = HttpFixture::new(10);
        fixture.job.unset("target.reply");
        fixture.api.inject_faults(fault_for_user(4, Fault::Before(response)));
        fixture.job.run().assert_totals(done(9).unknown(1));
        fixture.assert_record(4, "unknown", "bad_reply");
    }
}

/// Sends one request at a time, and has neither a lookup nor `[target.reply]`.
fn create_sequential_job(row_count: usize) -> HttpFixture {
    let fixture = HttpFixture::new(row_count).with("target.concurrency = 1");
    fixture.job.unset("target.reply");
    fixture
}

#[test]
fn status_200_with_error_member_is_in_doubt_without_lookup() {
    let responses = [
        Response::json(200, &json!({"error": "session expired"})),
        Response::json(200, &json!({"errors": [{"message": "denied"}], "data": null})),
        Response::json(200, &json!({"status": "FAILED"})),
        Response::new(200, "Please log in"),
    ];
    for response in responses {
        let fixture = create_sequential_job(10);
        fixture.api.inject_faults(fault_for_user(4, Fault::Before(response)));
        fixture.job.run().assert_totals(done(9).unknown(1));
        fixture.assert_record(4, "unknown", "bad_reply");
    }
}

#[test]
fn status_200_with_error_member_and_no_listed_failures_is_in_doubt() {
    for response in [Response::json(200, &json!({"ok": false})), Response::new(200, "Please log in")] {
        let fixture = HttpFixture::with_format(ResponseFormat::FailuresOnly, 30)
            .with("target = { concurrency = 1, reply.results = '{{ reply.results | default([]) }}' }");
        fixture.api.inject_faults(fault_for_user(14, Fault::Before(response)));
        fixture.job.run().assert_totals(done(20).unknown(10));
    }
}

#[test]
fn success_responses_with_varying_members_are_done() {
    let responses = [
        Response::json(200, &json!({"error": null, "errors": []})),
        Response::json(200, &json!({"error": 0, "errors": false, "status": "created"})),
        Response::json(201, &json!({"error": "", "errors": {}, "user": {"status": "failed"}})),
        Response::json(200, &json!([1])),
        Response::status(204),
    ];
    let fixture = create_sequential_job(10);
    fixture.api.inject_faults(move |call| Some(Fault::After(responses[call.number % responses.len()].clone())));
    fixture.job.run().assert_totals(done(10));
}

#[test]
fn outcome_overrides_error_member() {
    let fixture = create_sequential_job(10).with(r#"target.reply.outcome = "{{ 'done' if reply.error == 'none' }}""#);
    fixture.api.inject_faults(|_| Some(Fault::After(Response::json(200, &json!({"error": "none"})))));
    fixture.job.run().assert_totals(done(10));
}

#[test]
fn html_api_works_with_lookup_or_outcome() {
    let with_outcome = HttpFixture::new(10);
    with_outcome.job.unset("target.reply");
    for fixture in
        [create_status_only_job(10), with_outcome.with(r#"target.reply.outcome = "{{ 'done' if status == 200 }}""#)]
    {
        fixture.api.inject_faults(|_| Some(Fault::After(create_html_response(200))));
        fixture.job.run().assert_totals(done(10));
        assert_stored_once(&fixture);
    }
}

/// The API returns 202 for every batch, but does not store the batch that contains user 13.
fn create_asynchronous_job() -> HttpFixture {
    let fixture = HttpFixture::with_format(ResponseFormat::Atomic, 40);
    let accepted = Response::json(202, &json!({"task": 1}));
    let invalid_email = format_email(13);
    fixture.api.inject_faults(move |call| match call.users.iter().any(|user| user.email == invalid_email) {
        true => Some(Fault::Before(accepted.clone())),
        false => Some(Fault::After(accepted.clone())),
    });
    fixture
}

#[test]
fn status_202_is_confirmed_by_lookup_for_each_record() {
    let fixture = create_asynchronous_job().with_lookup();
    fixture.job.run().assert_totals(done(39).failed(1));
    fixture.assert_record(13, "failed", "http_202");
    assert_eq!(fixture.api.user_count(), 39);
    fixture.assert_associations_match();
}

#[test]
fn status_202_without_lookup_stops_run_unless_outcome_accepts_it() {
    let fixture = create_asynchronous_job();
    assert_eq!(
        fixture
            .job
            .run()
            .assert_exit_code(1)
            .assert_stderr_contains("202")
            .assert_stderr_contains("outcome")
            .parse_totals()
            .done,
        0
    );
    let fixture = create_asynchronous_job().with(r#"target.reply.outcome = "{{ 'done' if status == 202 }}""#);
    fixture.job.run().assert_totals(done(40));
}

#[test]
fn api_that_stores_nothing_stops_every_run_with_no_record_done() {
    let fixture = create_status_only_job(100);
    fixture.api.inject_faults(|_| Some(Fault::Before(Response::json(201, &json!({})))));
    for _ in 0..3 {
        assert_eq!(fixture.job.run().assert_exit_code(1).assert_stderr_contains("lookup").parse_totals().done, 0);
    }
    fixture.api.clear_faults();
    fixture.job.run().assert_totals(done(100));
    assert_stored_once(&fixture);
}

#[test]
fn only_record_in_doubt_is_unknown_if_lookup_is_broken() {
    let fixture = HttpFixture::new(1).with_lookup();
    fixture.api.inject_faults(inject_once(fault_for_user(1, Fault::After(Response::Drop))));
    fixture.api.inject_lookup_faults(|_| Some(Response::json(200, &json!({"total": 0, "users": []}))));
    fixture.job.run().assert_totals(done(0).unknown(1));
    assert_eq!(fixture.api.user_count(), 1);
}

/// After the first `start` lookups, replaces a random quarter of the lookup responses with `response`.
fn inject_random_lookup_faults(fixture: &HttpFixture, start: usize, response: Response) {
    let count = AtomicUsize::new(0);
    let random = parking_lot::Mutex::new(fastrand::Rng::with_seed(7));
    fixture.api.inject_lookup_faults(move |_| {
        (count.fetch_add(1, Ordering::SeqCst) >= start && random.lock().u8(..4) == 0).then(|| response.clone())
    });
}

#[test]
fn gateway_404_is_not_treated_as_absent() {
    for response in [create_html_response(404), Response::json(404, &json!({"message": "no route"}))] {
        let fixture = HttpFixture::batched(100).with_lookup();
        fixture.api.inject_faults(|call| (4..=9).contains(&call.number).then_some(Fault::After(Response::Drop)));
        inject_random_lookup_faults(&fixture, 12, response);
        fixture.assert_completes(100);
    }
}

#[test]
fn gateway_404_during_repair_causes_no_duplicate() {
    let fixture = HttpFixture::batched(150).with_lookup();
    fixture.assert_completes(150);
    inject_random_lookup_faults(&fixture, 12, create_html_response(404));
    assert_eq!(fixture.job.run_command(&["verify", "--json", "--repair", "--wait", "0"]).parse_json()["missing"], 0);
    fixture.assert_exactly_once();
}

#[test]
fn temporarily_empty_lookup_causes_no_duplicate() {
    let fixture = HttpFixture::batched(60).with_lookup().with("target = { concurrency = 1, lookup.wait = '2s' }");
    fixture.job.run_command(&["run", "--limit", "50"]).assert_exit_code(0);
    let outage_start = std::sync::Arc::new(std::sync::OnceLock::new());
    let start = std::sync::Arc::clone(&outage_start);
    fixture
        .api
        .inject_faults(move |_| start.set(std::time::Instant::now()).ok().map(|()| Fault::After(Response::Drop)));
    fixture.api.inject_lookup_faults(move |_| {
        let is_down = outage_start.get().is_some_and(|start| start.elapsed() < millis(2500));
        is_down.then(|| Response::json(200, &json!({"total": 0, "users": []})))
    });
    fixture.job.run();
    fixture.assert_no_duplicates();
    fixture.assert_completes(60);
}

#[test]
fn status_303_or_408_after_storing_is_in_doubt() {
    for status in [303, 408] {
        let fixture = HttpFixture::new(10).with_lookup();
        fixture.api.inject_faults(inject_once(fault_for_user(4, Fault::After(Response::status(status)))));
        fixture.assert_completes(10);
    }
    let fixture = HttpFixture::new(10).with_lookup();
    fixture.api.inject_faults(inject_once(fault_for_user(4, Fault::After(Response::status(307)))));
    fixture.job.run().assert_exit_code(1).assert_stderr_contains("redirect");
    fixture.assert_completes(10);
}

fn create_idempotent_job(fixture: HttpFixture) -> HttpFixture {
    fixture.job.unset("target.reply.remote_id");
    fixture.with("target.idempotent = true")
}

#[test]
fn foreign_duplicate_in_idempotent_batch_is_unknown() {
    let fixture = create_idempotent_job(HttpFixture::batched(8).with("target.batch = 4"));
    fixture.api.inject_faults(fault_for_user(3, Fault::Before(Response::status(409))));
    fixture.job.run().assert_totals(done(7).unknown(1));
    fixture.assert_record(3, "unknown", "conflict");
    assert_eq!(fixture.db.count_rows("user_guid WHERE id = 3"), 0);
}

#[test]
fn duplicate_response_after_timeout_is_unknown() {
    let fixture = create_idempotent_job(HttpFixture::new(10).with("target.timeout = '300ms'"));
    let first_try = inject_once(fault_for_user(5, Fault::Before(Response::Stall)));
    let later_tries = fault_for_user(5, Fault::Before(Response::status(409)));
    fixture.api.inject_faults(move |call| first_try(call).or_else(|| later_tries(call)));
    fixture.job.run().assert_totals(done(9).unknown(1));
}

#[test]
fn missing_failure_list_is_invalid_unless_expression_has_default() {
    let fixture =
        HttpFixture::with_format(ResponseFormat::FailuresOnly, 10).with("target.reply.results = '{{ reply.erors }}'");
    fixture.set_invalid_emails("3");
    fixture.job.run().assert_totals(done(0).unknown(10)).assert_stdout_contains("default");

    let fixture = HttpFixture::with_format(ResponseFormat::FailuresOnly, 10)
        .with("target.reply.results = '{{ reply.errors | default([]) }}'");
    fixture.job.run().assert_totals(done(10));
}

#[test]
fn stop_result_stops_run_although_other_results_are_missing() {
    for response_format in [ResponseFormat::Positional, ResponseFormat::ByIndex] {
        let fixture = HttpFixture::with_format(response_format, 30).with("target = { batch = 3, concurrency = 1 }");
        fixture.job.set(r#"target.reply.outcome = "{{ 'stop' if result.status == 402 }}""#);
        let response =
            Response::json(200, &json!({"results": [{"index": 0, "status": 402, "error": "out of credit"}]}));
        fixture.api.inject_faults(move |call| (call.number == 2).then(|| Fault::Before(response.clone())));
        fixture.job.run().assert_exit_code(1).assert_stderr_contains("out of credit");
        assert_eq!(fixture.api.stats().registrations, 2);
    }
}
