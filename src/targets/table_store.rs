//! The whole-table operations of targets that are databases.

use super::table_summary::{ForeignKeyViolation, RowCount, TableSummary};
use crate::cancellation::CancellationToken;
use crate::error::Result;
use crate::ledger::Ledger;
use crate::record::{Batch, MultisetDigest};

/// A target that stores records under keys in tables that can be enumerated: MySQL or DynamoDB.
pub trait TableStore {
    /// Whether a record of this table can have the same target key as another record.
    fn can_collide(&self, table_index: usize) -> bool;

    /// The target tables whose source tables are all in `table_indices`.
    fn list_target_tables(
        &self,
        ledger: &Ledger,
        table_indices: &[usize],
        cancellation: &CancellationToken,
    ) -> Result<Vec<TableSummary>>;

    /// The rate limit that the store enforces itself, if the job sets one.
    fn get_shared_limit(&self) -> Option<&dyn SharedLimit>;
}

/// A rate limit that applies to the sum of all workers of a job.
pub trait SharedLimit {
    /// Restricts this process to an equal share of the limit.
    fn set_worker_count(&self, worker_count: usize);
}

/// A table store whose tables rowferry creates and truncates, and can count cheaply in every run: MySQL.
///
/// Only such a target accepts keyless tables.
pub trait RelationalStore: TableStore {
    /// Detects configuration and privilege errors, after the last `Target::add_table` call and before any write.
    fn run_preflight(&mut self) -> Result<()>;

    /// Creates the missing tables, before a run sends its first record.
    fn prepare_run(&self, ledger: &Ledger) -> Result<()>;

    /// Deletes the rows that were copied from a keyless table.
    fn restart_table(&self, ledger: &Ledger, table_index: usize) -> Result<()>;

    /// Applies the deferred DDL, when every record is in a terminal state.
    fn finish_run(&self, ledger: &Ledger, cancellation: &CancellationToken) -> Result<()>;

    /// The current row count of each target table.
    fn count_rows(&self, ledger: &Ledger) -> Result<Vec<RowCount>>;

    /// The violated foreign keys from or to the target tables of `table_indices`.
    fn count_orphans(&self, ledger: &Ledger, table_indices: &[usize]) -> Result<Vec<ForeignKeyViolation>>;

    /// The target tables that records of this table have been routed to, as (server index, table name).
    fn list_destinations(&self, table_index: usize) -> Vec<(usize, String)>;

    /// Records in `ledger` the target tables that a worker wrote, so that their deferred indexes are created.
    fn register_destinations(
        &self,
        ledger: &Ledger,
        table_index: usize,
        destinations: &[(usize, String)],
    ) -> Result<()>;

    /// Adds records of a keyless table to `digest`, with the values that the target would store.
    fn add_to_multiset_digest(&self, batch: &Batch, digest: &mut MultisetDigest) -> Result<()>;

    /// Digests the target's rows of a keyless table.
    fn compute_stored_multiset_digest(&self, ledger: &Ledger, table_index: usize) -> Result<MultisetDigest>;
}
