//! A durable key-value store on sled. It adds fsyncs, limits the size of values, and detects lost commits.
//!
//! sled treats a corrupt log as a torn write, and silently keeps only what precedes the corruption. So each commit has
//! a serial number, which is afterwards written to a separate file too. A store whose number is lower than that file's
//! has lost commits.
//!
//! A value that exceeds one page is empty under its own key, and is a blob under [`to_overflow_key`]. The commit that
//! first writes one raises the format to [`format::OVERFLOW_VERSION`], so that an older release refuses the ledger.

mod batch;
mod copy;
mod error;
mod open;
mod records;

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::{Mutex, MutexGuard, RwLock, RwLockReadGuard};
use serde::de::DeserializeOwned;

use self::batch::PAGE_BYTES;
pub use self::batch::{WriteBatch, compress};
use self::error::{build_corruption_error, build_open_error, build_write_error};
use self::open::open_sled;
use super::disk_space::check_free_space;
use super::format::{self, KeyPrefix, to_overflow_key};
use super::lock::Access;
use crate::error::{Result, fatal};
use crate::failpoint;

/// An open replays all that was written since the previous open. This many bytes take about 20 ms.
const MAX_REPLAY_BYTES: u64 = 8 << 20;
/// The approximate size of a commit in sled's log, without its keys and values.
const COMMIT_OVERHEAD_BYTES: u64 = 256;

const LEDGER_DIRECTORY: &str = "ledger";
/// A marker file that exists until the first commit, so that a crash during creation is not reported as corruption.
const CREATION_MARKER: &str = "creating";

pub struct Store {
    db: sled::Db,
    path: PathBuf,
    log: File,
    serial_file: File,
    commit_state: Mutex<CommitState>,
    /// Held exclusively while a batch is applied, so that a reader of several keys sees only whole commits.
    commit_lock: RwLock<()>,
    may_have_overflow: AtomicBool,
    /// Whether an earlier release may have left values of more than one page.
    needs_paging: Mutex<bool>,
    /// Holds `db`, if that is a copy for reading. Declared after it, so that it is deleted after `db` is closed.
    copy: Option<tempfile::TempDir>,
}

#[derive(Default)]
struct CommitState {
    /// The serial number of the last commit.
    serial: u64,
    bytes_since_open: u64,
}

impl Store {
    pub fn open(state_directory: &Path, access: Access) -> Result<Option<Self>> {
        let path = state_directory.join(LEDGER_DIRECTORY);
        let exists = |path: PathBuf| path.try_exists().map_err(|error| build_open_error(state_directory, error));
        if !exists(path.clone())? || exists(path.join(CREATION_MARKER))? {
            return Ok(None);
        }
        // sled would silently create an empty database.
        if !exists(path.join("sled/db"))? {
            return Err(build_corruption_error(state_directory, "its main file is missing"));
        }
        let store = Self::open_database(path, access)?;
        match store.get::<u32>(&format::VERSION_KEY)? {
            Some(format::VERSION) => *store.needs_paging.lock() = true,
            Some(format::OVERFLOW_VERSION) => store.may_have_overflow.store(true, SeqCst),
            Some(version) => {
                return Err(fatal!(
                    "the ledger in {} has format {version}, from a newer rowferry; this one reads formats up to {}. Upgrade rowferry",
                    state_directory.display(),
                    format::OVERFLOW_VERSION
                ));
            }
            None => return Err(build_corruption_error(state_directory, "it has lost its contents")),
        }
        let serial = store.get::<u64>(&format::SERIAL_KEY)?.unwrap_or(0);
        let mut recorded_serial = [0; 8];
        // The serial file is not fsynced, so after a power failure it may be stale or empty. It is never ahead.
        if store.serial_file.read_exact_at(&mut recorded_serial, 0).is_ok()
            && u64::from_be_bytes(recorded_serial) > serial
        {
            return Err(build_corruption_error(state_directory, "it has lost some of its commits"));
        }
        store.commit_state.lock().serial = serial;
        Ok(Some(store))
    }

    pub fn create(state_directory: &Path) -> Result<Self> {
        let path = state_directory.join(LEDGER_DIRECTORY);
        let staging_directory = state_directory.join("ledger.new");
        let prepare = || {
            for leftover in [&staging_directory, &path].into_iter().filter(|leftover| leftover.exists()) {
                // Renamed first, so that a crash cannot leave a partly deleted ledger without its marker.
                fs::rename(leftover, &staging_directory).and_then(|()| fs::remove_dir_all(&staging_directory))?;
            }
            DirBuilder::new().mode(0o700).create(&staging_directory)?;
            File::create(staging_directory.join(CREATION_MARKER))?;
            fs::rename(&staging_directory, &path)
        };
        prepare().map_err(|error| build_write_error(state_directory, error))?;
        let store = Self::open_database(path, Access::Write)?;
        let mut batch = WriteBatch::default();
        batch.put(&format::VERSION_KEY, &format::VERSION)?;
        store.commit(batch)?;
        let parents = [
            Some(store.path.as_path()),
            Some(state_directory),
            state_directory.parent().filter(|parent| parent.is_dir()),
        ];
        fs::remove_file(store.path.join(CREATION_MARKER))
            .and_then(|()| parents.into_iter().flatten().try_for_each(|directory| File::open(directory)?.sync_all()))
            .map_err(|error| build_write_error(state_directory, error))?;
        Ok(store)
    }

