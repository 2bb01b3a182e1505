//! What a reconciliation found, and the state that each such record gets.

use std::collections::BTreeMap;

use super::search::{SlotsByChunk, count_slots};
use crate::engine::context::JobContext;
use crate::engine::options::RunOptions;
use crate::error::Result;
use crate::ledger::{LedgerWriter, Mutation, TransitionData};
use crate::record::{Cause, ChunkId, RecordError, State};

#[derive(Default)]
pub struct Losses {
    pub absent: SlotsByChunk,
    /// The target has an older row in their place.
    pub outdated: SlotsByChunk,
    /// Not found by the values that their rows have now, which may not be those that were sent.
    pub uncertain: SlotsByChunk,
    /// Another row has their key, next to records that were lost.
    pub displaced: SlotsByChunk,
    /// By chunk, and by the bound table whose record has their row.
    pub collisions: BTreeMap<(ChunkId, usize), Vec<u32>>,
    pub unlinked: SlotsByChunk,
    pub keyless_tables: Vec<usize>,
}

impl Losses {
    /// Commits the new states. Returns whether any record is pending again.
    pub fn apply(
        self,
        context: &JobContext<'_>,
        ledger_writer: &mut LedgerWriter<'_>,
        options: RunOptions,
    ) -> Result<bool> {
        let Self { absent, outdated, uncertain, displaced, collisions, unlinked, keyless_tables } = self;
        let mut has_pending = !(absent.is_empty() && outdated.is_empty() && unlinked.is_empty());
        for (slots, description) in [
            (&absent, "the target lacks records that it acknowledged; delivering them again"),
            (&outdated, "the target has other values for records that it acknowledged; delivering them again"),
            (&uncertain, "the target may have lost records that it acknowledged; they are unknown"),
            (&displaced, "other rows have the keys of records next to lost ones; they are unknown"),
            (&unlinked, "the association table lacks the rows of delivered records; writing them"),
        ] {
            if !slots.is_empty() {
                log::warn!("{description} (records: {})", count_slots(slots));
            }
        }
        if !(absent.is_empty() && outdated.is_empty() && uncertain.is_empty()) {
            // They have association rows already, and may get other remote ids.
            RunOptions { repair: true, ..options }.save_modes(context.ledger)?;
        }
        let mut set_state =
            |chunk, slots, state, detail| ledger_writer.apply(Mutation::SetState { chunk, slots, state, detail });
        for (chunk, slots) in unlinked {
            set_state(chunk, slots, State::Delivered, TransitionData::None)?;
        }
        for (chunk, slots) in absent.into_iter().chain(outdated) {
            set_state(chunk, slots, State::Sending, TransitionData::None)?;
        }
        for (chunk, slots) in uncertain {
            set_state(chunk, slots, State::Unknown, TransitionData::Error(create_not_found_reason()))?;
        }
        for (chunk, slots) in displaced {
            let message = "the target lost the records next to it, and has other values under its key: the \
                           application has reused its id, or the row has changed";
            set_state(chunk, slots, State::Unknown, TransitionData::Error(RecordError::new(Cause::Conflict, message)))?;
        }
        for ((chunk, owner), slots) in collisions {
            let message = format!(
                "it collides with a record of `{}` that has the same key in the target, and `on_conflict = \"update\"` \
                 keeps only one of them; give them distinct keys",
                context.bound_job.tables[owner].source.format_label()
            );
            set_state(chunk, slots, State::Failed, TransitionData::Error(RecordError::new(Cause::Conflict, message)))?;
        }
        for table_index in keyless_tables {
            log::warn!(
                "the target lacks rows of `{}`, which has no key",
                context.bound_job.tables[table_index].source.format_label()
            );
            // One pending record has the whole table copied again.
            match context
                .ledger
                .load_headers(context.table_ids[table_index])?
                .into_iter()
                .find(|(_, header)| header.counts.read > 0)
            {
                Some((chunk, _)) => {
                    ledger_writer.apply(Mutation::SetState {
                        chunk,
                        slots: vec![0],
                        state: State::Unsent,
                        detail: TransitionData::None,
                    })?;
                    has_pending = true;
                }
                None => ledger_writer.clear_table(context.table_ids[table_index])?,
            }
        }
        ledger_writer.commit().map(|()| has_pending)
    }
}

pub fn create_not_found_reason() -> RecordError {
    let message = "it was delivered, and is not found by the values that its row has now: the target has lost it, or \
                   the row has changed";
    RecordError::new(Cause::NotFound, message)
}
