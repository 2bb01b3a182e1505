//! Filters for case conversion, map lookup, localized numbers and the repair of double-encoded UTF-8.

use std::borrow::Cow;

use hashbrown::HashMap;

use super::charset::Charset;
use super::definition::{Arguments, Filter, FilterResult, PreparedFilter, parse_choice, wrap_closure};
use crate::expr::counters::FilterCounter;
use crate::expr::number::{parse_decimal, to_decimal_value};
use crate::record::{Value, ValueRef, ValueType, json};

pub const FILTERS: &[Filter] = &[
    Filter::new("lower", |text, _| change_case(text, <[u8]>::make_ascii_lowercase, str::to_lowercase)),
    Filter::new("upper", |text, _| change_case(text, <[u8]>::make_ascii_uppercase, str::to_uppercase)),
    Filter::new("string", convert_to_string),
    Filter::new("fix_utf8", fix_utf8),
    Filter::new_prepared("number", prepare_number).with_parameters(&["decimal"], 0),
    Filter {
        option_count: 1,
        ..Filter::new_prepared("lookup", prepare_lookup).with_parameters(&["map", "default"], 1)
    },
];

const GROUP_SEPARATORS: [char; 8] = [',', '.', ' ', '\u{a0}', '\u{202f}', '\u{2009}', '\'', '’'];

/// A text filter reads a binary input as UTF-8, not as base64.
fn to_input_text(value: ValueRef<'_>) -> Result<Cow<'_, str>, String> {
    if value.value_type == ValueType::Binary { value.as_str().map(Into::into) } else { value.to_text() }
}

fn change_case<'a>(
    text: Value<'a>,
    convert_ascii: impl Fn(&mut [u8]),
    convert_unicode: impl Fn(&str) -> String,
) -> FilterResult<'a> {
    if text.value_type == ValueType::Text && text.bytes.is_ascii() {
        let mut bytes = text.bytes.into_owned();
        convert_ascii(&mut bytes);
        return Ok(Value::new_owned(ValueType::Text, bytes));
    }
    Ok(Value::from_text(convert_unicode(&to_input_text(text.as_value_ref())?)))
}

fn convert_to_string<'a>(value: Value<'a>, _: &Arguments<'a>) -> FilterResult<'a> {
    if let Cow::Owned(text) = to_input_text(value.as_value_ref())? {
        return Ok(Value::from_text(text));
    }
    Ok(Value { value_type: ValueType::Text, ..value })
}

/// Decodes UTF-8 that was misread as latin1. Genuine latin1 text is almost never valid UTF-8 and is returned unchanged,
/// so a column may contain both.
fn fix_utf8<'a>(value: Value<'a>, arguments: &Arguments<'a>) -> FilterResult<'a> {
    let value = convert_to_string(value, arguments)?;
    if value.bytes.is_ascii() {
        return Ok(value);
    }
    // An ISO 8859-1 control character and the cp1252 character with the same code map to the same byte.
    let encode_latin1 = |character: char| {
        u8::try_from(character)
            .ok()
            .or_else(|| Charset::LATIN1.encode(character.encode_utf8(&mut [0; 4]))?.first().copied())
    };
    let original_bytes: Option<Vec<u8>> = value.as_value_ref().as_str()?.chars().map(encode_latin1).collect();
    let Some(repaired) = original_bytes.and_then(|bytes| String::from_utf8(bytes).ok()) else { return Ok(value) };
    FilterCounter::Utf8Repaired.increment();
    Ok(Value::from_text(repaired))
}

fn prepare_number([decimal, ..]: &Arguments<'_>) -> Result<PreparedFilter, String> {
    let decimal_separator = parse_choice("decimal", decimal.as_value_ref(), &[(".", '.'), (",", ',')])?;
    wrap_closure(move |value, _| {
        if value.value_type.is_number() {
            return Ok(value);
        }
        let normalized = remove_group_separators(value.as_value_ref().as_str()?.trim(), decimal_separator);
        let number = normalized.and_then(|normalized| parse_decimal(ValueRef::from_text(&normalized)).ok());
        let number = number
            .ok_or_else(|| format!("the text is not a number with the decimal separator `{decimal_separator}`"))?;
        Ok(to_decimal_value(&number))
    })
}

/// Validates the digit groups, so that `1,5` with the decimal separator `.` is an error and not 15.
fn remove_group_separators(text: &str, decimal_separator: char) -> Option<String> {
    let (sign, text) = match text.strip_prefix(['-', '−']) {
        Some(rest) => ("-", rest),
        None => ("", text.trim_prefix('+')),
    };
    let (text, exponent) = text.split_at(text.find(['e', 'E']).unwrap_or(text.len()));
    let (integer_part, fraction) = text.split_once(decimal_separator).unwrap_or((text, ""));
    let digits = match integer_part.chars().find(|character| GROUP_SEPARATORS.contains(character)) {
        None => integer_part.to_owned(),
        Some(separator) => {
            let groups: Vec<&str> = integer_part.split(separator).collect();
            let [first, middle @ .., last] = &groups[..] else { return None };
            // Indian numbers use groups of two digits above the thousands.
            let has_group_size = |size| first.len() <= size && middle.iter().all(|group| group.len() == size);
            let has_valid_first_group = !first.is_empty() && !first.starts_with('0');
            if !has_valid_first_group || last.len() != 3 || !(has_group_size(3) || has_group_size(2)) {
                return None;
            }
            groups.concat()
        }
    };
    let is_digits = digits.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit());
    if !is_digits || (digits.is_empty() && fraction.is_empty()) {
        return None;
    }
    let point = if fraction.is_empty() { "" } else { "." };
    Some(format!("{sign}0{digits}{point}{fraction}{exponent}"))
}

fn prepare_lookup([map, ..]: &Arguments<'_>) -> Result<PreparedFilter, String> {
    if !json::is_object(map.as_value_ref()) {
        return Err("`map` must be a map, as in `lookup({'fr': 'fr_FR', 'de': 'de_DE'})`".to_owned());
    }
    let mut entries = HashMap::new();
    for (key, value) in json::parse_members(map.as_value_ref())? {
        if entries.insert(key.to_string(), json::parse_scalar(value)?.into_owned()).is_some() {
            return Err(format!("the map contains the key `{key}` twice"));
        }
    }
    wrap_closure(move |key, [_, default, ..]| match entries.get(&*to_input_text(key.as_value_ref())?) {
        Some(value) => Ok(value.clone()),
        None if default.value_type == ValueType::Missing => {
            Err("the value is not a key of the map; add the key or specify `default`".to_owned())
        }
        None => Ok(default.clone()),
    })
}
