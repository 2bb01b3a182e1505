//! A bound job with its ledger, and the read limits that follow from its settings.
//!
//! It holds no state of any stage, so `run`, `verify` and workers all build on it.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use crate::binding::BoundJob;
use crate::cancellation::CancellationToken;
use crate::error::Result;
use crate::ledger::Ledger;
use crate::monitor::RunHandle;
use crate::record::{ChunkId, Counts, MemoryBudget, TableId};
use crate::retry::OutageTracker;
use crate::targets::{Addressing, Capabilities, TargetLimits};
use crate::throttle::overrides::TunableSetting;
use crate::throttle::{self};

/// The limit on the memory of rows between reading and delivery.
const MEMORY_BUDGET_BYTES: usize = 48 << 20;
/// The default rows per query, divided among the sources so that each gets its turn soon.
const DEFAULT_CHUNK_ROWS: usize = 10_000;
const MIN_DEFAULT_CHUNK_ROWS: usize = 1_000;
/// For all sources together, unless `readers` is higher.
const MAX_READER_THREADS: usize = 16;

pub struct JobContext<'a> {
    pub bound_job: &'a BoundJob,
    pub ledger: &'a Ledger,
    pub run_handle: &'a RunHandle,
    pub cancellation: &'a CancellationToken,
    pub capabilities: Capabilities,
    pub limits: TargetLimits,
    /// The ledger's id of each bound table.
    pub table_ids: Vec<TableId>,
    /// The totals of those tables when the context was created.
    pub initial_counts: Counts,
    pub memory_budget: Arc<MemoryBudget>,
    next_chunk_numbers: Vec<AtomicU32>,
}

impl<'a> JobContext<'a> {
    pub fn new(
        bound_job: &'a BoundJob,
        ledger: &'a Ledger,
        run_handle: &'a RunHandle,
        table_ids: Vec<TableId>,
    ) -> Result<Self> {
        let mut initial_counts = Counts::default();
        let mut next_chunk_numbers = Vec::new();
        for &table_id in &table_ids {
            let headers = ledger.load_headers(table_id)?;
            headers.iter().for_each(|(_, header)| initial_counts += header.counts);
            next_chunk_numbers.push(AtomicU32::new(headers.last().map_or(0, |(chunk, _)| chunk.number + 1)));
        }
        Ok(Self {
            bound_job,
            ledger,
            run_handle,
            cancellation: &run_handle.cancellation,
            capabilities: bound_job.target.get_capabilities(),
            limits: bound_job.target.get_limits(),
            table_ids,
            initial_counts,
            memory_budget: MemoryBudget::new(MEMORY_BUDGET_BYTES),
            next_chunk_numbers,
        })
    }

    pub fn get_readers_per_source(&self) -> usize {
        self.bound_job.job.source.readers.unwrap_or(self.limits.reader_count)
    }

    pub fn get_reader_thread_count(&self) -> usize {
        let readers_per_source = self.get_readers_per_source();
        (readers_per_source * self.bound_job.job.source.databases.len()).min(MAX_READER_THREADS.max(readers_per_source))
    }

    pub fn get_chunk_rows(&self) -> usize {
        let source = &self.bound_job.job.source;
        let default_rows = (DEFAULT_CHUNK_ROWS / source.databases.len()).max(MIN_DEFAULT_CHUNK_ROWS);
        self.limit_by_row_rate(source.chunk_rows.unwrap_or(self.limits.max_write_batch_size.max(default_rows)))
    }

    /// The effective `max_rows_per_second` of each source.
    pub fn get_row_rate(&self) -> Option<f64> {
        self.run_handle
            .get_effective_value(TunableSetting::RowRate, self.bound_job.job.source.throttle_config.max_rows_per_second)
    }

    /// Reduces `row_count` to what one query may read under `max_rows_per_second`.
    pub fn limit_by_row_rate(&self, row_count: usize) -> usize {
        self.get_row_rate().map_or(row_count, |rate| row_count.min(throttle::get_max_rows_per_query(rate)))
    }

    /// Whether a record whose row has changed would be stored beside its earlier version.
    pub fn can_double_changed_rows(&self, table_index: usize) -> Result<bool> {
        if self.capabilities.is_external_service && self.capabilities.is_idempotent {
            return Ok(false);
        }
        let addressing = self.retry_during_outage("target", || self.bound_job.target.get_addressing(table_index))?;
        Ok(addressing == Addressing::ByRow)
    }

    /// As of the last commit.
    pub fn load_counts(&self, table_index: usize) -> Result<Counts> {
        let mut counts = Counts::default();
        self.ledger.load_headers(self.table_ids[table_index])?.iter().for_each(|(_, header)| counts += header.counts);
        Ok(counts)
    }

    pub fn get_next_chunk_number(&self, table_index: usize) -> u32 {
        self.next_chunk_numbers[table_index].load(SeqCst)
    }

    pub fn allocate_chunk_id(&self, table_index: usize) -> ChunkId {
        ChunkId {
            table: self.table_ids[table_index],
            number: self.next_chunk_numbers[table_index].fetch_add(1, SeqCst),
        }
    }

    /// Retries until `max_outage` has elapsed. Meanwhile `status` shows the error as what `component` waits for.
    pub fn retry_during_outage<T>(&self, component: &str, mut operation: impl FnMut() -> Result<T>) -> Result<T> {
        let mut has_failed = false;
        let result = OutageTracker::new(self.bound_job.job.max_outage).retry_during_outage(self.cancellation, || {
            operation().inspect_err(|error| {
                has_failed = true;
                self.run_handle.set_wait_reason(component, Some(&error.message));
            })
        });
        if has_failed {
            self.run_handle.set_wait_reason(component, None);
        }
        result
    }
}
