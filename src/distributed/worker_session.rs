//! One session of a worker: claims assignments while the stages have capacity, renews their ownership by heartbeat, and
//! reports their results.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::assignment::{AssignmentRequest, AssignmentResult, list_set_bits};
use super::protocol::{FAILURE_MESSAGE_ID, MessageCipher, SessionConfig, WorkerDirectives};
use super::redis_client::{ClaimedAssignment, QueueClient};
use crate::cancellation::{CancellationReason, CancellationToken};
use crate::config::TargetConfig;
use crate::engine::context::JobContext;
use crate::engine::read_scheduler::ReadScheduler;
use crate::engine::read_task::{DeliveryStatus, KeyList, ReadTask};
use crate::error::{Result, fatal};
use crate::failpoint;
use crate::ledger::MetadataLog;
use crate::record::{ChunkId, Counts, State};
use crate::throttle::overrides::TunableSetting;

const POLL_INTERVAL: Duration = Duration::from_millis(10);
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(100);
const LOG_INTERVAL: Duration = Duration::from_secs(30);

/// Seconds of work in one assignment, and in a worker's unsent records. A small value makes the workers finish together.
const PREFETCH_SECONDS: f64 = 0.2;
const MAX_ACTIVE_ASSIGNMENTS: usize = 256;

pub struct WorkerSession<'a, 'l> {
    context: &'a JobContext<'l>,
    client: &'a mut QueueClient,
    worker_name: &'a str,
    cipher: MessageCipher,
    table_index_by_label: BTreeMap<String, usize>,
    active: Vec<ActiveAssignment>,
    /// The completion time and record count of each assignment that was reported in the last second.
    recent_completions: VecDeque<(Instant, usize)>,
    reported_counts: &'a mut Counts,
}

struct ActiveAssignment {
    claimed: ClaimedAssignment,
    table_index: usize,
    chunk_id: ChunkId,
    /// Each record's index in the bitmaps.
    bit_indices: Vec<u32>,
    is_in_doubt: bool,
    /// Records that the committer has not yet marked as `Sending`.
    unsent_count: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum ReportScope {
    Finished,
    All,
}

impl<'a, 'l> WorkerSession<'a, 'l> {
    pub fn new(
        context: &'a JobContext<'l>,
        client: &'a mut QueueClient,
        worker_name: &'a str,
        cipher: MessageCipher,
        reported_counts: &'a mut Counts,
    ) -> Self {
        Self {
            context,
            client,
            worker_name,
            cipher,
            table_index_by_label: context
                .bound_job
                .tables
                .iter()
                .map(|table| table.source.format_label())
                .zip(0..)
                .collect(),
            active: Vec::new(),
            recent_completions: VecDeque::new(),
            reported_counts,
        }
    }

    /// Cancels the session when `shutdown` is cancelled, the coordinator is closing or a heartbeat is rejected. Keeps
    /// reporting results until `drained` is cancelled.
    pub fn run_loop(
        &mut self,
        scheduler: &ReadScheduler<'_, ReadTask>,
        config: &SessionConfig,
        shutdown: &CancellationToken,
        drained: &CancellationToken,
    ) -> Result<()> {
        let cancellation = self.context.cancellation;
        let started_at = Instant::now();
        let mut next_heartbeat_at = started_at;
        let mut logged_at = started_at;
        let mut may_claim = false;
        loop {
            if Instant::now() >= next_heartbeat_at {
                next_heartbeat_at = Instant::now() + HEARTBEAT_INTERVAL;
                match self.send_heartbeat()? {
                    Some(directives) if !directives.is_closing && !shutdown.is_cancelled() => {
                        // The other workers must first lower their parts of a shared limit.
                        may_claim = !self.has_shared_limit(directives) || started_at.elapsed() > 2 * HEARTBEAT_INTERVAL;
                    }
                    _ => {
                        may_claim = false;
                        cancellation.cancel(CancellationReason::Interrupted);
                    }
                }
            }
            self.report_results(ReportScope::Finished)?;
            while may_claim && !cancellation.is_cancelled() && self.has_capacity() {
                let Some(claimed) = self.client.claim_assignment(self.worker_name, config.claim_after)? else {
                    // An idle worker polls only once for each heartbeat.
                    may_claim = !self.active.is_empty() || self.get_records_per_second() > 0;
                    break;
                };
                self.schedule_assignment(scheduler, claimed)?;
            }
            if logged_at.elapsed() >= LOG_INTERVAL {
                logged_at = Instant::now();
                log::info!("records reported: {}, {}/s", self.reported_counts.read, self.get_records_per_second());
            }
            if !drained.sleep(POLL_INTERVAL) {
                return Ok(());
            }
        }
    }

    /// Reports every assignment, finished or not, and unregisters the worker.
    pub fn release_assignments(mut self, failure_message: Option<&str>) -> Result<()> {
        self.report_results(ReportScope::All)?;
        let encrypted_failure = match failure_message {
            Some(message) => self.cipher.encrypt(FAILURE_MESSAGE_ID, &message)?,
            None => Vec::new(),
        };
        self.client.unregister_worker(self.worker_name, &encrypted_failure)
    }

    fn get_records_per_second(&self) -> usize {
        self.recent_completions.iter().map(|(_, record_count)| record_count).sum()
    }

    fn get_preferred_size(&self) -> usize {
        (PREFETCH_SECONDS * self.get_records_per_second() as f64) as usize
    }

    fn has_capacity(&self) -> bool {
        let unsent_count: usize = self.active.iter().map(|assignment| assignment.unsent_count).sum();
        self.active.len() < MAX_ACTIVE_ASSIGNMENTS && unsent_count <= self.get_preferred_size()
    }

