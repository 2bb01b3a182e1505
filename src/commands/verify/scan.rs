//! Scans a source table by the ledger's key ranges, so that a page is matched only against the chunks of its range.

use std::sync::Arc;

use super::ledger_state::RangeRecords;
use super::options::SampleSize;
use super::task::{KeylessScan, VerifyTask};
use super::verifier::Verifier;
use crate::engine::large_rows::read_page;
use crate::engine::read_scheduler::{ReadResult, ReaderConnections};
use crate::engine::rescan::{self, RescanRange};
use crate::error::Result;
use crate::record::KeyRange;
use crate::source::Page;

/// A sample consists of blocks of about this many consecutive rows.
const SAMPLE_BLOCK_ROWS: u64 = 100;

impl Verifier<'_> {
    /// Returns the initial tasks, each with its table index.
    pub(super) fn create_scan_tasks(&self) -> Result<Vec<(usize, VerifyTask)>> {
        let mut tasks = Vec::new();
        for &table_index in self.table_indices {
            tasks.extend(self.create_table_tasks(table_index)?.into_iter().map(|task| (table_index, task)));
        }
        Ok(tasks)
    }

    fn create_table_tasks(&self, table_index: usize) -> Result<Vec<VerifyTask>> {
        let source = &self.context.bound_job.tables[table_index].source;
        let chunk_headers = self.context.ledger.load_headers(self.context.table_ids[table_index])?;
        let recorded_count: u64 = chunk_headers.iter().map(|(_, header)| header.counts.read).sum();
        let row_limit = match self.options.sample {
            None => u64::MAX,
            Some(SampleSize::Records(record_count)) => record_count,
            Some(size) => size.get_row_count(recorded_count.max(source.schema.table_info.estimated_rows).max(1)),
        };
        if !source.has_key() {
            // A keyless table can only be compared in full.
            let is_selected = row_limit > recorded_count;
            return Ok(if is_selected { vec![VerifyTask::Keyless(KeylessScan::default())] } else { Vec::new() });
        }
        let ranges = rescan::list_ranges(chunk_headers, u32::MAX);
        if row_limit < recorded_count {
            return self.create_sample_tasks(ranges.collect(), row_limit);
        }
        let mut tasks = Vec::from_iter(ranges.map(|range| VerifyTask::Range {
            key_range: range.key_range,
            max_rows: u64::MAX,
            range_records: RangeRecords::new(range.chunks),
        }));
        let max_rows = row_limit - recorded_count;
        for key_range in self.checkpoints[table_index].unread_ranges.iter().cloned() {
            tasks.push(VerifyTask::Range { key_range, max_rows, range_records: Arc::default() });
        }
        tasks.push(VerifyTask::Tail { max_rows });
        Ok(tasks)
    }

    /// Divides `sample_size` rows into blocks that start at random offsets in randomly chosen `ranges`.
    fn create_sample_tasks(&self, ranges: Vec<RescanRange>, sample_size: u64) -> Result<Vec<VerifyTask>> {
        let block_count = sample_size.div_ceil(SAMPLE_BLOCK_ROWS).min(ranges.len() as u64);
        let mut tasks = Vec::new();
        for (block_index, range) in (0..).zip(fastrand::choose_multiple(ranges, block_count as usize)) {
            let max_rows = (sample_size + block_index) / block_count;
            let keys = self.context.ledger.load_keys(range.chunks[0])?;
            let offset = fastrand::usize(..=keys.len().saturating_sub(max_rows as usize));
            let mut key_range = range.key_range;
            if offset > 0 {
                key_range.start_exclusive = Some(keys.get(offset - 1).to_owned());
            }
            tasks.push(VerifyTask::Range { key_range, max_rows, range_records: RangeRecords::new(range.chunks) });
        }
        Ok(tasks)
    }

    /// A recheck that is due takes priority, in which case `task` is queued again.
    pub(super) fn execute_task(
        &self,
        connections: &mut ReaderConnections,
        table_index: usize,
        task: &VerifyTask,
    ) -> Result<ReadResult<VerifyTask>> {
        let table = &self.context.bound_job.tables[table_index];
        if let Some(batch) = self.recheck_queue.pop_batch(table.source_index, matches!(task, VerifyTask::DrainRechecks))
        {
            return Ok(ReadResult {
                row_count: self.recheck_batch(connections, batch)?,
                remaining: vec![task.clone()],
            });
        }
        match task {
            VerifyTask::DrainRechecks | VerifyTask::Range { max_rows: 0, .. } => Ok(ReadResult::default()),
            VerifyTask::Range { key_range, max_rows, range_records } => {
                self.compare_page(connections, table_index, key_range, *max_rows, range_records)
            }
            VerifyTask::Tail { max_rows } => {
                let start_exclusive = self.checkpoints[table_index].max_key.clone();
                let Some(end_inclusive) =
                    table.source.read_max_key(&mut connections.source, start_exclusive.as_deref())?
                else {
                    return Ok(ReadResult::default());
                };
                let key_range = KeyRange { start_exclusive, end_inclusive };
                let next_task = VerifyTask::Range { key_range, max_rows: *max_rows, range_records: Arc::default() };
                Ok(ReadResult { remaining: vec![next_task], row_count: 0 })
            }
            VerifyTask::Keyless(scan) => self.scan_keyless_page(connections, table_index, scan),
        }
    }

    /// Compares the first page of `key_range`, and returns a task for the remainder.
    fn compare_page(
        &self,
        connections: &mut ReaderConnections,
        table_index: usize,
        key_range: &KeyRange,
        max_rows: u64,
        range_records: &Arc<RangeRecords>,
    ) -> Result<ReadResult<VerifyTask>> {
        let context = self.context;
        let source = &context.bound_job.tables[table_index].source;
        let ((), Page { keys, rows, is_last }, reservation) =
            read_page(context, table_index, &mut connections.source, |connection| {
                // A recorded range fitted in one chunk when it was first read, so one query usually covers it.
                let capacity = source.estimate_rows_per_chunk() * if range_records.is_empty() { 1 } else { 2 };
                let row_limit = max_rows.min(context.get_chunk_rows().min(capacity) as u64) as usize;
                Ok(((), source.scan_rows(connection, key_range, row_limit)?))
            })?;
        let row_count = keys.len();
        let (page_range, remaining_range) = key_range.split_at(keys.last().filter(|_| !is_last));
        let ledger_records = range_records.find_records(context.ledger, &keys)?;
        let prepared = self.transform_page(table_index, keys, rows, &ledger_records, reservation)?;
        let snapshot = self.read_snapshot(&mut connections.association, prepared, ledger_records, Some(&page_range))?;
        self.evaluate_snapshot(&snapshot, &[])?;
        self.totals.lock().table_counts[table_index].read += row_count as u64;
        let next_task = remaining_range.map(|key_range| VerifyTask::Range {
            key_range,
            max_rows: max_rows - row_count as u64,
            range_records: Arc::clone(range_records),
        });
        Ok(ReadResult { remaining: Vec::from_iter(next_task), row_count })
    }
}
