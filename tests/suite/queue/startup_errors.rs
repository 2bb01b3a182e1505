//! Jobs and Redis connections that the coordinator or a worker rejects.

use rowferry_test_support::tls::Certificates;

use super::*;

#[test]
fn non_idempotent_target_is_rejected() {
    let fixture = HttpFixture::new(3).with_lookup();
    let redis = Redis::start();
    for command in ["run", "work"] {
        fixture
            .job
            .run_command(&[command, "--queue", &redis.url()])
            .assert_exit_code(2)
            .assert_stderr_contains("stalled worker")
            .assert_stderr_contains("idempotent = true");
    }
    assert!(!fixture.job.state_directory().exists());
}

#[test]
fn worker_with_different_job_is_rejected_and_different_formatting_is_accepted() {
    let fixture = create_fixture(30).with("table.fields.tenant = '${TENANT}'").with_env("TENANT", "a");
    let redis = Redis::start();
    let run = spawn_coordinator(&fixture.job, &redis);
    let original = fixture.job.read("job.toml");
    let assert_worker_rejected = |variable, value, expected_message| {
        ChildProcess::spawn(fixture.job.build_command(&["work", "--queue", &redis.url()]).env(variable, value))
            .wait()
            .assert_exit_code(2)
            .assert_stderr_contains(expected_message);
    };
    assert_worker_rejected("TENANT", "b", "differ in `table`");
    assert_worker_rejected("GUID_NAMESPACE", "00000000-93e4-4a6f-8b27-5c9e0f3a61d8", "differ in the GUID namespace");
    fixture.job.set("target.timeout = '3s'");
    assert_worker_rejected("TENANT", "a", "differ in `target`");
    assert_eq!(fixture.api.user_count(), 0);
    fixture.job.write("job.toml", format!("\u{feff}# On another host\n{original}").replace('\n', "\r\n"));
    assert_all_complete(&fixture.job, &redis, run, vec![spawn_worker(&fixture.job, &redis)], done(30));
}

#[test]
fn second_job_requires_another_queue_name() {
    let first = create_fixture(5);
    let second = create_fixture(6);
    let redis = Redis::start();
    let mut run = spawn_coordinator(&first.job, &redis);
    run.wait_until("the first coordinator owns the queue", || redis.execute("XLEN rowferry:{default}:lots") == "1");
    spawn_coordinator(&second.job, &redis).wait().assert_exit_code(1).assert_stderr_contains("--queue-name");
    let spawn_on_other_queue =
        |command| second.job.spawn(&[command, "--json", "--queue-name=other", "--queue", &redis.url()]);
    let _workers = [spawn_on_other_queue("work"), spawn_worker(&first.job, &redis)];
    spawn_on_other_queue("run").wait().assert_totals(done(6));
    run.wait().assert_totals(done(5));
}

#[test]
fn tls_and_password_are_supported_and_errors_include_hints() {
    let fixture = create_fixture(10);
    let certificates = Certificates::for_loopback();
    let redis = Redis::start_tls(&certificates, "the-passw0rd");
    let ca_path = certificates.ca_path();
    let url = |login| redis.url().replace("redis://", &format!("rediss://{login}"));
    let start = |job: &Job, command, login| {
        job.spawn(&[command, "--json", "--queue-ca-file", ca_path.to_str().unwrap(), "--queue", &url(login)])
    };
    let output = start(&fixture.job, "run", ":wr0ng-one@").wait();
    assert!(!output.assert_exit_code(1).assert_stderr_contains("ROWFERRY_QUEUE_PASSWORD").stderr.contains("wr0ng"));
    start(&fixture.job, "work", "").wait().assert_exit_code(1).assert_stderr_contains("ROWFERRY_QUEUE_PASSWORD");
    fixture
        .job
        .run_command(&["run", "--queue", &url("")])
        .assert_exit_code(1)
        .assert_stderr_contains("--queue-ca-file");
    fixture.job.run_command(&["run", "--queue", &redis.url()]).assert_exit_code(1).assert_stderr_contains("TLS");
    fixture
        .job
        .run_command(&["run", "--queue", "cache:6379"])
        .assert_exit_code(2)
        .assert_stderr_contains("redis://HOST");

    let run = start(&fixture.job, "run", ":the-passw0rd@");
    let fixture = fixture.with_env("ROWFERRY_QUEUE_PASSWORD", "the-passw0rd");
    start(&fixture.job, "work", "").wait().assert_exit_code(0);
    run.wait().assert_totals(done(10));
}

#[test]
fn fatal_error_in_every_worker_stops_coordinator() {
    let fixture = create_fixture(30).with("max_outage = '8s'");
    let redis = Redis::start();
    fixture.api.inject_faults(|_| Some(Fault::Before(Response::status(401))));
    let run = spawn_coordinator(&fixture.job, &redis);
    let worker = spawn_worker(&fixture.job, &redis);
    worker.wait().assert_exit_code(1).assert_stderr_contains("401");
    run.wait().assert_exit_code(1).assert_stderr_contains("failed: ").assert_stderr_contains("401");
    fixture.assert_no_failed_or_unknown();
}
