//! The excerpt of a response body that an error message quotes.

/// Longer than a stored message, so that a secret that spans the truncation point is still redacted.
const MAX_EXCERPT_BYTES: usize = 16 << 10;

pub fn decode_excerpt(body: &[u8]) -> String {
    String::from_utf8_lossy(body[..body.len().min(MAX_EXCERPT_BYTES)].trim_ascii()).into_owned()
}
