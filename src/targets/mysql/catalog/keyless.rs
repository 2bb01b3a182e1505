//! Tracks by digest which rows of a target table the job wrote, for source tables that have no key.
//!
//! Invariant: the digest of a row is in the ledger before the row is written. A stored row with no recorded digest
//! is therefore foreign, and a table is truncated only if it has no foreign row. The digests use the standard library's
//! hasher; if another build changes its algorithm, a restart fails and deletes nothing.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::TargetTableState;
use crate::error::{Error, Result, fatal};
use crate::ledger::Ledger;
use crate::mysql::schema::Schema;
use crate::mysql::{
    self, Column, Connection, Destination, DigestMultiset, Field, RowError, TriggerDetector, WriteError, WriteMode,
    Writer, code, quote_name,
};
use crate::record::Batch;
use crate::targets::mysql::MysqlTarget;
use crate::targets::mysql::column_mapping::{ChunkCells, ColumnMapping};
use crate::targets::mysql::route::TableRef;

/// Bounds the memory of a comparison to 48 MB. A table with more rows is compared in several scans.
const MAX_DIGESTS_PER_SCAN: usize = 4_000_000;

/// Stored as an `Option` in the ledger's metadata. A table's entries are numbered from 0 and end at the first `None`.
#[derive(Serialize, Deserialize)]
struct BatchDigests {
    columns: Vec<WrittenColumn>,
    digests: Vec<[u8; 8]>,
}

/// A column's definition at the time of the write. The user may widen the column before a `retry`.
#[derive(Serialize, Deserialize)]
struct WrittenColumn {
    name: String,
    sql_type: String,
    collation: Option<String>,
    verbatim: bool,
}

#[derive(Default)]
struct Comparison {
    stored_count: u64,
    /// Rows in the table that have no digest in the ledger.
    foreign_count: u64,
    /// Digests in the ledger that have no row in the table.
    missing_count: usize,
}

/// Writes a batch as [`Writer::write`] does. If the table has no key, records the batch's digests first.
pub fn write_batch(
    target: &MysqlTarget,
    ledger: &Ledger,
    writer: &mut Writer,
    mode: WriteMode<'_>,
    mapping: &ColumnMapping,
    batch: &Batch,
) -> Result<Vec<(u32, RowError)>, WriteError> {
    let cells = ChunkCells { mapping, chunk: &batch.chunk };
    if !mapping.destination.key.is_empty() {
        return writer.write(mode, &mapping.destination, &cells, &batch.row_indices);
    }
    let table_ref = target.destinations.get_table_ref(batch.destination_index);
    let written = mapping.destination.without_generated_fields();
    let build_digests = |excluded_rows: &BTreeSet<u32>| {
        let rows = batch.row_indices.iter().filter(|row| !excluded_rows.contains(row));
        let digests =
            rows.filter_map(|&row| mysql::compute_digest(&written, &cells, row)).map(u64::to_le_bytes).collect();
        Some(BatchDigests { columns: written.fields.iter().map(WrittenColumn::new).collect(), digests })
    };
    let metadata_key = append_digests(target, ledger, &table_ref, &build_digests(&BTreeSet::new()))
        .map_err(|error| WriteError { error, in_doubt: false })?;
    let result = writer.write(mode, &mapping.destination, &cells, &batch.row_indices);
    let unwritten_rows: BTreeSet<u32> = match &result {
        Ok(row_errors) => row_errors.iter().map(|(row, _)| *row).collect(),
        Err(failure) if failure.in_doubt => BTreeSet::new(),
        Err(_) => batch.row_indices.iter().copied().collect(),
    };
    if !unwritten_rows.is_empty() {
        ledger
            .set_metadata(&metadata_key, &build_digests(&unwritten_rows))
            .map_err(|error| WriteError { error, in_doubt: true })?;
    }
    result
}

/// Returns the metadata key. The lock is held across the commit, so that a kill leaves no gap in the numbers.
fn append_digests(
    target: &MysqlTarget,
    ledger: &Ledger,
    table_ref: &TableRef,
    digests: &Option<BatchDigests>,
) -> Result<String> {
    let mut batch_counts = target.keyless_batch_counts.lock();
    let batch_count = batch_counts.entry(table_ref.clone()).or_default();
    let metadata_key = get_metadata_key(target, table_ref, *batch_count);
    ledger.set_metadata(&metadata_key, digests)?;
    *batch_count += 1;
    Ok(metadata_key)
}

