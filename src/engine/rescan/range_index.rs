//! An index by key of the ledger's records of one key range.
//!
//! Keys that a rescan finds are added to their range as further chunks, so a range may have any size, and a source page
//! may have keys in all of its chunks. With this index each chunk is read once, whatever the number of pages.

use std::io;

use super::key_index::{KeyIndex, KeyIndexBuilder};
use crate::engine::hash_spill::describe_error;
use crate::error::Result;
use crate::ledger::{Ledger, RecordMetadata};
use crate::record::{ChunkId, State, StringList};

/// Never occurs in UTF-8.
const TERMINATOR: u8 = 0xFF;

pub struct RangeIndex(KeyIndex);

pub struct IndexedRecord<'a> {
    /// Index into the chunks that the index was built from.
    pub chunk_index: usize,
    pub slot: u32,
    pub state: State,
    /// Its `message` is empty.
    pub metadata: RecordMetadata<'a>,
}

impl RangeIndex {
    /// `visit_states` is called for each chunk, in order.
    pub fn build(ledger: &Ledger, chunks: &[ChunkId], mut visit_states: impl FnMut(&[State])) -> Result<Self> {
        let mut builder = KeyIndexBuilder::new(ledger.directory());
        let mut value = Vec::new();
        for (chunk_index, &chunk) in chunks.iter().enumerate() {
            let records = ledger.load_records(chunk)?;
            visit_states(&records.states);
            let metadata_by_slot = records.metadata_log.resolve_by_slot(&records.states);
            for (slot, ((key, &state), metadata)) in
                (0..).zip(records.keys.iter().zip(&records.states).zip(metadata_by_slot))
            {
                IndexedRecord { chunk_index, slot, state, metadata }.encode(&mut value);
                builder.insert(key, &value)?;
            }
        }
        builder.build().map(Self)
    }

    /// Calls `visit` with the index in `keys` of each key that the range has, and its record.
    pub fn find_records(&self, keys: &StringList, mut visit: impl FnMut(usize, IndexedRecord<'_>)) -> Result<()> {
        self.0.find_keys(keys, |index, value| {
            let record = IndexedRecord::decode(value);
            visit(index, record.ok_or_else(|| describe_error(io::ErrorKind::InvalidData.into()))?);
            Ok(())
        })
    }
}

impl<'a> IndexedRecord<'a> {
    fn encode(&self, bytes: &mut Vec<u8>) {
        bytes.clear();
        bytes.extend_from_slice(&(self.chunk_index as u32).to_be_bytes());
        bytes.extend_from_slice(&self.slot.to_be_bytes());
        bytes.push(self.state as u8);
        for text in [self.metadata.cause, self.metadata.guid, self.metadata.remote_id] {
            bytes.extend_from_slice(text.as_bytes());
            bytes.push(TERMINATOR);
        }
    }

    fn decode(bytes: &'a [u8]) -> Option<Self> {
        let (chunk_index, bytes) = bytes.split_first_chunk()?;
        let (slot, bytes) = bytes.split_first_chunk()?;
        let (&state_code, bytes) = bytes.split_first()?;
        let mut texts = bytes.split(|byte| *byte == TERMINATOR).map(|text| str::from_utf8(text).ok());
        Some(Self {
            chunk_index: u32::from_be_bytes(*chunk_index) as usize,
            slot: u32::from_be_bytes(*slot),
            state: State::ALL.into_iter().find(|state| *state as u8 == state_code)?,
            metadata: RecordMetadata {
                cause: texts.next()??,
                guid: texts.next()??,
                remote_id: texts.next()??,
                message: "",
            },
        })
    }
}
