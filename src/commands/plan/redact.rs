//! Redacts secrets in example records: those of the job file, and row values whose name looks like `password`.

use serde_json::value::RawValue;

use crate::record::{Chunk, ValueRef, ValueType, json};
use crate::secret::{self, MASK};
use crate::source::SourceTable;

const MAX_DEPTH: usize = 32;
const MAX_TEXT_CHARS: usize = 200;

pub fn redact_text(text: String, source: &SourceTable, chunk: &Chunk, row_index: u32) -> String {
    let row = chunk.rows.get_row(row_index as usize);
    let secrets =
        source.list_secret_columns().into_iter().filter_map(|column_index| row.get_value(column_index).to_text().ok());
    secrets.fold(secret::redact_secrets(&text).into_owned(), |text, value| secret::redact_record_secret(text, &value))
}

/// Also truncates strings to `MAX_TEXT_CHARS`. Returns `None` if `document` is not valid JSON.
pub fn redact_json(document: &[u8], source: &SourceTable, chunk: &Chunk, row_index: u32) -> Option<Box<RawValue>> {
    let mut out = Vec::new();
    let root = json::validate(document).ok()?;
    let redact = |text| redact_text(text, source, chunk, row_index);
    write_redacted(root, 0, &redact, &mut out).ok()?;
    RawValue::from_string(String::from_utf8(out).ok()?).ok()
}

fn write_redacted(
    value: ValueRef<'_>,
    depth: usize,
    redact: &dyn Fn(String) -> String,
    out: &mut Vec<u8>,
) -> Result<(), String> {
    if depth > MAX_DEPTH {
        json::write_string("...", out);
    } else if json::is_object(value) {
        json::write_sequence(b"{}", json::parse_members(value)?, out, |(name, member), out| {
            json::write_string(&name, out);
            out.push(b':');
            let is_secret = secret::is_secret_name(&name) && !matches!(member.bytes, b"null" | b"true" | b"false");
            if is_secret {
                ValueRef::from_text(MASK).write_json(out)
            } else {
                write_redacted(member, depth + 1, redact, out)
            }
        })?;
    } else if json::is_array(value) {
        json::write_sequence(b"[]", json::parse_elements(value)?, out, |element, out| {
            write_redacted(element, depth + 1, redact, out)
        })?;
    } else {
        let leaf = json::parse_scalar(value)?;
        let original = String::from_utf8_lossy(&leaf.bytes);
        match redact(original.to_string()) {
            text if leaf.value_type != ValueType::Text && text == original => out.extend_from_slice(value.bytes),
            text if text.chars().count() > MAX_TEXT_CHARS => {
                json::write_string(&format!("{text:.MAX_TEXT_CHARS$}..."), out)
            }
            text => json::write_string(&text, out),
        }
    }
    Ok(())
}
