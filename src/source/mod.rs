//! Reads a source table by keyset pagination, in pages that are limited in rows and in bytes.
//!
//! Only the server orders keys. A page is the last of its range only if its result was read to the end without error.

mod bind;
mod computed;
mod full_scan;
mod key;
mod page;
mod read;
mod scan_mode;
mod schema_check;
mod table;

pub use page::{CHUNK_BYTES, Page};
pub use table::SourceTable;
