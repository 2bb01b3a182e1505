//! Encodes the records of a chunk as items and item keys.

use std::sync::Arc;

use super::attribute::Item;
use super::route::Route;
use super::schema::{ItemKey, Schema};
use crate::record::{Chunk, RecordError};

/// A view of a chunk's records as items of one target table.
pub struct ChunkItems<'a> {
    pub route: &'a Route,
    pub schema: Arc<Schema>,
    pub chunk: &'a Chunk,
}

impl ChunkItems<'_> {
    pub fn build_key(&self, row_index: u32) -> Result<ItemKey, RecordError> {
        self.route.encoder.build_key(&self.schema, self.chunk.transformed_rows.get_row(row_index as usize))
    }

    /// Returns an empty item if the record cannot be encoded, which can happen after its source row was deleted.
    pub fn build_item(&self, row_index: u32) -> Item {
        let mut item_json = Vec::new();
        match self.encode_item(row_index, &mut item_json) {
            Ok(_) => serde_json::from_slice(&item_json).unwrap_or_default(),
            Err(_) => Item::new(),
        }
    }

    /// Appends the item's JSON to `output`, and returns the item size as DynamoDB computes it.
    pub fn encode_item(&self, row_index: u32, output: &mut Vec<u8>) -> Result<usize, RecordError> {
        self.route.encoder.encode_item(&self.schema, self.chunk.transformed_rows.get_row(row_index as usize), output)
    }
}
