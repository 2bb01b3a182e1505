//! Maps each request of the engine to a DynamoDB operation.

use super::session::DynamoDbSession;
use crate::record::{Batch, SentDigests};
use crate::targets::{BatchResponse, Request, Session};
use crate::transform::Transformer;

impl Session for DynamoDbSession<'_> {
    fn execute(&mut self, request: Request<'_>, _: &Transformer, batch: &Batch) -> BatchResponse {
        match request {
            Request::Create => self.write_items(batch, self.context.overwrites_items()),
            Request::Overwrite => self.write_items(batch, true),
            Request::Replace(versions) => {
                let get_version = |row_index: u32| versions[batch.chunk.slots[row_index as usize] as usize];
                self.repair_items(batch, &get_version)
            }
            Request::Compare(Some(sent_digests)) => self.compare_items(batch, sent_digests),
            Request::Compare(None) | Request::Locate(_) => self.compare_items(batch, &SentDigests::default()),
        }
    }

    fn release_buffers(&mut self) {
        // No buffer outlives a request.
    }
}
