//! Applies a table's `select` errors, pipe, parent keys and outputs to a chunk, in that order.

use super::parents::Parents;
use super::pipe::Pipe;
use super::record_scope::add_record_variables;
use super::{Output, Redactor};
use crate::cancellation::CancellationToken;
use crate::error::Result;
use crate::expr::{Scope, Variable};
use crate::record::{Cause, Chunk, GuidGenerator, RecordError, Rows, State, ValueRef};

/// The number of transformed rows from which the total size of a chunk is estimated.
const SIZE_SAMPLE_ROW_COUNT: u32 = 64;

/// Transforms the rows of one table.
#[derive(Default)]
pub struct Transformer {
    pub source: String,
    pub table: String,
    pub guid_generator: Option<GuidGenerator>,
    pub outputs: Vec<Output>,
    /// The index of the column in which the source reports a row's `select` error, if it has one.
    pub row_error_column: Option<usize>,
    pub pipe: Option<Pipe>,
    pub redactor: Redactor,
    /// `None` unless an expression uses `guid_of`.
    pub parents: Option<Parents>,
}

impl Transformer {
    /// The variables that are constant for the table.
    pub fn build_table_scope(&self) -> Scope<'_> {
        let source = if self.source.is_empty() { ValueRef::NULL } else { ValueRef::from_text(&self.source) };
        let mut scope = Scope::default();
        scope.namespace = self.guid_generator.as_ref().map(GuidGenerator::namespace);
        scope.parent_keys = self.parents.as_ref().map_or(&[], |parents| &parents.keys);
        scope.with_variable(Variable::Source, source).with_variable(Variable::Table, ValueRef::from_text(&self.table))
    }

    /// The variables of one record.
    pub fn build_record_scope<'a>(&'a self, chunk: &'a Chunk, row_index: u32) -> Scope<'a> {
        add_record_variables(self.build_table_scope(), chunk, row_index)
    }

    /// Sets the GUIDs and the transformed rows of `chunk`. Returns the records that failed, sorted by row index.
    ///
    /// Fails if the `pipe` is broken, or if `guid_of` cannot read the source. With `cancellation`, retries during an
    /// outage.
    pub fn transform_chunk(
        &self,
        chunk: &mut Chunk,
        cancellation: Option<&CancellationToken>,
    ) -> Result<Vec<(u32, RecordError)>> {
        if let Some(guids) = self.guid_generator.as_ref().filter(|_| chunk.guids.is_empty()) {
            chunk.guids = chunk.keys.iter().map(|key| guids.generate_guid(key)).collect();
        }
        let mut transformed_rows = Rows::with_capacity(self.outputs.len(), chunk.len(), 0);
        let mut failures = Vec::new();
        let mut early_failures = self.preprocess_rows(&mut chunk.rows)?.into_iter().peekable();
        if let Some(parents) = &self.parents {
            parents.resolve(self.build_table_scope(), chunk, false, cancellation)?;
        }
        for row_index in 0..chunk.len() as u32 {
            let scope = self.build_record_scope(chunk, row_index);
            if let Some(failure) = early_failures.next_if(|(index, _)| *index == row_index) {
                failures.push(failure);
            } else if let Err(error) =
                self.outputs.iter().try_for_each(|output| output.write_value(&scope, &mut transformed_rows))
            {
                failures.push((row_index, RecordError::new(Cause::Transform, error)));
            }
            transformed_rows.end_row();
            // Reserves the estimated size once. Growth by doubling would copy the buffer and leave up to half of it
            // unused.
            if row_index + 1 == SIZE_SAMPLE_ROW_COUNT {
                transformed_rows.reserve_rows(chunk.len());
            }
        }
        chunk.transformed_rows = transformed_rows;
        if let Some(parents) = &self.parents {
            parents.resolve(self.build_table_scope(), chunk, true, cancellation)?;
        }
        for (row_index, record_error) in &mut failures {
            record_error.message = self.redactor.redact_records(&record_error.message, chunk, &[*row_index]);
        }
        chunk.update_reservation();
        Ok(failures)
    }

    /// Passes the rows without a `select` error through the pipe. Returns the failed and skipped records, sorted by row
    /// index.
    fn preprocess_rows(&self, rows: &mut Rows) -> Result<Vec<(u32, RecordError)>> {
        let Some(error_column_index) = self.row_error_column else { return Ok(Vec::new()) };
        let mut valid_row_indices = Vec::new();
        let mut early_failures = Vec::new();
        for (row_index, row_error) in (0..).zip(rows.iter().map(|row| row.get_value(error_column_index))) {
            match row_error.bytes {
                _ if row_error.value_type.is_null() => {}
                [] => valid_row_indices.push(row_index),
                message => {
                    let message = self.redactor.redact_select_error(&String::from_utf8_lossy(message));
                    early_failures.push((row_index, RecordError::new(Cause::Select, message)));
                }
            }
        }
        if let Some(pipe) = &self.pipe {
            pipe.apply(rows, &valid_row_indices, &mut early_failures)?;
            early_failures.sort_by_key(|(row_index, _)| *row_index);
        }
        Ok(early_failures)
    }
}

/// The final state of a record whose transformation returned `record_error`.
pub fn get_failure_state(record_error: &RecordError) -> State {
    if record_error.cause == Cause::PipeSkipped { State::Skipped } else { State::Failed }
}
