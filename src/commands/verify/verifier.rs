//! Verification: reads, transforms and routes the source rows again, and compares each record with the ledger, the
//! target and the association table. It has the rate limits and outage retries of a run, and never writes to the ledger.

use hashbrown::HashMap;
use parking_lot::Mutex;

use super::mismatch::{KeySummary, Mismatch, VerifyCounts};
use super::options::VerifyOptions;
use super::recheck_queue::RecheckQueue;
use crate::engine::context::JobContext;
use crate::engine::read_scheduler::{ReadResult, ReaderConnections};
use crate::engine::requests::TargetClient;
use crate::error::Result;
use crate::ledger::{Mutation, TableCheckpoint};
use crate::monitor::TableProgress;
use crate::record::Counts;

pub type MismatchCallback<'a> = &'a mut (dyn FnMut(&Mismatch) -> Result<()> + Send);

pub struct Verifier<'a> {
    pub context: &'a JobContext<'a>,
    pub options: &'a VerifyOptions,
    /// The tables to verify, as indices into `BoundJob::tables`.
    pub table_indices: &'a [usize],
    /// Indexed like `BoundJob::tables`.
    pub checkpoints: Vec<TableCheckpoint>,
    pub client: TargetClient<'a>,
    pub recheck_queue: RecheckQueue,
    pub totals: Mutex<Totals>,
    pub on_mismatch: Mutex<MismatchCallback<'a>>,
}

#[derive(Default)]
pub struct Totals {
    /// Indexed like `BoundJob::tables`.
    pub table_counts: Vec<VerifyCounts>,
    /// The records found in the target, whether equal or different, by destination.
    pub found_by_destination: HashMap<u32, KeySummary>,
    /// The state changes that the repair run applies to the ledger.
    pub mutations: Vec<Mutation>,
    /// Whether a record to repair is not in the ledger, so that the repair run must scan the source.
    pub has_unrecorded_keys: bool,
    pub has_repairs: bool,
}

impl Verifier<'_> {
    /// Executes `tasks`, each with its table index, on the reader threads.
    pub fn run_tasks<T: Send>(
        &self,
        tasks: Vec<(usize, T)>,
        execute_task: impl Fn(&mut ReaderConnections, usize, &T) -> Result<ReadResult<T>> + Sync,
    ) -> Result<()> {
        self.client
            .run_tasks(tasks, execute_task, || self.context.run_handle.publish_progress(false, || self.get_progress()))
    }

    fn get_progress(&self) -> Vec<TableProgress> {
        let totals = self.totals.lock();
        let get_table_progress = |&table_index: &usize| {
            let source = &self.context.bound_job.tables[table_index].source;
            let read_count = totals.table_counts[table_index].read;
            let estimated_rows = source.schema.table_info.estimated_rows;
            let expected_count = self.options.sample.map_or(estimated_rows, |size| size.get_row_count(estimated_rows));
            TableProgress {
                label: source.format_label(),
                counts: Counts { read: read_count, done: read_count, ..Counts::default() },
                expected_count: expected_count.max(read_count),
            }
        };
        self.table_indices.iter().map(get_table_progress).collect()
    }

    pub fn report_mismatch(&self, mismatch: Mismatch) -> Result<()> {
        *self.totals.lock().table_counts[mismatch.table_index].get_count_mut(mismatch.kind) += mismatch.count;
        self.on_mismatch.lock()(&mismatch)
    }
}
