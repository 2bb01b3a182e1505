//! Reads a table that has no usable key with one query. A row's number in the result serves as its key.
//!
//! The numbers are valid only within that result, so an interrupted scan must restart from the first row.

use parking_lot::Mutex;

use super::page::{CHUNK_BYTES, Page};
use crate::error::{Result, fatal};
use crate::mysql::{Connection, Endpoint};
use crate::record::{KeyRange, StringList, ValueType};

/// The placeholder for the maximum key.
pub const END_KEY: &str = "end";

#[derive(Default)]
pub struct FullScanCursor(Mutex<Option<Connection>>);

impl FullScanCursor {
    pub fn scan(
        &self,
        endpoint: &Endpoint,
        sql: &str,
        kinds: &[ValueType],
        range: &KeyRange,
        max_rows: usize,
    ) -> Result<Page> {
        let mut open_connection = self.0.lock();
        let (rows, previous_row_count) = match (&range.start_exclusive, &mut *open_connection) {
            (None, _) => {
                let connection = open_connection.insert(Connection::read_only(endpoint).without_statement_timeout());
                (connection.read_stream(Some(sql), kinds, max_rows, CHUNK_BYTES)?, 0)
            }
            (Some(last_key), Some(connection)) if connection.is_connected() => {
                let rows = connection
                    .read_stream(None, kinds, max_rows, CHUNK_BYTES)
                    .map_err(|error| build_interruption_error(&error.message))?;
                (rows, last_key.parse::<u64>().unwrap_or(0))
            }
            _ => return Err(build_interruption_error("its query is no longer open")),
        };
        let is_last = rows.len() < max_rows && rows.size_bytes() < CHUNK_BYTES;
        if is_last {
            *open_connection = None;
        }
        let mut keys = StringList::default();
        for number in 1..=rows.len() as u64 {
            keys.push(itoa::Buffer::new().format(previous_row_count + number));
        }
        Ok(Page { keys, rows, is_last })
    }
}

fn build_interruption_error(cause: &str) -> crate::error::Error {
    fatal!("{cause}. The scan cannot resume, because the table has no key; run again, and it is copied from its start")
}
