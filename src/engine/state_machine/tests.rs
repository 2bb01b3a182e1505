//! Runs the state machine against a model target. No sequence of injected faults may deliver a record twice.

use proptest::prelude::*;

use super::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    StoredWithoutResponse,
    LostWithoutResponse,
    NotSent,
    RetryRequested,
    TooLarge,
    BatchRejected,
    Rejected,
    /// Reported for this job's copy, if there is one.
    OwnDuplicate,
    /// Reported for another client's record, or for a request of this job that fails later.
    ForeignDuplicate,
    AcceptedAndStored,
    AcceptedAndLost,
    /// A success in a response format that no lookup has confirmed.
    UnconfirmedAndStored,
    UnconfirmedAndLost,
    None,
}

const FAULTS: [Fault; 14] = [
    Fault::StoredWithoutResponse,
    Fault::LostWithoutResponse,
    Fault::NotSent,
    Fault::RetryRequested,
    Fault::TooLarge,
    Fault::BatchRejected,
    Fault::Rejected,
    Fault::OwnDuplicate,
    Fault::ForeignDuplicate,
    Fault::AcceptedAndStored,
    Fault::AcceptedAndLost,
    Fault::UnconfirmedAndStored,
    Fault::UnconfirmedAndLost,
    Fault::None,
];

/// A target that stores a copy for every write, unless it is idempotent.
struct ModelTarget {
    capabilities: Capabilities,
    now: Instant,
    /// The time at which each stored copy becomes visible.
    copies: Vec<Instant>,
}

impl ModelTarget {
    fn write_record(&mut self, is_single_record: bool, fault: Fault) -> RecordOutcome {
        let error = RecordError::new(Cause::ServerError, "");
        let (is_stored, outcome) = match fault {
            Fault::StoredWithoutResponse => (true, RecordOutcome::InDoubt(error)),
            Fault::LostWithoutResponse => (false, RecordOutcome::InDoubt(error)),
            Fault::NotSent => (false, RecordOutcome::NotSent),
            Fault::RetryRequested => (false, RecordOutcome::RetryRequested(error)),
            Fault::TooLarge => (false, RecordOutcome::TooLarge(error)),
            Fault::BatchRejected => {
                (!is_single_record && !self.capabilities.is_atomic, RecordOutcome::BatchRejected(error))
            }
            Fault::Rejected => (false, RecordOutcome::Rejected(error)),
            Fault::OwnDuplicate if !self.copies.is_empty() => (false, RecordOutcome::Duplicate(error)),
            Fault::ForeignDuplicate => (false, RecordOutcome::Duplicate(error)),
            Fault::AcceptedAndStored => (true, RecordOutcome::Accepted(error)),
            Fault::AcceptedAndLost => (false, RecordOutcome::Accepted(error)),
            Fault::UnconfirmedAndLost if self.capabilities.supports_lookup => (false, RecordOutcome::Stored),
            _ => (true, RecordOutcome::Stored),
        };
        if is_stored && (self.copies.is_empty() || !self.capabilities.is_idempotent) {
            self.copies.push(self.now + self.capabilities.visibility_delay);
        }
        outcome
    }

    fn look_up_record(&self, fault: Fault) -> RecordOutcome {
        match self.copies.iter().any(|visible_at| *visible_at <= self.now) {
            _ if fault == Fault::NotSent => RecordOutcome::NotSent,
            true => RecordOutcome::Same,
            false => RecordOutcome::Absent,
        }
    }

