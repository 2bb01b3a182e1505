//! The result of `verify`, as text, JSON and CSV.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde::Serialize;

use super::mismatch::{Mismatch, MismatchKind, VerifyCounts};
use super::options::VerifyOptions;
use crate::binding::BoundJob;
use crate::error::Result;
use crate::record::split_key;
use crate::report::csv_writer::CsvWriter;
use crate::report::{
    Status, TableRow, format_count, format_quantity, output_error, sanitize_text, write_json_line, write_orphans,
    write_table,
};
use crate::secret;
use crate::targets::ForeignKeyViolation;

/// Both limits apply to each kind of mismatch separately.
const MAX_JSON_EXAMPLES: usize = 1000;
const MAX_TEXT_EXAMPLES: usize = 20;

#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub totals: VerifyCounts,
    #[serde(rename = "orphans")]
    pub orphan_count: u64,
    pub repaired: u64,
    /// Records that were missing or different at first, and are failed, unknown or skipped after the repair.
    pub unrepaired: u64,
    /// An example of each cause in the ledger, if any record is unrepaired.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    causes: Vec<String>,
    pub sampled: bool,
    pub estimated_rows: u64,
    tables: Vec<TableReport>,
    #[serde(rename = "differences")]
    examples: Vec<MismatchExample>,
    #[serde(rename = "relations")]
    foreign_key_violations: Vec<ForeignKeyViolation>,
    #[serde(skip)]
    has_lookup: bool,
    /// The target reports only whether a record exists, and not its fields.
    #[serde(skip)]
    is_external_service: bool,
}

#[derive(Serialize)]
struct TableReport {
    #[serde(flatten)]
    name: TableName,
    #[serde(flatten)]
    counts: VerifyCounts,
}

#[derive(Serialize)]
struct TableName {
    source: Option<String>,
    table: String,
    #[serde(skip)]
    label: String,
}

#[derive(Serialize)]
struct MismatchExample {
    #[serde(flatten)]
    name: TableName,
    key: Option<Vec<String>>,
    #[serde(rename = "difference")]
    kind: &'static str,
    count: u64,
    columns: Vec<String>,
    message: String,
}

/// The first `MAX_JSON_EXAMPLES` mismatches of each kind.
#[derive(Default)]
pub struct MismatchExamples(BTreeMap<MismatchKind, Vec<MismatchExample>>);

pub struct MismatchCsvWriter<'a> {
    bound_job: &'a BoundJob,
    writer: CsvWriter<&'a mut (dyn Write + Send)>,
}

impl TableName {
    fn new(bound_job: &BoundJob, table_index: usize) -> Self {
        let table = &bound_job.tables[table_index].source;
        let source = Some(table.source.clone()).filter(|source| !source.is_empty());
        Self { source, table: table.name().to_owned(), label: table.format_label() }
    }
}

impl MismatchExamples {
    pub fn add_mismatch(&mut self, bound_job: &BoundJob, mismatch: &Mismatch) {
        let examples = self.0.entry(mismatch.kind).or_default();
        if examples.len() < MAX_JSON_EXAMPLES {
            examples.push(MismatchExample {
                name: TableName::new(bound_job, mismatch.table_index),
                key: mismatch.key.as_deref().map(|key| split_key(key).map(Into::into).collect()),
                kind: mismatch.kind.name(),
                count: mismatch.count,
                columns: mismatch.columns.clone(),
                message: secret::redact_secrets(&mismatch.message).into_owned(),
            });
        }
    }
}

impl<'a> MismatchCsvWriter<'a> {
    pub fn new(bound_job: &'a BoundJob, out: &'a mut (dyn Write + Send)) -> Result<Self> {
        let key_lengths = bound_job.tables.iter().map(|table| table.source.get_key_columns().len());
        let key_column_count = key_lengths.fold(1, usize::max);
        let writer = CsvWriter::new(out, key_column_count, &["difference", "count", "columns", "message"])?;
        Ok(Self { bound_job, writer })
    }

    pub fn write_mismatch(&mut self, mismatch: &Mismatch) -> Result<()> {
        let table = &self.bound_job.tables[mismatch.table_index].source;
        let message = secret::redact_secrets(&mismatch.message);
        let cells = [mismatch.kind.name(), &mismatch.count.to_string(), &mismatch.columns.join(", "), &message];
        self.writer.write_row(&table.source, table.name(), mismatch.key.as_deref().unwrap_or_default(), &cells)
    }

    pub fn finish(self) -> Result<()> {
        self.writer.finish()
    }
}

impl Report {
    pub(super) fn new(
        bound_job: &BoundJob,
        options: &VerifyOptions,
        table_indices: &[usize],
        table_counts: &[VerifyCounts],
        examples: MismatchExamples,
    ) -> Self {
        let mut totals = VerifyCounts::default();
        let mut estimated_rows = 0;
        let mut tables = Vec::new();
        for &table_index in table_indices {
            let counts = table_counts[table_index];
            totals += counts;
            estimated_rows += bound_job.tables[table_index].source.schema.table_info.estimated_rows;
            tables.push(TableReport { name: TableName::new(bound_job, table_index), counts });
        }
        let sampled = options.sample.is_some();
        let capabilities = bound_job.target.get_capabilities();
        Self {
            totals,
            orphan_count: 0,
            repaired: 0,
            unrepaired: 0,
            causes: Vec::new(),
            sampled,
            estimated_rows: if sampled { estimated_rows.max(totals.read) } else { totals.read },
            tables,
            examples: examples.0.into_values().flatten().collect(),
            foreign_key_violations: Vec::new(),
            has_lookup: capabilities.supports_lookup,
            is_external_service: capabilities.is_external_service,
        }
    }

