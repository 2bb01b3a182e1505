//! The result of `plan`, as text and as JSON.

use std::io::{self, Write};
use std::time::Duration;

use indicatif::HumanBytes;
use serde::Serialize;

use super::estimate::Estimate;
use super::table_sample::{ExampleRecord, TableSample};
use crate::error::{Error, ErrorKind, Result};
use crate::report::{format_count, format_quantity, output_error, sanitize_text, write_json_line};
use crate::retry::format_duration;
use crate::secret;

/// The text output has example records for this many tables. The JSON output has them for all.
const MAX_TABLES_WITH_EXAMPLES: usize = 10;

#[derive(Default, Serialize)]
pub struct Report {
    /// Sorted with the most severe first.
    problems: Vec<Problem>,
    pub(super) tables: Vec<TableSample>,
    pub(super) estimate: Option<Estimate>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// A run would stop.
    Error,
    /// Some records would fail.
    Records,
    #[default]
    Warning,
}

#[derive(Default, Serialize)]
pub struct Problem {
    pub severity: Severity,
    pub message: String,
    pub table: Option<String>,
    pub cause: Option<String>,
    #[serde(rename = "records")]
    pub record_count: Option<u64>,
    #[serde(skip)]
    pub error_kind: Option<ErrorKind>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PlanStatus {
    Ready,
    RecordsWouldFail,
    RunWouldStop,
    InvalidJob,
}

impl Report {
    /// Redacts secrets in the message, and ignores a duplicate.
    pub(super) fn add_problem(&mut self, problem: Problem) {
        let message = secret::redact_secrets(&problem.message).into_owned();
        if self.problems.iter().all(|existing| existing.message != message) {
            let index = self.problems.partition_point(|existing| existing.severity <= problem.severity);
            self.problems.insert(index, Problem { message, ..problem });
        }
    }

    pub(super) fn add_error(&mut self, error: Error) {
        self.add_problem(Problem {
            severity: Severity::Error,
            error_kind: Some(error.kind),
            message: error.message,
            ..Problem::default()
        });
    }

    pub(super) fn add_errors(&mut self, errors: impl IntoIterator<Item = Error>) {
        for error in errors {
            self.add_error(error);
        }
    }

    pub(super) fn add_warning(&mut self, message: &str) {
        self.add_problem(Problem { message: message.to_owned(), ..Problem::default() });
    }

    pub fn get_status(&self) -> PlanStatus {
        if self.problems.iter().any(|problem| problem.error_kind == Some(ErrorKind::Usage)) {
            return PlanStatus::InvalidJob;
        }
        match self.problems.first().map(|problem| problem.severity) {
            Some(Severity::Error) => PlanStatus::RunWouldStop,
            Some(Severity::Records) => PlanStatus::RecordsWouldFail,
            Some(Severity::Warning) | None => PlanStatus::Ready,
        }
    }

    pub fn write(&self, as_json: bool, job_path: &str, out: &mut dyn Write) -> Result<()> {
        let result = if as_json { write_json_line(self, out) } else { self.write_text(job_path, out) };
        result.map_err(output_error)
    }

    fn write_text(&self, job_path: &str, out: &mut dyn Write) -> io::Result<()> {
        let mut paragraphs: Vec<Vec<String>> = vec![self.tables.iter().map(format_table_summary).collect()];
        paragraphs.extend(self.tables.iter().take(MAX_TABLES_WITH_EXAMPLES).map(format_examples));
        if let Some(estimate) = &self.estimate {
            paragraphs.push(format_estimate(estimate, job_path));
        }
        paragraphs.push(self.problems.iter().map(format_problem).collect());
        paragraphs.push(vec![self.format_conclusion()]);
        paragraphs.retain(|lines| !lines.is_empty());
        for line in paragraphs.join(&String::new()) {
            writeln!(out, "{}", sanitize_text(&line))?;
        }
        Ok(())
    }

