//! Crash tests for the DynamoDB target, with conditional writes and with batch writes.

use rowferry_test_support::dynamodb::{Fault, build_error_response};

use super::*;

struct DynamoDbCrashFixture(DynamoDbFixture);

impl DynamoDbCrashFixture {
    fn new(on_conflict: &str, seed: u64) -> Self {
        let fixture = DynamoDbFixture::new(USERS, &["id:N"]).with("table.name = 'users'\nsource.chunk_rows = 30");
        fixture.job.set(&format!("target = {{ on_conflict = '{on_conflict}', timeout = '2s' }}"));
        let random = parking_lot::Mutex::new(Rng::with_seed(seed));
        fixture.proxy.inject_faults(move |call, _| {
            match random.lock().u8(..if call.item_count() > 1 { 12 } else { 150 }) {
                0 => Some(Fault::Before(build_error_response(400, "ThrottlingException"))),
                1 => Some(Fault::After(Response::Drop)),
                2..5 if call.operation.starts_with("Batch") => Some(Fault::Unprocessed(call.item_count().div_ceil(2))),
                _ => None,
            }
        });
        Self(fixture)
    }
}

impl CrashFixture for DynamoDbCrashFixture {
    const FAILPOINTS: &[&str] = &["opening", "read", "gated", "sent"];

    fn get_job(&self) -> &Job {
        &self.0.job
    }

    fn get_source(&self) -> &Database {
        &self.0.db
    }

    fn count_target_records(&self) -> usize {
        self.0.table.count_items()
    }

    fn assert_invariants(&self, last_run: &Output) {
        let done_keys = assert_none_lost(self, last_run);
        let expected = sorted(done_keys.iter().map(|id| format!("{id} {}", format_email(id.parse().unwrap()))));
        assert!(self.0.table.scan_attributes(&["id", "email"]) == expected, "the target and the ledger disagree");
    }
}

#[test]
fn kill_at_each_failpoint_causes_no_loss_or_conflict() {
    kill_at_each_failpoint(|| DynamoDbCrashFixture::new("fail", 1));
}

#[test]
fn random_kills_cause_no_loss_or_conflict() {
    kill_at_random(|seed| DynamoDbCrashFixture::new("fail", seed));
}

#[test]
fn random_kills_with_batch_writes_cause_no_loss() {
    kill_at_random(|seed| DynamoDbCrashFixture::new("update", seed));
}
