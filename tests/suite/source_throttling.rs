//! Limits on source load, and the `max_failure_share` threshold.

use std::time::Instant;

use rowferry_test_support::mysql::{Flavor, Options, Server};

use crate::support::*;

#[track_caller]
fn wait_for_pause_reason(fixture: &HttpFixture, run: &mut ChildProcess, cause: &str) {
    run.wait_until(cause, || {
        fixture.job.run_status().parse_json()["waiting"].as_str().is_some_and(|reason| reason.contains(cause))
    });
}

#[test]
fn max_rows_per_second_limits_read_rate_without_bursts() {
    let fixture = HttpFixture::batched(400).with("source.max_rows_per_second = 200\nsource.readers = 2");
    let started_at = Instant::now();
    let mut run = fixture.job.start();
    run.wait_until("status reports the read rate limit", || {
        fixture.job.run_status().parse_json()["limited_by"] == "max_rows_per_second"
    });
    let read_count = fixture.job.run_status().parse_json()["read"].as_f64().unwrap();
    assert!(
        read_count <= 200.0 * started_at.elapsed().as_secs_f64(),
        "{read_count} rows in {:?}",
        started_at.elapsed()
    );
    run.wait().assert_totals(done(400));
    assert!(started_at.elapsed() >= millis(2000));
    fixture.assert_exactly_once();
}

#[test]
fn pause_when_pauses_beyond_max_outage_and_status_shows_reason() {
    let fixture =
        HttpFixture::batched(50).with("max_outage = '200ms'\nsource.pause_when = 'SELECT COUNT(*) FROM brake;'");
    fixture.db.execute("CREATE TABLE brake SELECT 1 AS pulled");
    let mut run = fixture.job.start();
    wait_for_pause_reason(&fixture, &mut run, "`pause_when` is true");
    std::thread::sleep(millis(1200));
    fixture.job.run_command(&["status"]).assert_stdout_contains("Paused.").assert_stdout_contains("paused since 20");
    assert_eq!(fixture.job.run_status().parse_json()["read"], 0);
    fixture.db.execute("DELETE FROM brake");
    run.wait().assert_totals(done(50)).assert_stderr_contains("resuming reads");
}

#[test]
fn pause_when_also_pauses_sending_of_buffered_rows() {
    let fixture =
        HttpFixture::new(300).with("source.pause_when = 'EXISTS (SELECT 1 FROM brake)'\ntarget.concurrency = 2");
    fixture.db.execute("CREATE TABLE brake (pulled INT)");
    let (mut run, latch) = fixture.start_and_block(10);
    fixture.db.execute("INSERT INTO brake VALUES (1)");
    run.wait_until("the run is paused", || fixture.job.run_status().parse_json()["paused"] == true);
    latch.open();
    std::thread::sleep(millis(300));
    assert!(fixture.api.user_count() <= 12);
    run.send_signal(Signal::INT);
    assert_eq!(run.wait().assert_exit_code(130).parse_totals().unknown, 0);
    fixture.db.execute("DELETE FROM brake");
    fixture.assert_completes(300);
}

#[test]
fn threads_running_and_replica_lag_thresholds_pause_run() {
    let server = Server::start(Flavor::MariaDb, &Options::default());
    let fixture = HttpFixture::from_parts(server.create_database(), Api::start(Config::default())).with_users(5);
    fixture.job.set("source.max_threads_running = 1");
    fixture.db.execute("DO GET_LOCK('busy', 0)");
    std::thread::scope(|scope| {
        for session in [fixture.db.open_session(), fixture.db.open_session()] {
            scope.spawn(move || session.execute("DO GET_LOCK('busy', 60), RELEASE_LOCK('busy')"));
        }
        let lock_waiters = "information_schema.processlist WHERE state = 'User lock'";
        rowferry_test_support::wait::wait_until("both sessions wait for the lock", || {
            fixture.db.count_rows(lock_waiters) == 2
        });
        let mut run = fixture.job.start();
        wait_for_pause_reason(&fixture, &mut run, "threads are running");
        fixture.db.execute("DO RELEASE_LOCK('busy')");
        run.wait().assert_totals(done(5));
    });

    // Replication is configured but never started, so it makes no connection.
    fixture.db.execute(&format!("CHANGE MASTER TO MASTER_HOST = '127.0.0.1', MASTER_PORT = {}", server.port()));
    let other =
        HttpFixture::new(5).with(&format!("source.max_replica_lag = '5s'\nsource.replicas = ['{}']", fixture.db.url()));
    wait_for_pause_reason(&other, &mut other.job.start(), "has stopped, so its lag is not known");
    assert_eq!(other.api.user_count(), 0);
}

#[test]
fn invalid_probe_is_rejected_before_writing() {
    for server in [mysql::mariadb(), mysql::mysql84()] {
        let fixture = HttpFixture::from_parts(server.create_database(), Api::start(Config::default())).with_users(1);
        fixture.job.set("source.max_replica_lag = '5s'");
        fixture
            .job
            .run()
            .assert_exit_code(2)
            .assert_stderr_contains("is not a replica")
            .assert_stderr_contains("`replicas`");
        fixture.job.unset("source.max_replica_lag");
        fixture.job.set("source.pause_when = 'SELECT 1; DROP TABLE users'");
        fixture.job.run().assert_exit_code(2).assert_stderr_contains("source.pause_when");
        assert!(fixture.db.has_table("users") && !fixture.job.state_directory().exists());
    }
}

#[test]
fn exceeding_max_failure_share_stops_run_and_rerun_continues() {
    let fixture = HttpFixture::batched(1500).with("max_failure_share = '20%'\nsource.max_rows_per_second = 500");
    fixture.set_invalid_emails("SELECT seq FROM seq_11_to_150");
    let stopped = fixture.job.run();
    stopped
        .assert_exit_code(1)
        .assert_stderr_contains("`max_failure_share` is 20%")
        .assert_stderr_contains("run again");
    assert!(stopped.parse_totals().done < 1000);
    fixture.job.unset("source.max_rows_per_second");
    fixture.job.run().assert_totals(done(1360).failed(140));
    fixture.assert_associations_match();
}
