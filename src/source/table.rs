//! A source table: its key, its select list, and the size estimates of its pages.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::scan_mode::ScanMode;
use crate::error::{Result, fatal, suggest_name};
use crate::expr::{ColumnEncoding, ResolvedColumn};
use crate::mysql::schema::Schema;
use crate::mysql::{Column, Keyset, quote_name};
use crate::record::{KeyRange, Rows, StringList, ValueType, format_key};
use crate::secret;

pub struct SourceTable {
    /// The name of its database in `urls`, or empty.
    pub source: String,
    pub schema: Schema,
    pub(super) scan_mode: ScanMode,
    /// At most [`super::CHUNK_BYTES`].
    pub chunk_bytes: usize,
    /// The select list. The key columns come first.
    pub(super) selection: Vec<SelectedColumn>,
    pub(super) computed: Vec<ComputedColumn>,
    /// The job names no `fields`, so a column that is added later belongs in the record too.
    pub(super) copies_all_columns: bool,
    /// With `select` or `pipe`, the index of the column that holds a row's error message. It is empty for a valid row,
    /// and NULL if only the row's key is known.
    pub row_error_column: Option<usize>,
    /// The `FROM` clause, with its index hint.
    pub(super) from: String,
    /// The job's `where` in parentheses, or `TRUE`.
    pub(super) condition: String,
    /// The average row size in the last page.
    pub(super) row_bytes: AtomicUsize,
    /// The average key size in the last page of keys.
    pub(super) key_bytes: AtomicUsize,
    /// The size of the largest row in the last page, which predicts the next.
    pub max_row_bytes: AtomicUsize,
}

#[derive(PartialEq)]
pub(super) struct SelectedColumn {
    pub(super) name: String,
    pub(super) sql: String,
    pub(super) kind: ValueType,
}

pub(super) struct ComputedColumn {
    pub column: Column,
    pub sql: String,
}

impl SourceTable {
    pub fn has_key(&self) -> bool {
        self.get_keyset().is_some()
    }

    pub fn get_keyset(&self) -> Option<&Keyset> {
        match &self.scan_mode {
            ScanMode::Keyset(keyset) => Some(keyset),
            ScanMode::FullScan(_) => None,
        }
    }

    fn require_keyset(&self) -> Result<&Keyset> {
        self.get_keyset().ok_or_else(|| fatal!("cannot select rows of `{}` by key: it has no key", self.format_label()))
    }

    /// Empty if the table has no key.
    pub fn get_key_columns(&self) -> &[Column] {
        self.scan_mode.get_key_columns()
    }

    pub fn get_key_types(&self) -> Vec<ValueType> {
        self.get_key_columns().iter().map(Column::kind).collect()
    }

    pub fn format_key_columns(&self) -> String {
        self.get_keyset().map_or_default(Keyset::format_column_names)
    }

    /// Whether the server may treat keys with different bytes as equal, under a collation.
    pub fn has_text_key(&self) -> bool {
        self.get_keyset().is_some_and(Keyset::has_text_columns)
    }

