//! The ledger's thread. It commits the stages' mutations in groups, and releases work only after its commit.
//!
//! A batch reaches the senders only after a commit has marked it as being sent, and the association writers only after
//! a commit has marked it as delivered.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, RecvTimeoutError, Sender, TryRecvError};

use super::context::JobContext;
use super::executor::Executor;
use super::interruption::Interruptions;
use super::ledger_channel::{DeliveredBatch, LedgerReceiver, create_state_mutation};
use super::lookup_validation::{UNVALIDATED_LOOKUP_MESSAGE, create_unvalidated_lookup_error};
use super::state_machine::{AttemptState, Operation};
use super::supervisor::report_stalled_records;
use super::task::Task;
use crate::error::Result;
use crate::failpoint;
use crate::ledger::{LedgerWriter, Mutation, TransitionData};
use crate::monitor::StageMetrics;
use crate::record::{Cause, RecordError, State};

/// The longest that a mutation waits for its commit.
const COMMIT_INTERVAL: Duration = Duration::from_millis(25);
const PERIODIC_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// After this long with nothing in flight, no delivery is coming that could validate the lookup.
const VALIDATION_IDLE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Committer<'a, 'l> {
    pub executor: &'a Executor<'a>,
    pub interruptions: &'a Interruptions,
    pub metrics: &'a StageMetrics,
    pub ledger_writer: &'a mut LedgerWriter<'l>,
    pub ledger_receiver: LedgerReceiver,
    /// The operator confirms that the records in doubt are absent.
    pub resends_unknown: bool,
}

/// The tasks that the transformers have built, and that are not yet marked as being sent.
struct TaskQueue {
    receiver: Option<Receiver<Vec<Task>>>,
    received: VecDeque<Task>,
}

impl Committer<'_, '_> {
    /// Returns once every other stage has ended. Calls `spawn_senders` with the required thread count.
    pub fn run(
        mut self,
        tasks: Receiver<Vec<Task>>,
        association_writers: Sender<Vec<DeliveredBatch>>,
        spawn_senders: impl FnMut(usize),
    ) -> Result<()> {
        let queue = TaskQueue { receiver: Some(tasks), received: VecDeque::new() };
        self.dispatch_tasks(queue, &association_writers, spawn_senders)?;
        self.drain_dispatcher(association_writers)?;

        let mut checked_at = Instant::now();
        while self.ledger_receiver.wakeups.recv_timeout(COMMIT_INTERVAL) != Err(RecvTimeoutError::Disconnected) {
            self.commit(None, None)?;
            self.run_periodic_checks(&mut checked_at);
        }
        self.commit(None, None)
    }

    /// Returns once the run is cancelled, or no task is in flight and none will be.
    fn dispatch_tasks(
        &mut self,
        mut queue: TaskQueue,
        association_writers: &Sender<Vec<DeliveredBatch>>,
        mut spawn_senders: impl FnMut(usize),
    ) -> Result<()> {
        let Executor { context, dispatcher, lookup_validator } = self.executor;
        let mut checked_at = Instant::now();
        let mut last_busy_at = Instant::now();
        while !context.cancellation.is_cancelled() {
            // The capacity is read first, so the outcomes that freed it are in this commit.
            let capacity = dispatcher.get_free_capacity();
            let write_limit = lookup_validator.get_send_limit(dispatcher.lock_state().count_outstanding_writes());
            let admitted = queue.take_tasks(capacity, write_limit);
            let is_marked = |task: &&Task| {
                task.attempt.operation != Operation::ValidateLookup && !failpoint::is_failpoint_enabled("no-gate")
            };
            let create_mark = |task: &Task| create_state_mutation(&task.batch, State::Sending, TransitionData::None);
            self.commit(admitted.iter().filter(is_marked).map(create_mark), Some(association_writers))?;
            if admitted.iter().any(|task| task.attempt.operation.is_write()) {
                failpoint::trigger_failpoint("gated");
            }
            let sender_count = dispatcher.update(|state| {
                let requests = admitted.into_iter().flat_map(|task| task.into_requests(&context.limits));
                requests.for_each(|task| state.push_task(task));
                state.get_required_sender_count()
            });
            spawn_senders(sender_count);
            if self.is_finished(queue.is_exhausted(), &mut last_busy_at)? {
                break;
            }
            self.run_periodic_checks(&mut checked_at);
            let _ = self.ledger_receiver.wakeups.recv_timeout(COMMIT_INTERVAL);
        }
        Ok(())
    }

    /// Waits for the requests in flight, and returns the other tasks to pending, so that a graceful stop adds no doubt.
    fn drain_dispatcher(&mut self, association_writers: Sender<Vec<DeliveredBatch>>) -> Result<()> {
        let dispatcher = &self.executor.dispatcher;
        dispatcher.set_open(false);
        while dispatcher.lock_state().count_in_flight() > 0 {
            let _ = self.ledger_receiver.wakeups.recv_timeout(COMMIT_INTERVAL);
            self.commit(None, Some(&association_writers))?;
        }
        let queued = dispatcher.lock_state().drain_tasks();
        // A task that met a duplicate is not in doubt either: that request did not store it.
        let unsent = queued.iter().filter(|task| task.attempt.in_doubt_since.is_none());
        let marks = unsent.map(|task| create_state_mutation(&task.batch, State::Unsent, TransitionData::None));
        self.commit(marks, Some(&association_writers))
    }

