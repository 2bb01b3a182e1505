//! Operations on a whole target table: counting its rows, scanning its keys, and truncating it.

use super::{Column, Connection, Endpoint, Keyset, code, quote_name};
use crate::error::Result;
use crate::record::{StringList, ValueType, write_key};

#[derive(Clone)]
pub struct TargetTable {
    pub endpoint: Endpoint,
    pub table: String,
    /// Selects the job's rows, if the table is shared.
    pub condition: Option<String>,
    /// The columns that store the source's key. It has no columns if the key is not stored.
    pub keyset: Keyset,
    pub key_is_unique: bool,
}

/// One page of a scan of the table's keys.
#[derive(Default)]
pub struct KeyPage {
    pub keys: StringList,
    /// For each key that several rows have: its index in `keys`, and its row count.
    pub duplicates: Vec<(usize, u64)>,
    /// The number of rows with a NULL in their key.
    pub null_key_count: u64,
}

impl TargetTable {
    pub fn has_key(&self) -> bool {
        !self.keyset.columns.is_empty()
    }

    /// `None` if the table does not exist.
    pub fn count_rows(&self, connection: &mut Connection) -> Result<Option<u64>> {
        Ok(self.query_count_and_sum(connection, "0")?.map(|(row_count, _)| row_count))
    }

    /// The row count, and the sum of `compute_key_checksum` over the keys. A key that is stored with other bytes than in the
    /// source affects only the sum.
    pub fn count_with_checksum(&self, connection: &mut Connection) -> Result<Option<(u64, u64)>> {
        let format_part = |column: &Column| {
            let name = quote_name(&column.name);
            match column.kind() {
                ValueType::Binary => format!("LOWER(HEX({name}))"),
                ValueType::Integer => format!("{name} + 0"),
                _ => format!("CONVERT({name} USING utf8mb4) COLLATE utf8mb4_bin"),
            }
        };
        let sum = match &Vec::from_iter(self.keyset.columns.iter().map(format_part))[..] {
            [] => "0".to_owned(),
            [part] => format!("SUM(CRC32({part}))"),
            parts => format!("SUM(CRC32(CONCAT_WS('/', {})))", parts.join(", ")),
        };
        self.query_count_and_sum(connection, &sum)
    }

    /// The statement is prepared, so that a `;` in the condition cannot start another.
    fn query_count_and_sum(&self, connection: &mut Connection, sum: &str) -> Result<Option<(u64, u64)>> {
        let sql = format!("SELECT COUNT(*), CAST({sum} AS UNSIGNED) {}", self.format_from_clause());
        match connection.read_all(&sql, &[ValueType::Integer; 2]) {
            Err(error) if error.sql_code == Some(code::NO_SUCH_TABLE) => Ok(None),
            rows => Ok(rows?
                .iter()
                .find_map(|row| Some((row.get_value(0).parse()?, row.get_value(1).parse().unwrap_or(0))))),
        }
    }

    pub fn validate_condition(&self, connection: &mut Connection) -> Result<()> {
        connection.read_all(&format!("SELECT 1 {} LIMIT 0", self.format_from_clause()), &[ValueType::Integer]).map(drop)
    }

    /// Call it before any table is emptied: a DELETE on a view deletes from its base table, which may be the source.
    pub fn check_not_view(&self, connection: &mut Connection) -> Result<()> {
        let table_info = super::schema::TableInfo::find(connection, &self.table)?;
        if table_info.is_some_and(|table_info| table_info.is_view && !table_info.is_sequence) {
            return Err(crate::error::usage!(
                "cannot empty `{}` at {}: it is a view, and its base table may be a source table. No rows were \
                 deleted; write to the base table instead, or delete the job's rows yourself and use \
                 `rowferry reset JOB --yes` without `--target`",
                self.table,
                self.endpoint.address()
            ));
        }
        Ok(())
    }

    /// TRUNCATE waits for a killed run's last transaction, and fires no trigger. Foreign key checks must be off.
    pub fn truncate(&self, connection: &mut Connection) -> Result<()> {
        match self.condition {
            Some(_) => connection.read_all(&format!("DELETE {}", self.format_from_clause()), &[]).map(drop),
            None => connection.execute(format!("TRUNCATE {}", quote_name(&self.table))).map(drop),
        }
    }

    /// Visits every key, in pages of at most `max_rows`. It uses a single query, and so needs no index.
    pub fn for_each_key_page(&self, max_rows: usize, mut visit: impl FnMut(KeyPage) -> Result<()>) -> Result<()> {
        let names = self.keyset.format_column_names();
        let key_width = self.keyset.columns.len();
        let mut sql = Some(match self.key_is_unique {
            true => format!("SELECT {names}, 1 {}", self.format_from_clause()),
            false => format!("SELECT {names}, COUNT(*) {} GROUP BY {names}", self.format_from_clause()),
        });
        let kinds = [self.keyset.get_value_types(), vec![ValueType::Integer]].concat();
        let mut connection = Connection::read_only(&self.endpoint).without_timeout();
        connection.execute("SET net_write_timeout = 86400")?;
        loop {
            let rows = connection.read_stream(sql.take().as_deref(), &kinds, max_rows, 16 << 20)?;
            let mut page = KeyPage::default();
            if rows.is_empty() {
                return Ok(());
            }
            for row in rows.iter() {
                let mut key = String::new();
                let row_count = row.get_value(key_width).parse().unwrap_or(1);
                if write_key(row.iter_values().take(key_width), &mut key).is_err() {
                    page.null_key_count += row_count;
                    continue;
                }
                if row_count > 1 {
                    page.duplicates.push((page.keys.len(), row_count));
                }
                page.keys.push(&key);
            }
            visit(page)?;
        }
    }

    /// The subset of `keys` that the table has.
    pub fn find_existing_keys(&self, connection: &mut Connection, keys: &StringList) -> Result<StringList> {
        let mut existing_keys = StringList::default();
        for list in Vec::from_iter(keys.iter()).chunks(Keyset::MAX_IN_LIST_LENGTH) {
            let names = self.keyset.format_column_names();
            let in_condition = self.keyset.format_in_condition(list.iter().copied())?;
            let sql = format!("SELECT DISTINCT {names} {} AND {in_condition}", self.format_from_clause());
            for row in connection.read_all(&sql, &self.keyset.get_value_types())?.iter() {
                _ = existing_keys.push_key(row.iter_values());
            }
        }
        Ok(existing_keys)
    }

    fn format_from_clause(&self) -> String {
        format!("FROM {} WHERE {}", quote_name(&self.table), self.condition.as_deref().unwrap_or("TRUE"))
    }
}
