//! The state of a page of records in the source, the ledger, the target and the association table.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use super::ledger_state::LedgerRecord;
use crate::engine::requests::LookupResult;
use crate::record::{Batch, Chunk};

/// `ledger_records`, `lookup_results` and `association_statuses` are indexed like the rows of `chunk`.
pub struct ComparisonSnapshot {
    pub chunk: Arc<Chunk>,
    pub batches: Vec<Batch>,
    pub ledger_records: Vec<LedgerRecord>,
    pub lookup_results: Vec<LookupResult>,
    pub association_statuses: Vec<AssociationStatus>,
}

/// How a record's association row compares with the ledger.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum AssociationStatus {
    /// The job has no association table.
    NotConfigured,
    Absent,
    Equal,
    Different {
        column: &'static str,
        stored_value: String,
    },
}

impl ComparisonSnapshot {
    /// A hash that changes whenever the record changes in the source, the target or the association table.
    pub fn compute_fingerprint(&self, row_index: usize) -> u64 {
        let lookup_result = &self.lookup_results[row_index];
        let mut hasher = DefaultHasher::new();
        self.chunk.rows.get_row(row_index).compute_digest().hash(&mut hasher);
        std::mem::discriminant(&lookup_result.outcome).hash(&mut hasher);
        lookup_result.diff.stored_version.hash(&mut hasher);
        lookup_result.remote_id.hash(&mut hasher);
        self.association_statuses[row_index].hash(&mut hasher);
        hasher.finish()
    }
}