    fn commit(
        &mut self,
        marks: impl IntoIterator<Item = Mutation>,
        association_writers: Option<&Sender<Vec<DeliveredBatch>>>,
    ) -> Result<()> {
        let JobContext { bound_job, capabilities, run_handle, .. } = self.executor.context;
        let is_countable = bound_job.target.as_relational_store().is_some();
        if capabilities.supports_lookup && !is_countable && self.ledger_receiver.has_messages() {
            self.interruptions.save_recent_deliveries(self.ledger_writer)?;
        }
        let delivered = self
            .metrics
            .commit_timer
            .time_operation(|| self.ledger_receiver.commit(self.ledger_writer, marks, run_handle))?;
        if let Some(association_writers) = association_writers.filter(|_| !delivered.is_empty()) {
            failpoint::trigger_failpoint("recorded");
            // If the writers have failed, the next run writes these rows.
            let _ = association_writers.send(delivered);
        }
        failpoint::trigger_panic_failpoint("panic-in-commit");
        Ok(())
    }

    /// Also releases the blocked tasks that the lookup's validation allows.
    fn is_finished(&mut self, is_input_exhausted: bool, last_busy_at: &mut Instant) -> Result<bool> {
        let Executor { dispatcher, lookup_validator, .. } = self.executor;
        let last_found_at = lookup_validator.get_last_found_at();
        let (is_idle, is_paused, has_blocked) = dispatcher.update(|state| {
            if let Some(last_found_at) = last_found_at {
                state.release_blocked_tasks(last_found_at);
            }
            if state.has_blocked_tasks()
                && let Some(record) = lookup_validator.take_validation_record()
            {
                let attempt = AttemptState {
                    operation: Operation::ValidateLookup,
                    in_doubt_since: Some(Instant::now()),
                    ..AttemptState::default()
                };
                state.push_task(Task::new(record, attempt));
            }
            (state.is_idle(), state.is_paused(), state.has_blocked_tasks())
        });
        if !is_idle || is_paused {
            *last_busy_at = Instant::now();
        } else if has_blocked
            && lookup_validator.get_last_found_at().is_none()
            && (is_input_exhausted || last_busy_at.elapsed() > VALIDATION_IDLE_TIMEOUT)
        {
            self.resolve_blocked_tasks()?;
        }
        Ok(is_input_exhausted && is_idle && !has_blocked)
    }

    /// Handles the records in doubt that the lookup finds absent, when no delivery is coming that could validate it.
    fn resolve_blocked_tasks(&mut self) -> Result<()> {
        let Executor { context, dispatcher, .. } = self.executor;
        let blocked_count = dispatcher.lock_state().count_blocked_records();
        if self.resends_unknown {
            dispatcher.update(|state| state.release_one_blocked_task());
        } else if blocked_count > context.limits.max_write_batch_size {
            context.cancellation.cancel_with_error(create_unvalidated_lookup_error(blocked_count));
        } else {
            for Task { batch, .. } in dispatcher.update(|state| state.take_blocked_tasks()) {
                let detail = TransitionData::Error(RecordError::new(Cause::Interrupted, UNVALIDATED_LOOKUP_MESSAGE));
                self.ledger_writer.apply(create_state_mutation(&batch, State::Unknown, detail))?;
            }
        }
        Ok(())
    }

    fn run_periodic_checks(&self, checked_at: &mut Instant) {
        let Executor { context, dispatcher, .. } = self.executor;
        context.run_handle.set_wait_reason("target", dispatcher.lock_state().get_wait_reason());
        if checked_at.elapsed() >= PERIODIC_CHECK_INTERVAL {
            *checked_at = Instant::now();
            let cancel_run = |error| context.cancellation.cancel_with_error(error);
            context.ledger.check_free_space().unwrap_or_else(cancel_run);
            report_stalled_records(self.executor, self.metrics, self.ledger_writer).unwrap_or_else(cancel_run);
        }
    }
}

impl TaskQueue {
    /// Takes up to `capacity` tasks in order, of which at most `write_limit` are writes.
    fn take_tasks(&mut self, capacity: usize, write_limit: usize) -> Vec<Task> {
        while let Some(receiver) = self.receiver.as_ref().filter(|_| self.received.len() <= capacity) {
            match receiver.try_recv() {
                Ok(tasks) => self.received.extend(tasks),
                Err(TryRecvError::Empty) => break,
                Err(TryRecvError::Disconnected) => self.receiver = None,
            }
        }
        let mut write_count = 0;
        let is_within_limit = |task: &&Task| {
            write_count += usize::from(task.attempt.operation.is_write());
            write_count <= write_limit
        };
        let task_count = self.received.iter().take(capacity).take_while(is_within_limit).count();
        self.received.drain(..task_count).collect()
    }

    fn is_exhausted(&self) -> bool {
        self.receiver.is_none() && self.received.is_empty()
    }
}
