//! Faults that occur while all three workers have records in flight.

use super::*;

struct Cluster {
    http: HttpFixture,
    redis: Redis,
    run: ChildProcess,
    workers: Vec<ChildProcess>,
    latch: Latch,
}

impl Cluster {
    fn from_fixture(fixture: HttpFixture) -> Self {
        let redis = Redis::start();
        let latch = fixture.block_after(30);
        let mut run = spawn_coordinator(&fixture.job, &redis);
        let workers = spawn_workers(&fixture.job, &redis);
        run.wait_until("every sender is blocked", || latch.arrival_count() == 9);
        Self { http: fixture, redis, run, workers, latch }
    }

    fn new() -> Self {
        Self::from_fixture(create_fixture(600))
    }

    #[track_caller]
    fn assert_recovers(self) {
        self.latch.open();
        assert_all_complete(&self.http.job, &self.redis, self.run, self.workers, done(600));
        self.http.assert_exactly_once();
    }

    #[track_caller]
    fn assert_resumes_without_resend(self) {
        let Self { http: fixture, redis, run, workers, .. } = self;
        let output = run.wait();
        assert_eq!(output.assert_exit_code(130).parse_totals().done, fixture.api.user_count(), "{output}");
        for worker in &workers {
            assert!(!worker.read_stderr().contains("WARN"), "{}", worker.read_stderr());
        }
        assert_all_complete(&fixture.job, &redis, spawn_coordinator(&fixture.job, &redis), workers, done(600));
        assert_eq!(fixture.api.stats().registrations, 600);
    }
}

#[test]
fn chunks_of_killed_worker_are_claimed() {
    let mut cluster = Cluster::new();
    cluster.workers.remove(0).kill();
    cluster.assert_recovers();
}

#[test]
fn job_completes_when_suspended_worker_resumes_after_claim() {
    let mut cluster = Cluster::new();
    cluster.workers[0].send_signal(Signal::STOP);
    cluster.latch.open();
    cluster.run.wait_until("another worker claims the chunks", || {
        cluster.workers.iter().any(|worker| worker.read_stderr().contains("claimed"))
    });
    cluster.workers[0].send_signal(Signal::CONT);
    cluster.assert_recovers();
}

#[test]
fn slow_worker_keeps_chunks_and_is_reported_as_stuck() {
    let cluster = Cluster::from_fixture(create_fixture(600).with("stuck_after = '3s'"));
    rowferry_test_support::wait::wait_until("the stuck record is logged", || {
        cluster.run.read_stderr().contains("stuck for 3.0s with the worker")
    });
    assert_eq!(cluster.latch.arrival_count(), 9);
    cluster.assert_recovers();
}

#[test]
fn job_completes_after_coordinator_restart() {
    let mut cluster = Cluster::new();
    cluster.run.kill();
    cluster.latch.open();
    cluster.run = spawn_coordinator(&cluster.http.job, &cluster.redis);
    cluster.assert_recovers();
}

#[test]
fn local_run_completes_job_started_by_workers() {
    let Cluster { http: fixture, redis, run, workers, latch } = Cluster::new();
    run.kill();
    latch.open();
    rowferry_test_support::wait::wait_until("the queue is empty", || {
        redis.execute("XLEN rowferry:{default}:lots") == "0"
    });
    drop(workers);
    fixture.assert_completes(600);
}

#[test]
fn job_completes_after_redis_flush() {
    let cluster = Cluster::new();
    cluster.redis.execute("FLUSHALL");
    cluster.assert_recovers();
}

#[test]
fn job_completes_after_redis_restarts_empty() {
    let mut cluster = Cluster::new();
    cluster.redis.kill();
    cluster.run.wait_until("the process reports that it is waiting", || {
        cluster.http.job.run_status().stdout.contains("Connection refused")
    });
    cluster.redis.restart();
    cluster.assert_recovers();
}

#[test]
fn job_completes_after_redis_restarts_from_old_snapshot() {
    let mut cluster = Cluster::new();
    assert_eq!(cluster.redis.execute("SAVE"), "OK");
    cluster.latch.open();
    cluster.latch = cluster.http.block_after(300);
    cluster.run.wait_until("300 requests have been sent", || cluster.latch.arrival_count() > 0);
    cluster.redis.restart();
    cluster.assert_recovers();
}

#[test]
fn job_completes_after_redis_loses_keys() {
    for pattern in ["*:lots", "*:bitmaps:*", "*:terms"] {
        let cluster = Cluster::new();
        let keys = cluster.redis.execute(&format!("KEYS {pattern}")).replace('\n', " ");
        assert_ne!(cluster.redis.execute(&format!("DEL {keys}")), "0");
        cluster.assert_recovers();
    }
}

