//! The keywords with which the `outcome` setting or a command reports the result for a record.

use serde::Deserialize;
use serde::de::IntoDeserializer;
use serde::de::value::Error;

/// The lowercase variant names are part of the job file format and of the subprocess protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Done,
    Duplicate,
    Reject,
    Retry,
    Doubt,
    Stop,
    /// Produced only by HTTP status 413.
    #[serde(skip)]
    TooLarge,
}

impl Outcome {
    pub fn from_keyword(keyword: &str) -> Result<Self, String> {
        Self::deserialize(keyword.trim().to_lowercase().into_deserializer()).map_err(|_: Error| {
            format!("`outcome` evaluated to \"{keyword}\", expected done, duplicate, reject, retry, doubt or stop")
        })
    }
}
