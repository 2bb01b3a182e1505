//! The channel from the stages to the ledger's thread. One thread's mutations are applied in the order of sending.

use std::fmt::Write;

use crossbeam::channel::{self, Receiver, Sender};
use log::Level;

use crate::binding::BoundJob;
use crate::error::Result;
use crate::ledger::{LedgerWriter, Mutation, TransitionData};
use crate::monitor::RunHandle;
use crate::record::{Batch, RecordError, State, StringList};

/// The log target of the lines about single records. One message holds the lines of a batch.
pub const RECORD_LOG_TARGET: &str = "rowferry::record";

enum Message {
    Mutation(Mutation),
    /// Applied in one commit.
    MutationPair(Box<[Mutation; 2]>),
    /// Passed to the association writers after the next commit.
    Delivered(DeliveredBatch),
}

#[derive(Clone)]
pub struct DeliveredBatch {
    pub batch: Batch,
    /// One for each record, or empty.
    pub remote_ids: StringList,
}

#[derive(Clone)]
pub struct LedgerSender<'a> {
    bound_job: &'a BoundJob,
    messages: Sender<Message>,
    wakeups: Sender<()>,
}

pub struct LedgerReceiver {
    messages: Receiver<Message>,
    /// A message alone wakes nobody, so that many share a commit. Disconnected once every sender is dropped.
    pub wakeups: Receiver<()>,
}

pub fn create_ledger_channel(bound_job: &BoundJob) -> (LedgerSender<'_>, LedgerReceiver) {
    let (message_sender, messages) = channel::unbounded();
    let (wakeup_sender, wakeups) = channel::bounded(1);
    (LedgerSender { bound_job, messages: message_sender, wakeups: wakeup_sender }, LedgerReceiver { messages, wakeups })
}

pub fn create_state_mutation(batch: &Batch, state: State, detail: TransitionData) -> Mutation {
    Mutation::SetState { chunk: batch.chunk.id, slots: batch.list_slots(), state, detail }
}

impl LedgerReceiver {
    /// Applies the mutations received so far and then `marks`, commits them, and publishes the new counts. Returns the
    /// delivered batches that the commit has recorded.
    pub fn commit(
        &self,
        ledger_writer: &mut LedgerWriter<'_>,
        marks: impl IntoIterator<Item = Mutation>,
        run_handle: &RunHandle,
    ) -> Result<Vec<DeliveredBatch>> {
        let mut delivered = Vec::new();
        for message in self.messages.try_iter().take(self.messages.len()) {
            match message {
                Message::Mutation(mutation) => ledger_writer.apply(mutation)?,
                Message::MutationPair(pair) => {
                    (*pair).into_iter().try_for_each(|mutation| ledger_writer.apply(mutation))?
                }
                Message::Delivered(batch) => delivered.push(batch),
            }
        }
        marks.into_iter().try_for_each(|mark| ledger_writer.apply(mark))?;
        ledger_writer.commit()?;
        run_handle.publish_ledger_progress(ledger_writer, false);
        Ok(delivered)
    }

    pub fn has_messages(&self) -> bool {
        !self.messages.is_empty()
    }
}

impl LedgerSender<'_> {
    /// Asks for a commit without waiting for the committer's interval.
    pub fn notify(&self) {
        let _ = self.wakeups.try_send(());
    }

    pub fn send_mutation(&self, mutation: Mutation) {
        self.send(Message::Mutation(mutation));
    }

    pub fn send_atomically(&self, mutations: [Mutation; 2]) {
        self.send(Message::MutationPair(Box::new(mutations)));
    }

    pub fn request_associations(&self, delivered: DeliveredBatch) {
        self.send(Message::Delivered(delivered));
    }

    pub fn set_state(&self, batch: &Batch, state: State, detail: TransitionData) {
        self.send_mutation(create_state_mutation(batch, state, detail));
    }

    /// Marks the records as failed, unknown or skipped.
    pub fn finalize_records(&self, batch: &Batch, state: State, mut reason: RecordError) {
        let redactor = &self.bound_job.tables[batch.chunk.table_index].transformer.redactor;
        reason.message = redactor.redact_records(&reason.message, &batch.chunk, &batch.row_indices);
        self.log_records(batch, format_args!("{} {}: {}", state.name(), reason.cause, reason.message));
        self.set_state(batch, state, TransitionData::Error(reason));
    }

    pub fn mark_delivered(&self, batch: Batch, remote_ids: StringList) {
        self.log_records(&batch, format_args!("delivered"));
        if self.bound_job.tables[batch.chunk.table_index].association.is_none() {
            return self.set_state(&batch, State::Done, TransitionData::RemoteIds(remote_ids));
        }
        self.set_state(&batch, State::Delivered, TransitionData::RemoteIds(remote_ids.clone()));
        self.request_associations(DeliveredBatch { batch, remote_ids });
    }

    /// If the ledger's thread has failed, the run is cancelled and the next one finds these records in doubt.
    fn send(&self, message: Message) {
        let _ = self.messages.send(message);
    }

    fn log_records(&self, batch: &Batch, outcome: std::fmt::Arguments<'_>) {
        if !log::log_enabled!(target: RECORD_LOG_TARGET, Level::Debug) {
            return;
        }
        let table = self.bound_job.tables[batch.chunk.table_index].source.format_label();
        let outcome = outcome.to_string();
        let mut lines = String::with_capacity(batch.len() * (table.len() + outcome.len() + 56));
        for (key, &row_index) in batch.iter_keys().zip(&batch.row_indices) {
            lines.extend([&table, "/"]);
            if key.contains(char::is_control) {
                let _ = write!(lines, "{}", key.escape_debug());
            } else {
                lines.push_str(key);
            }
            if let Some(guid) = batch.chunk.guids.get(row_index as usize) {
                lines.extend([" ", guid.as_str()]);
            }
            lines.extend([" ", &outcome, "\n"]);
        }
        log::debug!(target: RECORD_LOG_TARGET, "{lines}");
    }
}
