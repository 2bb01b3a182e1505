//! Identifies by digest the rows that an interrupted run wrote for records whose source rows have since changed.

use std::hash::Hash;

use super::MysqlTarget;
use super::column_mapping::{ChunkCells, ColumnMapping};
use super::locate::{find_destination_mapping, get_destinations};
use crate::error::Result;
use crate::mysql::{self, CellSource, Connection, Field, Keyset, Type, quote_name};
use crate::record::{Batch, SentDigests, StringList, ValueRef};

/// Longer values are hashed separately, so that the digest buffer stays small.
const MAX_BUFFERED_VALUE_LENGTH: usize = 4096;

/// Target rows whose digests show that this job wrote them.
#[derive(Default)]
pub struct OwnRows {
    /// Indices of their records in the chunk, in ascending order.
    pub row_indices: Vec<u32>,
    /// Their keys in the target, in no particular order.
    pub keys: StringList,
}

/// Digests the written columns in the form in which the table would return them. A record with a value that cannot be
/// converted is never written, so its digest is irrelevant.
pub fn compute_digests(mapping: &ColumnMapping, batch: &Batch) -> Vec<u32> {
    let cells = ChunkCells { mapping, chunk: &batch.chunk };
    let mut buffer = Vec::new();
    let compute_digest = |&row_index: &u32| {
        buffer.clear();
        for (field_index, field) in mapping.destination.get_written_fields().iter().enumerate() {
            let value = cells.cell(row_index, field_index);
            if field.is_verbatim {
                append_value(field, value, &mut buffer);
            } else {
                append_value(field, field.convert_lossless(value).unwrap_or_default().as_value_ref(), &mut buffer);
            }
        }
        crc32fast::hash(&buffer)
    };
    batch.row_indices.iter().map(compute_digest).collect()
}

fn append_value(field: &Field, value: ValueRef<'_>, buffer: &mut Vec<u8>) {
    let is_normalized_json = !field.is_verbatim && field.column.ty == Type::Json { parsed: true };
    if is_normalized_json && let Ok(document) = serde_json::from_slice::<serde_json::Value>(value.bytes) {
        let mut hasher = crc32fast::Hasher::new();
        document.hash(&mut hasher);
        buffer.extend(hasher.finalize().to_le_bytes());
        return;
    }
    let length = if value.value_type.is_null() { u32::MAX } else { value.bytes.len() as u32 };
    buffer.extend(length.to_le_bytes());
    if value.bytes.len() <= MAX_BUFFERED_VALUE_LENGTH {
        buffer.extend_from_slice(value.bytes);
    } else {
        buffer.extend(crc32fast::hash(value.bytes).to_le_bytes());
    }
}

/// Looks up `row_indices` by key, and returns the rows whose digest is in `sent_digests`.
pub fn find_own_rows(
    connection: &mut Connection,
    mapping: &ColumnMapping,
    batch: &Batch,
    row_indices: &[u32],
    sent_digests: &SentDigests,
) -> Result<OwnRows> {
    let destination = &mapping.destination;
    let key_length = destination.key.len();
    let cells = ChunkCells { mapping, chunk: &batch.chunk };
    let mut own_rows = OwnRows::default();
    let mut buffer = Vec::new();
    mysql::find_rows(
        connection,
        destination,
        &cells,
        row_indices,
        destination.get_written_fields(),
        |position, row| {
            buffer.clear();
            for (field, value) in destination.get_written_fields().iter().zip(row.iter_values().skip(key_length)) {
                append_value(field, value, &mut buffer);
            }
            let row_index = row_indices[position];
            let was_sent = sent_digests.contains(batch.chunk.slots[row_index as usize], crc32fast::hash(&buffer));
            if was_sent && own_rows.keys.push_key(row.iter_values().take(key_length)).is_ok() {
                own_rows.row_indices.push(row_index);
            }
        },
    )?;
    own_rows.row_indices.sort_unstable();
    Ok(own_rows)
}

/// Calls `visit` with the batch's own rows in each destination of its route except `batch.destination`. `connections`
/// is indexed by server.
pub fn visit_other_destinations(
    target: &MysqlTarget,
    connections: &mut [&mut Connection],
    batch: &Batch,
    sent_digests: &SentDigests,
    mut visit: impl FnMut(&mut Connection, &ColumnMapping, OwnRows) -> Result<()>,
) -> Result<()> {
    for destination in get_destinations(target, batch.chunk.table_index)? {
        let connection = &mut *connections[target.destinations.get_table_ref(destination).server];
        if destination != batch.destination_index
            && let Some(mapping) = find_destination_mapping(target, connection, destination)?
        {
            let own_rows = find_own_rows(connection, &mapping, batch, &batch.row_indices, sent_digests)?;
            visit(connection, &mapping, own_rows)?;
        }
    }
    Ok(())
}

pub fn delete_rows(connection: &mut Connection, mapping: &ColumnMapping, keys: &StringList) -> Result<()> {
    let table = quote_name(&mapping.destination.table);
    let keyset = mapping.destination.to_keyset();
    for keys in Vec::from_iter(keys.iter()).chunks(Keyset::MAX_IN_LIST_LENGTH) {
        let result = connection
            .execute(format!("DELETE FROM {table} WHERE {}", keyset.format_in_condition(keys.iter().copied())?));
        result
            .map_err(|error| error.with_context(format_args!("deleting rows whose shard has changed from {table}")))?;
    }
    Ok(())
}
