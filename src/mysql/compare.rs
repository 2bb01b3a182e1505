//! Looks up rows by key and compares them, byte for byte, with the values that would be written.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use hashbrown::HashMap;

use super::schema::Schema;
use super::{CellSource, Connection, Destination, Field, Keyset, Type, quote_name};
use crate::error::{Result, fatal};
use crate::record::{KeyRange, Row, Rows, StringList, ValueRef, ValueType, json, write_key};

/// At every isolation level, a locking read waits for rows whose commit is still in progress.
const SHARED_LOCK: &str = " LOCK IN SHARE MODE";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Comparison {
    Absent,
    Same,
    Different {
        fields: Vec<usize>,
        /// The digest of the stored row.
        version: u64,
    },
}

pub fn compare_rows(
    connection: &mut Connection,
    destination: &Destination,
    cells: &impl CellSource,
    rows: &[u32],
) -> Result<Vec<Comparison>> {
    compare_with(RowReader::new(connection, destination, &destination.fields), cells, rows)
}

/// Like `compare_rows`, for rows that this session wrote, which need no lock.
pub fn compare_written(
    connection: &mut Connection,
    destination: &Destination,
    cells: &impl CellSource,
    rows: &[u32],
) -> Result<Vec<Comparison>> {
    compare_with(RowReader::new(connection, destination, &destination.fields).without_lock(), cells, rows)
}

fn compare_with(reader: RowReader<'_>, cells: &impl CellSource, rows: &[u32]) -> Result<Vec<Comparison>> {
    let destination = reader.destination;
    let mut comparisons = vec![Comparison::Absent; rows.len()];
    find_with(reader, cells, rows, |index, stored| {
        let is_different = |&field: &usize| {
            !is_value_equal(
                &destination.fields[field],
                stored.get_value(destination.key.len() + field),
                cells.cell(rows[index], field),
            )
        };
        let different_fields: Vec<usize> = (0..destination.fields.len()).filter(is_different).collect();
        comparisons[index] = if different_fields.is_empty() {
            Comparison::Same
        } else {
            Comparison::Different { fields: different_fields, version: stored.compute_digest() }
        };
    })?;
    Ok(comparisons)
}

/// Maps each row that differs only in generated columns to the index of the first such field.
pub fn find_generated_mismatches(
    connection: &mut Connection,
    destination: &Destination,
    cells: &impl CellSource,
    rows: &[u32],
    are_all_stored: bool,
) -> Result<BTreeMap<u32, usize>> {
    let first_generated = destination.get_written_fields().len();
    if first_generated == destination.fields.len() || destination.key.is_empty() {
        return Ok(BTreeMap::new());
    }
    // Most rows match, which reading the generated columns alone shows.
    let mut is_match = vec![false; rows.len()];
    find_with(
        RowReader::new(connection, destination, &destination.fields[first_generated..]).without_lock(),
        cells,
        rows,
        |index, stored| {
            let mut fields =
                (first_generated..destination.fields.len()).zip(stored.iter_values().skip(destination.key.len()));
            is_match[index] = fields.all(|(field, stored)| {
                is_value_equal(&destination.fields[field], stored, cells.cell(rows[index], field))
            });
        },
    )?;
    let candidates = Vec::from_iter(rows.iter().zip(is_match).filter(|(_, is_match)| !is_match).map(|(&row, _)| row));
    let find_mismatch = |(&row, comparison)| match comparison {
        Comparison::Different { fields, .. } => {
            fields.first().filter(|field| **field >= first_generated).map(|&index| (row, index))
        }
        Comparison::Absent if are_all_stored => {
            destination.key.iter().find(|field| **field >= first_generated).map(|&index| (row, index))
        }
        _ => None,
    };
    Ok(candidates
        .iter()
        .zip(compare_written(connection, destination, cells, &candidates)?)
        .filter_map(find_mismatch)
        .collect())
}

/// Whether each row's key is in the table.
pub fn check_presence(
    connection: &mut Connection,
    destination: &Destination,
    cells: &impl CellSource,
    rows: &[u32],
) -> Result<Vec<bool>> {
    let mut is_present = vec![false; rows.len()];
    find_rows(connection, destination, cells, rows, &[], |index, _| is_present[index] = true)?;
    Ok(is_present)
}

