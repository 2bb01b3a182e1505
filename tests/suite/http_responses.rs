//! Parsing of per-record results, and handling of invalid responses.

use crate::support::*;

const RESPONSE_FORMATS: [ResponseFormat; 8] = [
    ResponseFormat::Single,
    ResponseFormat::Positional,
    ResponseFormat::ByGuid,
    ResponseFormat::ByIndex,
    ResponseFormat::ByEmail,
    ResponseFormat::Coded,
    ResponseFormat::FailuresOnly,
    ResponseFormat::Atomic,
];

#[test]
fn every_response_format_separates_failed_from_done_records() {
    for response_format in RESPONSE_FORMATS {
        println!("{response_format:?}");
        let fixture = HttpFixture::with_format(response_format, 25);
        fixture.set_invalid_emails("1, 12, 13, 25");
        fixture.job.run().assert_totals(done(21).failed(4));
        fixture.assert_associations_match();
        assert_eq!(fixture.db.count_rows("user_guid WHERE id IN (1, 12, 13, 25)"), 0);

        let has_no_status = matches!(response_format, ResponseFormat::Coded | ResponseFormat::FailuresOnly);
        fixture.assert_record(12, "failed", if has_no_status { "rejected" } else { "http_400" });
        assert!(fixture.query_record(12)["message"].as_str().unwrap().contains("broken12 is not an email address"));
    }
}

#[test]
fn results_with_record_identifier_match_in_any_order() {
    for response_format in [ResponseFormat::ByGuid, ResponseFormat::ByIndex, ResponseFormat::ByEmail] {
        let fixture = HttpFixture::with_format(response_format, 50);
        fixture.api.inject_faults(|call| Some(Fault::Shuffle(call.number as u64)));
        fixture.assert_completes(50);
    }
}

#[test]
fn incomplete_result_list_is_not_matched_by_position() {
    let fixture = HttpFixture::with_format(ResponseFormat::Positional, 30);
    fixture.api.inject_faults(fault_for_user(15, Fault::OmitFirstResult));
    fixture.job.run().assert_totals(done(20).unknown(10));
    fixture.assert_record(15, "unknown", "bad_reply");
    assert_eq!(fixture.db.count_rows("user_guid WHERE id BETWEEN 11 AND 20"), 0);
}

#[test]
fn incomplete_result_list_is_resolved_by_lookup() {
    for response_format in [ResponseFormat::Positional, ResponseFormat::ByGuid] {
        let fixture = HttpFixture::with_format(response_format, 30).with_lookup();
        fixture.api.inject_faults(fault_for_user(15, Fault::OmitFirstResult));
        fixture.assert_completes(30);
    }
}

/// Responses with status 200 that contain no result for the batch.
fn list_responses_without_results() -> Vec<Response> {
    let unrelated_result = json!({"guid": derive_guid("nobody"), "status": 201, "id": "x"});
    vec![
        Response::status(200),
        Response::new(200, "<html>Welcome</html>"),
        Response::json(200, &json!({"ok": true})),
        Response::json(200, &json!({"results": []})),
        Response::json(200, &json!({"results": vec![unrelated_result; 10]})),
        Response::new(200, "[".repeat(100_000)),
    ]
}

#[test]
fn status_200_without_matching_results_makes_batch_unknown() {
    for response in list_responses_without_results() {
        let fixture = HttpFixture::batched(30);
        fixture.api.inject_faults(fault_for_user(15, Fault::Before(response)));
        fixture.job.run().assert_totals(done(20).unknown(10));
        fixture.assert_associations_match();
    }
}

#[test]
fn status_200_that_stored_nothing_is_detected_by_lookup() {
    let fixture = HttpFixture::batched(30).with_lookup();
    fixture
        .api
        .inject_faults(inject_once(fault_for_user(15, Fault::Before(Response::json(200, &json!({"results": []}))))));
    fixture.assert_completes(30);
}

#[test]
fn missing_failure_list_makes_batch_unknown() {
    let fixture = HttpFixture::with_format(ResponseFormat::FailuresOnly, 30);
    fixture.api.inject_faults(fault_for_user(15, Fault::Before(Response::new(200, "<html>Sign in</html>"))));
    fixture.job.run().assert_totals(done(20).unknown(10));
}

#[test]
fn repeated_invalid_responses_stop_run() {
    let fixture = HttpFixture::batched(1000).with("target.concurrency = 1");
    fixture.api.inject_faults(|_| Some(Fault::After(Response::json(200, &json!({"items": []})))));
    fixture.job.run().assert_exit_code(1);
    let totals = fixture.job.run_status().parse_totals();
    assert!(totals.unknown <= 40 && totals.failed + totals.done == 0, "{totals:?}");
    assert_eq!(fixture.api.user_count(), totals.unknown);
}

