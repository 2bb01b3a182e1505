//! Quotes identifiers and string literals for SQL text.

pub fn quote_name(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

/// A hexadecimal literal, which no SQL mode, character set or parameter scanner can misinterpret.
pub fn quote_text(text: &str) -> String {
    format!("_utf8mb4 X'{}'", hex::encode(text))
}

/// For the clauses, such as `COMMENT`, whose grammar requires a quoted string.
pub fn quote_string(text: &str) -> String {
    format!("'{}'", text.replace('\\', "\\\\").replace('\'', "''"))
}

pub fn quote_names<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    names.into_iter().map(quote_name).collect::<Vec<_>>().join(", ")
}