    pub fn format_in_condition<'a>(&self, keys: impl Iterator<Item = &'a str>) -> Result<String> {
        self.require_keyset()?.format_in_condition(keys)
    }

    pub(super) fn format_range_condition(&self, range: &KeyRange) -> Result<String> {
        self.require_keyset()?.format_range_condition(range)
    }

    pub fn name(&self) -> &str {
        &self.schema.table_info.name
    }

    /// For messages: `users`, or `eu/users`.
    pub fn format_label(&self) -> String {
        if self.source.is_empty() { self.name().to_owned() } else { format!("{}/{}", self.source, self.name()) }
    }

    /// The names of the table's columns and of the `select` columns.
    pub fn column_names(&self) -> impl Iterator<Item = &str> {
        let computed = self.computed.iter().map(|computed| &computed.column);
        self.schema.columns.iter().chain(computed).map(|column| column.name.as_str())
    }

    /// The table column or `select` column `name`, and its SQL expression.
    pub fn find_column(&self, name: &str) -> Result<(&Column, String), String> {
        if let Some(ComputedColumn { column, sql }) =
            self.computed.iter().find(|computed| computed.column.is_named(name))
        {
            return Ok((column, sql.clone()));
        }
        let format_error = |_| {
            format!("the table `{}` has no column `{name}`{}", self.name(), suggest_name(name, self.column_names()))
        };
        self.schema.find_column(name).map(|column| (column, quote_name(&column.name))).map_err(format_error)
    }

    /// Adds the column `name` to the select list, and returns its index in each row.
    pub fn select_column(&mut self, name: &str, encoding: ColumnEncoding) -> Result<ResolvedColumn, String> {
        let (requested, charset) = self.resolve_encoding(name, encoding)?;
        Ok(ResolvedColumn { index: self.find_or_add_column(requested), charset })
    }

    pub fn select_sql(&mut self, sql: String, kind: ValueType) -> usize {
        self.find_or_add_column(SelectedColumn { name: String::new(), sql, kind })
    }

    fn find_or_add_column(&mut self, requested: SelectedColumn) -> usize {
        self.selection.iter().position(|selected| *selected == requested).unwrap_or_else(|| {
            self.selection.push(requested);
            self.selection.len() - 1
        })
    }

    /// The index of the column `name` in its own character set, if the select list has it in that encoding.
    pub fn find_raw_column(&self, name: &str) -> Option<ResolvedColumn> {
        let (requested, charset) =
            self.resolve_encoding(name, ColumnEncoding::Raw).ok().filter(|(_, charset)| charset.is_some())?;
        Some(ResolvedColumn { index: self.selection.iter().position(|selected| *selected == requested)?, charset })
    }

    fn resolve_encoding(
        &self,
        name: &str,
        encoding: ColumnEncoding,
    ) -> Result<(SelectedColumn, Option<String>), String> {
        let (column, sql) = self.find_column(name)?;
        let charset =
            column.charset().filter(|_| encoding == ColumnEncoding::Raw && column.is_transcoded()).map(str::to_owned);
        let sql = if encoding == ColumnEncoding::Raw { column.format_raw_expression(sql) } else { sql };
        Ok((SelectedColumn { name: column.name.clone(), sql, kind: column.kind() }, charset))
    }

    /// The indices of the selected columns whose names suggest a secret.
    pub fn list_secret_columns(&self) -> Vec<usize> {
        (self.get_key_columns().len()..self.selection.len())
            .filter(|&index| secret::is_secret_name(&self.selection[index].name))
            .collect()
    }

    pub fn get_value_types(&self) -> Vec<ValueType> {
        self.selection.iter().map(|selected| selected.kind).collect()
    }

    /// The number of rows that probably fit in `chunk_bytes`.
    pub fn estimate_rows_per_chunk(&self) -> usize {
        (self.chunk_bytes / 10 * 9 / self.row_bytes.load(Ordering::Relaxed).max(1)).max(1)
    }

    /// A `LIMIT` for `scan_keys` whose result probably fits a page. A larger result is truncated, and the rest is read
    /// again.
    pub fn estimate_keys_per_page(&self) -> usize {
        (self.chunk_bytes / 10 * 9 / self.key_bytes.load(Ordering::Relaxed).max(1)).max(1)
    }

    pub(super) fn format_select_list(&self, column_count: usize) -> String {
        let columns: Vec<&str> = self.selection[..column_count].iter().map(|selected| selected.sql.as_str()).collect();
        if columns.is_empty() { "1".to_owned() } else { columns.join(", ") }
    }

    pub(super) fn format_query(&self, columns: &str, range_condition: &str, clauses: &str) -> String {
        format!("SELECT {columns} {} WHERE {} AND {range_condition} {clauses}", self.from, self.condition)
    }

    pub(super) fn extract_keys(&self, rows: &Rows) -> Result<StringList> {
        let mut keys = StringList::default();
        let build_error =
            |cause| fatal!("a key of `{}` {cause}; correct that row, or exclude it with `where`", self.format_label());
        for (index, row) in rows.iter().enumerate() {
            keys.push_key(row.iter_values().take(self.get_key_columns().len())).map_err(build_error)?;
            if index > 0 && keys.get(index) == keys.get(index - 1) {
                return Err(build_error(format!("is not unique: {} occurs twice", format_key(keys.get(index)))));
            }
        }
        Ok(keys)
    }
}
