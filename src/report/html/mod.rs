//! The status page of `run --listen` and `report`: one self-contained HTML document. The template escapes every value.

mod chart;
mod chunk_grid;

use std::cmp::Reverse;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use minijinja::value::Serde;
use serde::Serialize;
use serde_json::json;

use super::records::TableFilter;
use super::status::{CauseExample, Status, TableStatus};
use super::text::{format_count, output_error};
use crate::error::{Result, fatal};
use crate::ledger::Ledger;
use crate::monitor::{RunHandle, ThroughputHistory, ThroughputSample};
use crate::retry::format_duration;

pub struct StatusPage<'a> {
    pub title: &'a str,
    /// Includes the script that reloads the page. Only for a page that is served over HTTP.
    pub auto_refresh: bool,
}

#[derive(Serialize)]
struct CauseRow<'a> {
    table: &'a str,
    cause: &'a str,
    count: u64,
    example: Option<&'a CauseExample>,
}

impl StatusPage<'_> {
    pub fn write(
        &self,
        ledger: &Ledger,
        filter: &TableFilter,
        run_handle: Option<&RunHandle>,
        out: &mut dyn Write,
    ) -> Result<()> {
        let status = Status::from_ledger(ledger, filter, run_handle)?;
        let throughput = match run_handle {
            Some(run_handle) => run_handle.get_throughput(),
            None => ThroughputHistory::load_from_ledger(ledger)?,
        };
        let ledger_tables = filter.load_tables(ledger)?.into_iter().filter(|table| !table.checkpoint.is_removed);
        let mut tables = Vec::new();
        for (table, ledger_table) in status.tables.iter().zip(ledger_tables) {
            let cells = chunk_grid::build_cells(
                &ledger.load_headers(ledger_table.id)?,
                &ledger_table.checkpoint,
                status.tables.len(),
            );
            let progress = table.describe_progress();
            tables.push(json!({"label": table.label, "progress": progress, "counts": table.counts, "cells": cells}));
        }
        let expected_count: u64 = status.tables.iter().map(|table| table.estimated_rows).sum();
        let total = ThroughputSample::sum(&throughput.samples);
        let context = json!({
            "title": self.title,
            "auto_refresh": self.auto_refresh,
            "version": env!("CARGO_PKG_VERSION"),
            "now": jiff::Timestamp::now().strftime("%F %T UTC").to_string(),
            "job_state": describe_job_state(&status),
            "percent": if status.complete { 100 } else { status.counts.count_finalized() * 100 / expected_count.max(1) },
            "finalized_count": status.counts.count_finalized(),
            "expected_count": expected_count,
            "complete": status.complete,
            "states": status.counts.list_by_state(),
            "rate": status.rate.unwrap_or(total.get_rate()).round() as u64,
            "eta": status.eta_seconds.map(|seconds| format_duration(Duration::from_secs(seconds))),
            "run_time": format_duration(Duration::from_secs_f64(total.seconds)),
            "notices": status.list_notices(),
            "chart": chart::build_chart(&throughput.samples),
            "tables": tables,
            "causes": list_causes(&status.tables),
            "omissions": status.describe_omissions(),
        });
        let mut environment = minijinja::Environment::new();
        environment.set_auto_escape_callback(|_| minijinja::AutoEscape::Html);
        environment.add_filter("format_count", format_count);
        environment.add_global("style", minijinja::Value::from_safe_string(include_str!("page.css").to_owned()));
        let html = environment
            .render_str(include_str!("page.html"), Serde(context))
            .map_err(|error| fatal!("cannot render the status page: {error}"))?;
        writeln!(out, "{html}").map_err(output_error)
    }
}

fn describe_job_state(status: &Status) -> &'static str {
    match status {
        Status { paused: true, .. } => "paused",
        Status { wait_reason: Some(_), .. } => "waiting",
        Status { running: true, .. } => "running",
        Status { complete: false, .. } => "stopped",
        Status { counts, .. } if counts.failed + counts.unknown > 0 => "finished with failures",
        _ => "finished",
    }
}

/// Sorted by descending count.
fn list_causes(tables: &[TableStatus]) -> Vec<CauseRow<'_>> {
    let mut rows = Vec::new();
    for table in tables {
        for (cause, &count) in &table.causes {
            rows.push(CauseRow { table: &table.label, cause, count, example: table.examples.get(cause) });
        }
    }
    rows.sort_by_key(|row| Reverse(row.count));
    rows
}

pub fn get_page_title(job_path: &Path) -> String {
    job_path.file_stem().unwrap_or_default().to_string_lossy().into_owned()
}
