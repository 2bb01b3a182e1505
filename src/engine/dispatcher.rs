//! Queues tasks for the sender threads, and releases them as the throttle and the circuit breakers allow.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::task::Task;
use crate::cancellation::CancellationToken;
use crate::monitor::Bottleneck;
use crate::targets::{Capabilities, TargetLimits, TargetStatus};
use crate::throttle::circuit_breaker::CircuitBreaker;
use crate::throttle::{RequestStart, RequestThrottle};

/// Until a write succeeds, writes go one at a time for this long, so that a mistake in the job affects few records.
const WARM_UP_DURATION: Duration = Duration::from_secs(1);
/// Where doubt can be resolved, the committer marks this much work ahead of the senders, to commit less often.
const LOOKAHEAD_DURATION: Duration = Duration::from_millis(20);

/// Writes and lookups have separate queues, since a search may be up while writes are down.
const WRITE_QUEUE: usize = 0;
const LOOKUP_QUEUE: usize = 1;

pub struct Dispatcher {
    capabilities: Capabilities,
    limits: TargetLimits,
    cancellation: CancellationToken,
    state: Mutex<DispatcherState>,
    changed: Condvar,
}

pub struct DispatcherState {
    pub throttle: RequestThrottle,
    /// Lookups are the main work, so the concurrency limit adapts to their latency.
    pub adapts_to_lookups: bool,
    queues: [OperationQueue; 2],
    /// By due time and sequence number.
    delayed_tasks: BTreeMap<(Instant, u64), Task>,
    delayed_sequence: u64,
    /// Waiting for the lookup to be validated.
    blocked_tasks: VecDeque<Task>,
    success_count: u64,
    first_write_at: Option<Instant>,
    completions: CompletionCounter,
    /// When one sender wakes by itself. The others sleep until they are notified.
    wake_at: Option<Instant>,
    is_open: bool,
}

struct OperationQueue {
    ready: VecDeque<Task>,
    in_flight_count: usize,
    circuit_breaker: CircuitBreaker,
}

/// Counts finished requests in intervals of `LOOKAHEAD_DURATION`.
struct CompletionCounter {
    interval_started_at: Instant,
    previous_count: usize,
    current_count: usize,
}

/// The grant to execute one task.
pub struct Permit {
    pub request_start: RequestStart,
    /// Other records have been stored since the task was first sent.
    pub others_succeed: bool,
    queue_index: usize,
    record_count: usize,
}

/// What remains of a task after its request.
#[derive(Default)]
pub struct FollowUp {
    /// Each with its delay.
    pub retries: Vec<(Task, Duration)>,
    pub blocked: Vec<Task>,
    pub has_stored_records: bool,
}

/// The number of batches that may be marked as being sent.
struct Window {
    size: usize,
    free: usize,
}

impl Dispatcher {
    pub fn new(
        capabilities: Capabilities,
        limits: TargetLimits,
        max_outage: Duration,
        was_target_reached: bool,
        cancellation: CancellationToken,
    ) -> Self {
        let create_queue = |_| OperationQueue {
            ready: VecDeque::new(),
            in_flight_count: 0,
            circuit_breaker: CircuitBreaker::new(max_outage, !capabilities.can_resolve_in_doubt(), was_target_reached),
        };
        let state = DispatcherState {
            throttle: RequestThrottle::new(limits.concurrency, limits.requests_per_second),
            adapts_to_lookups: false,
            queues: [WRITE_QUEUE, LOOKUP_QUEUE].map(create_queue),
            delayed_tasks: BTreeMap::new(),
            delayed_sequence: 0,
            blocked_tasks: VecDeque::new(),
            success_count: 0,
            first_write_at: None,
            completions: CompletionCounter { interval_started_at: Instant::now(), previous_count: 0, current_count: 0 },
            wake_at: None,
            is_open: false,
        };
        Self { capabilities, limits, cancellation, state: Mutex::new(state), changed: Condvar::new() }
    }

