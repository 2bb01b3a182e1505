//! Polling and synchronization helpers, which replace fixed sleeps in tests.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

/// The time after which a test is considered hung. It is long enough for a heavily loaded machine.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);

/// Polls until `condition` is true. Panics with `description` after [`DEFAULT_TIMEOUT`].
#[track_caller]
pub fn wait_until(description: &str, condition: impl FnMut() -> bool) {
    assert!(wait_with_timeout(DEFAULT_TIMEOUT, condition), "timed out waiting until {description}");
}

/// Returns whether `condition` became true within `timeout`.
pub fn wait_with_timeout(timeout: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let started_at = Instant::now();
    while !condition() {
        if started_at.elapsed() > timeout {
            return false;
        }
        thread::sleep((started_at.elapsed() / 20).clamp(Duration::from_millis(1), Duration::from_millis(25)));
    }
    true
}

/// Blocks threads, such as request handlers, until the test calls `open` or [`DEFAULT_TIMEOUT`] elapses.
#[derive(Clone, Default)]
pub struct Latch {
    open: Arc<AtomicBool>,
    arrivals: Arc<AtomicUsize>,
}

impl Latch {
    pub fn wait(&self) {
        self.arrivals.fetch_add(1, Ordering::SeqCst);
        wait_with_timeout(DEFAULT_TIMEOUT, || self.open.load(Ordering::SeqCst));
    }

    /// The number of calls to `wait` so far.
    pub fn arrival_count(&self) -> usize {
        self.arrivals.load(Ordering::SeqCst)
    }

    pub fn open(&self) {
        self.open.store(true, Ordering::SeqCst);
    }
}

/// False for a zombie, which has no command line.
pub fn is_process_alive(pid: &str) -> bool {
    std::fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|command_line| !command_line.is_empty())
}
