//! Concurrency and rate limits that the mock API enforces without advertising them in headers.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// The burst tolerance of the rate limiter.
const BURST: Duration = Duration::from_millis(100);

pub struct Limits {
    max_concurrent: usize,
    active_count: AtomicUsize,
    interval: Duration,
    /// The theoretical arrival time of the next request, as in the generic cell rate algorithm.
    next_arrival_at: Mutex<Instant>,
}

/// Counts towards `max_concurrent` until dropped.
pub struct Permit<'a>(&'a AtomicUsize);

impl Limits {
    pub fn new(max_concurrent: Option<usize>, max_per_second: Option<u32>) -> Self {
        Self {
            max_concurrent: max_concurrent.unwrap_or(usize::MAX),
            active_count: 0.into(),
            interval: max_per_second.map_or(Duration::ZERO, |rate| Duration::from_secs(1) / rate),
            next_arrival_at: Mutex::new(Instant::now()),
        }
    }

    pub fn active_count(&self) -> usize {
        self.active_count.load(Ordering::SeqCst)
    }

    pub fn try_acquire(&self) -> Option<Permit<'_>> {
        let mut next_arrival_at = self.next_arrival_at.lock();
        let now = Instant::now();
        if self.active_count() >= self.max_concurrent || *next_arrival_at > now + BURST {
            return None;
        }
        *next_arrival_at = now.max(*next_arrival_at) + self.interval;
        self.active_count.fetch_add(1, Ordering::SeqCst);
        Some(Permit(&self.active_count))
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::SeqCst);
    }
}