    pub fn archive(state_directory: &Path) -> Result<Option<PathBuf>> {
        let path = state_directory.join(LEDGER_DIRECTORY);
        let archive_path = state_directory
            .join(format!("{LEDGER_DIRECTORY}.{}", jiff::Timestamp::now().strftime("%Y%m%dT%H%M%S%.3fZ")));
        if !path.exists() {
            return Ok(None);
        }
        fs::rename(&path, &archive_path).map_err(|error| build_write_error(state_directory, error))?;
        Ok(Some(archive_path))
    }

    fn open_database(path: PathBuf, access: Access) -> Result<Self> {
        let state_directory = path.parent().unwrap_or(&path);
        let sled_directory = path.join("sled");
        let (db, copy) = open_for_access(&sled_directory, access).map_err(|error| match error {
            sled::Error::Io(error)
                if !matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::InvalidData) =>
            {
                build_open_error(state_directory, error)
            }
            other => build_corruption_error(state_directory, other),
        })?;
        failpoint::trigger_failpoint("opening");
        let open_files = || {
            if copy.is_none() {
                sync_files(&sled_directory)?;
            }
            let serial_file =
                OpenOptions::new().read(true).write(true).create(true).truncate(false).open(path.join("serial"))?;
            Ok((File::open(sled_directory.join("db"))?, serial_file))
        };
        let (log, serial_file) = open_files().map_err(|error: io::Error| build_write_error(state_directory, error))?;
        Ok(Self {
            db,
            log,
            serial_file,
            commit_state: Mutex::default(),
            commit_lock: RwLock::new(()),
            may_have_overflow: false.into(),
            needs_paging: false.into(),
            copy,
            path,
        })
    }

    /// sled takes its snapshot only when it opens, so a run that wrote much opens it once more.
    pub fn close(self) {
        let written_bytes = self.commit_state.lock().bytes_since_open;
        let sled_directory = self.path.join("sled");
        drop(self);
        if written_bytes > MAX_REPLAY_BYTES && open_sled(&sled_directory).is_ok() {
            let _ = sync_files(&sled_directory);
        }
    }

    pub fn commit(&self, batch: WriteBatch) -> Result<()> {
        if self.copy.is_some() {
            return Err(build_write_error(self.state_directory(), "its disk is full"));
        }
        self.ensure_paged()?;
        self.apply_changes(batch)
    }

    /// Must precede any change that depends on which pages exist.
    fn ensure_paged(&self) -> Result<()> {
        let mut needs_paging = self.needs_paging.lock();
        if *needs_paging {
            self.page_large_records()?;
            *needs_paging = false;
        }
        Ok(())
    }

    fn put_encoded(&self, key: &[u8], bytes: &[u8], batch: &mut WriteBatch) -> Result<()> {
        if self.may_have_overflow.load(SeqCst) {
            self.remove_by_prefix(&to_overflow_key(key), batch)?;
        }
        if bytes.len() <= PAGE_BYTES {
            batch.put_bytes(key, bytes);
            return Ok(());
        }
        self.may_have_overflow.store(true, SeqCst);
        batch.put_bytes(key, &[]);
        batch.replace_blob(&to_overflow_key(key), 0, bytes)?;
        batch.put(&format::VERSION_KEY, &format::OVERFLOW_VERSION)
    }

    /// The caller must hold the guard of `block_commits`.
    fn read_encoded(&self, key: &[u8], inline: &[u8]) -> Result<Vec<u8>> {
        if inline.is_empty() { self.read_blob(&to_overflow_key(key)) } else { Ok(inline.to_vec()) }
    }

    /// Pages the large values that an earlier release wrote, whose leaves would otherwise keep going to blob files.
    fn page_large_records(&self) -> Result<()> {
        let mut batch = WriteBatch::default();
        for prefix in [format::TABLE_PREFIX, [KeyPrefix::Header as u8]] {
            for entry in self.db.scan_prefix(prefix) {
                let (key, bytes) = entry.map_err(|error| build_corruption_error(self.state_directory(), error))?;
                if bytes.len() > PAGE_BYTES {
                    self.put_encoded(&key, &bytes, &mut batch)?;
                }
            }
        }
        if batch.byte_count == 0 {
            return Ok(());
        }
        self.apply_changes(batch)?;
        // A leaf may have gone to a blob file once more while its values were being replaced.
        sync_files(&self.path.join("sled/blobs")).map_err(|error| build_write_error(self.state_directory(), error))
    }

    fn apply_changes(&self, mut batch: WriteBatch) -> Result<()> {
        let mut commit_state = self.commit_state.lock();
        commit_state.serial += 1;
        commit_state.bytes_since_open += batch.byte_count + COMMIT_OVERHEAD_BYTES;
        batch.put(&format::SERIAL_KEY, &commit_state.serial)?;
        let applied = {
            let _exclusive = self.commit_lock.write();
            self.db.apply_batch(batch.operations)
        };
        // sled's flush writes the log but does not fsync it.
        applied.and_then(|()| self.db.flush()).map_err(|error| build_write_error(self.state_directory(), error))?;
        let synced =
            self.log.sync_data().and_then(|()| self.serial_file.write_all_at(&commit_state.serial.to_be_bytes(), 0));
        // The ledger thread commits continuously, and would starve another thread that waits for the lock.
        MutexGuard::unlock_fair(commit_state);
        synced.map_err(|error| build_write_error(self.state_directory(), error))
    }

    /// While the guard is held, reads see only whole commits.
    pub fn block_commits(&self) -> RwLockReadGuard<'_, ()> {
        self.commit_lock.read()
    }

    /// For a value that may have overflow pages, the caller must hold the guard of `block_commits`.
    pub fn get<T: DeserializeOwned>(&self, key: &[u8]) -> Result<Option<T>> {
        let bytes = self.db.get(key).map_err(|error| build_corruption_error(self.state_directory(), error))?;
        bytes.map(|bytes| self.require_decoded(format::decode(&self.read_encoded(key, &bytes)?))).transpose()
    }

    /// Concatenates and decompresses the pages under `prefix`. Empty if there are none.
    pub fn read_blob(&self, prefix: &[u8]) -> Result<Vec<u8>> {
        let mut compressed = Vec::new();
        for page in self.db.scan_prefix(prefix).values() {
            compressed.extend_from_slice(&page.map_err(|error| build_corruption_error(self.state_directory(), error))?);
        }
        if compressed.is_empty() { Ok(compressed) } else { self.require_decoded(zstd::decode_all(&*compressed).ok()) }
    }

    /// The key prefix of each blob whose key starts with `key_start`.
    pub fn list_blob_prefixes(&self, key_start: &[u8]) -> Result<Vec<Vec<u8>>> {
        let keys = self.db.scan_prefix(key_start).keys().collect::<sled::Result<Vec<_>>>();
        let keys = keys.map_err(|error| build_corruption_error(self.state_directory(), error))?;
        Ok(keys.iter().filter_map(|key| key.strip_suffix(&[0; 4])).map(<[u8]>::to_vec).collect())
    }

    /// Decodes a blob, and so a value of any size.
    pub fn read_document<T: DeserializeOwned>(&self, prefix: &[u8]) -> Result<Option<T>> {
        let _commit_guard = self.block_commits();
        let bytes = self.read_blob(prefix)?;
        (!bytes.is_empty()).then(|| self.require_decoded(format::decode(&bytes))).transpose()
    }

    pub fn count_pages(&self, prefix: &[u8]) -> u32 {
        self.db.scan_prefix(prefix).count() as u32
    }

    pub fn replace_document(&self, prefix: &[u8], bytes: &[u8], batch: &mut WriteBatch) -> Result<()> {
        batch.replace_blob(prefix, self.count_pages(prefix), bytes).map(drop)
    }

    pub fn remove_all(&self, prefix: &[u8], batch: &mut WriteBatch) -> Result<()> {
        self.ensure_paged()?;
        if self.may_have_overflow.load(SeqCst) {
            self.remove_by_prefix(&to_overflow_key(prefix), batch)?;
        }
        self.remove_by_prefix(prefix, batch)
    }

    fn remove_by_prefix(&self, prefix: &[u8], batch: &mut WriteBatch) -> Result<()> {
        for key in self.db.scan_prefix(prefix).keys() {
            batch.operations.remove(key.map_err(|error| build_corruption_error(self.state_directory(), error))?);
        }
        Ok(())
    }

    pub fn require_decoded<T>(&self, value: Option<T>) -> Result<T> {
        value.ok_or_else(|| build_corruption_error(self.state_directory(), "a stored value is missing or corrupt"))
    }

    fn state_directory(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }
}

/// A reader falls back to a temporary copy if the disk has no space for what sled writes when it opens.
fn open_for_access(sled_directory: &Path, access: Access) -> sled::Result<(sled::Db, Option<tempfile::TempDir>)> {
    let open_in_place = || open_sled(sled_directory).map(|db| (db, None));
    let open_copy = || copy::open_copy(sled_directory).map(|(db, directory)| (db, Some(directory)));
    match access {
        Access::Write => open_in_place(),
        Access::Read if check_free_space(sled_directory).is_err() => open_copy().map_or_else(open_in_place, Ok),
        Access::Read => open_in_place().or_else(|error| match &error {
            sled::Error::Io(cause)
                if matches!(cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) =>
            {
                open_copy().ok_or(error)
            }
            _ => Err(error),
        }),
    }
}

fn sync_files(directory: &Path) -> io::Result<()> {
    let entries = directory.read_dir()?.map(|entry| entry.map(|entry| entry.path()));
    entries.chain([Ok(directory.to_owned())]).try_for_each(|path| File::open(path?)?.sync_all())
}
