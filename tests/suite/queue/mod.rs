//! `run --queue` and `work`, with a real Redis.

mod faults;
mod rate_limiting;
mod startup_errors;
mod workers;

use rowferry_test_support::job::Totals;
use rowferry_test_support::redis::Redis;

use crate::support::*;

/// Users for an idempotent API, with enough latency that faults occur while requests are in flight.
fn create_fixture(user_count: usize) -> HttpFixture {
    let api = Config { duplicates: Duplicates::Ignore, latency: millis(10), ..Config::default() };
    HttpFixture::with_config(api, user_count).with("target.idempotent = true\ntarget.concurrency = 3")
}

fn spawn_coordinator(job: &Job, redis: &Redis) -> ChildProcess {
    job.spawn(&["run", "--json", "--claim-after=2s", "--queue", &redis.url()])
}

fn spawn_worker(job: &Job, redis: &Redis) -> ChildProcess {
    job.spawn(&["work", "--json", "--queue", &redis.url()])
}

fn spawn_workers(job: &Job, redis: &Redis) -> Vec<ChildProcess> {
    Vec::from_iter((0..3).map(|_| spawn_worker(job, redis)))
}

/// Asserts that all processes succeed, that `verify` agrees, and that Redis retains only the end marker.
#[track_caller]
fn assert_all_complete(
    job: &Job,
    redis: &Redis,
    coordinator: ChildProcess,
    workers: Vec<ChildProcess>,
    totals: Totals,
) {
    coordinator.wait().assert_totals(totals);
    for worker in workers {
        worker.wait().assert_exit_code(0);
    }
    let verification = job.run_command(&["verify", "--wait=0", "--json"]);
    // An API with no lookup cannot be checked, but its association table can.
    let is_unchecked = verification.parse_json()["unchecked"] != 0;
    verification.assert_exit_code(if totals.failed > 0 { 3 } else { is_unchecked.into() });
    assert_eq!(redis.execute("KEYS *"), "rowferry:{default}:ended");
}
