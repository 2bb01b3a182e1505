//! Enforces `max_write_units_per_second` across all sessions.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::token_bucket::TokenBucket;

use crate::targets::SharedLimit;

/// Limits each sleep, so that a sender thread notices cancellation promptly.
const MAX_SLEEP_TIME: Duration = Duration::from_millis(200);

/// The maximum unused time that later writes may consume. It compensates for late wake-ups.
const MAX_BURST_TIME: Duration = Duration::from_millis(20);

pub struct WriteUnitLimiter {
    total_units_per_second: f64,
    /// The number of workers that share the limit equally.
    worker_count: AtomicUsize,
    bucket: Mutex<TokenBucket>,
}

/// A write costs one unit per KiB, rounded up.
pub fn compute_write_units(item_size: usize) -> usize {
    item_size.div_ceil(1024).max(1)
}

impl WriteUnitLimiter {
    pub fn new(total_units_per_second: f64) -> Self {
        let mut bucket = TokenBucket::new(MAX_BURST_TIME);
        bucket.refill(Instant::now(), Some(total_units_per_second));
        Self { total_units_per_second, worker_count: AtomicUsize::new(1), bucket: Mutex::new(bucket) }
    }

    fn get_worker_rate(&self) -> f64 {
        self.total_units_per_second / self.worker_count.load(Relaxed) as f64
    }

    /// A tenth of the per-second limit, which spreads the writes evenly over each second.
    pub fn get_max_request_units(&self) -> usize {
        (self.get_worker_rate() / 10.0) as usize
    }

    /// Blocks until `write_units` may be written. Returns false if that takes longer than `MAX_SLEEP_TIME`.
    pub fn try_acquire(&self, write_units: usize) -> bool {
        let rate = Some(self.get_worker_rate());
        let mut bucket = self.bucket.lock();
        let now = Instant::now();
        bucket.refill(now, rate);
        let delay = bucket.get_delay(now, rate);
        let is_acquired = delay <= MAX_SLEEP_TIME;
        if is_acquired {
            bucket.charge(write_units as f64);
        }
        drop(bucket);
        std::thread::sleep(delay.min(MAX_SLEEP_TIME));
        is_acquired
    }
}

impl SharedLimit for WriteUnitLimiter {
    fn set_worker_count(&self, worker_count: usize) {
        self.worker_count.store(worker_count, Relaxed);
    }
}
