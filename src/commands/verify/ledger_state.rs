//! Loads the ledger's state for each key of a source page.

use std::sync::Arc;

use hashbrown::HashMap;
use parking_lot::Mutex;
use uuid::Uuid;

use crate::engine::rescan::RangeIndex;
use crate::error::Result;
use crate::ledger::{Ledger, RecordMetadata};
use crate::record::{Cause, ChunkId, State, StringList};

/// Up to this many chunks are cheaper to load for each page than to index.
const MAX_UNINDEXED_CHUNKS: usize = 3;

#[derive(Clone, Default)]
pub struct LedgerRecord {
    pub status: LedgerStatus,
    /// The chunk and the slot. `None` if the key is not in the ledger.
    pub location: Option<(ChunkId, u32)>,
    /// Empty unless a GUID was adopted that differs from the one derived from the key.
    pub adopted_guid: String,
    pub remote_id: String,
}

/// The ledger's states, grouped by how verification treats them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LedgerStatus {
    /// Not in the ledger, or skipped as `row_gone`. The next run's rescan would add it.
    #[default]
    Unrecorded,
    Pending,
    Done,
    /// Skipped by `on_conflict = "keep"`: the target already had a row.
    Kept,
    /// Skipped by the job's `pipe` command.
    PipeSkipped,
    /// Failed, unknown or skipped for another cause. It is not expected in the target.
    Excluded(State),
}

impl LedgerRecord {
    fn new(chunk: ChunkId, slot: u32, state: State, metadata: RecordMetadata<'_>) -> Self {
        let status = match (state, metadata.get_cause()) {
            (State::Done, _) => LedgerStatus::Done,
            (State::Skipped, Some(Cause::Kept)) => LedgerStatus::Kept,
            (State::Skipped, Some(Cause::RowGone)) => LedgerStatus::Unrecorded,
            (State::Skipped, Some(Cause::PipeSkipped)) => LedgerStatus::PipeSkipped,
            (state, _) if state.is_pending() => LedgerStatus::Pending,
            (state, _) => LedgerStatus::Excluded(state),
        };
        Self {
            status,
            location: Some((chunk, slot)),
            adopted_guid: metadata.guid.to_owned(),
            remote_id: metadata.remote_id.to_owned(),
        }
    }

    /// False only for an adopted GUID that is not a UUID.
    pub fn has_valid_guid(&self) -> bool {
        self.adopted_guid.is_empty() || self.adopted_guid.parse::<Uuid>().is_ok()
    }
}

/// The ledger's records of one key range.
#[derive(Default)]
pub struct RangeRecords {
    chunks: Arc<[ChunkId]>,
    /// Built on first use.
    index: Mutex<Option<RangeIndex>>,
}

impl RangeRecords {
    pub fn new(chunks: Arc<[ChunkId]>) -> Arc<Self> {
        Arc::new(Self { chunks, index: Mutex::default() })
    }

    pub fn is_empty(&self) -> bool {
        self.chunks.is_empty()
    }

    /// The result is indexed like `keys`.
    pub fn find_records(&self, ledger: &Ledger, keys: &StringList) -> Result<Vec<LedgerRecord>> {
        if self.chunks.len() <= MAX_UNINDEXED_CHUNKS {
            return scan_chunks(ledger, keys, &self.chunks);
        }
        let mut cached_index = self.index.lock();
        let index = match &mut *cached_index {
            Some(index) => index,
            empty => empty.insert(RangeIndex::build(ledger, &self.chunks, |_| {})?),
        };
        let mut ledger_records = vec![LedgerRecord::default(); keys.len()];
        index.find_records(keys, |key_index, record| {
            ledger_records[key_index] =
                LedgerRecord::new(self.chunks[record.chunk_index], record.slot, record.state, record.metadata);
        })?;
        Ok(ledger_records)
    }
}

fn scan_chunks(ledger: &Ledger, keys: &StringList, chunks: &[ChunkId]) -> Result<Vec<LedgerRecord>> {
    let mut ledger_records = vec![LedgerRecord::default(); keys.len()];
    let mut index_by_key: Option<HashMap<&str, usize>> = None;
    for &chunk in chunks {
        let records = ledger.load_records(chunk)?;
        let metadata = records.metadata_log.resolve_by_slot(&records.states);
        let mut next_index = 0;
        for (slot, key) in records.keys.iter().enumerate() {
            // An unchanged source returns the same keys in the same order, so the map is rarely built.
            let key_index = if next_index < keys.len() && keys.get(next_index) == key {
                Some(next_index)
            } else {
                index_by_key.get_or_insert_with(|| keys.iter().zip(0..).collect()).get(key).copied()
            };
            let Some(key_index) = key_index else { continue };
            ledger_records[key_index] = LedgerRecord::new(chunk, slot as u32, records.states[slot], metadata[slot]);
            next_index = key_index + 1;
        }
    }
    Ok(ledger_records)
}
