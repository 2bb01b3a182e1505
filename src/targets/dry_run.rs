//! Predicts how a target would handle records. A dry run never writes to the target.

use std::hash::{BuildHasher, Hash, RandomState};

use hashbrown::HashSet;

use super::response::{BatchResponse, RecordOutcome, TargetStatus};
use crate::error::{Error, Result, fatal, outage};
use crate::mysql::IndexBuild;
use crate::record::{Batch, RecordError};
use crate::transform::Transformer;

pub trait DryRun {
    /// Adds per-record errors to `results`. Returns `Err` only for errors of the job or the target.
    fn validate_batch(&mut self, transformer: &Transformer, batch: &Batch, results: &mut DryRunResults) -> Result<()>;

    /// Returns the destination and the JSON of the batch's only record.
    fn preview_record(&mut self, transformer: &Transformer, single_record_batch: &Batch) -> Result<(String, Vec<u8>)>;

    /// Errors that would stop a run regardless of its records. Called after the last batch.
    fn list_blocking_errors(&mut self) -> Vec<Error> {
        Vec::new()
    }

    /// The indexes that would be built after the load, each with the index of its source table.
    fn list_index_builds(&self) -> Vec<(usize, IndexBuild)> {
        Vec::new()
    }

    /// The minimum time to write the records validated so far, under the job's target-specific rate limit.
    fn estimate_min_seconds(&self) -> Option<f64> {
        None
    }
}

#[derive(Default)]
pub struct DryRunResults {
    /// Records that would fail, by row index.
    pub rejected: Vec<(u32, RecordError)>,
    /// Records whose key already exists, so that `on_conflict` applies.
    pub conflicts: Vec<(u32, RecordError)>,
    /// Only hashes are kept, since the set may cover a whole table.
    unique_value_hashes: HashSet<u64>,
    hasher: RandomState,
}

impl DryRunResults {
    /// Returns false if an earlier record has the same `unique_value`.
    pub fn insert_unique_value(&mut self, unique_value: impl Hash) -> bool {
        self.unique_value_hashes.insert(self.hasher.hash_one(unique_value))
    }

    /// Adds the records that a lookup found with different values. Returns `Err` if the lookup failed.
    pub fn record_conflicts(&mut self, lookup_response: BatchResponse) -> Result<()> {
        for group in lookup_response.groups {
            if let RecordOutcome::Different(error) = group.outcome {
                self.conflicts.extend(group.row_indices.into_iter().map(|row_index| (row_index, error.clone())));
            }
        }
        lookup_response.target_status.into_result()
    }
}

impl TargetStatus {
    pub(super) fn into_result(self) -> Result<()> {
        match self {
            Self::Healthy | Self::NoRequest | Self::Throttled(..) => Ok(()),
            Self::Unreachable(message) | Self::ServerError(message) => Err(outage!("{message}")),
            Self::InvalidResponse(message) => {
                Err(fatal!("{message}; check that the job file matches the response format"))
            }
            Self::Fatal(error) => Err(error),
        }
    }
}
