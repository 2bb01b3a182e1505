//! Quotes a program's output in an error message.

const MAX_EXCERPT_CHARS: usize = 200;

/// Returns the start of `output`. Redacts before truncating, so that no prefix of a secret remains.
pub fn format_excerpt(output: &[u8], redact: &dyn Fn(String) -> String) -> String {
    let output = redact(String::from_utf8_lossy(output.trim_ascii()).into_owned());
    crate::secret::redact_secrets(&output).chars().take(MAX_EXCERPT_CHARS).collect()
}
