//! Detects a column that was dropped and added again with the same type and position.
//!
//! The table's definition is then unchanged. Only the rows show it: all now have the same value in that column.

use super::Connection;
use crate::error::Result;

/// With fewer changed rows, an application's updates could look the same.
pub const MIN_CHANGED_ROW_COUNT: usize = 3;

/// A checksum of each written column in a few committed rows.
#[derive(Debug)]
pub struct RowSample {
    pub select: String,
    pub checksums: Vec<Vec<String>>,
}

impl RowSample {
    /// The index of a field whose values were all replaced by a single one. Deleted rows prove nothing here.
    pub fn find_reset_field(&self, connection: &mut Connection) -> Result<Option<usize>> {
        let current = connection.query(&self.select)?;
        let Some(first_row) = current.first().filter(|_| current.len() == self.checksums.len()) else {
            return Ok(None);
        };
        let is_reset = |&field: &usize| {
            let is_different = |row: &&Vec<String>| row.get(field) != first_row.get(field);
            !current.iter().any(|row| is_different(&row))
                && self.checksums.iter().filter(is_different).count() >= MIN_CHANGED_ROW_COUNT
        };
        Ok((0..first_row.len()).find(is_reset))
    }
}
