//! Free-space checks for the file system that holds a ledger.

use std::path::Path;

use crate::error::{Result, fatal};

/// Reserved for the last commits of a run that is stopping, and for sled's compaction.
pub const RESERVED_BYTES: u64 = 32 << 20;

pub fn get_free_bytes(directory: &Path) -> rustix::io::Result<u64> {
    rustix::fs::statvfs(directory).map(|stats| stats.f_bavail.saturating_mul(stats.f_frsize))
}

/// Fails if fewer than `RESERVED_BYTES` are free. A file system that reports no statistics passes.
pub fn check_free_space(directory: &Path) -> Result<()> {
    match get_free_bytes(directory) {
        Ok(free_bytes) if free_bytes < RESERVED_BYTES => Err(fatal!(
            "the disk of {} is nearly full ({} MiB free, and the ledger needs {}); free some space and run again",
            directory.display(),
            free_bytes >> 20,
            RESERVED_BYTES >> 20
        )),
        _ => Ok(()),
    }
}
