//! The durable state of a job: its cursors, each record's state and, with the namespace, each GUID.
//!
//! It stores chunks, not rows. Invariants:
//! - A chunk's keys and the cursor that passed them are committed atomically, and its keys never change.
//! - The spans (key ranges of first reads) partition the key space that has been read. Keys that are found later are
//!   added to their span as a new chunk.
//! - A commit returns only after it is fsynced.

mod digests;
mod disk_space;
mod format;
mod lock;
mod store;
mod writer;

use std::path::{Path, PathBuf};

pub use digests::create_digests_mutation;
use disk_space::check_free_space;
use format::KeyPrefix;
pub use format::{ChunkHeader, JobMetadata, MetadataLog, RecordMetadata, TableCheckpoint};
pub use lock::{Access, Lock, LockAttempt};
use serde::Serialize;
use serde::de::DeserializeOwned;
pub use store::compress;
use store::{Store, WriteBatch};
pub use writer::{ChunkRange, LedgerWriter, Mutation, NewChunk, TransitionData};

use crate::error::{Result, fatal};
use crate::record::{ChunkId, State, StringList, TableId};

pub struct Ledger {
    store: Store,
    /// Declared last, so that it is released after `store` is closed.
    lock: Lock,
}

pub enum OpenOutcome {
    Opened(Ledger),
    /// No run has committed in the directory. The lock is still held.
    Missing(Lock),
}

impl OpenOutcome {
    /// Releases the lock if the ledger is missing.
    pub fn into_ledger(self) -> Option<Ledger> {
        match self {
            Self::Opened(ledger) => Some(ledger),
            Self::Missing(_) => None,
        }
    }
}

/// The records of one chunk, indexed by slot.
pub struct ChunkRecords {
    pub header: ChunkHeader,
    pub keys: StringList,
    pub states: Vec<State>,
    pub metadata_log: MetadataLog,
}

/// The mutable parts of a chunk.
struct ChunkState {
    header: ChunkHeader,
    states: Vec<State>,
    metadata_log: MetadataLog,
}

impl Ledger {
    /// A corrupt ledger is an error, and is never recreated.
    pub fn open(lock: Lock) -> Result<OpenOutcome> {
        Ok(match Store::open(lock.directory(), lock.access)? {
            Some(store) => OpenOutcome::Opened(Self { store, lock }),
            None => OpenOutcome::Missing(lock),
        })
    }

    pub fn open_or_create(lock: Lock) -> Result<Self> {
        match Self::open(lock)? {
            OpenOutcome::Opened(ledger) => Ok(ledger),
            OpenOutcome::Missing(lock) => Self::create(lock),
        }
    }

    pub fn create(lock: Lock) -> Result<Self> {
        check_free_space(lock.directory())?;
        Ok(Self { store: Store::create(lock.directory())?, lock })
    }

    /// Creates a temporary ledger. Its files are unlinked while they are open, so none remains after a crash.
    pub fn create_temporary() -> Result<Self> {
        let directory =
            tempfile::tempdir().map_err(|error| fatal!("cannot create a temporary directory: {error}; set TMPDIR"))?;
        Self::create(Lock::acquire_for_writing(directory.path())?)
    }

    /// Renames the ledger's directory without opening it, so that a corrupt ledger can be archived too.
    pub fn archive(lock: &Lock) -> Result<Option<PathBuf>> {
        Store::archive(lock.directory())
    }

    /// Closes the store, and takes a snapshot if that shortens the next open.
    pub fn close(self) {
        self.store.close();
    }

    pub fn into_lock(self) -> Lock {
        self.lock
    }

    pub fn directory(&self) -> &Path {
        self.lock.directory()
    }

    /// The number of bytes by which a ledger in `directory` could grow.
    pub fn get_available_bytes(directory: &Path) -> Option<u64> {
        let free_bytes = disk_space::get_free_bytes(directory).ok()?;
        Some(free_bytes.saturating_sub(disk_space::RESERVED_BYTES))
    }

    pub fn check_free_space(&self) -> Result<()> {
        check_free_space(self.directory())
    }

    pub fn load_tables(&self) -> Result<Vec<(TableId, TableCheckpoint)>> {
        self.store.load_numbered(&format::TABLE_PREFIX)
    }

    /// Does not block commits, so during a run the headers may come from different commits. Each is consistent in
    /// itself.
    pub fn load_headers(&self, table: TableId) -> Result<Vec<(ChunkId, ChunkHeader)>> {
        let headers = self.store.load_numbered(&KeyPrefix::Header.to_table_key(table))?;
        Ok(headers.into_iter().map(|(number, header)| (ChunkId { table, number }, header)).collect())
    }

