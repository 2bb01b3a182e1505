//! The association table: one row for each delivered record, with its key, its GUID and any remote id.
//!
//! A row is written only after the ledger has the record as delivered, and a GUID that is there is overwritten only
//! by a repair.

mod table;

pub use table::{AssociationTable, TableOwnership};

use crate::error::{Result, fatal};
use crate::mysql::{self, CellSource, Comparison, Connection, RowError, TargetTable, Writer, quote_name};
use crate::record::{KeyRange, Rows, StringList, ValueRef, format_key};

/// Association rows, with their values in the order of the table's fields.
pub struct AssociationRows {
    rows: Rows,
    keys: StringList,
}

impl CellSource for AssociationRows {
    fn cell(&self, row: u32, field: usize) -> ValueRef<'_> {
        self.rows.get_row(row as usize).get_value(field)
    }
}

impl AssociationRows {
    fn list_row_indices(&self) -> Vec<u32> {
        (0..self.rows.len() as u32).collect()
    }
}

/// The association rows that exist for a list of keys. `row_indices` are indices into that list.
#[derive(Default)]
pub struct ExistingAssociations {
    pub row_indices: Vec<u32>,
    pub guids: StringList,
    pub remote_ids: StringList,
}

impl AssociationTable {
    pub fn create_rows(&self) -> AssociationRows {
        AssociationRows { rows: Rows::new(self.destination.fields.len()), keys: StringList::default() }
    }

    pub fn add_row(
        &self,
        association_rows: &mut AssociationRows,
        key: &str,
        guid: ValueRef<'_>,
        remote_id: Option<&str>,
    ) {
        if let Some(source) = &self.source {
            association_rows.rows.push_value(ValueRef::from_text(source));
        }
        association_rows.rows.push_key(key, &self.key_kinds);
        association_rows.rows.push_value(guid);
        if let Some(remote_id) = remote_id.filter(|_| self.has_remote_ids) {
            association_rows.rows.push_value(ValueRef::from_text(remote_id));
        }
        association_rows.rows.end_row();
        association_rows.keys.push(key);
    }

    /// Idempotent: an identical row that already exists counts as written.
    pub fn write_rows(&self, writer: &mut Writer, association_rows: &AssociationRows, is_repair: bool) -> Result<()> {
        let row_errors = writer
            .write(mysql::WriteMode::Insert, &self.destination, association_rows, &association_rows.list_row_indices())
            .map_err(|failure| failure.error)?;
        let build_error = |row: u32, cause: &str| {
            let table = &self.destination.table;
            let key = format_key(association_rows.keys.get(row as usize));
            fatal!(
                "the record {key} was delivered, but `{table}` refuses its row: {cause}. Correct the table and run again"
            )
        };
        let mut duplicates = Vec::new();
        for (row, row_error) in &row_errors {
            match row_error {
                RowError::Duplicate(_) => duplicates.push(*row),
                RowError::Rejected(reason) => return Err(build_error(*row, &reason.message)),
            }
        }
        if is_repair && !duplicates.is_empty() {
            // The comparison below reports any row that this update did not correct.
            writer
                .write(mysql::WriteMode::Update, &self.destination, association_rows, &duplicates)
                .map_err(|failure| failure.error)?;
        }
        let found = mysql::compare_rows(&mut writer.connection, &self.destination, association_rows, &duplicates)?;
        match duplicates.into_iter().zip(found).find(|(_, found)| *found != Comparison::Same) {
            None => Ok(()),
            Some((row, Comparison::Absent)) => Err(build_error(row, "another row has its GUID or remote id")),
            Some((row, _)) => Err(build_error(
                row,
                "it has another GUID or remote id for that key, which only `verify --repair` overwrites",
            )),
        }
    }

    /// The table, restricted to this source's rows.
    pub fn to_target_table(&self) -> TargetTable {
        let mut keyset = self.destination.to_keyset();
        keyset.columns.drain(..usize::from(self.source.is_some()));
        TargetTable {
            endpoint: self.endpoint.clone(),
            table: self.name().to_owned(),
            condition: self.format_source_condition(),
            keyset,
            key_is_unique: self.destination.key_is_unique,
        }
    }

    fn format_source_condition(&self) -> Option<String> {
        self.source.as_deref().map(|source| format!("`source` = {}", mysql::quote_text(source)))
    }

    /// Whether the table has a row within `range`, or any row without `range`. `None` if its key order differs from the
    /// source's, so that `range` does not apply to it.
    pub fn has_rows(&self, connection: &mut Connection, range: Option<&KeyRange>) -> Result<Option<bool>> {
        let range_condition = match (range, &self.same_order_keyset) {
            (None, _) => "TRUE".to_owned(),
            (Some(range), Some(keyset)) => keyset.format_range_condition(range)?,
            (Some(_), None) => return Ok(None),
        };
        let source = self.format_source_condition().unwrap_or("TRUE".to_owned());
        let sql = format!(
            "SELECT 1 FROM {} WHERE {source} AND {range_condition} LIMIT 1",
            quote_name(&self.destination.table)
        );
        Ok(Some(!connection.query(&sql)?.is_empty()))
    }

    /// Looks up `keys` under the table's collation. If `range` is given, it contains all `keys`, which are sorted.
    pub fn find_existing(
        &self,
        connection: &mut Connection,
        keys: &StringList,
        range: Option<&KeyRange>,
    ) -> Result<ExistingAssociations> {
        if keys.is_empty() || (range.is_some() && self.has_rows(connection, range)? == Some(false)) {
            return Ok(ExistingAssociations::default());
        }
        let mut association_rows = self.create_rows();
        for key in keys.iter() {
            self.add_row(&mut association_rows, key, ValueRef::NULL, None);
        }
        let destination = mysql::Destination {
            in_key_order: range.is_some() && self.same_order_keyset.is_some(),
            ..self.destination.clone()
        };
        let key_width = destination.key.len();
        let mut found = Vec::new();
        mysql::find_rows(
            connection,
            &destination,
            &association_rows,
            &association_rows.list_row_indices(),
            &destination.fields[key_width..],
            |row_index, row| {
                let mut texts =
                    row.iter_values().skip(key_width).map(|cell| String::from_utf8_lossy(cell.bytes).into_owned());
                let guid = texts.next().unwrap_or_default();
                let remote_id = texts.next().unwrap_or_default();
                found.push((row_index as u32, guid, remote_id));
            },
        )?;
        found.sort();
        Ok(ExistingAssociations {
            row_indices: found.iter().map(|(row_index, ..)| *row_index).collect(),
            guids: found.iter().map(|(_, guid, _)| guid.as_str()).collect(),
            remote_ids: found.iter().map(|(.., remote_id)| remote_id.as_str()).collect(),
        })
    }
}
