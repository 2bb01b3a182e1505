//! The queries that read a source table's rows, keys and row counts.

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::computed::may_be_row_error;
use super::full_scan;
use super::page::{CHUNK_BYTES, Page};
use super::scan_mode::ScanMode;
use super::table::SourceTable;
use crate::error::{Error, Result};
use crate::mysql::{Connection, Endpoint, Keyset, quote_name};
use crate::record::{KeyRange, Rows, StringList, ValueType};

impl SourceTable {
    /// The table's current maximum key, if it is greater than `after`.
    pub fn read_max_key(&self, connection: &mut Connection, after: Option<&str>) -> Result<Option<String>> {
        let ScanMode::Keyset(keyset) = &self.scan_mode else {
            return Ok(after.is_none().then(|| full_scan::END_KEY.to_owned()));
        };
        let not_null: String =
            self.get_key_columns().iter().map(|key| format!(" AND {} IS NOT NULL", quote_name(&key.name))).collect();
        let names = self.format_key_columns();
        let from = &self.from;
        let order = keyset.format_descending_order();
        // Without the job's condition, which could make this a scan.
        let sql = format!(
            "SELECT {names} {from} WHERE {}{not_null} ORDER BY {order} LIMIT 1",
            keyset.format_after_condition(after)?
        );
        self.read_one_key(connection, &sql)
    }

    /// The key of row number `row_count` within `range`, if more rows follow it there.
    pub fn read_key_at_offset(
        &self,
        connection: &mut Connection,
        range: &KeyRange,
        row_count: u64,
    ) -> Result<Option<String>> {
        let names = self.format_key_columns();
        let sql = self.format_query(
            &names,
            &self.format_range_condition(range)?,
            &format!("ORDER BY {names} LIMIT {}, 2", row_count - 1),
        );
        let keys = self.extract_keys(&connection.read_all(&sql, &self.get_key_types())?)?;
        Ok((keys.len() == 2).then(|| keys.get(0).to_owned()))
    }

    /// Reads the first rows within `range`, at most `max_rows`.
    pub fn scan_rows(&self, connection: &mut Connection, range: &KeyRange, max_rows: usize) -> Result<Page> {
        if let ScanMode::FullScan(cursor) = &self.scan_mode {
            let sql = self.format_query(&self.format_select_list(self.selection.len()), "TRUE", "");
            let page = cursor
                .scan(&connection.endpoint, &sql, &self.get_value_types(), range, max_rows)
                .map_err(|error| self.handle_read_error(error))?;
            // One query reads every page, so only the first needs the schema check.
            if range.start_exclusive.is_none() {
                self.check_schema(connection).map_err(|error| self.handle_read_error(error))?;
            }
            return Ok(page);
        }
        self.read_checked_page(connection, &self.format_range_condition(range)?, max_rows, self.selection.len())
    }

    /// Like `scan_rows`, but reads only the key columns.
    pub fn scan_keys(&self, connection: &mut Connection, range: &KeyRange, max_rows: usize) -> Result<Page> {
        self.read_checked_page(connection, &self.format_range_condition(range)?, max_rows, self.get_key_columns().len())
    }

    /// Reads the rows that equal `keys` under the collation, so their keys may have other bytes. The page is incomplete
    /// unless `is_last` is set.
    pub fn fetch_rows(&self, connection: &mut Connection, keys: &StringList) -> Result<Page> {
        self.read_checked_page(
            connection,
            &self.format_in_condition(keys.iter())?,
            2 * keys.len(),
            self.selection.len(),
        )
    }

