//! Detects that a table was altered after its values were validated against its columns.
//!
//! A server rounds a value to a changed type with no warning. A transaction keeps its metadata lock from its first
//! write until it ends, so a definition that is read after the write is the one that the rows were stored under.

use std::sync::atomic::Ordering;

use super::planned_definition::{Baseline, PlannedDefinition};
use super::row_sample::{MIN_CHANGED_ROW_COUNT, RowSample};
use super::schema::{self, Schema};
use super::{CellSource, Column, Connection, Destination, Type, code, compare, quote_name};
use crate::error::{Error, Result, fatal};

const MAX_SAMPLE_ROW_COUNT: usize = 8;
/// The sample is read again before each commit.
const MAX_SAMPLE_ROW_BYTES: usize = 4096;

impl PlannedDefinition {
    /// Fails if the table no longer stores the fields of `destination` as planned. Usually it needs one `SHOW CREATE TABLE`.
    pub(super) fn check(&self, connection: &mut Connection, destination: &Destination) -> Result<()> {
        let has_statement = self.baseline.lock().as_ref().is_some_and(|baseline| !baseline.statement.is_empty());
        if has_statement {
            let statement = schema::split_auto_increment(&schema::show_create_table(connection, &destination.table)?).0;
            if self.baseline.lock().as_ref().is_some_and(|baseline| baseline.statement == statement) {
                return Ok(());
            }
        }
        // The next statement on a missing table reports that.
        let Some(current) = Schema::find(connection, &destination.table)? else { return Ok(()) };
        let mut baseline = self.baseline.lock();
        if let Some(change) = baseline.as_ref().and_then(|planned| find_change(&planned.columns, &current, destination))
        {
            return Err(build_error(connection, destination, &change));
        }
        *baseline = Some(Baseline::new(&current));
        Ok(())
    }

    /// Fails if a column has lost the values of earlier commits. Returns a sample of `stored_rows` if there is none
    /// yet, for [`set_sample`](Self::set_sample) once they are committed.
    pub(super) fn check_sample(
        &self,
        connection: &mut Connection,
        destination: &Destination,
        cells: &impl CellSource,
        stored_rows: &[u32],
    ) -> Result<Option<RowSample>> {
        match self.sample.get() {
            Some(_) => self.check_for_lost_values(connection, destination).map(|()| None),
            None => read_sample(connection, destination, cells, stored_rows),
        }
    }

    /// Checks a table after its last write, since an ALTER also converts the rows that are stored.
    pub fn check_after_load(&self, connection: &mut Connection, destination: &Destination) -> Result<()> {
        match self.check(connection, destination).and_then(|()| self.check_for_lost_values(connection, destination)) {
            Err(error) if error.sql_code == Some(code::NO_SUCH_TABLE) => Ok(()),
            checked => checked,
        }
    }

    fn check_for_lost_values(&self, connection: &mut Connection, destination: &Destination) -> Result<()> {
        let Some(sample) = self.sample.get() else { return Ok(()) };
        let reset_field = sample.find_reset_field(connection)?;
        let Some(field) = reset_field.filter(|_| !self.is_sample_stale.load(Ordering::SeqCst)) else { return Ok(()) };
        let name = &destination.fields[field].column.name;
        let change = format!("column `{name}` has lost its values, as if it was dropped and added again");
        Err(build_error(connection, destination, &change))
    }
}

/// `None` if too few of `stored_rows` can be read cheaply.
fn read_sample(
    connection: &mut Connection,
    destination: &Destination,
    cells: &impl CellSource,
    stored_rows: &[u32],
) -> Result<Option<RowSample>> {
    let get_size = |row: u32| {
        (0..destination.get_written_fields().len()).map(|field| cells.cell(row, field).bytes.len()).sum::<usize>()
    };
    let spread_rows = stored_rows.iter().copied().step_by(stored_rows.len().div_ceil(MAX_SAMPLE_ROW_COUNT).max(1));
    let rows = Vec::from_iter(spread_rows.filter(|&row| get_size(row) <= MAX_SAMPLE_ROW_BYTES));
    if destination.key.is_empty() || !destination.key_is_unique || rows.len() < MIN_CHANGED_ROW_COUNT {
        return Ok(None);
    }
    let keyset = destination.to_keyset();
    let (keys, _) = compare::encode_keys(destination, cells, &rows);
    let format_checksum = |name: &str| format!("CRC32(CAST({} AS BINARY))", quote_name(name));
    let columns =
        Vec::from_iter(destination.get_written_fields().iter().map(|field| format_checksum(&field.column.name)))
            .join(", ");
    let table = quote_name(&destination.table);
    let condition = keyset.format_in_condition(keys.iter())?;
    let select = format!("SELECT {columns} FROM {table} WHERE {condition} ORDER BY {}", keyset.format_column_names());
    Ok(Some(RowSample { checksums: connection.query(&select)?, select }))
}

fn build_error(connection: &Connection, destination: &Destination, change: &str) -> Error {
    fatal!(
        "table `{}` at {} was altered during the run: {change}. Restore its definition, or keep the new one, and run \
         again; then use `rowferry verify JOB --repair` for stored rows that the change affected",
        destination.table,
        connection.endpoint.address()
    )
}

/// Describes the first change that can affect written values. Indexes, comments and defaults cannot.
fn find_change(planned: &[Column], current: &Schema, destination: &Destination) -> Option<String> {
    let is_field = |column: &&Column| destination.fields.iter().any(|field| field.column.is_named(&column.name));
    for planned in planned.iter().filter(is_field) {
        let name = &planned.name;
        let planned_type = describe_column(planned);
        let Ok(current) = current.find_column(name) else {
            return Some(format!("column `{name}` was {planned_type} and no longer exists"));
        };
        if !stores_same_values(planned, current) {
            return Some(format!("column `{name}` was {planned_type} and is now {}", describe_column(current)));
        }
    }
    let mut columns_by_position = planned.iter().filter(is_field).zip(current.columns.iter().filter(is_field));
    if let Some((moved, _)) = columns_by_position.find(|(planned, current)| !current.is_named(&planned.name)) {
        return Some(format!("column `{}` has another position, as if it was dropped and added again", moved.name));
    }
    if let Some(required) = current.columns.iter().find(|column| column.requires_value() && !is_field(column)) {
        return Some(format!("column `{}` now needs a value, and the job gives it none", required.name));
    }
    if destination.transactional && !current.is_transactional() {
        return Some(format!("its engine is now {}, which cannot roll back", current.table_info.engine));
    }
    None
}

fn stores_same_values(planned: &Column, current: &Column) -> bool {
    let has_same_type = match planned.ty {
        Type::Opaque | Type::UuidOrInet => planned.sql_type == current.sql_type,
        _ => planned.ty == current.ty,
    };
    has_same_type
        && planned.collation == current.collation
        && planned.generated == current.generated
        && (current.nullable || !planned.nullable)
}

fn describe_column(column: &Column) -> String {
    let generated = if column.generated { " GENERATED" } else { "" };
    let nullability = if column.nullable { "" } else { " NOT NULL" };
    format!("{}{generated}{nullability}", column.format_definition())
}
