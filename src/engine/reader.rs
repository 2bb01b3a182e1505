//! The reader stage: reads rows by range for the first time, or by key again.
//!
//! Rows are matched to the ledger by key, never by position or count. A task runs all its queries before it sends a
//! mutation, so an outage leaves nothing half done.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use crossbeam::channel::Sender;
use hashbrown::HashMap;

use super::adoption::{Adoption, adopt_records};
use super::context::JobContext;
use super::large_rows::read_page;
use super::ledger_channel::{DeliveredBatch, LedgerSender};
use super::read_scheduler::{ReadResult, ReaderConnections};
use super::read_task::{DeliveryStatus, KeyList, ReadChunk, ReadTask, create_row_gone_reason};
use super::rescan;
use crate::error::Result;
use crate::failpoint;
use crate::ledger::{ChunkRange, ChunkRecords, Mutation, NewChunk, TransitionData};
use crate::monitor::StageMetrics;
use crate::mysql::{Connection, Keyset};
use crate::record::{Batch, Chunk, ChunkId, KeyRange, Rows, State, StringList};
use crate::source::{Page, SourceTable};
use crate::targets::association::ExistingAssociations;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReadMode {
    Rows,
    /// For a coordinator, whose workers read the rows.
    KeysOnly,
    /// Reads nothing, and passes delivered records to the association writers.
    AssociationsOnly,
}

#[derive(Clone)]
pub struct Reader<'a> {
    pub context: &'a JobContext<'a>,
    pub mode: ReadMode,
    pub adoption: &'a Adoption,
    pub remaining_limit: &'a AtomicU64,
    pub metrics: &'a StageMetrics,
    pub ledger_sender: LedgerSender<'a>,
    pub output: Sender<ReadChunk>,
}

