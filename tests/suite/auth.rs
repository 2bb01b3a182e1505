//! HTTP authentication: static tokens, OAuth2, token commands and renewal.

use std::sync::mpsc;

use rowferry_test_support::api::{CLIENT_ID, CLIENT_SECRET};
use rowferry_test_support::http::Server;
use rowferry_test_support::wait;

use crate::support::*;

const HOUR: Duration = Duration::from_secs(3600);

fn create_token_fixture(token_lifetime: Duration, user_count: usize) -> HttpFixture {
    HttpFixture::with_config(Config { token_lifetime: Some(token_lifetime), ..Config::default() }, user_count)
        .with("target.concurrency = 4")
}

pub fn create_oauth_fixture(token_lifetime: Duration, user_count: usize) -> HttpFixture {
    let fixture = create_token_fixture(token_lifetime, user_count).with_env("CLIENT_SECRET", CLIENT_SECRET);
    let url = fixture.api.url();
    fixture.with(&format!(
        "[target.auth]\ntoken_url = '{url}/token'\nclient_id = '{CLIENT_ID}'\nclient_secret = '${{CLIENT_SECRET}}'"
    ))
}

#[test]
fn one_token_is_reused_for_all_requests_and_lookups() {
    for client_auth in ["basic", "body"] {
        let fixture =
            create_oauth_fixture(HOUR, 50).with_lookup().with(&format!("target.auth.client_auth = '{client_auth}'"));
        fixture.api.inject_faults(inject_once(fault_for_user(9, Fault::After(Response::Drop))));
        fixture.assert_completes(50);
        assert_eq!((fixture.api.stats().tokens_issued, fixture.api.stats().unauthorized), (1, 0));
    }
}

#[test]
fn token_is_renewed_before_expiry() {
    let fixture = create_oauth_fixture(Duration::from_secs(3), 80).with("target.max_requests_per_second = 20");
    fixture.assert_completes(80);
    let stats = fixture.api.stats();
    assert!(stats.tokens_issued >= 2 && stats.unauthorized == 0, "{stats:?}");
}

#[test]
fn revoked_token_is_renewed_once_for_all_senders() {
    let fixture = create_oauth_fixture(HOUR, 100);
    let (run, latch) = fixture.start_and_block(20);
    fixture.api.revoke_tokens();
    latch.open();
    run.wait().assert_totals(done(100));
    fixture.assert_exactly_once();
    assert_eq!(fixture.api.stats().tokens_issued, 2);
}

#[test]
fn rejected_renewed_token_stops_run() {
    let fixture = create_oauth_fixture(HOUR, 100);
    fixture.api.inject_faults(|_| Some(Fault::Before(Response::status(401))));
    fixture.job.run().assert_exit_code(1).assert_stderr_contains("401");
    fixture.assert_no_failed_or_unknown();
    assert!(fixture.api.stats().tokens_issued <= 3, "{:?}", fixture.api.stats());
}

#[test]
fn wrong_client_secret_stops_run_before_sending() {
    let fixture = create_oauth_fixture(HOUR, 5).with_env("CLIENT_SECRET", "not-the-secret");
    fixture.job.run().assert_exit_code(1).assert_stderr_contains("token");
    assert_eq!(fixture.api.stats().unauthorized, 0);
    fixture.with_env("CLIENT_SECRET", CLIENT_SECRET).assert_completes(5);
}

#[test]
fn expired_static_token_stops_run_until_replaced() {
    let fixture = create_token_fixture(HOUR, 100)
        .with("target.headers.Authorization = 'Bearer ${TOKEN}'")
        .with_env("TOKEN", "first-token");
    fixture.api.grant_token("first-token");
    let (run, latch) = fixture.start_and_block(20);
    fixture.api.revoke_tokens();
    latch.open();
    run.wait().assert_exit_code(1).assert_stderr_contains("401");
    fixture.assert_no_failed_or_unknown();

    fixture.api.grant_token("second-token");
    fixture.with_env("TOKEN", "second-token").assert_completes(100);
}

