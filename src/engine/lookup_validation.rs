//! Tracks whether the job's lookup is known to work, and which forms of response it has confirmed.
//!
//! Nothing is carried over from an earlier run, whose credentials or gateway may have been different.

use std::time::{Duration, Instant};

use hashbrown::HashMap;
use parking_lot::Mutex;

use crate::error::{Error, fatal};
use crate::record::{Batch, RecordError, format_key};
use crate::retry::format_duration;
use crate::targets::{BatchResponse, Capabilities, RecordOutcome};

/// How many responses may await confirmation while the lookup has found nothing. More would only add records in doubt.
const MAX_UNCONFIRMED_RESPONSES: usize = 8;
/// A form that appears after the first is more likely a gateway's, which may have passed some requests on.
const CONFIRMATIONS_FOR_LATER_FORM: u32 = 4;
/// Reached only by an API whose responses have data in their member names.
const MAX_FORM_COUNT: usize = 100_000;
/// The validation record is replaced this often, so that one that was deleted from the target does not stop the run.
const VALIDATION_RECORD_LIFETIME: Duration = Duration::from_secs(1);

pub struct LookupValidator {
    has_lookup: bool,
    state: Mutex<ValidationState>,
}

#[derive(Default)]
struct ValidationState {
    /// When the latest lookup that found a record started.
    last_found_at: Option<Instant>,
    /// One record that was found, and when it was chosen.
    validation_record: Option<(Batch, Instant)>,
    is_validation_in_flight: bool,
    acknowledged_count: usize,
    forms: HashMap<u64, FormHistory>,
    first_confirmed_form: Option<u64>,
}

#[derive(Clone, Copy, Default)]
struct FormHistory {
    found_count: u32,
    was_refuted: bool,
}

/// What is known of the responses of one form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FormStatus {
    Unconfirmed,
    /// Their records were stored, so they are believed.
    Confirmed,
    /// Some of their records were stored and some were not.
    Unreliable,
    /// Their records were not stored.
    Refuted,
}

impl LookupValidator {
    pub fn new(capabilities: &Capabilities) -> Self {
        Self { has_lookup: capabilities.has_user_defined_lookup(), state: Mutex::default() }
    }

    pub fn get_last_found_at(&self) -> Option<Instant> {
        self.has_lookup.then(|| self.state.lock().last_found_at).flatten()
    }

    /// Records whether a lookup of `batch` found anything.
    pub fn observe_lookup(&self, batch: &Batch, response: &BatchResponse, started_at: Instant) {
        let Some(found) = response.groups.iter().find(|group| self.has_lookup && group.outcome == RecordOutcome::Same)
        else {
            return;
        };
        let mut state = self.state.lock();
        state.last_found_at = state.last_found_at.max(Some(started_at));
        if state
            .validation_record
            .as_ref()
            .is_none_or(|(_, chosen_at)| chosen_at.elapsed() > VALIDATION_RECORD_LIFETIME)
        {
            state.validation_record =
                Some((batch.with_row_indices(found.row_indices[..1].to_vec()).detach_pinned(), Instant::now()));
        }
    }

    /// A record that the lookup has found, unless one is being looked up again already.
    pub fn take_validation_record(&self) -> Option<Batch> {
        let mut state = self.state.lock();
        let validation_record =
            state.validation_record.as_ref().filter(|_| !state.is_validation_in_flight).map(|(batch, _)| batch.clone());
        state.is_validation_in_flight |= validation_record.is_some();
        validation_record
    }

    /// True for the one caller that is to supply an adopted record as the first validation record.
    pub fn claim_first_validation(&self) -> bool {
        let mut state = self.state.lock();
        self.has_lookup
            && state.validation_record.is_none()
            && !std::mem::replace(&mut state.is_validation_in_flight, true)
    }

    pub fn finish_validation(&self) {
        self.state.lock().is_validation_in_flight = false;
    }

    /// How many more batches may be sent, given those that are in flight.
    ///
    /// Until the lookup has found a record, one in doubt cannot be resolved. So a kill must leave others unsent.
    pub fn get_send_limit(&self, outstanding_count: usize) -> usize {
        let state = self.state.lock();
        match state.acknowledged_count {
            _ if !self.has_lookup || state.last_found_at.is_some() => usize::MAX,
            0 => 1usize.saturating_sub(outstanding_count),
            count => MAX_UNCONFIRMED_RESPONSES.saturating_sub(count + outstanding_count),
        }
    }

    /// Counts a response that says that records were stored or accepted.
    pub fn observe_acknowledgement(&self, form: u64) -> FormStatus {
        self.state.lock().acknowledged_count += 1;
        self.get_form_status(form)
    }

    pub fn get_form_status(&self, form: u64) -> FormStatus {
        let state = self.state.lock();
        match state.forms.get(&form).copied().unwrap_or_default() {
            FormHistory { was_refuted: true, found_count: 0 } => FormStatus::Refuted,
            FormHistory { was_refuted: true, .. } => FormStatus::Unreliable,
            FormHistory { found_count: CONFIRMATIONS_FOR_LATER_FORM.., .. } => FormStatus::Confirmed,
            _ if state.first_confirmed_form == Some(form) => FormStatus::Confirmed,
            _ => FormStatus::Unconfirmed,
        }
    }

    /// Records whether the lookup found a record that was acknowledged in this form.
    pub fn observe_form(&self, form: u64, was_found: bool) {
        let mut state = self.state.lock();
        if state.forms.len() >= MAX_FORM_COUNT {
            state.forms.clear();
        }
        let history = state.forms.entry(form).or_default();
        history.found_count = history.found_count.saturating_add(was_found.into());
        history.was_refuted |= !was_found;
        if was_found {
            state.first_confirmed_form.get_or_insert(form);
        }
    }
}

/// `acknowledgement` is what the target answered for the record, if that was in this run.
pub fn create_validation_error(
    batch: &Batch,
    acknowledgement: Option<&RecordError>,
    visibility_delay: Duration,
) -> Error {
    let response = acknowledgement.map_or_default(|reason| format!(" ({})", reason.message));
    fatal!(
        "the lookup does not find the record {}, which the target acknowledged over {} ago{response}. Either the target \
         does not store what it acknowledges, or the lookup is wrong; check [target] and [target.lookup], or raise \
         `wait` if the search lags",
        format_key(batch.iter_keys().last().unwrap_or_default()),
        format_duration(visibility_delay)
    )
}

pub const UNVALIDATED_LOOKUP_MESSAGE: &str =
    "it may have been delivered; the lookup does not find it, but has not found any record, so that proves nothing";

pub fn create_unvalidated_lookup_error(record_count: usize) -> Error {
    fatal!(
        "{record_count} records may have been delivered, and the lookup finds none of them and no other record, so it \
         cannot be trusted. Check [target.lookup] and its credentials, and run again. If you have checked that the \
         target holds none of them, `rowferry retry JOB --unknown` sends them"
    )
}
