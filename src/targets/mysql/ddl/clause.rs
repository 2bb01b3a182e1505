//! One clause of a `CREATE TABLE`, its fallback forms, and the attributes that each form omits.

use crate::mysql::OmissionKind;
use crate::targets::mysql::ddl::tokenizer::{self, find_keyword, split_before};

/// A column, key or check.
pub struct DdlClause {
    /// The alternatives in order of preference. An empty string omits the clause.
    pub forms: Vec<String>,
    /// For a column, its line in the source's definition. Even the preferred form may omit part of it.
    source_line: String,
}

impl DdlClause {
    /// A clause with no fallback.
    pub(super) fn required(sql: String) -> Self {
        Self { forms: vec![sql], source_line: String::new() }
    }

    pub(super) fn check(sql: String) -> Self {
        Self { forms: vec![sql, String::new()], source_line: String::new() }
    }

    pub(super) fn column(source_line: String, forms: Vec<String>) -> Self {
        Self { forms, source_line }
    }

    pub fn get_preferred_form(&self) -> &str {
        self.forms.first().map_or("", String::as_str)
    }

    pub fn get_minimal_form(&self) -> &str {
        self.forms.last().map_or("", String::as_str)
    }

    /// The kind and the SQL of each source attribute that `form` omits.
    pub fn list_losses(&self, form: &str) -> Vec<(OmissionKind, String)> {
        if form.is_empty() {
            return vec![(OmissionKind::Check, self.get_preferred_form().to_owned())];
        }
        let mut losses = list_column_losses(&self.source_line, form);
        if losses.is_empty() && form != self.get_preferred_form() {
            losses.push((OmissionKind::ColumnAttribute, self.source_line.clone()));
        }
        losses
    }
}

/// Whether `line` has a check or a default that a server may reject. Every server accepts a constant default, except
/// on a TEXT or BLOB column.
pub(super) fn has_expression(line: &str) -> bool {
    if find_keyword(line, " CHECK (").is_some() {
        return true;
    }
    let Some(range) = tokenizer::find_default_value(line) else { return false };
    let before_default = &line[..range.start];
    let default = &line[range];
    let is_unbounded = find_keyword(before_default, "text ").or(find_keyword(before_default, "blob ")).is_some();
    let is_constant = !default.contains(['(', '`'])
        || default.starts_with('\'')
        || default.to_lowercase().starts_with("current_timestamp");
    default != "NULL" && (is_unbounded || !is_constant)
}

pub(super) fn list_column_losses(source_line: &str, target_line: &str) -> Vec<(OmissionKind, String)> {
    let (column, check) = split_before(source_line, " CHECK (");
    let is_lost =
        |keyword: &str| find_keyword(source_line, keyword).is_some() && find_keyword(target_line, keyword).is_none();
    let has_default = tokenizer::find_default_value(column).is_some_and(|range| &column[range] != "NULL");
    let mut losses = Vec::new();
    if (has_default && is_lost(" DEFAULT ")) || is_lost(" ON UPDATE ") {
        losses.push((OmissionKind::Default, column.to_owned()));
    }
    if is_lost(" GENERATED ALWAYS AS (") {
        losses.push((OmissionKind::GeneratedColumn, column.to_owned()));
    }
    if is_lost(" CHECK (") {
        losses.push((OmissionKind::Check, check.to_owned()));
    }
    losses
}
