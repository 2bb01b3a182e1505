//! Preserves the type of a date or time inside a list or map.
//!
//! Lists and maps are JSON text, in which a date is a string. The tracker records each date that is written into one
//! during the evaluation of an expression, and a string that is read back with the same text regains that type.

use std::cell::RefCell;

use super::temporal;
use crate::record::{Value, ValueRef, ValueType, json};

const COMPARISON_TESTS: [&str; 16] =
    ["eq", "equalto", "==", "ne", "!=", "lt", "lessthan", "<", "le", "<=", "gt", "greaterthan", ">", "ge", ">=", "in"];
const ORDERING_FILTERS: [&str; 4] = ["min", "max", "sort", "unique"];

pub const NESTED_COMPARISON_ERROR: &str =
    "cannot compare dates or times inside a list or map here; select an element and compare it with an operator";

#[derive(Default)]
pub struct TemporalTracker {
    entries: RefCell<Vec<TrackedValue>>,
}

struct TrackedValue {
    /// The content of the JSON string, which never needs an escape sequence.
    text: String,
    value: Value<'static>,
}

impl TemporalTracker {
    pub fn is_empty(&self) -> bool {
        self.entries.borrow().is_empty()
    }

    pub fn record_values(&self, values: &[Value<'_>]) -> Result<(), String> {
        for value in values.iter().filter(|value| value.value_type.is_temporal()) {
            let text = value.as_value_ref().to_text()?.into_owned();
            self.entries.borrow_mut().push(TrackedValue { text, value: value.clone().into_owned() });
        }
        Ok(())
    }

    pub fn restore_type<'a>(&self, value: Value<'a>) -> Value<'a> {
        let entries = self.entries.borrow();
        match entries.iter().find(|entry| value.value_type == ValueType::Text && entry.text.as_bytes() == &*value.bytes)
        {
            Some(entry) => entry.value.clone(),
            None => value,
        }
    }

    /// Whether `value` is a date or time, or a list or map that contains a recorded one at any depth.
    pub fn contains_temporal(&self, value: ValueRef<'_>) -> bool {
        let is_in_value = |entry: &TrackedValue| {
            memchr::memmem::find(value.bytes, format!("\"{}\"", entry.text).as_bytes()).is_some()
        };
        value.value_type.is_temporal()
            || (value.value_type == ValueType::Json && self.entries.borrow().iter().any(is_in_value))
    }

    /// Applies a minijinja filter that would compare dates as text, or rejects it. `None` if no date is compared.
    pub fn apply_comparing_filter<'a>(
        &self,
        name: &str,
        operands: &[Value<'_>],
        keywords: &[String],
    ) -> Result<Option<Value<'a>>, String> {
        if !operands.iter().any(|operand| self.contains_temporal(operand.as_value_ref())) {
            return Ok(None);
        }
        let is_one_of = |names: &[&str], argument: &Value<'_>| {
            argument.as_value_ref().as_str().is_ok_and(|text| names.contains(&text))
        };
        let arguments = &operands[1..];
        let compares_as_text = match name {
            _ if ORDERING_FILTERS.contains(&name) => return self.apply_ordering_filter(name, operands, keywords),
            "select" | "reject" => arguments.first().is_some_and(|test| is_one_of(&COMPARISON_TESTS, test)),
            "selectattr" | "rejectattr" => arguments.get(1).is_some_and(|test| is_one_of(&COMPARISON_TESTS, test)),
            "map" => arguments.iter().any(|argument| {
                keywords.is_empty()
                    && (is_one_of(&ORDERING_FILTERS, argument) || is_one_of(&COMPARISON_TESTS, argument))
            }),
            "dictsort" => arguments.iter().any(|argument| is_one_of(&["value"], argument)),
            "groupby" => true,
            _ => false,
        };
        if compares_as_text { Err(NESTED_COMPARISON_ERROR.to_owned()) } else { Ok(None) }
    }

    fn apply_ordering_filter<'a>(
        &self,
        name: &str,
        operands: &[Value<'_>],
        keywords: &[String],
    ) -> Result<Option<Value<'a>>, String> {
        let list = operands[0].as_value_ref();
        if !json::is_array(list) || operands.len() != 1 + keywords.len() {
            return Ok(None);
        }
        let mut attribute = None;
        let mut is_reversed = false;
        for (keyword, argument) in keywords.iter().zip(&operands[1..]) {
            match keyword.as_str() {
                "attribute" => attribute = Some(argument.as_value_ref().as_str()?),
                "reverse" if name == "sort" && argument.value_type == ValueType::Bool => {
                    is_reversed = *argument == Value::from_bool(true)
                }
                "case_sensitive" => {}
                _ => return Err(format!("invalid argument `{keyword}`")),
            }
        }
        let elements = json::parse_elements(list)?;
        let keys = elements.iter().map(|element| self.get_sort_value(*element, attribute));
        let keys = keys.collect::<Result<Vec<_>, _>>()?;
        if !keys.iter().any(|key| self.contains_temporal(key.as_value_ref())) {
            return Ok(None);
        }
        let mut entries: Vec<_> = temporal::build_sort_keys(&keys)?.into_iter().zip(elements).collect();
        if name == "unique" {
            let mut seen_keys = hashbrown::HashSet::new();
            entries.retain(|(key, _)| seen_keys.insert(*key));
        } else if is_reversed || name == "max" {
            entries.sort_by_key(|(key, _)| std::cmp::Reverse(*key));
        } else {
            entries.sort_by_key(|(key, _)| *key);
        }
        let mut elements = entries.into_iter().map(|(_, element)| element);
        if matches!(name, "min" | "max") {
            return Ok(Some(json::parse_scalar(elements.next().unwrap_or_default())?.into_owned()));
        }
        json::build_value(|output| json::write_sequence(b"[]", elements, output, ValueRef::write_json)).map(Some)
    }

    /// The member of `element` at the dotted path `attribute`, or `element` itself.
    fn get_sort_value<'a>(&self, element: ValueRef<'a>, attribute: Option<&str>) -> Result<Value<'a>, String> {
        let mut value = json::parse_scalar(element)?;
        for name in attribute.into_iter().flat_map(|path| path.split('.')) {
            if name.contains(',') || json::is_array(value.as_value_ref()) {
                return Err(NESTED_COMPARISON_ERROR.to_owned());
            }
            value = value.select_part(|object| json::get_member(object, name.trim()))?;
        }
        Ok(self.restore_type(value))
    }
}
