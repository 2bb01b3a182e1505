//! The bulk writer: `LOAD DATA LOCAL` from memory if the server allows it, and multi-row `INSERT` otherwise.
//!
//! Both run in a transaction and turn errors into warnings. A transaction is committed only if each of its rows was
//! stored unchanged or skipped entirely. Otherwise it is rolled back, and its rows are split until the invalid ones are
//! isolated. Before each commit the table's definition is checked, and the rows are read back if a trigger may have
//! altered them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::compare::{self, Comparison};
use super::connection::ExecuteResult;
use super::encode::{self, Syntax};
use super::{CellSource, Connection, Destination, Endpoint, TriggerDetector, code, read_back};
use crate::error::{Error, Result};
use crate::record::{Cause, RecordError};

/// Without foreign key checks, table order and circular references do not matter. Orphans are counted afterwards.
const SETUP: &[&str] = &["SET foreign_key_checks = 0, net_read_timeout = 20, net_write_timeout = 20"];

/// `wait_timeout = 20` makes the server release the row locks 20 s after a client hangs or fails in a transaction.
const BEGIN: &str = "SET wait_timeout = 20; START TRANSACTION";
const COMMIT: &str = "COMMIT; SET wait_timeout = 28800";
const ROLLBACK: &str = "ROLLBACK; SET wait_timeout = 28800";

/// Longer statements are no faster.
const MAX_INSERT_BYTES: usize = 1 << 20;

/// The average value size above which `INSERT` is faster: `LOAD DATA` costs the server less per value, but three times
/// as much per byte.
const LARGE_VALUE_BYTES: usize = 256;

/// Errors that are about one row's values, and not about the statement, the table or the server.
const ROW_ERRORS: &[u16] = &[
    1048, 1062, 1118, 1264, 1265, 1292, 1365, 1366, 1367, 1406, 1411, 1416, 1526, 1586, 1644, 1690, 3037, 3140, 3141,
    3144, 3157, 3616, 3617, 3643, 3751, 3752, 3819, 3903, 3904, 3905, 3906, 3907, 4025, 4078,
];
/// Warnings about the statement: deprecated, or unsafe for statement-based replication.
const HARMLESS_WARNINGS: &[u16] = &[1287, 1592, 1681];
/// A column is unknown, lacks a default, or is generated. Only an altered table causes these.
const COLUMN_ERRORS: &[u16] = &[1054, 1364, 1906, 3105];
const LOAD_DISABLED_ERRORS: &[u16] = &[1148, 3948, 4166];
/// The code given to a warning that the server counted but did not list.
const UNLISTED_WARNING: u16 = 0;

#[derive(Clone, Debug)]
pub enum RowError {
    /// The table has a row with the same key, or with the same value in a unique index.
    Duplicate(String),
    Rejected(RecordError),
}

pub struct WriteError {
    pub error: Error,
    /// Some rows may have been committed.
    pub in_doubt: bool,
}

pub struct Writer {
    pub connection: Connection,
    capabilities: Option<ServerCapabilities>,
    /// After one duplicate more are likely, and looking up the keys first is cheaper than rolling back.
    expects_duplicates: bool,
}

#[derive(Clone)]
struct ServerCapabilities {
    triggers: Arc<TriggerDetector>,
    allows_load: bool,
    max_statement_bytes: usize,
}

struct Warning {
    code: u16,
    message: String,
}

#[derive(Clone, Copy)]
pub enum WriteMode<'a> {
    Insert,
    /// Overwrites the rows with these keys in place, so that no delete cascades.
    Update,
    /// Like `Update`, but only if the stored row still has the digest that the callback returns for it.
    Replace(&'a dyn Fn(u32) -> u64),
}

impl WriteMode<'_> {
    fn is_insert(self) -> bool {
        matches!(self, Self::Insert)
    }
}

impl Writer {
    pub fn new(endpoint: &Endpoint) -> Self {
        Self { connection: Connection::new(endpoint, SETUP), capabilities: None, expects_duplicates: false }
    }

