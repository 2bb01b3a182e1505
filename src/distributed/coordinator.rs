//! The coordinator reads only keys from the source, posts them as assignments, and applies the workers' results to the
//! ledger. It replaces the committer of a single-host run: records are committed as `Sending` before they are posted.

use std::collections::{BTreeMap, VecDeque};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam::channel::{self, Receiver, TryRecvError};

use super::assignment::{Assignment, AssignmentRequest, AssignmentResult, Reconciliation, list_set_bits};
use super::protocol::{
    FAILURE_MESSAGE_ID, MessageCipher, SessionConfig, WorkerDirectives, compute_job_digests, to_json,
};
use super::redis_client::{QueueClient, QueueStatus, RedisEndpoint};
use crate::engine::context::JobContext;
use crate::engine::job_identity::compute_digest;
use crate::engine::ledger_channel::{LedgerReceiver, create_ledger_channel};
use crate::engine::options::RunScope;
use crate::engine::read_scheduler::ReadScheduler;
use crate::engine::read_task::{DeliveryStatus, ReadChunk, ReadTask};
use crate::engine::reader::ReadMode;
use crate::engine::run::{Distributor, PassCoordinator};
use crate::engine::stages::Stages;
use crate::engine::supervisor::{check_failure_threshold, report_stalled_records};
use crate::error::{Result, fatal};
use crate::failpoint;
use crate::ledger::{LedgerWriter, MetadataLog, Mutation, TransitionData};
use crate::monitor::Bottleneck;
use crate::record::{Counts, State, format_key};
use crate::retry::{create_outage_timeout_error, format_duration};
use crate::threads::abort_on_panic;

const POLL_INTERVAL: Duration = Duration::from_millis(10);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Bounds the data in Redis, which holds only these and the claimed assignments.
const UNCLAIMED_ASSIGNMENTS_PER_WORKER: usize = 3;
const MIN_ASSIGNMENT_SIZE: usize = 20;

/// Replaces `max_outage` as the wait for a worker after one has failed, since the next will probably fail too.
const TIMEOUT_AFTER_WORKER_FAILURE: Duration = Duration::from_secs(20);

/// The worker name under which the coordinator withdraws assignments.
const CONSUMER_NAME: &str = "coordinator";

/// The options of `run --queue`.
#[derive(Clone)]
pub struct QueueConfig {
    pub endpoint: RedisEndpoint,
    /// Time without a heartbeat from an assignment's owner after which another worker may claim it.
    pub claim_after: Duration,
}

struct Coordinator<'a> {
    context: &'a JobContext<'a>,
    stages: &'a Stages<'a>,
    client: QueueClient,
    session_config: SessionConfig,
    /// `None` while the contents of Redis may be inconsistent with `outstanding`.
    session: Option<Session>,
    unposted: VecDeque<Assignment>,
    outstanding: BTreeMap<u64, OutstandingAssignment>,
    last_assignment_id: u64,
    /// Tables without a key cannot be split into assignments, so the coordinator copies them itself.
    keyless_tasks: Vec<(usize, ReadTask)>,
    /// The last time at which a worker was connected or none was needed.
    worker_seen_at: Instant,
    /// The error of the last worker that failed. Cleared when a record is delivered.
    worker_failure: Option<String>,
    initial_counts: Counts,
}

struct Session {
    cipher: MessageCipher,
    poll_count: u64,
}

struct OutstandingAssignment {
    assignment: Assignment,
    stream_id: Option<String>,
    /// `None` once the assignment has been logged as stuck.
    posted_at: Option<Instant>,
}

struct AssignmentBatch {
    assignments: Vec<Assignment>,
    /// The readers have finished, and no assignment remains to be posted after these.
    is_last: bool,
}

