//! Opens sled's database, and works around the files and the lock that its previous user may have left.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

const CACHE_BYTES: u64 = 8 << 20;
/// sled's background threads hold its file lock briefly after the database is closed.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);

pub fn open_sled(sled_directory: &Path) -> sled::Result<sled::Db> {
    // A crash during an open leaves a partial snapshot, which sled would use as the newest.
    for entry in sled_directory.read_dir().into_iter().flatten().flatten() {
        if entry.path().extension().is_some_and(|extension| extension == "generating") {
            fs::remove_file(entry.path())?;
        }
    }
    let started_at = Instant::now();
    loop {
        let open = || sled::Config::new().path(sled_directory).cache_capacity(CACHE_BYTES).open();
        let result = std::panic::catch_unwind(open)
            .unwrap_or_else(|_| Err(sled::Error::ReportableBug("it cannot be opened".to_owned())));
        match result {
            Err(sled::Error::Io(error))
                if error.to_string().contains("acquire lock") && started_at.elapsed() < LOCK_TIMEOUT =>
            {
                std::thread::sleep(Duration::from_millis(5));
            }
            result => return result,
        }
    }
}
