//! Rate limits that are shared by all workers.

use std::time::Instant;

use super::*;

#[test]
fn rate_limits_are_shared_across_workers() {
    for limit in ["target.max_requests_per_second = 50", "source.max_rows_per_second = 50"] {
        let fixture = create_fixture(200).with(limit);
        let redis = Redis::start();
        let workers = spawn_workers(&fixture.job, &redis);
        let started_at = Instant::now();
        spawn_coordinator(&fixture.job, &redis).wait().assert_totals(done(200));
        // A lower bound on any machine.
        assert!(started_at.elapsed() > millis(3800), "{limit}: {:?}", started_at.elapsed());
        drop(workers);
    }
}

#[test]
fn write_unit_limit_is_shared_across_workers() {
    let fixture = DynamoDbFixture::with_rows(200).with("target.max_write_units_per_second = 50");
    let redis = Redis::start();
    let _workers = spawn_workers(&fixture.job, &redis);
    let started_at = Instant::now();
    spawn_coordinator(&fixture.job, &redis).wait().assert_totals(done(200));
    assert!(started_at.elapsed() > millis(3800), "{:?}", started_at.elapsed());
}

#[test]
fn tune_applies_to_workers() {
    let fixture = create_fixture(300).with("target.max_requests_per_second = 0.01");
    let redis = Redis::start();
    let mut run = spawn_coordinator(&fixture.job, &redis);
    let workers = spawn_workers(&fixture.job, &redis);
    run.wait_until("the run has started writing", || fixture.api.user_count() > 0);
    fixture.job.run_command(&["tune", "max_requests_per_second=none"]).assert_exit_code(0);
    assert_all_complete(&fixture.job, &redis, run, workers, done(300));
}