/// Truncates the tables of a keyless route. Fails first if one of them is a non-empty view or has a foreign row.
pub fn truncate_for_restart(target: &MysqlTarget, ledger: &Ledger, route_index: usize) -> Result<()> {
    let label = &target.routes[route_index].label;
    let mut connections = target.create_connections();
    let states = TargetTableState::load_all(target, ledger)?
        .into_iter()
        .filter(|(_, state)| state.source_tables.contains(label));
    let table_refs = Vec::from_iter(states.map(|(table_ref, _)| table_ref));
    let mut existing_tables = Vec::new();
    for table_ref in &table_refs {
        if let Some(schema) = Schema::find(&mut connections[table_ref.server], &table_ref.table)? {
            existing_tables.push((table_ref, schema));
        }
    }
    for (table_ref, _) in existing_tables.iter().filter(|(_, schema)| schema.table_info.is_view) {
        let connection = &mut connections[table_ref.server];
        if count_rows(connection, &table_ref.table)? > 0 {
            target.build_target_table(table_ref).check_not_view(connection)?;
        }
    }
    for (server, connection) in connections.iter_mut().enumerate() {
        let on_server = existing_tables.iter().filter(|(table_ref, _)| table_ref.server == server);
        lock_tables(connection, on_server.map(|(table_ref, _)| table_ref.table.as_str()))?;
    }
    let mut row_counts = Vec::new();
    for (table_ref, schema) in &existing_tables {
        let comparison = compare_with_ledger(target, ledger, &mut connections[table_ref.server], table_ref, schema)?;
        if comparison.foreign_count > 0 {
            return Err(build_foreign_rows_error(target, label, table_ref, comparison.foreign_count));
        }
        row_counts.push(comparison.stored_count);
    }
    for ((table_ref, _), row_count) in
        existing_tables.into_iter().zip(row_counts).filter(|(_, row_count)| *row_count > 0)
    {
        let connection = &mut connections[table_ref.server];
        // Without the LOCK TABLES privilege, rows may have been inserted since the comparison.
        let current_count = count_rows(connection, &table_ref.table)?;
        if current_count > row_count {
            return Err(build_foreign_rows_error(target, label, table_ref, current_count - row_count));
        }
        target.build_target_table(table_ref).truncate(connection)?;
    }
    drop(connections);
    table_refs.iter().try_for_each(|table_ref| clear_digests(target, ledger, table_ref))
}

/// Compares each keyless table that may have a trigger with the recorded digests. Runs once per copy of the table.
pub fn check_for_altered_rows(target: &MysqlTarget, ledger: &Ledger) -> Result<()> {
    let labels =
        BTreeSet::from_iter(target.routes.iter().filter(|route| route.key.is_empty()).map(|route| &route.label));
    let mut states = TargetTableState::load_all(target, ledger)?;
    states.retain(|(_, state)| state.source_tables.iter().any(|label| labels.contains(label)));
    target.for_each_parallel(states, |connections, (table_ref, _)| {
        let connection = &mut connections[table_ref.server];
        let checked_flag_key = get_checked_flag_key(target, &table_ref);
        if ledger.get_metadata(&checked_flag_key)? == Some(true) {
            return Ok(());
        }
        let may_have_trigger = TriggerDetector::new(connection)?.is_hidden(&table_ref.table)
            || mysql::has_visible_trigger(connection, &table_ref.table)?;
        if may_have_trigger && let Some(schema) = Schema::find(connection, &table_ref.table)? {
            let Comparison { missing_count, .. } =
                compare_with_ledger(target, ledger, connection, &table_ref, &schema)?;
            if missing_count > 0 {
                return Err(fatal!(
                    "`{}` lacks {missing_count} of the rows that were written to it, so a trigger or another client \
                     altered them. Disable the trigger, use `rowferry reset JOB --target`, and run again",
                    target.format_table_name(&table_ref)
                ));
            }
        }
        ledger.set_metadata(&checked_flag_key, &true)
    })
}

fn build_foreign_rows_error(target: &MysqlTarget, label: &str, table_ref: &TableRef, foreign_count: u64) -> Error {
    fatal!(
        "`{label}` has no key and must be copied again from its start, but the ledger has no record of writing \
         {foreign_count} of the rows in `{}`, so none was deleted. Save the rows that must stay, empty that table, \
         and run again",
        target.format_table_name(table_ref)
    )
}

/// Write-locks `names` until the connection closes. Does nothing if the user lacks the LOCK TABLES privilege.
fn lock_tables<'a>(connection: &mut Connection, names: impl Iterator<Item = &'a str>) -> Result<()> {
    let locks = Vec::from_iter(names.map(|name| format!("{} WRITE", quote_name(name))));
    if locks.is_empty() {
        return Ok(());
    }
    match connection.execute(format!("LOCK TABLES {}", locks.join(", "))) {
        Err(error) if error.sql_code.is_some_and(|code| code::DENIED.contains(&code)) => Ok(()),
        result => result.map(drop),
    }
}

