//! Table-level results from a target: row counts and foreign key violations.

use serde::Serialize;

use crate::mysql::TargetTable;

/// An existing target table that the job writes to.
pub struct TableSummary {
    pub name: String,
    pub row_count: u64,
    /// The sum of the checksums of all row keys, if the table contains the source's key.
    pub key_checksum: u64,
    /// The source tables that write to it. Never empty.
    pub source_table_indices: Vec<usize>,
    /// The values of `Batch::destination_index` that refer to it. Empty for an association table.
    pub destinations: Vec<u32>,
    /// Whether one of its source tables may also write to other target tables.
    pub is_routed: bool,
    /// `None` unless it is a MySQL table.
    pub mysql_table: Option<TargetTable>,
}

pub struct RowCount {
    /// The source tables that write to the counted table.
    pub source_table_indices: Vec<usize>,
    pub row_count: u64,
}

/// A foreign key for which some child rows have no parent row.
#[derive(Clone, Serialize)]
pub struct ForeignKeyViolation {
    #[serde(rename = "child")]
    pub child_table: String,
    #[serde(rename = "parent")]
    pub parent_table: String,
    #[serde(rename = "orphans")]
    pub orphan_count: u64,
    /// Example orphans, each with its row's key and the value that has no parent.
    pub samples: Vec<String>,
}
