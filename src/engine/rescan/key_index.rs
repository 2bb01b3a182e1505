//! An immutable map from keys to values, in temporary files. A lookup takes constant time, and compares whole keys.

use std::hash::BuildHasher;
use std::path::{Path, PathBuf};

use hashbrown::DefaultHashBuilder;

use super::spool::{Spool, SpoolWriter};
use crate::engine::hash_spill::{ENTRY_BYTES, HashSpill, decode_entries, encode_entry};
use crate::error::Result;
use crate::record::StringList;

/// Upper bound of the average bucket size. Each bucket takes 8 bytes of memory.
const KEYS_PER_BUCKET: usize = 64;

pub struct KeyIndexBuilder {
    directory: PathBuf,
    hasher: DefaultHashBuilder,
    entries: SpoolWriter,
    hashes: HashSpill,
    key_count: usize,
}

pub struct KeyIndex {
    hasher: DefaultHashBuilder,
    entries: Spool,
    /// Each key's hash and its offset in `entries`, in ascending order.
    hashes: Spool,
    /// The offset in `hashes` of each bucket, and of the end.
    bucket_offsets: Vec<u64>,
}

impl KeyIndexBuilder {
    pub fn new(directory: &Path) -> Self {
        Self {
            directory: directory.to_owned(),
            hasher: DefaultHashBuilder::default(),
            entries: SpoolWriter::new(directory),
            hashes: HashSpill::new(directory),
            key_count: 0,
        }
    }

    pub fn insert(&mut self, key: &str, value: &[u8]) -> Result<()> {
        self.key_count += 1;
        self.hashes.push((self.hasher.hash_one(key), self.entries.write_entry(key, value)?))
    }

    pub fn build(self) -> Result<KeyIndex> {
        let bucket_count = self.key_count / KEYS_PER_BUCKET + 1;
        let mut hashes = SpoolWriter::new(&self.directory);
        let mut bucket_offsets = Vec::with_capacity(bucket_count + 1);
        let mut offset = 0;
        self.hashes.visit_sorted(|sorted| {
            for &entry in sorted {
                bucket_offsets.resize(get_bucket(entry.0, bucket_count) + 1, offset);
                hashes.write(&encode_entry(entry))?;
                offset += ENTRY_BYTES as u64;
            }
            Ok(())
        })?;
        bucket_offsets.resize(bucket_count + 1, offset);
        Ok(KeyIndex { hasher: self.hasher, entries: self.entries.finish()?, hashes: hashes.finish()?, bucket_offsets })
    }
}

impl KeyIndex {
    /// Calls `visit` with the index in `keys` and the value of each key that is present, in order of insertion.
    pub fn find_keys(&self, keys: &StringList, mut visit: impl FnMut(usize, &[u8]) -> Result<()>) -> Result<()> {
        let mut candidates = Vec::with_capacity(keys.len());
        let mut bytes = Vec::new();
        for (index, key) in keys.iter().enumerate() {
            let hash = self.hasher.hash_one(key);
            let bucket = get_bucket(hash, self.bucket_offsets.len() - 1);
            let start = self.bucket_offsets[bucket];
            self.hashes.read_at(start, (self.bucket_offsets[bucket + 1] - start) as usize, &mut bytes)?;
            // Entries are big-endian, so their byte order equals their numeric order.
            let lower_bound = encode_entry((hash, 0));
            let first = bytes.as_chunks::<ENTRY_BYTES>().0.partition_point(|entry| *entry < lower_bound);
            let matches = decode_entries(&bytes[first * ENTRY_BYTES..]).take_while(|entry| entry.0 == hash);
            candidates.extend(matches.map(|(_, offset)| (offset, index)));
        }
        candidates.sort_unstable();
        let mut reader = self.entries.create_reader();
        for (offset, index) in candidates {
            let entry = reader.read_entry(offset)?;
            if entry.key == keys.get(index) {
                visit(index, entry.value)?;
            }
        }
        Ok(())
    }
}

/// Monotonic in `hash`, so that each bucket is contiguous in the sorted file.
fn get_bucket(hash: u64, bucket_count: usize) -> usize {
    ((u128::from(hash) * bucket_count as u128) >> u64::BITS) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_inserted_keys_are_found_in_memory_and_on_disk() {
        let directory = tempfile::tempdir().unwrap();
        for (key_count, key_length) in [(0, 1), (1, 1), (300, 6000), (70_000, 8)] {
            let format_key = |number: usize| format!("{number:é>key_length$}");
            let mut builder = KeyIndexBuilder::new(directory.path());
            for number in 0..key_count {
                builder.insert(&format_key(2 * number), &number.to_be_bytes()).unwrap();
            }
            let keys = Vec::from_iter((0..2 * key_count + 2).map(format_key));
            let mut found = Vec::new();
            let collect = |index: usize, value: &[u8]| {
                found.push((index, usize::from_be_bytes(value.try_into().unwrap())));
                Ok(())
            };
            builder.build().unwrap().find_keys(&keys.iter().map(String::as_str).collect(), collect).unwrap();
            assert_eq!(found, Vec::from_iter((0..key_count).map(|number| (2 * number, number))));
        }
    }
}
