//! The result of sampling one table, shared by the sampler, the estimate and the report.

use std::time::Duration;

use serde::Serialize;
use serde_json::value::RawValue;

#[derive(Default, Serialize)]
pub struct TableSample {
    pub source: Option<String>,
    pub table: String,
    #[serde(skip)]
    pub label: String,
    pub key: Vec<String>,
    /// The index that the server would use for the scan.
    pub index: Option<String>,
    #[serde(rename = "rows")]
    pub row_count: u64,
    /// False if `row_count` is an estimate.
    #[serde(rename = "counted")]
    pub is_exact_count: bool,
    /// Rows that have no final state in the ledger.
    #[serde(rename = "left")]
    pub remaining_rows: u64,
    #[serde(rename = "examined")]
    pub examined_rows: u64,
    #[serde(rename = "samples")]
    pub examples: Vec<ExampleRecord>,
    #[serde(skip)]
    pub costs: Costs,
}

#[derive(Serialize)]
pub struct ExampleRecord {
    pub key: Vec<String>,
    #[serde(rename = "to")]
    pub destination: String,
    pub record: Box<RawValue>,
}

/// Totals over the examined rows.
#[derive(Default)]
pub struct Costs {
    pub read_time: Duration,
    pub transform_time: Duration,
    pub request_count: u64,
    pub ledger_bytes: u64,
    pub row_bytes: usize,
}
