//! The per-record state machine: maps the outcome of a call to the next transition. All exactly-once logic is here,
//! with no I/O and no clock.
//!
//! Invariant: a record that may be in the target is resent only if the target is idempotent, or a validated lookup
//! found it absent after the target's visibility delay.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::config::OnConflict;
use crate::record::{Cause, RecordError, SentDigests, State};
use crate::retry::compute_backoff;
use crate::targets::{Capabilities, RecordOutcome};

/// Maximum write attempts for a single record while other records succeed.
const MAX_ATTEMPTS: u32 = 6;
/// Maximum write attempts while no other record succeeds. It is higher because the cause may be an outage.
const MAX_ATTEMPTS_WITHOUT_SUCCESS: u32 = 15;
/// Maximum attempts for a record that the target acknowledges but does not store. Each takes the lookup's `wait`.
const MAX_ACKNOWLEDGED_ATTEMPTS: u32 = 3;
const FIRST_POLL_INTERVAL: Duration = Duration::from_millis(30);
const MAX_BACKOFF: Duration = Duration::from_secs(8);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Operation {
    #[default]
    Send,
    /// Replaces a different record in the target.
    Overwrite,
    Lookup,
    /// Looks up one record of a batch that was acknowledged in a response format that is not yet confirmed.
    ConfirmAcknowledgement,
    /// Looks up a record that is known to be in the target, to validate the lookup.
    ValidateLookup,
}

impl Operation {
    pub fn is_write(self) -> bool {
        matches!(self, Self::Send | Self::Overwrite)
    }
}

/// The retry state of the records of a batch, and their next operation.
#[derive(Clone, Debug, Default)]
pub struct AttemptState {
    pub operation: Operation,
    /// The latest time at which the target may have stored the records without confirming it.
    pub in_doubt_since: Option<Instant>,
    /// Number of failed write attempts that may be caused by these records. Outages and throttling are not counted.
    pub failed_attempts: u32,
    pub inconclusive_lookups: u32,
    /// The final state if a lookup finds the records absent. If `None`, absent records are sent.
    pub state_if_absent: Option<(State, RecordError)>,
    /// The batch was rejected, so it must be split before the next write.
    pub must_split: bool,
    /// There is no source row to send or to compare with.
    pub lacks_row: bool,
    /// The lookup cannot be validated, and the operator has confirmed that the records are absent.
    pub is_absence_assumed: bool,
    /// When a lookup first found the records absent after their last write.
    pub absent_since: Option<Instant>,
    /// The response to the last write, if it reported a success that is not yet confirmed.
    pub acknowledgement: Option<Acknowledgement>,
    /// Digests of what earlier runs may have sent for these records, if recorded.
    pub sent_digests: Option<Arc<SentDigests>>,
}

#[derive(Clone, Debug)]
pub struct Acknowledgement {
    /// Hash of the response's format.
    pub format_hash: u64,
    pub error: RecordError,
}

/// The timing and circumstances of one call to the target.
#[derive(Clone, Copy, Debug)]
pub struct CallContext {
    pub started_at: Instant,
    pub ended_at: Instant,
    /// The batch had exactly one record.
    pub is_single_record: bool,
    /// The target was unavailable or throttling, so a failure is not attributed to the records.
    pub is_target_unavailable: bool,
    /// Other records have been stored since these were first sent.
    pub has_other_successes: bool,
    /// The start time of the latest lookup that found a record before this call.
    pub last_found_at: Option<Instant>,
    /// Hash of the response's format, if it acknowledges records.
    pub format_hash: u64,
    /// A lookup has confirmed that this format means success, or the target has no lookup.
    pub is_format_confirmed: bool,
}

#[derive(Debug)]
pub enum Transition {
    Deliver,
    Finalize(State, RecordError),
    Retry {
        attempt_state: AttemptState,
        delay: Duration,
    },
    /// The records are absent. They are looked up again after the lookup has found another record.
    AwaitValidation(AttemptState),
    /// The records are unknown, as those of every other rejected batch would be, so the run must stop.
    Abort(RecordError),
    /// Whether the lookup found a record that is known to be in the target.
    LookupValidated(bool),
}

