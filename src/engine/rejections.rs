//! Stops a run whose first records are all rejected for one cause, which points at the job file.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;

use crate::error::{Result, fatal};
use crate::record::{Cause, RecordError};

const MAX_REJECTION_COUNT: usize = 500;

/// Counts consecutive rejections with one cause, until the target accepts a record.
pub struct InitialRejectionCounter {
    is_enabled: AtomicBool,
    cause_and_count: Mutex<(Option<Cause>, usize)>,
}

impl InitialRejectionCounter {
    pub fn new(is_enabled: bool) -> Self {
        Self { is_enabled: is_enabled.into(), cause_and_count: Mutex::default() }
    }

    pub fn observe_success(&self) {
        self.is_enabled.store(false, SeqCst);
    }

    pub fn observe_rejection(&self, reason: &RecordError, record_count: usize) -> Result<()> {
        if !self.is_enabled.load(SeqCst) {
            return Ok(());
        }
        let (cause, count) = &mut *self.cause_and_count.lock();
        if cause.as_ref() != Some(&reason.cause) {
            *cause = Some(reason.cause.clone());
            *count = 0;
        }
        *count += record_count;
        if *count < MAX_REJECTION_COUNT {
            return Ok(());
        }
        Err(fatal!(
            "the target has accepted nothing, and rejected {count} records in a row as {}: {}. Correct the job \
             file and use `rowferry retry`; or, if those records really are bad, run again to go on",
            reason.cause,
            reason.message
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_cause_restarts_the_count_and_a_success_ends_it() {
        let counter = InitialRejectionCounter::new(true);
        let reject = |cause, count| counter.observe_rejection(&RecordError::new(cause, ""), count);
        assert!(reject(Cause::Http(400), MAX_REJECTION_COUNT - 1).is_ok());
        assert!(reject(Cause::Http(422), MAX_REJECTION_COUNT - 1).is_ok());
        assert!(reject(Cause::Http(422), 1).is_err());
        counter.observe_success();
        assert!(reject(Cause::Http(422), MAX_REJECTION_COUNT).is_ok());
    }
}