impl Distributor for QueueConfig {
    fn start_coordinator<'a>(&self, stages: &'a Stages<'a>) -> Box<dyn PassCoordinator + 'a> {
        log::info!("coordinating on {}", self.endpoint);
        let context = stages.executor.context;
        Box::new(Coordinator {
            context,
            stages,
            client: QueueClient::new(&self.endpoint),
            session_config: SessionConfig {
                job_digests: compute_job_digests(context.bound_job),
                claim_after: self.claim_after,
                is_repair: stages.options.repair,
            },
            session: None,
            unposted: VecDeque::new(),
            outstanding: BTreeMap::new(),
            last_assignment_id: 0,
            keyless_tasks: Vec::new(),
            worker_seen_at: Instant::now(),
            worker_failure: None,
            initial_counts: context.run_handle.get_totals().counts,
        })
    }
}

impl PassCoordinator for Coordinator<'_> {
    fn run_pass(&mut self, ledger_writer: &mut LedgerWriter<'_>, mut tasks: Vec<(usize, ReadTask)>) {
        let context = self.context;
        let cancellation = context.cancellation;
        // Every pass lists these again, because they are not read before `finish_run`.
        let keyless_tasks = Vec::from_iter(
            tasks.extract_if(.., |(table_index, _)| !context.bound_job.tables[*table_index].source.has_key()),
        );
        if !keyless_tasks.is_empty() {
            self.keyless_tasks = keyless_tasks;
        }

        // An earlier single-host run may have left association rows unwritten.
        let pending_tasks = tasks.iter().filter_map(|(table_index, task)| match task {
            ReadTask::Pending(chunk_id) => Some((*table_index, ReadTask::Pending(*chunk_id))),
            _ => None,
        });
        let stages = self.stages;
        stages.run_pass(ledger_writer, pending_tasks.collect(), RunScope::AssociationsOnly);

        let scheduler = ReadScheduler::new(context, tasks);
        thread::scope(|scope| {
            let scheduler = &scheduler;
            let (ledger_sender, ledger_receiver) = create_ledger_channel(context.bound_job);
            let (chunk_sender, chunk_receiver) = channel::bounded(1);
            stages.spawn_readers(scope, scheduler, ReadMode::KeysOnly, ledger_sender, chunk_sender);
            let result = abort_on_panic(|| self.run_loop(ledger_writer, scheduler, &ledger_receiver, chunk_receiver));
            if let Err(error) = result {
                cancellation.cancel_with_error(error);
            }
        });
        if let Err(error) = scheduler.into_result() {
            cancellation.cancel_with_error(error);
        }
    }

    /// Closes the session, then copies the keyless tables. The workers exit, unless the run was cancelled: then they
    /// wait for the next coordinator.
    fn finish(mut self: Box<Self>, ledger_writer: &mut LedgerWriter<'_>) {
        let result = if self.context.cancellation.is_cancelled() {
            self.drain_assignments(ledger_writer).and_then(|()| self.client.close_session(false))
        } else {
            self.context.retry_during_outage("queue", || self.client.close_session(true))
        };
        if let Err(error) = result {
            log::warn!("cannot notify the workers that the session has ended: {error}");
        }
        self.stages.run_pass(ledger_writer, self.keyless_tasks, RunScope::All);
    }
}

