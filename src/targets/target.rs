//! The operations that every target implements.

use std::sync::Arc;

use super::capabilities::Capabilities;
use super::dry_run::DryRun;
use super::limits::TargetLimits;
use super::session::Session;
use super::table_store::{RelationalStore, TableStore};
use crate::config;
use crate::error::Result;
use crate::ledger::Ledger;
use crate::record::{Batch, Chunk, RecordError};
use crate::source::SourceTable;
use crate::transform::{Output, Transformer};

/// Shared by all threads. A `table_index` counts the source tables in the order of the `add_table` calls.
pub trait Target: Send + Sync {
    fn get_capabilities(&self) -> Capabilities;

    fn get_limits(&self) -> TargetLimits;

    /// Identifies this target in the ledger. Contains no credentials.
    fn get_address(&self) -> String;

    /// Queries the service. Empty for an HTTP API or a command, which have no identifier to query.
    fn get_identity(&self) -> Result<TargetIdentity>;

    /// Registers the next source table, selects the required columns in `source_table`, and returns the outputs that
    /// the transformer must compute. Does not write to the target.
    fn add_table(&mut self, table_config: &config::TableConfig, source_table: &mut SourceTable) -> Result<Vec<Output>>;

    fn get_addressing(&self, table_index: usize) -> Result<Addressing>;

    /// For each record, a digest of the values that the target would store. An API or a command digests the values that
    /// its lookup depends on, and returns no digests unless its addressing is [`Addressing::ByRow`].
    fn compute_digests(&self, ledger: &Ledger, batch: &Batch) -> Result<Vec<u32>>;

    /// Splits `row_indices` of a transformed chunk into batches. Appends unroutable records to `failures`.
    fn build_batches(
        &self,
        transformer: &Transformer,
        chunk: &Arc<Chunk>,
        row_indices: &[u32],
        failures: &mut Vec<(u32, RecordError)>,
    ) -> Result<Vec<Batch>>;

    /// The destination of a record, or `None` if its lookup needs more than its key and GUID.
    fn find_destination_by_key(&self, transformer: &Transformer, chunk: &Chunk, row_index: u32) -> Option<u32>;

    /// Each sender thread opens its own session.
    fn open_session<'a>(&'a self, ledger: &'a Ledger) -> Box<dyn Session + 'a>;

    /// Used by `rowferry plan`.
    fn start_dry_run(&self) -> Box<dyn DryRun + '_>;

    fn as_table_store(&self) -> Option<&dyn TableStore>;

    fn as_relational_store(&self) -> Option<&dyn RelationalStore>;

    fn as_relational_store_mut(&mut self) -> Option<&mut dyn RelationalStore>;
}

impl dyn Target + '_ {
    /// See [`TableStore::can_collide`]. Other targets identify a record by its GUID or source key, which are unique.
    pub fn can_collide(&self, table_index: usize) -> bool {
        self.as_table_store().is_some_and(|store| store.can_collide(table_index))
    }
}

/// The data that is required to find a delivered record in the target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(clippy::enum_variant_names, reason = "`Addressing::ByKey` reads as a phrase")]
pub enum Addressing {
    /// Only the record's key and GUID.
    ByKey,
    /// Its source row, but no value that an update of the row can change.
    ByStableValue,
    /// Its source row, with the values that were sent.
    ByRow,
}

/// Identifiers that the service reports, which do not depend on the URL or the credentials.
#[derive(Default)]
pub struct TargetIdentity {
    /// Equal for two concurrent runs that write to the same service. A failover may change them.
    pub service_ids: Vec<String>,
    /// Table names, each with an id that changes only if the name refers to another table.
    pub table_ids: Vec<(String, String)>,
}
