//! `tune` changes the limits of a running job, and `status` reports the bottleneck.

use crate::support::*;

#[test]
fn zero_rate_pauses_run_and_default_resumes_it() {
    for name in ["max_requests_per_second", "source.max_rows_per_second"] {
        let fixture = HttpFixture::new(200).with("target.concurrency = 2\nmax_outage = '100ms'\nstuck_after = '100s'");
        let (mut run, latch) = fixture.start_and_block(10);
        fixture
            .job
            .run_command(&["tune", &format!("{name}=0")])
            .assert_exit_code(0)
            .assert_stdout_contains("per_second=0");
        run.wait_until("the run is paused", || fixture.job.run_status().parse_json()["paused"] == true);
        latch.open();
        std::thread::sleep(millis(400));
        assert!(fixture.api.user_count() <= 12);
        fixture
            .job
            .run_command(&["status"])
            .assert_stdout_contains("Paused.")
            .assert_stdout_contains("paused since 20");
        fixture.job.run_command(&["tune", &format!("{name}=default")]).assert_exit_code(0);
        run.wait().assert_totals(done(200));
        fixture.assert_exactly_once();
    }
}

#[test]
fn tune_removes_limits_and_raises_concurrency() {
    let fixture = HttpFixture::with_config(Config { latency: millis(30), ..Config::default() }, 200);
    fixture.job.set("target.concurrency = 2\ntarget.max_requests_per_second = 2\nsource.max_rows_per_second = 0.001");
    let mut run = fixture.job.start();
    run.wait_until("the read rate is the bottleneck", || {
        fixture.job.run_status().parse_json()["limited_by"] == "max_rows_per_second"
    });
    fixture.job.run_command(&["tune", "max_rows_per_second=none"]).assert_exit_code(0);
    run.wait_until("the request rate is the bottleneck", || {
        fixture.job.run_status().parse_json()["limited_by"] == "max_requests_per_second"
    });
    let tuned = fixture.job.run_command(&["tune", "target.concurrency=6", "Max_Requests_Per_Second=10_000", "--json"]);
    assert_eq!(
        tuned.parse_json()["tuned"],
        json!(["max_rows_per_second=none", "max_requests_per_second=10000", "concurrency=6"])
    );
    run.wait().assert_totals(done(200));
    assert_eq!(fixture.api.stats().peak_concurrency, 6);
}

#[test]
fn invalid_setting_or_stopped_job_is_rejected() {
    let fixture = HttpFixture::new(1);
    fixture.job.run_command(&["tune", "concurrency=4"]).assert_exit_code(1).assert_stderr_contains("not running");
    fixture.assert_completes(1);
    fixture.job.run_command(&["tune", "concurrency=4"]).assert_exit_code(1).assert_stderr_contains("not running");
    for (setting, hint) in [
        ("concurency=4", "did you mean `concurrency`"),
        ("concurrency", "NAME=VALUE"),
        ("concurrency=0", "to pause"),
        ("max_rows_per_second=-1", "a number such as"),
        ("max_rows_per_second=NaN", "a number such as"),
        ("batch=5", "max_rows_per_second, max_requests_per_second, concurrency"),
    ] {
        fixture.job.run_command(&["tune", setting]).assert_exit_code(2).assert_stderr_contains(hint);
    }
}

#[test]
fn record_without_response_is_reported_as_stuck() {
    let fixture = HttpFixture::new(3).with("target.concurrency = 1\nstuck_after = '500ms'");
    let (mut run, latch) = fixture.start_and_block(2);
    run.wait_until("record 3 is reported as stuck", || {
        fixture.job.run_status().parse_json()["stuck"]["key"] == json!(["3"])
    });
    fixture
        .job
        .run_command(&["status"])
        .assert_stdout_contains("1 record is stuck")
        .assert_stdout_contains("Limited by: the target");
    latch.open();
    assert!(run.wait().assert_totals(done(3)).assert_stderr_contains("stuck").parse_json()["stuck"].is_null());
}

#[test]
fn locked_association_table_is_reported_as_bottleneck() {
    let fixture = HttpFixture::new(20).with("stuck_after = '500ms'");
    let (mut run, latch) = fixture.start_and_block(0);
    let session = fixture.db.open_session();
    session.execute("LOCK TABLES user_guid WRITE");
    latch.open();
    run.wait_until("status reports the association bottleneck", || {
        let status = fixture.job.run_status().parse_json();
        status["limited_by"] == "association" && status["stuck"]["delivered"] == true
    });
    session.execute("UNLOCK TABLES");
    run.wait().assert_totals(done(20));
}
