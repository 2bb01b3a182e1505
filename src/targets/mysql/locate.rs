//! Finds records by key alone. The ledger does not store a record's shard, so every shard is searched.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use super::column_mapping::{ChunkCells, ColumnMapping};
use super::{MysqlTarget, catalog};
use crate::error::Result;
use crate::mysql::{self, CellSource, Connection};
use crate::record::{Batch, Chunk};
use crate::targets::{Addressing, BatchResponse, RecordOutcome};

/// With more shards than this, reading the rows to route them is cheaper than searching every shard.
const MAX_SEARCHED_SHARD_COUNT: usize = 32;

pub fn get_addressing(target: &MysqlTarget, route_index: usize) -> Result<Addressing> {
    let route = &target.routes[route_index];
    let mut connections = target.create_connections();
    let destinations = get_destinations(target, route_index)?;
    let key_columns = route.find_key_columns().unwrap_or_default();
    let mut needs_row = destinations.len() > MAX_SEARCHED_SHARD_COUNT;
    for destination in destinations {
        let connection = &mut connections[target.destinations.get_table_ref(destination).server];
        let Some(mapping) = find_destination_mapping(target, connection, destination)? else { continue };
        for column in mapping.destination.to_keyset().columns {
            match route.output_columns.iter().position(|output| column.is_named(&output.name)) {
                Some(index) if key_columns.contains(&index) => {}
                Some(index) if route.output_columns[index].depends_only_on_key => needs_row = true,
                _ => return Ok(Addressing::ByRow),
            }
        }
    }
    Ok(if needs_row { Addressing::ByStableValue } else { Addressing::ByKey })
}

/// Whether the record can be looked up without its source row, from its key and the values derived from the key.
pub fn can_find_without_row(target: &MysqlTarget, chunk: &Chunk, row_index: u32) -> Result<bool> {
    if get_addressing(target, chunk.table_index)? == Addressing::ByRow {
        return Ok(false);
    }
    for destination in get_destinations(target, chunk.table_index)? {
        let Some(mapping) = target.destinations.get_or_load_mapping(destination, |_, _| Ok(None))? else { continue };
        let cells = ChunkCells { mapping: &mapping, chunk };
        if mapping.destination.key.iter().any(|&field| cells.cell(row_index, field).value_type.is_null()) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// The destination ids of the tables that the route has written, or else of its fixed table.
pub fn get_destinations(target: &MysqlTarget, route_index: usize) -> Result<Vec<u32>> {
    let mut table_refs = target.destinations.list_route_tables(route_index);
    if table_refs.is_empty()
        && let Some(table_ref) = &target.routes[route_index].fixed_table
    {
        table_refs.push(table_ref.clone());
    }
    target.register_tables(route_index, table_refs.iter())
}

/// Returns `None` if the table does not exist.
pub fn find_destination_mapping(
    target: &MysqlTarget,
    connection: &mut Connection,
    destination: u32,
) -> Result<Option<Arc<ColumnMapping>>> {
    target.destinations.get_or_load_mapping(destination, |route_index, table_ref| {
        catalog::find_mapping(target, connection, route_index, table_ref)
    })
}

/// `connections` is indexed by server.
pub fn locate_records(
    target: &MysqlTarget,
    connections: &mut [&mut Connection],
    batch: &Batch,
) -> Result<BatchResponse> {
    let mut destinations = get_destinations(target, batch.chunk.table_index)?;
    destinations.sort_by_key(|destination| *destination != batch.destination_index);
    let mut response = BatchResponse::default();
    let mut remaining_rows = batch.row_indices.clone();
    for destination in destinations {
        if remaining_rows.is_empty() {
            break;
        }
        let table_ref = target.destinations.get_table_ref(destination);
        let connection = &mut *connections[table_ref.server];
        let Some(mapping) = find_destination_mapping(target, connection, destination)? else { continue };
        let table_hash = BuildHasherDefault::<DefaultHasher>::default()
            .hash_one(target.normalize_table_ref(table_ref.server, &table_ref.table));
        let cells = ChunkCells { mapping: &mapping, chunk: &batch.chunk };
        let mut row_ids = vec![None; remaining_rows.len()];
        mysql::find_rows(connection, &mapping.destination, &cells, &remaining_rows, &[], |index, key| {
            row_ids[index] = Some(key.compute_digest() ^ table_hash);
        })?;
        let mut row_ids = row_ids.into_iter();
        remaining_rows.retain(|&row_index| {
            let Some(row_id) = row_ids.next().flatten() else { return true };
            response.add_outcome(row_index, RecordOutcome::Same, None);
            response.row_ids.push((row_index, row_id));
            false
        });
    }
    for row_index in remaining_rows {
        response.add_outcome(row_index, RecordOutcome::Absent, None);
    }
    Ok(response)
}