impl Coordinator<'_> {
    fn run_loop(
        &mut self,
        ledger_writer: &mut LedgerWriter<'_>,
        scheduler: &ReadScheduler<'_, ReadTask>,
        ledger_receiver: &LedgerReceiver,
        chunk_receiver: Receiver<ReadChunk>,
    ) -> Result<()> {
        let context = self.context;
        let mut checked_at = Instant::now();
        while context.cancellation.sleep(POLL_INTERVAL) {
            let is_paused = self.stages.executor.apply_limits(scheduler.are_all_sources_throttled());
            let status = context.retry_during_outage("queue", || self.poll_queue(self.get_directives()))?;
            self.apply_results(ledger_writer, &status)?;

            let worker_count = status.preferred_sizes.len();
            let capacity =
                (UNCLAIMED_ASSIGNMENTS_PER_WORKER * worker_count.max(1)).saturating_sub(status.unclaimed_count);
            let preferred_size = status.preferred_sizes.iter().copied().min().unwrap_or(0);
            let max_size =
                preferred_size.max(MIN_ASSIGNMENT_SIZE).next_multiple_of(context.limits.max_write_batch_size);
            let AssignmentBatch { assignments, is_last } = self.take_assignments(&chunk_receiver, capacity, max_size);
            let bottleneck = if assignments.len() < capacity { Bottleneck::Source } else { Bottleneck::Workers };
            context.run_handle.set_throttle_status(is_paused, Some(bottleneck));
            // Must follow `take_assignments`, so that the mutations that create its chunks have been received.
            let marks = assignments.iter().map(|assignment| assignment.build_mutation(State::Sending));
            ledger_receiver.commit(ledger_writer, marks, context.run_handle)?;
            for assignment in assignments {
                self.post_assignment(assignment)?;
            }

            if is_last && self.outstanding.is_empty() {
                break;
            }
            self.check_worker_timeout(worker_count)?;
            if checked_at.elapsed() >= CHECK_INTERVAL {
                checked_at = Instant::now();
                self.run_periodic_checks(ledger_writer, is_paused)?;
            }
        }
        Ok(())
    }

    fn get_directives(&self) -> WorkerDirectives {
        let throttle = &self.stages.executor.dispatcher.lock_state().throttle;
        WorkerDirectives {
            row_rate: self.context.get_row_rate(),
            request_rate: throttle.rate,
            concurrency: throttle.concurrency,
            is_closing: false,
        }
    }

    /// Opens a new session if there is none, if Redis has lost data, or if an earlier reply was lost.
    fn poll_queue(&mut self, directives: WorkerDirectives) -> Result<QueueStatus> {
        loop {
            if let Some(status) = self.poll_current_session(directives)? {
                return Ok(status);
            }
            if !self.outstanding.is_empty() {
                log::warn!("{} may have lost data; requeuing the outstanding assignments", self.client.endpoint);
            }
            for outstanding in std::mem::take(&mut self.outstanding).into_values().rev() {
                self.unposted.push_front(outstanding.assignment.into_in_doubt());
            }
            self.open_session(directives)?;
        }
    }

    fn open_session(&mut self, directives: WorkerDirectives) -> Result<()> {
        let job_digest = compute_digest(to_json(&self.session_config.job_digests)?);
        if !self.client.open_session(&job_digest, &to_json(&self.session_config)?, &to_json(&directives)?)? {
            return Err(fatal!(
                "{} is in use by the coordinator of another job; give this job its own --queue-name. If that \
                 coordinator was killed, its session expires within 15s",
                self.client.endpoint
            ));
        }
        let cipher = MessageCipher::new(self.context.bound_job, &self.client.session_id)?;
        self.session = Some(Session { cipher, poll_count: 0 });
        Ok(())
    }

    /// Discards the session unless the poll succeeds.
    fn poll_current_session(&mut self, directives: WorkerDirectives) -> Result<Option<QueueStatus>> {
        let Some(mut session) = self.session.take() else { return Ok(None) };
        session.poll_count += 1;
        let status = self.client.poll_queue(session.poll_count, self.outstanding.len(), &to_json(&directives)?)?;
        if status.is_some() {
            self.session = Some(session);
        }
        Ok(status)
    }

    fn apply_results(&mut self, ledger_writer: &mut LedgerWriter<'_>, status: &QueueStatus) -> Result<()> {
        let context = self.context;
        let Some(Session { cipher, .. }) = &self.session else { return Ok(()) };
        if let Some(encrypted) = &status.encrypted_failure
            && let Some(failure) = cipher.decrypt::<String>(FAILURE_MESSAGE_ID, encrypted)
        {
            log::warn!("{failure}");
            self.worker_failure = Some(failure);
        }
        for completed in &status.completed {
            let Some(OutstandingAssignment { assignment, .. }) = self.outstanding.remove(&completed.id) else {
                continue;
            };
            let result: AssignmentResult =
                cipher.decrypt(completed.id, &completed.encrypted_result).unwrap_or_default();
            if let Some(store) = context.bound_job.target.as_relational_store() {
                context.retry_during_outage("target", || {
                    store.register_destinations(context.ledger, assignment.table_index, &result.destinations)
                })?;
            }
            let Reconciliation { mutations, requeued } =
                assignment.reconcile_result(&completed.queued_bitmap, &completed.written_bitmap, result);
            for assignment in requeued {
                self.unposted.push_front(assignment);
            }
            for mutation in mutations {
                match &mutation {
                    Mutation::SetState { state: State::Done, slots, .. } if !slots.is_empty() => {
                        self.worker_failure = None;
                        self.stages.rejections.observe_success();
                    }
                    Mutation::SetState {
                        state: State::Failed, detail: TransitionData::Error(record_error), ..
                    } => {
                        if let Err(error) = self.stages.rejections.observe_rejection(record_error, 1) {
                            context.cancellation.cancel_with_error(error);
                        }
                    }
                    _ => {}
                }
                ledger_writer.apply(mutation)?;
            }
            failpoint::trigger_failpoint("reported");
        }
        Ok(())
    }

    /// Returns up to `max_count` assignments of up to `max_size` records each, without blocking.
    fn take_assignments(
        &mut self,
        chunk_receiver: &Receiver<ReadChunk>,
        max_count: usize,
        max_size: usize,
    ) -> AssignmentBatch {
        let mut assignments = Vec::new();
        while assignments.len() < max_count {
            if let Some(mut assignment) = self.unposted.pop_front() {
                if let Some(remainder) = assignment.split_off(max_size) {
                    self.unposted.push_front(remainder);
                }
                assignments.push(assignment);
                continue;
            }
            match chunk_receiver.try_recv() {
                Ok(read_chunk) => self.enqueue_chunk(read_chunk),
                Err(error) => return AssignmentBatch { assignments, is_last: error == TryRecvError::Disconnected },
            }
        }
        AssignmentBatch { assignments, is_last: false }
    }

    fn enqueue_chunk(&mut self, ReadChunk { chunk, statuses: delivery_statuses, bounds: key_range }: ReadChunk) {
        let request = AssignmentRequest {
            table_label: self.context.bound_job.tables[chunk.table_index].source.format_label(),
            keys: chunk.keys.iter().map(str::to_owned).collect(),
            key_range,
            is_in_doubt: false,
        };
        let all_records =
            Assignment { table_index: chunk.table_index, chunk_id: chunk.id, slots: chunk.slots, request };
        for status in [DeliveryStatus::InDoubt, DeliveryStatus::Unsent] {
            let indices =
                Vec::from_iter((0..delivery_statuses.len()).filter(|&index| delivery_statuses[index] == status));
            if let Some(assignment) = all_records.select_records(&indices, status == DeliveryStatus::InDoubt) {
                self.unposted.push_back(assignment);
            }
        }
    }

    /// If the post fails, the session is discarded, and the next poll requeues the assignment.
    fn post_assignment(&mut self, assignment: Assignment) -> Result<()> {
        self.last_assignment_id += 1;
        let id = self.last_assignment_id;
        let mut stream_id = None;
        if let Some(session) = &self.session {
            let encrypted_request = session.cipher.encrypt(id, &assignment.request)?;
            match self.client.post_assignment(id, &encrypted_request, &assignment.build_queued_bitmap()) {
                Ok(posted_id) => stream_id = posted_id,
                Err(error) => log::debug!("{error}"),
            }
        }
        if stream_id.is_none() {
            self.session = None;
        }
        self.outstanding.insert(id, OutstandingAssignment { assignment, stream_id, posted_at: Some(Instant::now()) });
        failpoint::trigger_failpoint("queued");
        Ok(())
    }

    fn check_worker_timeout(&mut self, worker_count: usize) -> Result<()> {
        if worker_count > 0 || self.outstanding.is_empty() {
            self.worker_seen_at = Instant::now();
        }
        let elapsed = self.worker_seen_at.elapsed();
        let max_outage = self.context.bound_job.job.max_outage;
        let reason = "no worker is connected; start one with `rowferry work JOB --queue URL`";
        self.context.run_handle.set_wait_reason("workers", (elapsed > CHECK_INTERVAL).then_some(reason));
        match &self.worker_failure {
            Some(failure) if elapsed > TIMEOUT_AFTER_WORKER_FAILURE.min(max_outage) => Err(fatal!("{failure}")),
            _ if elapsed > max_outage => Err(create_outage_timeout_error(reason, max_outage)),
            _ => Ok(()),
        }
    }

    fn run_periodic_checks(&mut self, ledger_writer: &LedgerWriter<'_>, is_paused: bool) -> Result<()> {
        let context = self.context;
        self.log_stuck_assignments(is_paused);
        report_stalled_records(&self.stages.executor, &self.stages.metrics, ledger_writer)?;
        context.ledger.check_free_space()?;
        check_failure_threshold(context, self.initial_counts)
    }

    /// Logs each assignment once. A pause restarts the timers.
    fn log_stuck_assignments(&mut self, is_paused: bool) {
        let stuck_after = self.context.bound_job.job.stuck_after;
        for OutstandingAssignment { assignment, stream_id, posted_at } in self.outstanding.values_mut() {
            if is_paused && posted_at.is_some() {
                *posted_at = Some(Instant::now());
            }
            if posted_at.take_if(|posted_at| posted_at.elapsed() > stuck_after).is_none() {
                continue;
            }
            let owner = stream_id.as_ref().and_then(|stream_id| self.client.get_owner(stream_id).ok().flatten());
            let request = &assignment.request;
            log::warn!(
                "an assignment of `{}` (first key {}, size {}) has been stuck for {} {}",
                request.table_label,
                format_key(&request.keys[0]),
                request.keys.len(),
                format_duration(stuck_after),
                owner.map_or("on the queue".to_owned(), |worker_name| format!("with the worker {worker_name}"))
            );
        }
    }

    /// Withdraws the unclaimed assignments and waits for the results of the others, so that a graceful shutdown leaves
    /// no record in doubt. Waits indefinitely for a worker that sends heartbeats, and `claim_after` for any other.
    fn drain_assignments(&mut self, ledger_writer: &mut LedgerWriter<'_>) -> Result<()> {
        let directives = WorkerDirectives { is_closing: true, ..self.get_directives() };
        while let Some(status) = self.poll_current_session(directives)? {
            self.apply_results(ledger_writer, &status)?;
            ledger_writer.commit()?;
            if self.outstanding.is_empty() {
                break;
            }
            self.withdraw_assignments()?;
            thread::sleep(POLL_INTERVAL);
        }
        Ok(())
    }

    /// Claims every claimable assignment and reports its records as unsent, as a worker does when it shuts down.
    fn withdraw_assignments(&mut self) -> Result<()> {
        let Some(Session { cipher, .. }) = &self.session else { return Ok(()) };
        while let Some(claimed) = self.client.claim_assignment(CONSUMER_NAME, self.session_config.claim_after)? {
            let bit_indices = Vec::from_iter(list_set_bits(&claimed.queued_bitmap));
            let states = vec![State::Unsent; bit_indices.len()];
            let (result, written_bitmap) =
                AssignmentResult::from_states(&states, &MetadataLog::default(), &bit_indices, claimed.is_reclaimed);
            self.client.submit_result(
                CONSUMER_NAME,
                &claimed,
                &cipher.encrypt(claimed.id, &result)?,
                &written_bitmap,
            )?;
        }
        Ok(())
    }
}
