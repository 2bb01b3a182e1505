//! HTTP lookups: request forms, visibility lag and validation.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;

use rowferry_test_support::http::Server;

use crate::support::*;

/// Ten users with a lookup. The API stores user 5 and drops the response.
fn create_lost_response_fixture(config: Config) -> HttpFixture {
    let fixture = HttpFixture::with_config(config, 10).with_lookup();
    fixture.api.inject_faults(inject_once(fault_for_user(5, Fault::After(Response::Drop))));
    fixture
}

fn build_lookup_response(ids: &[&str]) -> Response {
    Response::json(200, &json!({"total": ids.len(), "users": Vec::from_iter(ids.iter().map(|id| json!({"id": id})))}))
}

#[test]
fn lookup_with_post_body_finds_record() {
    let fixture = create_lost_response_fixture(Config::default());
    fixture
        .job
        .set(&format!("target.lookup = {{ url = '{}/search', body.guid = '{{{{ guid }}}}' }}", fixture.api.url()));
    fixture.assert_completes(10);
}

#[test]
fn lookup_404_means_absent() {
    let fixture = HttpFixture::new(10).with_lookup();
    fixture.job.edit("/users?guid=", "/users/");
    fixture.job.set("target.lookup = { found = '{{ reply.id is defined }}', remote_id = '{{ reply.id }}' }");
    let stored = inject_once(fault_for_user(4, Fault::After(Response::Drop)));
    let absent = inject_once(fault_for_user(5, Fault::Before(Response::Drop)));
    fixture.api.inject_faults(move |call| stored(call).or_else(|| absent(call)));
    fixture.assert_completes(10);
}

#[test]
fn lookup_lag_within_wait_causes_no_duplicate() {
    create_lost_response_fixture(Config { lookup_lag: millis(800), ..Config::default() })
        .with("target.lookup.wait = '1500ms'")
        .assert_completes(10);
}

#[test]
fn lookup_wait_defaults_to_target_timeout() {
    let fixture = create_lost_response_fixture(Config { lookup_lag: millis(800), ..Config::default() })
        .with("target.timeout = '1500ms'");
    fixture.job.unset("target.lookup.wait");
    fixture.assert_completes(10);
}

#[test]
fn failed_lookup_is_not_treated_as_absent() {
    for response in [Response::status(500), Response::status(429), Response::Drop, Response::new(200, "<html>")] {
        let fixture = create_lost_response_fixture(Config::default());
        let lost_guid = derive_guid("users/5");
        let lookup_count = AtomicUsize::new(0);
        fixture.api.inject_lookup_faults(move |guid| {
            (guid == lost_guid && lookup_count.fetch_add(1, Ordering::SeqCst) < 2).then(|| response.clone())
        });
        fixture.assert_completes(10);
    }
}

#[test]
fn lookup_that_finds_every_guid_fails_validation() {
    let fixture = HttpFixture::new(10).with_lookup();
    fixture.api.inject_faults(inject_once(fault_for_user(5, Fault::Before(Response::Drop))));
    fixture.api.inject_lookup_faults(|_| Some(build_lookup_response(&["u-1"])));
    fixture.job.run().assert_exit_code(1).assert_stderr_contains("lookup");

    fixture.api.clear_faults();
    fixture.assert_completes(10);
}

#[test]
fn lookup_that_finds_no_guid_fails_validation() {
    let fixture = create_lost_response_fixture(Config::default());
    fixture.api.inject_lookup_faults(|_| Some(build_lookup_response(&[])));
    fixture.job.run().assert_exit_code(1).assert_stderr_contains("lookup");
    fixture.assert_no_duplicates();

    fixture.api.clear_faults();
    fixture.assert_completes(10);
}

#[test]
fn wrong_lookup_url_is_not_treated_as_absent() {
    let fixture = create_lost_response_fixture(Config::default());
    fixture.job.edit("/users?guid=", "/nowhere?guid=");
    fixture.job.run().assert_exit_code(1).assert_stderr_contains("lookup");
    fixture.assert_no_duplicates();
}

