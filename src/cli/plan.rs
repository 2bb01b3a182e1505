//! `plan`: writes the report and maps it to an exit status.

use super::console::Console;
use super::exit_status::ExitStatus;
use super::{allocator, arguments, output};
use crate::commands::plan::{self, PlanStatus};
use crate::error::Result;

pub fn execute_plan(console: &Console, arguments: &arguments::Plan) -> Result<ExitStatus> {
    let job = allocator::load_job(&arguments.job)?;
    let report = plan::plan_job(job, arguments.all)?;
    output::write(None, |out| report.write(console.json, &arguments.job.display().to_string(), out))?;
    Ok(match report.get_status() {
        PlanStatus::Ready => ExitStatus::Success,
        PlanStatus::RecordsWouldFail => ExitStatus::FailedRecords,
        PlanStatus::RunWouldStop => ExitStatus::Error,
        PlanStatus::InvalidJob => ExitStatus::Usage,
    })
}