#[test]
fn success_without_remote_id_is_in_doubt() {
    let fixture = HttpFixture::new(5);
    fixture.api.inject_faults(fault_for_user(3, Fault::After(Response::json(201, &json!({})))));
    fixture.job.run().assert_totals(done(4).unknown(1));
    fixture.assert_record(3, "unknown", "bad_reply");
}

#[test]
fn remote_id_keeps_all_digits_and_can_come_from_header() {
    let response = Response::new(201, r#"{"id": 18446744073709551617}"#).header("Location", "/users/77");
    for (expression, id) in [("result.id", "18446744073709551617"), ("headers.location", "/users/77")] {
        let fixture = HttpFixture::new(1).with(&format!("target.reply.remote_id = '{{{{ {expression} }}}}'"));
        fixture.api.inject_faults(fault_for_user(1, Fault::After(response.clone())));
        fixture.job.run().assert_totals(done(1));
        assert_eq!(fixture.db.query_value("SELECT remote_id FROM user_guid"), id);
    }
}

#[test]
fn results_are_parsed_from_4xx_response() {
    let fixture = HttpFixture::with_format(ResponseFormat::Positional, 2);
    let results = json!({"results": [{"status": 201, "id": "a"}, {"status": 422, "error": "too young"}]});
    fixture.api.inject_faults(move |_| Some(Fault::Midway(Response::json(400, &results))));
    fixture.job.run().assert_totals(done(1).failed(1));
    fixture.assert_record(2, "failed", "http_422");
    assert_eq!(fixture.api.stats().registrations, 1);
}

#[test]
fn only_record_with_429_result_is_resent() {
    let fixture = HttpFixture::with_format(ResponseFormat::Positional, 2);
    let results = json!({"results": [{"status": 201, "id": "u-1"}, {"status": 429}]});
    fixture.api.inject_faults(inject_once(move |_| Some(Fault::Midway(Response::json(200, &results)))));
    fixture.assert_completes(2);
}

#[test]
fn long_message_is_truncated_to_512_bytes_at_character_boundary() {
    let fixture = HttpFixture::new(2);
    fixture.api.inject_faults(fault_for_user(
        2,
        Fault::Before(Response::json(400, &json!({"error": format!("x{}", "é".repeat(900))}))),
    ));
    fixture.job.run().assert_totals(done(1).failed(1));
    let message = fixture.query_record(2)["message"].as_str().unwrap().to_owned();
    assert!(message.len() <= 512 && message.starts_with("xéé") && !message.contains('\u{fffd}'), "{message}");
}

/// Five users. The first request for user 3 gets a 400 that the job maps to `outcome`.
fn create_outcome_fixture(outcome: &str) -> HttpFixture {
    let fixture = HttpFixture::new(5).with("target.reply.outcome = '{{ result.verdict }}'");
    fixture.api.inject_faults(inject_once(fault_for_user(
        3,
        Fault::Before(Response::json(400, &json!({"verdict": outcome, "id": "x"}))),
    )));
    fixture
}

#[test]
fn outcome_overrides_status() {
    create_outcome_fixture("done").job.run().assert_totals(done(5));
    create_outcome_fixture("retry").assert_completes(5);
    create_outcome_fixture("doubt").job.run().assert_totals(done(4).unknown(1));
    for (outcome, cause) in [("reject", "http_400"), ("duplicate", "conflict")] {
        let fixture = create_outcome_fixture(outcome);
        fixture.job.run().assert_totals(done(4).failed(1));
        fixture.assert_record(3, "failed", cause);
    }
}

#[test]
fn stop_outcome_stops_run_resumably() {
    let fixture = create_outcome_fixture("stop");
    fixture.job.run().assert_exit_code(1);
    fixture.assert_completes(5);
}

#[test]
fn catch_all_outcome_does_not_apply_to_outage_responses() {
    for outcome in ["{{ 'done' }}", "{{ 'done' if status == 201 else 'reject' }}"] {
        for status in [429, 502] {
            let fixture = HttpFixture::new(5).with_lookup().with(&format!("target.reply.outcome = \"{outcome}\""));
            fixture.api.inject_faults(inject_once(fault_for_user(
                3,
                Fault::Before(Response::json(status, &json!({"id": "x"}))),
            )));
            fixture.assert_completes(5);
        }
    }
}
