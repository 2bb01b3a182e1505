//! The `select` setting: columns that the source server computes from the user's SQL.
//!
//! A server that truncates a value raises only a warning, which does not identify the row. So a page that caused a
//! warning or an error is read again in smaller parts, until each row is either read without one or isolated with its
//! error.

use hashbrown::HashMap;

use super::page::Page;
use super::table::{ComputedColumn, SourceTable};
use crate::config::Located;
use crate::error::{Error, Result};
use crate::mysql::{Column, Connection, Keyset, Type};
use crate::record::{Rows, StringList, ValueRef, ValueType};

/// Deprecation warnings, which do not concern any value.
const DEPRECATION_CODES: [&str; 2] = ["1287", "1681"];

enum StrictRead {
    Rows(Rows),
    /// The message of an error or a warning that at least one of the rows caused.
    RowError(String),
}

impl SourceTable {
    /// Validates `sql` as an expression over one row, and determines its type and collation.
    pub(super) fn bind_computed_column(
        &self,
        connection: &mut Connection,
        name: &str,
        sql: &Located<String>,
    ) -> Result<ComputedColumn> {
        if let Ok((existing, _)) = self.find_column(name) {
            return Err(sql.location.error(format!(
                "`{}` has a column `{}` already; choose another name",
                self.name(),
                existing.name
            )));
        }
        let to_config_error = |error: Error| {
            if error.is_outage() {
                return error;
            }
            sql.location.error(format!("is not one SQL expression over a row of `{}`: {error}", self.name()))
        };
        let location = &sql.location;
        // On separate lines, so that a trailing SQL comment cannot hide the parenthesis.
        let sql = format!("(\n{}\n)", sql.value);
        let mut column =
            connection.describe_column(&self.format_query(&sql, "FALSE", ""), name).map_err(to_config_error)?;
        // An aggregate would reduce a page into one row, and a window function would see only its page.
        let condition_result =
            connection.read_all(&self.format_query("1", &format!("{sql} IS NULL"), "LIMIT 0"), &[ValueType::Integer]);
        let rows_of_empty_input =
            connection.read_all(&self.format_query(&sql, "FALSE", ""), &[column.kind()]).map_err(to_config_error)?;
        if !rows_of_empty_input.is_empty() {
            return Err(
                location.error("aggregates the table's own rows; write a subquery, such as (SELECT COUNT(*) FROM ...)")
            );
        }
        condition_result.map_err(to_config_error)?;
        if matches!(column.ty, Type::Bit { .. }) {
            // The server returns a BIT expression sometimes as bytes and sometimes as decimal digits.
            return Ok(ComputedColumn {
                column: Column::new(name, "bigint unsigned"),
                sql: format!("CAST({sql} AS UNSIGNED)"),
            });
        }
        if column.kind() == ValueType::Text {
            let collation_query = format!("SELECT COLLATION(({}))", self.format_query(&sql, "FALSE", ""));
            let collation = connection.read_all(&collation_query, &[ValueType::Text]).map_err(to_config_error)?;
            column.collation =
                collation.iter().next().and_then(|row| row.get_value(0).parse()).filter(|name| name != "binary");
        }
        Ok(ComputedColumn { column, sql })
    }

    /// Reads the rows of `key_page` again, as many as fit one page, and stores the error of each row that causes one.
    pub(super) fn isolate_row_errors(&self, connection: &mut Connection, key_page: &Page) -> Result<Page> {
        let mut page = Page { rows: Rows::new(self.selection.len()), ..Page::default() };
        let mut batch_size = Keyset::MAX_IN_LIST_LENGTH;
        while page.keys.len() < key_page.keys.len() && page.rows.size_bytes() < self.chunk_bytes {
            let remaining = page.keys.len()..key_page.keys.len();
            let keys: StringList = remaining.take(batch_size).map(|index| key_page.keys.get(index)).collect();
            match self.read_strictly(connection, &keys)? {
                StrictRead::Rows(rows) => {
                    let found_keys = self.extract_keys(&rows)?;
                    let index_by_key: HashMap<&str, usize> = found_keys.iter().zip(0..).collect();
                    for key in keys.iter() {
                        match index_by_key.get(key) {
                            Some(&index) => page.rows.push_row(rows.get_row(index)),
                            None => self.push_error_row(key, "the row was deleted while it was read", &mut page.rows),
                        }
                    }
                    batch_size = (batch_size * 2).min(Keyset::MAX_IN_LIST_LENGTH);
                }
                StrictRead::RowError(message) if keys.len() == 1 => {
                    self.push_error_row(keys.get(0), &message, &mut page.rows)
                }
                StrictRead::RowError(_) => {
                    batch_size = keys.len().div_ceil(4);
                    continue;
                }
            }
            for key in keys.iter() {
                page.keys.push(key);
            }
        }
        page.is_last = key_page.is_last && page.keys.len() == key_page.keys.len();
        Ok(page)
    }

    /// Treats a warning as an error. Omits the job's `where`, whose warnings do not affect the values.
    fn read_strictly(&self, connection: &mut Connection, keys: &StringList) -> Result<StrictRead> {
        let columns = self.format_select_list(self.selection.len());
        let kinds = self.get_value_types();
        let format_sql = |range: &str| format!("SELECT {columns} {} WHERE {range}", self.from);
        let result = connection.read_page(
            &format_sql(&self.format_in_condition(keys.iter())?),
            &kinds,
            Rows::new(kinds.len()),
            self.chunk_bytes,
        );
        Ok(match result {
            Ok(result) if result.is_truncated => StrictRead::RowError("it is too large".to_owned()),
            Ok(result) => find_value_warning(connection, result.warning_count)?
                .map_or(StrictRead::Rows(result.rows), StrictRead::RowError),
            Err(error) if may_be_row_error(&error) => {
                // The driver does not close a failed statement, and the server limits the number of prepared
                // statements.
                connection.discard();
                // An error that also occurs with no rows, such as a dropped table, is not a row error.
                connection.read_all(&format_sql("FALSE"), &kinds)?;
                StrictRead::RowError(error.message)
            }
            Err(error) => return Err(error),
        })
    }

    fn push_error_row(&self, key: &str, message: &str, rows: &mut Rows) {
        rows.push_key(key, &self.get_key_types());
        // The error column directly follows the key columns.
        rows.push_value(ValueRef::from_text(message));
        rows.end_row();
    }
}

pub fn may_be_row_error(error: &Error) -> bool {
    error.sql_code.is_some() && !error.is_outage()
}

/// The first of the last statement's `warning_count` warnings that may concern a value.
fn find_value_warning(connection: &mut Connection, warning_count: u16) -> Result<Option<String>> {
    if warning_count == 0 {
        return Ok(None);
    }
    let warnings = connection.query("SHOW WARNINGS")?;
    let value_warning = warnings.iter().find_map(|row| match &row[..] {
        [level, code, message] if level != "Note" && !DEPRECATION_CODES.contains(&code.as_str()) => {
            Some(format!("the source truncated or changed a value: {message} (warning {code})"))
        }
        _ => None,
    });
    if value_warning.is_none() && warnings.len() < warning_count.into() {
        return Ok(Some("the source gave more warnings than it lists; see its `max_error_count`".to_owned()));
    }
    Ok(value_warning)
}