    /// Changes the state, and wakes a sender.
    pub fn update<T>(&self, change: impl FnOnce(&mut DispatcherState) -> T) -> T {
        let result = change(&mut self.state.lock());
        self.changed.notify_one();
        result
    }

    pub fn lock_state(&self) -> MutexGuard<'_, DispatcherState> {
        self.state.lock()
    }

    /// The senders exit while it is closed.
    pub fn set_open(&self, is_open: bool) {
        self.state.lock().is_open = is_open;
        self.changed.notify_all();
    }

    /// How many more batches the committer may admit.
    pub fn get_free_capacity(&self) -> usize {
        self.state.lock().compute_window(&self.capabilities, &self.limits, Instant::now()).free
    }

    /// Returns `None` once the dispatcher is closed or the run is cancelled.
    pub fn wait_for_task(&self) -> Option<(Task, Permit)> {
        let mut state = self.state.lock();
        while state.is_open && !self.cancellation.is_cancelled() {
            let now = Instant::now();
            match state.find_next_start(now) {
                Some((queue_index, start_at)) if start_at <= now => {
                    let started = state.start_task(queue_index, now);
                    if state.find_next_start(now).is_some_and(|(_, next_at)| state.needs_earlier_wakeup(next_at)) {
                        self.changed.notify_one();
                    }
                    return started;
                }
                Some((_, start_at)) if state.needs_earlier_wakeup(start_at) => {
                    state.wake_at = Some(start_at);
                    self.changed.wait_until(&mut state, start_at);
                    state.wake_at.take_if(|wake_at| *wake_at == start_at);
                }
                _ => self.changed.wait(&mut state),
            }
        }
        None
    }

    /// Returns whether the committer should run.
    pub fn finish_task(&self, permit: &Permit, status: &TargetStatus, follow_up: FollowUp) -> bool {
        let mut state = self.state.lock();
        let now = Instant::now();
        let queue = &mut state.queues[permit.queue_index];
        queue.in_flight_count -= 1;
        if let Err(error) = queue.circuit_breaker.record_status(status, permit.request_start.started_at, now) {
            self.cancellation.cancel_with_error(error);
        }
        match status {
            TargetStatus::Healthy => {
                let is_measured = (permit.queue_index == LOOKUP_QUEUE) == state.adapts_to_lookups;
                state.throttle.record_success(permit.request_start, now, is_measured.then_some(permit.record_count));
            }
            TargetStatus::Throttled(_, retry_after) if !self.cancellation.is_cancelled() => {
                state.throttle.record_throttled(permit.request_start, now, *retry_after);
            }
            other => state.throttle.record_end(permit.request_start, matches!(other, TargetStatus::ServerError(_))),
        }
        state.success_count += u64::from(follow_up.has_stored_records);
        state.completions.current_count += 1;
        state.blocked_tasks.extend(follow_up.blocked);
        follow_up.retries.into_iter().rev().for_each(|(task, delay)| state.requeue_task(task, now, delay));
        let window = state.compute_window(&self.capabilities, &self.limits, now);
        // Where requests are quicker than commits, the senders wait anyway, and fewer commits cost less.
        let required_thirds = if state.completions.previous_count > 2 * window.size { 2 } else { 1 };
        3 * window.free >= required_thirds * window.size || state.count_in_flight() == 0
    }
}

impl DispatcherState {
    pub fn push_task(&mut self, task: Task) {
        self.get_queue(&task).ready.push_back(task);
    }

    pub fn count_in_flight(&self) -> usize {
        self.queues.iter().map(|queue| queue.in_flight_count).sum()
    }

    /// Blocked tasks do not count.
    pub fn is_idle(&self) -> bool {
        self.delayed_tasks.is_empty() && self.queues.iter().all(|queue| queue.count_tasks() == 0)
    }