    /// `initial_totals` are those of the comparison before the first repair.
    pub(super) fn set_repair_counts(&mut self, initial_totals: VerifyCounts) {
        let initial_mismatches = initial_totals.missing + initial_totals.different;
        let remaining_mismatches = self.totals.missing + self.totals.different;
        // A record that the repair could not write is no longer missing: it is failed, unknown or skipped.
        let newly_excluded = count_excluded(&self.totals).saturating_sub(count_excluded(&initial_totals));
        self.unrepaired = newly_excluded.min(initial_mismatches);
        self.repaired = initial_mismatches.saturating_sub(remaining_mismatches + self.unrepaired);
    }

    pub(super) fn set_orphans(&mut self, violations: Vec<ForeignKeyViolation>) {
        self.orphan_count = violations.iter().map(|violation| violation.orphan_count).sum();
        self.foreign_key_violations = violations;
    }

    pub(super) fn set_causes(&mut self, status: &Status) {
        for table in &status.tables {
            for (cause, example) in &table.examples {
                self.causes.push(format!("{} {}: {cause}: {}", table.label, example.key.join(", "), example.message));
            }
        }
    }

    pub fn has_differences(&self) -> bool {
        self.totals.missing + self.totals.extra + self.totals.different + self.orphan_count > 0
    }

    pub fn write(&self, as_json: bool, out: &mut dyn Write) -> Result<()> {
        let result = if as_json { write_json_line(self, out) } else { self.write_text(out) };
        result.map_err(output_error)
    }

    /// Says how many records match, or why some were not checked. `None` if all were checked and some differ.
    pub fn describe_coverage(&self) -> Option<String> {
        let VerifyCounts { checked, unchecked, .. } = self.totals;
        if unchecked > 0 {
            let total = format_quantity(checked + unchecked, "record");
            let verb = if checked == 1 || checked + unchecked == 1 { "was" } else { "were" };
            let reason = if self.has_lookup {
                "the lookup failed for the rest. The job is not verified; check `[target.lookup]`"
            } else {
                "the job has no `[target.lookup]`. Add one to verify the job"
            };
            return Some(format!("{} of {total} {verb} checked: {reason}.", format_count(checked)));
        }
        if self.has_differences() {
            return None;
        }
        let is_partial = self.sampled || count_excluded(&self.totals) > 0;
        let records = format_quantity(checked, if is_partial { "checked record" } else { "record" });
        Some(match checked {
            0 => "There were no records to check.".to_owned(),
            1 => format!("{records} matches."),
            _ => format!("All {records} match."),
        })
    }

    /// Lists what the counts do not cover.
    pub fn list_caveats(&self) -> Vec<String> {
        let VerifyCounts { read, checked, failed, unknown, skipped, kept, .. } = self.totals;
        let mut caveats = Vec::new();
        if self.sampled {
            caveats.push(format!(
                "This was a sample: {} of about {}. Extra rows and orphans were not checked.",
                format_count(read),
                format_quantity(self.estimated_rows, "record")
            ));
        }
        if self.unrepaired > 0 {
            let records = format_quantity(self.unrepaired, "record");
            caveats.push(sanitize_text(&format!("{records} could not be repaired: {}.", self.causes.join("; "))));
        }
        if self.is_external_service && checked > 0 {
            caveats.push("The lookup confirms that a record exists; it does not compare field values.".to_owned());
        }
        if count_excluded(&self.totals) > 0 {
            let [failed, unknown, skipped] = [failed, unknown, skipped].map(format_count);
            caveats.push(format!("Excluded: {failed} failed, {unknown} unknown, {skipped} skipped."));
        }
        if kept > 0 {
            caveats.push(format!(
                "{} skipped by `on_conflict = \"keep\"` {} from the source; add --kept to count such rows as different.",
                format_quantity(kept, "row"),
                if kept == 1 { "differs" } else { "differ" }
            ));
        }
        caveats
    }

    fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        let build_row = |label: &str, counts: &VerifyCounts| {
            let VerifyCounts { checked, missing, extra, different, unchecked, .. } = *counts;
            let counts = vec![checked, missing, extra, different, unchecked, count_excluded(counts)];
            TableRow { label: label.to_owned(), counts, comment: String::new() }
        };
        let mut rows: Vec<_> = self.tables.iter().map(|table| build_row(&table.name.label, &table.counts)).collect();
        if self.tables.len() > 1 {
            rows.push(build_row("total", &self.totals));
        }
        write_table(&["checked", "missing", "extra", "different", "unchecked", "excluded"], &rows, out)?;
        for examples in self.examples.chunk_by(|left, right| left.kind == right.kind) {
            writeln!(out)?;
            for MismatchExample { name, key, kind, count, message, .. } in examples.iter().take(MAX_TEXT_EXAMPLES) {
                let subject = match key {
                    Some(key) => key.join(", "),
                    None => format!("({})", format_quantity(*count, "row")),
                };
                writeln!(out, "{}", sanitize_text(&format!("{kind}: {} {subject}: {message}", name.label)))?;
            }
            if examples.len() > MAX_TEXT_EXAMPLES {
                writeln!(out, "... and more; use --output to list them all.")?;
            }
        }
        write_orphans(&self.foreign_key_violations, out)
    }
}

/// The number of records that are not compared because of their state in the ledger.
fn count_excluded(counts: &VerifyCounts) -> u64 {
    counts.failed + counts.unknown + counts.skipped
}
