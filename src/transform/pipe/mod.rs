//! A table's `pipe`: a user-supplied program that modifies each row before any expression is evaluated.
//!
//! It runs before the fields are computed, so that it works with every target, and routing and lookups see its changes.
//! A cell is replaced only if the program changes it, so the program's number and date types cannot alter other values.

mod column;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use column::Column;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::Redactor;
use crate::config;
use crate::error::{Result, fatal, suggest_name};
use crate::expr::{ColumnEncoding, Scope, Template};
use crate::record::{Cause, RecordError, Row, Rows, Value, ValueRef, ValueType, json};
use crate::source::SourceTable;
use crate::subprocess::{self, ProcessError, ProcessPool, ProcessRequest};

pub const OPERATION: &str = "transform";

/// A single record is retried, because a process may exit for a reason unrelated to it.
const MAX_ATTEMPTS: usize = 2;
/// After the program has failed on this many consecutive records, it is considered broken and the run fails.
const MAX_CONSECUTIVE_FAILURES: usize = 10;

pub struct Pipe {
    pub pool: Arc<ProcessPool>,
    source_name: String,
    table_name: String,
    columns: Vec<Column>,
    /// Renders a row as the JSON object that the program receives.
    row_template: Template,
    redactor: Redactor,
    /// Records on which the program has failed since its last valid response.
    consecutive_failures: AtomicUsize,
}

/// The program's result for one row.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
struct PipeResult<'a> {
    #[serde(borrow)]
    set: Option<&'a RawValue>,
    fail: Option<String>,
    skip: Option<String>,
}

struct EncodedRow {
    row_index: usize,
    json: Vec<u8>,
}

