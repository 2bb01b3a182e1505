//! What the readers are asked to read, and what they produce.

use std::sync::Arc;

use super::rescan;
use crate::record::{Cause, Chunk, ChunkId, KeyRange, RecordError, StringList};

pub enum ReadTask {
    /// A range that has never been read.
    Range(KeyRange),
    /// Such a range, to be cut into `part_count` parts.
    Split {
        bounds: KeyRange,
        part_count: u64,
        rows_per_part: u64,
    },
    /// A chunk that has pending records.
    Pending(ChunkId),
    /// Records of one chunk, from the given index on.
    KeyList(Arc<KeyList>, usize),
    /// A chunk that a coordinator has assigned to this worker.
    Assignment(Arc<KeyList>),
    Rescan(rescan::RescanRange),
}

pub struct KeyList {
    pub chunk: ChunkId,
    /// The slot and status of each key.
    pub records: Vec<(u32, DeliveryStatus)>,
    pub keys: StringList,
    /// A range that held exactly these keys, if one is known.
    pub bounds: Option<KeyRange>,
}

/// The status of a record when it is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeliveryStatus {
    Unsent,
    /// An earlier run may have delivered it.
    InDoubt,
    /// In doubt, and its row has left the source since.
    InDoubtRowDeleted,
    /// Adopted, and looked up only to validate the lookup.
    ValidationRecord,
    Finalized,
}

pub struct ReadChunk {
    pub chunk: Chunk,
    /// One for each record.
    pub statuses: Vec<DeliveryStatus>,
    /// Its range, if that was read for the first time.
    pub bounds: Option<KeyRange>,
}

pub fn create_row_gone_reason() -> RecordError {
    RecordError::new(Cause::RowGone, "the row has left the source, or no longer meets `where`")
}