#[test]
fn token_command_output_is_accepted_as_text_or_json() {
    for format in ["TOKEN\n", r#"{"access_token": "TOKEN", "expires_in": 3600}"#] {
        let fixture = create_token_fixture(HOUR, 60).with("target.auth.command = ['/bin/cat', 'token file']");
        let replace_token = |token| {
            fixture.job.write("token file", format.replace("TOKEN", token));
            fixture.api.revoke_tokens();
            fixture.api.grant_token(token);
        };
        replace_token("first-token");
        let (mut run, latch) = fixture.start_and_block(20);
        run.wait_until("every sender is blocked", || latch.arrival_count() == 4);
        replace_token("second-token");
        latch.open();
        run.wait().assert_totals(done(60));
    }
}

#[test]
fn failing_token_command_is_named_in_error() {
    let fixture = create_token_fixture(HOUR, 5).with("target.auth.command = ['/bin/false']");
    fixture.job.run().assert_exit_code(1).assert_stderr_contains("/bin/false");
    assert_eq!(fixture.api.stats().unauthorized, 0);
}

#[test]
fn scope_audience_header_and_prefix_are_sent_as_configured() {
    let (sender, receiver) = mpsc::channel();
    let server = Server::start(move |request| {
        sender.send(json!([request.form("scope"), request.form("audience"), request.header("x-token")])).unwrap();
        Response::json(200, &json!({"access_token": "the-token", "id": 1}))
    });
    let fixture = create_oauth_fixture(HOUR, 1)
        .with("target.auth = { scope = 'read write', audience = 'a&b', header = 'X-Token', prefix = 'SSWS ' }");
    fixture.job.edit(&fixture.api.url(), &server.url());
    fixture.job.run().assert_totals(done(1));
    let expected = [json!(["read write", "a&b", null]), json!([null, null, "SSWS the-token"])];
    assert_eq!(Vec::from_iter(receiver.try_iter()), expected);
}

#[test]
fn token_command_that_closes_stdout_and_sleeps_times_out_once_for_all_senders() {
    let fixture = create_token_fixture(HOUR, 50).with("target.timeout = '1s'\ntarget.concurrency = 32");
    fixture.job.set("target.auth.command = ['/bin/sh', '-c', 'exec sleep 60 >&-']");
    fixture
        .job
        .start()
        .wait_with_timeout(Duration::from_secs(20))
        .assert_exit_code(1)
        .assert_stderr_contains("did not finish within");
    fixture.assert_no_failed_or_unknown();
}

#[test]
fn descendants_of_timed_out_token_command_are_killed() {
    let fixture = create_token_fixture(HOUR, 5).with("target.timeout = '2s'");
    fixture.job.set("target.auth.command = ['/bin/sh', '-c', 'sleep 200 & echo $! > grandchild; wait']");
    fixture.job.run().assert_exit_code(1).assert_stderr_contains("did not finish within");
    wait::wait_until("the grandchild process has exited", || {
        !wait::is_process_alive(fixture.job.read("grandchild").trim())
    });
}

#[test]
fn daemon_of_successful_token_command_outlives_the_run() {
    let fixture = create_token_fixture(HOUR, 5);
    let daemon = "timeout --foreground 100 sh -c 'until [ -e resume ]; do sleep 0.05; done; touch resumed'";
    fixture.job.write("token.sh", format!("{daemon} &\necho the-token\n"));
    fixture.job.set("target.auth.command = ['/bin/sh', 'token.sh']");
    fixture.api.grant_token("the-token");
    fixture.assert_completes(5);
    fixture.job.write("resume", "");
    wait::wait_until("the daemon has written its file", || fixture.job.path("resumed").exists());
}

#[test]
fn token_is_used_while_grandchild_process_keeps_stdout_open() {
    let fixture = create_token_fixture(HOUR, 5).with("target.timeout = '3s'");
    fixture.job.set("target.auth.command = ['/bin/sh', '-c', 'sleep 6 & echo the-token']");
    fixture.api.grant_token("the-token");
    fixture.assert_completes(5);
}
