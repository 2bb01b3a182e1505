//! The units of work that the reader threads execute during verification.

use std::sync::Arc;

use parking_lot::Mutex;

use super::ledger_state::RangeRecords;
use crate::record::{KeyRange, MultisetDigest};

#[derive(Clone)]
pub enum VerifyTask {
    /// Compares the first `max_rows` rows of `key_range`.
    Range {
        key_range: KeyRange,
        max_rows: u64,
        range_records: Arc<RangeRecords>,
    },
    /// Compares the first `max_rows` rows above the last key that the ledger covers.
    Tail {
        max_rows: u64,
    },
    /// Waits for and executes all remaining rechecks of the table's source.
    DrainRechecks,
    Keyless(KeylessScan),
}

/// The progress of one full scan of a keyless table.
#[derive(Clone, Default)]
pub struct KeylessScan {
    pub row_count: u64,
    pub digest: Arc<Mutex<MultisetDigest>>,
    /// An earlier scan found mismatches, which this one confirms.
    pub is_recheck: bool,
}
