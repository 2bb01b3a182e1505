//! The status of a job. Totals come from chunk headers; records are loaded only to find one example of each cause.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::time::Duration;

use serde::Serialize;

use super::records::{LedgerTable, TableFilter};
use super::text::{TableRow, format_count, output_error, sanitize_text, write_json_line, write_orphans, write_table};
use crate::error::Result;
use crate::ledger::Ledger;
use crate::monitor::{Bottleneck, RunHandle, StalledRecords};
use crate::mysql::Omission;
use crate::record::{Counts, split_key};
use crate::retry::format_duration;
use crate::targets::ForeignKeyViolation;
use crate::throttle::SettingOverride;

pub const ORPHANS_HINT: &str = "Copy the missing parent rows, or exclude the orphan rows with `where`.";

#[derive(Default, Serialize)]
pub struct Status {
    #[serde(flatten)]
    pub counts: Counts,
    pub complete: bool,
    pub running: bool,
    /// Records that reach a final state per second.
    pub rate: Option<f64>,
    pub eta_seconds: Option<u64>,
    #[serde(rename = "waiting")]
    pub wait_reason: Option<String>,
    pub paused: bool,
    #[serde(rename = "limited_by")]
    pub bottleneck: Option<Bottleneck>,
    #[serde(rename = "stuck")]
    pub stalled_records: Option<StalledRecords>,
    /// The settings changed by `tune`, each as `NAME=VALUE`.
    #[serde(rename = "tuned")]
    pub overrides: Vec<String>,
    pub tables: Vec<TableStatus>,
    /// The number of values that lenient filters kept or repaired in the run that has just ended.
    #[serde(rename = "tallies", skip_serializing_if = "BTreeMap::is_empty")]
    pub filter_counts: BTreeMap<&'static str, u64>,
    /// Counted only by a run that completes the job.
    #[serde(rename = "orphans", skip_serializing_if = "Option::is_none")]
    pub orphan_count: Option<u64>,
    #[serde(rename = "relations", skip_serializing_if = "Vec::is_empty")]
    pub foreign_key_violations: Vec<ForeignKeyViolation>,
    /// The parts of the source's table definitions that the target's tables lack.
    #[serde(rename = "omitted", skip_serializing_if = "Vec::is_empty")]
    pub omissions: Vec<Omission>,
}

#[derive(Serialize)]
pub struct TableStatus {
    pub source: Option<String>,
    pub table: String,
    #[serde(skip)]
    pub label: String,
    #[serde(flatten)]
    pub counts: Counts,
    pub complete: bool,
    pub estimated_rows: u64,
    /// Every key up to and including this one has been read.
    pub position: Option<Vec<String>>,
    pub causes: BTreeMap<String, u64>,
    pub examples: BTreeMap<String, CauseExample>,
}

#[derive(Serialize)]
pub struct CauseExample {
    pub key: Vec<String>,
    pub message: String,
}

/// A labelled line about the throughput of a running job.
#[derive(Serialize)]
pub struct Notice {
    label: &'static str,
    text: String,
}

impl Status {
    pub fn from_ledger(ledger: &Ledger, filter: &TableFilter, run_handle: Option<&RunHandle>) -> Result<Self> {
        let progress = run_handle.map_or_default(RunHandle::get_progress);
        let tables = filter.load_tables(ledger)?.into_iter().filter(|table| !table.checkpoint.is_removed);
        let tables = tables.map(|table| TableStatus::from_ledger(ledger, &table)).collect::<Result<Vec<_>>>()?;
        let labels = BTreeSet::from_iter(tables.iter().map(|table| &table.label));
        let mut omissions = ledger.list_metadata::<Vec<Omission>>(Omission::METADATA_PREFIX)?.concat();
        omissions.retain(|omission| labels.contains(&omission.source_table));
        let mut counts = Counts::default();
        for table in &tables {
            counts += table.counts;
        }
        Ok(Self {
            counts,
            complete: !tables.is_empty() && tables.iter().all(|table| table.complete),
            running: run_handle.is_some(),
            rate: progress.rate.map(|rate| (rate * 10.0).round() / 10.0),
            eta_seconds: progress.estimate_remaining_time().map(|eta| eta.as_secs()),
            wait_reason: progress.wait_reason,
            paused: progress.is_paused,
            bottleneck: progress.limited_by,
            stalled_records: progress.stalled_records,
            overrides: progress.overrides.iter().map(SettingOverride::to_string).collect(),
            tables,
            omissions,
            ..Self::default()
        })
    }

