//! Repeatedly kills the real binary while the source changes, then checks the target's invariants.
//!
//! Each target implements [`CrashFixture`]. `ROWFERRY_KILLS` is the number of random kills per test, and
//! `ROWFERRY_SEED` is the first seed.

mod changes;
mod command;
mod copy;
mod dynamodb;
mod http;

use std::collections::BTreeSet;
use std::thread::sleep;

use fastrand::Rng;
use rowferry_test_support::job::Output;
use rowferry_test_support::wait;

use crate::support::*;

const KILLS_PER_JOB: u64 = 20;

/// A job that migrates the table `users`, and the checks for its target.
trait CrashFixture {
    /// The failpoints reached by every run that has pending records.
    const FAILPOINTS: &[&str];

    fn get_job(&self) -> &Job;

    fn get_source(&self) -> &Database;

    /// Returns the number of records in the target.
    fn count_target_records(&self) -> usize;

    /// Asserts the delivery guarantee. `last_run` is the run that completed the job.
    fn assert_invariants(&self, last_run: &Output);
}

/// Asserts that every source row is done, and returns the sorted done keys. The target must support lookups.
fn assert_none_lost(fixture: &impl CrashFixture, last_run: &Output) -> Vec<String> {
    let totals = last_run.parse_totals();
    last_run.assert_totals(done(totals.done).skipped(totals.skipped));
    let records = fixture.get_job().query(&["--state", "done"]);
    let done_keys = sorted(records.iter().map(|record| record["key"][0].as_str().unwrap().to_owned()));
    assert!(
        fixture.get_source().query_column("SELECT id FROM users").iter().all(|id| done_keys.contains(id)),
        "a row was lost"
    );
    done_keys
}

/// For each failpoint, kills a new fixture twice and checks that it recovers.
fn kill_at_each_failpoint<S: CrashFixture>(create: impl Fn() -> S) {
    for failpoint in S::FAILPOINTS {
        println!("killing at {failpoint}");
        let fixture = create();
        for ids in [1..=150, 151..=300] {
            add_users(fixture.get_source(), ids);
            let output = fixture.get_job().run_crashing_at(&format!("{failpoint}:1"));
            assert!(output.was_killed(), "{failpoint} was not reached\n{output}");
        }
        fixture.assert_invariants(&fixture.get_job().run());
    }
}

/// Performs `ROWFERRY_KILLS` random kills, with a new fixture after every `KILLS_PER_JOB`.
fn kill_at_random<S: CrashFixture>(create: impl Fn(u64) -> S) {
    let total_kills = get_env_u64("ROWFERRY_KILLS", 12);
    let first_seed = get_env_u64("ROWFERRY_SEED", 1);
    for round in 0..total_kills.div_ceil(KILLS_PER_JOB) {
        let seed = first_seed + round;
        let round_kills = KILLS_PER_JOB.min(total_kills - round * KILLS_PER_JOB) as usize;
        let fixture = create(seed);
        let mut driver = CrashDriver { random: Rng::with_seed(seed), used_ids: BTreeSet::new() };
        let mut kill_count = 0;
        while kill_count < round_kills {
            driver.mutate_source(&fixture);
            kill_count += usize::from(driver.run_and_kill(&fixture));
        }
        println!(
            "seed {seed}: {round_kills} kills, with {} records delivered between them",
            fixture.count_target_records()
        );
        fixture.assert_invariants(&fixture.get_job().run());
    }
}

struct CrashDriver {
    random: Rng,
    used_ids: BTreeSet<usize>,
}

impl CrashDriver {
    /// Inserts rows across the key space, and deletes four random rows in any state.
    fn mutate_source(&mut self, fixture: &impl CrashFixture) {
        let ids: Vec<_> =
            (0..60).map(|_| self.random.usize(..1_000_000)).filter(|&id| self.used_ids.insert(id)).collect();
        add_users(fixture.get_source(), ids);
        fixture.get_source().execute(&format!("DELETE FROM users ORDER BY RAND({}) LIMIT 4", self.random.u32(..)));
    }

    /// Returns false if the run finished before it could be killed.
    fn run_and_kill<S: CrashFixture>(&mut self, fixture: &S) -> bool {
        let output = match self.random.u8(..4) {
            0 => {
                let failpoint = self.random.choice(S::FAILPOINTS).unwrap();
                fixture.get_job().run_crashing_at(&format!("{failpoint}:{}", self.random.u8(1..=3)))
            }
            // The delay starts at spawn, so that some kills happen during ledger recovery.
            1 => {
                let run = fixture.get_job().start();
                sleep(Duration::from_micros(self.random.u64(..80_000)));
                run.kill()
            }
            _ => {
                let record_threshold = fixture.count_target_records() + self.random.usize(1..80);
                let mut run = fixture.get_job().start();
                wait::wait_until("the target reaches the record threshold", || {
                    fixture.count_target_records() >= record_threshold || run.has_exited()
                });
                sleep(Duration::from_micros(self.random.u64(..20_000)));
                run.kill()
            }
        };
        assert!(output.was_killed() || matches!(output.status.code(), Some(0 | 3)), "the run did not resume\n{output}");
        output.was_killed()
    }
}
