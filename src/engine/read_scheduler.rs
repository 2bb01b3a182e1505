//! Schedules read tasks over the sources, round-robin.
//!
//! A source that is down or throttled waits here and not on a reader's thread, so it delays no other source.

use std::collections::VecDeque;
use std::thread::Scope;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::context::JobContext;
use crate::cancellation::POLL_INTERVAL;
use crate::config::DatabaseConfig;
use crate::error::{Error, Result};
use crate::mysql::Connection;
use crate::retry::OutageTracker;
use crate::threads::spawn_thread;
use crate::throttle::source_load::{LoadMonitor, LoadStatus, RowRateLimiter};

pub struct ReadScheduler<'a, T> {
    context: &'a JobContext<'a>,
    state: Mutex<State<T>>,
    changed: Condvar,
}

struct State<T> {
    sources: Vec<SourceQueue<T>>,
    next_source_index: usize,
    /// Why a source was given up. The other sources are finished first.
    failure: Option<Error>,
    /// More tasks may be added, so empty queues do not end the readers.
    is_unbounded: bool,
}

struct SourceQueue<T> {
    /// Each with its table's index.
    tasks: VecDeque<(usize, T)>,
    idle_connections: Vec<ReaderConnections>,
    active_count: usize,
    retry_at: Instant,
    outage_tracker: OutageTracker,
    rate_limiter: RowRateLimiter,
    load_monitor: LoadMonitor,
}

/// The connections for one task at a time on one source.
pub struct ReaderConnections {
    pub source: Connection,
    pub association: Connection,
}

struct ActiveTask<T> {
    task: T,
    table_index: usize,
    connections: ReaderConnections,
    /// Charged to the rate limiter in advance, and corrected afterwards.
    charged_row_count: usize,
}

pub struct ReadResult<T> {
    /// The tasks that continue this one.
    pub remaining: Vec<T>,
    pub row_count: usize,
}

impl<T> Default for ReadResult<T> {
    fn default() -> Self {
        Self { remaining: Vec::new(), row_count: 0 }
    }
}

impl<'a, T: Send> ReadScheduler<'a, T> {
    pub fn new(context: &'a JobContext<'a>, tasks: Vec<(usize, T)>) -> Self {
        let databases = &context.bound_job.job.source.databases;
        let sources = databases.iter().map(|database| SourceQueue::new(context, database)).collect();
        let state = State { sources, next_source_index: 0, failure: None, is_unbounded: false };
        let scheduler = Self { context, state: Mutex::new(state), changed: Condvar::new() };
        tasks.into_iter().for_each(|(table_index, task)| scheduler.add_task(table_index, task));
        scheduler
    }

    /// Its readers run until the run is cancelled, or a source is given up.
    pub fn unbounded(context: &'a JobContext<'a>) -> Self {
        let mut scheduler = Self::new(context, Vec::new());
        scheduler.state.get_mut().is_unbounded = true;
        scheduler
    }

    pub fn add_task(&self, table_index: usize, task: T) {
        let source_index = self.context.bound_job.tables[table_index].source_index;
        self.state.lock().sources[source_index].tasks.push_back((table_index, task));
        self.changed.notify_one();
    }

