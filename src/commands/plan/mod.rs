//! `plan`: validates a job and estimates its duration. It collects every problem instead of stopping at the first, and
//! writes nothing.

mod estimate;
mod preflight;
mod redact;
mod report;
mod sample;
mod table_sample;

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

pub use preflight::PreflightResult;
pub use report::{PlanStatus, Report};
use rustix::fs::Access as FileAccess;
use sample::Sampler;

use crate::binding::BoundJob;
use crate::config::Job;
use crate::error::{Result, WarningSink, fatal};
use crate::ledger::{Access, Ledger, Lock, LockAttempt};
use crate::report::format_count;

/// If `examines_all` is true, reads every row instead of a sample.
pub fn plan_job(job: Job, examines_all: bool) -> Result<Report> {
    let started_at = Instant::now();
    let mut report = Report::default();
    let warnings = Arc::default();
    let bound_job = BoundJob::with_error_handler(job, WarningSink::Collect(Arc::clone(&warnings)), &mut |error| {
        report.add_error(error);
        Ok(())
    })?;
    let startup_time = started_at.elapsed();
    let preflight = run_preflight(&bound_job, &mut report).unwrap_or_else(|error| {
        report.add_error(error);
        PreflightResult::empty(&bound_job)
    });
    report.add_errors(preflight.startup_errors.iter().cloned());
    for association in bound_job.tables.iter().filter_map(|table| table.association.as_ref()) {
        report.add_errors(association.run_preflight(&bound_job.warnings));
    }
    if !bound_job.target.get_capabilities().can_resolve_in_doubt() {
        report.add_warning(
            "a record whose response is lost would stay `unknown`; add a [target.lookup], or set `idempotent = true` \
             if sending a record twice creates no duplicate",
        );
    }

    let mut sampler = Sampler::new(&bound_job, examines_all);
    let mut samples = Vec::new();
    for (table_index, (checkpoint, counts)) in preflight.tables.iter().enumerate() {
        samples.push(sampler.sample_table(table_index, checkpoint, *counts, &mut report));
    }
    report.add_errors(sampler.dry_run.list_blocking_errors());
    let estimate = estimate::estimate_job(&bound_job, &preflight, &samples, &*sampler.dry_run, startup_time);
    if let Err(error) = check_state_directory(&bound_job.job.state_directory, estimate.ledger_bytes) {
        report.add_error(error);
    }
    for warning in warnings.lock().iter() {
        report.add_warning(warning);
    }
    report.estimate = (!samples.is_empty()).then_some(estimate);
    report.tables = samples;
    Ok(report)
}

/// The ledger is locked only during this call, so that a long `plan` does not block a run.
fn run_preflight(bound_job: &BoundJob, report: &mut Report) -> Result<PreflightResult> {
    let state_directory = &bound_job.job.state_directory;
    if !state_directory.is_dir() {
        return PreflightResult::run_checks(bound_job, None);
    }
    match Lock::try_acquire(state_directory, Access::Read)? {
        LockAttempt::Acquired(lock) => {
            PreflightResult::run_checks(bound_job, Ledger::open(lock)?.into_ledger().as_ref())
        }
        LockAttempt::Contended { holder } => {
            report.add_warning(&format!(
                "the ledger is in use ({holder}), so the estimate includes records that are already done; \
                 `rowferry status` shows the ETA"
            ));
            Ok(PreflightResult::empty(bound_job))
        }
    }
}

fn check_state_directory(state_directory: &Path, required_bytes: u64) -> Result<()> {
    let existing_path = state_directory.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
    if !existing_path.is_dir() || rustix::fs::access(existing_path, FileAccess::WRITE_OK | FileAccess::EXEC_OK).is_err()
    {
        return Err(fatal!(
            "the ledger cannot be stored in {}; set `state` to a writable directory",
            existing_path.display()
        ));
    }
    match Ledger::get_available_bytes(existing_path) {
        Some(free_bytes) if free_bytes < required_bytes => Err(fatal!(
            "the ledger needs about {} MiB, but the file system of {} has {} MiB free; free some space, or set `state`",
            format_count(required_bytes.div_ceil(1 << 20)),
            existing_path.display(),
            format_count(free_bytes >> 20)
        )),
        _ => Ok(()),
    }
}