#[test]
fn graceful_shutdown_causes_no_resend() {
    let mut cluster = Cluster::new();
    let mut stopped_worker = cluster.workers.remove(0);
    stopped_worker.send_signal(Signal::TERM);
    cluster.run.send_signal(Signal::INT);
    cluster.latch.open();
    stopped_worker.wait().assert_exit_code(130);
    cluster.assert_resumes_without_resend();
}

#[test]
fn signal_during_redis_call_loses_no_response() {
    let mut cluster = Cluster::new();
    assert_eq!(cluster.redis.execute("CLIENT PAUSE 60000 WRITE"), "OK");
    cluster.run.wait_until("all four processes are blocked in Redis", || {
        cluster.redis.execute("INFO clients").contains("blocked_clients:4")
    });
    for worker in &mut cluster.workers {
        worker.send_signal(Signal::STOP);
        worker.send_signal(Signal::CONT);
    }
    cluster.run.send_signal(Signal::INT);
    rowferry_test_support::wait::wait_until("the coordinator logs the signal", || {
        cluster.run.read_stderr().contains("stopping")
    });
    assert_eq!(cluster.redis.execute("CLIENT UNPAUSE"), "OK");
    cluster.latch.open();
    cluster.assert_resumes_without_resend();
}

#[test]
fn shutdown_waits_for_workers_with_slow_requests() {
    let mut cluster = Cluster::new();
    cluster.run.send_signal(Signal::INT);
    // Longer than --claim-after.
    assert!(
        !rowferry_test_support::wait::wait_with_timeout(millis(3000), || cluster.run.has_exited()),
        "the coordinator did not wait for its workers"
    );
    cluster.latch.open();
    cluster.assert_resumes_without_resend();
}

#[test]
fn shutdown_leaves_only_chunks_of_dead_worker_in_doubt() {
    for dead_count in [0, 1] {
        let Cluster { http: fixture, redis: _redis, mut run, mut workers, latch } = Cluster::new();
        workers.truncate(3 - dead_count);
        run.send_signal(Signal::INT);
        latch.open();
        run.wait().assert_exit_code(130);

        // After its row is deleted, a record in doubt becomes unknown, and an unsent record becomes skipped.
        fixture.db.execute("DELETE FROM users");
        let Totals { done, unknown, pending, .. } = fixture.job.run().parse_totals();
        assert_eq!((unknown > 0, pending), (dead_count > 0, 0));
        assert!(done + unknown >= fixture.api.user_count());
    }
}

#[test]
fn copy_completes_after_kill_at_each_failpoint() {
    let fixture =
        MysqlFixture::new(&build_table_sql(2000)).with("source.chunk_rows = 40\ntable.to = 't{{ row.id // 1000 }}'");
    let redis = Redis::start();
    let spawn_with_failpoint = |command, failpoint| {
        ChildProcess::spawn(
            fixture.job.build_command(&[command, "--queue", &redis.url()]).env("ROWFERRY_CRASH_AT", failpoint),
        )
    };
    let workers = vec![spawn_worker(&fixture.job, &redis)];
    for failpoint in ["queued:2", "reported:3"] {
        assert!(spawn_with_failpoint("run", failpoint).wait().was_killed());
    }
    drop(workers);
    let run = spawn_coordinator(&fixture.job, &redis);
    for failpoint in ["taken:2", "sent:2", "reporting:2"] {
        assert!(spawn_with_failpoint("work", failpoint).wait().was_killed());
    }
    assert_all_complete(&fixture.job, &redis, run, vec![spawn_worker(&fixture.job, &redis)], done(2000));
    assert_eq!(fixture.target.count_rows("t1 FORCE INDEX (by_s)"), 1000);
}

#[test]
fn worker_suspended_in_transaction_loses_its_row_locks() {
    let target = "CREATE TABLE t (id INT PRIMARY KEY, s VARCHAR(20));
        CREATE TRIGGER slow BEFORE INSERT ON t FOR EACH ROW DO SLEEP(IF(NEW.id = 9, 2, 0))";
    let fixture = MysqlFixture::with_target_schema(&build_table_sql(10), target);
    let redis = Redis::start();
    let mut run = spawn_coordinator(&fixture.job, &redis);
    let mut suspended_worker = spawn_worker(&fixture.job, &redis);
    let sleeping_sessions = "information_schema.processlist WHERE db = DATABASE() AND state = 'User sleep'";
    run.wait_until("the worker is inside its transaction", || fixture.target.count_rows(sleeping_sessions) > 0);
    suspended_worker.send_signal(Signal::STOP);
    assert_all_complete(&fixture.job, &redis, run, vec![spawn_worker(&fixture.job, &redis)], done(10));
    suspended_worker.send_signal(Signal::CONT);
    suspended_worker.wait().assert_exit_code(0);
    fixture.assert_equal("t");
}
