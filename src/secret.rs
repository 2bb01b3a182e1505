//! Redacts secrets from all text that is printed or stored.
//!
//! Servers echo request data in their responses, so omitting secrets from our own messages is not sufficient. Each
//! secret is registered when it is first read, and all text is redacted before it reaches a log, an error or the
//! ledger.

mod patterns;
mod sql_values;
#[cfg(test)]
mod tests;
mod unescape;

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use memchr::memmem;
use parking_lot::RwLock;

use self::patterns::count_common_prefix;

pub const MASK: &str = "***";

/// Masking a shorter secret would also mask parts of ordinary words, which would reveal the secret.
const MIN_SECRET_LENGTH: usize = 4;

/// The number of replaced secrets that stay registered, for delayed responses and queued log messages.
const RETIRED_SECRET_COUNT: usize = 64;

/// A prefix of this many bytes is redacted wherever it ends, where [`Truncation::Any`] applies.
const MIN_UNMARKED_PREFIX_LENGTH: usize = 12;
/// No message is truncated to fewer bytes before it is redacted.
const MIN_TRUNCATED_MESSAGE_LENGTH: usize = 200;
const MAX_ESCAPE_LENGTH: usize = 12;

static REGISTRY: RwLock<Registry> = RwLock::new(Registry::new());

struct Registry {
    permanent: Vec<Secret>,
    /// Oldest first.
    renewable: Vec<Arc<Secret>>,
}

struct Secret {
    value: Vec<u8>,
    patterns: Vec<Vec<u8>>,
    truncation: Truncation,
}

/// Which prefixes of a secret are redacted.
#[derive(Clone, Copy, PartialEq)]
enum Truncation {
    /// Only prefixes before an ellipsis. A job's secret may share a prefix with its addresses, which must not be
    /// masked.
    Marked,
    Any,
}

/// Keeps a renewable secret registered.
#[derive(Clone)]
pub struct Registration {
    _secret: Arc<Secret>,
}

/// The secrets of specific records, which are not registered globally.
#[derive(Default)]
pub struct SecretSet(Vec<Secret>);

pub fn register_secret(secret: &str) {
    let permanent = &mut REGISTRY.write().permanent;
    if secret.len() >= MIN_SECRET_LENGTH && permanent.iter().all(|registered| registered.value != secret.as_bytes()) {
        permanent.push(Secret::new(secret.as_bytes(), Truncation::Marked));
    }
}

/// Registers a token or key that will be replaced. The caller must keep the `Registration` while it uses `secret`.
pub fn register_renewable_secret(secret: &str) -> Registration {
    REGISTRY.write().add_renewable(secret)
}

pub fn redact_secrets(text: &str) -> Cow<'_, str> {
    let registry = REGISTRY.read();
    redact_matches(text, registry.permanent.iter().chain(registry.renewable.iter().map(Arc::as_ref)))
}

/// Redacts an unregistered `secret` that belongs to one record, such as its password.
pub fn redact_record_secret(text: String, secret: &str) -> String {
    let mut secrets = SecretSet::default();
    secrets.insert(secret.as_bytes());
    secrets.redact(&text)
}

/// Masks every quoted value in a MySQL error message.
pub fn mask_sql_values(message: &str) -> String {
    let values = sql_values::find_quoted_values(message.as_bytes());
    mask_ranges(message, values.into_iter().map(|value| value.range).collect()).into_owned()
}

/// Whether a variable, field, column or parameter of this name probably holds a secret.
pub fn is_secret_name(name: &str) -> bool {
    const KEYWORDS: [&str; 12] = [
        "pass",
        "pwd",
        "secret",
        "token",
        "credential",
        "hash",
        "salt",
        "apikey",
        "accesskey",
        "privatekey",
        "signature",
        "authorization",
    ];
    let name = name.to_lowercase();
    let compact_name = name.replace(['_', '-'], "");
    KEYWORDS.iter().any(|keyword| compact_name.contains(keyword))
        || name.rsplit(['_', '-']).next().is_some_and(|last| ["key", "sig", "auth", "pin", "pw"].contains(&last))
}

impl Registry {
    const fn new() -> Self {
        Self { permanent: Vec::new(), renewable: Vec::new() }
    }

