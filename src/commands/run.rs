//! `run`: delivers a job's records. `retry` and `resolve` also end in `execute_request`.

use std::path::Path;
use std::time::{Duration, Instant};

use super::ledger_access::{load_status, open_ledger};
use super::progress::ProgressDisplay;
use super::worker::QueueOptions;
use crate::binding::BoundJob;
use crate::cancellation::CancellationReason;
use crate::config::Job;
use crate::control;
use crate::control::http_server::StatusServer;
use crate::distributed::QueueConfig;
use crate::engine::options::{RunOptions, RunScope};
use crate::engine::run::{Distributor, RunRequest, run_job};
use crate::error::{Error, Result, fatal};
use crate::ledger::{Ledger, Lock};
use crate::monitor::RunHandle;
use crate::record::Counts;
use crate::report::{Status, format_count, format_quantity, get_page_title};
use crate::retry::format_duration;
use crate::threads::abort_on_panic;

pub struct DeliveryOptions {
    pub limit: Option<u64>,
    pub adopt: bool,
    pub moved: bool,
    /// The address of the HTTP status server.
    pub listen_address: Option<String>,
    /// If set, workers deliver the records.
    pub queue: Option<QueueOptions>,
    /// The time after which an unresponsive worker's assignments are reclaimed.
    pub claim_after: Duration,
}

/// What the caller provides to every command that starts the engine.
pub struct RunContext<'a, D> {
    pub job_path: &'a Path,
    pub run_handle: &'a RunHandle,
    pub display: &'a D,
}

pub struct RunResult {
    pub outcome: RunOutcome,
    pub status: Status,
    pub elapsed: Duration,
    /// Whether the target can confirm that a record was delivered.
    pub has_lookup: bool,
}

pub enum RunOutcome {
    Finished,
    Interrupted,
    Failed(Error),
}

pub fn deliver_records(
    job: Job,
    options: &DeliveryOptions,
    context: &RunContext<'_, impl ProgressDisplay>,
) -> Result<RunResult> {
    let DeliveryOptions { limit, adopt, moved, claim_after, .. } = *options;
    let queued = options.queue.is_some();
    let endpoint = options.queue.as_ref().map(|queue| queue.resolve_endpoint(&job)).transpose()?;
    let distributor = endpoint.map(|endpoint| Box::new(QueueConfig { endpoint, claim_after }) as Box<dyn Distributor>);
    let run_options = RunOptions { limit, adopt, moved, queued, ..RunOptions::default() };
    let request = RunRequest { options: run_options, distributor, ..RunRequest::default() };
    let bind_server = |address| StatusServer::bind(address, get_page_title(context.job_path));
    let server = options.listen_address.as_deref().map(bind_server).transpose()?;
    // With `limit`, an unreachable source is reported instead of awaited. Workers need every source.
    let bind_job = if limit.is_some() || queued { BoundJob::new } else { BoundJob::from_reachable_sources };
    let state_directory = job.state_directory.clone();
    match open_ledger(&state_directory)? {
        Some(ledger) => execute_request(context, ledger, server, || bind_job(job), request),
        None => {
            // The state directory is created only after the job has been validated.
            let bound_job = bind_job(job)?;
            let ledger = Ledger::open_or_create(Lock::acquire_for_writing(&state_directory)?)?;
            execute_request(context, ledger, server, || Ok(bound_job), request)
        }
    }
}

/// Runs `request` while serving control requests, and closes `ledger`.
pub(super) fn execute_request(
    context: &RunContext<'_, impl ProgressDisplay>,
    ledger: Ledger,
    server: Option<StatusServer>,
    bind_job: impl FnOnce() -> Result<BoundJob>,
    request: RunRequest,
) -> Result<RunResult> {
    let started_at = Instant::now();
    let RunContext { job_path, run_handle, display } = *context;
    let job_path = job_path.display();
    log::info!("run of {job_path} started (rowferry {}, pid {})", env!("CARGO_PKG_VERSION"), std::process::id());
    let log_end = |outcome: &str| {
        log::info!("run of {job_path} ended after {}: {outcome}", format_duration(started_at.elapsed()))
    };
    let mut has_lookup = false;
    let deliver = || {
        let bound_job = bind_job()?;
        let sends_records = request.scope != RunScope::AssociationsOnly;
        has_lookup = bound_job.target.get_capabilities().supports_lookup;
        let bound_job = display
            .show_progress(run_handle, || abort_on_panic(|| run_job(bound_job, &ledger, run_handle, request)))?;
        let is_complete = sends_records && !run_handle.cancellation.is_cancelled() && load_status(&ledger)?.complete;
        if !is_complete {
            return Ok(None);
        }
        let Some(store) = bound_job.target.as_relational_store() else { return Ok(Some(Vec::new())) };
        store.count_orphans(&ledger, &Vec::from_iter(0..bound_job.tables.len())).map(Some)
    };
    let deliver_or_abort = || abort_on_panic(deliver);
    let result = control::serve_requests(&ledger, Some(run_handle), || match server {
        Some(server) => server.serve(&ledger, run_handle, deliver_or_abort),
        None => deliver_or_abort(),
    });
    let violations = result.inspect_err(|_| log_end("error"))?;
    let status = load_status(&ledger).map(|status| Status {
        filter_counts: crate::expr::get_filter_counts().into_iter().collect(),
        orphan_count: violations
            .as_ref()
            .map(|violations| violations.iter().map(|violation| violation.orphan_count).sum()),
        foreign_key_violations: violations.unwrap_or_default(),
        ..status
    });
    ledger.close();
    let (outcome, outcome_name) = match run_handle.cancellation.get_reason() {
        Some(CancellationReason::Failed(error)) => (RunOutcome::Failed(fatal!("{error}")), "error"),
        Some(_) => (RunOutcome::Interrupted, "interrupted"),
        None => (RunOutcome::Finished, "finished"),
    };
    match status {
        Ok(status) => {
            log_end(&format!("{outcome_name}; {}", format_totals(status.counts)));
            Ok(RunResult { outcome, status, elapsed: started_at.elapsed(), has_lookup })
        }
        Err(status_error) => {
            log_end("error");
            Err(if let RunOutcome::Failed(error) = outcome { error } else { status_error })
        }
    }
}

/// `1,000 records delivered, 0 failed`, followed by any other state that has records.
pub fn format_totals(counts: Counts) -> String {
    let mut totals =
        format!("{} delivered, {} failed", format_quantity(counts.done, "record"), format_count(counts.failed));
    for (count, state) in [(counts.unknown, "unknown"), (counts.skipped, "skipped"), (counts.pending, "pending")] {
        if count > 0 {
            totals += &format!(", {} {state}", format_count(count));
        }
    }
    totals
}