impl AttemptState {
    /// The initial state of records that an earlier run may have delivered, in doubt since `in_doubt_since`. Returns
    /// `None` if the target can neither look them up nor store them idempotently.
    pub fn in_doubt(capabilities: &Capabilities, in_doubt_since: Instant) -> Option<Self> {
        let needs_remote_id = capabilities.assigns_remote_ids && capabilities.supports_lookup;
        let operation =
            if capabilities.is_idempotent && !needs_remote_id { Operation::Send } else { Operation::Lookup };
        capabilities.can_resolve_in_doubt().then(|| Self {
            operation,
            in_doubt_since: Some(in_doubt_since),
            ..Self::default()
        })
    }

    fn retry_now(self, operation: Operation) -> Transition {
        self.retry_after(operation, Duration::ZERO)
    }

    fn retry_after(self, operation: Operation, delay: Duration) -> Transition {
        Transition::Retry { attempt_state: Self { operation, ..self }, delay }
    }

    /// Schedules a lookup, which fails the records with `error` if they are absent.
    fn fail_if_absent(self, error: &RecordError) -> Transition {
        Self { state_if_absent: Some((State::Failed, error.clone())), ..self }.retry_now(Operation::Lookup)
    }

    /// Whether the visibility delay of a record in doubt has elapsed at `instant`.
    pub fn is_visible_at(&self, capabilities: &Capabilities, instant: Instant) -> bool {
        self.get_remaining_delay(capabilities, instant).is_zero()
    }

    /// Whether the lookup has found any record since it first found these absent. If so, one malfunction of the lookup
    /// cannot explain both that result and the next.
    pub fn is_absence_confirmed(&self, last_found_at: Option<Instant>) -> bool {
        self.is_absence_assumed || self.absent_since.zip(last_found_at).is_some_and(|(absent, found)| found >= absent)
    }

    fn await_confirmation(self, operation: Operation, call: CallContext, error: RecordError) -> Transition {
        let acknowledgement = Some(Acknowledgement { format_hash: call.format_hash, error });
        Self { in_doubt_since: Some(call.ended_at), acknowledgement, inconclusive_lookups: 0, ..self }
            .retry_now(operation)
    }

    /// How long after `instant` a record in doubt may still become visible.
    fn get_remaining_delay(&self, capabilities: &Capabilities, instant: Instant) -> Duration {
        self.in_doubt_since
            .map_or(Duration::ZERO, |since| (since + capabilities.visibility_delay).saturating_duration_since(instant))
    }
}

