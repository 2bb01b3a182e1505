//! `verify`: compares the source with the target, and counts orphans. With `--repair`, a run follows each comparison
//! that finds repairable mismatches. The report always describes a comparison made after the last repair.

mod classify;
mod compare;
mod extra_rows;
mod keyless;
mod ledger_state;
mod mismatch;
mod options;
mod recheck;
mod recheck_queue;
mod repair;
mod report;
mod round;
mod scan;
mod snapshot;
mod task;
mod verifier;

use std::io::Write;
use std::path::Path;

use mismatch::Mismatch;
pub use options::{SampleSize, VerifyOptions};
pub use report::Report;
use report::{MismatchCsvWriter, MismatchExamples};
use tempfile::TempDir;

use super::ledger_access::{create_temporary_ledger, open_ledger};
use super::progress::ProgressDisplay;
use crate::binding::BoundJob;
use crate::cancellation::CancellationReason;
use crate::config::{Environment, Job};
use crate::error::{Error, Result, fatal};
use crate::ledger::{Ledger, Lock};
use crate::monitor::RunHandle;
use crate::report::{Status, TableFilter, format_quantity, retain_by_name};
use crate::threads::abort_on_panic;
use crate::{control, engine};

/// A repair can race with a write by the application, and must then be repeated.
const MAX_REPAIR_ROUNDS: usize = 2;

pub enum VerifyOutcome {
    Completed(Box<Report>),
    Interrupted,
    /// An error cancelled the verification. The mismatches that were already written to the CSV output are valid.
    Failed(Error),
}

/// A job that is bound and whose ledger is open.
pub struct Verification<'a> {
    bound_job: BoundJob,
    options: &'a VerifyOptions,
    ledger: Ledger,
    /// Contains `ledger` if the job has none. It is declared after `ledger`, so that it is dropped last.
    _temporary_directory: Option<TempDir>,
}

impl<'a> Verification<'a> {
    pub fn prepare(job: Job, options: &'a VerifyOptions) -> Result<Self> {
        let bound_job = BoundJob::new(job)?;
        // Rejects an unknown table or source before a ledger is created.
        select_tables(&bound_job, &options.filter)?;
        let state_directory = &bound_job.job.state_directory;
        let (ledger, temporary_directory) = match open_ledger(state_directory)? {
            Some(ledger) => (ledger, None),
            None if options.should_repair => (Ledger::create(Lock::acquire_for_writing(state_directory)?)?, None),
            None => {
                log::info!("the job has no ledger, so only the servers are compared");
                let (ledger, directory) = create_temporary_ledger()?;
                (ledger, Some(directory))
            }
        };
        Ok(Self { bound_job, options, ledger, _temporary_directory: temporary_directory })
    }

    /// Verifies the job while serving control requests. The job is loaded from `job_path` again after each repair.
    pub fn execute(
        self,
        job_path: &Path,
        environment: &Environment<'_>,
        run_handle: &RunHandle,
        display: &impl ProgressDisplay,
        csv_output: Option<&mut (dyn Write + Send)>,
    ) -> Result<VerifyOutcome> {
        let rebind_job = || BoundJob::new(Job::load(job_path, environment)?);
        let verify = || verify_job(self.bound_job, rebind_job, &self.ledger, run_handle, self.options, csv_output);
        let report = control::serve_requests(&self.ledger, Some(run_handle), || {
            display.show_progress(run_handle, || abort_on_panic(verify))
        })?;
        self.ledger.close();
        Ok(match (report, run_handle.cancellation.get_reason()) {
            (Some(report), _) => VerifyOutcome::Completed(Box::new(report)),
            (None, Some(CancellationReason::Failed(error))) => VerifyOutcome::Failed(fatal!("{error}")),
            (None, _) => VerifyOutcome::Interrupted,
        })
    }
}

/// Calls `rebind_job` after each repair, which may have created tables. Writes every mismatch of the first comparison
/// to `csv_output`. Returns `None` if the run is cancelled.
fn verify_job(
    mut bound_job: BoundJob,
    rebind_job: impl Fn() -> Result<BoundJob>,
    ledger: &Ledger,
    run_handle: &RunHandle,
    options: &VerifyOptions,
    mut csv_output: Option<&mut (dyn Write + Send)>,
) -> Result<Option<Report>> {
    let cancellation = &run_handle.cancellation;
    let filter = &options.filter;
    let mut initial_totals = None;
    for round in 0.. {
        let table_indices = select_tables(&bound_job, filter)?;
        let options =
            VerifyOptions { should_repair: options.should_repair && round < MAX_REPAIR_ROUNDS, ..options.clone() };
        let mut csv_writer = csv_output.take().map(|out| MismatchCsvWriter::new(&bound_job, out)).transpose()?;
        let mut examples = MismatchExamples::default();
        let result = round::verify_tables(
            &bound_job,
            ledger,
            run_handle,
            &options,
            &table_indices,
            &mut |mismatch: &Mismatch| {
                examples.add_mismatch(&bound_job, mismatch);
                csv_writer.as_mut().map_or(Ok(()), |writer| writer.write_mismatch(mismatch))
            },
        );
        csv_writer.map(MismatchCsvWriter::finish).transpose()?;
        if cancellation.is_cancelled() {
            break;
        }
        let comparison = result?;
        let mut report = Report::new(&bound_job, &options, &table_indices, &comparison.table_counts, examples);
        report.set_repair_counts(*initial_totals.get_or_insert(report.totals));
        if let Some(run_request) = comparison.repair_request {
            let mismatch_count = report.totals.missing + report.totals.different;
            log::info!("repairing {}", format_quantity(mismatch_count, "missing or different record"));
            engine::run::run_job(bound_job, ledger, run_handle, run_request)?;
            bound_job = rebind_job()?;
            continue;
        }
        if options.should_repair
            && round == 0
            && Status::from_ledger(ledger, &TableFilter::default(), None)?.complete
            && let Some(store) = bound_job.target.as_relational_store()
        {
            // Rows that were inserted and then deleted advance the source's AUTO_INCREMENT without causing a mismatch.
            store.finish_run(ledger, cancellation)?;
        }
        if report.unrepaired > 0 {
            report.set_causes(&Status::from_ledger(ledger, filter, None)?);
        }
        let find_orphans = || match bound_job.target.as_relational_store() {
            Some(store) => store.count_orphans(ledger, &table_indices),
            None => Ok(Vec::new()),
        };
        // A child row may reach a live target before its parent, so orphans are counted again after `recheck_delay`.
        if options.sample.is_none() && !find_orphans()?.is_empty() && cancellation.sleep(options.recheck_delay) {
            report.set_orphans(find_orphans()?);
        }
        return Ok((!cancellation.is_cancelled()).then_some(report));
    }
    Ok(None)
}

/// Returns the indices of the tables of `bound_job` that match `filter`.
fn select_tables(bound_job: &BoundJob, filter: &TableFilter) -> Result<Vec<usize>> {
    let mut tables: Vec<_> = bound_job.tables.iter().map(|table| &table.source).enumerate().collect();
    retain_by_name(&mut tables, "source", filter.source.as_deref(), |(_, table)| &table.source)?;
    retain_by_name(&mut tables, "table", filter.table.as_deref(), |(_, table)| table.name())?;
    Ok(tables.into_iter().map(|(table_index, _)| table_index).collect())
}
