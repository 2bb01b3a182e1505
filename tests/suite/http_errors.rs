//! Request-level HTTP errors, which fail a record, split a batch or stop the run.

use rowferry_test_support::http::Server;

use crate::support::*;

#[test]
fn configuration_error_status_stops_run_and_fails_no_record() {
    for status in [401, 403, 404, 405, 407, 410, 415, 501, 505] {
        let fixture = HttpFixture::new(50);
        fixture.api.inject_faults(move |_| Some(Fault::Before(Response::status(status))));
        fixture.job.run().assert_exit_code(1).assert_stderr_contains(&status.to_string());
        fixture.assert_no_failed_or_unknown();
        fixture.api.clear_faults();
        fixture.assert_completes(50);
    }
}

#[test]
fn redirect_stops_run_and_is_not_followed() {
    let redirect_target = Server::start(|_| Response::status(200));
    // A server may also return 302 or 303 after processing a POST.
    for (status, unknown_count) in [(301, 0), (302, 1), (303, 1), (307, 0)] {
        let fixture = HttpFixture::new(5);
        let redirect = Response::status(status).header("Location", redirect_target.url());
        fixture.api.inject_faults(move |_| Some(Fault::Before(redirect.clone())));
        let totals = fixture.job.run().assert_exit_code(1).assert_stderr_contains("redirect").parse_totals();
        assert_eq!((totals.failed, totals.unknown), (0, unknown_count), "status {status}");
    }
    assert_eq!(redirect_target.connection_count(), 0);
}

#[test]
fn wrong_url_can_be_corrected_before_first_delivery() {
    let fixture = HttpFixture::new(5);
    fixture.job.edit("/users", "/usres");
    fixture.job.run().assert_exit_code(1).assert_stderr_contains("404");
    fixture.job.edit("/usres", "/users");
    fixture.job.run_command(&["run", "--json", "--moved"]).assert_totals(done(5));
    fixture.assert_exactly_once();
}

#[test]
fn status_404_fails_only_its_record_if_url_depends_on_record() {
    let fixture = HttpFixture::new(5);
    fixture.job.edit("/users", "/users?team={{ row.id }}");
    fixture.api.inject_faults(fault_for_user(3, Fault::Before(Response::status(404))));
    fixture.job.run().assert_totals(done(4).failed(1));
    fixture.assert_record(3, "failed", "http_404");
}

#[test]
fn retryable_status_is_retried_without_lookup() {
    for response in [425, 429].map(Response::status).into_iter().chain([Response::status(503).header("Retry-After", 0)])
    {
        let fixture = HttpFixture::new(5);
        fixture.api.inject_faults(inject_once(fault_for_user(3, Fault::Before(response))));
        fixture.assert_completes(5);
    }
}

#[test]
fn target_that_rejects_every_record_stops_run_early() {
    let fixture = HttpFixture::new(3000).with("target.concurrency = 4");
    fixture.api.inject_faults(|_| Some(Fault::Before(Response::json(400, &json!({"error": "tenant is required"})))));
    fixture.job.run().assert_exit_code(1).assert_stderr_contains("tenant is required");
    assert!(fixture.job.run_status().parse_totals().failed < 600);
}

#[test]
fn consecutive_rejections_after_success_do_not_stop_run() {
    let fixture = HttpFixture::batched(1000).with("target.concurrency = 1");
    fixture.db.execute("UPDATE users SET email = 'broken' WHERE id BETWEEN 101 AND 900");
    fixture.job.run().assert_totals(done(200).failed(800));
}

#[test]
fn rejected_atomic_batch_is_split_to_isolate_invalid_records() {
    let fixture = HttpFixture::with_format(ResponseFormat::Atomic, 256).with("target.batch = 256");
    fixture.set_invalid_emails("77, 200");
    fixture.job.run().assert_totals(done(254).failed(2));
    fixture.assert_associations_match();
    assert!(fixture.api.stats().registrations <= 40, "{:?}", fixture.api.stats());
}

#[test]
fn partly_stored_rejected_batch_is_looked_up_before_splitting() {
    let fixture = HttpFixture::batched(30).with_lookup();
    // User 20 is always in the second half of a split batch, which is not stored.
    fixture.api.inject_faults(|call| {
        let fault = if call.users.len() > 1 { Fault::Midway } else { Fault::Before };
        let ends_with_user_20 = call.users.last()?.email == format_email(20);
        ends_with_user_20.then(|| fault(Response::status(400)))
    });
    fixture.job.run().assert_totals(done(29).failed(1));
    fixture.assert_record(20, "failed", "http_400");
    fixture.assert_associations_match();
}

#[test]
fn rejected_batch_without_lookup_stops_run_and_names_settings() {
    let fixture = HttpFixture::batched(30).with("target.concurrency = 1");
    fixture.api.inject_faults(fault_for_user(15, Fault::Midway(Response::status(400))));
    fixture.job.run().assert_exit_code(1).assert_stderr_contains("atomic").assert_stderr_contains("lookup");

    fixture.job.run().assert_totals(done(20).unknown(10));
    fixture.assert_no_duplicates();
}

#[test]
fn batches_respect_max_request_bytes_and_oversized_record_fails() {
    let fixture =
        HttpFixture::batched(40).with("target.max_request_bytes = 1000\ntable.fields.note = '{{ row.note }}'");
    fixture.db.execute("UPDATE users SET note = REPEAT('x', IF(id = 17, 1000, 150))");
    fixture.job.run().assert_totals(done(39).failed(1));
    fixture.assert_record(17, "failed", "too_large");
    let stats = fixture.api.stats();
    assert!(stats.max_body_bytes <= 1000 && stats.max_batch_size > 1, "{stats:?}");
}

#[test]
fn status_413_splits_batch_and_fails_only_oversized_record() {
    let fixture = HttpFixture::batched(40).with("table.fields.note = '{{ row.note }}'");
    fixture.db.execute("UPDATE users SET note = REPEAT('x', IF(id = 17, 1000, 150))");
    fixture.api.inject_faults(|call| (call.request.body.len() > 1000).then(|| Fault::Before(Response::status(413))));
    fixture.job.run().assert_totals(done(39).failed(1));
    fixture.assert_record(17, "failed", "too_large");
    fixture.assert_associations_match();
}
