//! Seeded rounds that change the source's rows and columns, restore the target from a backup, and kill the run.
//! Whenever a run exits with 0, the target must contain each row once, unaltered.
//!
//! `ROWFERRY_ROUNDS` is the number of rounds for each target, and `ROWFERRY_SEED` is the first seed.

mod api;
mod tables;

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use rowferry_test_support::job::Output;
use rowferry_test_support::wait;

use crate::support::*;

/// `balance` is always three times `id`, and each update increments `version`.
const ACCOUNTS: &str = "CREATE TABLE users (id INT PRIMARY KEY, email VARCHAR(200) NOT NULL, balance INT, version INT)";
const MAX_FINAL_RUN_COUNT: usize = 5;

/// A record read back from the target.
#[derive(Debug)]
struct StoredRecord {
    id: usize,
    balance: f64,
    version: usize,
}

trait Target {
    fn get_job(&self) -> &Job;

    fn get_source(&self) -> &Database;

    /// Returns the job's records, including duplicates. Asserts that no foreign record was modified.
    fn list_records(&mut self) -> Vec<StoredRecord>;

    /// Creates foreign records with `foreign_ids`. From now on the target may also return errors.
    fn start_faults(&mut self, foreign_ids: &BTreeSet<usize>, seed: u64);

    fn stop_faults(&mut self);

    fn save_backup(&mut self);

    fn restore_backup(&mut self);

    /// Whether the target supports lookups, so that no record stays unknown.
    fn supports_lookup(&self) -> bool {
        true
    }
}

struct Round<T> {
    target: T,
    random: Rng,
    row_count: usize,
    foreign_ids: BTreeSet<usize>,
    has_backup: bool,
}

fn run_rounds<T: Target>(create_target: impl Fn(&mut Rng) -> T) {
    let first_seed = get_env_u64("ROWFERRY_SEED", 1);
    let mut success_count = 0;
    let mut fault_free_count = 0;
    let round_count = get_env_u64("ROWFERRY_ROUNDS", 4);
    for seed in first_seed..first_seed + round_count {
        println!("seed {seed}");
        let mut random = Rng::with_seed(seed);
        let target = create_target(&mut random);
        target.get_source().execute(ACCOUNTS);
        target.get_job().set("source.chunk_rows = 20");
        let mut round = Round { target, random, row_count: 0, foreign_ids: BTreeSet::new(), has_backup: false };
        if seed % 4 == 0 {
            round.run_without_faults();
            fault_free_count += 1;
        } else {
            success_count += round.run_with_faults(seed);
        }
    }
    println!(
        "{round_count} rounds: {fault_free_count} without faults; {success_count} checked exits with status 0 in the others"
    );
}

impl<T: Target> Round<T> {
    /// Inserts and updates rows between runs, all of which must succeed.
    fn run_without_faults(&mut self) {
        for _ in 0..3 {
            self.insert_rows();
            self.target.get_job().run_command(&["run", "--limit", "15"]).assert_exit_code(0);
            self.update_rows();
            let output = self.target.get_job().run();
            output.assert_totals(done(self.row_count));
            self.assert_invariants(&output);
        }
    }

    /// Returns how many runs exited 0.
    fn run_with_faults(&mut self, seed: u64) -> usize {
        if self.random.u8(..3) == 0 {
            self.foreign_ids = (0..2).map(|_| self.random.usize(2..60)).collect();
        }
        self.target.start_faults(&self.foreign_ids, seed);
        let mut success_count = 0;
        for _ in 0..self.random.usize(2..=4) {
            self.insert_rows();
            let output = if self.random.bool() { self.run_until_killed() } else { self.run_with_change() };
            assert!(output.was_killed() || matches!(output.status.code(), Some(0 | 1 | 3)), "{output}");
            success_count += usize::from(self.assert_invariants(&output));
            self.apply_change();
        }
        self.target.stop_faults();
        for _ in 0..MAX_FINAL_RUN_COUNT {
            let output = self.target.get_job().run();
            if self.assert_invariants(&output) {
                return success_count + 1;
            }
            let totals = output.parse_totals();
            if output.status.code() == Some(3) && totals.failed + totals.unknown == self.foreign_ids.len() {
                return success_count;
            }
            if output.stderr.contains("holds none of") {
                // The backup had none of the job's records, or too few for a sample to find.
                assert!(self.target.list_records().len() <= totals.pending + totals.done / 16, "{output}");
                return success_count;
            }
            assert!(
                !self
                    .target
                    .get_job()
                    .query(&["--state", "failed"])
                    .iter()
                    .any(|record| self.is_false_conflict(record)),
                "{output}"
            );
            self.target.get_job().run_command(&["retry", "--unknown"]);
        }
        panic!("the job does not finish\n{}", self.target.get_job().run());
    }

