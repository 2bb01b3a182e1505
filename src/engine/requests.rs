//! Blocking requests to the target, outside the ledger's state machine, for `verify` and reconciliation.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use crossbeam::channel::{self, RecvTimeoutError, Sender};
use hashbrown::HashMap;
use parking_lot::Mutex;

use super::executor::{Execution, Executor, TaskHandler};
use super::prepare::PreparedChunk;
use super::read_scheduler::{ReadResult, ReadScheduler, ReaderConnections};
use super::state_machine::{AttemptState, Operation};
use super::task::Task;
use crate::cancellation::POLL_INTERVAL;
use crate::error::{Result, fatal};
use crate::record::{Batch, Chunk, ChunkId, MemoryReservation, Rows, StringList};
use crate::retry::compute_backoff;
use crate::targets::{BatchResponse, RecordDiff, RecordOutcome, Request, TargetStatus};
use crate::threads::abort_on_panic;

/// The failed attempts, with the target up, after which a request's records are left unchecked.
const MAX_ATTEMPTS: u32 = 6;
/// The longest delay before a new sender starts, or a changed limit takes effect.
const SUPERVISION_INTERVAL: Duration = Duration::from_millis(10);

pub struct TargetClient<'a> {
    executor: &'a Executor<'a>,
    /// By chunk number.
    pending_requests: Mutex<HashMap<u32, Arc<PendingRequest>>>,
    chunk_count: AtomicU32,
}

struct PendingRequest {
    responses: Sender<(Batch, BatchResponse)>,
    kind: RequestKind,
}

enum RequestKind {
    Compare,
    Locate,
    /// By slot, the version that the target must still hold.
    Replace(Vec<u64>),
}

#[derive(Clone)]
pub struct LookupResult {
    pub outcome: RecordOutcome,
    pub remote_id: String,
    pub diff: RecordDiff,
    pub row_id: Option<u64>,
}

impl Default for LookupResult {
    fn default() -> Self {
        Self { outcome: RecordOutcome::NotSent, remote_id: String::new(), diff: RecordDiff::default(), row_id: None }
    }
}

impl<'a> TargetClient<'a> {
    pub fn new(executor: &'a Executor<'a>) -> Self {
        Self { executor, pending_requests: Mutex::default(), chunk_count: AtomicU32::new(0) }
    }

    /// Executes `tasks` on reader threads, which may call this client's requests. Returns when none is left.
    pub fn run_tasks<T: Send>(
        &self,
        tasks: Vec<(usize, T)>,
        execute: impl Fn(&mut ReaderConnections, usize, &T) -> Result<ReadResult<T>> + Sync,
        publish_progress: impl Fn(),
    ) -> Result<()> {
        if tasks.is_empty() {
            return self.check_cancelled();
        }
        let Executor { context, dispatcher, .. } = self.executor;
        let scheduler = ReadScheduler::new(context, tasks);
        dispatcher.set_open(true);
        thread::scope(|threads| {
            abort_on_panic(|| {
                let (reader_guard, readers_ended) = channel::bounded::<()>(0);
                let may_read = move || {
                    let _ = &reader_guard;
                    !context.cancellation.is_cancelled()
                };
                scheduler.spawn_readers(threads, context.get_reader_thread_count(), may_read, &execute);
                let mut spawn_senders = self.executor.create_sender_pool(threads, || self);
                let mut interval = SUPERVISION_INTERVAL / 10;
                while readers_ended.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
                    context.run_handle.set_paused(self.executor.apply_limits(scheduler.are_all_sources_throttled()));
                    context.run_handle.set_wait_reason("target", dispatcher.lock_state().get_wait_reason());
                    publish_progress();
                    let sender_count = dispatcher.lock_state().get_required_sender_count();
                    spawn_senders(sender_count);
                    interval = SUPERVISION_INTERVAL.min(2 * interval);
                }
                context.run_handle.set_wait_reason("target", None);
                dispatcher.set_open(false);
            });
        });
        scheduler.into_result()?;
        self.check_cancelled()
    }

    pub fn check_cancelled(&self) -> Result<()> {
        if self.executor.context.cancellation.is_cancelled() { Err(fatal!("stopped")) } else { Ok(()) }
    }

    /// A chunk that is not in the ledger. Its slots are the indices of its results.
    pub fn create_chunk(
        &self,
        table_index: usize,
        keys: StringList,
        rows: Rows,
        reservation: MemoryReservation,
    ) -> Chunk {
        let id = ChunkId { table: 0, number: self.chunk_count.fetch_add(1, SeqCst) };
        Chunk::new(id, table_index, (0..keys.len() as u32).collect(), keys, rows, reservation)
    }

    /// The records for which `is_excluded` holds are in no batch.
    pub fn prepare_chunk(&self, chunk: Chunk, is_excluded: impl Fn(usize) -> bool) -> Result<PreparedChunk> {
        let context = self.executor.context;
        PreparedChunk::new(context.bound_job, chunk, Some(context.cancellation), |index| !is_excluded(index))
    }

    /// Returns one result for each of the `record_count` records of the batches' chunk.
    pub fn compare_records(&self, record_count: usize, batches: &[Batch]) -> Result<Vec<LookupResult>> {
        self.send_requests(RequestKind::Compare, record_count, batches)
    }

    /// Like `compare_records`, but asks only whether each record is there.
    pub fn locate_records(&self, record_count: usize, batches: &[Batch]) -> Result<Vec<LookupResult>> {
        self.send_requests(RequestKind::Locate, record_count, batches)
    }

    /// Overwrites each record of the batches, unless the target no longer holds the given version of it.
    pub fn replace_records(&self, batches: &[Batch], versions: Vec<u64>) -> Result<Vec<LookupResult>> {
        let record_count = versions.len();
        self.send_requests(RequestKind::Replace(versions), record_count, batches)
    }

    fn send_requests(&self, kind: RequestKind, record_count: usize, batches: &[Batch]) -> Result<Vec<LookupResult>> {
        let mut results = vec![LookupResult::default(); record_count];
        let Some(chunk_number) = batches.first().map(|batch| batch.chunk.id.number) else { return Ok(results) };
        let tasks = self.build_tasks(&kind, batches);
        let (response_sender, responses) = channel::unbounded();
        self.pending_requests
            .lock()
            .insert(chunk_number, Arc::new(PendingRequest { responses: response_sender, kind }));
        self.executor.dispatcher.update(|state| tasks.into_iter().for_each(|task| state.push_task(task)));

        let mut awaited_count: usize = batches.iter().map(Batch::len).sum();
        while awaited_count > 0 {
            self.check_cancelled()?;
            if let Ok((batch, response)) = responses.recv_timeout(POLL_INTERVAL) {
                awaited_count -= response.groups.iter().map(|group| group.row_indices.len()).sum::<usize>();
                add_results(&mut results, &batch, response);
            }
        }
        self.pending_requests.lock().remove(&chunk_number);
        Ok(results)
    }

    fn build_tasks(&self, kind: &RequestKind, batches: &[Batch]) -> Vec<Task> {
        let limits = &self.executor.context.limits;
        let (operation, batch_size, batches) = match kind {
            RequestKind::Replace(_) => (Operation::Overwrite, limits.max_write_batch_size, batches.to_vec()),
            // A lookup may take more records than a write.
            RequestKind::Compare | RequestKind::Locate => {
                let merge = |group: &[Batch]| {
                    group[0].with_row_indices(group.iter().flat_map(|batch| &batch.row_indices).copied().collect())
                };
                let merged = batches.chunk_by(|a, b| a.destination_index == b.destination_index).map(merge);
                (Operation::Lookup, limits.max_lookup_batch_size, merged.collect())
            }
        };
        let mut tasks = Vec::new();
        for batch in &batches {
            for row_indices in batch.row_indices.chunks(batch_size) {
                tasks.push(Task::new(
                    batch.with_row_indices(row_indices.to_vec()),
                    AttemptState { operation, ..AttemptState::default() },
                ));
            }
        }
        tasks
    }
}

