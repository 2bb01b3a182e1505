//! Rescan: finds the keys inserted into ranges that an earlier run read, and adds them to the ledger as pending.
//!
//! A range is rescanned in three phases, each in linear time and bounded memory:
//! 1. Its keys are read from the source, and those that are not in the ledger are spooled.
//! 2. The ledger's keys that were not read are queried, because the collation may equate one with a spooled key.
//! 3. The spooled keys are written to the ledger.
//!
//! `rescan_page` changes a range's progress only after its last query, so it can be retried after an outage.

mod key_index;
mod new_key_writer;
mod range_index;
mod spool;

use std::collections::BTreeMap;
use std::sync::Arc;

use key_index::KeyIndexBuilder;
use new_key_writer::NewKeyWriter;
use parking_lot::Mutex;
pub use range_index::{IndexedRecord, RangeIndex};
use spool::SpoolWriter;

use super::ledger_channel::LedgerSender;
use super::read_scheduler::ReadResult;
use crate::engine::context::JobContext;
use crate::error::Result;
use crate::ledger::ChunkHeader;
use crate::mysql::{Connection, Keyset};
use crate::record::{Cause, ChunkId, KeyRange, State, StringList};
use crate::source::SourceTable;

/// Larger than the initial size of a range, so that one query nearly always covers it.
const MAX_PAGE_KEYS: usize = 50_000;

/// The part of a key range that is still to be rescanned, and the chunks that had its keys when the rescan started.
#[derive(Clone)]
pub struct RescanRange {
    /// The number of the range's first chunk.
    number: u32,
    pub key_range: KeyRange,
    pub chunks: Arc<[ChunkId]>,
    progress: Arc<Mutex<Option<Box<Progress>>>>,
}

struct Progress {
    index: RangeIndex,
    /// For each chunk, a bitmap of the slots that may be in the target and whose keys were in no source page.
    missing_slots: Vec<Vec<u64>>,
    /// The keys that are not in the ledger or are skipped as `row_gone`, in the server's order.
    new_keys: SpoolWriter,
    is_scanned: bool,
    /// The number of chunks whose missing keys have been queried.
    queried_chunk_count: usize,
    /// The source's keys that equal a missing key under the collation, but have different bytes.
    collation_equal_keys: KeyIndexBuilder,
}

/// Groups chunks by key range. Only ranges whose first chunk has a number below `chunk_number_limit` are returned.
pub fn list_ranges(
    chunk_headers: Vec<(ChunkId, ChunkHeader)>,
    chunk_number_limit: u32,
) -> impl Iterator<Item = RescanRange> {
    let mut ranges: BTreeMap<u32, (Option<KeyRange>, Vec<ChunkId>)> = BTreeMap::new();
    for (chunk, header) in chunk_headers.into_iter().filter(|(_, header)| header.span < chunk_number_limit) {
        let (key_range, chunks) = ranges.entry(header.span).or_default();
        *key_range = key_range.take().or(header.range);
        chunks.push(chunk);
    }
    ranges.into_iter().filter_map(|(number, (key_range, chunks))| {
        Some(RescanRange { number, key_range: key_range?, chunks: chunks.into(), progress: Arc::default() })
    })
}

/// Executes the next page of phase 1 or 2 for `range`, and phase 3 after the last one.
pub fn rescan_page(
    context: &JobContext<'_>,
    ledger_sender: &LedgerSender<'_>,
    connection: &mut Connection,
    table_index: usize,
    range: &RescanRange,
) -> Result<ReadResult<RescanRange>> {
    let source = &context.bound_job.tables[table_index].source;
    let mut saved_progress = range.progress.lock();
    let mut remainder = range.clone();
    let (mut progress, row_count) = match saved_progress.take_if(|progress| progress.is_scanned) {
        Some(mut progress) => match progress.query_missing_keys(context, source, connection, &range.chunks) {
            Ok(row_count) => (progress, row_count),
            Err(error) => {
                *saved_progress = Some(progress);
                return Err(error);
            }
        },
        None => {
            let limit = context.limit_by_row_rate(source.estimate_keys_per_page().min(MAX_PAGE_KEYS));
            let page = source.scan_keys(connection, &range.key_range, limit)?;
            let (_, remaining_range) = range.key_range.split_at(page.keys.last().filter(|_| !page.is_last));
            let mut progress = match saved_progress.take() {
                Some(progress) => progress,
                None if remaining_range.is_none() && is_unchanged(context, range, &page.keys)? => {
                    return Ok(ReadResult { remaining: Vec::new(), row_count: page.keys.len() });
                }
                None => Box::new(Progress::new(context, &range.chunks)?),
            };
            progress.add_page(&page.keys)?;
            match remaining_range {
                Some(key_range) => remainder.key_range = key_range,
                None => progress.is_scanned = true,
            }
            (progress, page.keys.len())
        }
    };
    if progress.is_scanned && (progress.new_keys.is_empty() || !source.has_text_key()) {
        progress.queried_chunk_count = range.chunks.len();
    }
    if progress.queried_chunk_count < range.chunks.len() {
        *saved_progress = Some(progress);
        return Ok(ReadResult { remaining: vec![remainder], row_count });
    }
    let Progress { index, new_keys, collation_equal_keys, .. } = *progress;
    let writer = NewKeyWriter {
        context,
        ledger_sender,
        table_index,
        range_number: range.number,
        chunks: &range.chunks,
        index,
        collation_equal_keys: collation_equal_keys.build()?,
    };
    writer.write_all(&new_keys.finish()?)?;
    Ok(ReadResult { remaining: Vec::new(), row_count })
}

