//! Redacts a record's own secrets, such as its password, from a message about it.
//!
//! A secret is the value of a column, of a field, or of a JSON member at any depth, that is named like one. Values are
//! collected only when there is a message, so a record that succeeds costs nothing.

use super::Output;
use crate::config;
use crate::expr::{Charset, ColumnEncoding, Template};
use crate::record::{Chunk, Row, ValueRef, ValueType, json};
use crate::secret::{self, SecretSet};
use crate::source::SourceTable;

const MAX_JSON_DEPTH: usize = 32;

/// The positions of the secret values in one table's rows.
#[derive(Default)]
pub struct Redactor {
    /// Indexes in a source row.
    column_indexes: Vec<usize>,
    /// The same for columns that are read in their own character sets.
    raw_columns: Vec<(usize, Charset)>,
    /// Indexes in a transformed row.
    output_indexes: Vec<usize>,
    /// The SQL of `select` reads or computes a secret.
    selects_secrets: bool,
}

impl Redactor {
    /// Must be called after the target and the pipe have selected their columns.
    pub fn new(table_config: &config::TableConfig, source: &mut SourceTable, outputs: &[Output]) -> Self {
        let mut redactor = Self::from_columns(source.list_secret_columns());
        let mut names: Vec<String> =
            source.column_names().filter(|name| secret::is_secret_name(name)).map(str::to_owned).collect();
        // A column that is copied unchanged into a field has no entry in `outputs`.
        let fields = table_config.fields.iter().flatten().chain(&table_config.set);
        let copied = fields.filter_map(|(field, template)| Some((field.as_str(), Template::as_column_name(template)?)));
        let renamed = table_config.rename.iter().map(|(column, field)| (field.as_str(), column.as_str()));
        for (_, column) in copied.chain(renamed).filter(|(field, _)| secret::is_secret_name(field)) {
            let resolved =
                source.find_raw_column(column).or_else(|| source.select_column(column, ColumnEncoding::Utf8).ok());
            if let Some(resolved) = resolved {
                redactor.column_indexes.push(resolved.index);
            }
            names.push(column.to_owned());
        }
        for resolved in names.iter().filter_map(|name| source.find_raw_column(name)) {
            if let Some(charset) = resolved.charset.and_then(|name| Charset::from_name(&name).ok()) {
                redactor.raw_columns.push((resolved.index, charset));
            }
        }
        let is_secret_path = |path: &str| path.split(['.', '[']).any(secret::is_secret_name);
        redactor.output_indexes = (0..outputs.len()).filter(|&index| is_secret_path(&outputs[index].name)).collect();
        redactor.selects_secrets = table_config.select.iter().any(|(selected, sql)| {
            let sql = sql.to_lowercase();
            names.iter().any(|name| name == selected || sql.contains(&name.to_lowercase()))
        });
        redactor
    }

    pub fn from_columns(column_indexes: Vec<usize>) -> Self {
        Self { column_indexes, ..Self::default() }
    }

    pub fn redact_records(&self, message: &str, chunk: &Chunk, row_indices: &[u32]) -> String {
        let mut secrets = SecretSet::default();
        for index in row_indices.iter().map(|&row_index| row_index as usize) {
            if index < chunk.rows.len() {
                self.collect_from_row(chunk.rows.get_row(index), &mut secrets);
            }
            if index < chunk.transformed_rows.len() {
                collect_from_cells(chunk.transformed_rows.get_row(index), &self.output_indexes, &mut secrets);
            }
        }
        secrets.redact(message)
    }

    /// For rows that are not yet transformed.
    pub fn redact_rows<'a>(&self, message: &str, rows: impl IntoIterator<Item = Row<'a>>) -> String {
        let mut secrets = SecretSet::default();
        rows.into_iter().for_each(|row| self.collect_from_row(row, &mut secrets));
        secrets.redact(message)
    }

    /// A row that `select` fails on is read without its values, so there is no secret to search for.
    pub fn redact_select_error(&self, message: &str) -> String {
        if self.selects_secrets { secret::mask_sql_values(message) } else { message.to_owned() }
    }

    fn collect_from_row(&self, row: Row<'_>, secrets: &mut SecretSet) {
        collect_from_cells(row, &self.column_indexes, secrets);
        let decode = |&(index, charset): &(usize, Charset)| charset.decode(row.iter_values().nth(index)?.bytes);
        for text in self.raw_columns.iter().filter_map(decode) {
            secrets.insert(text.as_bytes());
        }
    }
}

fn collect_from_cells(row: Row<'_>, secret_indexes: &[usize], secrets: &mut SecretSet) {
    for (index, cell) in row.iter_values().enumerate() {
        collect_from_value(cell, secret_indexes.contains(&index), 0, secrets);
    }
}

fn collect_from_value(value: ValueRef<'_>, is_secret: bool, depth: usize, secrets: &mut SecretSet) {
    if depth > MAX_JSON_DEPTH {
        return;
    }
    if json::is_object(value) {
        for (name, member) in json::parse_members(value).unwrap_or_default() {
            collect_from_value(member, is_secret || secret::is_secret_name(&name), depth + 1, secrets);
        }
    } else if json::is_array(value) {
        for element in json::parse_elements(value).unwrap_or_default() {
            collect_from_value(element, is_secret, depth + 1, secrets);
        }
    } else if let Ok(scalar) = json::parse_scalar(value) {
        if is_secret && scalar.value_type != ValueType::Bool {
            secrets.insert(&scalar.bytes);
        }
        // A text column, or a string, may hold a JSON document.
        if scalar.value_type == ValueType::Text
            && scalar.bytes.starts_with(b"{")
            && let Ok(document) = json::validate(&scalar.bytes)
        {
            collect_from_value(document, is_secret, depth + 1, secrets);
        }
    }
}
