//! Reads a ledger whose disk is full. sled writes whenever it opens, so a reader opens a temporary copy elsewhere.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tempfile::TempDir;

use super::open::open_sled;
use crate::ledger::disk_space::check_free_space;

/// The temporary directory is often on the same disk as the ledger.
const SHARED_MEMORY: &str = "/dev/shm";

/// `None` if no directory has enough free space for the copy. It is deleted when the `TempDir` is dropped.
pub fn open_copy(sled_directory: &Path) -> Option<(sled::Db, TempDir)> {
    let open_in = |parent: &Path| -> sled::Result<_> {
        let copy = tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir_in(parent)?;
        copy_directory(sled_directory, copy.path())?;
        Ok((open_sled(copy.path())?, copy))
    };
    let parents = [tempfile::env::temp_dir(), SHARED_MEMORY.into()];
    parents.iter().filter(|parent| check_free_space(parent).is_ok()).find_map(|parent| {
        open_in(parent).inspect_err(|error| log::debug!("cannot copy the ledger to {}: {error}", parent.display())).ok()
    })
}

fn copy_directory(source: &Path, destination: &Path) -> io::Result<()> {
    for entry in source.read_dir()? {
        let entry = entry?;
        let path = destination.join(entry.file_name());
        if entry.file_type()?.is_dir() {
            fs::create_dir(&path)?;
            copy_directory(&entry.path(), &path)?;
        } else {
            fs::copy(entry.path(), &path)?;
        }
    }
    Ok(())
}
