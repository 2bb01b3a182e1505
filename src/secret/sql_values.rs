//! Finds secrets in the values that MySQL and MariaDB quote in their messages, which they truncate.

use std::ops::Range;

use memchr::memmem;

use super::patterns::count_common_prefix;

/// A prefix index may truncate a value to this length. Fewer bytes would match unrelated values.
const MIN_PREFIX_LENGTH: usize = 3;

/// The text before a value. With a length, the value is an excerpt that starts at an offending character, and that
/// many of its bytes identify the character.
const MARKERS: [(&str, Option<usize>); 7] = [
    ("Duplicate entry '", None),
    ("value: '", None),
    ("', record '", None),
    ("string value: '", Some(2)),
    ("convert string '", Some(2)),
    ("character string: '", Some(4)),
    ("' character 0x", Some(4)),
];

pub struct QuotedValue {
    pub range: Range<usize>,
    excerpt_length: Option<usize>,
}

pub fn find_quoted_values(message: &[u8]) -> Vec<QuotedValue> {
    let mut values = Vec::new();
    for (marker, excerpt_length) in MARKERS {
        let Some(start) = memmem::find(message, marker.as_bytes()).map(|index| index + marker.len()) else { continue };
        let rest = &message[start..];
        // The server does not escape a quote within the value.
        let length = if marker.ends_with('\'') {
            ["' for ", "' from ", "'"].iter().find_map(|end| memmem::rfind(rest, end.as_bytes()))
        } else {
            memchr::memchr(b' ', rest)
        };
        values.push(QuotedValue { range: start..start + length.unwrap_or(rest.len()), excerpt_length });
    }
    values
}

impl QuotedValue {
    /// Adds the ranges of `message` in which this value shows all or a part of `pattern`.
    pub fn find_pattern(&self, message: &[u8], pattern: &[u8], matches: &mut Vec<Range<usize>>) {
        let value = &message[self.range.clone()];
        let value = value.strip_suffix(b"...").unwrap_or(value);
        if let Some(length) = self.excerpt_length {
            if memmem::find(pattern, &value[..length.min(value.len())]).is_some() {
                matches.push(self.range.clone());
            }
            return;
        }
        // The parts of a composite key are joined by `-`, and each may be truncated.
        for start in [0].into_iter().chain(memchr::memchr_iter(b'-', value).map(|index| index + 1)) {
            let part = &value[start..];
            let ends_part = |length: &usize| part.get(*length).is_none_or(|&next| next == b'-');
            let Some(length) = (1..=count_common_prefix(part, pattern)).rfind(ends_part) else { continue };
            let ends_composite_key = start > 0 && length == part.len();
            if length >= MIN_PREFIX_LENGTH.min(pattern.len()) || ends_composite_key {
                matches.push(self.range.start + start..self.range.start + start + length);
            }
        }
    }
}
