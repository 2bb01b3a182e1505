//! The options, output and exit status of `verify`.

use std::io::Write;
use std::time::Instant;

use super::console::Console;
use super::environment::get_env_var;
use super::exit_status::ExitStatus;
use super::signals::install_signal_handlers;
use super::{allocator, arguments, output};
use crate::commands::verify::{Report, Verification, VerifyOptions, VerifyOutcome};
use crate::error::Result;
use crate::report::{ORPHANS_HINT, format_quantity};
use crate::retry::format_duration;

pub fn execute_verify(console: &Console, arguments: &arguments::Verify) -> Result<ExitStatus> {
    let job_path = &arguments.tables.job;
    let job = allocator::load_job(job_path)?;
    let started_at = Instant::now();
    let run_handle = install_signal_handlers()?;
    let options = VerifyOptions {
        filter: arguments.tables.to_filter(),
        sample: arguments.sample,
        recheck_delay: arguments.wait,
        includes_kept: arguments.kept,
        should_repair: arguments.repair,
    };
    let verification = Verification::prepare(job, &options)?;
    // The initial value remains if the reader of the CSV output closes its pipe.
    let mut outcome = VerifyOutcome::Interrupted;
    let verify = |csv_output: Option<&mut (dyn Write + Send)>| {
        let display = &console.log_writer.progress_bars;
        outcome = verification.execute(job_path, &get_env_var, &run_handle, display, csv_output)?;
        Ok(())
    };
    match &arguments.output {
        Some(path) => output::write(Some(path), |out| verify(Some(out))),
        None => verify(None),
    }?;
    let report = match outcome {
        VerifyOutcome::Completed(report) => report,
        VerifyOutcome::Failed(error) => return Err(error),
        VerifyOutcome::Interrupted => {
            console.print_summary("Interrupted; the job is not verified.")?;
            return Ok(ExitStatus::Interrupted);
        }
    };
    output::write(None, |out| report.write(console.json, out))?;
    let mut lines = report.list_caveats();
    lines.push(format!(
        "Finished in {}. {}",
        format_duration(started_at.elapsed()),
        format_conclusion(&report, arguments)
    ));
    console.print_summary(&lines.join("\n"))?;
    Ok(get_exit_status(&report))
}

fn get_exit_status(report: &Report) -> ExitStatus {
    if report.has_differences() {
        ExitStatus::Differences
    } else if report.totals.failed + report.totals.unknown > 0 {
        ExitStatus::FailedRecords
    } else if report.totals.unchecked > 0 {
        ExitStatus::Error
    } else {
        ExitStatus::Success
    }
}

fn format_conclusion(report: &Report, arguments: &arguments::Verify) -> String {
    let mut sentences = Vec::new();
    if report.repaired + report.unrepaired > 0 {
        sentences.push(format!("{} repaired.", format_quantity(report.repaired, "record")));
    }
    sentences.extend(report.describe_coverage());
    let mismatch_count = report.totals.missing + report.totals.different;
    if mismatch_count > 0 {
        let records = format_quantity(mismatch_count, "missing or different record");
        if arguments.repair {
            sentences.push(format!("{records} could not be repaired."));
        } else {
            let job_path = arguments.tables.job.display();
            sentences.push(format!("To rewrite {records}, run `rowferry verify {job_path} --repair`."));
        }
    }
    if report.totals.extra > 0 {
        sentences.push("`verify` never deletes extra rows; delete them manually if they are not needed.".to_owned());
    }
    if report.orphan_count > 0 {
        sentences.push(ORPHANS_HINT.to_owned());
    }
    sentences.join(" ")
}
