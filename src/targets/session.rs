//! The requests that the engine sends to a target.

use super::response::BatchResponse;
use crate::record::{Batch, SentDigests};
use crate::transform::Transformer;

/// The `destination_index` of a batch that is only sent with [`Request::Locate`], and has no rows to route by.
pub const ANY_DESTINATION: u32 = u32::MAX;

/// One thread's connections and buffers.
pub trait Session {
    /// Returns exactly one outcome for each record of `batch`.
    fn execute(&mut self, request: Request<'_>, transformer: &Transformer, batch: &Batch) -> BatchResponse;

    /// Frees what the last request allocated for large records.
    fn release_buffers(&mut self);
}

/// The operation to apply to each record of a batch.
#[derive(Clone, Copy)]
pub enum Request<'a> {
    Create,
    /// Writes records over the different ones that a lookup found under their keys.
    Overwrite,
    /// Overwrites a record only if the target still stores this version of it. The versions are indexed by slot.
    Replace(&'a [u64]),
    /// Looks up each record, and compares it with the stored one if the target can return that.
    ///
    /// The digests are those of versions that earlier runs may have sent. A stored version that matches them is
    /// reported as `Outdated`, or is deleted if it is in another destination.
    Compare(Option<&'a SentDigests>),
    /// Tests whether each record exists in any destination of its table, without comparing values.
    ///
    /// With digests, which are for records without source rows, the stored version must match them.
    Locate(Option<&'a SentDigests>),
}