    /// The readers execute tasks while any are left and `may_read` holds, and each then drops its clone of `execute`.
    /// A task that fails in an outage is executed again, so it must have had no effect.
    pub fn spawn_readers<'s>(
        &'s self,
        threads: &'s Scope<'s, '_>,
        thread_count: usize,
        may_read: impl Fn() -> bool + Clone + Send + 's,
        execute: impl Fn(&mut ReaderConnections, usize, &T) -> Result<ReadResult<T>> + Clone + Send + 's,
    ) {
        for (may_read, execute) in std::iter::repeat_n((may_read, execute), thread_count) {
            spawn_thread(threads, self.context.cancellation, "reader", move || {
                while let Some(mut active) = self.wait_for_task(&may_read) {
                    let result = execute(&mut active.connections, active.table_index, &active.task);
                    self.finish_task(active, result)?;
                }
                Ok(())
            });
        }
    }

    pub fn into_result(self) -> Result<()> {
        self.state.into_inner().failure.map_or(Ok(()), Err)
    }

    pub fn are_all_sources_throttled(&self) -> bool {
        self.state.lock().sources.iter().all(|source| source.load_monitor.get_status() == LoadStatus::Throttled)
    }

    /// Whether some source would be read now but for `max_rows_per_second`.
    pub fn is_rate_limited(&self) -> bool {
        let row_rate = self.context.get_row_rate();
        let mut state = self.state.lock();
        let now = Instant::now();
        state
            .sources
            .iter_mut()
            .any(|source| source.has_ready_task() && source.rate_limiter.get_next_start(now, row_rate) > now)
    }

    fn wait_for_task(&self, may_read: &impl Fn() -> bool) -> Option<ActiveTask<T>> {
        let mut state = self.state.lock();
        while may_read() && state.may_have_tasks() {
            let now = Instant::now();
            match state.find_next_source(now, self.context.get_row_rate()) {
                Some((source_index, start_at)) if start_at <= now => {
                    state.next_source_index = source_index + 1;
                    return state.sources[source_index].start_task(self.context.get_chunk_rows());
                }
                next => {
                    let wake_at = next.map_or(now + POLL_INTERVAL, |(_, start_at)| start_at.min(now + POLL_INTERVAL));
                    self.changed.wait_until(&mut state, wake_at);
                }
            }
        }
        None
    }

    fn finish_task(&self, active: ActiveTask<T>, result: Result<ReadResult<T>>) -> Result<()> {
        let ActiveTask { task, table_index, connections, charged_row_count } = active;
        let run_handle = self.context.run_handle;
        let State { sources, failure, .. } = &mut *self.state.lock();
        let source = &mut sources[self.context.bound_job.tables[table_index].source_index];
        let component = connections.source.endpoint.role.clone();
        source.rate_limiter.charge_rows(result.as_ref().map_or(0, |result| result.row_count), charged_row_count);
        source.idle_connections.push(connections);
        source.active_count -= 1;
        self.changed.notify_all();
        let (remaining, delay) = match result {
            Ok(result) => {
                source.outage_tracker.record_success();
                run_handle.set_wait_reason(&component, None);
                (result.remaining, Duration::ZERO)
            }
            Err(error) if !error.is_outage() => return Err(error),
            Err(error) => match source.outage_tracker.get_retry_delay(error.clone()) {
                Ok(delay) => {
                    run_handle
                        .set_wait_reason(&component, source.outage_tracker.is_in_outage().then_some(&error.message));
                    (vec![task], delay)
                }
                Err(error) => {
                    failure.get_or_insert(error);
                    source.tasks.clear();
                    return Ok(());
                }
            },
        };
        source.retry_at = source.retry_at.max(Instant::now() + delay);
        remaining.into_iter().rev().for_each(|task| source.tasks.push_front((table_index, task)));
        Ok(())
    }
}

impl<T> State<T> {
    fn may_have_tasks(&self) -> bool {
        if self.is_unbounded {
            return self.failure.is_none();
        }
        self.sources.iter().any(|source| source.active_count + source.tasks.len() > 0)
    }

    /// The source that may start a task first, and when.
    fn find_next_source(&mut self, now: Instant, row_rate: Option<f64>) -> Option<(usize, Instant)> {
        let source_count = self.sources.len();
        (0..source_count)
            .map(|offset| (self.next_source_index + offset) % source_count)
            .filter_map(|index| Some((index, self.sources[index].get_next_start(now, row_rate)?)))
            .min_by_key(|(_, start_at)| *start_at)
    }
}

impl<T> SourceQueue<T> {
    fn new(context: &JobContext<'_>, database: &DatabaseConfig) -> Self {
        let job = &context.bound_job.job;
        let create_connections = |_| ReaderConnections {
            source: Connection::read_only(&database.endpoint),
            association: Connection::read_only(job.association.as_ref().unwrap_or(&database.endpoint)),
        };
        let now = Instant::now();
        Self {
            tasks: VecDeque::new(),
            idle_connections: Vec::from_fn(context.get_readers_per_source(), create_connections),
            active_count: 0,
            retry_at: now,
            outage_tracker: OutageTracker::new(job.max_outage),
            rate_limiter: RowRateLimiter::new(now, context.get_row_rate(), context.get_chunk_rows()),
            load_monitor: LoadMonitor::start(job, database, context.cancellation, &context.run_handle.wait_reasons),
        }
    }

    fn get_next_start(&mut self, now: Instant, row_rate: Option<f64>) -> Option<Instant> {
        let start_at = self.rate_limiter.get_next_start(now, row_rate).max(self.retry_at);
        (self.has_ready_task() && self.load_monitor.get_status() == LoadStatus::Clear).then_some(start_at)
    }

    fn has_ready_task(&self) -> bool {
        // One query at a time is enough to detect the end of an outage.
        let is_probing = self.outage_tracker.is_in_outage() && self.active_count > 0;
        !self.tasks.is_empty() && !self.idle_connections.is_empty() && !is_probing
    }

    fn start_task(&mut self, charged_row_count: usize) -> Option<ActiveTask<T>> {
        let connections = self.idle_connections.pop()?;
        let (table_index, task) = self.tasks.pop_front()?;
        self.active_count += 1;
        self.rate_limiter.charge_rows(charged_row_count, 0);
        Some(ActiveTask { task, table_index, connections, charged_row_count })
    }
}
