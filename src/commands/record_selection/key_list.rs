//! The set of records that the operator has listed. It is kept in a temporary file, with a small index in memory.

use std::fs::File;
use std::hash::BuildHasher;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use hashbrown::{DefaultHashBuilder, HashTable};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct ListedKey {
    pub table_index: usize,
    pub key: String,
    pub line: Option<u64>,
    pub guid: String,
    pub remote_id: String,
}

pub struct KeyList {
    file: BufWriter<File>,
    file_length: u64,
    hasher: DefaultHashBuilder,
    /// One hash index per table.
    indexes: Vec<HashTable<Location>>,
}

#[derive(Clone, Copy)]
struct Location {
    hash: u64,
    offset: u64,
    length: usize,
}

impl KeyList {
    /// The file is unlinked, so it is deleted even if the process is killed.
    pub fn create(directory: &Path, table_count: usize) -> io::Result<Self> {
        Ok(Self {
            file: BufWriter::with_capacity(64 << 10, tempfile::tempfile_in(directory)?),
            file_length: 0,
            hasher: DefaultHashBuilder::default(),
            indexes: vec![HashTable::new(); table_count],
        })
    }

    /// Returns the entry that it replaces.
    pub fn insert(&mut self, listed_key: &ListedKey) -> io::Result<Option<ListedKey>> {
        let replaced = self.remove(listed_key.table_index, &listed_key.key)?;
        let bytes = serde_json::to_vec(listed_key)?;
        self.file.write_all(&bytes)?;
        let location = Location {
            hash: self.hasher.hash_one(listed_key.key.as_str()),
            offset: self.file_length,
            length: bytes.len(),
        };
        self.file_length += bytes.len() as u64;
        self.indexes[listed_key.table_index].insert_unique(location.hash, location, |location| location.hash);
        Ok(replaced)
    }

    pub fn remove(&mut self, table_index: usize, key: &str) -> io::Result<Option<ListedKey>> {
        let hash = self.hasher.hash_one(key);
        let candidates: Vec<Location> =
            self.indexes[table_index].iter_hash(hash).filter(|location| location.hash == hash).copied().collect();
        for candidate in candidates {
            let listed_key = self.read_entry(candidate)?;
            if listed_key.key == key {
                if let Ok(entry) = self.indexes[table_index].find_entry(hash, |other| other.offset == candidate.offset)
                {
                    entry.remove();
                }
                return Ok(Some(listed_key));
            }
        }
        Ok(None)
    }

    pub fn is_empty(&self, table_index: usize) -> bool {
        self.indexes[table_index].is_empty()
    }

    /// The earliest entry of a table that has not been removed.
    pub fn find_first(&mut self, table_index: usize) -> io::Result<Option<ListedKey>> {
        let first = self.indexes[table_index].iter().min_by_key(|location| location.offset).copied();
        first.map(|location| self.read_entry(location)).transpose()
    }

    fn read_entry(&mut self, location: Location) -> io::Result<ListedKey> {
        self.file.flush()?;
        let mut bytes = vec![0; location.length];
        self.file.get_ref().read_exact_at(&mut bytes, location.offset)?;
        Ok(serde_json::from_slice(&bytes)?)
    }
}
