//! Whole-table operations on the target: lists the tables that the job writes, and counts and digests their rows.

use std::collections::{BTreeMap, BTreeSet};

use super::column_mapping::ChunkCells;
use super::route::{Route, TableRef};
use super::{MysqlTarget, catalog};
use crate::config::DatabaseConfig;
use crate::error::Result;
use crate::ledger::Ledger;
use crate::mysql::schema::Schema;
use crate::mysql::{self, Column, Connection, Keyset, TargetTable};
use crate::record::{Batch, MultisetDigest, ValueType};
use crate::targets::{RowCount, TableSummary};

/// Maps each fixed table and each known shard to the indices of its routes. Names that the server treats as equal are
/// merged under the first one.
pub fn list_target_tables(target: &MysqlTarget, ledger: &Ledger) -> Result<BTreeMap<TableRef, BTreeSet<usize>>> {
    catalog::load_destinations(target, ledger)?;
    let mut tables = BTreeMap::new();
    let fixed_tables =
        target.routes.iter().enumerate().filter_map(|(index, route)| Some((index, route.fixed_table.clone()?)));
    for (route_index, table_ref) in fixed_tables.chain(target.destinations.list_destinations()) {
        let normalized = target.normalize_table_ref(table_ref.server, &table_ref.table);
        let (_, route_indices) = tables.entry(normalized).or_insert((table_ref, BTreeSet::new()));
        route_indices.insert(route_index);
    }
    Ok(tables.into_values().collect())
}

/// Summarizes each existing table that only `selected_routes` write.
pub fn summarize_tables(target: &MysqlTarget, ledger: &Ledger, selected_routes: &[usize]) -> Result<Vec<TableSummary>> {
    let mut connections = target.create_connections();
    let mut summaries = Vec::new();
    for (table_ref, route_indices) in list_target_tables(target, ledger)? {
        if !route_indices.iter().all(|index| selected_routes.contains(index)) {
            continue;
        }
        let connection = &mut connections[table_ref.server];
        let Some(schema) = Schema::find(connection, &table_ref.table)? else { continue };
        let keys: Vec<_> =
            route_indices.iter().map(|&index| find_source_key_columns(&target.routes[index], &schema)).collect();
        let is_common_key = keys.iter().all(|key| *key == keys[0]);
        let columns = if is_common_key { keys[0].clone().unwrap_or_default() } else { Vec::new() };
        let table = TargetTable {
            key_is_unique: schema.is_key(&columns),
            keyset: Keyset { columns },
            ..select_own_rows(target, &table_ref, &route_indices)
        };
        let (row_count, key_checksum) = table.count_with_checksum(connection)?.unwrap_or_default();
        let mut destinations = Vec::new();
        for &route_index in &route_indices {
            destinations.extend(target.register_tables(route_index, [&table_ref].into_iter())?);
        }
        summaries.push(TableSummary {
            name: target.format_table_name(&table_ref),
            row_count,
            key_checksum,
            destinations,
            is_routed: route_indices.iter().any(|&index| target.routes[index].fixed_table.is_none()),
            source_table_indices: route_indices.into_iter().collect(),
            mysql_table: Some(table),
        });
    }
    Ok(summaries)
}

pub fn count_rows(target: &MysqlTarget, ledger: &Ledger) -> Result<Vec<RowCount>> {
    let create_connection =
        |server: &DatabaseConfig| Connection::read_only(&server.endpoint).without_statement_timeout();
    let mut connections = Vec::from_iter(target.settings.servers.iter().map(create_connection));
    let mut row_counts = Vec::new();
    for (table_ref, route_indices) in list_target_tables(target, ledger)? {
        let table = select_own_rows(target, &table_ref, &route_indices);
        let row_count = table.count_rows(&mut connections[table_ref.server])?.unwrap_or(0);
        row_counts.push(RowCount { source_table_indices: route_indices.into_iter().collect(), row_count });
    }
    Ok(row_counts)
}

