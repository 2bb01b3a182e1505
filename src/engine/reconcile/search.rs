//! Looks for done records in the target and in the association table.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use hashbrown::{HashMap, HashSet};
use parking_lot::Mutex;

use super::checkpoint::Checkpoint;
use super::sample::Ranks;
use crate::engine::context::JobContext;
use crate::engine::executor::Executor;
use crate::engine::large_rows::read_page;
use crate::engine::read_scheduler::{ReadResult, ReaderConnections};
use crate::engine::requests::LookupResult;
use crate::engine::requests::TargetClient;
use crate::error::{Result, fatal};
use crate::mysql::Keyset;
use crate::record::TableId;
use crate::record::{Batch, Cause, ChunkId, Rows, State, StringList};
use crate::targets::{ANY_DESTINATION, Addressing, RecordOutcome};

pub type SlotsByChunk = BTreeMap<ChunkId, Vec<u32>>;

/// Which of a chunk's done records.
#[derive(Clone)]
pub enum Selection {
    All,
    /// With the records that `on_conflict = "keep"` skipped.
    AllAndKept,
    /// Those that were delivered since the last check.
    Unchecked,
    Slots(Vec<u32>),
    /// By rank among the done records, and by slot.
    Sample {
        ranks: Vec<u64>,
        slots: Vec<u32>,
    },
}

impl Selection {
    pub fn from_ranks(ranks: Ranks) -> Vec<(ChunkId, Self)> {
        ranks.into_iter().map(|(chunk, ranks)| (chunk, Self::Sample { ranks, slots: Vec::new() })).collect()
    }

    pub fn without_kept(self) -> Self {
        if matches!(self, Self::AllAndKept) { Self::All } else { self }
    }
}

#[derive(Default)]
pub struct SearchResult {
    pub found_count: usize,
    /// The target could not be asked for them.
    pub unchecked_count: usize,
    /// Absent from the target, with their rows still in the source.
    pub absent: SlotsByChunk,
}

/// Records of one chunk, with batches that address those whose rows can be read and routed.
pub struct Page<'a> {
    pub chunk: ChunkId,
    pub table_index: usize,
    /// These two are parallel to the lookup results.
    pub slots: &'a [u32],
    pub keys: &'a StringList,
    pub batches: &'a [Batch],
}

enum SearchTask {
    Chunk(ChunkId, Selection),
    /// From this index on.
    Records(Arc<(ChunkId, Vec<u32>, StringList)>, usize),
}

pub struct RecordSearch<'a> {
    pub context: &'a JobContext<'a>,
    pub executor: &'a Executor<'a>,
    pub client: TargetClient<'a>,
    /// The tables that this run processes.
    pub table_indices: Vec<usize>,
    pub indices_by_table_id: HashMap<TableId, usize>,
    pub checkpoint: Checkpoint,
    /// For each bound table, once it is needed.
    addressings: Vec<OnceLock<Addressing>>,
}

impl<'a> RecordSearch<'a> {
    pub fn new(executor: &'a Executor<'a>, table_indices: Vec<usize>) -> Result<Self> {
        let context = executor.context;
        let mut checkpoint = Checkpoint::load(context.ledger)?;
        for (table_index, &table_id) in context.table_ids.iter().enumerate() {
            checkpoint.add_table(table_id, context.get_next_chunk_number(table_index));
        }
        Ok(Self {
            context,
            executor,
            client: TargetClient::new(executor),
            table_indices,
            indices_by_table_id: context.table_ids.iter().copied().zip(0..).collect(),
            checkpoint,
            addressings: Vec::from_fn(context.table_ids.len(), |_| OnceLock::new()),
        })
    }

    /// Each chunk of these tables that has done records, and their count.
    pub fn get_done_chunks(&self, table_indices: &[usize]) -> Result<Vec<(ChunkId, u64)>> {
        let mut chunks = Vec::new();
        for &table_index in table_indices {
            let headers = self.context.ledger.load_headers(self.context.table_ids[table_index])?;
            chunks.extend(
                headers.into_iter().map(|(chunk, header)| (chunk, header.counts.done)).filter(|(_, done)| *done > 0),
            );
        }
        Ok(chunks)
    }

    pub fn get_table_index(&self, chunk: ChunkId) -> usize {
        self.indices_by_table_id[&chunk.table]
    }

    pub fn has_key(&self, table_index: usize) -> bool {
        self.context.bound_job.tables[table_index].source.has_key()
    }

    pub fn get_addressing(&self, table_index: usize) -> Result<Addressing> {
        if let Some(&addressing) = self.addressings[table_index].get() {
            return Ok(addressing);
        }
        let addressing =
            self.context.retry_during_outage("target", || self.context.bound_job.target.get_addressing(table_index))?;
        Ok(*self.addressings[table_index].get_or_init(|| addressing))
    }

    /// Fails if the target cannot be asked for one of the records.
    pub fn search_all(&self, selections: Vec<(ChunkId, Selection)>) -> Result<SearchResult> {
        match self.find_absent(selections)? {
            result @ SearchResult { unchecked_count: 0, .. } => Ok(result),
            SearchResult { unchecked_count, .. } => Err(fatal!(
                "the target may have lost records, and did not answer the lookups of {unchecked_count}; check the \
                 target, and run again"
            )),
        }
    }

