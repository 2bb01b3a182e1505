//! The cause of a record's error, and its code.
//!
//! Codes are stored in ledgers, sent through Redis, exported and matched by `--cause`, so a released code never changes.

use std::borrow::Cow;
use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Defines [`Cause`] and both of its conversions from one list of variants and codes.
macro_rules! define_causes {
    ($($variant:ident => $code:literal,)*) => {
        /// Why a record is failed, unknown or skipped.
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub enum Cause {
            $($variant,)*
            /// An HTTP status code.
            Http(u16),
            /// A MySQL error number that has no variant of its own.
            Mysql(u16),
            /// A code that another release wrote. It is preserved unchanged.
            Unrecognized(Box<str>),
        }

        impl Cause {
            pub fn from_code(code: &str) -> Self {
                match code {
                    $($code => Self::$variant,)*
                    _ => Self::parse_numbered_code(code).unwrap_or_else(|| Self::Unrecognized(code.into())),
                }
            }

            pub fn to_code(&self) -> Cow<'_, str> {
                match self {
                    $(Self::$variant => $code.into(),)*
                    Self::Http(status_code) => format!("http_{status_code}").into(),
                    Self::Mysql(error_number) => format!("mysql_{error_number}").into(),
                    Self::Unrecognized(code) => Cow::Borrowed(code),
                }
            }
        }
    };
}

define_causes! {
    CheckConstraint => "check",
    CollectionFull => "collection_full",
    CommandExited => "command_died",
    Conflict => "conflict",
    ConnectionLost => "connection_lost",
    EmptyKey => "empty_key",
    EmptyName => "empty_name",
    InDoubt => "doubt",
    Interrupted => "interrupted",
    InvalidResponse => "bad_reply",
    InvalidValue => "bad_value",
    Kept => "kept",
    KeyTooLong => "key_too_long",
    KeyType => "key_type",
    NotFound => "not_found",
    Null => "null",
    Operator => "operator",
    OutOfRange => "out_of_range",
    PipeFailed => "pipe_broke",
    PipeRejected => "pipe",
    PipeSkipped => "pipe_skip",
    Rejected => "rejected",
    Route => "route",
    RowGone => "row_gone",
    SameKey => "same_key",
    Select => "select",
    ServerError => "server_error",
    Timeout => "timeout",
    TooDeep => "too_deep",
    TooLarge => "too_large",
    TooLong => "too_long",
    TooManyDigits => "too_many_digits",
    Transform => "shape",
    WouldRound => "would_round",
}

impl Cause {
    /// Accepts only a number without a sign or leading zeros, so that `to_code` returns `code` again.
    fn parse_numbered_code(code: &str) -> Option<Self> {
        let (prefix, digits) = code.split_once('_')?;
        if digits.starts_with(['+', '0']) && digits != "0" {
            return None;
        }
        match prefix {
            "http" => digits.parse().ok().map(Self::Http),
            "mysql" => digits.parse().ok().map(Self::Mysql),
            _ => None,
        }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&self.to_code())
    }
}

impl Serialize for Cause {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.to_code())
    }
}

impl<'de> Deserialize<'de> for Cause {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer).map(|code| Self::from_code(&code))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode_and_assert_round_trip(code: &str) -> Cause {
        let cause: Cause = serde_json::from_value(code.into()).unwrap();
        assert_eq!(serde_json::to_value(&cause).unwrap(), code);
        cause
    }

    #[test]
    fn every_released_code_has_a_variant_and_round_trips() {
        for pattern in include_str!("../../tests/suite/compatibility/snapshots/causes.txt").lines() {
            let cause = decode_and_assert_round_trip(&pattern.replace('N', "404"));
            assert!(!matches!(cause, Cause::Unrecognized(_)), "{pattern} has no variant");
        }
    }

    #[test]
    fn unrecognized_code_round_trips_unchanged() {
        for code in ["", "newer_cause", "Conflict", "http_", "http_0404", "http_+404", "mysql_70000"] {
            assert_eq!(decode_and_assert_round_trip(code), Cause::Unrecognized(code.into()));
        }
    }
}
