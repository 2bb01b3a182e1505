//! Limits the load on a source: caps the rows read each second, and pauses reads while a server is overloaded.

use std::sync::Arc;
use std::time::Duration;

use crossbeam::channel::{self, RecvTimeoutError, Sender};
use parking_lot::Mutex;

pub use super::row_rate_limiter::RowRateLimiter;
use super::{LoadProbe, WaitReasons};
use crate::cancellation::CancellationToken;
use crate::config::{DatabaseConfig, Job};
use crate::retry::OutageTracker;

const PROBE_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LoadStatus {
    /// The first probe has not finished.
    Unknown,
    Clear,
    Throttled,
}

/// Probes one source on a background thread until it is dropped.
pub struct LoadMonitor {
    status: Arc<Mutex<LoadStatus>>,
    /// Dropping it disconnects the channel, which ends the thread.
    _shutdown_sender: Sender<()>,
}

impl LoadMonitor {
    pub fn start(
        job: &Job,
        source: &DatabaseConfig,
        cancellation: &CancellationToken,
        wait_reasons: &WaitReasons,
    ) -> Self {
        let (shutdown_sender, shutdown_receiver) = channel::bounded(0);
        if !job.source.throttle_config.has_probes() {
            return Self { status: Arc::new(LoadStatus::Clear.into()), _shutdown_sender: shutdown_sender };
        }
        let status = Arc::new(Mutex::new(LoadStatus::Unknown));
        let monitor = Self { status: Arc::clone(&status), _shutdown_sender: shutdown_sender };
        let cancellation = cancellation.clone();
        let wait_reasons = wait_reasons.clone();
        let mut probe = LoadProbe::new(&job.source.throttle_config, &source.endpoint);
        let mut outage_tracker = OutageTracker::new(job.max_outage);
        let role = source.endpoint.role.clone();
        let component = format!("{role} probe");
        // The thread is never joined, because it may be blocked on an unresponsive server.
        std::thread::spawn(move || {
            let mut paused_at = None;
            loop {
                // A failed probe also pauses reads, since the server may be overloaded. Only that kind of pause counts
                // towards `max_outage`.
                let throttle_reason = match probe.get_throttle_reason() {
                    Ok(reason) => {
                        outage_tracker.record_success();
                        reason
                    }
                    Err(error) => {
                        if let Err(fatal_error) = outage_tracker.get_retry_delay(error.clone()) {
                            cancellation.cancel_with_error(fatal_error);
                        }
                        Some(error.message)
                    }
                };
                if let Some(reason) = throttle_reason {
                    let since = *paused_at.get_or_insert_with(|| {
                        log::warn!("pausing reads from the {role}: {reason}");
                        jiff::Timestamp::now()
                    });
                    let message = format!("reads from the {role} have been paused since {since:.0}: {reason}");
                    wait_reasons.set(&component, Some(&message));
                    *status.lock() = LoadStatus::Throttled;
                } else {
                    if paused_at.take().is_some() {
                        log::info!("resuming reads from the {role}");
                    }
                    wait_reasons.set(&component, None);
                    *status.lock() = LoadStatus::Clear;
                }
                if shutdown_receiver.recv_timeout(PROBE_INTERVAL) != Err(RecvTimeoutError::Timeout) {
                    wait_reasons.set(&component, None);
                    return;
                }
            }
        });
        monitor
    }

    pub fn get_status(&self) -> LoadStatus {
        *self.status.lock()
    }
}