    /// Returns the rows that were not written. All others are committed.
    pub fn write(
        &mut self,
        mode: WriteMode<'_>,
        destination: &Destination,
        cells: &impl CellSource,
        rows: &[u32],
    ) -> Result<Vec<(u32, RowError)>, WriteError> {
        let capabilities = self.get_capabilities().map_err(|error| WriteError { error, in_doubt: false })?;
        let mut operation = WriteOperation {
            writer: self,
            capabilities,
            mode,
            destination,
            cells,
            pending_groups: Vec::new(),
            row_errors: Vec::new(),
            may_have_committed: false,
        };
        match operation.run(rows.to_vec()) {
            Ok(()) => Ok(operation.row_errors),
            Err(error) => {
                let in_doubt = operation.may_have_committed;
                self.connection.discard();
                Err(WriteError { error, in_doubt })
            }
        }
    }

    fn get_capabilities(&mut self) -> Result<ServerCapabilities> {
        if let Some(capabilities) = self.capabilities.clone().filter(|_| self.connection.is_connected()) {
            return Ok(capabilities);
        }
        let allows_load = self.connection.query_value("SELECT @@local_infile")? == "1";
        let max_statement_bytes = self.connection.get_max_statement_bytes()?;
        // With every warning listed, fewer retries isolate the invalid rows. MySQL lets only privileged users set this.
        self.connection.set_if_supported("max_error_count = 65535")?;
        let triggers = Arc::new(TriggerDetector::new(&mut self.connection)?);
        Ok(self.capabilities.insert(ServerCapabilities { triggers, allows_load, max_statement_bytes }).clone())
    }
}

/// The state of one call of `Writer::write`.
struct WriteOperation<'a, C> {
    writer: &'a mut Writer,
    capabilities: ServerCapabilities,
    mode: WriteMode<'a>,
    destination: &'a Destination,
    cells: &'a C,
    /// A stack of the rows that are still to be written.
    pending_groups: Vec<RowGroup>,
    row_errors: Vec<(u32, RowError)>,
    may_have_committed: bool,
}

/// Rows that are attempted in one transaction.
struct RowGroup {
    rows: Vec<u32>,
    /// A lookup has shown that the table has none of their keys.
    are_keys_absent: bool,
}

