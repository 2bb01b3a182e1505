//! Runs a job to its end, in attempts.
//!
//! Whatever invalidates the binding or the startup checks begins another attempt, just as a new process would: a source
//! that is back, a lock that was lost, or records that the target has lost.

use std::thread;
use std::time::{Duration, Instant};

use crossbeam::channel;

use super::context::JobContext;
use super::interruption::Interruptions;
use super::options::{RunOptions, RunScope};
use super::read_task::ReadTask;
use super::reconcile::{Boundary, Reconciler};
use super::rescan;
use super::stages::Stages;
use super::startup::{StartedRun, restart_keyless_tables, start_run};
use crate::binding::BoundJob;
use crate::error::{Result, fatal};
use crate::ledger::{Ledger, LedgerWriter, Mutation, TransitionData};
use crate::monitor::{Bottleneck, RunHandle, ThroughputHistory};
use crate::mysql::Connection;
use crate::record::State;
use crate::retry::OutageTracker;
use crate::threads::{abort_on_panic, spawn_thread};

/// A target that loses records more often than this in one run is not filled again.
const MAX_LOSS_COUNT: usize = 5;
/// An index build waits for a count that began first, and a count does not wait for an index build.
const INDEX_BUILD_HEAD_START: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct RunRequest {
    pub scope: RunScope,
    pub options: RunOptions,
    /// The indices of the tables to process, if not all.
    pub table_indices: Option<Vec<usize>>,
    /// The operator's changes to the ledger, applied once the job's identity is checked.
    pub mutations: Vec<Mutation>,
    /// Delivers through workers, in place of the local stages.
    pub distributor: Option<Box<dyn Distributor>>,
}

pub trait Distributor: Send {
    fn start_coordinator<'a>(&self, stages: &'a Stages<'a>) -> Box<dyn PassCoordinator + 'a>;
}

