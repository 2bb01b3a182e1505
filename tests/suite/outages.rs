//! Temporary server outages. `ROWFERRY_OUTAGE_SECONDS` sets their minimum duration.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::sleep;

use rowferry_test_support::mysql::{Flavor, Options, Server};
use rowferry_test_support::proxy::{Proxy, ProxyAction};

use crate::support::*;

fn get_outage_duration() -> Duration {
    Duration::from_secs(get_env_u64("ROWFERRY_OUTAGE_SECONDS", 2))
}

/// Returns once `run` has logged an outage, and then `ROWFERRY_OUTAGE_SECONDS` have elapsed if that is set.
#[track_caller]
fn wait_for_outage(run: &mut ChildProcess) {
    run.wait_for_stderr("retrying");
    sleep(Duration::from_secs(get_env_u64("ROWFERRY_OUTAGE_SECONDS", 0)));
}

fn with_long_max_outage(fixture: HttpFixture) -> HttpFixture {
    fixture.with(&format!(
        "max_outage = {}\ntarget.concurrency = 4\nsource.chunk_rows = 20",
        get_outage_duration().as_secs() + 100
    ))
}

fn route_through_proxy(fixture: &HttpFixture, section: &str) -> Proxy {
    let proxy = Proxy::start(fixture.db.port());
    fixture.job.set(&format!("{section}.url = '{}'", fixture.db.url_through(proxy.port())));
    proxy
}

/// Returns `response` to every request for the outage duration, and returns the number of requests during it.
fn run_through_outage(fixture: &HttpFixture, response: Response) -> usize {
    let (run, latch) = fixture.start_and_block(50);
    fixture.api.inject_faults(move |_| Some(Fault::Before(response.clone())));
    let initial_count = fixture.api.stats().registrations;
    latch.open();
    sleep(get_outage_duration());
    fixture.api.clear_faults();
    let outage_request_count = fixture.api.stats().registrations - initial_count;
    run.wait().assert_totals(done(300));
    fixture.assert_exactly_once();
    outage_request_count
}

#[test]
fn api_outage_is_retried_and_shown_in_status() {
    let fixture = with_long_max_outage(HttpFixture::new(300).with_lookup());
    let (mut run, latch) = fixture.start_and_block(50);
    fixture.api.stop();
    latch.open();
    run.wait_until("status shows the wait", || {
        fixture.job.run_status().parse_json()["waiting"].to_string().contains("127.0.0.1")
    });
    wait_for_outage(&mut run);
    fixture.api.resume();
    run.wait().assert_totals(done(300)).assert_stderr_contains("retrying");
    fixture.assert_exactly_once();
}

#[test]
fn refused_connection_puts_no_record_in_doubt() {
    let fixture = with_long_max_outage(HttpFixture::new(100));
    fixture.job.run_command(&["run", "--limit", "10"]).assert_exit_code(0);
    fixture.api.stop();
    let mut run = fixture.job.start();
    wait_for_outage(&mut run);
    fixture.api.resume();
    run.wait().assert_totals(done(100));
    fixture.assert_exactly_once();
}

#[test]
fn sustained_429_fails_no_record_and_reduces_requests_to_probes() {
    let requests = run_through_outage(&with_long_max_outage(HttpFixture::new(300)), Response::status(429));
    assert!(requests as u64 <= 30 + 5 * get_outage_duration().as_secs(), "{requests} requests during the outage");
}

#[test]
fn sustained_502_fails_no_record() {
    run_through_outage(&with_long_max_outage(HttpFixture::new(300).with_lookup()), Response::status(502));
}

#[test]
fn sustained_502_without_lookup_leaves_few_records_unknown() {
    let fixture = HttpFixture::new(3000).with("max_outage = '2s'\ntarget.concurrency = 4");
    fixture.api.inject_faults(|call| (call.number > 50).then(|| Fault::Before(Response::status(502))));
    fixture.job.run().assert_exit_code(1);
    let totals = fixture.job.run_status().parse_totals();
    assert!(totals.failed == 0 && totals.unknown <= 40, "{totals:?}");
}

#[test]
fn api_outage_beyond_max_outage_stops_run_resumably() {
    let fixture = HttpFixture::new(50).with("max_outage = '1s'");
    fixture.job.run_command(&["run", "--limit", "10"]).assert_exit_code(0);
    fixture.api.stop();
    fixture.job.run().assert_exit_code(1).assert_stderr_contains("max_outage");
    fixture.assert_no_failed_or_unknown();
    fixture.api.resume();
    fixture.assert_completes(50);
}