    fn format_conclusion(&self) -> String {
        let conclusion = match self.get_status() {
            PlanStatus::Ready => "Ready to run.",
            PlanStatus::RecordsWouldFail => "The job can run, but some records would fail.",
            PlanStatus::RunWouldStop | PlanStatus::InvalidJob => "The job cannot run until the errors are corrected.",
        };
        let is_partial = self.tables.iter().any(|table| table.examined_rows < table.remaining_rows);
        let hint = if is_partial { " Add `--all` to examine every row." } else { "" };
        format!("{conclusion} Nothing was written.{hint}")
    }
}

fn format_problem(Problem { severity, message, .. }: &Problem) -> String {
    match severity {
        Severity::Error => format!("error: {message}"),
        Severity::Records => format!("failures: {message}"),
        Severity::Warning => format!("warning: {message}"),
    }
}

fn format_examples(table: &TableSample) -> Vec<String> {
    let mut lines = Vec::new();
    for ExampleRecord { key, destination, record } in &table.examples {
        lines.push(format!("{} {} -> {destination}", table.label, key.join(", ")));
        lines.push(format!("  {}", record.get()));
    }
    lines
}

fn format_table_summary(table: &TableSample) -> String {
    let qualifier = if table.is_exact_count { "" } else { "about " };
    let mut summary = format!("{}: {qualifier}{}", table.label, format_quantity(table.row_count, "row"));
    if table.remaining_rows < table.row_count {
        summary += &format!(", {} remaining", format_count(table.remaining_rows));
    }
    let scan_order = match &table.index {
        _ if table.key.is_empty() => "no key, so copied in one full scan".to_owned(),
        Some(index) => format!("by {} (index {index})", table.key.join(", ")),
        None => format!("by {}", table.key.join(", ")),
    };
    format!("{summary}, {scan_order}; {} examined", format_count(table.examined_rows))
}

fn format_estimate(estimate: &Estimate, job_path: &str) -> Vec<String> {
    let Estimate { record_count, seconds, index_seconds, last_run, .. } = *estimate;
    let qualifier = if last_run.is_some() { "about" } else { "at least" };
    let mut duration = format!("{qualifier} {}: {}", format_seconds(seconds), format_quantity(record_count, "record"));
    if let Some(rate) = estimate.records_per_second {
        duration += &format!(" at {}", format_rate(rate));
    }
    if index_seconds >= 0.05 {
        duration += &format!(", then {} for indexes", format_seconds(index_seconds));
    }
    let mut lines = vec![format!("Duration:   {duration}")];
    if let Some(bottleneck) = estimate.bottleneck {
        // Until a run has measured the target, advice about the slowest of the other stages would mislead.
        if last_run.is_some() || bottleneck.is_configured_limit() {
            lines.push(format!("Limited by: {}", bottleneck.get_description()));
        } else {
            lines.push(format!("Limited by: {}, unless the target is slower", bottleneck.get_name()));
        }
    }
    if !estimate.capacities.is_empty() {
        let capacities: Vec<String> = estimate
            .capacities
            .iter()
            .map(|(stage, rate)| format!("{} {}", stage.get_name(), format_rate(*rate)))
            .collect();
        lines.push(format!("Max rates:  {}", capacities.join(", ")));
    }
    lines.push(format!("Ledger:     about {}", HumanBytes(estimate.ledger_bytes)));
    if record_count > 0 {
        lines.push(describe_measurement(estimate, job_path));
    }
    lines
}

fn describe_measurement(estimate: &Estimate, job_path: &str) -> String {
    let Some(last_run) = estimate.last_run else {
        let trial_size = estimate.record_count.div_ceil(100).max(estimate.record_count.min(100));
        return format!(
            "Not measured: the write rate of the target and of any association table, which is usually the bottleneck. \
             Measure it with `rowferry run {job_path} --limit {trial_size}`, then run `plan` again."
        );
    };
    let records = format_quantity(last_run.records, "record");
    let mut text = format!("Based on the last run: {records} in {}.", format_seconds(last_run.seconds));
    if !estimate.is_steady {
        text += " Its rate was not stable at these settings, so it may not have reached the target's rate limit.";
    }
    text
}

fn format_seconds(seconds: f64) -> String {
    format_duration(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

fn format_rate(rate: f64) -> String {
    if rate < 10.0 { format!("{rate:.1}/s") } else { format!("{}/s", format_count(rate as u64)) }
}
