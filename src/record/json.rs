//! Reads, writes and compares JSON text without building a tree, so that numbers keep every digit.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;

use bigdecimal::BigDecimal;
use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;

pub use super::json_string::write_string;
use super::value::{Value, ValueRef, ValueType};

/// Values that are nested more deeply are compared by their bytes.
const MAX_COMPARISON_DEPTH: usize = 128;

pub type Member<'a> = (Cow<'a, str>, ValueRef<'a>);

/// Checks that `text` is one JSON value, and returns it without surrounding whitespace.
pub fn validate(text: &[u8]) -> Result<ValueRef<'_>, String> {
    let raw: &RawValue = serde_json::from_slice(text).map_err(format_parse_error)?;
    Ok(to_value_ref(raw))
}

/// Converts a JSON scalar to a value of its own type. Arrays, objects and non-JSON values are returned unchanged.
pub fn parse_scalar(value: ValueRef<'_>) -> Result<Value<'_>, String> {
    if value.value_type != ValueType::Json {
        return Ok(value.into());
    }
    let text = value.bytes.trim_ascii();
    let value_type = match text {
        [b'{' | b'[', ..] => ValueType::Json,
        [b'"', content @ .., b'"'] if !content.contains(&b'\\') => {
            return Ok(ValueRef::new(ValueType::Text, content).into());
        }
        [b'"', ..] => return serde_json::from_slice::<String>(text).map(Value::from_text).map_err(format_parse_error),
        b"null" => return Ok(Value::NULL),
        b"true" | b"false" => ValueType::Bool,
        _ if text.iter().any(|byte| b".eE".contains(byte)) => ValueType::Decimal,
        _ => ValueType::Integer,
    };
    Ok(ValueRef::new(value_type, text).into())
}

pub fn is_object(value: ValueRef<'_>) -> bool {
    value.value_type == ValueType::Json && value.bytes.trim_ascii_start().starts_with(b"{")
}

pub fn is_array(value: ValueRef<'_>) -> bool {
    value.value_type == ValueType::Json && value.bytes.trim_ascii_start().starts_with(b"[")
}

/// Visits the members of an object in order.
pub fn for_each_member<'a>(object: ValueRef<'a>, visit: impl FnMut(Cow<'a, str>, ValueRef<'a>)) -> Result<(), String> {
    let mut parser = serde_json::Deserializer::from_str(object.as_str()?);
    parser.deserialize_map(MemberVisitor(visit)).and_then(|()| parser.end()).map_err(format_parse_error)
}

pub fn parse_members(object: ValueRef<'_>) -> Result<Vec<Member<'_>>, String> {
    let mut members = Vec::new();
    for_each_member(object, |name, value| members.push((name, value)))?;
    Ok(members)
}

/// Returns `Missing` if `object` is not an object or has no member `name`. The last duplicate wins.
pub fn get_member<'a>(object: ValueRef<'a>, name: &str) -> Result<Value<'a>, String> {
    let mut last_match = ValueRef::default();
    if is_object(object) {
        for_each_member(object, |key, value| {
            if key == name {
                last_match = value;
            }
        })?;
    }
    parse_scalar(last_match)
}

pub fn parse_elements(array: ValueRef<'_>) -> Result<Vec<ValueRef<'_>>, String> {
    let elements: Vec<&RawValue> = serde_json::from_str(array.as_str()?).map_err(format_parse_error)?;
    Ok(elements.into_iter().map(to_value_ref).collect())
}

/// Returns the JSON document that `write` produces.
pub fn build_value<'a>(write: impl FnOnce(&mut Vec<u8>) -> Result<(), String>) -> Result<Value<'a>, String> {
    let mut output = Vec::new();
    write(&mut output)?;
    Ok(Value::new_owned(ValueType::Json, output))
}

/// Writes `items` between `brackets`, separated by commas.
pub fn write_sequence<T>(
    brackets: &[u8; 2],
    items: impl IntoIterator<Item = T>,
    output: &mut Vec<u8>,
    mut write: impl FnMut(T, &mut Vec<u8>) -> Result<(), String>,
) -> Result<(), String> {
    output.push(brackets[0]);
    for (index, item) in items.into_iter().enumerate() {
        if index > 0 {
            output.push(b',');
        }
        write(item, output)?;
    }
    output.push(brackets[1]);
    Ok(())
}

/// Whether two documents are equal, ignoring whitespace, member order and number formatting.
pub fn is_equal(left: ValueRef<'_>, right: ValueRef<'_>) -> bool {
    compare_documents(left, right, 0, false).unwrap_or(false)
}

/// As `is_equal`, but a number in `echoed` may also be the number in `original` rounded to an `f64`.
pub fn is_equal_or_rounded(original: ValueRef<'_>, echoed: ValueRef<'_>) -> bool {
    compare_documents(original, echoed, 0, true).unwrap_or(false)
}

fn compare_documents(
    left: ValueRef<'_>,
    right: ValueRef<'_>,
    depth: usize,
    allows_rounding: bool,
) -> Result<bool, String> {
    if left.bytes == right.bytes {
        return Ok(true);
    }
    if depth > MAX_COMPARISON_DEPTH {
        return Ok(false);
    }
    let child_pairs: Vec<_> = if is_array(left) && is_array(right) {
        let left = parse_elements(left)?;
        let right = parse_elements(right)?;
        if left.len() != right.len() {
            return Ok(false);
        }
        left.into_iter().zip(right).collect()
    } else if is_object(left) && is_object(right) {
        let left = BTreeMap::from_iter(parse_members(left)?);
        let right = BTreeMap::from_iter(parse_members(right)?);
        if !left.keys().eq(right.keys()) {
            return Ok(false);
        }
        left.into_values().zip(right.into_values()).collect()
    } else {
        return Ok(are_scalars_equal(&parse_scalar(left)?, &parse_scalar(right)?, allows_rounding));
    };
    for (left, right) in child_pairs {
        if !compare_documents(left, right, depth + 1, allows_rounding)? {
            return Ok(false);
        }
    }
    Ok(true)
}

fn are_scalars_equal(left: &Value<'_>, right: &Value<'_>, allows_rounding: bool) -> bool {
    if left == right {
        return true;
    }
    if !left.value_type.is_number() || !right.value_type.is_number() {
        return false;
    }
    let Some(right_number) = right.as_value_ref().parse::<BigDecimal>() else { return false };
    let equals_right =
        |value: &Value<'_>| value.as_value_ref().parse::<BigDecimal>().is_some_and(|number| number == right_number);
    let round_left = || left.as_value_ref().parse().and_then(|float| Value::from_double(float).ok());
    equals_right(left) || (allows_rounding && round_left().is_some_and(|rounded| equals_right(&rounded)))
}

pub fn is_valid(text: &[u8]) -> bool {
    serde_json::from_slice::<IgnoredAny>(text).is_ok()
}

fn to_value_ref(raw: &RawValue) -> ValueRef<'_> {
    ValueRef::new(ValueType::Json, raw.get().as_bytes())
}

fn format_parse_error(error: serde_json::Error) -> String {
    format!("not valid JSON: {error}")
}

#[derive(serde::Deserialize)]
struct MemberName<'a>(#[serde(borrow)] Cow<'a, str>);

struct MemberVisitor<F>(F);

impl<'a, F: FnMut(Cow<'a, str>, ValueRef<'a>)> Visitor<'a> for MemberVisitor<F> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut map: A) -> Result<(), A::Error> {
        while let Some((MemberName(name), value)) = map.next_entry::<MemberName<'a>, &'a RawValue>()? {
            (self.0)(name, to_value_ref(value));
        }
        Ok(())
    }
}
