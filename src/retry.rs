//! Exponential backoff, and the retry policy that applies until `max_outage` elapses.

use std::time::{Duration, Instant};

use crate::cancellation::CancellationToken;
use crate::error::{Error, Result, fatal};

/// Exponential backoff from 200 ms to `max_delay`, with ±25% jitter so that retries are not synchronized.
pub fn compute_backoff(attempt_count: u32, max_delay: Duration) -> Duration {
    let delay = Duration::from_millis(200) * 2u32.pow(attempt_count.min(12));
    delay.min(max_delay).mul_f64(0.75 + fastrand::f64() / 2.0)
}

/// Tracks the duration and the failed attempts of one server's outage.
pub struct OutageTracker {
    max_outage: Duration,
    started_at: Option<Instant>,
    attempt_count: u32,
}

impl OutageTracker {
    pub fn new(max_outage: Duration) -> Self {
        Self { max_outage, started_at: None, attempt_count: 0 }
    }

    /// Returns the delay before the next attempt, or an error if `error` is not an outage or `max_outage` has elapsed.
    pub fn get_retry_delay(&mut self, error: Error) -> Result<Duration> {
        if !error.is_outage() {
            return Err(error);
        }
        let elapsed = self.started_at.get_or_insert_with(Instant::now).elapsed();
        if elapsed > self.max_outage {
            return Err(create_outage_timeout_error(&error.message, self.max_outage));
        }
        self.attempt_count += 1;
        match self.attempt_count {
            // The first retry is immediate and is not logged: the server may only have closed an idle connection.
            1 => return Ok(Duration::ZERO),
            2 => log::warn!("{error}; retrying, and waiting up to {} for the server", format_duration(self.max_outage)),
            _ => log::debug!("{error}"),
        }
        Ok(compute_backoff(self.attempt_count - 2, Duration::from_secs(3)))
    }

    pub fn is_in_outage(&self) -> bool {
        self.attempt_count > 1
    }

    pub fn record_success(&mut self) {
        if let Some(started_at) = self.started_at.filter(|_| self.is_in_outage()) {
            log::info!("the server is available again after {}", format_duration(started_at.elapsed()));
        }
        *self = Self::new(self.max_outage);
    }

    /// Calls `attempt` until it succeeds. After cancellation, an outage error is returned unchanged.
    pub fn retry_during_outage<T>(
        &mut self,
        cancellation: &CancellationToken,
        mut attempt: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        loop {
            match attempt() {
                Ok(value) => {
                    self.record_success();
                    return Ok(value);
                }
                Err(error) => {
                    let delay = self.get_retry_delay(error.clone())?;
                    if !cancellation.sleep(delay) && self.is_in_outage() {
                        return Err(error);
                    }
                }
            }
        }
    }
}

pub fn create_outage_timeout_error(cause: &str, max_outage: Duration) -> Error {
    fatal!(
        "{cause}; gave up after {}. Progress is saved: run again when the server is available, or increase `max_outage`",
        format_duration(max_outage)
    )
}

/// Formats `duration` for display: `1h 2m`, `45s`.
pub fn format_duration(duration: Duration) -> String {
    match duration.as_secs() {
        0..10 => format!("{:.1}s", duration.as_secs_f64()),
        seconds @ 10..120 => format!("{seconds}s"),
        seconds @ 120..3600 => format!("{}m {}s", seconds / 60, seconds % 60),
        seconds => format!("{}h {}m", seconds / 3600, seconds / 60 % 60),
    }
}
