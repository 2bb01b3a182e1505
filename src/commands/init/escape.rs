//! Escapes text for a job file.

/// Returns a single-line TOML string.
pub fn quote_string(text: &str) -> String {
    // JSON escapes are valid in TOML, but TOML also requires DEL to be escaped.
    serde_json::Value::from(text).to_string().replace('\u{7f}', "\\u007f")
}

/// Escapes `${`, so that no part of `text` is expanded as an environment variable.
pub fn escape_variables(text: &str) -> String {
    text.replace("${", "$${")
}
