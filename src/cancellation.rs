//! The cancellation token for graceful shutdown.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::error::Error;

/// The interval at which a blocked thread checks for cancellation.
pub const POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Clone, Debug)]
pub enum CancellationReason {
    Interrupted,
    Failed(Error),
}

#[derive(Clone, Default)]
pub struct CancellationToken(Arc<CancellationState>);

#[derive(Default)]
struct CancellationState {
    is_cancelled: AtomicBool,
    reason: Mutex<Option<CancellationReason>>,
    condvar: Condvar,
}

impl CancellationToken {
    /// Keeps the first `reason`, because later errors are usually its consequences.
    pub fn cancel(&self, reason: CancellationReason) {
        self.0.reason.lock().get_or_insert(reason);
        self.0.is_cancelled.store(true, Ordering::SeqCst);
        self.0.condvar.notify_all();
    }

    pub fn cancel_with_error(&self, error: Error) {
        self.cancel(CancellationReason::Failed(error));
    }

    pub fn is_cancelled(&self) -> bool {
        self.0.is_cancelled.load(Ordering::SeqCst)
    }

    pub fn get_reason(&self) -> Option<CancellationReason> {
        self.0.reason.lock().clone()
    }

    /// Returns false if the token is cancelled before `duration` elapses.
    pub fn sleep(&self, duration: Duration) -> bool {
        let mut reason = self.0.reason.lock();
        self.0.condvar.wait_while_for(&mut reason, |reason| reason.is_none(), duration);
        reason.is_none()
    }
}
