//! Sorts hashes, each with a payload, in bounded memory: they are partitioned into temporary files by their top bits.

use std::io::{self, BufWriter, Read, Seek, Write};
use std::path::Path;

use tempfile::SpooledTempFile;

use crate::error::{Error, Result, fatal};

const PARTITION_BITS: u32 = 6;
/// A partition stays in memory up to this size.
const MAX_IN_MEMORY_BYTES: usize = 64 << 10;
pub const ENTRY_BYTES: usize = 16;

/// A hash and its payload.
pub type Entry = (u64, u64);

pub struct HashSpill {
    partitions: Vec<BufWriter<SpooledTempFile>>,
}

impl HashSpill {
    pub fn new(directory: &Path) -> Self {
        let create_partition = |_| BufWriter::new(tempfile::spooled_tempfile_in(MAX_IN_MEMORY_BYTES, directory));
        Self { partitions: (0..1 << PARTITION_BITS).map(create_partition).collect() }
    }

    pub fn push(&mut self, entry: Entry) -> Result<()> {
        let partition = &mut self.partitions[(entry.0 >> (u64::BITS - PARTITION_BITS)) as usize];
        partition.write_all(&encode_entry(entry)).map_err(describe_error)
    }

    /// Visits all entries in ascending order. Entries with equal hashes are passed in the same slice.
    pub fn visit_sorted(self, mut visit: impl FnMut(&[Entry]) -> Result<()>) -> Result<()> {
        for partition in self.partitions {
            let mut file = partition.into_inner().map_err(|error| describe_error(error.into_error()))?;
            let mut bytes = Vec::new();
            file.rewind().and_then(|()| file.read_to_end(&mut bytes)).map_err(describe_error)?;
            let mut entries = Vec::from_iter(decode_entries(&bytes));
            entries.sort_unstable();
            visit(&entries)?;
        }
        Ok(())
    }
}

pub fn encode_entry((hash, payload): Entry) -> [u8; ENTRY_BYTES] {
    (u128::from(hash) << u64::BITS | u128::from(payload)).to_be_bytes()
}

pub fn decode_entries(bytes: &[u8]) -> impl Iterator<Item = Entry> {
    let numbers = bytes.as_chunks::<ENTRY_BYTES>().0.iter().map(|entry| u128::from_be_bytes(*entry));
    numbers.map(|number| ((number >> u64::BITS) as u64, number as u64))
}

pub fn describe_error(error: io::Error) -> Error {
    fatal!("cannot use a temporary file in the state directory: {error}; check its disk, and run again")
}