/// Like `check_presence`, for rows that this session wrote, which need no lock.
pub fn check_written_presence(
    connection: &mut Connection,
    destination: &Destination,
    cells: &impl CellSource,
    rows: &[u32],
) -> Result<Vec<bool>> {
    let mut is_present = vec![false; rows.len()];
    find_with(RowReader::new(connection, destination, &[]).without_lock(), cells, rows, |index, _| {
        is_present[index] = true
    })?;
    Ok(is_present)
}

/// Locks the rows with these keys until the transaction ends. Returns the digest of each that exists.
pub fn lock_rows(
    connection: &mut Connection,
    destination: &Destination,
    cells: &impl CellSource,
    rows: &[u32],
) -> Result<Vec<Option<u64>>> {
    let mut versions = vec![None; rows.len()];
    let reader = RowReader {
        lock_clause: " FOR UPDATE",
        may_read_range: false,
        ..RowReader::new(connection, destination, &destination.fields)
    };
    find_with(reader, cells, rows, |index, stored| versions[index] = Some(stored.compute_digest()))?;
    Ok(versions)
}

/// The digest of `row` as the table would store it. `None` if a value cannot be converted.
pub fn compute_digest(destination: &Destination, cells: &impl CellSource, row: u32) -> Option<u64> {
    let converted =
        destination.fields.iter().enumerate().map(|(index, field)| field.convert_lossless(cells.cell(row, index)).ok());
    Some(hash_values(destination, converted.collect::<Option<Vec<_>>>()?.iter().map(|value| value.as_value_ref())))
}

/// Scans a table that has no key, and visits the digest of each row.
pub fn for_each_digest(
    connection: &mut Connection,
    destination: &Destination,
    mut visit: impl FnMut(u64),
) -> Result<()> {
    let RowReader { select, kinds, .. } = RowReader::new(connection, destination, &destination.fields);
    scan_rows(connection, select, &kinds, |row| visit(hash_values(destination, row.iter_values())))
}

/// Like `for_each_digest`, for a table that was written as `destination` and now has the definition `current`, as after
/// a column was widened. A row that `destination` could not store gives `None`. The scan waits for uncommitted rows.
pub fn for_each_digest_as_written(
    connection: &mut Connection,
    destination: &Destination,
    current: &Schema,
    mut visit: impl FnMut(Option<u64>),
) -> Result<()> {
    let mut expressions = Vec::new();
    let mut kinds = Vec::new();
    let mut fields = Vec::new();
    for Field { column, is_verbatim } in &destination.fields {
        let current_column = current.find_column(&column.name).map_err(|message| fatal!("{message}"))?;
        let name = quote_name(&column.name);
        let raw_charset = column.charset().filter(|_| *is_verbatim && column.is_transcoded());
        expressions.push(match raw_charset {
            Some(charset) => column.format_raw_expression(format!("CONVERT({name} USING {charset})")),
            None => name,
        });
        kinds.push(if raw_charset.is_some() { column.kind() } else { current_column.kind() });
        fields.push(Field {
            column: column.clone(),
            is_verbatim: raw_charset.is_some() || current_column.sql_type == column.sql_type,
        });
    }
    let select = format!("SELECT {} FROM {}{SHARED_LOCK}", expressions.join(", "), quote_name(&destination.table));
    scan_rows(connection, select, &kinds, |row| {
        let values: Option<Vec<_>> =
            fields.iter().zip(row.iter_values()).map(|(field, cell)| field.convert_lossless(cell).ok()).collect();
        visit(values.map(|values| hash_values(destination, values.iter().map(|value| value.as_value_ref()))));
    })
}

fn scan_rows(
    connection: &mut Connection,
    select: String,
    kinds: &[ValueType],
    mut visit: impl FnMut(Row<'_>),
) -> Result<()> {
    let mut sql = Some(select);
    loop {
        let rows = connection.read_stream(sql.take().as_deref(), kinds, 10_000, 4 << 20)?;
        if rows.is_empty() {
            return Ok(());
        }
        rows.iter().for_each(&mut visit);
    }
}

fn hash_values<'c>(destination: &Destination, cells: impl Iterator<Item = ValueRef<'c>>) -> u64 {
    let mut hasher = DefaultHasher::new();
    destination.table.hash(&mut hasher);
    for (field, cell) in destination.fields.iter().zip(cells) {
        // serde_json's hash of a document ignores its formatting.
        let document = is_normalized_json(field).then(|| serde_json::from_slice(cell.bytes).ok());
        match document.flatten() {
            Some::<serde_json::Value>(document) => document.hash(&mut hasher),
            None => (cell.value_type.is_null(), cell.bytes).hash(&mut hasher),
        }
    }
    hasher.finish()
}

