//! How a source table is read.

use super::full_scan::FullScanCursor;
use crate::mysql::{Column, Keyset};

pub enum ScanMode {
    /// In pages, each of which starts after the last key of the previous one.
    Keyset(Keyset),
    /// With one query, because the table has no usable key.
    FullScan(Box<FullScanCursor>),
}

impl ScanMode {
    /// Empty for a full scan.
    pub fn get_key_columns(&self) -> &[Column] {
        match self {
            Self::Keyset(keyset) => &keyset.columns,
            Self::FullScan(_) => &[],
        }
    }
}
