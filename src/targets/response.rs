//! What a session reports for a request: the outcome of each record, and the health of the target.

use std::time::Duration;

use crate::error::Error;
use crate::record::{Batch, RecordError, StringList};

/// The result of one call for one record.
#[derive(Clone, Debug, PartialEq)]
pub enum RecordOutcome {
    Stored,
    /// Acknowledged by a response that does not prove that it is stored.
    Accepted(RecordError),
    /// Its key already exists, possibly from an earlier attempt.
    Duplicate(RecordError),
    /// Not stored, because this record is invalid.
    Rejected(RecordError),
    /// The whole batch was rejected, because at least one of its records is invalid.
    BatchRejected(RecordError),
    /// The batch was too large, and none of its records is stored.
    TooLarge(RecordError),
    /// Not stored, for a reason unrelated to this record.
    NotSent,
    /// Not stored, and the target requests a retry of this specific record.
    RetryRequested(RecordError),
    InDoubt(RecordError),
    /// A lookup found it.
    Same,
    /// A lookup found equal values, which another record may have written.
    EqualAmbiguousOwner(RecordError),
    /// A lookup found different values under its key.
    Different(RecordError),
    /// A lookup found an earlier version that this job wrote.
    Outdated,
    /// A lookup did not find it.
    Absent,
}

impl RecordOutcome {
    pub fn is_found(&self) -> bool {
        matches!(self, Self::Same | Self::EqualAmbiguousOwner(_) | Self::Different(_))
    }
}

/// The health of the target, as indicated by one call.
#[derive(Clone, Debug, Default)]
pub enum TargetStatus {
    #[default]
    Healthy,
    /// No request was made, or it must be repeated with a new token.
    NoRequest,
    /// It is rate limiting, and may specify a retry delay.
    Throttled(String, Option<Duration>),
    /// It is unreachable.
    Unreachable(String),
    /// The request failed. The cause may be the server or a record.
    ServerError(String),
    /// The response does not match the format that the job file describes.
    InvalidResponse(String),
    /// No retry can succeed, so the run must stop.
    Fatal(Error),
}

impl TargetStatus {
    fn get_severity(&self) -> u8 {
        match self {
            Self::Healthy | Self::NoRequest => 0,
            Self::ServerError(_) | Self::Unreachable(_) => 1,
            Self::Throttled(..) => 2,
            Self::InvalidResponse(_) => 3,
            Self::Fatal(_) => 4,
        }
    }
}

/// The result of one call for a whole batch.
#[derive(Debug, Default)]
pub struct BatchResponse {
    pub groups: Vec<OutcomeGroup>,
    pub target_status: TargetStatus,
    /// One for each record that a lookup found with different values.
    pub diffs: Vec<RecordDiff>,
    /// The row index of each found record, with a hash of its target table and key. Equal hashes mean the same row.
    pub row_ids: Vec<(u32, u64)>,
    /// A hash of the response's status and structure. The engine validates each distinct value with the lookup.
    pub form_hash: u64,
}

#[derive(Clone, Debug, Default)]
pub struct RecordDiff {
    pub row_index: u32,
    pub columns: Vec<String>,
    /// A digest of the values that the target stores under the record's key.
    pub stored_version: u64,
}

/// Records with the same outcome.
#[derive(Debug)]
pub struct OutcomeGroup {
    pub outcome: RecordOutcome,
    pub row_indices: Vec<u32>,
    /// Either empty, or one for each row index.
    pub remote_ids: StringList,
}

impl BatchResponse {
    /// Assigns `outcome` to every record of `batch`.
    pub fn with_uniform_outcome(batch: &Batch, outcome: RecordOutcome, status: TargetStatus) -> Self {
        let groups =
            vec![OutcomeGroup { outcome, row_indices: batch.row_indices.clone(), remote_ids: StringList::default() }];
        Self { groups, target_status: status, ..Self::default() }
    }

    /// `row_indices` must be sorted.
    pub fn replace_outcome(&mut self, row_indices: &[u32], outcome: &RecordOutcome) {
        for group in &mut self.groups {
            group.row_indices.retain(|row_index| row_indices.binary_search(row_index).is_err());
        }
        self.groups.retain(|group| !group.row_indices.is_empty());
        for &row_index in row_indices {
            self.add_outcome(row_index, outcome.clone(), None);
        }
    }

    /// Keeps the more severe of the current status and `status`.
    pub fn escalate_status(&mut self, status: TargetStatus) {
        if status.get_severity() > self.target_status.get_severity() {
            self.target_status = status;
        }
    }

    pub fn add_outcome(&mut self, row_index: u32, outcome: RecordOutcome, remote_id: Option<&str>) {
        // Common outcomes occur early and rare ones consecutively, so only the first groups and the last are searched.
        let group_count = self.groups.len();
        let mut candidate_indices = (0..group_count.min(4)).chain(group_count.checked_sub(1));
        let group_index = candidate_indices.find(|&index| self.groups[index].outcome == outcome).unwrap_or(group_count);
        if group_index == group_count {
            self.groups.push(OutcomeGroup { outcome, row_indices: Vec::new(), remote_ids: StringList::default() });
        }
        let group = &mut self.groups[group_index];
        group.row_indices.push(row_index);
        if let Some(remote_id) = remote_id {
            group.remote_ids.push(remote_id);
        }
    }

    pub(super) fn all_outcomes_match(&self, predicate: impl Fn(&RecordOutcome) -> bool) -> bool {
        self.groups.iter().all(|group| predicate(&group.outcome))
    }

    pub(super) fn any_outcome_matches(&self, predicate: impl Fn(&RecordOutcome) -> bool) -> bool {
        self.groups.iter().any(|group| predicate(&group.outcome))
    }
}
