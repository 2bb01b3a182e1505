//! A range of encoded keys.

use serde::{Deserialize, Serialize};

/// The keys greater than `start_exclusive`, up to and including `end_inclusive`, in the server's order.
///
/// The serialized field names are part of the queue protocol.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyRange {
    #[serde(rename = "after")]
    pub start_exclusive: Option<String>,
    #[serde(rename = "upto")]
    pub end_inclusive: String,
}

impl KeyRange {
    /// Splits into the range up to `last_key` and the remainder, if there is one. Without `last_key` there is none.
    pub fn split_at(&self, last_key: Option<&str>) -> (Self, Option<Self>) {
        let end_inclusive = last_key.unwrap_or(&self.end_inclusive).to_owned();
        let rest = (end_inclusive != self.end_inclusive)
            .then(|| Self { start_exclusive: Some(end_inclusive.clone()), end_inclusive: self.end_inclusive.clone() });
        (Self { start_exclusive: self.start_exclusive.clone(), end_inclusive }, rest)
    }
}