/// Selects the rows that match the `target_where` of any of `route_indices`. A route without one owns every row.
fn select_own_rows(target: &MysqlTarget, table_ref: &TableRef, route_indices: &BTreeSet<usize>) -> TargetTable {
    // The line breaks terminate a trailing SQL comment in the condition.
    let get_condition = |&index: &usize| {
        target.routes[index].config.target_condition.as_ref().map(|sql| format!("(\n{}\n)", sql.value))
    };
    let conditions: Option<BTreeSet<String>> = route_indices.iter().map(get_condition).collect();
    let condition = conditions.map(|conditions| format!("({})", Vec::from_iter(conditions).join(" OR ")));
    TargetTable { condition, ..target.build_target_table(table_ref) }
}

/// Fails if a `target_where` is not a valid condition on its table. Missing tables are skipped.
pub fn validate_conditions(target: &MysqlTarget) -> Result<()> {
    let mut connections = target.create_connections();
    for (index, route) in target.routes.iter().enumerate() {
        let (Some(condition), Some(table_ref)) = (&route.config.target_condition, &route.fixed_table) else { continue };
        match select_own_rows(target, table_ref, &[index].into()).validate_condition(&mut connections[table_ref.server])
        {
            Err(error) if error.sql_code == Some(mysql::code::NO_SUCH_TABLE) => {}
            Err(error) if !error.is_outage() => {
                return Err(condition.location.error(format!("in `{}`: {error}", table_ref.table)));
            }
            result => result?,
        }
    }
    Ok(())
}

/// The columns of `schema` that store the source key, if their text form can be used to look up the source row.
fn find_source_key_columns(route: &Route, schema: &Schema) -> Option<Vec<Column>> {
    let has_portable_text = |column: &Column| !matches!(column.kind(), ValueType::Binary | ValueType::Float);
    let find_column = |(output_index, source): (usize, &Column)| {
        let column = schema.find_column(&route.output_columns[output_index].name).ok()?;
        let is_compatible = column.kind() == source.kind() || (has_portable_text(column) && has_portable_text(source));
        is_compatible.then(|| column.clone())
    };
    route.find_key_columns()?.into_iter().zip(&route.key).map(find_column).collect()
}

/// Adds each record of `batch` to `multiset`, as the target would store it.
pub fn digest_batch(target: &MysqlTarget, batch: &Batch, multiset: &mut MultisetDigest) -> Result<()> {
    let load_mapping = |route_index, table_ref: &TableRef| {
        let mut connection = Connection::read_only(target.get_endpoint(table_ref.server));
        catalog::find_mapping(target, &mut connection, route_index, table_ref)
    };
    let Some(mapping) = target.destinations.get_or_load_mapping(batch.destination_index, load_mapping)? else {
        multiset.add_unmatched_rows(batch.len());
        return Ok(());
    };
    let cells = ChunkCells { mapping: &mapping, chunk: &batch.chunk };
    for &row_index in &batch.row_indices {
        match mysql::compute_digest(&mapping.destination, &cells, row_index) {
            Some(digest) => multiset.add_row(digest),
            None => multiset.add_unmatched_rows(1),
        }
    }
    Ok(())
}

pub fn digest_stored_rows(target: &MysqlTarget, ledger: &Ledger, route_index: usize) -> Result<MultisetDigest> {
    let mut connections = target.create_connections();
    let mut multiset = MultisetDigest::default();
    for (table_ref, route_indices) in list_target_tables(target, ledger)? {
        let connection = &mut connections[table_ref.server];
        if route_indices.contains(&route_index)
            && let Some(mapping) = catalog::find_mapping(target, connection, route_index, &table_ref)?
        {
            mysql::for_each_digest(connection, &mapping.destination, |digest| multiset.add_row(digest))?;
        }
    }
    Ok(multiset)
}
