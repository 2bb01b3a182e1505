//! Digests of the records that may be in flight. They distinguish a record's own earlier version in the target from
//! another owner's row, and are deleted once their chunk has no pending record.

use hashbrown::HashMap;

use super::Ledger;
use super::format::{self, KeyPrefix};
use super::store::compress;
use super::writer::Mutation;
use crate::error::Result;
use crate::record::{ChunkId, SentDigests};

/// Each record's slot, as a delta from the previous slot, and its digest. A chunk's frames are concatenated in its
/// pages.
type Frame = (Vec<u32>, Vec<[u8; 4]>);

/// Encodes on the caller's thread. `digests` holds `(slot, digest)` pairs.
pub fn create_digests_mutation(chunk: ChunkId, mut digests: Vec<(u32, u32)>) -> Result<Mutation> {
    digests.sort_unstable();
    let deltas = digests.iter().scan(0, |previous, (slot, _)| Some(slot - std::mem::replace(previous, *slot)));
    let frame: Frame = (deltas.collect(), digests.iter().map(|(_, digest)| digest.to_le_bytes()).collect());
    Ok(Mutation::AddDigests { chunk, compressed: compress(&format::encode(&frame)?)? })
}

impl Ledger {
    pub fn get_digests(&self, chunk: ChunkId) -> Result<SentDigests> {
        let commit_guard = self.store.block_commits();
        let bytes = self.store.read_blob(&KeyPrefix::Digests.to_chunk_key(chunk))?;
        drop(commit_guard);
        let mut by_slot: HashMap<u32, Vec<u32>> = HashMap::new();
        for (deltas, digests) in self.store.require_decoded(format::decode_sequence::<Frame>(&bytes))? {
            let mut slot = 0u32;
            for (delta, digest) in deltas.into_iter().zip(digests) {
                slot = slot.wrapping_add(delta);
                by_slot.entry(slot).or_default().push(u32::from_le_bytes(digest));
            }
        }
        Ok(SentDigests(by_slot))
    }
}
