//! What the last reconciliation established, kept in the ledger's metadata.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::ledger::Ledger;
use crate::record::{ChunkId, TableId};

const MEMO: &str = "reconciliation";

#[derive(Default, Serialize, Deserialize)]
pub struct Checkpoint {
    /// For each counted group of tables: its rows less its done records, when all of those were last known to be there.
    pub surpluses: BTreeMap<String, i64>,
    /// For each table, the first chunk that was added since the last check at the end of a run.
    first_new_chunks: BTreeMap<TableId, u32>,
    /// The slots of older chunks that were sent since then.
    resent_slots: Slots,
    /// The slots that `resolve` made done. The operator vouches for them, whatever a lookup says.
    resolved_slots: Slots,
    /// The tables whose target had rows before their first delivery.
    pub prefilled_tables: BTreeSet<TableId>,
    /// By table, the chunk and slot of one absent record that is sent again before the others. If the lookup does not
    /// find it afterwards, the lookup is at fault, and the others would have been doubled.
    pub canaries: BTreeMap<TableId, (u32, u32)>,
    /// The connection was lost since the oldest unchecked delivery, so the target may have been restored.
    #[serde(skip)]
    pub was_disconnected: bool,
}

type Slots = BTreeMap<(TableId, u32), BTreeSet<u32>>;

impl Checkpoint {
    pub fn load(ledger: &Ledger) -> Result<Self> {
        Ok(ledger.get_metadata(MEMO)?.unwrap_or_default())
    }

    pub fn save(&self, ledger: &Ledger) -> Result<()> {
        ledger.set_metadata(MEMO, self)
    }

    /// A table's chunks from before its first checkpoint count as old: the target may have changed them since on purpose.
    pub fn add_table(&mut self, table: TableId, next_chunk: u32) {
        let first_new = self.first_new_chunks.entry(table).or_insert(next_chunk);
        *first_new = next_chunk.min(*first_new);
    }

    pub fn mark_checked(&mut self, table: TableId, next_chunk: u32) {
        self.first_new_chunks.insert(table, next_chunk);
        self.resent_slots.extract_if((table, 0)..=(table, u32::MAX), |_, _| true).for_each(drop);
    }

    pub fn is_new_chunk(&self, chunk: ChunkId) -> bool {
        self.first_new_chunks.get(&chunk.table).is_none_or(|first_new| chunk.number >= *first_new)
    }

    pub fn has_unchecked(&self, chunk: ChunkId) -> bool {
        self.is_new_chunk(chunk) || self.resent_slots.contains_key(&(chunk.table, chunk.number))
    }

    pub fn is_unchecked(&self, chunk: ChunkId, slot: u32) -> bool {
        self.is_new_chunk(chunk) || contains_slot(&self.resent_slots, chunk, slot)
    }

    pub fn add_resent(&mut self, chunk: ChunkId, slots: impl Iterator<Item = u32>) {
        self.resent_slots.entry((chunk.table, chunk.number)).or_default().extend(slots);
    }

    pub fn is_resolved(&self, chunk: ChunkId, slot: u32) -> bool {
        contains_slot(&self.resolved_slots, chunk, slot)
    }

    pub fn add_resolved(&mut self, chunk: ChunkId, slots: &[u32]) {
        self.resolved_slots.entry((chunk.table, chunk.number)).or_default().extend(slots);
    }
}

fn contains_slot(slots: &Slots, chunk: ChunkId, slot: u32) -> bool {
    slots.get(&(chunk.table, chunk.number)).is_some_and(|slots| slots.contains(&slot))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ledger::assert_layout;

    #[test]
    fn the_stored_layout_does_not_change() {
        let checkpoint = Checkpoint {
            surpluses: [("t".into(), -1)].into(),
            first_new_chunks: [(2, 3)].into(),
            resent_slots: [((4, 5), [6].into())].into(),
            resolved_slots: [((7, 8), [9].into())].into(),
            prefilled_tables: [10].into(),
            canaries: [(11, (12, 13))].into(),
            was_disconnected: true,
        };
        let expected = (
            vec![("t", -1i64)],
            vec![(2u32, 3u32)],
            vec![(4u32, 5u32, vec![6u32])],
            vec![(7u32, 8u32, vec![9u32])],
            vec![10u32],
            vec![(11u32, 12u32, 13u32)],
        );
        assert_layout(&checkpoint, &expected);
    }
}