#[derive(Clone)]
enum RowOutcome {
    /// The new values, each with its column index. Empty for an unchanged row.
    Accepted(Vec<(usize, Value<'static>)>),
    /// The record is failed or skipped.
    Rejected(RecordError),
}

enum RequestStatus {
    Succeeded,
    /// The program exited, timed out or returned an invalid response. Holds the error message.
    Failed(String),
}

impl Pipe {
    /// Selects every column of `table`. Must be called after the target has selected its columns.
    pub fn new(
        pool: Arc<ProcessPool>,
        table_config: &config::TableConfig,
        table: &mut SourceTable,
    ) -> Result<Self, String> {
        let names: Vec<String> = table.column_names().map(str::to_owned).collect();
        let mut row_template =
            Template::from_members(names.iter().map(|name| (name.clone(), Template::from_column(name))));
        row_template.bind_columns(&mut |name, encoding| table.select_column(name, encoding))?;
        let mut columns = Vec::new();
        for name in names {
            let index = table.select_column(&name, ColumnEncoding::Utf8)?.index;
            let kind = table.find_column(&name)?.0.kind();
            let is_key = index < table.get_key_columns().len();
            columns.push(Column { raw: table.find_raw_column(&name), name, kind, is_key, index });
        }
        Ok(Self {
            pool,
            redactor: Redactor::new(table_config, table, &[]),
            source_name: table.source.clone(),
            table_name: table.name().to_owned(),
            columns,
            row_template,
            consecutive_failures: 0.into(),
        })
    }

    /// Applies the program's changes to the rows at `row_indices`, and appends failed and skipped rows to `failures`.
    pub fn apply(&self, rows: &mut Rows, row_indices: &[u32], failures: &mut Vec<(u32, RecordError)>) -> Result<()> {
        let mut outcomes = vec![RowOutcome::Accepted(Vec::new()); rows.len()];
        let mut encoded_rows = Vec::new();
        for row_index in row_indices.iter().map(|&row_index| row_index as usize) {
            match self.encode_row(rows.get_row(row_index)) {
                Ok(json) => encoded_rows.push(EncodedRow { row_index, json }),
                Err(error) => outcomes[row_index] = RowOutcome::Rejected(RecordError::new(Cause::Transform, error)),
            }
        }
        for batch in encoded_rows.chunks(self.pool.program.batch_size) {
            if batch.len() > 1 && matches!(self.send_batch(rows, batch, &mut outcomes)?, RequestStatus::Succeeded) {
                continue;
            }
            // Bisecting a failed batch would incur the timeout at every level, so its rows are sent individually.
            for encoded_row in batch {
                self.send_single_row(rows, encoded_row, &mut outcomes)?;
            }
        }
        *rows = apply_changes(rows, &outcomes);
        for (row_index, outcome) in (0..).zip(outcomes) {
            if let RowOutcome::Rejected(record_error) = outcome {
                failures.push((row_index, record_error));
            }
        }
        Ok(())
    }

    fn encode_row(&self, row: Row<'_>) -> Result<Vec<u8>, String> {
        for column in self.columns.iter().filter(|column| row.get_value(column.index).value_type == ValueType::Json) {
            json::validate(row.get_value(column.index).bytes).map_err(|error| format!("{}: {error}", column.name))?;
        }
        let mut scope = Scope::default();
        scope.row = Some(row);
        let mut json = Vec::with_capacity(2 * row.size_bytes());
        self.row_template.write_json(&scope, false, &mut json)?;
        Ok(json)
    }

    /// Rejects the row if the program fails on every attempt.
    fn send_single_row(&self, rows: &Rows, encoded_row: &EncodedRow, outcomes: &mut [RowOutcome]) -> Result<()> {
        let mut last_error = String::new();
        for _ in 0..MAX_ATTEMPTS {
            match self.send_batch(rows, std::slice::from_ref(encoded_row), outcomes)? {
                RequestStatus::Succeeded => return Ok(()),
                RequestStatus::Failed(error) => last_error = error,
            }
        }
        if self.consecutive_failures.fetch_add(1, Relaxed) + 1 >= MAX_CONSECUTIVE_FAILURES {
            return Err(fatal!(
                "`pipe` failed on {MAX_CONSECUTIVE_FAILURES} consecutive records of `{}`; last error: {last_error}. \
                 Correct the program, or make it return {{\"fail\": \"reason\"}} for such records, and run again",
                self.table_name
            ));
        }
        outcomes[encoded_row.row_index] = RowOutcome::Rejected(RecordError::new(Cause::PipeFailed, last_error));
        Ok(())
    }

    /// Returns an error only if the program cannot be started.
    fn send_batch(&self, rows: &Rows, batch: &[EncodedRow], outcomes: &mut [RowOutcome]) -> Result<RequestStatus> {
        let mut records = Vec::new();
        let _ = json::write_sequence(b"[]", batch, &mut records, |encoded_row, buffer| {
            ValueRef::new(ValueType::Json, &encoded_row.json).write_json(buffer)
        });
        let redact = |text: String| {
            self.redactor.redact_rows(&text, batch.iter().map(|encoded_row| rows.get_row(encoded_row.row_index)))
        };
        let request = ProcessRequest {
            operation: OPERATION,
            source: &self.source_name,
            table: &self.table_name,
            records: &records,
            record_count: batch.len(),
            redact: &redact,
        };
        let result = match self.pool.send_request(&request) {
            Ok(results) => results.iter().zip(batch).try_for_each(|(result, encoded_row)| {
                outcomes[encoded_row.row_index] = self.parse_result(result, rows.get_row(encoded_row.row_index))?;
                Ok(())
            }),
            Err(ProcessError::Unavailable(message)) => return Err(fatal!("{message}")),
            Err(error) => Err(error.message().to_owned()),
        };
        match result {
            Ok(()) => {
                self.consecutive_failures.store(0, Relaxed);
                Ok(RequestStatus::Succeeded)
            }
            Err(message) => {
                log::warn!("{message}");
                Ok(RequestStatus::Failed(message))
            }
        }
    }

    /// Returns an error if `result` violates the protocol.
    fn parse_result(&self, result: &RawValue, row: Row<'_>) -> Result<RowOutcome, String> {
        let redact = |text: String| self.redactor.redact_rows(&text, [row]);
        let format_error = |message: &str| format!("`{}` {message}", self.pool.program);
        let parsed =
            serde_json::from_str::<PipeResult<'_>>(result.get()).ok().filter(|_| result.get().starts_with('{'));
        let parsed = parsed.ok_or_else(|| {
            let excerpt = subprocess::format_excerpt(result.get().as_bytes(), &redact);
            format_error(&format!(
                "returned a result that is not an object with `set`, `fail`, `skip` or nothing: {excerpt}"
            ))
        })?;
        let new_values = match parsed {
            PipeResult { fail: Some(message), .. } => {
                return Ok(RowOutcome::Rejected(RecordError::new(Cause::PipeRejected, redact(message))));
            }
            PipeResult { skip: Some(message), .. } => {
                return Ok(RowOutcome::Rejected(RecordError::new(Cause::PipeSkipped, redact(message))));
            }
            PipeResult { set: None, .. } => return Ok(RowOutcome::Accepted(Vec::new())),
            PipeResult { set: Some(set), .. } => ValueRef::new(ValueType::Json, set.get().as_bytes()),
        };
        let mut changes = Vec::new();
        for (name, value) in
            json::parse_members(new_values).map_err(|_| format_error("returned a `set` that is not an object"))?
        {
            let Some(column) = self.columns.iter().find(|column| column.name.eq_ignore_ascii_case(&name)) else {
                let hint = suggest_name(&name, self.columns.iter().map(|column| column.name.as_str()));
                return Err(format_error(&format!(
                    "sets `{name}`, which is not a column (declare it in `select`){hint}"
                )));
            };
            if let Err(error) = column.collect_changes(row.get_value(column.index), value, &mut changes) {
                return Ok(RowOutcome::Rejected(RecordError::new(
                    Cause::PipeRejected,
                    format_error(&format!("sets `{name}`, {error}")),
                )));
            }
        }
        Ok(RowOutcome::Accepted(changes))
    }
}

fn apply_changes(rows: &Rows, outcomes: &[RowOutcome]) -> Rows {
    let mut changed_rows = Rows::with_capacity(rows.column_count(), rows.len(), rows.size_bytes());
    for (row, outcome) in rows.iter().zip(outcomes) {
        let changes = match outcome {
            RowOutcome::Accepted(changes) => &changes[..],
            RowOutcome::Rejected(_) => &[],
        };
        for (column_index, cell) in row.iter_values().enumerate() {
            let change = changes.iter().rfind(|(changed_index, _)| *changed_index == column_index);
            changed_rows.push_value(change.map_or(cell, |(_, value)| value.as_value_ref()));
        }
        changed_rows.end_row();
    }
    changed_rows
}