pub fn compute_transition(
    capabilities: &Capabilities,
    attempt_state: &AttemptState,
    call: CallContext,
    outcome: &RecordOutcome,
) -> Transition {
    let mut attempt_state = attempt_state.clone();
    let operation = attempt_state.operation;
    let is_in_doubt = attempt_state.in_doubt_since.is_some();
    match outcome {
        RecordOutcome::Same | RecordOutcome::EqualAmbiguousOwner(_) | RecordOutcome::Different(_)
            if operation == Operation::ValidateLookup =>
        {
            Transition::LookupValidated(true)
        }
        RecordOutcome::Stored if !call.is_format_confirmed => attempt_state.await_confirmation(
            Operation::ConfirmAcknowledgement,
            call,
            RecordError::new(Cause::InvalidResponse, "it reported success"),
        ),
        RecordOutcome::Stored | RecordOutcome::Same => Transition::Deliver,
        // One record may fail the target's asynchronous task for a whole batch, so absent records are resent separately.
        RecordOutcome::Accepted(error) if capabilities.supports_lookup => {
            AttemptState { must_split: !call.is_single_record, ..attempt_state }.await_confirmation(
                Operation::Lookup,
                call,
                error.clone(),
            )
        }
        RecordOutcome::Accepted(error) => Transition::Finalize(State::Unknown, error.clone()),
        RecordOutcome::EqualAmbiguousOwner(_) if is_in_doubt || capabilities.on_conflict == OnConflict::Update => {
            Transition::Deliver
        }
        RecordOutcome::Different(_) if attempt_state.lacks_row => Transition::Deliver,
        RecordOutcome::EqualAmbiguousOwner(error) | RecordOutcome::Different(error) => match capabilities.on_conflict {
            OnConflict::Fail => Transition::Finalize(State::Failed, error.clone()),
            OnConflict::Keep => Transition::Finalize(State::Skipped, RecordError::new(Cause::Kept, &error.message)),
            OnConflict::Update => {
                AttemptState { state_if_absent: None, ..attempt_state }.retry_now(Operation::Overwrite)
            }
        },
        RecordOutcome::Outdated => {
            AttemptState { state_if_absent: None, ..attempt_state }.retry_now(Operation::Overwrite)
        }
        RecordOutcome::Absent => handle_absent(capabilities, attempt_state, call),
        RecordOutcome::Duplicate(error) if operation == Operation::Overwrite => {
            Transition::Finalize(State::Failed, error.clone())
        }
        RecordOutcome::Duplicate(error) if capabilities.supports_lookup => attempt_state.fail_if_absent(error),
        // The duplicate may be another client's record, or this job's first request, which may still fail.
        RecordOutcome::Duplicate(error) if is_in_doubt => {
            let message = format!(
                "the target reports a duplicate, and without a lookup it is unknown whether this job wrote it: {}",
                error.message
            );
            Transition::Finalize(State::Unknown, RecordError::new(error.cause.clone(), message))
        }
        RecordOutcome::Duplicate(error) => Transition::Finalize(State::Failed, error.clone()),
        RecordOutcome::TooLarge(_) if !call.is_single_record => {
            AttemptState { must_split: true, ..attempt_state }.retry_now(operation)
        }
        RecordOutcome::BatchRejected(error) if !call.is_single_record => {
            attempt_state.must_split = true;
            if !capabilities.is_atomic {
                attempt_state.in_doubt_since = Some(call.ended_at);
            }
            if capabilities.is_atomic || capabilities.is_idempotent {
                attempt_state.retry_now(operation)
            } else if capabilities.supports_lookup {
                attempt_state.retry_now(Operation::Lookup)
            } else {
                Transition::Abort(error.clone())
            }
        }
        RecordOutcome::Rejected(error) | RecordOutcome::BatchRejected(error) | RecordOutcome::TooLarge(error) => {
            fail_unless_stored(capabilities, attempt_state, error)
        }
        RecordOutcome::NotSent if operation.is_write() => attempt_state.retry_now(operation),
        RecordOutcome::NotSent => {
            let delay = compute_backoff(attempt_state.inconclusive_lookups, MAX_BACKOFF);
            attempt_state.inconclusive_lookups += 1;
            attempt_state.retry_after(operation, delay)
        }
        RecordOutcome::RetryRequested(error) => {
            let delay = compute_backoff(attempt_state.failed_attempts, MAX_BACKOFF);
            attempt_state.failed_attempts += 1;
            if are_attempts_exhausted(&attempt_state, call) {
                fail_unless_stored(capabilities, attempt_state, error)
            } else {
                attempt_state.retry_after(operation, delay)
            }
        }
        RecordOutcome::InDoubt(error) => handle_in_doubt(capabilities, attempt_state, call, error),
    }
}

fn are_attempts_exhausted(attempt_state: &AttemptState, call: CallContext) -> bool {
    let max_attempts = if call.has_other_successes { MAX_ATTEMPTS } else { MAX_ATTEMPTS_WITHOUT_SUCCESS };
    attempt_state.failed_attempts >= max_attempts
}

fn fail_unless_stored(capabilities: &Capabilities, attempt_state: AttemptState, error: &RecordError) -> Transition {
    if attempt_state.in_doubt_since.is_some()
        && capabilities.supports_lookup
        && attempt_state.operation != Operation::Overwrite
    {
        attempt_state.fail_if_absent(error)
    } else {
        Transition::Finalize(State::Failed, error.clone())
    }
}

