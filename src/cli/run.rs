//! The options, output and exit status of `run`, `retry` and `resolve`.

use std::path::Path;

use indicatif::MultiProgress;

use super::arguments::{self, ResolvedState};
use super::console::Console;
use super::environment::get_env_var;
use super::exit_status::ExitStatus;
use super::signals::install_signal_handlers;
use super::worker::build_queue_options;
use super::{allocator, output};
use crate::commands::record_selection::RecordSelection;
use crate::commands::resolve::{self, PendingResolution, ResolveOptions};
use crate::commands::retry::{self, RetryOptions};
use crate::commands::run::{self, DeliveryOptions, RunContext, RunOutcome, RunResult, format_totals};
use crate::config::Job;
use crate::error::Result;
use crate::report::Status;
use crate::retry::format_duration;

pub fn execute_run(console: &Console, arguments: &arguments::Run) -> Result<ExitStatus> {
    let job = allocator::load_job(&arguments.job)?;
    let options = DeliveryOptions {
        limit: arguments.limit,
        adopt: arguments.adopt,
        moved: arguments.moved,
        listen_address: arguments.listen.clone(),
        queue: arguments.queue.as_deref().map(|url| build_queue_options(url, &arguments.queue_options)),
        claim_after: arguments.claim_after,
    };
    run_and_report(console, &arguments.job, |context| run::deliver_records(job, &options, context))
}

pub fn execute_retry(console: &Console, arguments: &arguments::Retry) -> Result<ExitStatus> {
    let job = allocator::load_job(&arguments.tables.job)?;
    let options = RetryOptions {
        filter: arguments.tables.to_filter(),
        selection: arguments.from.clone().map_or(RecordSelection::All, RecordSelection::File),
        cause: arguments.cause.clone(),
        includes_unknown: arguments.unknown,
    };
    run_and_report(console, &arguments.tables.job, |context| retry::retry_records(job, &options, context))
}

pub fn execute_resolve(console: &Console, arguments: &arguments::Resolve) -> Result<ExitStatus> {
    let job_path = &arguments.tables.job;
    let state_directory = Job::load_state_directory(job_path, &get_env_var)?;
    let options = ResolveOptions { filter: arguments.tables.to_filter(), selection: arguments.to_selection() };
    if arguments.state != ResolvedState::Done {
        let status = resolve::mark_as_skipped(&state_directory, &options)?;
        output::write(None, |out| status.write(console.json, out))?;
        return Ok(ExitStatus::Success);
    }
    let resolution = PendingResolution::select_records(&state_directory, &options)?;
    let job = Job::load(job_path, &get_env_var)?;
    let exit_status = run_and_report(console, job_path, |context| resolution.mark_as_done(job, context))?;
    Ok(if exit_status == ExitStatus::FailedRecords { ExitStatus::Success } else { exit_status })
}

/// Installs the signal handlers, calls `command`, and writes the status and the summary.
fn run_and_report(
    console: &Console,
    job_path: &Path,
    command: impl FnOnce(&RunContext<'_, MultiProgress>) -> Result<RunResult>,
) -> Result<ExitStatus> {
    let run_handle = install_signal_handlers()?;
    let context = RunContext { job_path, run_handle: &run_handle, display: &console.log_writer.progress_bars };
    let RunResult { outcome, status, elapsed, has_lookup } = command(&context)?;
    output::write(None, |out| status.write(console.json, out))?;
    let (prefix, exit_status) = match outcome {
        RunOutcome::Finished => ("Finished in", get_exit_status(&status)),
        RunOutcome::Interrupted => ("Interrupted after", ExitStatus::Interrupted),
        RunOutcome::Failed(error) => return Err(error),
    };
    let mut lines = vec![format!("{prefix} {}. {}.", format_duration(elapsed), format_totals(status.counts))];
    lines.extend(status.list_next_steps(&job_path.display().to_string(), !has_lookup));
    if !has_lookup && status.counts.done > 0 {
        lines.push("`done` is based only on the target's responses: the job has no `[target.lookup]`.".to_owned());
    }
    console.print_summary(&lines.join("\n"))?;
    Ok(exit_status)
}

fn get_exit_status(status: &Status) -> ExitStatus {
    if status.orphan_count > Some(0) {
        ExitStatus::Differences
    } else if status.counts.failed + status.counts.unknown > 0 {
        ExitStatus::FailedRecords
    } else {
        ExitStatus::Success
    }
}
