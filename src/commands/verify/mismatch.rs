//! The mismatches that verification reports, and its per-table counters.

use std::ops::AddAssign;

use serde::Serialize;

use crate::record::compute_key_checksum;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum MismatchKind {
    Missing,
    Different,
    Extra,
    /// Different, and not overwritten because of `on_conflict = "keep"`.
    Kept,
}

#[derive(Clone, Debug)]
pub struct Mismatch {
    /// Index into `BoundJob::tables`.
    pub table_index: usize,
    /// `None` if the rows could only be counted.
    pub key: Option<String>,
    pub count: u64,
    pub kind: MismatchKind,
    pub columns: Vec<String>,
    pub message: String,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct VerifyCounts {
    pub read: u64,
    /// Compared with the target.
    pub checked: u64,
    /// Could not be looked up in the target.
    pub unchecked: u64,
    pub missing: u64,
    pub extra: u64,
    pub different: u64,
    pub failed: u64,
    pub unknown: u64,
    pub skipped: u64,
    /// The skipped records whose rows in the target differ from the source.
    pub kept: u64,
    /// The scanned records whose ledger state is `done`.
    #[serde(skip)]
    pub(super) done: u64,
    /// The scanned records that have an association row.
    #[serde(skip)]
    pub(super) associated: KeySummary,
}

/// An order-independent summary of a set of keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct KeySummary {
    pub count: u64,
    /// The sum of the keys' checksums.
    pub checksum: u64,
}

impl KeySummary {
    pub fn add_key(&mut self, key: &str) {
        self.count += 1;
        self.checksum += compute_key_checksum(key);
    }
}

impl AddAssign for KeySummary {
    fn add_assign(&mut self, other: Self) {
        self.count += other.count;
        self.checksum += other.checksum;
    }
}

impl MismatchKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Missing => "missing",
            Self::Different => "different",
            Self::Extra => "extra",
            Self::Kept => "kept",
        }
    }
}

impl Mismatch {
    pub(super) fn without_key(table_index: usize, kind: MismatchKind, count: u64, message: String) -> Self {
        Self { table_index, key: None, count, kind, columns: Vec::new(), message }
    }
}

impl VerifyCounts {
    pub(super) fn get_count_mut(&mut self, kind: MismatchKind) -> &mut u64 {
        match kind {
            MismatchKind::Missing => &mut self.missing,
            MismatchKind::Different => &mut self.different,
            MismatchKind::Extra => &mut self.extra,
            MismatchKind::Kept => &mut self.kept,
        }
    }
}

impl AddAssign for VerifyCounts {
    fn add_assign(&mut self, other: Self) {
        self.read += other.read;
        self.checked += other.checked;
        self.unchecked += other.unchecked;
        self.missing += other.missing;
        self.extra += other.extra;
        self.different += other.different;
        self.failed += other.failed;
        self.unknown += other.unknown;
        self.skipped += other.skipped;
        self.kept += other.kept;
        self.done += other.done;
        self.associated += other.associated;
    }
}