    fn is_false_conflict(&self, record: &Value) -> bool {
        let id = record["key"][0].as_str().unwrap().parse().unwrap();
        self.target.supports_lookup() && record["cause"] == "conflict" && !self.foreign_ids.contains(&id)
    }

    fn run_until_killed(&mut self) -> Output {
        let failpoint = self.random.choice(["read", "gated", "sent", "sent"]).unwrap();
        self.target.get_job().run_crashing_at(&format!("{failpoint}:{}", self.random.u8(1..=6)))
    }

    /// Applies the change only while rows are unread, so that it precedes the run's final check.
    fn run_with_change(&mut self) -> Output {
        let job = self.target.get_job();
        let done_count = job.run_status().parse_totals().done + self.random.usize(1..30);
        job.set("source.max_rows_per_second = 150");
        let mut run = job.start();
        wait::wait_until("the run progresses", || {
            run.has_exited() || job.run_status().parse_totals().done >= done_count
        });
        let is_paused = job.run_command(&["tune", "max_rows_per_second=0"]).status.success();
        // Rows that were being read when the pause began are in the ledger after this.
        std::thread::sleep(millis(100));
        if is_paused && job.run_status().parse_json()["read"].as_u64().unwrap() as usize + 40 < self.row_count {
            self.apply_change();
        }
        let job = self.target.get_job();
        job.run_command(&["tune", "max_rows_per_second=none"]);
        let output = run.wait();
        job.unset("source.max_rows_per_second");
        output
    }

    fn apply_change(&mut self) {
        self.update_rows();
        match self.random.u8(..5) {
            0 => {
                let sql_type = self.random.choice(["DECIMAL(10,2)", "BIGINT", "DOUBLE", "INT"]).unwrap();
                self.target.get_source().execute(&format!("ALTER TABLE users MODIFY balance {sql_type}"));
            }
            1..=3 if self.has_backup => self.target.restore_backup(),
            1..=3 if self.target.supports_lookup() => {
                self.target.save_backup();
                self.has_backup = true;
            }
            _ => {}
        }
    }

    fn insert_rows(&mut self) {
        let first_id = self.row_count + 1;
        self.row_count += self.random.usize(70..130);
        self.target.get_source().execute(&format!(
            "INSERT INTO users SELECT seq, CONCAT('user', seq, '@example.test'), 3 * seq, 0 FROM seq_{first_id}_to_{}",
            self.row_count
        ));
    }

    fn update_rows(&mut self) {
        let seed = self.random.u32(..);
        self.target.get_source().execute(&format!("UPDATE users SET version = version + 1 WHERE RAND({seed}) < 0.4"));
    }

    /// Asserts that no record is duplicated or altered, and that none is lost after a finished run. Returns whether the
    /// exit code was 0.
    fn assert_invariants(&mut self, output: &Output) -> bool {
        let rows = self.target.get_source().query_rows("SELECT id, version FROM users");
        let versions = BTreeMap::<usize, usize>::from_iter(
            rows.iter().map(|row| (row[0].parse().unwrap(), row[1].parse().unwrap())),
        );
        let mut stored_ids = BTreeSet::new();
        for record in self.target.list_records() {
            assert!(stored_ids.insert(record.id), "{record:?} is stored twice\n{output}");
            let is_unaltered = record.balance == 3.0 * record.id as f64 && record.version <= versions[&record.id];
            assert!(is_unaltered, "{record:?} is altered\n{output}");
        }
        if matches!(output.status.code(), Some(0 | 3)) {
            let records = self.target.get_job().query(&["--state", "done"]);
            let done_ids =
                BTreeSet::from_iter(records.iter().map(|record| record["key"][0].as_str().unwrap().parse().unwrap()));
            assert!(done_ids.is_subset(&stored_ids), "{:?} are done and not stored\n{output}", &done_ids - &stored_ids);
        }
        if output.status.success() {
            assert!(
                stored_ids.len() == self.row_count,
                "{} rows are lost\n{output}",
                self.row_count - stored_ids.len()
            );
        }
        output.status.success()
    }
}