/// Each key as the table would store it, and its index in `rows`. A key that cannot be converted is omitted, since the
/// table cannot have it.
pub fn encode_keys(destination: &Destination, cells: &impl CellSource, rows: &[u32]) -> (StringList, Vec<usize>) {
    let mut keys = StringList::default();
    let mut row_indices = Vec::new();
    let mut parts = Vec::new();
    let mut key = String::new();
    for (index, &row) in rows.iter().enumerate() {
        parts.clear();
        key.clear();
        parts.extend(
            destination
                .key
                .iter()
                .filter_map(|&field| destination.fields[field].convert_lossless(cells.cell(row, field)).ok()),
        );
        if parts.len() == destination.key.len()
            && write_key(parts.iter().map(|part| part.as_value_ref()), &mut key).is_ok()
        {
            keys.push(&key);
            row_indices.push(index);
        }
    }
    (keys, row_indices)
}

/// For each of `rows` that is in the table, calls `visit` with its index in `rows` and the stored row: the key columns,
/// then `fields`.
pub fn find_rows(
    connection: &mut Connection,
    destination: &Destination,
    cells: &impl CellSource,
    rows: &[u32],
    fields: &[Field],
    visit: impl FnMut(usize, Row<'_>),
) -> Result<()> {
    find_with(RowReader::new(connection, destination, fields), cells, rows, visit)
}

fn find_with(
    mut reader: RowReader<'_>,
    cells: &impl CellSource,
    rows: &[u32],
    mut visit: impl FnMut(usize, Row<'_>),
) -> Result<()> {
    let destination = reader.destination;
    let (keys, row_indices) = &encode_keys(destination, cells, rows);
    let mut unmatched: Vec<usize> = (0..keys.len()).collect();
    // Visits and removes the `pending` keys that `stored` has. Returns whether `stored` has a row that matched none.
    let mut match_rows = |pending: &mut Vec<usize>, stored: &Rows| {
        let stored_keys = extract_keys(stored, destination.key.len());
        // If the tables are equal, both lists have the same order and the map is never built.
        let mut by_key = None;
        let mut matched = vec![false; stored.len()];
        let mut next_row = 0;
        pending.retain(|&index| {
            let key = keys.get(index);
            let row = Some(next_row).filter(|&row| row < stored.len() && stored_keys.get(row) == key);
            let row = row.or_else(|| {
                by_key.get_or_insert_with(|| stored_keys.iter().zip(0..).collect::<HashMap<_, _>>()).get(key).copied()
            });
            let Some(row) = row else { return true };
            next_row = row + 1;
            matched[row] = true;
            visit(row_indices[index], stored.get_row(row));
            false
        });
        matched.contains(&false)
    };

    // One range query is much cheaper than `IN` lists, unless the range has many other rows.
    if let Some(stored) = reader.read_range(keys)? {
        let has_unmatched_rows = match_rows(&mut unmatched, &stored);
        if !has_unmatched_rows || !reader.keyset.has_text_columns() {
            return Ok(());
        }
    }
    let mut collation_equal_keys = Vec::new();
    for list in unmatched.chunks(Keyset::MAX_IN_LIST_LENGTH) {
        let mut pending = list.to_vec();
        let stored = reader.read_by_keys(list.iter().map(|&index| keys.get(index)))?;
        let mut has_unmatched_rows = match_rows(&mut pending, &stored);
        // If the table compares keys differently from the source, a row that matched one key may equal another too.
        let may_share_row = !destination.in_key_order && reader.keyset.has_text_columns() && pending.len() < list.len();
        if may_share_row && !has_unmatched_rows && !pending.is_empty() {
            has_unmatched_rows = !reader.read_by_keys(pending.iter().map(|&index| keys.get(index)))?.is_empty();
        }
        if has_unmatched_rows {
            collation_equal_keys.append(&mut pending);
        }
    }
    // A returned row equals one of these keys under the collation, but has other bytes. Only the server can tell which,
    // so each key is queried alone.
    for index in collation_equal_keys {
        if let Some(row) = reader.read_by_keys([keys.get(index)].into_iter())?.iter().next() {
            visit(row_indices[index], row);
        }
    }
    Ok(())
}

fn extract_keys(rows: &Rows, key_width: usize) -> StringList {
    let mut keys = StringList::default();
    let mut key = String::new();
    for row in rows.iter() {
        key.clear();
        // A row with an invalid key matches nothing, because no encoded key is a single `%`.
        keys.push(if write_key(row.iter_values().take(key_width), &mut key).is_ok() { &key } else { "%" });
    }
    keys
}

struct RowReader<'a> {
    connection: &'a mut Connection,
    destination: &'a Destination,
    keyset: Keyset,
    select: String,
    kinds: Vec<ValueType>,
    may_read_range: bool,
    lock_clause: &'static str,
}

impl<'a> RowReader<'a> {
    fn new(connection: &'a mut Connection, destination: &'a Destination, fields: &[Field]) -> Self {
        let keyset = destination.to_keyset();
        let mut columns: Vec<String> = keyset.columns.iter().map(|column| quote_name(&column.name)).collect();
        let mut kinds = keyset.get_value_types();
        for Field { column, is_verbatim } in fields {
            columns.push(if *is_verbatim { column.format_raw_select() } else { quote_name(&column.name) });
            kinds.push(column.kind());
        }
        let select = format!("SELECT {} FROM {}", columns.join(", "), quote_name(&destination.table));
        // Without a unique index to reject a duplicate, the read must wait for a commit that is in progress.
        let lock_clause = if destination.key_is_unique { "" } else { SHARED_LOCK };
        Self { connection, destination, keyset, select, kinds, may_read_range: destination.in_key_order, lock_clause }
    }

    /// A session sees its own writes, and two open transactions that lock each other's rows would deadlock.
    fn without_lock(self) -> Self {
        Self { lock_clause: "", ..self }
    }

    /// Reads every row from the first key to the last. `None` unless `keys` are sorted and the range has few other
    /// rows.
    fn read_range(&mut self, keys: &StringList) -> Result<Option<Rows>> {
        let Some(last_key) = keys.last().filter(|_| self.may_read_range && keys.len() > 100) else { return Ok(None) };
        let first_key = keys.get(0);
        let max_rows = 2 * keys.len();
        let after_first = self.keyset.format_range_condition(&KeyRange {
            start_exclusive: Some(first_key.to_owned()),
            end_inclusive: last_key.to_owned(),
        })?;
        let condition = format!("{} OR ({after_first})", self.keyset.format_in_condition([first_key].into_iter())?);
        let order = self.keyset.format_column_names();
        let lock_clause = self.lock_clause;
        let sql = format!("{} WHERE {condition} ORDER BY {order} LIMIT {max_rows}{lock_clause}", self.select);
        let buffer = Rows::with_capacity(self.kinds.len(), keys.len(), 16 * self.kinds.len() * keys.len());
        let page = self.connection.read_page(&sql, &self.kinds, buffer, 32 << 20)?;
        Ok((!page.is_truncated && page.rows.len() < max_rows).then_some(page.rows))
    }

    fn read_by_keys<'k>(&mut self, keys: impl Iterator<Item = &'k str>) -> Result<Rows> {
        let lock_clause = self.lock_clause;
        self.connection.read_all(
            &format!("{} WHERE {}{lock_clause}", self.select, self.keyset.format_in_condition(keys)?),
            &self.kinds,
        )
    }
}

fn is_value_equal(field: &Field, stored: ValueRef<'_>, expected: ValueRef<'_>) -> bool {
    let Ok(expected) = field.convert_lossless(expected) else { return false };
    if stored.value_type.is_null() || expected.value_type.is_null() {
        return stored.value_type.is_null() == expected.value_type.is_null();
    }
    stored.bytes == &*expected.bytes
        || (is_normalized_json(field) && json::is_equal(stored, ValueRef::new(ValueType::Json, &expected.bytes)))
}

/// Whether the server normalizes the field's JSON text.
fn is_normalized_json(Field { column, .. }: &Field) -> bool {
    matches!(column.ty, Type::Json { parsed } if parsed || column.generated)
}
