//! The options of `verify`.

use std::time::Duration;

use crate::report::TableFilter;

#[derive(Clone)]
pub struct VerifyOptions {
    pub filter: TableFilter,
    pub sample: Option<SampleSize>,
    /// Delay before a mismatch is checked again. Only a mismatch that persists is reported.
    pub recheck_delay: Duration,
    /// Also compare the rows skipped by `on_conflict = "keep"`.
    pub includes_kept: bool,
    pub should_repair: bool,
}

/// The size of the sample of each table.
#[derive(Clone, Copy)]
pub enum SampleSize {
    Records(u64),
    Fraction(f64),
}

impl SampleSize {
    pub fn get_row_count(self, table_row_count: u64) -> u64 {
        match self {
            Self::Records(record_count) => record_count.min(table_row_count),
            Self::Fraction(fraction) => (table_row_count as f64 * fraction).ceil() as u64,
        }
    }
}
