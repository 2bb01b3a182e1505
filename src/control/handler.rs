//! Handles a control request in the process that has the ledger open.

use std::io::Write;

use super::request::{ControlCommand, ControlRequest};
use crate::error::{Error, Result, fatal};
use crate::ledger::Ledger;
use crate::monitor::RunHandle;
use crate::report::{Status, StatusPage, export, output_error};
use crate::throttle::SettingOverride;

pub fn handle_request(
    ledger: &Ledger,
    run_handle: Option<&RunHandle>,
    request: &ControlRequest,
    out: &mut dyn Write,
) -> Result<()> {
    let ControlRequest { command, filter, as_json, .. } = request;
    match command {
        ControlCommand::Status => write_status(&Status::from_ledger(ledger, filter, run_handle)?, request, out),
        ControlCommand::Query(selector) => export::query_records(ledger, filter, selector, *as_json, out),
        ControlCommand::Export(kind) => export::export_records(ledger, filter, *kind, *as_json, out),
        ControlCommand::Report { .. } if *as_json => Status::from_ledger(ledger, filter, run_handle)?.write(true, out),
        ControlCommand::Report { title } => {
            StatusPage { title, auto_refresh: false }.write(ledger, filter, run_handle, out)
        }
        ControlCommand::Tune(overrides) => {
            apply_overrides(run_handle.ok_or_else(not_running_error)?, overrides, *as_json, out)
        }
    }
}

/// Writes `status` and, in text output for a job that is not running, the next steps.
pub fn write_status(status: &Status, request: &ControlRequest, out: &mut dyn Write) -> Result<()> {
    status.write(request.as_json, out)?;
    if request.as_json || status.running {
        return Ok(());
    }
    let job_path = if request.job_path.is_empty() { "JOB" } else { &request.job_path };
    if status.tables.is_empty() {
        return writeln!(out, "Start it with `rowferry run {job_path}`.").map_err(output_error);
    }
    let mut steps = status.list_next_steps(job_path, false);
    if steps.is_empty() {
        steps.push(format!("Every table listed is complete. Check the target with `rowferry verify {job_path}`."));
    }
    writeln!(out, "\nThe job is not running.\n{}", steps.join("\n")).map_err(output_error)
}

fn apply_overrides(
    run_handle: &RunHandle,
    overrides: &[SettingOverride],
    as_json: bool,
    out: &mut dyn Write,
) -> Result<()> {
    for &setting_override in overrides {
        run_handle.apply_override(setting_override);
    }
    let active_overrides: Vec<String> =
        run_handle.get_progress().overrides.iter().map(SettingOverride::to_string).collect();
    let text = if as_json {
        serde_json::json!({ "tuned": active_overrides }).to_string()
    } else if active_overrides.is_empty() {
        "No overrides are active; the job file's settings apply.".to_owned()
    } else {
        format!("Overrides until this run ends: {}", active_overrides.join(" "))
    };
    writeln!(out, "{text}").map_err(output_error)
}

pub fn not_running_error() -> Error {
    fatal!("the job is not running; to change a limit for its next run, put the setting in the job file")
}
