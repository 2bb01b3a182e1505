//! The crate's error type. `kind` determines how the caller handles the error, and `message` tells the operator what to
//! do.

use std::fmt::{self, Display};
use std::sync::Arc;

use parking_lot::Mutex;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum ErrorKind {
    /// The command line or the job file is invalid.
    Usage,
    /// A retry cannot succeed without operator action.
    Fatal,
    /// A server is unavailable or overloaded, and a retry may succeed.
    Outage,
}

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
    /// MySQL's error number, if the server returned this error.
    pub sql_code: Option<u16>,
}

impl Error {
    pub fn new(kind: ErrorKind, message: String) -> Self {
        Self { kind, message, sql_code: None }
    }

    pub fn is_outage(&self) -> bool {
        self.kind == ErrorKind::Outage
    }

    /// Prefixes the message with the operation that failed.
    pub fn with_context(self, operation: impl Display) -> Self {
        Self { message: format!("{operation}: {}", self.message), ..self }
    }

    /// Appends `hint`, which includes its leading separator, to the message.
    pub fn with_hint(self, hint: &str) -> Self {
        Self { message: self.message + hint, ..self }
    }
}

impl Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

macro_rules! usage {
    ($($message:tt)*) => { $crate::error::Error::new($crate::error::ErrorKind::Usage, format!($($message)*)) };
}
macro_rules! fatal {
    ($($message:tt)*) => { $crate::error::Error::new($crate::error::ErrorKind::Fatal, format!($($message)*)) };
}
macro_rules! outage {
    ($($message:tt)*) => { $crate::error::Error::new($crate::error::ErrorKind::Outage, format!($($message)*)) };
}
pub(crate) use {fatal, outage, usage};

/// A message suffix for `unknown_name`: the most similar of `names`, or else a list of them.
pub fn suggest_name<'a>(unknown_name: &str, names: impl IntoIterator<Item = &'a str>) -> String {
    const MAX_LISTED_NAMES: usize = 40;
    let names: Vec<&str> = names.into_iter().collect();
    let unknown_name = unknown_name.to_lowercase();
    let get_similarity = |name: &str| strsim::jaro_winkler(&unknown_name, &name.to_lowercase());
    match names.iter().max_by(|left, right| get_similarity(left).total_cmp(&get_similarity(right))) {
        Some(closest) if get_similarity(closest) >= 0.8 => format!("; did you mean `{closest}`?"),
        Some(_) if names.len() <= MAX_LISTED_NAMES => format!("; the choices are {}", names.join(", ")),
        _ => String::new(),
    }
}

pub const NON_ASCII_SPACE_HINT: &str =
    "; the text contains a non-breaking or zero-width space; replace it with an ASCII space";

pub fn is_non_ascii_space(character: char) -> bool {
    !character.is_ascii()
        && (character.is_whitespace() || matches!(character, '\u{200b}'..='\u{200d}' | '\u{2060}' | '\u{feff}'))
}

/// Receives the warnings about a job's configuration. A run logs them, and `plan` collects them for its report.
/// Clones of a collecting sink share one list.
#[derive(Clone)]
pub enum WarningSink {
    Log,
    Collect(Arc<Mutex<Vec<String>>>),
}

impl WarningSink {
    pub fn add_warning(&self, message: impl Display) {
        match self {
            Self::Log => log::warn!("{message}"),
            Self::Collect(warnings) => warnings.lock().push(message.to_string()),
        }
    }
}