impl TaskHandler for &TargetClient<'_> {
    fn handle_task(&self, task: Task, execution: &mut Execution<'_>) -> TargetStatus {
        // Its reader returns early only when the run is cancelled.
        let Some(pending) = self.pending_requests.lock().get(&task.batch.chunk.id.number).cloned() else {
            return TargetStatus::NoRequest;
        };
        let request = match &pending.kind {
            RequestKind::Compare => Request::Compare(None),
            RequestKind::Locate => Request::Locate(None),
            RequestKind::Replace(versions) => Request::Replace(versions),
        };
        let mut response = execution.execute(request, &task.batch);

        let status = std::mem::take(&mut response.target_status);
        let is_target_unavailable = matches!(status, TargetStatus::Unreachable(_) | TargetStatus::Throttled(..))
            || (matches!(status, TargetStatus::NoRequest) && task.attempt.operation == Operation::Overwrite);
        let mut attempt = task.attempt.clone();
        let mut delay = Duration::ZERO;
        if !is_target_unavailable {
            delay = compute_backoff(attempt.failed_attempts, Duration::MAX);
            attempt.failed_attempts += 1;
        }
        if attempt.failed_attempts < MAX_ATTEMPTS {
            for group in response.groups.extract_if(.., |group| group.outcome == RecordOutcome::NotSent) {
                execution.follow_up.retries.push((task.with_rows(group.row_indices, attempt.clone()), delay));
            }
        }
        let _ = pending.responses.send((task.batch, response));
        status
    }

    /// The readers wait for their own responses, so there is no committer to wake.
    fn notify_capacity(&self) {}
}

fn add_results(results: &mut [LookupResult], batch: &Batch, response: BatchResponse) {
    let get_slot = |row_index: u32| batch.chunk.slots[row_index as usize] as usize;
    for group in response.groups {
        group.row_indices.iter().for_each(|&row_index| results[get_slot(row_index)].outcome = group.outcome.clone());
        for (&row_index, remote_id) in group.row_indices.iter().zip(group.remote_ids.iter()) {
            remote_id.clone_into(&mut results[get_slot(row_index)].remote_id);
        }
    }
    for diff in response.diffs {
        let slot = get_slot(diff.row_index);
        results[slot].diff = diff;
    }
    for (row_index, row_id) in response.row_ids {
        results[get_slot(row_index)].row_id = Some(row_id);
    }
}
