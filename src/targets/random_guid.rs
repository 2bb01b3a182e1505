//! The negative test of a lookup: a record whose GUID is replaced by a random one must be reported as absent.

use uuid::Uuid;

use crate::record::{Chunk, Guid};

pub struct RandomGuidProbe {
    record_guid: Guid,
    pub random_guid: Guid,
}

impl RandomGuidProbe {
    pub fn new(chunk: &Chunk, row_index: u32) -> Self {
        Self { record_guid: chunk.guids[row_index as usize], random_guid: Guid::from(Uuid::new_v4()) }
    }

    /// Replaces each occurrence of the record's GUID in `record_json`.
    pub fn replace_guid(&self, record_json: &[u8]) -> String {
        String::from_utf8_lossy(record_json).replace(self.record_guid.as_str(), self.random_guid.as_str())
    }
}
