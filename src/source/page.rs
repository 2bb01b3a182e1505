//! The result of one read of a source table.

use crate::record::{Rows, StringList};

/// The maximum size of the rows of one chunk, unless it is a single row.
pub const CHUNK_BYTES: usize = 4 << 20;

#[derive(Default)]
pub struct Page {
    pub keys: StringList,
    pub rows: Rows,
    /// The range has no row after these.
    pub is_last: bool,
}
