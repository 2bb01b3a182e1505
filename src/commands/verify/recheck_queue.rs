//! The unconfirmed mismatches that wait for their next comparison.

use std::collections::VecDeque;
use std::time::Instant;

use parking_lot::Mutex;

use super::ledger_state::LedgerRecord;

/// With more candidates queued than this, the scan pauses until rechecks have reduced their number.
const MAX_QUEUED_CANDIDATES: usize = 300_000;

pub struct RecheckQueue(Mutex<QueueState>);

struct QueueState {
    /// One queue per source, ordered by `due_at`.
    batches_by_source: Vec<VecDeque<RecheckBatch>>,
    candidate_count: usize,
}

pub struct RecheckBatch {
    pub table_index: usize,
    pub due_at: Instant,
    pub candidates: Vec<RecheckCandidate>,
}

/// A record with an unconfirmed mismatch, as of its latest comparison.
#[derive(Clone)]
pub struct RecheckCandidate {
    pub key: String,
    pub ledger_record: LedgerRecord,
    pub comparison_count: u32,
    pub fingerprint: u64,
    pub target_version: u64,
}

impl RecheckQueue {
    pub fn new(source_count: usize) -> Self {
        let batches_by_source = Vec::from_fn(source_count, |_| VecDeque::new());
        Self(Mutex::new(QueueState { batches_by_source, candidate_count: 0 }))
    }

    /// Removes the source's first batch if it is due, the queue is full, or the reader `is_idle` and can wait for it.
    pub fn pop_batch(&self, source_index: usize, is_idle: bool) -> Option<RecheckBatch> {
        let mut state = self.0.lock();
        let is_full = state.candidate_count > MAX_QUEUED_CANDIDATES;
        let batch = state.batches_by_source[source_index]
            .pop_front_if(|batch| is_idle || is_full || batch.due_at <= Instant::now())?;
        state.candidate_count -= batch.candidates.len();
        Some(batch)
    }

    pub fn push_batch(&self, source_index: usize, batch: RecheckBatch) {
        let mut state = self.0.lock();
        state.candidate_count += batch.candidates.len();
        state.batches_by_source[source_index].push_back(batch);
    }
}
