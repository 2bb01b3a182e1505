//! The delivery state of a record, the counts per state, and the error of a record that is not done.

use serde::{Deserialize, Serialize};

use super::cause::Cause;
use crate::secret;

/// The discriminants are part of the ledger's format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum State {
    Unsent = 0,
    /// Committed before the record is sent. If a run finds this state at startup, the record is in doubt.
    Sending = 1,
    /// The target has the record, but its association row is not yet written.
    Delivered = 2,
    Done = 3,
    Failed = 4,
    Unknown = 5,
    Skipped = 6,
}

impl State {
    pub const ALL: [Self; 7] =
        [Self::Unsent, Self::Sending, Self::Delivered, Self::Done, Self::Failed, Self::Unknown, Self::Skipped];

    pub fn is_pending(self) -> bool {
        matches!(self, Self::Unsent | Self::Sending | Self::Delivered)
    }

    /// Whether the record exists, or may exist, in the target.
    pub fn may_exist_in_target(self) -> bool {
        matches!(self, Self::Sending | Self::Delivered | Self::Done | Self::Unknown)
    }

    /// Whether a record in this state has an error stored with it.
    pub fn has_error(self) -> bool {
        matches!(self, Self::Failed | Self::Unknown | Self::Skipped)
    }

    /// The name in reports and exports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Unsent | Self::Sending | Self::Delivered => "pending",
            Self::Done => "done",
            Self::Failed => "failed",
            Self::Unknown => "unknown",
            Self::Skipped => "skipped",
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub read: u64,
    pub done: u64,
    pub failed: u64,
    pub unknown: u64,
    pub skipped: u64,
    pub pending: u64,
}

impl Counts {
    pub fn get_count_mut(&mut self, state: State) -> &mut u64 {
        match state {
            State::Unsent | State::Sending | State::Delivered => &mut self.pending,
            State::Done => &mut self.done,
            State::Failed => &mut self.failed,
            State::Unknown => &mut self.unknown,
            State::Skipped => &mut self.skipped,
        }
    }

    pub fn add_records(&mut self, state: State, record_count: u64) {
        self.read += record_count;
        *self.get_count_mut(state) += record_count;
    }

    pub fn list_by_state(&self) -> [(&'static str, u64); 5] {
        let Self { done, failed, unknown, skipped, pending, .. } = *self;
        [("done", done), ("failed", failed), ("unknown", unknown), ("skipped", skipped), ("pending", pending)]
    }

    pub fn count_finalized(&self) -> u64 {
        self.read - self.pending
    }
}

impl std::ops::AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.read += other.read;
        self.done += other.done;
        self.failed += other.failed;
        self.unknown += other.unknown;
        self.skipped += other.skipped;
        self.pending += other.pending;
    }
}

/// Why a record is not done: a `cause` for grouping and selecting, and a human-readable `message`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecordError {
    pub cause: Cause,
    pub message: String,
}

impl RecordError {
    const MAX_MESSAGE_BYTES: usize = 512;

    pub fn new(cause: Cause, message: impl AsRef<str>) -> Self {
        Self { cause, message: Self::sanitize_message(message.as_ref()) }
    }

    /// Redacts secrets before it truncates `message`, so that no partial secret remains at the end.
    pub fn sanitize_message(message: &str) -> String {
        let message = secret::redact_secrets(message);
        message[..message.floor_char_boundary(Self::MAX_MESSAGE_BYTES)].replace(char::is_control, " ")
    }
}

/// Maps a slot to the digest of each version of its record that may have been sent.
#[derive(Debug, Default)]
pub struct SentDigests(pub hashbrown::HashMap<u32, Vec<u32>>);

impl SentDigests {
    pub fn has_slot(&self, slot: u32) -> bool {
        self.0.contains_key(&slot)
    }

    /// Whether a version with another digest may have been sent.
    pub fn has_other_version(&self, slot: u32, digest: u32) -> bool {
        self.0.get(&slot).is_some_and(|digests| digests.iter().any(|sent| *sent != digest))
    }

    pub fn contains(&self, slot: u32, digest: u32) -> bool {
        self.0.get(&slot).is_some_and(|digests| digests.contains(&digest))
    }
}