    /// Every record of these tables that the target is expected to hold.
    pub fn select_all(&self, table_indices: &[usize]) -> Result<Vec<(ChunkId, Selection)>> {
        let mut selections = Vec::new();
        for &table_index in table_indices {
            for (chunk, header) in self.context.ledger.load_headers(self.context.table_ids[table_index])? {
                if header.counts.done > 0 || header.has_cause(&Cause::Kept) {
                    selections.push((chunk, Selection::AllAndKept));
                }
            }
        }
        Ok(selections)
    }

    pub fn find_absent(&self, selections: Vec<(ChunkId, Selection)>) -> Result<SearchResult> {
        let result = Mutex::new(SearchResult::default());
        self.visit_pages(selections, false, |connections, page| {
            let results = self.client.locate_records(page.slots.len(), page.batches)?;
            let row_indices = || page.batches.iter().flat_map(|batch| &batch.row_indices).copied();
            let count_outcomes = |is_counted: fn(&RecordOutcome) -> bool| {
                row_indices().filter(|&row_index| is_counted(&results[row_index as usize].outcome)).count()
            };
            let absent = self.get_absent_slots(connections, page, &results)?;
            let mut result = result.lock();
            result.found_count += count_outcomes(RecordOutcome::is_found);
            result.unchecked_count += count_outcomes(|outcome| *outcome == RecordOutcome::NotSent);
            if !absent.is_empty() {
                result.absent.entry(page.chunk).or_default().extend(absent);
            }
            Ok(())
        })?;
        Ok(result.into_inner())
    }

    /// A record whose row has left the source too was deleted on purpose, and could not be delivered again anyway.
    fn get_absent_slots(
        &self,
        connections: &mut ReaderConnections,
        page: &Page<'_>,
        results: &[LookupResult],
    ) -> Result<Vec<u32>> {
        let source = &self.context.bound_job.tables[page.table_index].source;
        let absent = Vec::from_iter(
            (0..results.len() as u32).filter(|&row_index| results[row_index as usize].outcome == RecordOutcome::Absent),
        );
        let mut slots = Vec::new();
        for row_indices in absent.chunks(Keyset::MAX_IN_LIST_LENGTH) {
            let present_keys = source.fetch_keys(&mut connections.source, &page.keys.select_by_indices(row_indices))?;
            let present_keys: HashSet<&str> = present_keys.iter().collect();
            let has_row = |row_index: &&u32| present_keys.contains(page.keys.get(**row_index as usize));
            slots.extend(row_indices.iter().filter(has_row).map(|&row_index| page.slots[row_index as usize]));
        }
        Ok(slots)
    }