#[test]
fn lookup_without_guid_is_rejected() {
    let fixture = HttpFixture::new(3).with_lookup();
    fixture.job.edit("guid={{ guid }}", "email={{ row.email }}");
    fixture.job.run().assert_exit_code(2).assert_stderr_contains("guid");
}

#[test]
fn only_record_in_doubt_is_resent_only_by_retry_unknown() {
    let fixture = HttpFixture::new(1).with_lookup();
    fixture.api.inject_faults(inject_once(fault_for_user(1, Fault::After(Response::Drop))));
    fixture.assert_completes(1);

    let fixture = HttpFixture::new(1).with_lookup();
    fixture.api.inject_faults(inject_once(fault_for_user(1, Fault::Before(Response::Drop))));
    fixture.job.run().assert_totals(done(0).unknown(1));
    fixture.job.run_command(&["retry", "--json", "--unknown"]).assert_totals(done(1));
    fixture.assert_exactly_once();
}

#[test]
fn lookups_run_concurrently() {
    let fixture = HttpFixture::batched(40).with_lookup().with("target.concurrency = 4");
    fixture.api.inject_faults(inject_once(fault_for_user(15, Fault::After(Response::Drop))));
    let latch = Latch::default();
    let guids_in_doubt = Vec::from_iter((11..=15).map(|id| derive_guid(&format!("users/{id}"))));
    let handler_latch = latch.clone();
    fixture.api.inject_lookup_faults(move |guid| {
        if guids_in_doubt.iter().any(|candidate| candidate == guid) {
            handler_latch.wait();
        }
        None
    });
    let mut run = fixture.job.start();
    run.wait_until("two lookups are in flight", || latch.arrival_count() >= 2);
    run.wait_until("every batch is sent", || fixture.api.stats().registrations >= 4);
    assert_eq!(fixture.api.stats().registrations, 4);
    latch.open();
    run.wait().assert_totals(done(40));
}

#[test]
fn target_headers_are_not_sent_to_lookup_on_another_origin() {
    let (sender, keys) = mpsc::channel();
    let search = Server::start(move |request| {
        sender.send(request.header("x-api-key").map(str::to_owned)).unwrap();
        build_lookup_response(&[])
    });
    let fixture =
        create_lost_response_fixture(Config::default()).with("target.headers.X-Api-Key = 'for-the-target-only'");
    fixture.job.set(&format!("target.lookup.url = '{}/?guid={{{{ guid }}}}'", search.url()));
    fixture.job.run().assert_exit_code(1);
    let keys = Vec::from_iter(keys.try_iter());
    assert!(!keys.is_empty() && keys.iter().all(Option::is_none), "{keys:?}");
}

#[test]
fn lookup_header_replaces_target_header_of_same_name() {
    // A constant header and a header rendered for each record are set by different code.
    for template in ["lookup-key", "lookup-key{{ guid[:0] }}"] {
        let (sender, receiver) = mpsc::channel();
        let api = Server::start(move |request| {
            let [key, tenant] = ["x-api-key", "x-tenant"].map(|name| request.header(name).unwrap_or_default());
            sender.send(format!("{} {} {key} {tenant}", request.method, request.count_headers("x-api-key"))).unwrap();
            if request.method == "POST" { Response::Drop } else { build_lookup_response(&[]) }
        });
        let fixture = HttpFixture::new(1).with_lookup().with(&format!(
            "[target]\nurl = '{0}/users'\nheaders = {{ X-Api-Key = 'target-key', X-Tenant = 'shop' }}\n\
             lookup = {{ url = '{0}/users?guid={{{{ guid }}}}', headers.x-api-key = '{template}' }}",
            api.url()
        ));
        fixture.job.run().assert_totals(done(0).unknown(1));
        let requests = BTreeSet::from_iter(receiver.try_iter());
        assert_eq!(Vec::from_iter(requests), ["GET 1 lookup-key shop", "POST 1 target-key shop"], "{template}");
    }
}