#[test]
fn api_unreachable_at_startup_fails_before_max_outage() {
    let fixture = HttpFixture::new(5).with("max_outage = '2h'");
    fixture.api.stop();
    fixture.job.run().assert_exit_code(1).assert_stderr_contains(&fixture.api.address().to_string());
    fixture.assert_no_failed_or_unknown();
}

#[test]
fn run_continues_after_source_or_association_outage() {
    for section in ["source", "association"] {
        let fixture = with_long_max_outage(HttpFixture::batched(3000));
        let proxy = route_through_proxy(&fixture, section);
        let (mut run, latch) = fixture.start_and_block(3);
        proxy.stop();
        latch.open();
        wait_for_outage(&mut run);
        proxy.resume();
        run.wait().assert_totals(done(3000)).assert_stderr_contains("wait");
        fixture.assert_exactly_once();
    }
}

#[test]
fn run_continues_after_database_restart() {
    let server = Server::start(Flavor::MariaDb, &Options::default());
    let mut fixture = with_long_max_outage(
        HttpFixture::from_parts(server.create_database(), Api::start(Config::default())).with_users(500),
    );
    let (mut run, latch) = fixture.start_and_block(50);
    server.stop();
    latch.open();
    wait_for_outage(&mut run);
    server.resume();
    run.wait().assert_totals(done(500));
    fixture.db.reconnect();
    fixture.assert_exactly_once();
}

#[test]
fn database_outage_beyond_max_outage_stops_run_resumably() {
    let fixture = HttpFixture::new(200).with("max_outage = '1s'");
    let proxy = route_through_proxy(&fixture, "source");
    let (run, latch) = fixture.start_and_block(50);
    proxy.stop();
    latch.open();
    run.wait().assert_exit_code(1).assert_stderr_contains(&proxy.address().to_string());
    proxy.resume();
    fixture.assert_completes(200);
}

/// A proxy rule that applies `action` to the first read that contains `text`. `match_count` counts all such reads.
pub fn on_first_match(
    text: String,
    action: ProxyAction,
    match_count: &Arc<AtomicUsize>,
) -> impl FnMut(&[u8]) -> ProxyAction + use<> {
    let match_count = Arc::clone(match_count);
    move |bytes| {
        let is_first_match =
            String::from_utf8_lossy(bytes).contains(&text) && match_count.fetch_add(1, Ordering::SeqCst) == 0;
        if is_first_match { action } else { ProxyAction::Forward }
    }
}

#[test]
fn truncated_result_set_is_reread_and_not_treated_as_end_of_table() {
    for action in [ProxyAction::Disconnect, ProxyAction::Blackhole] {
        let fixture = HttpFixture::batched(600).with("source.timeout = '2s'\ntable.fields.note = '{{ row.note }}'");
        fixture.db.execute("UPDATE users SET note = REPEAT(IF(id = 400, 'midway', 'filler'), 300)");
        let proxy = route_through_proxy(&fixture, "source");
        let match_count = Arc::default();
        proxy.on_response(on_first_match("midway".into(), action, &match_count));
        fixture.assert_completes(600);
        assert!(match_count.load(Ordering::SeqCst) >= 2, "the row was not read again");
    }
}

#[test]
fn associations_are_written_once_after_lost_write_or_commit_response() {
    for text in [derive_guid("users/150"), "COMMIT".into()] {
        let fixture = HttpFixture::batched(300);
        let proxy = route_through_proxy(&fixture, "association");
        let match_count = Arc::default();
        proxy.on_request(on_first_match(text, ProxyAction::DropResponse, &match_count));
        fixture.assert_completes(300);
        assert!(match_count.load(Ordering::SeqCst) >= 1, "no connection was cut");
    }
}

#[test]
fn reconnect_restores_session_settings() {
    let db = cases::get_nondefault_server(Flavor::MariaDb).create_database();
    db.execute(
        "SET time_zone = '+00:00';
         CREATE TABLE users (id TIMESTAMP NOT NULL PRIMARY KEY, email TEXT);
         INSERT INTO users (id) SELECT '2023-10-29' + INTERVAL seq * 10 SECOND FROM seq_1_to_1000",
    );
    let fixture = HttpFixture::from_parts(db, Api::start(Config::default()))
        .with("source.chunk_rows = 5\ntarget.concurrency = 2");
    let proxy = route_through_proxy(&fixture, "source");
    let (run, latch) = fixture.start_and_block(10);
    proxy.close_connections();
    latch.open();
    run.wait().assert_totals(done(1000));
    assert_eq!(fixture.db.count_rows("users JOIN user_guid USING (id)"), 1000);
    fixture.assert_associations_match();
}
