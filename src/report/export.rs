//! `query` and `export`: streams ledger records as text, JSON or CSV.

use std::io::Write;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::csv_writer::CsvWriter;
use super::records::{RecordView, TableFilter};
use super::text::{output_error, sanitize_text, write_json_line};
use crate::error::Result;
use crate::ledger::{ChunkHeader, Ledger};
use crate::record::{State, format_key};

#[derive(Serialize, Deserialize)]
pub enum RecordSelector {
    Key(String),
    Guid(Uuid),
    RemoteId(String),
    /// The user-facing name of the state, such as `pending`.
    State(String),
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ExportKind {
    Failures,
    Mappings,
}

impl RecordSelector {
    fn may_match_chunk(&self, header: &ChunkHeader) -> bool {
        match self {
            Self::Key(key) => header.may_contain(key, key),
            Self::Guid(_) => true,
            Self::RemoteId(_) => header.metadata_page_count > 0,
            Self::State(name) => State::ALL.into_iter().any(|state| state.name() == name && has_state(header, state)),
        }
    }

    fn matches_record(&self, record: &RecordView<'_>) -> bool {
        match self {
            Self::Key(key) => record.key == key,
            Self::Guid(guid) => record.has_guid(*guid),
            Self::RemoteId(id) => record.metadata.remote_id == id && !id.is_empty(),
            Self::State(name) => record.state.name() == name,
        }
    }
}

fn has_state(header: &ChunkHeader, state: State) -> bool {
    let mut counts = header.counts;
    *counts.get_count_mut(state) > 0
}

pub fn query_records(
    ledger: &Ledger,
    filter: &TableFilter,
    selector: &RecordSelector,
    as_json: bool,
    out: &mut dyn Write,
) -> Result<()> {
    let mut match_count = 0u64;
    let mut write_if_selected = |record: RecordView<'_>| {
        if !selector.matches_record(&record) {
            return Ok(());
        }
        match_count += 1;
        if !as_json {
            return writeln!(out, "{}", format_record(&record)).map_err(output_error);
        }
        out.write_all(if match_count == 1 { b"[\n" } else { b",\n" }).map_err(output_error)?;
        serde_json::to_writer(&mut *out, &record).map_err(output_error)
    };
    for table in filter.load_tables(ledger)? {
        table.visit_records(ledger, |header| selector.may_match_chunk(header), &mut write_if_selected)?;
    }
    let trailer = match (as_json, match_count) {
        (true, 0) => "[]\n",
        (true, _) => "\n]\n",
        (false, 0) => "The ledger has no such record.\n",
        (false, _) => "",
    };
    out.write_all(trailer.as_bytes()).map_err(output_error)
}

fn format_record(record: &RecordView<'_>) -> String {
    let mut line =
        format!("{} {}: {}", record.table.checkpoint.format_label(), format_key(record.key), record.state.name());
    let guid = record.with_guid(str::to_owned);
    let metadata = record.metadata;
    let details =
        [(", guid ", &*guid), (", remote id ", metadata.remote_id), (", ", metadata.cause), (": ", metadata.message)];
    for (prefix, text) in details {
        if !text.is_empty() {
            line.push_str(prefix);
            line.push_str(text);
        }
    }
    sanitize_text(&line)
}

pub fn export_records(
    ledger: &Ledger,
    filter: &TableFilter,
    kind: ExportKind,
    as_json: bool,
    out: &mut dyn Write,
) -> Result<()> {
    let tables = filter.load_tables(ledger)?;
    let states: &[State] = match kind {
        ExportKind::Failures => &[State::Failed, State::Unknown],
        ExportKind::Mappings => &[State::Done],
    };
    let visit_exported = |visit: &mut dyn FnMut(&RecordView<'_>) -> Result<()>| {
        let includes_chunk = |header: &ChunkHeader| states.iter().any(|&state| has_state(header, state));
        let mut visit = |record: RecordView<'_>| if states.contains(&record.state) { visit(&record) } else { Ok(()) };
        tables.iter().try_for_each(|table| table.visit_records(ledger, includes_chunk, &mut visit))
    };
    if as_json {
        return visit_exported(&mut |record| write_json_line(record, out).map_err(output_error));
    }
    let columns: &[&str] = match kind {
        ExportKind::Failures => &["guid", "state", "cause", "message"],
        ExportKind::Mappings => &["guid", "remote_id"],
    };
    let key_column_count = tables.iter().map(|table| table.checkpoint.key.len()).fold(1, usize::max);
    let mut writer = CsvWriter::new(out, key_column_count, columns)?;
    visit_exported(&mut |record| {
        let table = &record.table.checkpoint;
        let metadata = record.metadata;
        record.with_guid(|guid| {
            let cells: &[&str] = match kind {
                ExportKind::Failures => &[guid, record.state.name(), metadata.cause, metadata.message],
                ExportKind::Mappings => &[guid, metadata.remote_id],
            };
            writer.write_row(&table.source, &table.name, record.key, cells)
        })
    })?;
    writer.finish()
}
