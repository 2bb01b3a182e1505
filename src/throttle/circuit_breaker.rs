//! A circuit breaker for the target: distinguishes an outage from errors caused by single records, schedules probes
//! during an outage, and fails the run after `max_outage`.

use std::time::{Duration, Instant};

use crate::error::{Result, fatal};
use crate::retry::{compute_backoff, create_outage_timeout_error, format_duration};
use crate::targets::TargetStatus;

/// Replaces `max_outage` for a target that the job has never reached, whose address is probably wrong.
const FIRST_CONTACT_TIMEOUT: Duration = Duration::from_secs(15);

/// A shorter outage is not logged, because brief throttling is a normal part of finding the rate limit.
const MIN_LOGGED_OUTAGE: Duration = Duration::from_secs(1);

pub struct CircuitBreaker {
    max_outage: Duration,
    /// In-doubt records cannot be resolved, so each failed probe makes its records unknown. Lowers the thresholds.
    is_doubt_unresolvable: bool,
    was_target_reached: bool,
    /// Both counts are reset by a successful call.
    server_error_count: u32,
    invalid_response_count: u32,
    outage: Option<Outage>,
}

struct Outage {
    started_at: Instant,
    error_message: String,
    /// `None` while the circuit is closed, that is, while calls are not restricted.
    next_probe_at: Option<Instant>,
    probe_count: u32,
    is_logged: bool,
}

impl CircuitBreaker {
    pub fn new(max_outage: Duration, is_doubt_unresolvable: bool, was_target_reached: bool) -> Self {
        Self {
            max_outage,
            is_doubt_unresolvable,
            was_target_reached,
            server_error_count: 0,
            invalid_response_count: 0,
            outage: None,
        }
    }

    pub fn get_next_probe_time(&self) -> Option<Instant> {
        self.outage.as_ref()?.next_probe_at
    }

    /// After a server error, a probe may leave its records in doubt, so it should contain only one.
    pub fn needs_single_record_probe(&self) -> bool {
        self.server_error_count > 0 && self.get_next_probe_time().is_some()
    }

    pub fn get_wait_reason(&self) -> Option<&str> {
        self.outage.as_ref().filter(|outage| outage.is_logged).map(|outage| outage.error_message.as_str())
    }

    /// Time during which no call was attempted must not count towards `max_outage`.
    pub fn restart_outage_timer(&mut self, now: Instant) {
        if let Some(outage) = &mut self.outage {
            outage.started_at = now;
        }
    }

    /// Records the target's status after one call. An error must cancel the run.
    pub fn record_status(&mut self, status: &TargetStatus, call_started_at: Instant, now: Instant) -> Result<()> {
        self.was_target_reached |= !matches!(status, TargetStatus::Unreachable(_) | TargetStatus::NoRequest);
        let (error_message, must_open_circuit) = match status {
            TargetStatus::NoRequest => return Ok(()),
            TargetStatus::Fatal(error) => return Err(error.clone()),
            TargetStatus::Healthy => {
                self.record_success(call_started_at, now);
                return Ok(());
            }
            TargetStatus::Throttled(message, Some(retry_after)) if *retry_after > self.max_outage => {
                let cause = format!("{message}; it asks for a wait of {}", format_duration(*retry_after));
                return Err(create_outage_timeout_error(&cause, self.max_outage));
            }
            TargetStatus::Throttled(message, _) => (message, false),
            TargetStatus::Unreachable(message) => (message, true),
            TargetStatus::ServerError(message) => {
                self.server_error_count += 1;
                let threshold = if self.is_doubt_unresolvable { 2 } else { 3 };
                (message, self.server_error_count >= threshold)
            }
            TargetStatus::InvalidResponse(message) => return self.record_invalid_response(message),
        };
        let probes_may_lose_records = self.is_doubt_unresolvable && self.server_error_count > 0;
        let max_backoff = Duration::from_secs(if probes_may_lose_records { 30 } else { 5 });
        let outage = self.outage.get_or_insert_with(|| Outage {
            started_at: now,
            error_message: String::new(),
            next_probe_at: None,
            probe_count: 0,
            is_logged: false,
        });
        outage.error_message.clone_from(error_message);
        // A call that started before `next_probe_at` is not a probe, and does not extend the backoff.
        if must_open_circuit && outage.next_probe_at.is_none_or(|probe_at| call_started_at >= probe_at) {
            outage.next_probe_at = Some(now + compute_backoff(outage.probe_count, max_backoff));
            outage.probe_count += 1;
        }
        let has_long_retry_after =
            matches!(status, TargetStatus::Throttled(_, Some(retry_after)) if *retry_after > MIN_LOGGED_OUTAGE);
        let timeout =
            if self.was_target_reached { self.max_outage } else { self.max_outage.min(FIRST_CONTACT_TIMEOUT) };
        let elapsed = now - outage.started_at;
        if !outage.is_logged && (outage.probe_count > 1 || has_long_retry_after || elapsed > MIN_LOGGED_OUTAGE) {
            outage.is_logged = true;
            log::warn!("{error_message}; retrying for up to {}", format_duration(timeout));
        }
        if elapsed <= timeout {
            Ok(())
        } else if self.was_target_reached {
            Err(create_outage_timeout_error(error_message, timeout))
        } else {
            Err(fatal!("{error_message}; this job has never reached the target, so check its address"))
        }
    }

    fn record_invalid_response(&mut self, message: &str) -> Result<()> {
        self.invalid_response_count += 1;
        let threshold = if self.is_doubt_unresolvable { 3 } else { 10 };
        if self.invalid_response_count < threshold {
            return Ok(());
        }
        Err(fatal!(
            "{message}. {} consecutive responses were invalid; check the job file against the target's responses",
            self.invalid_response_count
        ))
    }

    /// A call that started before the outage does not close an open circuit.
    fn record_success(&mut self, call_started_at: Instant, now: Instant) {
        self.server_error_count = 0;
        self.invalid_response_count = 0;
        let ended_outage =
            self.outage.take_if(|outage| call_started_at >= outage.started_at || outage.next_probe_at.is_none());
        if let Some(outage) = ended_outage
            && outage.is_logged
        {
            log::info!("the target recovered after {}", format_duration(now - outage.started_at));
        }
    }
}