    fn has_shared_limit(&self, directives: WorkerDirectives) -> bool {
        let limits_write_units = match &self.context.bound_job.job.target {
            TargetConfig::DynamoDb(target) => target.max_write_units_per_second.is_some(),
            _ => false,
        };
        limits_write_units || directives.row_rate.is_some() || directives.request_rate.is_some()
    }

    /// Applies and returns the coordinator's directives. Returns `None` if the session or an assignment was lost.
    fn send_heartbeat(&mut self) -> Result<Option<WorkerDirectives>> {
        self.recent_completions.retain(|(completed_at, _)| completed_at.elapsed() < Duration::from_secs(1));
        let preferred_size = self.get_preferred_size();
        let stream_ids = Vec::from_iter(self.active.iter().map(|assignment| assignment.claimed.stream_id.as_str()));
        let Some(reply) = self.client.send_heartbeat(self.worker_name, preferred_size, &stream_ids)? else {
            if !stream_ids.is_empty() && !self.context.cancellation.is_cancelled() {
                log::warn!(
                    "this worker lost ownership of its assignments (`--claim-after` elapsed or the session was reset); \
                     discarding them"
                );
            }
            return Ok(None);
        };
        let directives: WorkerDirectives = serde_json::from_str(&reply.directives_json)
            .map_err(|error| fatal!("cannot parse the worker directives from {}: {error}", self.client.endpoint))?;
        let worker_count = reply.worker_count.max(1);
        let divide_rate = |rate: f64| rate / worker_count as f64;
        let run_handle = self.context.run_handle;
        run_handle.apply_directive(TunableSetting::RowRate, directives.row_rate.map(divide_rate));
        run_handle.apply_directive(TunableSetting::RequestRate, directives.request_rate.map(divide_rate));
        run_handle.apply_directive(TunableSetting::Concurrency, directives.concurrency.map(|count| count as f64));
        if let Some(limit) = self.context.bound_job.target.as_table_store().and_then(|store| store.get_shared_limit()) {
            limit.set_worker_count(worker_count);
        }
        Ok(Some(directives))
    }

    fn schedule_assignment(
        &mut self,
        scheduler: &ReadScheduler<'_, ReadTask>,
        claimed: ClaimedAssignment,
    ) -> Result<()> {
        // A worker that was suspended for `claim_after` may reclaim its own assignment.
        if self.active.iter().any(|assignment| assignment.claimed.stream_id == claimed.stream_id) {
            return Ok(());
        }
        let bit_indices = Vec::from_iter(list_set_bits(&claimed.queued_bitmap));
        let record_count = bit_indices.len();
        let request = self.cipher.decrypt::<AssignmentRequest>(claimed.id, &claimed.encrypted_request);
        let Some(request) = request.filter(|request| request.keys.len() == record_count) else {
            // An empty result makes the coordinator post the assignment again.
            self.client.submit_result(self.worker_name, &claimed, &[], &[])?;
            return Ok(());
        };
        let Some(&table_index) = self.table_index_by_label.get(&request.table_label) else {
            return Err(fatal!(
                "table `{}` is not visible to this worker; check the grants of its source user, and restart it",
                request.table_label
            ));
        };
        if claimed.is_reclaimed {
            let noun = if record_count == 1 { "record" } else { "records" };
            log::info!("claimed {record_count} {noun} of `{}` from an unresponsive worker", request.table_label);
        }
        let chunk_id = self.context.allocate_chunk_id(table_index);
        let is_in_doubt = request.is_in_doubt || claimed.is_reclaimed;
        let delivery_status = if is_in_doubt { DeliveryStatus::InDoubt } else { DeliveryStatus::Unsent };
        let key_list = KeyList {
            chunk: chunk_id,
            records: (0..record_count as u32).map(|slot| (slot, delivery_status)).collect(),
            keys: request.keys.iter().map(String::as_str).collect(),
            bounds: request.key_range,
        };
        scheduler.add_task(table_index, ReadTask::Assignment(key_list.into()));
        self.active.push(ActiveAssignment {
            claimed,
            table_index,
            chunk_id,
            bit_indices,
            is_in_doubt,
            unsent_count: record_count,
        });
        failpoint::trigger_failpoint("taken");
        Ok(())
    }

    fn report_results(&mut self, scope: ReportScope) -> Result<()> {
        let JobContext { ledger, bound_job, .. } = self.context;
        let mut reported_chunks = Vec::new();
        for assignment in &mut self.active {
            let all_unsent = || (vec![State::Unsent; assignment.bit_indices.len()], MetadataLog::default());
            let (states, metadata_log) = ledger.load_outcomes(assignment.chunk_id)?.unwrap_or_else(all_unsent);
            assignment.unsent_count = states.iter().filter(|state| **state == State::Unsent).count();
            if scope == ReportScope::Finished && states.iter().any(|state| state.is_pending()) {
                continue;
            }
            failpoint::trigger_failpoint("reporting");
            let (mut result, written_bitmap) =
                AssignmentResult::from_states(&states, &metadata_log, &assignment.bit_indices, assignment.is_in_doubt);
            if let Some(store) = bound_job.target.as_relational_store() {
                result.destinations = store.list_destinations(assignment.table_index);
            }
            let encrypted_result = self.cipher.encrypt(assignment.claimed.id, &result)?;
            if self.client.submit_result(self.worker_name, &assignment.claimed, &encrypted_result, &written_bitmap)? {
                for &state in states.iter().filter(|state| !state.is_pending()) {
                    self.reported_counts.add_records(state, 1);
                }
            }
            self.recent_completions.push_back((Instant::now(), states.len()));
            reported_chunks.push(assignment.chunk_id);
        }
        self.active.retain(|assignment| !reported_chunks.contains(&assignment.chunk_id));
        ledger.delete_chunks(&reported_chunks)
    }
}
