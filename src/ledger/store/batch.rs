//! The writes of one commit, and the compression and paging of blobs.

use serde::Serialize;

use crate::error::{Result, fatal};
use crate::ledger::format;

/// sled moves a leaf of larger values to a file that it never fsyncs.
pub const PAGE_BYTES: usize = 2048;

/// Writes that are applied atomically.
#[derive(Default)]
pub struct WriteBatch {
    pub(super) operations: sled::Batch,
    pub(super) byte_count: u64,
}

thread_local! {
    static COMPRESSOR: std::cell::RefCell<zstd::bulk::Compressor<'static>> = std::cell::RefCell::default();
}

pub fn compress(bytes: &[u8]) -> Result<Vec<u8>> {
    COMPRESSOR
        .with_borrow_mut(|compressor| compressor.set_compression_level(1).and_then(|()| compressor.compress(bytes)))
        .map_err(|error| fatal!("cannot compress a page of the ledger: {error}"))
}

impl WriteBatch {
    pub fn put<T: Serialize>(&mut self, key: &[u8], value: &T) -> Result<()> {
        self.put_bytes(key, &format::encode(value)?);
        Ok(())
    }

    pub(super) fn put_bytes(&mut self, key: &[u8], bytes: &[u8]) {
        self.byte_count += (key.len() + bytes.len()) as u64;
        self.operations.insert(key, bytes);
    }

    /// Writes `compressed` as pages numbered from `first_page`. Returns the next page number.
    pub fn put_pages(&mut self, prefix: &[u8], first_page: u32, compressed: &[u8]) -> u32 {
        for (page, bytes) in (first_page..).zip(compressed.chunks(PAGE_BYTES)) {
            self.put_bytes(&format::to_numbered_key(prefix, page), bytes);
        }
        first_page + compressed.len().div_ceil(PAGE_BYTES) as u32
    }

    /// Replaces a blob of `old_page_count` pages. Returns the new page count.
    pub fn replace_blob(&mut self, prefix: &[u8], old_page_count: u32, bytes: &[u8]) -> Result<u32> {
        let pages = self.put_pages(prefix, 0, &compress(bytes)?);
        self.remove_pages(prefix, pages..old_page_count);
        Ok(pages)
    }

    pub fn remove_pages(&mut self, prefix: &[u8], pages: std::ops::Range<u32>) {
        for page in pages {
            self.operations.remove(format::to_numbered_key(prefix, page));
        }
    }
}