    /// Takes one record to its final state. After `faults`, `persistent_fault` repeats.
    fn deliver_record(&mut self, faults: &[Fault], persistent_fault: Fault) -> State {
        let mut attempt_state = AttemptState::default();
        let mut batch_size = 8;
        let mut last_found_at = Some(self.now);
        let mut faults = faults.iter().copied().chain(std::iter::repeat_n(persistent_fault, 400));
        loop {
            let started_at = self.now;
            let fault = faults.next().expect("the record never reaches a final state");
            let outcome = if attempt_state.operation.is_write() {
                self.write_record(batch_size == 1, fault)
            } else {
                self.look_up_record(fault)
            };
            self.now += Duration::from_millis(10);
            let is_unconfirmed = matches!(fault, Fault::UnconfirmedAndStored | Fault::UnconfirmedAndLost);
            let call = CallContext {
                is_single_record: batch_size == 1,
                last_found_at,
                is_format_confirmed: !(is_unconfirmed && self.capabilities.supports_lookup),
                ..create_call(started_at, self.now)
            };
            match compute_transition(&self.capabilities, &attempt_state, call, &outcome) {
                Transition::Deliver => return State::Done,
                Transition::Finalize(state, _) => return state,
                Transition::Abort(_) => return State::Unknown,
                Transition::Retry { attempt_state: next_state, delay } => {
                    attempt_state = next_state;
                    self.now += delay;
                }
                Transition::AwaitValidation(next_state) => {
                    attempt_state = next_state;
                    last_found_at = Some(self.now);
                }
                other => panic!("{other:?}"),
            }
            if attempt_state.operation.is_write() && std::mem::take(&mut attempt_state.must_split) {
                batch_size = (batch_size / 2).max(1);
            }
        }
    }
}

fn create_call(started_at: Instant, ended_at: Instant) -> CallContext {
    CallContext {
        started_at,
        ended_at,
        is_single_record: true,
        is_target_unavailable: false,
        has_other_successes: false,
        last_found_at: None,
        format_hash: 0,
        is_format_confirmed: true,
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 20_000, ..crate::seeded() })]

    #[test]
    fn no_fault_sequence_duplicates_or_misreports_a_record(
        (is_idempotent, is_atomic, supports_lookup) in any::<(bool, bool, bool)>(),
        faults in prop::collection::vec(prop::sample::select(&FAULTS[..]), 0..30),
        persistent_fault in prop::sample::select(&FAULTS[..]).prop_filter("an outage", |fault| *fault != Fault::NotSent),
    ) {
        let visibility_delay = Duration::from_secs(5);
        let capabilities = Capabilities { is_idempotent, is_atomic, supports_lookup, visibility_delay, is_external_service: true, ..Capabilities::default() };
        let mut model = ModelTarget { capabilities, now: Instant::now(), copies: Vec::new() };
        let state = model.deliver_record(&faults, persistent_fault);
        prop_assert!(model.copies.len() <= 1);
        match state {
            State::Done => prop_assert_eq!(model.copies.len(), 1),
            // Without a lookup, an idempotent target's rejection of a record that it stored earlier is final.
            State::Failed => prop_assert!(model.copies.is_empty() || (is_idempotent && !supports_lookup)),
            _ => prop_assert!(state == State::Unknown && !supports_lookup),
        }
    }
}

#[test]
fn a_record_in_doubt_is_sent_again_only_after_two_absences_around_a_found_record() {
    let capabilities = Capabilities { supports_lookup: true, is_external_service: true, ..Capabilities::default() };
    let start = Instant::now();
    let decide_at = |attempt_state: &AttemptState, seconds, found_seconds: Option<u64>| {
        let now = start + Duration::from_secs(seconds);
        let last_found_at = found_seconds.map(|seconds| start + Duration::from_secs(seconds));
        compute_transition(
            &capabilities,
            attempt_state,
            CallContext { last_found_at, ..create_call(now, now) },
            &RecordOutcome::Absent,
        )
    };
    let Transition::AwaitValidation(blocked_state) =
        decide_at(&AttemptState::in_doubt(&capabilities, start).unwrap(), 5, Some(1))
    else {
        panic!("the first absence was accepted without confirmation")
    };
    std::assert_matches!(decide_at(&blocked_state, 7, None), Transition::AwaitValidation(_));
    std::assert_matches!(decide_at(&blocked_state, 7, Some(1)), Transition::AwaitValidation(_));
    std::assert_matches!(
        decide_at(&blocked_state, 7, Some(6)),
        Transition::Retry { attempt_state: AttemptState { operation: Operation::Send, .. }, .. }
    );
}