    pub fn load_header(&self, chunk: ChunkId) -> Result<ChunkHeader> {
        let _commit_guard = self.store.block_commits();
        self.store.require_decoded(self.store.get(&KeyPrefix::Header.to_chunk_key(chunk))?)
    }

    /// Whether it is certain that none of the job's records has reached the target.
    pub fn has_no_sent_records(&self) -> Result<bool> {
        for (table, _) in self.load_tables()? {
            for (chunk, _) in self.load_headers(table)? {
                if self.load_chunk_state(chunk)?.states.into_iter().any(State::may_exist_in_target) {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    pub fn load_keys(&self, chunk: ChunkId) -> Result<StringList> {
        self.store.require_decoded(format::unpack_keys(&self.store.read_blob(&KeyPrefix::Keys.to_chunk_key(chunk))?))
    }

    pub fn load_records(&self, chunk: ChunkId) -> Result<ChunkRecords> {
        let keys = self.load_keys(chunk)?;
        let ChunkState { header, states, metadata_log } = self.load_chunk_state(chunk)?;
        let is_consistent = keys.len() == states.len();
        self.store.require_decoded(is_consistent.then_some(ChunkRecords { header, keys, states, metadata_log }))
    }

    /// `None` until `chunk` is committed.
    pub fn load_outcomes(&self, chunk: ChunkId) -> Result<Option<(Vec<State>, MetadataLog)>> {
        let commit_guard = self.store.block_commits();
        let header = self.store.get::<ChunkHeader>(&KeyPrefix::Header.to_chunk_key(chunk))?;
        drop(commit_guard);
        if header.is_none() {
            return Ok(None);
        }
        let chunk_state = self.load_chunk_state(chunk)?;
        Ok(Some((chunk_state.states, chunk_state.metadata_log)))
    }

    /// Deletes `chunks`, which bounds the size of a temporary ledger.
    pub fn delete_chunks(&self, chunks: &[ChunkId]) -> Result<()> {
        if chunks.is_empty() {
            return Ok(());
        }
        let mut batch = WriteBatch::default();
        for &chunk in chunks {
            for key_prefix in KeyPrefix::ALL {
                self.store.remove_all(&key_prefix.to_chunk_key(chunk), &mut batch)?;
            }
        }
        self.store.commit(batch)
    }

    /// Reads all three parts from the same commit.
    fn load_chunk_state(&self, chunk: ChunkId) -> Result<ChunkState> {
        let _commit_guard = self.store.block_commits();
        let header = self.store.get(&KeyPrefix::Header.to_chunk_key(chunk))?;
        let states = format::unpack_states(&self.store.read_blob(&KeyPrefix::States.to_chunk_key(chunk))?);
        let metadata_log = MetadataLog::from_bytes(self.store.read_blob(&KeyPrefix::Metadata.to_chunk_key(chunk))?);
        Ok(ChunkState {
            header: self.store.require_decoded(header)?,
            states: self.store.require_decoded(states)?,
            metadata_log: self.store.require_decoded(metadata_log)?,
        })
    }

    /// Reads the job-level metadata value `name`.
    pub fn get_metadata<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.store.read_document(&format::to_metadata_key(name))
    }

    /// Reads the metadata values whose names start with `name_prefix`.
    pub fn list_metadata<T: DeserializeOwned>(&self, name_prefix: &str) -> Result<Vec<T>> {
        let prefixes = self
            .store
            .list_blob_prefixes(format::to_metadata_key(name_prefix).strip_suffix(b"\0").unwrap_or_default())?;
        prefixes.iter().filter_map(|prefix| self.store.read_document(prefix).transpose()).collect()
    }

    /// Commits only if `value` differs from the stored value.
    pub fn set_metadata<T: Serialize>(&self, name: &str, value: &T) -> Result<()> {
        let key = format::to_metadata_key(name);
        let bytes = format::encode(value)?;
        if self.store.read_blob(&key)? == bytes {
            return Ok(());
        }
        let mut batch = WriteBatch::default();
        self.store.replace_document(&key, &bytes, &mut batch)?;
        self.store.commit(batch)
    }

    pub fn get_job_metadata(&self) -> Result<JobMetadata> {
        Ok(self.get_metadata("profile")?.unwrap_or_default())
    }

    pub fn set_job_metadata(&self, job_metadata: &JobMetadata) -> Result<()> {
        self.set_metadata("profile", job_metadata)
    }
}

/// Asserts that `value` is stored like `expected`, a tuple of its fields. A variant is its index and then its fields.
#[cfg(test)]
#[track_caller]
pub fn assert_layout(value: &impl Serialize, expected: &impl Serialize) {
    assert_eq!(format::encode(value).unwrap(), format::encode(expected).unwrap(), "the stored layout has changed");
}
