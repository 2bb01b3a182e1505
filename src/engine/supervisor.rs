//! Supervises a pass: applies what `tune` changes, finds the bottleneck, and stops a run whose records mostly fail.
//!
//! No record passes through here.

use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, RecvTimeoutError};

use super::context::JobContext;
use super::executor::Executor;
use super::read_scheduler::ReadScheduler;
use super::read_task::ReadTask;
use crate::cancellation::POLL_INTERVAL;
use crate::error::{Result, fatal};
use crate::ledger::LedgerWriter;
use crate::monitor::{Bottleneck, BottleneckScores, RunProfiler, StageMetrics};
use crate::record::Counts;
use crate::threads::{ASSOCIATION_WRITER_COUNT, get_transformer_count};

/// A kill loses at most this much of the throughput's history.
const THROUGHPUT_SAVE_INTERVAL: Duration = Duration::from_secs(10);

pub struct Supervisor<'a> {
    pub executor: &'a Executor<'a>,
    pub scheduler: &'a ReadScheduler<'a, ReadTask>,
    pub metrics: &'a StageMetrics,
    /// Whether the pass is typical enough for `plan` to estimate from.
    pub saves_profile: bool,
    pub enforces_failure_threshold: bool,
}

impl Supervisor<'_> {
    /// Returns once `pass_ended` is disconnected.
    pub fn run(&self, pass_ended: &Receiver<()>) -> Result<()> {
        let context = self.executor.context;
        let run_handle = context.run_handle;
        let initial_counts = run_handle.get_totals().counts;
        let mut scores = BottleneckScores::default();
        let mut saved_at = Instant::now();
        let mut profiler = RunProfiler::start(self.metrics).filter(|_| self.saves_profile);
        loop {
            let is_paused = self.executor.apply_limits(self.scheduler.are_all_sources_throttled());
            let bottleneck = if is_paused { None } else { scores.add_sample(&self.sample_utilization()) };
            run_handle.set_throttle_status(is_paused, bottleneck);
            if let Some(profiler) = &mut profiler {
                profiler.record_sample(self.metrics, bottleneck, is_paused || run_handle.has_overrides());
            }
            if self.enforces_failure_threshold {
                check_failure_threshold(context, initial_counts)
                    .unwrap_or_else(|error| context.cancellation.cancel_with_error(error));
            }
            if saved_at.elapsed() >= THROUGHPUT_SAVE_INTERVAL {
                saved_at = Instant::now();
                run_handle.get_throughput().save_to_ledger(context.ledger)?;
            }
            if pass_ended.recv_timeout(POLL_INTERVAL) != Err(RecvTimeoutError::Timeout) {
                break;
            }
        }
        run_handle.set_throttle_status(false, None);
        run_handle.set_stalled_records(None);
        let Some(profiler) = profiler else { return Ok(()) };
        let concurrency = self.executor.dispatcher.lock_state().throttle.get_concurrency_limit(Instant::now());
        profiler.save_to_ledger(&context.bound_job.get_stage_settings(), context.ledger, self.metrics, concurrency)
    }

    /// While the senders have work, the target sets the speed. Otherwise the busiest of the other stages does.
    fn sample_utilization(&self) -> Vec<(Bottleneck, f64)> {
        let dispatcher = &self.executor.dispatcher;
        let bottleneck = dispatcher.lock_state().get_bottleneck(Instant::now());
        if let Some(bottleneck) = bottleneck {
            return vec![(bottleneck, 1.0)];
        }
        if self.scheduler.is_rate_limited() {
            return vec![(Bottleneck::MaxRowsPerSecond, 1.0)];
        }
        let utilizations = vec![
            (Bottleneck::Source, self.metrics.read_timer.get_utilization(1)),
            (Bottleneck::Transform, self.metrics.transform_timer.get_utilization(get_transformer_count())),
            (Bottleneck::Ledger, self.metrics.commit_timer.get_utilization(1)),
            (Bottleneck::Association, self.metrics.association_timer.get_utilization(ASSOCIATION_WRITER_COUNT)),
        ];
        let is_waiting_for_responses =
            utilizations.iter().all(|(_, utilization)| *utilization == 0.0) && !dispatcher.lock_state().is_idle();
        if is_waiting_for_responses { vec![(Bottleneck::Target, 1.0)] } else { utilizations }
    }
}

/// Must be called on the ledger's thread.
pub fn report_stalled_records(
    executor: &Executor<'_>,
    metrics: &StageMetrics,
    ledger_writer: &LedgerWriter<'_>,
) -> Result<()> {
    let JobContext { bound_job, ledger, run_handle, .. } = executor.context;
    let is_paused = executor.dispatcher.lock_state().is_paused();
    run_handle.set_stalled_records(metrics.in_flight_ages.lock().find_stalled_records(
        ledger_writer,
        ledger,
        bound_job.job.stuck_after,
        is_paused,
    )?);
    Ok(())
}

/// Only the records finalized since `initial_counts` count, so that another run can continue.
pub fn check_failure_threshold(context: &JobContext<'_>, initial_counts: Counts) -> Result<()> {
    let threshold = context.bound_job.job.failure_threshold;
    let totals = context.run_handle.get_totals();
    let count_failures = |counts: Counts| counts.failed + counts.unknown;
    let failure_count = count_failures(totals.counts).saturating_sub(count_failures(initial_counts));
    let finalized_count = totals.counts.count_finalized().saturating_sub(initial_counts.count_finalized());
    if !threshold.is_exceeded(failure_count, finalized_count)
        || totals.counts.count_finalized() >= totals.expected_count
    {
        return Ok(());
    }
    Err(fatal!(
        "{failure_count} of this run's {finalized_count} records are failed or unknown, and `max_failure_share` is \
         {}%. `rowferry status` shows the causes: correct them and use `rowferry retry`. If those records really are \
         bad, run again to go on, or raise `max_failure_share`",
        (threshold.max_ratio * 1e4).round() / 100.0
    ))
}
