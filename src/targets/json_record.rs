//! Encodes a record as one JSON document for the HTTP and command targets, and redacts its secrets from their errors.

use super::response::{BatchResponse, RecordOutcome, TargetStatus};
use crate::config;
use crate::error::{Error, Result};
use crate::expr::Template;
use crate::record::{Batch, Chunk, ValueRef, ValueType};
use crate::source::SourceTable;
use crate::transform::{Encoding, Output, Redactor, Transformer};

/// In characters: the width of the association table's `remote_id` column.
pub const MAX_REMOTE_ID_LENGTH: usize = 255;

/// The only output of these targets: a JSON object of the table's `fields`.
pub fn build_json_output(table_config: &config::TableConfig, source_table: &mut SourceTable) -> Result<Output> {
    let resolve_column = &mut |name: &str, encoding| source_table.select_column(name, encoding);
    let mut fields = Vec::new();
    for (name, template) in table_config.fields.iter().flatten() {
        fields.push((name.clone(), template.bind_columns(resolve_column)?));
    }
    let json_columns =
        (0..).zip(source_table.get_value_types()).filter(|(_, value_type)| *value_type == ValueType::Json);
    let json_column_indices = json_columns.map(|(column_index, _)| column_index).collect();
    let encoding = Encoding::Json { omit_null: table_config.omit_null, embedded: json_column_indices };
    Ok(Output { name: String::new(), template: Template::from_members(fields), encoding })
}

/// The record's JSON document, which expressions call `item`.
pub fn get_item(chunk: &Chunk, row_index: u32) -> ValueRef<'_> {
    chunk.transformed_rows.get_row(row_index as usize).get_value(0)
}

pub fn is_valid_remote_id(id: &str) -> bool {
    !id.is_empty() && (id.len() <= MAX_REMOTE_ID_LENGTH || id.chars().count() <= MAX_REMOTE_ID_LENGTH)
}

/// Redacts a record's secrets, such as its password, from error messages in which the target quotes them.
pub struct RowRedactor {
    /// The columns whose names indicate a secret.
    secret_column_indices: Vec<usize>,
}

impl RowRedactor {
    pub fn new(source_table: &SourceTable) -> Self {
        Self { secret_column_indices: source_table.list_secret_columns() }
    }

    pub fn redact_secrets(&self, text: &str, chunk: &Chunk, row_indices: &[u32]) -> String {
        Redactor::from_columns(self.secret_column_indices.clone()).redact_records(text, chunk, row_indices)
    }
}

impl BatchResponse {
    /// Redacts the secrets of `batch` from every message, before any is logged, compared or put into an error.
    pub fn redact_secrets(&mut self, transformer: &Transformer, batch: &Batch) {
        let redact_message = |message: &mut String, row_indices: &[u32]| {
            *message = transformer.redactor.redact_records(message, &batch.chunk, row_indices);
        };
        for group in &mut self.groups {
            if let RecordOutcome::Duplicate(error)
            | RecordOutcome::Rejected(error)
            | RecordOutcome::BatchRejected(error)
            | RecordOutcome::TooLarge(error)
            | RecordOutcome::RetryRequested(error)
            | RecordOutcome::InDoubt(error) = &mut group.outcome
            {
                redact_message(&mut error.message, &group.row_indices);
            }
        }
        if let TargetStatus::Throttled(message, _)
        | TargetStatus::Unreachable(message)
        | TargetStatus::ServerError(message)
        | TargetStatus::InvalidResponse(message)
        | TargetStatus::Fatal(Error { message, .. }) = &mut self.target_status
        {
            redact_message(message, &batch.row_indices);
        }
    }
}