    /// Returns one line for each omission. The shards of a table share a line.
    pub fn describe_omissions(&self) -> Vec<String> {
        let mut tables_by_omission: BTreeMap<_, Vec<&str>> = BTreeMap::new();
        for omission in &self.omissions {
            tables_by_omission.entry((&omission.source_table, omission.describe())).or_default().push(&omission.table);
        }
        let format_line = |((_, description), tables): ((_, String), Vec<&str>)| match tables[..] {
            [first, _, _, _, ..] => format!("{first} and {} more: {description}", tables.len() - 1),
            _ => format!("{}: {description}", tables.join(", ")),
        };
        tables_by_omission.into_iter().map(format_line).collect()
    }

    /// Returns what the operator should do once no run is active. `suggests_lookup` is for a job known to have none.
    pub fn list_next_steps(&self, job_path: &str, suggests_lookup: bool) -> Vec<String> {
        let mut steps = Vec::new();
        if !self.complete {
            steps.push(format!("The job is not complete. Resume it with `rowferry run {job_path}`."));
        }
        if self.counts.failed > 0 {
            steps.push(format!(
                "List the failed records with `rowferry export {job_path} failures`, correct them, and run \
                 `rowferry retry {job_path}`."
            ));
        }
        if self.counts.unknown > 0 && suggests_lookup {
            steps.push(format!(
                "Unknown records may have been delivered. Add `[target.lookup]` and run \
                 `rowferry retry {job_path} --unknown`, or check the target manually and run `rowferry resolve`."
            ));
        } else if self.counts.unknown > 0 {
            steps.push(format!(
                "Unknown records may have been delivered. Check the target, then run `rowferry resolve` for those that \
                 exist and `rowferry retry {job_path} --unknown` for the others."
            ));
        }
        if self.orphan_count > Some(0) {
            steps.push(ORPHANS_HINT.to_owned());
        }
        steps
    }

    pub fn list_notices(&self) -> Vec<Notice> {
        let mut notices = Vec::new();
        if let Some(reason) = &self.wait_reason {
            notices.push(Notice { label: "Waiting", text: reason.clone() });
        }
        if let Some(stalled_records) = &self.stalled_records {
            notices.push(Notice { label: "Warning", text: stalled_records.to_string() });
        }
        if let Some(bottleneck) = self.bottleneck {
            notices.push(Notice { label: "Limited by", text: bottleneck.get_description().to_owned() });
        }
        if !self.overrides.is_empty() {
            notices.push(Notice { label: "Overrides", text: self.overrides.join(" ") });
        }
        notices
    }

    pub fn write(&self, as_json: bool, out: &mut dyn Write) -> Result<()> {
        let result = if as_json { write_json_line(self, out) } else { self.write_text(out) };
        result.map_err(output_error)
    }

    fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        if self.tables.is_empty() && !self.running {
            return writeln!(out, "The job has not run yet.");
        }
        self.write_counts(out)?;
        for table in self.tables.iter().filter(|table| !table.causes.is_empty()) {
            table.write_causes(out)?;
        }
        if !self.omissions.is_empty() {
            writeln!(out, "\nOmitted from the target's tables:")?;
            for line in self.describe_omissions() {
                writeln!(out, "  {}", sanitize_text(&line))?;
            }
        }
        write_orphans(&self.foreign_key_violations, out)?;
        if !self.filter_counts.is_empty() {
            let counts: Vec<_> =
                self.filter_counts.iter().map(|(name, count)| format!("{name} {}", format_count(*count))).collect();
            writeln!(out, "\nValues kept or repaired in this run: {}.", counts.join(", "))?;
        }
        if self.paused {
            writeln!(out, "\nPaused.")?;
        } else if self.running {
            let rate = self.rate.map_or_default(|rate| format!(" at {} records/s", format_count(rate.round() as u64)));
            let eta =
                self.eta_seconds.map_or_default(|eta| format!(", ETA {}", format_duration(Duration::from_secs(eta))));
            writeln!(out, "\nRunning{rate}{eta}.")?;
        }
        for Notice { label, text } in self.list_notices() {
            writeln!(out, "{label}: {}", sanitize_text(&text))?;
        }
        Ok(())
    }

    fn write_counts(&self, out: &mut dyn Write) -> io::Result<()> {
        let build_row = |label: &str, Counts { read, done, failed, unknown, skipped, pending }: Counts, comment| {
            TableRow { label: label.to_owned(), counts: vec![read, done, failed, unknown, skipped, pending], comment }
        };
        let mut rows: Vec<_> =
            self.tables.iter().map(|table| build_row(&table.label, table.counts, table.describe_progress())).collect();
        if self.tables.len() > 1 {
            rows.push(build_row("total", self.counts, String::new()));
        }
        write_table(&["read", "done", "failed", "unknown", "skipped", "pending"], &rows, out)
    }
}

impl TableStatus {
    fn from_ledger(ledger: &Ledger, table: &LedgerTable) -> Result<Self> {
        let mut counts = Counts::default();
        let mut causes = BTreeMap::new();
        let mut examples = BTreeMap::new();
        let split_key = |key: &str| split_key(key).map(Into::into).collect();
        for (chunk, header) in ledger.load_headers(table.id)? {
            counts += header.counts;
            let has_new_cause = header.cause_counts.keys().any(|cause| !causes.contains_key(cause));
            if has_new_cause {
                table.visit_chunk(ledger, chunk, |record| {
                    let metadata = record.metadata;
                    if !metadata.cause.is_empty() && !examples.contains_key(metadata.cause) {
                        let example = CauseExample { key: split_key(record.key), message: metadata.message.to_owned() };
                        examples.insert(metadata.cause.to_owned(), example);
                    }
                    Ok(())
                })?;
            }
            for (cause, count) in header.cause_counts {
                *causes.entry(cause).or_default() += count;
            }
        }
        let checkpoint = &table.checkpoint;
        let last_read_key =
            checkpoint.unread_ranges.first().map_or(&checkpoint.max_key, |range| &range.start_exclusive);
        Ok(Self {
            source: Some(checkpoint.source.clone()).filter(|source| !source.is_empty()),
            table: checkpoint.name.clone(),
            label: checkpoint.format_label(),
            counts,
            complete: checkpoint.is_complete && counts.pending == 0,
            estimated_rows: checkpoint.estimate_record_count(counts.read),
            position: last_read_key.as_deref().map(split_key),
            causes,
            examples,
        })
    }

    pub fn describe_progress(&self) -> String {
        let percent = self.counts.count_finalized() * 100 / self.estimated_rows.max(1);
        match &self.position {
            _ if self.complete => "complete".to_owned(),
            Some(key) => format!("{percent}%, read up to {}", key.join(", ")),
            None => format!("{percent}%"),
        }
    }

    fn write_causes(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "\nFailed, unknown or skipped in {}:", sanitize_text(&self.label))?;
        for (cause, count) in &self.causes {
            let format_example = |CauseExample { key, message }: &_| format!(", such as {}: {message}", key.join(", "));
            let example = self.examples.get(cause).map_or_default(format_example);
            writeln!(out, "{:>11}  {cause}{}", format_count(*count), sanitize_text(&example))?;
        }
        Ok(())
    }
}
