//! Converts a JSON value that a pipe has set back to its column's type.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::expr::{Charset, ResolvedColumn};
use crate::record::{Value, ValueRef, ValueType, json};

pub struct Column {
    pub name: String,
    pub kind: ValueType,
    pub is_key: bool,
    pub index: usize,
    /// The second copy of the column, in its original character set, if that is also selected.
    pub raw: Option<ResolvedColumn>,
}

impl Column {
    /// Appends the cells to replace to `changes`. Appends nothing if `new_value` equals the JSON form of `old_value`.
    pub fn collect_changes(
        &self,
        old_value: ValueRef<'_>,
        new_value: ValueRef<'_>,
        changes: &mut Vec<(usize, Value<'static>)>,
    ) -> Result<(), String> {
        let mut sent_json = Vec::new();
        old_value.write_json(&mut sent_json)?;
        if json::is_equal_or_rounded(ValueRef::new(ValueType::Json, &sent_json), new_value) {
            return Ok(());
        }
        if self.is_key {
            return Err("which is part of the key; declare another name in `select`, and set that".to_owned());
        }
        let value = parse_value(self.kind, new_value)?.into_owned();
        if let Some(ResolvedColumn { index: raw_index, charset: Some(charset) }) = &self.raw {
            changes.push((*raw_index, encode_in_charset(&value, charset)?));
        }
        changes.push((self.index, value));
        Ok(())
    }
}

/// Converts `new_value` to `kind` where JSON has no native representation of that type.
fn parse_value(kind: ValueType, new_value: ValueRef<'_>) -> Result<Value<'_>, String> {
    let value = json::parse_scalar(new_value)?;
    let is_number = || {
        json::validate(&value.bytes)
            .and_then(json::parse_scalar)
            .is_ok_and(|number| number.value_type.is_number() && number.bytes == value.bytes)
    };
    Ok(match (kind, value.value_type) {
        (_, ValueType::Null) => value,
        (ValueType::Json, _) => new_value.into(),
        (ValueType::Binary, ValueType::Text) => Value::new_owned(
            kind,
            BASE64_STANDARD.decode(&value.bytes).map_err(|_| "which is binary, to a value that is not base64")?,
        ),
        (ValueType::Decimal, ValueType::Text) if is_number() => Value { value_type: kind, ..value },
        (ValueType::Float | ValueType::Double, ValueType::Decimal) => Value { value_type: ValueType::Double, ..value },
        (_, ValueType::Text) if kind.is_temporal() => {
            parse_temporal(kind, value.as_value_ref().as_str()?).unwrap_or(value)
        }
        _ => value,
    })
}

/// Returns `None` unless `text` has the format in which values of type `kind` are sent.
fn parse_temporal(kind: ValueType, text: &str) -> Option<Value<'static>> {
    let text = match kind {
        ValueType::Timestamp => text.strip_suffix('Z').or(text.strip_suffix("+00:00"))?,
        _ => text,
    };
    let pattern = text.replace(|character: char| character.is_ascii_digit(), "0");
    let (seconds_pattern, fraction) = pattern.split_once('.').unwrap_or((&pattern, "0"));
    let matches_format = match kind {
        ValueType::Date => pattern == "0000-00-00",
        ValueType::Time => matches!(seconds_pattern.trim_prefix('-'), "00:00:00" | "000:00:00"),
        _ => seconds_pattern == "0000-00-00T00:00:00",
    };
    let has_valid_fraction = !fraction.is_empty() && "000000".starts_with(fraction);
    (matches_format && has_valid_fraction).then(|| Value::new_owned(kind, text.replace('T', " ")))
}

fn encode_in_charset(value: &Value<'_>, charset: &str) -> Result<Value<'static>, String> {
    if value.value_type.is_null() {
        return Ok(Value::NULL);
    }
    let encoded = Charset::from_name(charset)
        .ok()
        .zip(value.as_value_ref().to_text().ok())
        .and_then(|(target_charset, text)| target_charset.encode(&text));
    let bytes = encoded.ok_or_else(|| format!("which is {charset}, to text that this character set cannot encode"))?;
    Ok(Value::new_owned(ValueType::Text, bytes))
}
