//! Selects a table's key, and validates it against the rows where no index guarantees it.

use super::table::SourceTable;
use crate::config;
use crate::error::{Error, Result, WarningSink};
use crate::mysql::schema::{self, Schema};
use crate::mysql::{Column, Connection, Keyset, Type, quote_name};
use crate::record::{ValueType, format_key};

/// Without an index, the server sorts a longer key by its prefix only.
const MAX_UNINDEXED_KEY_BYTES: usize = 2000;
const MAX_COUNTED_DUPLICATES: usize = 1000;

/// Separates a table that has no usable key, which some jobs can still copy, from every other failure.
pub enum KeyResult<T> {
    Usable(T),
    /// Holds the error to report if the job needs a key.
    NoUsableKey(Error),
}

/// The columns of the `key` setting, or else the first unique NOT NULL index.
pub fn select_key(
    connection: &mut Connection,
    schema: &Schema,
    config: &config::TableConfig,
) -> Result<KeyResult<Keyset>> {
    let mut columns = match &config.key {
        Some(names) => resolve_key_columns(schema, names)?,
        None => match schema.list_unique_keys().find(|key| key.iter().all(|column| can_be_key(column))) {
            Some(key) => key.into_iter().cloned().collect(),
            None => return Ok(KeyResult::NoUsableKey(build_missing_key_error(schema, config))),
        },
    };
    // ENUM and SET values sort by label index, so every label must be known exactly.
    for column in &mut columns {
        schema::restore_labels(connection, &schema.table_info.name, column)?;
    }
    Ok(KeyResult::Usable(Keyset { columns }))
}

fn build_missing_key_error(schema: &Schema, config: &config::TableConfig) -> Error {
    let nullable_hint = match schema.indexes.iter().find(|index| index.unique) {
        Some(index) => format!(" (the unique index on `{}` allows NULL)", index.columns.join("`, `")),
        None => String::new(),
    };
    config.name.location.error(format!(
        "the table `{}` has no primary key and no unique NOT NULL key{nullable_hint}; \
         name the columns that identify its rows with `key = [\"...\"]`",
        schema.table_info.name
    ))
}

fn resolve_key_columns(schema: &Schema, names: &[config::Located<String>]) -> Result<Vec<Column>> {
    let mut columns: Vec<Column> = Vec::new();
    for name in names {
        let column = schema.find_column(name).map_err(|error| name.location.error(error))?;
        let build_error =
            |cause: &str| name.location.error(format!("`{}` {cause}; choose other columns for the key", column.name));
        if !can_be_key(column) {
            return Err(build_error(&format!("is a {}", column.sql_type)));
        }
        if columns.contains(column) {
            return Err(build_error("is named twice"));
        }
        columns.push(column.clone());
    }
    Ok(columns)
}

fn can_be_key(column: &Column) -> bool {
    !matches!(column.ty, Type::Json { .. } | Type::Opaque)
}

/// Without a hint, the optimizer may prefer the index of the job's `where`, and sort all its rows for every chunk.
pub fn format_index_hint(schema: &Schema, keyset: &Keyset, warnings: &WarningSink) -> String {
    let count_common_prefix =
        |names: &[String]| names.iter().zip(&keyset.columns).take_while(|(name, column)| **name == column.name).count();
    let candidates =
        schema.indexes.iter().rev().filter(|index| index.ordered && count_common_prefix(&index.columns) > 0);
    if let Some(index) = candidates.max_by_key(|index| count_common_prefix(&index.columns)) {
        return format!(" FORCE INDEX ({})", quote_name(&index.name));
    }
    if schema.table_info.estimated_rows > 100_000 {
        let table = &schema.table_info.name;
        let key = keyset.format_column_names();
        warnings.add_warning(format_args!(
            "no index of `{table}` starts with its key {key}, so every chunk scans the table; add one"
        ));
    }
    String::new()
}

/// Queries the rows for each violation that the table's definition does not rule out.
pub fn validate_key(
    connection: &mut Connection,
    table: SourceTable,
    config: &config::TableConfig,
) -> Result<KeyResult<SourceTable>> {
    let violation = match find_invalid_values(connection, &table)? {
        Some(violation) => Some(violation),
        None => find_duplicates(connection, &table)?,
    };
    let Some(violation) = violation else { return Ok(KeyResult::Usable(table)) };
    let location = config.key.iter().flatten().next().map_or(&config.location, |name| &name.location);
    Ok(KeyResult::NoUsableKey(location.error(format!(
        "{} is not a key of `{}`: {violation}. Correct those rows, exclude them with `where`, or choose another `key`",
        table.format_key_columns(),
        table.format_label()
    ))))
}

/// Describes the first kind of key value that keyset pagination cannot handle, if a row has one.
fn find_invalid_values(connection: &mut Connection, table: &SourceTable) -> Result<Option<String>> {
    let is_indexed = table.schema.is_key(table.get_key_columns());
    for column in table.get_key_columns() {
        let name = quote_name(&column.name);
        // Pairs of an SQL condition and its description.
        let mut checks = Vec::new();
        if column.nullable {
            checks.push((format!("{name} IS NULL"), "is NULL".to_owned()));
        }
        if column.is_lossy_in_utf8() {
            let charset = column.charset().unwrap_or_default();
            let round_trip = format!("CONVERT(CONVERT({name} USING utf8mb4) USING {charset})");
            checks.push((format!("HEX({round_trip}) <> HEX({name})"), "has characters that Unicode lacks".to_owned()));
        }
        let may_be_long = matches!(column.ty, Type::Text { length, .. } | Type::Binary { length, .. } if length > 500);
        if may_be_long && !is_indexed {
            let condition = format!("LENGTH({name}) > {MAX_UNINDEXED_KEY_BYTES}");
            checks.push((condition, format!("is over {MAX_UNINDEXED_KEY_BYTES} bytes")));
        }
        for (condition, description) in checks {
            let rows = connection.read_all(&table.format_query("COUNT(*)", &condition, ""), &[ValueType::Integer])?;
            if let Some(row_count @ 1..) = rows.iter().next().and_then(|row| row.get_value(0).parse::<u64>()) {
                return Ok(Some(format!("{name} {description} in {row_count} of its rows")));
            }
        }
    }
    Ok(None)
}

/// Describes the key values that several rows have. Runs no query if a unique index covers the key.
fn find_duplicates(connection: &mut Connection, table: &SourceTable) -> Result<Option<String>> {
    let is_key_column = |name: &String| table.get_key_columns().iter().any(|column| column.name == *name);
    if table.schema.indexes.iter().any(|index| index.unique && index.columns.iter().all(is_key_column)) {
        return Ok(None);
    }
    let names = table.format_key_columns();
    log::info!("{}: no unique index covers {names}; checking for duplicate values", table.format_label());
    let clauses = format!("GROUP BY {names} HAVING COUNT(*) > 1 LIMIT {}", MAX_COUNTED_DUPLICATES + 1);
    let rows = connection.read_all(&table.format_query(&names, "TRUE", &clauses), &table.get_key_types())?;
    let duplicates = table.extract_keys(&rows)?;
    let Some(example) = duplicates.iter().next() else { return Ok(None) };
    let count = match duplicates.len() {
        count if count > MAX_COUNTED_DUPLICATES => "over 1,000".to_owned(),
        count => count.to_string(),
    };
    Ok(Some(format!("it is not unique; {count} of its values repeat, such as {}", format_key(example))))
}
