//! Reads rows back after they are written, to find those that a trigger altered.

use std::collections::BTreeMap;

use super::compare::{self, Comparison};
use super::{CellSource, Connection, Destination, DigestMultiset, quote_name};
use crate::error::Result;
use crate::record::{Cause, RecordError};

/// Without a key each read-back scans the table, so a larger table is compared once, when its copy is complete.
const MAX_SCANNED_ROWS: usize = 200_000;

/// Each of `rows` whose stored values differ from those written. The server must have reported all `rows` as stored.
pub fn find_altered_rows(
    connection: &mut Connection,
    destination: &Destination,
    cells: &impl CellSource,
    rows: &[u32],
) -> Result<BTreeMap<u32, RecordError>> {
    let build_reason = |altered_part: &str| {
        let hint = "disable the trigger during the copy, or `drop` the column to accept its value; then `retry`";
        RecordError::new(
            Cause::InvalidValue,
            format!("a trigger on `{}` altered {altered_part}; {hint}", destination.table),
        )
    };
    if destination.key.is_empty() {
        let missing_rows = find_missing_rows(connection, destination, cells, rows)?;
        return Ok(missing_rows.into_iter().map(|row| (row, build_reason("the row"))).collect());
    }
    let mut altered_rows = BTreeMap::new();
    for (&row, comparison) in rows.iter().zip(compare::compare_written(connection, destination, cells, rows)?) {
        let mut fields = match comparison {
            Comparison::Same => continue,
            Comparison::Absent => destination.key.clone(),
            Comparison::Different { fields, .. } => fields,
        };
        fields.sort_unstable();
        let names = Vec::from_iter(fields.iter().map(|&index| quote_name(&destination.fields[index].column.name)));
        altered_rows.insert(row, build_reason(&names.join(", ")));
    }
    Ok(altered_rows)
}

fn find_missing_rows(
    connection: &mut Connection,
    destination: &Destination,
    cells: &impl CellSource,
    rows: &[u32],
) -> Result<Vec<u32>> {
    let is_too_large = format!("SELECT 1 FROM {} LIMIT {MAX_SCANNED_ROWS}, 1", quote_name(&destination.table));
    if !connection.query(&is_too_large)?.is_empty() {
        return Ok(Vec::new());
    }
    let destination = &destination.without_generated_fields();
    let mut stored_digests = Vec::new();
    compare::for_each_digest(connection, destination, |digest| stored_digests.push(digest))?;
    let mut stored = DigestMultiset::new(stored_digests);
    let mut missing_rows = rows.to_vec();
    missing_rows
        .retain(|&row| !compare::compute_digest(destination, cells, row).is_some_and(|digest| stored.remove(digest)));
    Ok(missing_rows)
}
