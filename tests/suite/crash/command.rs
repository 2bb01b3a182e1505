//! Crash tests for the command target and the pipe, with a program that does not deduplicate.

use super::*;

fn create_fixture() -> CommandFixture {
    CommandFixture::new(0).with("source.chunk_rows = 25\ntarget.concurrency = 2")
}

impl CrashFixture for CommandFixture {
    const FAILPOINTS: &[&str] = &["gated", "sent", "recorded"];

    fn get_job(&self) -> &Job {
        &self.job
    }

    fn get_source(&self) -> &Database {
        &self.db
    }

    fn count_target_records(&self) -> usize {
        read_child_lines(&self.job, "stored").len()
    }

    fn assert_invariants(&self, last_run: &Output) {
        let totals = last_run.parse_totals();
        let unknown_count = if self.job.read("job.toml").contains("lookup") { 0 } else { totals.unknown };
        last_run.assert_totals(done(totals.done).skipped(totals.skipped).unknown(unknown_count));
        self.assert_consistent();
        let sent_guids = [self.query_guids("done"), self.query_guids("unknown")].concat();
        for name in self.db.query_column("SELECT CONCAT('users/', id) FROM users") {
            assert!(sent_guids.contains(&derive_guid(&name)), "{name} was lost");
        }
    }
}

#[test]
fn kill_at_each_failpoint_causes_no_loss_or_duplicate() {
    kill_at_each_failpoint(|| create_fixture().with_lookup());
}

#[test]
fn kill_at_each_failpoint_without_lookup_causes_no_duplicate() {
    kill_at_each_failpoint(create_fixture);
}

#[test]
fn random_kills_with_pipe_cause_no_loss_or_duplicate() {
    kill_at_random(|_| create_fixture().with_lookup().with("table.pipe = ['python3', 'child.py']"));
}
