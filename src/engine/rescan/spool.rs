//! A temporary file of keys, each with a value: written once, then read by offset. A small one stays in memory.

use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use tempfile::{SpooledData, SpooledTempFile};

use crate::engine::hash_spill::describe_error;
use crate::error::Result;

const MAX_IN_MEMORY_BYTES: usize = 1 << 20;
const READ_AHEAD_BYTES: usize = 4 << 10;
/// The lengths of the key and of the value.
const HEADER_BYTES: usize = 8;

pub struct SpoolWriter {
    file: BufWriter<SpooledTempFile>,
    length: u64,
}

pub struct Spool {
    data: SpooledData,
    length: u64,
}

/// Reads entries through a buffer, so that ascending offsets share system calls.
pub struct EntryReader<'a> {
    spool: &'a Spool,
    buffer: Vec<u8>,
    buffer_offset: u64,
}

pub struct KeyEntry<'a> {
    pub key: &'a str,
    pub value: &'a [u8],
    pub next_offset: u64,
}

impl SpoolWriter {
    pub fn new(directory: &Path) -> Self {
        Self { file: BufWriter::new(tempfile::spooled_tempfile_in(MAX_IN_MEMORY_BYTES, directory)), length: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.length += bytes.len() as u64;
        self.file.write_all(bytes).map_err(describe_error)
    }

    /// Returns the entry's offset.
    pub fn write_entry(&mut self, key: &str, value: &[u8]) -> Result<u64> {
        let offset = self.length;
        self.write(&((key.len() as u64) << 32 | value.len() as u64).to_be_bytes())?;
        self.write(key.as_bytes())?;
        self.write(value)?;
        Ok(offset)
    }

    pub fn finish(self) -> Result<Spool> {
        let file = self.file.into_inner().map_err(|error| describe_error(error.into_error()))?;
        Ok(Spool { data: file.into_inner(), length: self.length })
    }
}

impl Spool {
    pub fn get_length(&self) -> u64 {
        self.length
    }

    /// Replaces the contents of `buffer`.
    pub fn read_at(&self, offset: u64, length: usize, buffer: &mut Vec<u8>) -> Result<()> {
        buffer.resize(length, 0);
        match &self.data {
            SpooledData::OnDisk(file) => file.read_exact_at(buffer, offset).map_err(describe_error),
            SpooledData::InMemory(cursor) => {
                buffer.copy_from_slice(&cursor.get_ref()[offset as usize..][..length]);
                Ok(())
            }
        }
    }

    pub fn create_reader(&self) -> EntryReader<'_> {
        EntryReader { spool: self, buffer: Vec::new(), buffer_offset: 0 }
    }
}

impl EntryReader<'_> {
    pub fn read_entry(&mut self, offset: u64) -> Result<KeyEntry<'_>> {
        let mut header = [0; HEADER_BYTES];
        header.copy_from_slice(self.read_bytes(offset, HEADER_BYTES)?);
        let lengths = u64::from_be_bytes(header);
        let key_length = (lengths >> 32) as usize;
        let entry_length = HEADER_BYTES + key_length + lengths as u32 as usize;
        let (key, value) = self.read_bytes(offset, entry_length)?[HEADER_BYTES..].split_at(key_length);
        let key = str::from_utf8(key).map_err(|error| describe_error(io::Error::other(error)))?;
        Ok(KeyEntry { key, value, next_offset: offset + entry_length as u64 })
    }

    fn read_bytes(&mut self, offset: u64, length: usize) -> Result<&[u8]> {
        if offset < self.buffer_offset || offset + length as u64 > self.buffer_offset + self.buffer.len() as u64 {
            let available = self.spool.length.saturating_sub(offset).min(READ_AHEAD_BYTES as u64) as usize;
            self.spool.read_at(offset, length.max(available), &mut self.buffer)?;
            self.buffer_offset = offset;
        }
        Ok(&self.buffer[(offset - self.buffer_offset) as usize..][..length])
    }
}
