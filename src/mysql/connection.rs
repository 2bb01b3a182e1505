//! A blocking connection that has a timeout on every call, and reconnects on its next use.
//!
//! A network error discards the connection and any open transaction. Callers must then restart their whole unit of
//! work, and never continue with the next statement.

use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use mysql_async::prelude::Queryable;
use mysql_async::{BinaryProtocol, Conn, IoError, QueryResult, Row};
use mysql_common::proto::codec::error::PacketCodecError;

use super::{Column, Endpoint, decode, quote_name};
use crate::error::{Error, Result, fatal, outage};
use crate::record::{LARGE_ROW_BYTES, Rows, ValueType};
use crate::retry::format_duration;
use crate::runtime::Runtime;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Sets every session variable that affects values, so that none depends on the server's defaults.
const SESSION_SETUP: &str = "SET NAMES utf8mb4, time_zone = '+00:00', autocommit = 1, \
    sql_mode = 'STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO,ALLOW_INVALID_DATES,NO_ENGINE_SUBSTITUTION', \
    sql_select_limit = 18446744073709551615, sql_auto_is_null = 0, sql_safe_updates = 0, sql_big_selects = 1, \
    sql_notes = 1, sql_quote_show_create = 1, max_sort_length = 8192, group_concat_max_len = 1073741824, \
    net_read_timeout = 600, net_write_timeout = 600, wait_timeout = 28800";

/// `COMMIT` neither chains nor disconnects, and uncommitted rows are never read. MariaDB and MySQL have different names
/// for the isolation variable.
const TRANSACTION_SETUP: &str = "SET completion_type = 0 \
    /*M!, tx_isolation = IF(@@tx_isolation LIKE 'READ-UN%', 'REPEATABLE-READ', @@tx_isolation) */ \
    /*!50720, transaction_isolation = \
        IF(@@transaction_isolation LIKE 'READ-UN%', 'REPEATABLE-READ', @@transaction_isolation) */";

const DISABLE_STATEMENT_TIMEOUT: &str =
    "SET @rowferry = 0 /*M!100101, max_statement_time = 0 */ /*!50708, max_execution_time = 0 */";

/// The protocol's own limit.
const MAX_PACKET_BYTES: usize = 1 << 30;

/// A server accepts a statement of this size whatever its `max_allowed_packet`.
const ALWAYS_ACCEPTED_STATEMENT_BYTES: usize = 8 << 10;

/// The size of each packet of `LOAD DATA` input.
const LOAD_PACKET_BYTES: usize = 256 << 10;

/// The counts that the server returned for a statement.
#[derive(Clone, Copy, Debug, Default)]
pub struct ExecuteResult {
    pub affected_rows: u64,
    pub warning_count: u16,
}

pub struct Connection {
    pub endpoint: Endpoint,
    setup: &'static [&'static str],
    /// Setup statements whose errors are ignored, because a server or a proxy may not support them.
    optional_setup: Vec<&'static str>,
    open_connection: Option<OpenConnection>,
    /// Set during `try_without_large_rows`.
    rejects_large_rows: bool,
    /// The last call failed because the driver rejected a large row.
    has_rejected_row: bool,
}

/// `conn` is dropped first and outside the runtime, so that it closes its socket without draining pending results.
struct OpenConnection {
    conn: Conn,
    runtime: Runtime,
    /// The server's `max_allowed_packet`, once it has been queried.
    max_allowed_packet: Option<usize>,
    /// The driver's limit, in both directions. It is fixed on connecting.
    max_packet_bytes: usize,
    /// The driver never shrinks its socket buffers.
    has_large_buffers: bool,
}

