//! The names and types that source columns have in a created table.

use super::tokenizer;
use crate::expr::Variable;
use crate::mysql::Column;
use crate::targets::mysql::route::{OutputColumn, Route};

/// The type of an output column that has neither a source column nor an entry in `types`.
pub const DEFAULT_COLUMN_TYPE: &str = "longtext CHARACTER SET utf8mb4";
const GUID_COLUMN_TYPE: &str = "char(36) CHARACTER SET ascii";

/// The SQL type that replaces the source column's type: the entry in `types`, or `char(36)` for a GUID.
pub fn get_type_override<'a>(route: &'a Route, output: &OutputColumn) -> Option<&'a str> {
    let configured = route.config.types.iter().find(|(column, _)| column.eq_ignore_ascii_case(&output.name));
    let is_guid = output.template.is_variable(Variable::Guid) || !output.template.list_parent_references().is_empty();
    configured.map(|(_, sql_type)| sql_type.as_str()).or(is_guid.then_some(GUID_COLUMN_TYPE))
}

/// The target column for `source_name`. If several outputs derive from it, the one with the same name is preferred.
pub fn get_target_column_name(route: &Route, source_name: &str) -> Option<String> {
    let is_derived =
        |output: &&OutputColumn| output.source_column.as_ref().is_some_and(|column| column.is_named(source_name));
    let mut candidates = route.output_columns.iter().filter(is_derived);
    let same_name = candidates.clone().find(|output| output.name.eq_ignore_ascii_case(source_name));
    same_name.or_else(|| candidates.next()).map(|output| output.name.clone())
}

/// Returns `None` if `sql` refers to a column that `route` does not write.
pub(super) fn rename_columns(route: &Route, sql: &str) -> Option<String> {
    tokenizer::rewrite_tokens(sql, |source_name| get_target_column_name(route, source_name), str::to_owned)
}

/// A column with an overridden type inherits only NOT NULL and AUTO_INCREMENT from `source_column`.
pub(super) fn build_overridden_column(sql_type: &str, source_column: Option<&Column>) -> String {
    let mut definition = sql_type.to_owned();
    let Some(source_column) = source_column else { return definition };
    let uppercase_type = sql_type.to_uppercase();
    if !source_column.nullable && !uppercase_type.contains("NULL") {
        definition.push_str(" NOT NULL");
    }
    if source_column.auto_increment && uppercase_type.contains("INT") && !uppercase_type.contains("AUTO_INCREMENT") {
        definition.push_str(" AUTO_INCREMENT");
    }
    definition
}