fn is_unchanged(context: &JobContext<'_>, range: &RescanRange, keys: &StringList) -> Result<bool> {
    let [chunk] = *range.chunks else { return Ok(false) };
    Ok(!context.ledger.load_header(chunk)?.has_cause(&Cause::RowGone) && context.ledger.load_keys(chunk)? == *keys)
}

fn is_row_gone(record: &IndexedRecord<'_>) -> bool {
    record.state == State::Skipped && record.metadata.get_cause() == Some(Cause::RowGone)
}

impl Progress {
    fn new(context: &JobContext<'_>, chunks: &[ChunkId]) -> Result<Self> {
        let to_word =
            |states: &[State]| states.iter().rfold(0, |word, state| word << 1 | u64::from(state.may_exist_in_target()));
        let mut missing_slots = Vec::new();
        let index = RangeIndex::build(context.ledger, chunks, |states| {
            missing_slots.push(states.chunks(64).map(to_word).collect());
        })?;
        Ok(Self {
            index,
            missing_slots,
            new_keys: SpoolWriter::new(context.ledger.directory()),
            is_scanned: false,
            queried_chunk_count: 0,
            collation_equal_keys: KeyIndexBuilder::new(context.ledger.directory()),
        })
    }

    fn add_page(&mut self, keys: &StringList) -> Result<()> {
        let mut is_new = vec![true; keys.len()];
        self.index.find_records(keys, |index, record| {
            self.missing_slots[record.chunk_index][record.slot as usize / 64] &= !(1 << (record.slot % 64));
            is_new[index] = is_row_gone(&record);
        })?;
        for (key, _) in keys.iter().zip(is_new).filter(|(_, is_new)| *is_new) {
            self.new_keys.write_entry(key, &[])?;
        }
        Ok(())
    }

    /// Queries the missing keys of the next chunks, and returns the number of rows found.
    fn query_missing_keys(
        &mut self,
        context: &JobContext<'_>,
        source: &SourceTable,
        connection: &mut Connection,
        chunks: &[ChunkId],
    ) -> Result<usize> {
        let mut missing_keys = StringList::default();
        let mut chunk_index = self.queried_chunk_count;
        while chunk_index < chunks.len() && missing_keys.len() < context.limit_by_row_rate(Keyset::MAX_IN_LIST_LENGTH) {
            let bitmap = &self.missing_slots[chunk_index];
            if bitmap.iter().any(|word| *word != 0) {
                let keys = context.ledger.load_keys(chunks[chunk_index])?;
                let slots = (0..keys.len()).filter(|slot| bitmap[slot / 64] >> (slot % 64) & 1 == 1);
                slots.for_each(|slot| missing_keys.push(keys.get(slot)));
            }
            chunk_index += 1;
        }
        let mut found_keys = StringList::default();
        for list in Vec::from_iter(missing_keys.iter()).chunks(Keyset::MAX_IN_LIST_LENGTH) {
            for key in source.fetch_keys(connection, &list.iter().copied().collect())?.iter() {
                found_keys.push(key);
            }
        }
        found_keys.iter().try_for_each(|key| self.collation_equal_keys.insert(key, &[]))?;
        self.queried_chunk_count = chunk_index;
        Ok(found_keys.len())
    }
}
