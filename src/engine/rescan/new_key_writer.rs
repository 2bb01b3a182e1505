//! Writes the keys that a rescan found to the ledger: as pending, or as skipped if the collation equates them with a
//! key that was sent.

use std::collections::BTreeMap;
use std::time::Duration;

use super::key_index::KeyIndex;
use super::range_index::RangeIndex;
use super::spool::Spool;
use crate::engine::context::JobContext;
use crate::engine::ledger_channel::LedgerSender;
use crate::error::Result;
use crate::ledger::{self, Mutation, NewChunk, TransitionData};
use crate::record::{Cause, ChunkId, RecordError, State, StringList};
use crate::source::CHUNK_BYTES;

/// The ledger channel is unbounded, so the writer waits for a commit after this many bytes of spooled keys.
const MAX_UNCOMMITTED_BYTES: u64 = 8 << 20;
const COMMIT_POLL_INTERVAL: Duration = Duration::from_millis(2);

pub struct NewKeyWriter<'a> {
    pub context: &'a JobContext<'a>,
    pub ledger_sender: &'a LedgerSender<'a>,
    pub table_index: usize,
    /// The number of the range's first chunk, and all of its chunks.
    pub range_number: u32,
    pub chunks: &'a [ChunkId],
    pub index: RangeIndex,
    pub collation_equal_keys: KeyIndex,
}

impl NewKeyWriter<'_> {
    pub fn write_all(&self, new_keys: &Spool) -> Result<()> {
        let mut reader = new_keys.create_reader();
        let mut offset = 0;
        let mut committed_offset = 0;
        while offset < new_keys.get_length() && !self.context.cancellation.is_cancelled() {
            let mut keys = StringList::default();
            let max_key_count = self.context.get_chunk_rows();
            while offset < new_keys.get_length() && keys.len() < max_key_count && keys.size_bytes() < CHUNK_BYTES {
                let entry = reader.read_entry(offset)?;
                keys.push(entry.key);
                offset = entry.next_offset;
            }
            if let Some(chunk) = self.write_keys(&keys)?
                && offset - committed_offset > MAX_UNCOMMITTED_BYTES
            {
                self.wait_for_commit(chunk)?;
                committed_offset = offset;
            }
        }
        Ok(())
    }

    /// Returns the chunk that it added, if any.
    fn write_keys(&self, keys: &StringList) -> Result<Option<ChunkId>> {
        let mut is_collation_equal = vec![false; keys.len()];
        self.collation_equal_keys.find_keys(keys, |index, _| {
            is_collation_equal[index] = true;
            Ok(())
        })?;
        let mut is_known = vec![false; keys.len()];
        let mut reinserted_slots = BTreeMap::<ChunkId, Vec<u32>>::new();
        self.index.find_records(keys, |index, record| {
            is_known[index] = true;
            if !is_collation_equal[index] {
                reinserted_slots.entry(self.chunks[record.chunk_index]).or_default().push(record.slot);
            }
        })?;
        for (chunk, slots) in reinserted_slots {
            self.ledger_sender.send_mutation(Mutation::SetState {
                chunk,
                slots,
                state: State::Unsent,
                detail: TransitionData::None,
            });
        }
        let new_indices = Vec::from_iter((0..keys.len() as u32).filter(|&index| !is_known[index as usize]));
        if new_indices.is_empty() {
            return Ok(None);
        }
        let chunk = self.context.allocate_chunk_id(self.table_index);
        let skipped_slots = (0..)
            .zip(&new_indices)
            .filter(|(_, index)| is_collation_equal[**index as usize])
            .map(|(slot, _)| slot)
            .collect();
        let error = RecordError::new(
            Cause::SameKey,
            "under the source's collation, the key equals a key that was already sent",
        );
        self.ledger_sender.send_atomically([
            NewChunk::create_mutation(
                chunk,
                ledger::ChunkRange::Within(self.range_number),
                &keys.select_by_indices(&new_indices),
            )?,
            Mutation::SetState {
                chunk,
                slots: skipped_slots,
                state: State::Skipped,
                detail: TransitionData::Error(error),
            },
        ]);
        Ok(Some(chunk))
    }

    fn wait_for_commit(&self, chunk: ChunkId) -> Result<()> {
        self.ledger_sender.notify();
        while self.context.ledger.load_outcomes(chunk)?.is_none() && !self.context.cancellation.is_cancelled() {
            std::thread::sleep(COMMIT_POLL_INTERVAL);
        }
        Ok(())
    }
}
