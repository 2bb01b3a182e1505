//! Checks that the target still holds what the ledger has as done, and reopens what it has lost.
//!
//! The ledger says what the target once acknowledged. Targets fail over, are restored and are dropped, so the cheapest
//! check that can fail is made at each boundary of a run: a count where there is one, and otherwise a sample of lookups.
//! On a mismatch, every record is looked for. Nothing is sent here: a lost record is put in doubt, and the next attempt
//! delivers it by the usual rules.

mod boundary;
mod checkpoint;
mod counts;
mod lookups;
mod losses;
mod mismatch_runs;
mod overwrites;
mod probe;
mod sample;
mod search;

use std::time::Instant;

pub use boundary::Boundary;
use losses::Losses;
pub use losses::create_not_found_reason;
use search::RecordSearch;

use super::association_retry::defers_associations;
use super::executor::Executor;
use super::interruption::Interruptions;
use super::options::RunOptions;
use super::read_task::ReadTask;
use crate::config::OnConflict;
use crate::error::Result;
use crate::ledger::{LedgerWriter, Mutation};
use crate::record::State;

pub struct Reconciler<'a> {
    search: RecordSearch<'a>,
    interruptions: &'a Interruptions,
    options: RunOptions,
    /// False for `resolve`, which sends nothing and makes no claim about the target.
    is_enabled: bool,
}

impl<'a> Reconciler<'a> {
    pub fn new(
        executor: &'a Executor<'a>,
        interruptions: &'a Interruptions,
        options: RunOptions,
        table_indices: Vec<usize>,
    ) -> Result<Self> {
        Ok(Self { search: RecordSearch::new(executor, table_indices)?, interruptions, options, is_enabled: true })
    }

    pub fn observe_disconnect(&mut self) {
        self.search.checkpoint.was_disconnected = true;
    }

    /// Fails if the target holds a record of `tasks` that the ledger has never sent.
    pub fn check_not_delivered(&self, tasks: &[(usize, ReadTask)]) -> Result<()> {
        let capabilities = &self.search.context.capabilities;
        let can_double = capabilities.has_user_defined_lookup() && !capabilities.is_idempotent && !self.options.adopt;
        if self.is_enabled && can_double { probe::check_not_delivered(&self.search, tasks) } else { Ok(()) }
    }

    /// Exempts the records of `mutations` from all later checks, and turns this run's checks off.
    pub fn disable_for_resolve(&mut self, mutations: &[Mutation]) -> Result<()> {
        self.is_enabled = false;
        for mutation in mutations {
            if let Mutation::SetState { chunk, slots, .. } = mutation {
                self.search.checkpoint.add_resolved(*chunk, slots);
            }
        }
        self.search.checkpoint.save(self.search.context.ledger)
    }

    /// Records the slots of old chunks that are about to be sent, so that the check at the end covers them.
    pub fn record_pending(&mut self) -> Result<()> {
        for &table_index in &self.search.table_indices {
            for (chunk, header) in
                self.search.context.ledger.load_headers(self.search.context.table_ids[table_index])?
            {
                if header.counts.pending > 0 && !self.search.checkpoint.is_new_chunk(chunk) {
                    let states = self.search.context.ledger.load_records(chunk)?.states;
                    let is_sent = |(_, state): &(u32, State)| matches!(state, State::Unsent | State::Sending);
                    self.search.checkpoint.add_resent(chunk, (0..).zip(states).filter(is_sent).map(|(slot, _)| slot));
                }
            }
        }
        self.search.checkpoint.save(self.search.context.ledger)
    }

    /// Returns whether any record is pending again.
    pub fn reconcile(&mut self, ledger_writer: &mut LedgerWriter<'_>, boundary: Boundary) -> Result<bool> {
        let context = self.search.context;
        let started_at = Instant::now();
        if !self.is_enabled || context.cancellation.is_cancelled() {
            return Ok(false);
        }
        let mut losses = Losses::default();
        // With nothing to send, the count at the end follows at once.
        let is_counted = boundary != Boundary::Start { has_work: false }
            || self.search.table_indices.iter().any(|&table_index| !self.search.has_key(table_index));
        let has_unchecked = self
            .search
            .get_done_chunks(&self.search.table_indices)?
            .iter()
            .any(|(chunk, _)| self.search.checkpoint.has_unchecked(*chunk));
        if boundary != Boundary::Completion {
            self.search.checkpoint.was_disconnected |= has_unchecked;
        }
        let relational_store = context.bound_job.target.as_relational_store();
        if is_counted && let Some(store) = relational_store {
            counts::reconcile_target_counts(&mut self.search, store, boundary, &mut losses)?;
        }
        if boundary != Boundary::Completion && context.capabilities.on_conflict == OnConflict::Update {
            overwrites::check_latest_overwrites(&self.search, &mut losses)?;
        }
        if context.capabilities.supports_lookup
            && relational_store.is_none()
            && (has_unchecked || boundary != Boundary::Completion)
        {
            lookups::reconcile_by_sample(&mut self.search, self.interruptions, boundary, &mut losses)?;
            if boundary == Boundary::Completion && context.capabilities.on_conflict == OnConflict::Update {
                let colliding = Vec::from_iter(
                    (0..context.table_ids.len())
                        .filter(|&table_index| context.bound_job.target.can_collide(table_index)),
                );
                overwrites::check_overwrites(&self.search, &colliding, &mut losses)?;
            }
        }
        // An association table in a source that is down must delay no other source.
        if is_counted && !(boundary == Boundary::Reconnect && defers_associations(&context.bound_job.job)) {
            counts::reconcile_association_counts(&mut self.search, self.options.adopt, boundary, &mut losses)?;
        }
        let has_pending = losses.apply(context, ledger_writer, self.options)?;
        if boundary == Boundary::Completion && self.search.checkpoint.canaries.is_empty() {
            for &table_index in &self.search.table_indices {
                self.search
                    .checkpoint
                    .mark_checked(context.table_ids[table_index], context.get_next_chunk_number(table_index));
            }
        }
        self.search.checkpoint.save(context.ledger)?;
        if boundary == Boundary::Reconnect {
            self.interruptions.observe_check_duration(started_at.elapsed());
        }
        Ok(has_pending)
    }
}