    /// `visit` may be called again for a page after it has returned an outage.
    pub fn visit_pages(
        &self,
        selections: Vec<(ChunkId, Selection)>,
        needs_rows: bool,
        visit: impl Fn(&mut ReaderConnections, &Page<'_>) -> Result<()> + Sync,
    ) -> Result<()> {
        let tasks = selections
            .into_iter()
            .map(|(chunk, selection)| (self.get_table_index(chunk), SearchTask::Chunk(chunk, selection)));
        let execute_task = |connections: &mut ReaderConnections, table_index, task: &SearchTask| match task {
            SearchTask::Chunk(chunk, selection) => {
                let (slots, keys) = self.select_records(*chunk, selection)?;
                let remaining = (!slots.is_empty()).then(|| SearchTask::Records(Arc::new((*chunk, slots, keys)), 0));
                Ok(ReadResult { remaining: remaining.into_iter().collect(), row_count: 0 })
            }
            SearchTask::Records(records, start) => {
                let (chunk, slots, keys) = &**records;
                let needs_rows = needs_rows || self.get_addressing(table_index)? != Addressing::ByKey;
                let (keys, batches) =
                    self.create_batches(connections, table_index, keys.iter().skip(*start), needs_rows)?;
                let end = start + keys.len();
                visit(
                    connections,
                    &Page { chunk: *chunk, table_index, slots: &slots[*start..end], keys: &keys, batches: &batches },
                )?;
                let remaining = (end < slots.len()).then(|| SearchTask::Records(Arc::clone(records), end));
                Ok(ReadResult {
                    remaining: remaining.into_iter().collect(),
                    row_count: if needs_rows { keys.len() } else { 0 },
                })
            }
        };
        self.client.run_tasks(tasks.collect(), execute_task, || {})
    }

    /// Leaves out the records that the target is not expected to know by their GUIDs.
    fn select_records(&self, chunk: ChunkId, selection: &Selection) -> Result<(Vec<u32>, StringList)> {
        let records = self.context.ledger.load_records(chunk)?;
        let metadata = records.metadata_log.resolve_by_slot(&records.states);
        let done = get_done_slots(&records.states);
        let mut slots = match selection {
            Selection::All => done,
            Selection::AllAndKept => (0..records.states.len() as u32).collect(),
            Selection::Unchecked => {
                done.into_iter().filter(|&slot| self.checkpoint.is_unchecked(chunk, slot)).collect()
            }
            Selection::Slots(slots) => slots.clone(),
            Selection::Sample { ranks, slots } => {
                ranks.iter().filter_map(|&rank| done.get(rank as usize)).chain(slots).copied().collect()
            }
        };
        slots.sort_unstable();
        slots.dedup();
        slots.retain(|&slot| {
            let state = records.states[slot as usize];
            let is_kept = matches!(selection, Selection::AllAndKept)
                && state == State::Skipped
                && metadata[slot as usize].get_cause() == Some(Cause::Kept);
            (state == State::Done || is_kept)
                && metadata[slot as usize].guid.is_empty()
                && !self.checkpoint.is_resolved(chunk, slot)
        });
        let keys = records.keys.select_by_indices(&slots);
        Ok((slots, keys))
    }

    /// Takes as many of the first keys as fit a chunk, and returns them with their batches.
    pub fn create_batches<'k>(
        &self,
        connections: &mut ReaderConnections,
        table_index: usize,
        keys: impl Iterator<Item = &'k str>,
        needs_rows: bool,
    ) -> Result<(StringList, Vec<Batch>)> {
        let context = self.context;
        let bound_table = &self.context.bound_job.tables[table_index];
        let source = &bound_table.source;
        let keys: StringList = keys.take(if needs_rows { context.get_chunk_rows() } else { usize::MAX }).collect();
        let (keys, page, reservation) =
            read_page(context, table_index, &mut connections.source, |connection| match needs_rows {
                true => source.fetch_first_rows(connection, keys.iter()),
                false => Ok((keys.clone(), Default::default())),
            })?;
        let row_indices: HashMap<&str, usize> = page.keys.iter().zip(0..).collect();
        let (mut rows, key_types) = (Rows::new(source.get_value_types().len()), source.get_key_types());
        for key in keys.iter() {
            match row_indices.get(key) {
                Some(&index) => rows.push_row(page.rows.get_row(index)),
                None => {
                    rows.push_key(key, &key_types);
                    rows.end_row();
                }
            }
        }
        let mut chunk = self.client.create_chunk(table_index, keys.clone(), rows, reservation);
        if needs_rows {
            let batches = self.client.prepare_chunk(chunk, |index| !row_indices.contains_key(keys.get(index)))?.batches;
            return Ok((keys, batches));
        }
        // The fields cannot be computed without the row, and the target does not need them.
        chunk.guids = bound_table
            .transformer
            .guid_generator
            .iter()
            .flat_map(|guids| keys.iter().map(|key| guids.generate_guid(key)))
            .collect();
        chunk.transformed_rows = Rows::new(bound_table.transformer.outputs.len());
        (0..keys.len()).for_each(|_| chunk.transformed_rows.end_row());
        chunk.update_reservation();
        Ok((
            keys,
            vec![Batch {
                row_indices: chunk.list_row_indices(),
                chunk: Arc::new(chunk),
                destination_index: ANY_DESTINATION,
            }],
        ))
    }

    /// The done records of `chunks` that have no association row. With `sample_size`, only about that many evenly spaced
    /// records of each chunk are looked for.
    pub fn find_unlinked(&self, chunks: &[(ChunkId, u64)], sample_size: Option<u64>) -> Result<SlotsByChunk> {
        let unlinked = Mutex::new(SlotsByChunk::new());
        let execute_task = |connections: &mut ReaderConnections, table_index: usize, &chunk: &ChunkId| {
            let Some(association) = &self.context.bound_job.tables[table_index].association else {
                return Ok(ReadResult::default());
            };
            let records = self.context.ledger.load_records(chunk)?;
            let mut done = get_done_slots(&records.states);
            let mut key_range = records.header.range.as_ref();
            if let Some(sample_size) = sample_size {
                let spacing = (done.len() / sample_size as usize).max(1);
                done = done.chunks(spacing).filter_map(<[u32]>::last).copied().collect();
                key_range = None;
            }
            let keys = records.keys.select_by_indices(&done);
            let existing = association.find_existing(&mut connections.association, &keys, key_range)?;
            let missing =
                (0..).zip(done).filter(|(row_index, _)| existing.row_indices.binary_search(row_index).is_err());
            let missing = Vec::from_iter(missing.map(|(_, slot)| slot));
            if !missing.is_empty() {
                unlinked.lock().insert(chunk, missing);
            }
            Ok(ReadResult::default())
        };
        self.client.run_tasks(
            chunks.iter().map(|&(chunk, _)| (self.get_table_index(chunk), chunk)).collect(),
            execute_task,
            || {},
        )?;
        Ok(unlinked.into_inner())
    }
}

fn get_done_slots(states: &[State]) -> Vec<u32> {
    (0..).zip(states).filter(|(_, state)| **state == State::Done).map(|(slot, _)| slot).collect()
}

pub fn count_slots(slots: &SlotsByChunk) -> usize {
    slots.values().map(Vec::len).sum()
}