impl<C: CellSource> WriteOperation<'_, C> {
    fn run(&mut self, rows: Vec<u32>) -> Result<()> {
        if !self.mode.is_insert() {
            self.destination.definition.invalidate_sample();
        }
        if self.destination.transactional {
            return self.write_groups(rows);
        }
        // Nothing can be rolled back, so the checks surround the whole batch.
        self.check_definition()?;
        self.write_groups(rows.clone())?;
        self.check_definition()?;
        let failed_rows = BTreeSet::from_iter(self.row_errors.iter().map(|(row, _)| *row));
        let stored_rows = Vec::from_iter(rows.into_iter().filter(|row| !failed_rows.contains(row)));
        for (row, RecordError { cause, message }) in self.find_altered_rows(&stored_rows)? {
            let message = format!("{message}. The table cannot roll back, so delete the altered row first");
            self.row_errors.push((row, RowError::Rejected(RecordError::new(cause, message))));
        }
        Ok(())
    }

    fn push_group(&mut self, rows: Vec<u32>, are_keys_absent: bool) {
        self.pending_groups.push(RowGroup { rows, are_keys_absent });
    }

    fn check_definition(&mut self) -> Result<()> {
        self.destination.definition.check(&mut self.writer.connection, self.destination)
    }

    fn find_altered_rows(&mut self, stored_rows: &[u32]) -> Result<BTreeMap<u32, RecordError>> {
        let connection = &mut self.writer.connection;
        if stored_rows.is_empty() || !self.capabilities.triggers.may_fire(connection, self.destination)? {
            return Ok(BTreeMap::new());
        }
        read_back::find_altered_rows(connection, self.destination, self.cells, stored_rows)
    }

    fn write_groups(&mut self, rows: Vec<u32>) -> Result<()> {
        let needs_lookup =
            self.writer.expects_duplicates || !self.destination.key_is_unique || !self.destination.transactional;
        if needs_lookup && self.can_look_up_keys() {
            self.reject_duplicates(rows)?;
        } else {
            self.push_group(rows, false);
        }
        while let Some(RowGroup { rows, are_keys_absent }) = self.pending_groups.pop() {
            self.write_group(rows, are_keys_absent)?;
        }
        self.writer.expects_duplicates =
            self.row_errors.iter().any(|(_, row_error)| matches!(row_error, RowError::Duplicate(_)));
        Ok(())
    }

    fn can_look_up_keys(&self) -> bool {
        self.mode.is_insert() && !self.destination.key.is_empty()
    }

    /// Partitions `rows` into those whose key is in the table, and the others.
    fn partition_by_presence(&mut self, rows: &[u32]) -> Result<(Vec<u32>, Vec<u32>)> {
        let mut present =
            compare::check_presence(&mut self.writer.connection, self.destination, self.cells, rows)?.into_iter();
        Ok(rows.iter().partition(|_| present.next() == Some(true)))
    }

    /// Reports the rows whose key is in the table as duplicates, and queues the others.
    fn reject_duplicates(&mut self, rows: Vec<u32>) -> Result<()> {
        let (present, absent_rows) = self.partition_by_presence(&rows)?;
        let duplicate = RowError::Duplicate(format!("`{}` has another row with this key", self.destination.table));
        self.row_errors.extend(present.iter().map(|&row| (row, duplicate.clone())));
        self.push_group(absent_rows, true);
        Ok(())
    }

    /// Writes `rows` in one transaction, or rolls it back and queues smaller groups.
    fn write_group(&mut self, rows: Vec<u32>, are_keys_absent: bool) -> Result<()> {
        let uses_load_data = self.capabilities.allows_load
            && self.mode.is_insert()
            && self.destination.transactional
            && !self.has_large_values(&rows);
        let (rows, bytes) =
            self.encode_rows(if uses_load_data { Syntax::Load } else { Syntax::Values }, rows, are_keys_absent);
        if rows.is_empty() {
            return Ok(());
        }
        self.writer.connection.execute(BEGIN)?;
        if self.reject_changed_rows(&rows)? {
            return self.writer.connection.execute(ROLLBACK).map(drop);
        }
        let connection = &mut self.writer.connection;
        self.may_have_committed |= !self.destination.transactional;
        let result = if uses_load_data {
            connection.load_data(&encode::format_load_statement(self.destination), bytes.into())
        } else {
            connection.execute(bytes)
        };
        let (affected_rows, warnings) = match result {
            Ok(result) => (result.affected_rows, self.read_warnings(result)?),
            Err(error) if uses_load_data && error.sql_code.is_some_and(|code| LOAD_DISABLED_ERRORS.contains(&code)) => {
                self.capabilities.allows_load = false;
                self.writer.capabilities = Some(self.capabilities.clone());
                self.push_group(rows, are_keys_absent);
                return Ok(());
            }
            Err(Error { sql_code: Some(code), message, .. }) if ROW_ERRORS.contains(&code) => {
                self.check_definition()?;
                self.writer.connection.execute(ROLLBACK)?;
                let message = message.split_once(": ").map_or(&*message, |(_server, cause)| cause).to_owned();
                return self.isolate_error(rows, are_keys_absent, &Warning { code, message });
            }
            Err(error) if error.sql_code.is_some_and(|code| COLUMN_ERRORS.contains(&code)) => {
                self.check_definition()?;
                return Err(error);
            }
            Err(error) => return Err(error),
        };
        if !self.destination.transactional {
            return self.commit();
        }
        self.check_definition()?;
        // The server counts an updated row as two affected rows.
        let expected = rows.len() as u64 * if self.mode.is_insert() { 1 } else { 2 };
        let is_clean = warnings.is_empty() && affected_rows == expected;
        if self.reject_generated_mismatches(&rows, is_clean)? {
            return self.writer.connection.execute(ROLLBACK).map(drop);
        }
        let skipped_rows = match is_clean {
            true => Some(Vec::new()),
            false => self.find_skipped_rows(&rows, are_keys_absent, affected_rows, &warnings)?,
        };
        let Some(skipped_rows) = skipped_rows else {
            self.writer.connection.execute(ROLLBACK)?;
            return self.isolate_warnings(rows, are_keys_absent, &warnings);
        };
        let skipped_set = BTreeSet::from_iter(&skipped_rows);
        let stored_rows = Vec::from_iter(rows.iter().copied().filter(|row| !skipped_set.contains(row)));
        if self.reject_altered_rows(&rows, &stored_rows, are_keys_absent)? {
            return self.writer.connection.execute(ROLLBACK).map(drop);
        }
        for (row, warning) in skipped_rows.into_iter().zip(warnings) {
            match warning.code {
                UNLISTED_WARNING => self.push_group(vec![row], false),
                _ => self.row_errors.push((row, warning.to_row_error())),
            }
        }
        let definition = &self.destination.definition;
        let sample =
            definition.check_sample(&mut self.writer.connection, self.destination, self.cells, &stored_rows)?;
        self.commit()?;
        if let Some(sample) = sample {
            self.destination.definition.set_sample(sample);
        }
        Ok(())
    }

    fn commit(&mut self) -> Result<()> {
        self.may_have_committed = true;
        self.writer.connection.execute(COMMIT).map(drop)
    }

    /// Rejects each stored row that a trigger altered. If there is one, queues the others again and returns true.
    fn reject_altered_rows(&mut self, rows: &[u32], stored_rows: &[u32], are_keys_absent: bool) -> Result<bool> {
        let altered_rows = self.find_altered_rows(stored_rows)?;
        if altered_rows.is_empty() {
            return Ok(false);
        }
        self.push_group(rows.iter().copied().filter(|row| !altered_rows.contains_key(row)).collect(), are_keys_absent);
        self.row_errors.extend(altered_rows.into_iter().map(|(row, reason)| (row, RowError::Rejected(reason))));
        Ok(true)
    }

    /// Whether `INSERT` is faster for `rows`, and each row is certain to fit one statement.
    fn has_large_values(&self, rows: &[u32]) -> bool {
        let field_count = self.destination.get_written_fields().len();
        let get_row_bytes =
            |&row: &u32| (0..field_count).map(|field| self.cells.cell(row, field).bytes.len()).sum::<usize>();
        let sample = &rows[..rows.len().min(16)];
        sample.iter().map(get_row_bytes).sum::<usize>() > LARGE_VALUE_BYTES * field_count * sample.len()
            && rows.iter().all(|row| get_row_bytes(row) < self.capabilities.max_statement_bytes / 4)
    }

    /// Locks the rows to be replaced, and rejects each that has changed. If there is one, queues the others again and
    /// returns true.
    fn reject_changed_rows(&mut self, rows: &[u32]) -> Result<bool> {
        let WriteMode::Replace(expected) = self.mode else { return Ok(false) };
        let mut versions =
            compare::lock_rows(&mut self.writer.connection, self.destination, self.cells, rows)?.into_iter();
        let (unchanged, changed): (Vec<u32>, Vec<u32>) =
            rows.iter().partition(|&&row| versions.next() == Some(Some(expected(row))));
        let row_error =
            RowError::Rejected(RecordError::new(Cause::Conflict, "the row has changed since it was compared"));
        self.row_errors.extend(changed.iter().map(|&row| (row, row_error.clone())));
        if !changed.is_empty() {
            self.push_group(unchanged, false);
        }
        Ok(!changed.is_empty())
    }

    /// Rejects each row for which the server generated another value. If there is one, queues the others again and
    /// returns true.
    fn reject_generated_mismatches(&mut self, rows: &[u32], are_all_stored: bool) -> Result<bool> {
        let mismatches = compare::find_generated_mismatches(
            &mut self.writer.connection,
            self.destination,
            self.cells,
            rows,
            are_all_stored,
        )?;
        for (&row, &field) in &mismatches {
            let name = &self.destination.fields[field].column.name;
            let message = format!(
                "the target generates another value for `{name}`; `drop` it to accept that, or make it a plain column there"
            );
            self.row_errors.push((row, RowError::Rejected(RecordError::new(Cause::InvalidValue, message))));
        }
        if !mismatches.is_empty() {
            self.push_group(rows.iter().copied().filter(|row| !mismatches.contains_key(row)).collect(), false);
        }
        Ok(!mismatches.is_empty())
    }

    /// Encodes as many rows as fit one statement, and returns them with the bytes. Rejects the rows that cannot be
    /// converted, and queues the remainder.
    fn encode_rows(&mut self, syntax: Syntax, rows: Vec<u32>, are_keys_absent: bool) -> (Vec<u32>, Vec<u8>) {
        let (prefix, suffix) = match (syntax, self.mode) {
            (Syntax::Load, _) => (String::new(), String::new()),
            (_, WriteMode::Update | WriteMode::Replace(_)) => {
                (encode::format_insert_prefix(self.destination, ""), encode::format_update_clause(self.destination))
            }
            // Without rollback, an invalid row must raise an error instead of being stored in a changed form.
            _ => {
                let modifier = if self.destination.transactional { "IGNORE" } else { "" };
                (encode::format_insert_prefix(self.destination, modifier), String::new())
            }
        };
        let max_bytes = if syntax == Syntax::Load {
            usize::MAX
        } else {
            self.capabilities.max_statement_bytes.saturating_sub(suffix.len())
        };
        let preferred_bytes = match syntax {
            Syntax::Load => usize::MAX,
            // One row per statement: after an error, there is no key to find out which rows were stored.
            Syntax::Values if !self.destination.transactional && !self.can_look_up_keys() => 0,
            Syntax::Values => MAX_INSERT_BYTES.min(max_bytes),
        };
        let mut encoded_rows = Vec::with_capacity(rows.len());
        let mut output = prefix.into_bytes();
        for (index, &row) in rows.iter().enumerate() {
            let start = output.len();
            if syntax == Syntax::Values && !encoded_rows.is_empty() {
                output.push(b',');
            }
            let error =
                match encode::write_row(syntax, self.destination.get_written_fields(), self.cells, row, &mut output) {
                    Err(reason) => reason,
                    Ok(()) if output.len() > preferred_bytes && !encoded_rows.is_empty() => {
                        output.truncate(start);
                        self.push_group(rows[index..].to_vec(), are_keys_absent);
                        break;
                    }
                    Ok(()) if output.len() > max_bytes => RecordError::new(
                        Cause::TooLarge,
                        format!("the row takes {} bytes; raise the target's max_allowed_packet", output.len()),
                    ),
                    Ok(()) => {
                        encoded_rows.push(row);
                        continue;
                    }
                };
            output.truncate(start);
            self.row_errors.push((row, RowError::Rejected(error)));
        }
        output.extend_from_slice(suffix.as_bytes());
        (encoded_rows, output)
    }

    /// The statement's warnings, except `HARMLESS_WARNINGS`.
    fn read_warnings(&mut self, result: ExecuteResult) -> Result<Vec<Warning>> {
        if result.warning_count == 0 {
            return Ok(Vec::new());
        }
        let warning_rows = self
            .writer
            .connection
            .query("SHOW WARNINGS")?
            .into_iter()
            .filter_map(|row| <[String; 3]>::try_from(row).ok());
        let mut warnings: Vec<_> = warning_rows
            .map(|[_, code, message]| Warning { code: code.parse().unwrap_or(UNLISTED_WARNING), message })
            .collect();
        let count = warnings.len().max(result.warning_count.into());
        warnings.resize_with(count, || Warning {
            code: UNLISTED_WARNING,
            message: "the server skipped the row".to_owned(),
        });
        warnings.retain(|warning| !HARMLESS_WARNINGS.contains(&warning.code));
        Ok(warnings)
    }

    /// The row of each warning, if every warning is for a row that was skipped entirely, so that the others can be
    /// committed.
    fn find_skipped_rows(
        &mut self,
        rows: &[u32],
        are_keys_absent: bool,
        affected_rows: u64,
        warnings: &[Warning],
    ) -> Result<Option<Vec<u32>>> {
        let is_skip =
            |warning: &Warning| matches!(warning.code, UNLISTED_WARNING | code::DUPLICATE_ENTRY | 1526 | 3819 | 4025);
        let do_counts_match =
            affected_rows + warnings.len() as u64 == rows.len() as u64 && warnings.len() < u16::MAX.into();
        if !(are_keys_absent && do_counts_match && warnings.iter().all(is_skip)) {
            return Ok(None);
        }
        let presence =
            compare::check_written_presence(&mut self.writer.connection, self.destination, self.cells, rows)?;
        let skipped_rows = rows.iter().zip(presence).filter(|(_, is_present)| !is_present).map(|(&row, _)| row);
        Ok(Some(Vec::from_iter(skipped_rows)).filter(|skipped_rows| skipped_rows.len() == warnings.len()))
    }

    /// After a rollback, rejects the rows that `warnings` identify with certainty, or queues smaller groups.
    fn isolate_warnings(&mut self, rows: Vec<u32>, are_keys_absent: bool, warnings: &[Warning]) -> Result<()> {
        let mut warning_by_index = BTreeMap::new();
        for warning in warnings {
            let reported_index =
                if rows.len() == 1 { Some(0) } else { warning.parse_row_index().filter(|index| *index < rows.len()) };
            if let Some(index) = reported_index {
                warning_by_index.entry(index).or_insert(warning);
            }
        }
        if warning_by_index.len() == rows.len() {
            self.row_errors
                .extend(rows.into_iter().zip(warning_by_index.values().map(|warning| warning.to_row_error())));
        } else if !warning_by_index.is_empty() {
            // The reported rows are retried separately, so that a wrong row number cannot fail a valid row.
            let mut indices = 0..;
            let (reported_rows, other_rows) =
                rows.iter().partition(|_| indices.next().is_some_and(|index| warning_by_index.contains_key(&index)));
            self.push_group(reported_rows, are_keys_absent);
            self.push_group(other_rows, are_keys_absent);
        } else if let [row] = rows[..] {
            self.check_unchanged_row(row)?;
        } else if self.can_look_up_keys() && !are_keys_absent {
            self.reject_duplicates(rows)?;
        } else {
            self.bisect(rows);
        }
        Ok(())
    }

    /// Handles a single row that affected nothing and raised no warning. That is an error unless it is already stored.
    fn check_unchanged_row(&mut self, row: u32) -> Result<()> {
        let comparison = match self.mode {
            WriteMode::Update | WriteMode::Replace(_) => {
                compare::compare_rows(&mut self.writer.connection, self.destination, self.cells, &[row])?.pop()
            }
            WriteMode::Insert => None,
        };
        if comparison != Some(Comparison::Same) {
            let message = "the server skipped the row: it conflicts with another row, or was deleted concurrently";
            self.row_errors.push((row, RowError::Rejected(RecordError::new(Cause::Conflict, message))));
        }
        Ok(())
    }

    fn isolate_error(&mut self, rows: Vec<u32>, are_keys_absent: bool, error: &Warning) -> Result<()> {
        if let [row] = rows[..] {
            self.row_errors.push((row, error.to_row_error()));
        } else if self.destination.transactional {
            self.bisect(rows);
        } else {
            // The statement stopped at its first invalid row, and the rows before it remain stored.
            let (_, unstored_rows) = self.partition_by_presence(&rows)?;
            let stored_count = rows.iter().take_while(|row| unstored_rows.first() != Some(row)).count();
            let (failed_row, rest) = rows[stored_count..].split_at((rows.len() - stored_count).min(1));
            self.push_group(rest.to_vec(), are_keys_absent);
            self.push_group(failed_row.to_vec(), are_keys_absent);
        }
        Ok(())
    }

    fn bisect(&mut self, mut rows: Vec<u32>) {
        let second_half = rows.split_off(rows.len() / 2);
        self.push_group(second_half, false);
        self.push_group(rows, false);
    }
}

impl Warning {
    /// The zero-based index of the row that the message names.
    fn parse_row_index(&self) -> Option<usize> {
        self.message.rsplit_once(" at row ")?.1.parse::<usize>().ok()?.checked_sub(1)
    }

    fn to_row_error(&self) -> RowError {
        let message = self.message.rsplit_once(" at row ").map_or(&*self.message, |(message, _)| message);
        let cause = match self.code {
            code::DUPLICATE_ENTRY | 1586 => return RowError::Duplicate(message.to_owned()),
            1048 | 1263 => Cause::Null,
            1406 => Cause::TooLong,
            1264 | 1690 => Cause::OutOfRange,
            1265 | 1292 | 1300 | 1366 | 1367 | 1416 | 1977 | 3140 => Cause::InvalidValue,
            3819 | 4025 => Cause::CheckConstraint,
            other => Cause::Mysql(other),
        };
        RowError::Rejected(RecordError::new(cause, message))
    }
}