impl Reader<'_> {
    pub fn execute_task(
        &self,
        connections: &mut ReaderConnections,
        table_index: usize,
        task: &ReadTask,
    ) -> Result<ReadResult<ReadTask>> {
        let continue_with = |remaining| ReadResult { remaining, row_count: 0 };
        match task {
            ReadTask::Range(bounds) => self.read_range(connections, table_index, bounds),
            ReadTask::Split { bounds, part_count, rows_per_part } => self
                .split_range(&mut connections.source, table_index, bounds, *part_count, *rows_per_part)
                .map(continue_with),
            ReadTask::Pending(chunk) => self.list_pending_records(table_index, *chunk).map(continue_with),
            ReadTask::KeyList(list, start_index) => self.read_by_keys(connections, table_index, list, *start_index),
            ReadTask::Assignment(list) => {
                self.ledger_sender.send_mutation(NewChunk::create_mutation(
                    list.chunk,
                    ChunkRange::Within(0),
                    &list.keys,
                )?);
                Ok(continue_with(vec![ReadTask::KeyList(Arc::clone(list), 0)]))
            }
            ReadTask::Rescan(range) => {
                let ReadResult { remaining, row_count } = self.metrics.read_timer.time_operation(|| {
                    rescan::rescan_page(self.context, &self.ledger_sender, &mut connections.source, table_index, range)
                })?;
                Ok(ReadResult { remaining: remaining.into_iter().map(ReadTask::Rescan).collect(), row_count })
            }
        }
    }

    /// A whole number of batches where possible, within every limit.
    fn get_row_limit(&self, source: &SourceTable, max_rows: usize) -> usize {
        let batch_size = self.context.limits.max_write_batch_size;
        let mut row_limit = self.context.get_chunk_rows().min(source.estimate_rows_per_chunk()).min(max_rows);
        if row_limit > batch_size {
            row_limit -= row_limit % batch_size;
        }
        row_limit.min(self.remaining_limit.load(SeqCst).try_into().unwrap_or(usize::MAX))
    }

    fn read_range(
        &self,
        connections: &mut ReaderConnections,
        table_index: usize,
        bounds: &KeyRange,
    ) -> Result<ReadResult<ReadTask>> {
        let table = &self.context.bound_job.tables[table_index];
        let scan = if self.mode == ReadMode::KeysOnly { SourceTable::scan_keys } else { SourceTable::scan_rows };
        let ((), Page { keys, rows, is_last }, reservation) =
            read_page(self.context, table_index, &mut connections.source, |connection| {
                let row_limit = self.get_row_limit(&table.source, usize::MAX);
                Ok(((), self.metrics.read_timer.time_operation(|| scan(&table.source, connection, bounds, row_limit))?))
            })?;
        let (read_bounds, unread_bounds) = bounds.split_at(keys.last().filter(|_| !is_last));
        let adopted = self.adoption.find_associations(
            (table_index, table),
            &mut connections.association,
            &keys,
            Some(&read_bounds),
            &[],
        )?;

        let chunk_id = self.context.allocate_chunk_id(table_index);
        self.ledger_sender.send_mutation(NewChunk::create_mutation(
            chunk_id,
            ChunkRange::New(read_bounds.clone()),
            &keys,
        )?);
        failpoint::trigger_failpoint("read");
        let row_count = keys.len();
        let statuses = vec![self.adoption.get_delivery_status(State::Unsent); row_count];
        let chunk = Chunk::new(chunk_id, table_index, (0..row_count as u32).collect(), keys, rows, reservation);
        self.forward_chunk(ReadChunk { chunk, statuses, bounds: Some(read_bounds) }, &adopted);
        Ok(ReadResult { remaining: unread_bounds.into_iter().map(ReadTask::Range).collect(), row_count })
    }

    fn split_range(
        &self,
        connection: &mut Connection,
        table_index: usize,
        bounds: &KeyRange,
        part_count: u64,
        rows_per_part: u64,
    ) -> Result<Vec<ReadTask>> {
        let source = &self.context.bound_job.tables[table_index].source;
        let boundary =
            if part_count > 1 { source.read_key_at_offset(connection, bounds, rows_per_part)? } else { None };
        let Some(boundary) = boundary else { return Ok(vec![ReadTask::Range(bounds.clone())]) };
        let first = KeyRange { start_exclusive: bounds.start_exclusive.clone(), end_inclusive: boundary.clone() };
        let rest = KeyRange { start_exclusive: Some(boundary), end_inclusive: bounds.end_inclusive.clone() };
        let table = self.context.table_ids[table_index];
        self.ledger_sender.send_mutation(Mutation::SplitRange { table, parts: [first.clone(), rest.clone()] });
        Ok(vec![ReadTask::Range(first), ReadTask::Split { bounds: rest, part_count: part_count - 1, rows_per_part }])
    }

    fn list_pending_records(&self, table_index: usize, chunk: ChunkId) -> Result<Vec<ReadTask>> {
        let records = self.context.ledger.load_records(chunk)?;
        let find_slots = |states: &[State]| -> Vec<u32> {
            (0..).zip(&records.states).filter(|(_, state)| states.contains(state)).map(|(slot, _)| slot).collect()
        };
        self.request_associations(table_index, chunk, &records, find_slots(&[State::Delivered]));
        let slots = find_slots(&[State::Unsent, State::Sending]);
        if slots.is_empty() || self.mode == ReadMode::AssociationsOnly {
            return Ok(Vec::new());
        }
        let add_status = |&slot: &u32| (slot, self.adoption.get_delivery_status(records.states[slot as usize]));
        let list = KeyList {
            chunk,
            keys: records.keys.select_by_indices(&slots),
            records: slots.iter().map(add_status).collect(),
            bounds: None,
        };
        Ok(vec![ReadTask::KeyList(Arc::new(list), 0)])
    }

    /// Delivered records need no source row, only their association rows.
    fn request_associations(&self, table_index: usize, chunk_id: ChunkId, records: &ChunkRecords, slots: Vec<u32>) {
        let table = &self.context.bound_job.tables[table_index];
        let needs_rows = table.association.is_some() && !slots.is_empty();
        let Some(guid_generator) = table.transformer.guid_generator.as_ref().filter(|_| needs_rows) else {
            let mutation =
                Mutation::SetState { chunk: chunk_id, slots, state: State::Done, detail: TransitionData::None };
            return self.ledger_sender.send_mutation(mutation);
        };
        let metadata = records.metadata_log.resolve_by_slot(&records.states);
        let keys = records.keys.select_by_indices(&slots);
        let remote_ids = slots.iter().map(|&slot| metadata[slot as usize].remote_id).collect();
        let get_guid =
            |(key, &slot): (&str, &u32)| guid_generator.parse_or_generate_guid(metadata[slot as usize].guid, key);
        let guids = keys.iter().zip(&slots).map(get_guid).collect();
        let reservation = self.context.memory_budget.reserve(0, self.context.cancellation);
        let mut chunk = Chunk::new(chunk_id, table_index, slots, keys, Rows::default(), reservation);
        chunk.guids = guids;
        chunk.update_reservation();
        let batch = Batch { row_indices: chunk.list_row_indices(), chunk: Arc::new(chunk), destination_index: 0 };
        self.ledger_sender.request_associations(DeliveredBatch { batch, remote_ids });
    }

    fn read_by_keys(
        &self,
        connections: &mut ReaderConnections,
        table_index: usize,
        list: &Arc<KeyList>,
        start_index: usize,
    ) -> Result<ReadResult<ReadTask>> {
        let table = &self.context.bound_job.tables[table_index];
        let (keys, page, reservation) = read_page(self.context, table_index, &mut connections.source, |connection| {
            self.metrics.read_timer.time_operation(|| self.fetch_rows(connection, &table.source, list, start_index))
        })?;
        let row_count = keys.len();
        let end_index = start_index + row_count;
        let (slots, mut statuses): (Vec<u32>, Vec<_>) = list.records[start_index..end_index].iter().copied().unzip();
        let adopted = self.adoption.find_associations(
            (table_index, table),
            &mut connections.association,
            &keys,
            None,
            &statuses,
        )?;

        let (rows, deleted_indices) = match_rows(&table.source, &keys, page, &mut statuses);
        self.ledger_sender.send_mutation(Mutation::SetState {
            chunk: list.chunk,
            slots: deleted_indices.into_iter().map(|index| slots[index]).collect(),
            state: State::Skipped,
            detail: TransitionData::Error(create_row_gone_reason()),
        });
        failpoint::trigger_failpoint("read");
        let chunk = Chunk::new(list.chunk, table_index, slots, keys, rows, reservation);
        self.forward_chunk(ReadChunk { chunk, statuses, bounds: None }, &adopted);
        let mut remaining = Vec::new();
        if end_index < list.records.len() {
            remaining.push(ReadTask::KeyList(Arc::clone(list), end_index));
        }
        Ok(ReadResult { remaining, row_count })
    }

    /// Returns the list's next keys, and the rows that the source has for them.
    fn fetch_rows(
        &self,
        connection: &mut Connection,
        source: &SourceTable,
        list: &KeyList,
        start_index: usize,
    ) -> Result<(StringList, Page)> {
        let get_next_keys = |max_count| list.keys.iter().skip(start_index).take(self.get_row_limit(source, max_count));
        if self.mode == ReadMode::KeysOnly {
            let keys: StringList = get_next_keys(usize::MAX).collect();
            return Ok((keys.clone(), Page { keys, ..Page::default() }));
        }
        // A range query is much cheaper than an IN list, and nearly always returns the same keys.
        if let Some(bounds) = &list.bounds {
            let mut unread_bounds = bounds.clone();
            if let Some(previous_index) = start_index.checked_sub(1) {
                unread_bounds.start_exclusive = Some(list.keys.get(previous_index).to_owned());
            }
            let page = source.scan_rows(connection, &unread_bounds, get_next_keys(usize::MAX).len())?;
            if !page.keys.is_empty() && page.keys.iter().eq(list.keys.iter().skip(start_index).take(page.keys.len())) {
                return Ok((page.keys.clone(), page));
            }
        }
        source.fetch_first_rows(connection, get_next_keys(Keyset::MAX_IN_LIST_LENGTH))
    }

    fn forward_chunk(&self, mut read_chunk: ReadChunk, adopted: &ExistingAssociations) {
        let table = &self.context.bound_job.tables[read_chunk.chunk.table_index];
        if let Some(mutation) = adopt_records(table, &mut read_chunk, adopted) {
            self.ledger_sender.send_mutation(mutation);
        }
        let is_sent = |status: &&DeliveryStatus| matches!(status, DeliveryStatus::Unsent | DeliveryStatus::InDoubt);
        self.remaining_limit.fetch_sub(read_chunk.statuses.iter().filter(is_sent).count() as u64, SeqCst);
        // The receivers end early only when the run is cancelled, and the records are then pending in the ledger.
        let _ = self.output.send(read_chunk);
    }
}

/// Returns a row for each key, with only the key where the source has none, and the indices of those that were unsent.
fn match_rows(
    source: &SourceTable,
    keys: &StringList,
    page: Page,
    statuses: &mut [DeliveryStatus],
) -> (Rows, Vec<usize>) {
    if page.keys == *keys {
        return (page.rows, Vec::new());
    }
    let row_indices: HashMap<&str, usize> = page.keys.iter().zip(0..).collect();
    let mut rows = Rows::new(source.get_value_types().len());
    let mut deleted_indices = Vec::new();
    for (index, (key, status)) in keys.iter().zip(statuses).enumerate() {
        if let Some(&row_index) = row_indices.get(key) {
            rows.push_row(page.rows.get_row(row_index));
            continue;
        }
        rows.push_key(key, &source.get_key_types());
        rows.end_row();
        if *status == DeliveryStatus::Unsent {
            deleted_indices.push(index);
        }
        *status = match status {
            DeliveryStatus::InDoubt => DeliveryStatus::InDoubtRowDeleted,
            _ => DeliveryStatus::Finalized,
        };
    }
    (rows, deleted_indices)
}
