//! Named failpoints at which a debug build kills itself, for the crash tests. They are disabled in release builds.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::process::{Signal, getpid, kill_process};

struct Failpoint {
    name: String,
    remaining_hits: AtomicU64,
}

static ENABLED_FAILPOINT: OnceLock<Failpoint> = OnceLock::new();

/// Parses `NAME:N`. The process is killed when it reaches the failpoint `NAME` for the Nth time.
pub fn enable_failpoint(specification: &str) {
    let (name, hit_count) = specification.split_once(':').unwrap_or((specification, "1"));
    let remaining_hits = AtomicU64::new(hit_count.parse().unwrap_or(1));
    ENABLED_FAILPOINT.get_or_init(|| Failpoint { name: name.to_owned(), remaining_hits });
}

pub fn is_failpoint_enabled(name: &str) -> bool {
    cfg!(debug_assertions) && ENABLED_FAILPOINT.get().is_some_and(|failpoint| failpoint.name == name)
}

pub fn trigger_failpoint(name: &str) {
    if is_failpoint_enabled(name)
        && ENABLED_FAILPOINT.get().is_some_and(|failpoint| failpoint.remaining_hits.fetch_sub(1, Ordering::SeqCst) == 1)
    {
        // A panic would run destructors and flush the ledger, so this sends SIGKILL.
        let _ = kill_process(getpid(), Signal::KILL);
    }
}

/// Panics if the failpoint `name` is enabled, to test that a panic terminates the process.
pub fn trigger_panic_failpoint(name: &str) {
    assert!(!is_failpoint_enabled(name), "the failpoint `{name}` was triggered");
}
