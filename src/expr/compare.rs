//! Truthiness, equality, ordering and membership of values. Dates are compared as instants, and numbers exactly.

use std::cmp::Ordering;

use super::temporal_tracker::{NESTED_COMPARISON_ERROR, TemporalTracker};
use super::{builtin, number, temporal};
use crate::record::{Value, ValueRef, ValueType, json};

pub fn is_truthy(value: ValueRef<'_>) -> bool {
    match value.value_type {
        ValueType::Bool => value.bytes == b"true",
        ValueType::Json => match value.bytes.trim_ascii() {
            [b'[' | b'{', content @ .., _] => !content.trim_ascii().is_empty(),
            _ => json::parse_scalar(value)
                .is_ok_and(|scalar| scalar.value_type != ValueType::Json && is_truthy(scalar.as_value_ref())),
        },
        value_type if value_type.is_number() => {
            let mut mantissa = value.bytes.iter().take_while(|byte| !b"eE".contains(byte));
            mantissa.any(|byte| (b'1'..=b'9').contains(byte))
        }
        _ => !value.bytes.is_empty(),
    }
}

pub fn is_equal(left: ValueRef<'_>, right: ValueRef<'_>) -> Result<bool, String> {
    Ok(match (left.value_type, right.value_type) {
        _ if left.value_type.is_null() || right.value_type.is_null() => {
            left.value_type.is_null() && right.value_type.is_null()
        }
        (ValueType::Json, ValueType::Json) => json::is_equal(left, right),
        _ if is_temporal_comparison(left.value_type, right.value_type) => {
            temporal::compare_values(left, right)?.is_eq()
        }
        _ => compare_values(left, right).is_ok_and(|ordering| ordering == Some(Ordering::Equal)),
    })
}

/// Non-empty lists or maps that differ as JSON may still contain the same instants, so their comparison is an error.
pub fn is_equal_tracked(left: ValueRef<'_>, right: ValueRef<'_>, tracker: &TemporalTracker) -> Result<bool, String> {
    if is_equal(left, right)? {
        return Ok(true);
    }
    let are_containers = left.value_type == ValueType::Json
        && right.value_type == ValueType::Json
        && is_truthy(left)
        && is_truthy(right);
    if are_containers && (tracker.contains_temporal(left) || tracker.contains_temporal(right)) {
        return Err(NESTED_COMPARISON_ERROR.to_owned());
    }
    Ok(false)
}

/// `None` if either operand is NULL, as in SQL.
pub fn compare_values(left: ValueRef<'_>, right: ValueRef<'_>) -> Result<Option<Ordering>, String> {
    let is_numeric = |value: ValueRef<'_>| value.value_type.is_number() || value.value_type == ValueType::Bool;
    match (left.value_type, right.value_type) {
        // For a response that lacks `total`, `reply.total > 0` must not mean "not found".
        (ValueType::Missing, _) => Err("cannot compare: the left operand is undefined".to_owned()),
        (_, ValueType::Missing) => Err("cannot compare: the right operand is undefined".to_owned()),
        (ValueType::Null, _) | (_, ValueType::Null) => Ok(None),
        _ if is_numeric(left) && is_numeric(right) => number::compare_values(left, right).map(Some),
        _ if is_temporal_comparison(left.value_type, right.value_type) => {
            temporal::compare_values(left, right).map(Some)
        }
        _ if is_textual(left.value_type) && is_textual(right.value_type) => Ok(Some(left.bytes.cmp(right.bytes))),
        (left_type, right_type) => Err(format!("cannot compare {left_type:?} with {right_type:?}")),
    }
}

fn is_textual(value_type: ValueType) -> bool {
    value_type.is_temporal() || matches!(value_type, ValueType::Text | ValueType::Binary)
}

fn is_temporal_comparison(left: ValueType, right: ValueType) -> bool {
    is_textual(left) && is_textual(right) && (left.is_temporal() || right.is_temporal())
}

/// Handles the comparison tests for dates, which minijinja would compare as text, and delegates the rest to it.
pub fn evaluate_test(name: &str, operands: &[Value<'_>], tracker: &TemporalTracker) -> Result<bool, String> {
    let [left, right] = operands else { return builtin::evaluate_test(name, operands) };
    let has_temporal =
        tracker.contains_temporal(left.as_value_ref()) || tracker.contains_temporal(right.as_value_ref());
    let predicate = match name {
        _ if !has_temporal => return builtin::evaluate_test(name, operands),
        "in" => return contains_value(right.as_value_ref(), left.as_value_ref(), tracker),
        "eq" | "equalto" => Ordering::is_eq,
        "ne" => Ordering::is_ne,
        "lt" | "lessthan" => Ordering::is_lt,
        "le" => Ordering::is_le,
        "gt" | "greaterthan" => Ordering::is_gt,
        "ge" => Ordering::is_ge,
        _ => return builtin::evaluate_test(name, operands),
    };
    if left.value_type == ValueType::Json && right.value_type == ValueType::Json {
        return Err(NESTED_COMPARISON_ERROR.to_owned());
    }
    if !is_temporal_comparison(left.value_type, right.value_type) {
        return builtin::evaluate_test(name, operands);
    }
    temporal::compare_values(left.as_value_ref(), right.as_value_ref()).map(predicate)
}

pub fn contains_element<'a>(
    elements: impl Iterator<Item = Result<Value<'a>, String>>,
    value: ValueRef<'_>,
    tracker: &TemporalTracker,
) -> Result<bool, String> {
    for element in elements {
        if is_equal_tracked(tracker.restore_type(element?).as_value_ref(), value, tracker)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether `value` is an element of a list, a key of a map, or a substring of text.
pub fn contains_value(container: ValueRef<'_>, value: ValueRef<'_>, tracker: &TemporalTracker) -> Result<bool, String> {
    if json::is_array(container) {
        return contains_element(json::parse_elements(container)?.into_iter().map(json::parse_scalar), value, tracker);
    }
    if container.value_type.is_null() || value.value_type.is_null() {
        return Ok(false);
    }
    if !json::is_object(container) {
        return Ok(container.to_text()?.contains(&*value.to_text()?));
    }
    if value.value_type.is_temporal() || (value.value_type == ValueType::Text && tracker.contains_temporal(container)) {
        let keys = json::parse_members(container)?.into_iter().map(|(name, _)| Ok(Value::from_text(name)));
        return contains_element(keys, value, tracker);
    }
    Ok(json::get_member(container, &value.to_text()?)?.value_type != ValueType::Missing)
}
