//! A byte semaphore that limits the memory of buffered rows, regardless of row size.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::{Condvar, FairMutex, Mutex};

use crate::cancellation::{CancellationToken, POLL_INTERVAL};

pub struct MemoryBudget {
    max_bytes: usize,
    usage: Mutex<Usage>,
    bytes_released: Condvar,
    /// Held by the first waiter in `reserve_fifo`.
    fifo_lock: FairMutex<()>,
}

#[derive(Default)]
struct Usage {
    bytes: usize,
    /// The part of `bytes` that is reserved indefinitely.
    pinned_bytes: usize,
}

/// Reserved bytes, which are released on drop.
pub struct MemoryReservation {
    budget: Arc<MemoryBudget>,
    bytes: usize,
    is_pinned: AtomicBool,
}

impl MemoryBudget {
    pub fn new(max_bytes: usize) -> Arc<Self> {
        Arc::new(Self {
            max_bytes,
            usage: Mutex::default(),
            bytes_released: Condvar::new(),
            fifo_lock: FairMutex::new(()),
        })
    }

    /// Blocks until `bytes` are available. Only readers block: later stages call `resize`, because they are the ones
    /// that release memory.
    pub fn reserve(self: &Arc<Self>, bytes: usize, cancellation: &CancellationToken) -> MemoryReservation {
        let mut usage = self.usage.lock();
        while usage.bytes > usage.pinned_bytes && usage.bytes + bytes > self.max_bytes && !cancellation.is_cancelled() {
            self.bytes_released.wait_for(&mut usage, POLL_INTERVAL);
        }
        usage.bytes += bytes;
        MemoryReservation { budget: Arc::clone(self), bytes, is_pinned: AtomicBool::new(false) }
    }

    /// As `reserve`, in FIFO order, so that small reservations cannot starve a large one.
    pub fn reserve_fifo(self: &Arc<Self>, bytes: usize, cancellation: &CancellationToken) -> MemoryReservation {
        let _fifo_guard = self.fifo_lock.lock();
        self.reserve(bytes, cancellation)
    }
}

impl MemoryReservation {
    pub fn resize(&mut self, bytes: usize) {
        let mut usage = self.budget.usage.lock();
        usage.bytes = usage.bytes + bytes - self.bytes;
        if *self.is_pinned.get_mut() {
            usage.pinned_bytes = usage.pinned_bytes + bytes - self.bytes;
        }
        if bytes < self.bytes {
            self.budget.bytes_released.notify_all();
        }
        self.bytes = bytes;
    }

    /// The bytes still count against the limit, but `reserve` does not block when only pinned bytes are in use.
    pub fn pin(&self) {
        let mut usage = self.budget.usage.lock();
        if !self.is_pinned.swap(true, Relaxed) {
            usage.pinned_bytes += self.bytes;
            self.budget.bytes_released.notify_all();
        }
    }

    /// A reservation of 0 bytes in the same budget.
    pub fn new_empty(&self) -> Self {
        Self { budget: Arc::clone(&self.budget), bytes: 0, is_pinned: AtomicBool::new(false) }
    }
}

impl Drop for MemoryReservation {
    fn drop(&mut self) {
        self.resize(0);
    }
}
