//! The exclusive file lock on a state directory. The kernel releases it when its process ends, also after a crash.

use std::fs::{DirBuilder, File, OpenOptions, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::error::{Result, fatal};

/// A reader finishes soon. A writer that was just killed may not have released the lock yet.
const READER_TIMEOUT: Duration = Duration::from_secs(60);
const WRITER_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

pub struct Lock {
    directory: PathBuf,
    pub(super) access: Access,
    _file: File,
}

pub enum LockAttempt {
    Acquired(Lock),
    /// Another process holds the lock. `holder` describes that process.
    Contended {
        holder: String,
    },
}

impl Lock {
    /// Creates `directory` if it does not exist.
    pub fn acquire_for_writing(directory: &Path) -> Result<Self> {
        let started_at = Instant::now();
        loop {
            let holder = match Self::try_acquire(directory, Access::Write)? {
                LockAttempt::Acquired(lock) => return Ok(lock),
                LockAttempt::Contended { holder } => holder,
            };
            let timeout = if holder.ends_with("reading") { READER_TIMEOUT } else { WRITER_TIMEOUT };
            if started_at.elapsed() > timeout {
                return Err(fatal!(
                    "the state in {} is in use by another rowferry ({holder}); wait for it or stop it. \
                     `rowferry status` shows its progress",
                    directory.display()
                ));
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    pub fn try_acquire(directory: &Path, access: Access) -> Result<LockAttempt> {
        Self::try_lock_file(directory, access).map_err(|error| {
            fatal!("cannot use the state directory {}: {error}; check its owner, or set `state`", directory.display())
        })
    }

    fn try_lock_file(directory: &Path, access: Access) -> io::Result<LockAttempt> {
        let path = directory.join("lock");
        if !path.exists() {
            DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
        }
        let file = OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(&path)?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                return Ok(LockAttempt::Contended { holder: std::fs::read_to_string(&path)?.trim().to_owned() });
            }
            Err(TryLockError::Error(error)) => return Err(error),
        }
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let activity = if access == Access::Read { "reading" } else { "running" };
        // Padded rather than truncated, so that the write needs no new block on a full disk.
        let holder = format!("{:<127}\n", format!("pid {} on {host}, {activity}", std::process::id()));
        match file.write_all_at(holder.as_bytes(), 0) {
            // On a copy-on-write file system it can still fail, and a reader does not need it.
            Err(_) if access == Access::Read => {}
            written => written?,
        }
        // A copied directory may have lost its mode. One that holds other files belongs to the user, and is not
        // changed.
        let is_state_file = |name: &str| name.starts_with("ledger") || ["lock", "socket"].contains(&name);
        if directory.read_dir()?.flatten().all(|entry| is_state_file(&entry.file_name().to_string_lossy())) {
            let _ = std::fs::set_permissions(directory, Permissions::from_mode(0o700));
        }
        Ok(LockAttempt::Acquired(Self { directory: directory.to_owned(), access, _file: file }))
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }
}