fn handle_in_doubt(
    capabilities: &Capabilities,
    mut attempt_state: AttemptState,
    call: CallContext,
    error: &RecordError,
) -> Transition {
    attempt_state.in_doubt_since = Some(call.ended_at);
    if !call.is_target_unavailable {
        // One record may fail a whole batch, so failures accumulate only for a single-record batch.
        attempt_state.must_split = !call.is_single_record && attempt_state.failed_attempts > 0;
        attempt_state.failed_attempts = if call.is_single_record { attempt_state.failed_attempts + 1 } else { 1 };
    }
    let operation = attempt_state.operation;
    let delay = compute_backoff(attempt_state.failed_attempts.saturating_sub(1), MAX_BACKOFF);
    let is_exhausted = are_attempts_exhausted(&attempt_state, call);
    if capabilities.is_idempotent && !is_exhausted {
        attempt_state.retry_after(operation, delay)
    } else if !capabilities.supports_lookup {
        Transition::Finalize(State::Unknown, error.clone())
    } else if is_exhausted {
        attempt_state.fail_if_absent(error)
    } else if attempt_state.failed_attempts <= 1 {
        attempt_state.retry_now(Operation::Lookup)
    } else {
        attempt_state.retry_after(Operation::Lookup, delay)
    }
}

fn handle_absent(capabilities: &Capabilities, mut attempt_state: AttemptState, call: CallContext) -> Transition {
    // Compared with the start of the lookup, because its result may reflect the target at that time.
    let is_early = !attempt_state.is_visible_at(capabilities, call.started_at);
    let remaining_delay = attempt_state.get_remaining_delay(capabilities, call.ended_at);
    let is_confirmed =
        !capabilities.has_user_defined_lookup() || attempt_state.is_absence_confirmed(call.last_found_at);
    attempt_state.absent_since.get_or_insert(call.ended_at);
    let operation = attempt_state.operation;
    if is_early && (operation == Operation::ValidateLookup || attempt_state.acknowledgement.is_some()) {
        // The records are expected to become visible, so polling usually ends before the full delay.
        let interval = FIRST_POLL_INTERVAL * 3u32.pow(attempt_state.inconclusive_lookups.min(10));
        attempt_state.inconclusive_lookups += 1;
        return attempt_state.retry_after(operation, interval.min(remaining_delay));
    }
    if is_early {
        return attempt_state.retry_after(Operation::Lookup, remaining_delay);
    }
    if operation == Operation::ValidateLookup
        || (attempt_state.acknowledgement.is_some() && call.last_found_at.is_none())
    {
        return Transition::LookupValidated(false);
    }
    if operation == Operation::ConfirmAcknowledgement {
        // Only one record of the batch was looked up.
        return AttemptState { absent_since: None, ..attempt_state }.retry_now(Operation::Lookup);
    }
    let is_resend_safe = capabilities.is_idempotent && attempt_state.state_if_absent.is_none();
    if attempt_state.in_doubt_since.is_some() && !is_confirmed && !is_resend_safe {
        return Transition::AwaitValidation(attempt_state);
    }
    if let Some(Acknowledgement { error, .. }) = attempt_state.acknowledgement.take() {
        attempt_state.failed_attempts += 1;
        if attempt_state.failed_attempts >= MAX_ACKNOWLEDGED_ATTEMPTS {
            let message =
                format!("the target acknowledged the record, but the lookup does not find it: {}", error.message);
            return Transition::Finalize(State::Failed, RecordError::new(error.cause, message));
        }
    }
    match attempt_state.state_if_absent.take() {
        Some((state, error)) => Transition::Finalize(state, error),
        None => {
            AttemptState { absent_since: None, is_absence_assumed: false, ..attempt_state }.retry_now(Operation::Send)
        }
    }
}

#[cfg(test)]
mod tests;