    pub fn get_required_sender_count(&self) -> usize {
        let task_count = self.delayed_tasks.len() + self.queues.iter().map(OperationQueue::count_tasks).sum::<usize>();
        task_count.min(self.throttle.get_concurrency_limit(Instant::now()))
    }

    pub fn get_wait_reason(&self) -> Option<&str> {
        self.queues.iter().find_map(|queue| queue.circuit_breaker.get_wait_reason())
    }

    pub fn is_paused(&self) -> bool {
        self.throttle.rate == Some(0.0)
    }

    pub fn set_limits(&mut self, concurrency: Option<usize>, request_rate: Option<f64>) {
        // Time spent paused does not count towards `max_outage`.
        if self.is_paused() {
            self.queues.iter_mut().for_each(|queue| queue.circuit_breaker.restart_outage_timer(Instant::now()));
        }
        self.throttle.concurrency = concurrency;
        self.throttle.rate = request_rate;
    }

    /// Why no more is being sent. `None` if there is no more to send.
    pub fn get_bottleneck(&self, now: Instant) -> Option<Bottleneck> {
        let is_full = self.count_in_flight() >= self.throttle.get_concurrency_limit(now);
        if !is_full && self.queues.iter().all(|queue| queue.ready.is_empty()) {
            None
        } else if self.throttle.has_backpressure(now) {
            Some(Bottleneck::Backpressure)
        } else if self.throttle.rate.is_some() && !is_full && self.get_wait_reason().is_none() {
            Some(Bottleneck::MaxRequestsPerSecond)
        } else {
            Some(Bottleneck::Target)
        }
    }

    pub fn count_outstanding_writes(&self) -> usize {
        self.queues[WRITE_QUEUE].count_tasks()
    }

    pub fn has_blocked_tasks(&self) -> bool {
        !self.blocked_tasks.is_empty()
    }

    pub fn count_blocked_records(&self) -> usize {
        self.blocked_tasks.iter().map(|task| task.batch.len()).sum()
    }

    pub fn take_blocked_tasks(&mut self) -> VecDeque<Task> {
        std::mem::take(&mut self.blocked_tasks)
    }

    /// Queues the blocked tasks that were first found absent before `last_found_at`.
    pub fn release_blocked_tasks(&mut self, last_found_at: Instant) {
        for task in self.take_blocked_tasks() {
            if task.attempt.is_absence_confirmed(Some(last_found_at)) {
                self.push_task(task);
            } else {
                self.blocked_tasks.push_back(task);
            }
        }
    }

    /// Lets one blocked task believe the lookup. Once it is delivered, it validates the lookup for the others.
    pub fn release_one_blocked_task(&mut self) {
        let sendable_index = self.blocked_tasks.iter().position(|task| task.attempt.state_if_absent.is_none());
        if let Some(mut task) = self.blocked_tasks.remove(sendable_index.unwrap_or(0)) {
            task.attempt.is_absence_assumed = true;
            task.retry_collector = None;
            self.push_task(task);
        }
    }

    /// Removes every task that is not in flight.
    pub fn drain_tasks(&mut self) -> Vec<Task> {
        let waiting = std::mem::take(&mut self.delayed_tasks).into_values().chain(self.take_blocked_tasks());
        waiting.chain(self.queues.iter_mut().flat_map(|queue| queue.ready.drain(..))).collect()
    }

    fn get_queue(&mut self, task: &Task) -> &mut OperationQueue {
        &mut self.queues[if task.attempt.operation.is_write() { WRITE_QUEUE } else { LOOKUP_QUEUE }]
    }

    fn needs_earlier_wakeup(&self, start_at: Instant) -> bool {
        self.wake_at.is_none_or(|wake_at| start_at < wake_at)
    }

