//! A batch with its attempt state: the unit that the dispatcher queues.

use std::sync::Arc;

use parking_lot::Mutex;

use super::state_machine::{AttemptState, Operation};
use crate::record::{Batch, StringList};
use crate::targets::TargetLimits;

pub struct Task {
    pub batch: Batch,
    pub attempt: AttemptState,
    /// The dispatcher's count of successful writes when this task was first sent.
    pub initial_success_count: Option<u64>,
    /// Shared by the lookups that one batch was split into.
    pub retry_collector: Option<RetryBatchCollector>,
    /// From a response that is being confirmed: one for each record, or empty.
    pub remote_ids: StringList,
}

/// Collects the records that lookups found absent, so that they are sent again as one batch.
#[derive(Clone, Default)]
pub struct RetryBatchCollector(Arc<Mutex<Option<Task>>>);

impl RetryBatchCollector {
    pub fn add_task(&self, task: Task) {
        match &mut *self.0.lock() {
            Some(collected) => collected.batch.row_indices.extend(task.batch.row_indices),
            empty => *empty = Some(task),
        }
    }

    /// Returns the collected records to the holder of the last reference.
    pub fn into_task(self) -> Option<Task> {
        let mut task = Arc::into_inner(self.0)?.into_inner()?;
        task.batch.row_indices.sort_unstable();
        Some(task)
    }
}

impl Task {
    pub fn new(batch: Batch, attempt: AttemptState) -> Self {
        Self { batch, attempt, initial_success_count: None, retry_collector: None, remote_ids: StringList::default() }
    }

    pub fn with_rows(&self, row_indices: Vec<u32>, attempt: AttemptState) -> Self {
        Self {
            initial_success_count: self.initial_success_count,
            ..Self::new(self.batch.with_row_indices(row_indices), attempt)
        }
    }

    /// Splits a lookup to the target's batch size, and halves a write that must be split.
    pub fn into_requests(mut self, limits: &TargetLimits) -> Vec<Self> {
        let is_lookup = self.attempt.operation == Operation::Lookup;
        let batch_size = if is_lookup {
            limits.max_lookup_batch_size
        } else if std::mem::take(&mut self.attempt.must_split) {
            self.batch.len().div_ceil(2)
        } else {
            self.batch.len()
        };
        if self.batch.len() <= batch_size {
            return vec![self];
        }
        // A batch that must be split is not collected again: each halving would cost a wait and a lookup per record.
        let retry_collector = (is_lookup && !self.attempt.must_split).then(RetryBatchCollector::default);
        if is_lookup {
            self.batch = self.batch.detach();
        }
        let create_part = |row_indices: &[u32]| Self {
            retry_collector: retry_collector.clone(),
            ..self.with_rows(row_indices.to_vec(), self.attempt.clone())
        };
        self.batch.row_indices.chunks(batch_size).map(create_part).collect()
    }
}
