//! The transformer stage: turns each chunk that was read into tasks for the committer.

use std::sync::Arc;
use std::time::Instant;

use crossbeam::channel::{Receiver, Sender};

use super::context::JobContext;
use super::ledger_channel::LedgerSender;
use super::lookup_validation::LookupValidator;
use super::prepare::PreparedChunk;
use super::read_task::{DeliveryStatus, ReadChunk, create_row_gone_reason};
use super::state_machine::{AttemptState, Operation};
use super::task::Task;
use crate::error::Result;
use crate::ledger::create_digests_mutation;
use crate::monitor::StageMetrics;
use crate::record::{Batch, Cause, Chunk, RecordError, SentDigests, State};
use crate::transform;

pub struct TransformerStage<'a> {
    pub context: &'a JobContext<'a>,
    pub ledger_sender: LedgerSender<'a>,
    pub lookup_validator: &'a LookupValidator,
    /// Earlier runs sent nothing after this.
    pub run_started_at: Instant,
    pub is_adopting: bool,
    /// False for a worker, whose ledger does not outlive it.
    pub records_digests: bool,
}

impl TransformerStage<'_> {
    pub fn run(
        &self,
        chunks: &Receiver<ReadChunk>,
        committer: Sender<Vec<Task>>,
        metrics: &StageMetrics,
    ) -> Result<()> {
        for read_chunk in chunks {
            let tasks = metrics.transform_timer.time_operation(|| self.build_tasks(read_chunk))?;
            if committer.send(tasks).is_err() {
                break;
            }
            self.ledger_sender.notify();
        }
        drop(committer);
        self.ledger_sender.notify();
        Ok(())
    }

    fn build_tasks(&self, ReadChunk { chunk, statuses, .. }: ReadChunk) -> Result<Vec<Task>> {
        let context = self.context;
        let mut prepared = PreparedChunk::transform(context.bound_job, chunk, Some(context.cancellation))?;
        let sent_digests = self.load_sent_digests(&prepared.chunk, &statuses)?;
        let select_rows = |status| prepared.select_rows(|index| statuses[index] == status);
        let mut validation_rows = select_rows(DeliveryStatus::ValidationRecord);
        let in_doubt_rows = select_rows(DeliveryStatus::InDoubt);
        let unsent_rows = select_rows(DeliveryStatus::Unsent);

        let mut tasks = Vec::new();
        if !validation_rows.is_empty() && self.lookup_validator.claim_first_validation() {
            validation_rows.truncate(1);
            let attempt = AttemptState {
                operation: Operation::ValidateLookup,
                in_doubt_since: Some(self.run_started_at),
                ..AttemptState::default()
            };
            self.add_tasks(&mut prepared, &validation_rows, &attempt, &mut tasks)?;
        }
        match AttemptState::in_doubt(&context.capabilities, self.run_started_at) {
            Some(attempt) => {
                let attempt = AttemptState { sent_digests: sent_digests.clone(), ..attempt };
                self.add_tasks(&mut prepared, &in_doubt_rows, &attempt, &mut tasks)?;
            }
            None => self.finalize_as_unknown(&prepared.chunk, in_doubt_rows),
        }
        self.add_tasks(&mut prepared, &unsent_rows, &AttemptState::default(), &mut tasks)?;

        let PreparedChunk { chunk, mut failures, .. } = prepared;
        failures.retain(|(row_index, _)| statuses[*row_index as usize] != DeliveryStatus::InDoubtRowDeleted);
        let failed =
            failures.into_iter().map(|(row_index, reason)| (row_index, transform::get_failure_state(&reason), reason));
        let deleted = (0..).zip(&statuses).filter(|(_, status)| **status == DeliveryStatus::InDoubtRowDeleted);
        let deleted = deleted.map(|(row_index, _)| (row_index, State::Skipped, create_row_gone_reason()));
        for (row_index, state, reason) in failed.chain(deleted) {
            let batch = Batch { chunk: Arc::clone(&chunk), destination_index: 0, row_indices: vec![row_index] };
            match statuses[row_index as usize] {
                DeliveryStatus::Unsent => self.ledger_sender.finalize_records(&batch, state, reason),
                DeliveryStatus::InDoubt | DeliveryStatus::InDoubtRowDeleted => {
                    tasks.extend(self.build_lookup_task(batch, (state, reason), sent_digests.as_ref()));
                }
                DeliveryStatus::ValidationRecord | DeliveryStatus::Finalized => {}
            }
        }
        Ok(tasks)
    }

    fn load_sent_digests(&self, chunk: &Chunk, statuses: &[DeliveryStatus]) -> Result<Option<Arc<SentDigests>>> {
        if !statuses.iter().any(|status| matches!(status, DeliveryStatus::InDoubt | DeliveryStatus::InDoubtRowDeleted))
        {
            return Ok(None);
        }
        let sent_digests = self.context.ledger.get_digests(chunk.id)?;
        Ok((!sent_digests.0.is_empty()).then(|| Arc::new(sent_digests)))
    }

    fn finalize_as_unknown(&self, chunk: &Arc<Chunk>, row_indices: Vec<u32>) {
        if row_indices.is_empty() {
            return;
        }
        let message = if self.is_adopting {
            "it has no association row, and the run whose ledger was lost may have sent it"
        } else {
            "the run ended while it was being sent"
        };
        let batch = Batch { chunk: Arc::clone(chunk), destination_index: 0, row_indices };
        self.ledger_sender.finalize_records(&batch, State::Unknown, RecordError::new(Cause::Interrupted, message));
    }

    /// For one record in doubt that cannot be sent again. It becomes unknown if it cannot be looked up either.
    fn build_lookup_task(
        &self,
        batch: Batch,
        if_absent: (State, RecordError),
        sent_digests: Option<&Arc<SentDigests>>,
    ) -> Option<Task> {
        let (chunk, row_index) = (&batch.chunk, batch.row_indices[0]);
        let bound_job = self.context.bound_job;
        let sent_digests = sent_digests.filter(|sent| sent.has_slot(chunk.slots[row_index as usize])).cloned();
        // Without a digest, a row under its key may be another record's.
        let is_recognizable = || sent_digests.is_some() || !bound_job.target.can_collide(chunk.table_index);
        let destination = bound_job.target.find_destination_by_key(
            &bound_job.tables[chunk.table_index].transformer,
            chunk,
            row_index,
        );
        let Some(destination_index) = destination.filter(|_| is_recognizable()) else {
            self.ledger_sender.finalize_records(&batch, State::Unknown, if_absent.1);
            return None;
        };
        let attempt = AttemptState {
            operation: Operation::Lookup,
            in_doubt_since: Some(self.run_started_at),
            state_if_absent: Some(if_absent),
            lacks_row: true,
            sent_digests,
            ..AttemptState::default()
        };
        Some(Task::new(Batch { destination_index, ..batch }, attempt))
    }

    fn add_tasks(
        &self,
        prepared: &mut PreparedChunk,
        row_indices: &[u32],
        attempt: &AttemptState,
        tasks: &mut Vec<Task>,
    ) -> Result<()> {
        let mut digests_by_slot = Vec::new();
        for mut batch in prepared.build_batches(self.context.bound_job, row_indices)? {
            let digests = self.compute_digests(&batch)?;
            let mut changed_rows = Vec::new();
            for (&row_index, digest) in batch.row_indices.iter().zip(digests) {
                let slot = batch.chunk.slots[row_index as usize];
                digests_by_slot.push((slot, digest));
                if attempt.sent_digests.as_ref().is_some_and(|sent| sent.has_other_version(slot, digest)) {
                    changed_rows.push(row_index);
                }
            }
            // A record that is found by its row's values is absent once they change, whether it was stored or not.
            if !changed_rows.is_empty() && self.context.can_double_changed_rows(batch.chunk.table_index)? {
                batch.row_indices.retain(|row_index| !changed_rows.contains(row_index));
                let message = "its row changed while it was in doubt, and the target may hold it under the old values";
                let state_if_absent = Some((State::Unknown, RecordError::new(Cause::NotFound, message)));
                tasks.push(Task::new(
                    batch.with_row_indices(changed_rows),
                    AttemptState { operation: Operation::Lookup, state_if_absent, ..attempt.clone() },
                ));
            }
            if !batch.row_indices.is_empty() {
                tasks.push(Task::new(batch, attempt.clone()));
            }
        }
        // This precedes the tasks on their way to the committer, so no record is marked as being sent without its digest.
        if !digests_by_slot.is_empty() {
            self.ledger_sender.send_mutation(create_digests_mutation(prepared.chunk.id, digests_by_slot)?);
        }
        Ok(())
    }

    /// Empty if the target needs none.
    fn compute_digests(&self, batch: &Batch) -> Result<Vec<u32>> {
        if !self.records_digests {
            return Ok(Vec::new());
        }
        let JobContext { bound_job, ledger, .. } = self.context;
        self.context.retry_during_outage("target table", || bound_job.target.compute_digests(ledger, batch))
    }
}