    fn add_renewable(&mut self, value: &str) -> Registration {
        let secret = match self.renewable.iter().position(|registered| registered.value == value.as_bytes()) {
            Some(index) => self.renewable.remove(index),
            None => Arc::new(Secret::new(value.as_bytes(), Truncation::Any)),
        };
        let is_retired = |secret: &Arc<Secret>| Arc::strong_count(secret) == 1;
        let retired_count = self.renewable.iter().filter(|secret| is_retired(secret)).count();
        let excess_count = retired_count.saturating_sub(RETIRED_SECRET_COUNT);
        self.renewable.extract_if(.., |secret| is_retired(secret)).take(excess_count).for_each(drop);
        self.renewable.push(Arc::clone(&secret));
        Registration { _secret: secret }
    }
}

impl SecretSet {
    pub fn insert(&mut self, value: &[u8]) {
        // A field usually repeats the column that was inserted just before it.
        if !value.is_empty() && self.0.last().is_none_or(|last| last.value != value) {
            self.0.push(Secret::new(value, Truncation::Any));
        }
    }

    pub fn redact(&self, text: &str) -> String {
        redact_matches(text, self.0.iter()).into_owned()
    }
}

impl Secret {
    fn new(value: &[u8], truncation: Truncation) -> Self {
        Self { value: value.to_vec(), patterns: patterns::list_patterns(value), truncation }
    }

    /// Adds the ranges of `text` that hold `pattern`, whole or truncated.
    fn find_pattern(&self, text: &[u8], pattern: &[u8], may_be_truncated: bool, matches: &mut Vec<Range<usize>>) {
        let Some(pattern_prefix) = pattern.get(..MIN_SECRET_LENGTH).filter(|_| self.value.len() >= MIN_SECRET_LENGTH)
        else {
            return;
        };
        let finder = memmem::Finder::new(pattern_prefix);
        let mut position = 0;
        while let Some(start) = finder.find(&text[position..]).map(|index| position + index) {
            let length = count_common_prefix(&text[start..], pattern);
            let rest = &text[start + length..];
            let matches_prefixes = self.truncation == Truncation::Any;
            position = start + length;
            if length == pattern.len() || rest.starts_with(b"...") || rest.starts_with("…".as_bytes()) {
                matches.push(start..position);
            } else if matches_prefixes && may_be_truncated && is_incomplete_escape(rest) {
                matches.push(start..text.len());
            } else if matches_prefixes && length >= MIN_UNMARKED_PREFIX_LENGTH {
                matches.push(start..position);
                // The whole pattern may start within this prefix.
                position = start + length / 2;
            } else {
                position = start + 1;
            }
        }
    }
}

fn redact_matches<'t, 's>(text: &'t str, secrets: impl Iterator<Item = &'s Secret> + Clone) -> Cow<'t, str> {
    if secrets.clone().next().is_none() {
        return Cow::Borrowed(text);
    }
    let may_be_truncated = text.len() >= MIN_TRUNCATED_MESSAGE_LENGTH;
    let mut ranges = Vec::new();
    unescape::visit_views(text, &mut |view| {
        let sql_values = sql_values::find_quoted_values(view.bytes);
        let mut matches = Vec::new();
        for secret in secrets.clone() {
            for pattern in &secret.patterns {
                secret.find_pattern(view.bytes, pattern, may_be_truncated, &mut matches);
                sql_values.iter().for_each(|value| value.find_pattern(view.bytes, pattern, &mut matches));
            }
        }
        ranges.extend(matches.into_iter().map(|range| view.to_source_range(range)));
    });
    mask_ranges(text, ranges)
}

/// Overlapping ranges get one mask, so that a secret inside another exposes no part of the outer one.
fn mask_ranges(text: &str, mut ranges: Vec<Range<usize>>) -> Cow<'_, str> {
    ranges.retain(|range| !range.is_empty());
    if ranges.is_empty() {
        return Cow::Borrowed(text);
    }
    ranges.sort_by_key(|range| range.start);
    let mut masked = String::with_capacity(text.len());
    let mut position = 0;
    for range in ranges {
        let start = text.floor_char_boundary(range.start);
        if start >= position {
            masked.extend([&text[position..start], MASK]);
        }
        position = position.max(text.ceil_char_boundary(range.end));
    }
    Cow::Owned(masked + &text[position..])
}

/// Also true for empty `text`, which is the remainder of a truncation between two characters.
fn is_incomplete_escape(text: &[u8]) -> bool {
    let is_introducer = |byte: &u8| b"\\%&".contains(byte);
    text.len() < MAX_ESCAPE_LENGTH
        && text.first().is_none_or(is_introducer)
        && text.iter().all(|byte| byte.is_ascii_alphanumeric() || is_introducer(byte) || *byte == b'#')
}