    fn requeue_task(&mut self, mut task: Task, now: Instant, delay: Duration) {
        if !delay.is_zero() {
            if task.retry_collector.is_none() {
                task.batch = task.batch.detach();
            }
            self.delayed_sequence += 1;
            self.delayed_tasks.insert((now + delay, self.delayed_sequence), task);
        } else if task.attempt.failed_attempts > 0 {
            // Behind the others, so that the target is probed with records that have not failed.
            self.push_task(task);
        } else {
            self.get_queue(&task).ready.push_front(task);
        }
    }

    fn compute_window(&mut self, capabilities: &Capabilities, limits: &TargetLimits, now: Instant) -> Window {
        if now - self.completions.interval_started_at >= LOOKAHEAD_DURATION {
            let previous_count = self.completions.current_count;
            self.completions = CompletionCounter { interval_started_at: now, previous_count, current_count: 0 };
        }
        let mut size = 3 * self.throttle.get_concurrency_limit(now);
        let lookups_per_batch = limits.max_write_batch_size.div_ceil(limits.max_lookup_batch_size);
        let mut used = self.count_in_flight()
            + self.queues[WRITE_QUEUE].ready.len()
            + self.queues[LOOKUP_QUEUE].ready.len() / lookups_per_batch;
        if capabilities.can_resolve_in_doubt() {
            size += self.completions.previous_count;
        } else {
            // A kill makes every marked record unknown, so delayed ones count too.
            used += self.delayed_tasks.len();
        }
        Window { size, free: size.saturating_sub(used) }
    }

    /// The queue that may start a task first, and when; or when a delayed task is due.
    fn find_next_start(&mut self, now: Instant) -> Option<(usize, Instant)> {
        while let Some(due) = self.delayed_tasks.first_entry().filter(|first| first.key().0 <= now) {
            let task = due.remove();
            self.push_task(task);
        }
        let throttled_until = self.throttle.get_next_start(now, self.count_in_flight())?;
        let warm_up_end = self.first_write_at.filter(|_| self.success_count == 0).map(|first| first + WARM_UP_DURATION);
        let get_start = |queue_index: usize| {
            let queue = &self.queues[queue_index];
            let earliest = match (queue.circuit_breaker.get_next_probe_time(), queue.in_flight_count) {
                (Some(probe_at), 0) => probe_at,
                (Some(_), _) => return None,
                (None, 1..) if queue_index == WRITE_QUEUE => warm_up_end.unwrap_or(now),
                (None, _) => now,
            };
            (!queue.ready.is_empty()).then_some((queue_index, earliest.max(throttled_until).max(now)))
        };
        let delayed = self.delayed_tasks.first_key_value().map(|((due_at, _), _)| (WRITE_QUEUE, *due_at));
        [get_start(LOOKUP_QUEUE), get_start(WRITE_QUEUE), delayed]
            .into_iter()
            .flatten()
            .min_by_key(|(_, start_at)| *start_at)
    }

    fn start_task(&mut self, queue_index: usize, now: Instant) -> Option<(Task, Permit)> {
        let queue = &mut self.queues[queue_index];
        let mut task = queue.ready.pop_front()?;
        // A failing target is probed with one record, so that a failed probe puts only that one in doubt.
        if queue_index == WRITE_QUEUE && queue.circuit_breaker.needs_single_record_probe() && task.batch.len() > 1 {
            let other_rows = task.batch.row_indices.split_off(1);
            queue.ready.push_front(task.with_rows(other_rows, task.attempt.clone()));
        }
        queue.in_flight_count += 1;
        let mut others_succeed = false;
        if queue_index == WRITE_QUEUE {
            self.first_write_at.get_or_insert(now);
            others_succeed = self.success_count > *task.initial_success_count.get_or_insert(self.success_count);
        }
        let request_start = self.throttle.record_start(now, self.count_in_flight());
        let permit = Permit { request_start, others_succeed, queue_index, record_count: task.batch.len() };
        Some((task, permit))
    }
}

impl OperationQueue {
    fn count_tasks(&self) -> usize {
        self.in_flight_count + self.ready.len()
    }
}