impl Connection {
    /// Connects on first use. `setup` runs on every connect.
    pub fn new(endpoint: &Endpoint, setup: &'static [&'static str]) -> Self {
        Self {
            endpoint: endpoint.clone(),
            setup,
            optional_setup: vec![TRANSACTION_SETUP],
            open_connection: None,
            rejects_large_rows: false,
            has_rejected_row: false,
        }
    }

    pub fn read_only(endpoint: &Endpoint) -> Self {
        Self::new(endpoint, &["SET SESSION TRANSACTION READ ONLY"])
    }

    /// For statements such as index builds, whose duration grows with the table. TCP keepalives still detect a dead
    /// server.
    pub fn without_timeout(mut self) -> Self {
        self.endpoint.timeout = Duration::from_secs(30 * 24 * 3600);
        self.without_statement_timeout()
    }

    /// For a full table scan, which the server's statement timeout would abort on every attempt.
    pub fn without_statement_timeout(mut self) -> Self {
        self.optional_setup.push(DISABLE_STATEMENT_TIMEOUT);
        self
    }

    pub fn is_connected(&self) -> bool {
        self.open_connection.is_some()
    }

    /// Drops the connection, which rolls back any transaction.
    pub fn discard(&mut self) {
        self.open_connection = None;
    }

    /// Disconnects if a large row or statement has grown the driver's buffers. No transaction may be open.
    pub fn release_buffers(&mut self) {
        if self.open_connection.as_ref().is_some_and(|open_connection| open_connection.has_large_buffers) {
            self.disconnect();
        }
    }

    /// `None` if `read` met a large row, of which only the header was buffered. It may reconnect, so it is only for
    /// connections that have no session state.
    pub fn try_without_large_rows<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<Option<T>> {
        if self
            .open_connection
            .as_ref()
            .is_some_and(|open_connection| open_connection.max_packet_bytes > LARGE_ROW_BYTES)
        {
            self.disconnect();
        }
        self.rejects_large_rows = true;
        self.has_rejected_row = false;
        let result = read(self);
        self.rejects_large_rows = false;
        if result.is_err() && self.has_rejected_row { Ok(None) } else { result.map(Some) }
    }

    /// Sends `COM_QUIT`, so that the server logs no aborted connection and releases the session's locks at once.
    fn disconnect(&mut self) {
        if let Some(OpenConnection { conn, runtime, .. }) = self.open_connection.take() {
            let _ = self.run_with_timeout(Duration::from_secs(1), &runtime, conn.disconnect());
        }
    }

    fn record_packet_size(&mut self, bytes: usize) {
        if let Some(open_connection) = &mut self.open_connection {
            open_connection.has_large_buffers |= bytes >= LARGE_ROW_BYTES;
        }
    }

    pub fn execute(&mut self, sql: impl AsRef<[u8]>) -> Result<ExecuteResult> {
        self.send(sql.as_ref(), async |conn| {
            conn.query_drop(sql.as_ref()).await?;
            Ok(ExecuteResult { affected_rows: conn.affected_rows(), warning_count: conn.get_warnings() })
        })
    }

    pub fn is_mariadb(&mut self) -> Result<bool> {
        Ok(self.query_value("SELECT VERSION()")?.contains("MariaDB"))
    }

    pub fn get_max_allowed_packet(&mut self) -> Result<usize> {
        if let Some(cached) =
            self.open_connection.as_ref().and_then(|open_connection| open_connection.max_allowed_packet)
        {
            return Ok(cached);
        }
        let packet_bytes = self.query_value("SELECT @@max_allowed_packet")?.parse().unwrap_or(MAX_PACKET_BYTES);
        if let Some(open_connection) = &mut self.open_connection {
            open_connection.max_allowed_packet = Some(packet_bytes);
        }
        Ok(packet_bytes)
    }

    /// `max_allowed_packet` minus the command's overhead.
    pub fn get_max_statement_bytes(&mut self) -> Result<usize> {
        Ok(self.get_max_allowed_packet()?.saturating_sub(8).max(1))
    }

    /// Runs `SET assignment`. Ignores the error if the server lacks the variable, or the user lacks the privilege.
    pub fn set_if_supported(&mut self, assignment: &str) -> Result<()> {
        match self.execute(format!("SET {assignment}")) {
            Err(error) if error.is_outage() => Err(error),
            _ => Ok(()),
        }
    }

    /// Allows a table whose maximum row size exceeds InnoDB's limit, as older servers did by default.
    pub fn allow_wide_rows(&mut self) -> Result<()> {
        self.set_if_supported("innodb_strict_mode = 0")
    }

    /// Runs `ALTER TABLE` with the session configured for index builds.
    pub fn alter_table(&mut self, table: &str, changes: &str) -> Result<()> {
        // With MySQL's default of 1 MiB a build takes about 50% longer. More than 32 MiB gains nothing.
        self.set_if_supported("innodb_ddl_buffer_size = GREATEST(@@innodb_ddl_buffer_size, 32 << 20)")?;
        // MariaDB can be set to refuse every index build, or to copy the table for each.
        self.set_if_supported("alter_algorithm = 'DEFAULT'")?;
        self.allow_wide_rows()?;
        self.execute(format!("ALTER TABLE {} {changes}", quote_name(table))).map(drop)
    }

    /// Runs a `LOAD DATA LOCAL` on `data`, whatever file the server asks for.
    pub fn load_data(&mut self, sql: &str, data: Bytes) -> Result<ExecuteResult> {
        let packet_bytes = LOAD_PACKET_BYTES.min(self.get_max_statement_bytes()?);
        let starts = (0..data.len()).step_by(packet_bytes);
        let packets = starts.map(move |start| Ok(data.slice(start..data.len().min(start + packet_bytes))));
        self.run_on_connection(async |conn| {
            conn.set_infile_handler(async move { Ok(futures_util::stream::iter(packets).boxed()) });
            Ok(())
        })?;
        self.execute(sql)
    }

    /// Reads a small result as text, with the empty string for NULL. `sql` must not contain the user's SQL.
    pub fn query(&mut self, sql: &str) -> Result<Vec<Vec<String>>> {
        let rows: Vec<Row> = self.send(sql.as_bytes(), async |conn| conn.query(sql).await)?;
        Ok(rows.into_iter().map(|row| row.unwrap_raw().into_iter().map(decode::to_text).collect()).collect())
    }

    /// The values of the first column whose name passes `matches_name`, for statements whose columns differ between
    /// servers.
    pub fn query_column(&mut self, sql: &str, matches_name: impl Fn(&str) -> bool) -> Result<Vec<String>> {
        let rows: Vec<Row> = self.send(sql.as_bytes(), async |conn| conn.query(sql).await)?;
        let extract_value = |row: Row| {
            let index = row.columns_ref().iter().position(|column| matches_name(&column.name_str()))?;
            row.unwrap_raw().into_iter().nth(index).map(decode::to_text)
        };
        Ok(rows.into_iter().filter_map(extract_value).collect())
    }

    pub fn query_value(&mut self, sql: &str) -> Result<String> {
        Ok(self.query(sql)?.into_iter().flatten().next().unwrap_or_default())
    }

    /// Reads a result whose columns have the types `kinds`, without loss. The statement is prepared, so that a `;` in
    /// the user's SQL cannot start a second one. Reading stops once the rows reach `max_bytes`, which sets
    /// `is_truncated`.
    pub fn read_page(&mut self, sql: &str, kinds: &[ValueType], rows: Rows, max_bytes: usize) -> Result<ResultPage> {
        match self.read_once(sql, kinds, rows, max_bytes) {
            // The driver's limit remained from `try_without_large_rows`, and its connection has now been dropped.
            Err(_) if self.has_rejected_row && !self.rejects_large_rows => {
                self.read_once(sql, kinds, Rows::new(kinds.len()), max_bytes)
            }
            result => result,
        }
    }

    fn read_once(&mut self, sql: &str, kinds: &[ValueType], mut rows: Rows, max_bytes: usize) -> Result<ResultPage> {
        let mut max_discarded_bytes = 0;
        let outcome = self.send(sql.as_bytes(), async |conn| {
            let statement = conn.prep(sql).await?;
            let mut result = conn.exec_iter(&statement, ()).await?;
            if let Err(error) = check_column_types(result.columns_ref(), kinds) {
                return Ok(ReadOutcome::TypeMismatch(error));
            }
            let mut discardable_bytes = max_bytes;
            let mut is_truncated = false;
            while let Some(row) = result.next().await? {
                if rows.is_empty() || rows.size_bytes() < max_bytes {
                    decode::push_row(&row, kinds, &mut rows);
                    continue;
                }
                is_truncated = true;
                max_discarded_bytes = max_discarded_bytes.max(decode::estimate_row_bytes(&row));
                // Discarding up to `max_bytes` more is cheaper than reconnecting.
                match discardable_bytes.checked_sub(decode::estimate_row_bytes(&row)) {
                    Some(remaining_bytes) => discardable_bytes = remaining_bytes,
                    None => return Ok(ReadOutcome::Undrained(ResultPage { rows, is_truncated, warning_count: 0 })),
                }
            }
            let warning_count = conn.get_warnings();
            conn.close(statement).await?;
            Ok(ReadOutcome::Drained(ResultPage { rows, is_truncated, warning_count }))
        })?;
        if !matches!(outcome, ReadOutcome::Drained(_)) {
            self.discard();
        }
        let page = match outcome {
            ReadOutcome::Drained(page) | ReadOutcome::Undrained(page) => page,
            ReadOutcome::TypeMismatch(error) => return Err(error),
        };
        self.record_packet_size(max_discarded_bytes.max(page.rows.get_max_row_bytes()));
        Ok(page)
    }

    /// Reads the next rows of a streamed result. `sql`, if given, starts a new one.
    pub fn read_stream(
        &mut self,
        sql: Option<&str>,
        kinds: &[ValueType],
        max_rows: usize,
        max_bytes: usize,
    ) -> Result<Rows> {
        let rows = self.send(sql.unwrap_or_default().as_bytes(), async |conn| {
            if let Some(sql) = sql {
                let statement = conn.prep(sql).await?;
                conn.exec_iter(&statement, ()).await?;
            }
            let mut result = QueryResult::<BinaryProtocol>::new(conn);
            let mut rows = Rows::new(kinds.len());
            if let Err(error) = check_column_types(result.columns_ref(), kinds) {
                return Ok(Err(error));
            }
            while rows.len() < max_rows
                && rows.size_bytes() < max_bytes
                && let Some(row) = result.next().await?
            {
                decode::push_row(&row, kinds, &mut rows);
            }
            Ok(Ok(rows))
        })?;
        rows.inspect_err(|_| self.discard())
    }

    /// The first column of the result of `sql`, named `name`. The statement is prepared but not executed.
    pub fn describe_column(&mut self, sql: &str, name: &str) -> Result<Column> {
        let sql_type = self.send(sql.as_bytes(), async |conn| {
            let statement = conn.prep(sql).await?;
            let sql_type = statement.columns().first().map(decode::to_sql_type);
            conn.close(statement).await.map(|()| sql_type)
        })?;
        Ok(Column::new(name, &sql_type.unwrap_or_default()))
    }

    pub fn read_all(&mut self, sql: &str, kinds: &[ValueType]) -> Result<Rows> {
        Ok(self.read_page(sql, kinds, Rows::new(kinds.len()), usize::MAX)?.rows)
    }

    /// Runs `action`, which sends `sql`. The length is checked first: a server disconnects after a statement that is
    /// too long, which would look like an outage on every attempt.
    fn send<T>(&mut self, sql: &[u8], action: impl AsyncFnOnce(&mut Conn) -> mysql_async::Result<T>) -> Result<T> {
        self.has_rejected_row = false;
        if sql.len() <= ALWAYS_ACCEPTED_STATEMENT_BYTES || sql.len() <= self.get_max_statement_bytes()? {
            // With the command byte, the packet would exceed the driver's limit.
            if self
                .open_connection
                .as_ref()
                .is_some_and(|open_connection| sql.len() >= open_connection.max_packet_bytes)
            {
                self.disconnect();
                self.open_connection = Some(self.connect(MAX_PACKET_BYTES)?);
            }
            self.record_packet_size(sql.len());
            return self.run_on_connection(action);
        }
        let role = &self.endpoint.role;
        let address = self.endpoint.address();
        let length = sql.len();
        Err(fatal!(
            "the {role} at {address}: a statement of {length} bytes is over its max_allowed_packet; \
             raise that, and run again"
        ))
    }

    fn run_on_connection<T>(&mut self, action: impl AsyncFnOnce(&mut Conn) -> mysql_async::Result<T>) -> Result<T> {
        let mut open_connection = match self.open_connection.take() {
            Some(open_connection) => open_connection,
            None => self.connect(if self.rejects_large_rows { LARGE_ROW_BYTES } else { MAX_PACKET_BYTES })?,
        };
        let mut has_rejected_row = false;
        let future = async {
            action(&mut open_connection.conn).await.inspect_err(|error| has_rejected_row = is_packet_too_large(error))
        };
        let result = self.run_with_timeout(self.endpoint.timeout, &open_connection.runtime, future);
        self.has_rejected_row = has_rejected_row;
        let is_reusable = result.as_ref().err().is_none_or(|error| error.sql_code.is_some() && !error.is_outage());
        if is_reusable {
            self.open_connection = Some(open_connection);
        }
        result
    }

    fn connect(&self, max_packet_bytes: usize) -> Result<OpenConnection> {
        let runtime = Runtime::new()?;
        let conn = self.run_with_timeout(CONNECT_TIMEOUT.min(self.endpoint.timeout), &runtime, async {
            let mut conn = Conn::new(self.endpoint.build_driver_options(max_packet_bytes)).await?;
            conn.query_drop([&[SESSION_SETUP], self.setup].concat().join("; ")).await?;
            match conn.query_drop(self.optional_setup.join("; ")).await {
                Ok(()) | Err(mysql_async::Error::Server(_)) => Ok(conn),
                Err(error) => Err(error),
            }
        })?;
        Ok(OpenConnection { conn, runtime, max_allowed_packet: None, max_packet_bytes, has_large_buffers: false })
    }

    fn run_with_timeout<T>(
        &self,
        timeout: Duration,
        runtime: &Runtime,
        future: impl Future<Output = mysql_async::Result<T>>,
    ) -> Result<T> {
        let Endpoint { role, .. } = &self.endpoint;
        runtime
            .block_on_with_timeout(timeout, future)
            .ok_or_else(|| {
                outage!("the {role} at {}: no answer in {}", self.endpoint.address(), format_duration(timeout))
            })?
            .map_err(|error| self.endpoint.classify_error(error))
    }
}

fn is_packet_too_large(error: &mysql_async::Error) -> bool {
    let mysql_async::Error::Io(IoError::Io(error)) = error else { return false };
    matches!(error.get_ref().and_then(|cause| cause.downcast_ref()), Some(PacketCodecError::PacketTooLarge))
}

/// A column that was altered after planning would be decoded as its old type, into other values.
fn check_column_types(columns: &[mysql_async::Column], kinds: &[ValueType]) -> Result<()> {
    match columns.iter().zip(kinds).find(|(column, kind)| !decode::is_of_kind(column, **kind)) {
        None => Ok(()),
        Some((column, kind)) => Err(fatal!(
            "the type of column `{}` changed during this command: expected {kind:?} values, and the server sent {}. \
             No row of that result was used; run the command again to use the new definition",
            column.name_str(),
            decode::to_sql_type(column)
        )),
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.disconnect();
    }
}

/// Only `Drained` leaves the connection ready for another statement.
enum ReadOutcome {
    Drained(ResultPage),
    Undrained(ResultPage),
    TypeMismatch(Error),
}

pub struct ResultPage {
    pub rows: Rows,
    /// The result had more rows than these.
    pub is_truncated: bool,
    pub warning_count: u16,
}