/// Errors cancel the run.
pub trait PassCoordinator {
    fn run_pass(&mut self, ledger_writer: &mut LedgerWriter<'_>, tasks: Vec<(usize, ReadTask)>);

    /// Ends the workers' session, and does the tasks that they could not.
    fn finish(self: Box<Self>, ledger_writer: &mut LedgerWriter<'_>);
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum AttemptResult {
    Finished,
    LockLost,
    RecordsLost,
}

/// Returns the last binding of the job. If the run stopped early, `run_handle` has the reason.
pub fn run_job(
    mut bound_job: BoundJob,
    ledger: &Ledger,
    run_handle: &RunHandle,
    mut request: RunRequest,
) -> Result<BoundJob> {
    let cancellation = &run_handle.cancellation;
    let max_outage = bound_job.job.max_outage;
    let mut loss_count = 0;
    let mut waiting_since = Instant::now();
    let mut result = run_attempt(&bound_job, ledger, run_handle, &mut request)?;
    loop {
        match result {
            _ if cancellation.is_cancelled() => {}
            AttemptResult::Finished if bound_job.unreachable_sources.count() == 0 => return Ok(bound_job),
            AttemptResult::Finished => {
                bound_job.unreachable_sources.wait_for_recovery(run_handle, waiting_since, max_outage);
                waiting_since = Instant::now();
            }
            AttemptResult::LockLost => {
                log::warn!("the job's lock was lost for a time; checking that no other run had it")
            }
            AttemptResult::RecordsLost if loss_count == MAX_LOSS_COUNT => cancellation.cancel_with_error(fatal!(
                "the target has lost acknowledged records {} times in this run; they are pending again. Find what \
                 removes or changes them, and run again",
                MAX_LOSS_COUNT + 1
            )),
            AttemptResult::RecordsLost => loss_count += 1,
        }
        if cancellation.is_cancelled() {
            return Ok(bound_job);
        }
        let needs_every_source = request.options.limit.is_some() || request.options.queued;
        let bind_job = if needs_every_source { BoundJob::new } else { BoundJob::from_reachable_sources };
        let job = bound_job.job.clone();
        let retried = OutageTracker::new(max_outage).retry_during_outage(cancellation, || {
            bound_job = bind_job(job.clone())?;
            run_attempt(&bound_job, ledger, run_handle, &mut request)
        });
        result = retried.unwrap_or_else(|error| {
            cancellation.cancel_with_error(error);
            AttemptResult::Finished
        });
    }
}

/// Leaves in `request` what is still to do.
fn run_attempt(
    bound_job: &BoundJob,
    ledger: &Ledger,
    run_handle: &RunHandle,
    request: &mut RunRequest,
) -> Result<AttemptResult> {
    bound_job.unreachable_sources.start_waiting(run_handle, bound_job.job.max_outage);
    let scope = request.scope;
    let mut ledger_writer = LedgerWriter::open(ledger)?;
    let StartedRun { context, options, adoption, locks } =
        start_run(bound_job, ledger, run_handle, &mut ledger_writer, request.options, scope)?;
    let stages = Stages::new(&context, options, scope, adoption, Interruptions::new(locks, &context.capabilities));
    let table_indices = request.table_indices.clone().unwrap_or_else(|| (0..bound_job.tables.len()).collect());
    let mut reconciler = Reconciler::new(&stages.executor, &stages.interruptions, options, table_indices.clone())?;
    if scope == RunScope::AssociationsOnly {
        reconciler.disable_for_resolve(&request.mutations)?;
    }
    apply_operator_mutations(&context, &mut ledger_writer, std::mem::take(&mut request.mutations))?;
    let was_complete = ledger_writer.tables().all(|(_, table)| table.is_complete || table.is_removed);
    let restarted_tables = match scope {
        RunScope::AssociationsOnly => Vec::new(),
        RunScope::All | RunScope::Pending => restart_keyless_tables(&context, &mut ledger_writer)?,
    };
    run_handle.restore_throughput(ThroughputHistory::load_from_ledger(ledger)?);
    run_handle.publish_ledger_progress(&ledger_writer, true);

    let mut attempt = Attempt {
        context: &context,
        stages: &stages,
        ledger_writer: &mut ledger_writer,
        reconciler,
        scope,
        table_indices,
        restarted_tables,
    };
    let can_complete_job = (scope == RunScope::All && request.table_indices.is_none()) || was_complete;
    let result = attempt.run(&mut request.distributor, can_complete_job);
    run_handle.publish_ledger_progress(&ledger_writer, true);
    request.options.limit = request.options.limit.map(|_| stages.get_remaining_limit());
    Ok(result.unwrap_or_else(|error| {
        context.cancellation.cancel_with_error(error);
        AttemptResult::Finished
    }))
}

fn apply_operator_mutations(
    context: &JobContext<'_>,
    ledger_writer: &mut LedgerWriter<'_>,
    mutations: Vec<Mutation>,
) -> Result<()> {
    for mutation in mutations {
        ledger_writer.apply(match mutation {
            // An unknown record that is retried counts as absent where its doubt cannot be resolved.
            Mutation::SetState { chunk, slots, state: State::Sending, .. }
                if !context.capabilities.can_resolve_in_doubt() =>
            {
                Mutation::SetState { chunk, slots, state: State::Unsent, detail: TransitionData::None }
            }
            other => other,
        })?;
    }
    ledger_writer.commit()
}

struct Attempt<'a, 'l> {
    context: &'a JobContext<'a>,
    stages: &'a Stages<'a>,
    ledger_writer: &'a mut LedgerWriter<'l>,
    reconciler: Reconciler<'a>,
    scope: RunScope,
    table_indices: Vec<usize>,
    /// The tables with no key that start again.
    restarted_tables: Vec<usize>,
}

impl Attempt<'_, '_> {
    fn run(&mut self, distributor: &mut Option<Box<dyn Distributor>>, can_complete_job: bool) -> Result<AttemptResult> {
        let JobContext { run_handle, ledger, .. } = self.context;
        let initial_counts = run_handle.get_totals().counts;
        let result = self.deliver_records(distributor)?;
        run_handle.publish_ledger_progress(self.ledger_writer, true);
        if run_handle.get_totals().counts != initial_counts {
            run_handle.get_throughput().save_to_ledger(ledger)?;
        }
        if result == AttemptResult::Finished { self.finish(can_complete_job) } else { Ok(result) }
    }

    fn deliver_records(&mut self, distributor: &mut Option<Box<dyn Distributor>>) -> Result<AttemptResult> {
        if self.context.capabilities.has_user_defined_lookup() && self.scope != RunScope::AssociationsOnly {
            // Reconciliation looks up only done records, and there may be none but those that lack association rows.
            let tasks = self.list_pending_chunks()?;
            self.stages.run_pass(self.ledger_writer, tasks, RunScope::AssociationsOnly);
        }
        let has_work = !self.list_tasks()?.is_empty();
        if self.reconciler.reconcile(self.ledger_writer, Boundary::Start { has_work })? {
            return Ok(AttemptResult::RecordsLost);
        }
        // The workers exit when the coordinator finishes, so a later attempt delivers locally.
        let mut coordinator = distributor.take().map(|distributor| distributor.start_coordinator(self.stages));
        let result = self.run_passes(&mut coordinator);
        if let Err(error) = &result {
            self.context.cancellation.cancel_with_error(error.clone());
        }
        if let Some(coordinator) = coordinator {
            coordinator.finish(self.ledger_writer);
        }
        result
    }

    /// Delivers what is pending or unread, rescans the ranges that earlier runs read, and delivers what that found.
    fn run_passes(&mut self, coordinator: &mut Option<Box<dyn PassCoordinator + '_>>) -> Result<AttemptResult> {
        let context = self.context;
        let interruptions = &self.stages.interruptions;
        let first_new_chunks = Vec::from_fn(context.table_ids.len(), |index| context.get_next_chunk_number(index));
        let mut needs_rescan = self.scope == RunScope::All;
        let mut needs_probe = true;
        while !context.cancellation.is_cancelled() {
            let tasks = self.list_tasks()?;
            self.reconciler.record_pending()?;
            if std::mem::take(&mut needs_probe) {
                self.reconciler.check_not_delivered(&tasks)?;
            }
            self.run_pass(coordinator, tasks);
            if interruptions.has_deferred() && !context.cancellation.is_cancelled() {
                interruptions.wait_for_locks(context)?;
                return Ok(AttemptResult::LockLost);
            }
            if interruptions.take_check() {
                if self.reconciler.reconcile(self.ledger_writer, Boundary::Reconnect)? {
                    return Ok(AttemptResult::RecordsLost);
                }
            } else if std::mem::take(&mut needs_rescan) && self.stages.may_read() {
                let tasks = self.list_rescan_tasks(&first_new_chunks)?;
                self.run_pass(coordinator, tasks);
                needs_probe = true;
            } else {
                break;
            }
        }
        Ok(AttemptResult::Finished)
    }

    fn run_pass(&mut self, coordinator: &mut Option<Box<dyn PassCoordinator + '_>>, tasks: Vec<(usize, ReadTask)>) {
        match coordinator {
            Some(coordinator) => coordinator.run_pass(self.ledger_writer, tasks),
            None => self.stages.run_pass(self.ledger_writer, tasks, self.scope),
        }
    }

    fn list_tasks(&self) -> Result<Vec<(usize, ReadTask)>> {
        let mut tasks = self.list_pending_chunks()?;
        tasks.retain(|(table_index, _)| self.table_indices.binary_search(table_index).is_ok());
        for &table_index in &self.table_indices {
            if self.scope == RunScope::All || self.restarted_tables.contains(&table_index) {
                tasks.extend(self.list_unread_ranges(table_index).into_iter().map(|task| (table_index, task)));
            }
        }
        Ok(tasks)
    }

    fn list_pending_chunks(&self) -> Result<Vec<(usize, ReadTask)>> {
        let mut tasks = Vec::new();
        for (table_index, &table_id) in self.context.table_ids.iter().enumerate() {
            let pending =
                self.context.ledger.load_headers(table_id)?.into_iter().filter(|(_, header)| header.counts.pending > 0);
            tasks.extend(pending.map(|(chunk, _)| (table_index, ReadTask::Pending(chunk))));
        }
        Ok(tasks)
    }

    fn list_unread_ranges(&self, table_index: usize) -> Vec<ReadTask> {
        let bound_job = self.context.bound_job;
        let table_id = self.context.table_ids[table_index];
        let Some(checkpoint) = self.ledger_writer.get_table(table_id) else { return Vec::new() };
        let unread_count = checkpoint.estimated_rows.saturating_sub(self.ledger_writer.get_counts(table_id).read);
        // Only if `readers` is set: finding the boundaries takes a scan, and a table fills fastest in key order.
        let reader_count = bound_job.job.source.readers.unwrap_or(1) as u64;
        let part_count = reader_count.min(unread_count / self.context.get_chunk_rows() as u64);
        let can_split = bound_job.tables[table_index].source.has_key() && self.stages.options.limit.is_none();
        match &checkpoint.unread_ranges[..] {
            [bounds] if can_split && part_count > 1 => {
                vec![ReadTask::Split { bounds: bounds.clone(), part_count, rows_per_part: unread_count / part_count }]
            }
            ranges => ranges.iter().cloned().map(ReadTask::Range).collect(),
        }
    }

    fn list_rescan_tasks(&self, first_new_chunks: &[u32]) -> Result<Vec<(usize, ReadTask)>> {
        let mut tasks = Vec::new();
        for &table_index in &self.table_indices {
            if self.context.bound_job.tables[table_index].source.has_key() {
                let headers = self.context.ledger.load_headers(self.context.table_ids[table_index])?;
                let ranges = rescan::list_ranges(headers, first_new_chunks[table_index]);
                tasks.extend(ranges.map(|range| (table_index, ReadTask::Rescan(range))));
            }
        }
        Ok(tasks)
    }

    /// Checks that the target holds what was delivered, and meanwhile builds its indexes if the job is complete.
    fn finish(&mut self, can_complete_job: bool) -> Result<AttemptResult> {
        let context = self.context;
        let interruptions = &self.stages.interruptions;
        if context.cancellation.is_cancelled() || context.bound_job.unreachable_sources.count() > 0 {
            return Ok(AttemptResult::Finished);
        }
        let completes_job = can_complete_job && self.stages.get_remaining_limit() > 0;
        if completes_job {
            context.run_handle.set_throttle_status(false, Some(Bottleneck::Finalization));
        }
        if interruptions.take_check() {
            self.reconciler.observe_disconnect();
        }
        let mut has_losses = thread::scope(|threads| {
            let (build_guard, build_ended) = channel::bounded::<()>(0);
            spawn_thread(threads, context.cancellation, "finalizer", move || {
                let _build_guard = build_guard;
                if completes_job { finalize_tables(context, interruptions) } else { Ok(()) }
            });
            let _ = build_ended.recv_timeout(INDEX_BUILD_HEAD_START);
            abort_on_panic(|| self.reconciler.reconcile(self.ledger_writer, Boundary::Completion))
        })?;
        // A failover during the index build comes after the count.
        if !has_losses && interruptions.take_check() {
            has_losses = self.reconciler.reconcile(self.ledger_writer, Boundary::Completion)?;
        }
        if has_losses {
            return Ok(AttemptResult::RecordsLost);
        }
        if completes_job && !context.cancellation.is_cancelled() {
            context
                .table_ids
                .iter()
                .for_each(|&id| self.ledger_writer.update_table(id, |table| table.is_complete = true));
            self.ledger_writer.commit()?;
            RunOptions::default().save_modes(context.ledger)?;
        }
        Ok(AttemptResult::Finished)
    }
}

fn finalize_tables(context: &JobContext<'_>, interruptions: &Interruptions) -> Result<()> {
    let JobContext { bound_job, ledger, cancellation, .. } = context;
    let observe_error = |_: &_| interruptions.force_check();
    for association in bound_job.tables.iter().filter_map(|table| table.association.as_ref()) {
        let mut connection = Connection::new(&association.endpoint, &[]).without_timeout();
        context.retry_during_outage("association", || {
            association.build_guid_index(&mut connection).inspect_err(observe_error)
        })?;
    }
    let Some(store) = bound_job.target.as_relational_store() else { return Ok(()) };
    context.retry_during_outage("target", || store.finish_run(ledger, cancellation).inspect_err(observe_error))
}