/// The shared lock makes the query wait for uncommitted rows.
fn count_rows(connection: &mut Connection, table: &str) -> Result<u64> {
    let count = connection.query_value(&format!("SELECT COUNT(*) FROM {} LOCK IN SHARE MODE", quote_name(table)))?;
    count.parse().map_err(|_| fatal!("counting the rows of `{table}` returned {count:?}; run again"))
}

fn compare_with_ledger(
    target: &MysqlTarget,
    ledger: &Ledger,
    connection: &mut Connection,
    table_ref: &TableRef,
    current_schema: &Schema,
) -> Result<Comparison> {
    let mut columns = Vec::new();
    let mut digest_count = 0;
    for_each_batch(target, ledger, table_ref, |batch| {
        digest_count += batch.digests.len();
        columns = batch.columns;
    })?;
    if digest_count == 0 || columns.iter().any(|column| current_schema.find_column(&column.name).is_err()) {
        let stored_count = count_rows(connection, &table_ref.table)?;
        return Ok(Comparison { stored_count, foreign_count: stored_count, missing_count: digest_count });
    }
    let written = Destination {
        table: table_ref.table.clone(),
        fields: columns.into_iter().map(WrittenColumn::into_field).collect(),
        ..Destination::default()
    };
    let scan_count = digest_count.div_ceil(MAX_DIGESTS_PER_SCAN) as u64;
    let mut comparison = Comparison::default();
    for scan in 0..scan_count {
        let is_in_scan = |digest: &u64| digest % scan_count == scan;
        let mut digests = Vec::new();
        for_each_batch(target, ledger, table_ref, |batch| {
            digests.extend(batch.digests.into_iter().map(u64::from_le_bytes).filter(is_in_scan));
        })?;
        let mut recorded = DigestMultiset::new(digests);
        mysql::for_each_digest_as_written(connection, &written, current_schema, |digest| {
            if digest.as_ref().map_or(scan == 0, is_in_scan) {
                comparison.stored_count += 1;
                comparison.foreign_count += u64::from(!digest.is_some_and(|digest| recorded.remove(digest)));
            }
        })?;
        comparison.missing_count += recorded.get_remaining_count();
    }
    Ok(comparison)
}

/// Returns the number of recorded batches.
fn for_each_batch(
    target: &MysqlTarget,
    ledger: &Ledger,
    table_ref: &TableRef,
    mut visit: impl FnMut(BatchDigests),
) -> Result<u32> {
    let mut batch_count = 0;
    while let Some(Some(batch)) = ledger.get_metadata(&get_metadata_key(target, table_ref, batch_count))? {
        visit(batch);
        batch_count += 1;
    }
    Ok(batch_count)
}

/// Clears the entries in reverse order, so that a kill leaves no gap in the numbers.
fn clear_digests(target: &MysqlTarget, ledger: &Ledger, table_ref: &TableRef) -> Result<()> {
    ledger.set_metadata(&get_checked_flag_key(target, table_ref), &false)?;
    for number in (0..for_each_batch(target, ledger, table_ref, drop)?).rev() {
        ledger.set_metadata(&get_metadata_key(target, table_ref, number), &None::<BatchDigests>)?;
    }
    target.keyless_batch_counts.lock().remove(table_ref);
    Ok(())
}

fn get_metadata_key(target: &MysqlTarget, table_ref: &TableRef, number: u32) -> String {
    format!("mysql digests {number} {}/{}", target.settings.servers[table_ref.server].name, table_ref.table)
}

fn get_checked_flag_key(target: &MysqlTarget, table_ref: &TableRef) -> String {
    format!("mysql digests checked {}/{}", target.settings.servers[table_ref.server].name, table_ref.table)
}

impl WrittenColumn {
    fn new(Field { column, is_verbatim }: &Field) -> Self {
        let Column { name, sql_type, collation, .. } = column.clone();
        Self { name, sql_type, collation, verbatim: *is_verbatim }
    }

    fn into_field(self) -> Field {
        let column = Column { collation: self.collation, ..Column::new(&self.name, &self.sql_type) };
        Field { column, is_verbatim: self.verbatim }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ledger::assert_layout;

    #[test]
    fn batch_digests_keep_their_serialized_layout() {
        let column = WrittenColumn {
            name: "name".into(),
            sql_type: "type".into(),
            collation: Some("collation".into()),
            verbatim: true,
        };
        let batch = BatchDigests { columns: vec![column], digests: vec![[7; 8]] };
        assert_layout(&batch, &(vec![("name", "type", Some("collation"), true)], vec![[7u8; 8]]));
    }
}