    /// Like `fetch_rows`, for the longest prefix of `keys` that fits one query and one chunk. Also returns that prefix.
    pub fn fetch_first_rows<'k>(
        &self,
        connection: &mut Connection,
        keys: impl Iterator<Item = &'k str>,
    ) -> Result<(StringList, Page)> {
        let mut keys: StringList = keys.take(self.estimate_rows_per_chunk().min(Keyset::MAX_IN_LIST_LENGTH)).collect();
        loop {
            match self.fetch_rows(connection, &keys)? {
                page if page.is_last || keys.len() == 1 => return Ok((keys, page)),
                _ => keys = keys.iter().take(keys.len() / 2).collect(),
            }
        }
    }

    pub fn count_rows(&self, connection: &mut Connection) -> Result<u64> {
        let rows = connection.read_all(&self.format_query("COUNT(*)", "TRUE", ""), &[ValueType::Integer])?;
        Ok(rows.iter().find_map(|row| row.get_value(0).parse()).unwrap_or(0))
    }

    /// The table's row count, without the job's `where`.
    pub fn count_ignoring_condition(&self, connection: &mut Connection) -> Result<u64> {
        let rows = connection.read_all(&format!("SELECT COUNT(*) {}", self.from), &[ValueType::Integer])?;
        Ok(rows.iter().find_map(|row| row.get_value(0).parse()).unwrap_or(0))
    }

    /// Like `count_rows`, but `None` if the query fails or exceeds `timeout`.
    pub fn count_rows_with_timeout(&self, endpoint: &Endpoint, timeout: Duration) -> Option<u64> {
        let mut connection = Connection::read_only(endpoint);
        // MariaDB's variable, then MySQL's. For both, 0 means no limit.
        let milliseconds = timeout.as_millis() + 1;
        let result = connection.execute(format!("SET max_statement_time = {milliseconds} / 1000"));
        result.or_else(|_| connection.execute(format!("SET max_execution_time = {milliseconds}"))).ok()?;
        self.count_rows(&mut connection).ok()
    }

    /// The index that the server would use to read a page, according to `EXPLAIN`.
    pub fn explain_index(&self, connection: &mut Connection, range: &KeyRange) -> Option<String> {
        let names = self.format_key_columns();
        let range_condition = self.format_range_condition(range).ok()?;
        let sql = self.format_query(&names, &range_condition, &format!("ORDER BY {names} LIMIT 1000"));
        let indexes = connection.query_column(&format!("EXPLAIN {sql}"), |column| column == "key").ok()?;
        indexes.into_iter().next().filter(|index| !index.is_empty())
    }

    /// The stored keys that equal `keys` under the collation.
    pub fn fetch_keys(&self, connection: &mut Connection, keys: &StringList) -> Result<StringList> {
        let sql = self.format_query(&self.format_key_columns(), &self.format_in_condition(keys.iter())?, "");
        self.extract_keys(&connection.read_all(&sql, &self.get_key_types())?)
    }

    /// Like `fetch_keys`, without the job's `where`.
    pub fn fetch_keys_ignoring_condition(&self, connection: &mut Connection, keys: &StringList) -> Result<StringList> {
        let sql = format!(
            "SELECT {} {} WHERE {}",
            self.format_key_columns(),
            self.from,
            self.format_in_condition(keys.iter())?
        );
        self.extract_keys(&connection.read_all(&sql, &self.get_key_types())?)
    }

    /// The number of `keys` that the table has outside `range`, in the server's current order.
    pub fn count_outside(&self, connection: &mut Connection, keys: &StringList, range: &KeyRange) -> Result<usize> {
        let condition =
            format!("{} AND NOT ({})", self.format_in_condition(keys.iter())?, self.format_range_condition(range)?);
        Ok(connection.read_all(&self.format_query("1", &condition, ""), &[ValueType::Integer])?.len())
    }

    fn read_checked_page(
        &self,
        connection: &mut Connection,
        range_condition: &str,
        max_rows: usize,
        column_count: usize,
    ) -> Result<Page> {
        let page = self.read_page(connection, range_condition, max_rows, column_count)?;
        self.check_schema(connection).map_err(|error| self.handle_read_error(error))?;
        Ok(page)
    }

    fn read_page(
        &self,
        connection: &mut Connection,
        range_condition: &str,
        max_rows: usize,
        column_count: usize,
    ) -> Result<Page> {
        let sql = self.format_query(
            &self.format_select_list(column_count),
            range_condition,
            &format!("ORDER BY {} LIMIT {max_rows}", self.format_key_columns()),
        );
        let expected_row_count =
            max_rows.min(self.estimate_rows_per_chunk()).min(self.schema.table_info.estimated_rows as usize + 1);
        let buffer = Rows::with_capacity(
            column_count,
            expected_row_count,
            expected_row_count * self.row_bytes.load(Ordering::Relaxed),
        );
        let may_have_row_errors = !self.computed.is_empty() && column_count > self.get_key_columns().len();
        let result = match connection.read_page(&sql, &self.get_value_types()[..column_count], buffer, self.chunk_bytes)
        {
            Err(error) if may_have_row_errors && may_be_row_error(&error) => {
                connection.discard();
                let key_page = self.read_page(connection, range_condition, max_rows, self.get_key_columns().len())?;
                return self.isolate_row_errors(connection, &key_page).map_err(|error| self.handle_read_error(error));
            }
            result => result.map_err(|error| self.handle_read_error(error))?,
        };
        if column_count == self.selection.len() && !result.rows.is_empty() {
            self.row_bytes.store(result.rows.size_bytes() / result.rows.len(), Ordering::Relaxed);
        }
        if column_count == self.get_key_columns().len() && !result.rows.is_empty() {
            self.key_bytes.store(result.rows.size_bytes() / result.rows.len(), Ordering::Relaxed);
        }
        let is_last = !result.is_truncated && result.rows.len() < max_rows;
        let page = Page { keys: self.extract_keys(&result.rows)?, rows: result.rows, is_last };
        // The warning count is sent at the end of a result, which a truncated read may not have reached.
        if may_have_row_errors && (result.warning_count > 0 || result.is_truncated) {
            return self.isolate_row_errors(connection, &page).map_err(|error| self.handle_read_error(error));
        }
        Ok(page)
    }

    fn handle_read_error(&self, error: Error) -> Error {
        // The server's statement timeout: raise the size estimate, so that the next query requests fewer rows.
        if matches!(error.sql_code, Some(1969 | 3024)) {
            let row_bytes = self.row_bytes.load(Ordering::Relaxed).max(64);
            self.row_bytes.store((row_bytes * 4).min(CHUNK_BYTES), Ordering::Relaxed);
        }
        error.with_context(format_args!("reading `{}`", self.format_label()))
    }

    fn read_one_key(&self, connection: &mut Connection, sql: &str) -> Result<Option<String>> {
        Ok(self.extract_keys(&connection.read_all(sql, &self.get_key_types())?)?.last().map(str::to_owned))
    }
}
