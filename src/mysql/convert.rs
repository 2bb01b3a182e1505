//! Lossless conversion of a value to a column's type.
//!
//! Servers round, pad and truncate some values without a warning, so this is checked before the write. The result has
//! the bytes that a later read must return, so that values can be compared byte for byte.

use std::collections::HashSet;

use bigdecimal::BigDecimal;

use super::{Column, Type};
use crate::record::{Cause, Value, ValueRef, ValueType, json};

/// MySQL's own limit.
const MAX_JSON_DEPTH: usize = 100;

pub struct ConversionError {
    pub cause: Cause,
    pub message: String,
}

type ConversionResult<'a> = Result<Value<'a>, ConversionError>;

fn reject<T>(cause: Cause, message: impl Into<String>) -> Result<T, ConversionError> {
    Err(ConversionError { cause, message: message.into() })
}

pub fn convert_null<'a>(column: &Column) -> ConversionResult<'a> {
    if column.nullable { Ok(Value::NULL) } else { reject(Cause::Null, "is NULL, and the column is NOT NULL") }
}

pub fn convert_lossless<'a>(cell: ValueRef<'a>, column: &Column) -> ConversionResult<'a> {
    if cell.value_type.is_null() {
        return convert_null(column);
    }
    let value = match &column.ty {
        Type::Integer { min, max } => convert_integer(cell, |number| (*min..=*max).contains(&number)),
        Type::Year => convert_integer(cell, |year| year == 0 || (1901..=2155).contains(&year)),
        Type::Bit { width } => convert_integer(cell, |bits| (0..1 << width).contains(&bits)),
        Type::Decimal { digits, scale, unsigned } => convert_decimal(cell, *digits, *scale, *unsigned),
        Type::Float { double, scale } => convert_float(cell, *double, *scale),
        Type::Text { length, in_bytes, fixed } => convert_text(cell, column, *length, *in_bytes, *fixed),
        Type::Binary { length, .. } if cell.bytes.len() as u64 > *length => reject_too_long(cell.bytes.len(), "bytes"),
        Type::Binary { length, fixed: true } if (cell.bytes.len() as u64) < *length => {
            reject(Cause::InvalidValue, "would be padded with zero bytes")
        }
        Type::Binary { .. } | Type::Opaque => Ok(cell.into()),
        Type::Enum(labels) => find_label_index(decode_utf8(cell)?, labels).map(|_| cell.into()),
        Type::Set(labels) => convert_set(cell, labels),
        Type::Date => convert_datetime(cell, None),
        Type::DateTime { precision } | Type::Timestamp { precision } => convert_datetime(cell, Some(*precision)),
        Type::Time { precision } => convert_time(cell, *precision),
        Type::Json { parsed } => convert_json(cell, *parsed),
        Type::UuidOrInet => Ok(Value::from_text(decode_utf8(cell)?.to_lowercase())),
    }?;
    Ok(Value { value_type: column.kind(), ..value })
}

fn decode_utf8(cell: ValueRef<'_>) -> Result<&str, ConversionError> {
    cell.as_str().or_else(|message| reject(Cause::InvalidValue, format!("is {message}")))
}

fn reject_too_long<T>(length: usize, unit: &str) -> Result<T, ConversionError> {
    reject(Cause::TooLong, format!("has {length} {unit}"))
}

#[derive(PartialEq)]
struct DecimalParts {
    is_negative: bool,
    integer_digits: String,
    /// Without trailing zeros.
    fraction_digits: String,
}

/// Text must be a number in canonical form: `007` and `+33` would lose their first characters.
fn parse_decimal(cell: ValueRef<'_>) -> Result<DecimalParts, ConversionError> {
    let input = decode_utf8(cell)?;
    let plain_text = match cell.value_type {
        ValueType::Bool => u8::from(input == "true").to_string(),
        kind if kind.is_number() && input.contains(['e', 'E']) => match input.parse::<BigDecimal>() {
            Ok(number) if number.fractional_digit_count().abs() < 400 => number.to_plain_string(),
            _ => return reject(Cause::OutOfRange, "is out of range"),
        },
        _ => input.to_owned(),
    };
    let unsigned = plain_text.trim_prefix('-');
    let (integer_part, fraction) = unsigned.split_once('.').unwrap_or((unsigned, "0"));
    let is_digits = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    if !is_digits(integer_part) || !is_digits(fraction) || (integer_part.len() > 1 && integer_part.starts_with('0')) {
        return reject(Cause::InvalidValue, "is not a plain decimal number; convert it with `int` or `number`");
    }
    let fraction = fraction.trim_end_matches('0');
    let is_negative = plain_text.starts_with('-') && (integer_part != "0" || !fraction.is_empty());
    Ok(DecimalParts { is_negative, integer_digits: integer_part.to_owned(), fraction_digits: fraction.to_owned() })
}

fn convert_integer<'a>(cell: ValueRef<'a>, in_range: impl Fn(i128) -> bool) -> ConversionResult<'a> {
    let value = if cell.value_type == ValueType::Integer { cell.into() } else { convert_decimal(cell, 65, 0, false)? };
    if value.as_value_ref().parse().is_some_and(in_range) {
        Ok(value)
    } else {
        reject(Cause::OutOfRange, "is out of range")
    }
}

fn convert_decimal<'a>(cell: ValueRef<'_>, max_digits: u32, scale: u32, unsigned: bool) -> ConversionResult<'a> {
    let DecimalParts { is_negative, integer_digits: integer_part, fraction_digits: fraction } = parse_decimal(cell)?;
    let scale = scale as usize;
    if fraction.len() > scale {
        return reject(Cause::WouldRound, format!("has {} decimal places", fraction.len()));
    }
    if integer_part.trim_start_matches('0').len() + scale > max_digits as usize || (is_negative && unsigned) {
        return reject(Cause::OutOfRange, "is out of range");
    }
    let sign = if is_negative { "-" } else { "" };
    let point = if scale > 0 { "." } else { "" };
    Ok(Value::from_text(format!("{sign}{integer_part}{point}{fraction:0<scale$}")))
}

fn convert_float<'a>(cell: ValueRef<'_>, double: bool, scale: Option<u32>) -> ConversionResult<'a> {
    let expected = parse_decimal(cell)?;
    let to_double_value = |number: f64| Value::new_owned(ValueType::Double, zmij::Buffer::new().format(number));
    let number = match cell.value_type {
        ValueType::Float => cell.parse::<f32>().map(f64::from),
        ValueType::Bool => expected.integer_digits.parse().ok(),
        _ => cell.parse(),
    };
    let Some(number) = number.filter(|number| if double { number.is_finite() } else { (*number as f32).is_finite() })
    else {
        return reject(Cause::OutOfRange, "is out of range");
    };
    let stored = if double {
        to_double_value(number)
    } else {
        Value::new_owned(ValueType::Float, zmij::Buffer::new().format(number as f32))
    };
    let is_exact = match cell.value_type {
        ValueType::Float | ValueType::Double => double || f64::from(number as f32) == number,
        // Few decimal fractions are exact in binary, so it suffices that the value reads back with the same digits.
        _ => parse_decimal(stored.as_value_ref())? == expected,
    };
    let fits_scale = scale.is_none_or(|scale| expected.fraction_digits.len() <= scale as usize);
    if fits_scale && is_exact { Ok(stored) } else { reject(Cause::WouldRound, "would lose digits") }
}

fn convert_text<'a>(
    cell: ValueRef<'a>,
    column: &Column,
    length: u64,
    in_bytes: bool,
    fixed: bool,
) -> ConversionResult<'a> {
    let text = decode_utf8(cell)?;
    let charset = column.charset().unwrap_or_default();
    if text.len() as u64 > length {
        let counts_bytes = in_bytes && charset.starts_with("utf8");
        let (count, unit) = if counts_bytes { (text.len(), "bytes") } else { (text.chars().count(), "characters") };
        if count as u64 > length {
            return reject_too_long(count, unit);
        }
    }
    if fixed && text.ends_with(' ') {
        return reject(Cause::InvalidValue, "ends in a space, which CHAR drops");
    }
    let has_unsupported_character = match charset {
        "ascii" => !text.is_ascii(),
        "utf8" | "utf8mb3" => text.bytes().any(|byte| byte >= 0xF0),
        _ => false,
    };
    if has_unsupported_character {
        reject(Cause::InvalidValue, format!("has a character that {charset} lacks"))
    } else {
        Ok(cell.into())
    }
}

fn find_label_index(text: &str, labels: &[String]) -> Result<usize, ConversionError> {
    // The server shows a four-byte character in a label as `?`.
    let printed_label: String = text.chars().map(|c| if c.len_utf8() == 4 { '?' } else { c }).collect();
    let found = labels
        .iter()
        .position(|label| label == text)
        .or_else(|| labels.iter().position(|label| *label == printed_label));
    found.map_or_else(|| reject(Cause::InvalidValue, "is not one of the column's labels"), Ok)
}

fn convert_set<'a>(cell: ValueRef<'_>, labels: &[String]) -> ConversionResult<'a> {
    let members =
        decode_utf8(cell)?.split_terminator(',').map(|member| Ok((find_label_index(member, labels)?, member)));
    let mut members = members.collect::<Result<Vec<_>, _>>()?;
    // Labels that the server prints identically have the same index here, and keep their order.
    members.sort_by_key(|(index, _)| *index);
    members.dedup();
    Ok(Value::from_text(Vec::from_iter(members.into_iter().map(|(_, member)| member)).join(",")))
}

/// Whether `text` has a digit wherever `pattern` has a `0`, and else the same character.
fn has_pattern(text: &str, pattern: &str) -> bool {
    text.len() == pattern.len()
        && text
            .bytes()
            .zip(pattern.bytes())
            .all(|(byte, expected)| if expected == b'0' { byte.is_ascii_digit() } else { byte == expected })
}

/// Converts to a DATE, or with `precision` to a DATETIME. The server checks the range of each component.
fn convert_datetime(cell: ValueRef<'_>, precision: Option<u32>) -> ConversionResult<'_> {
    let input = decode_utf8(cell)?;
    let length = precision.map_or(10, |precision| 19 + precision.min(1) + precision);
    if matches!(cell.value_type, ValueType::Date | ValueType::DateTime | ValueType::Timestamp)
        && input.len() == length as usize
    {
        return Ok(cell.into());
    }
    let (date, time_of_day) = input.trim_end_matches('Z').split_once([' ', 'T']).unwrap_or((input, "00:00:00"));
    let (time_of_day, fraction) = time_of_day.split_once('.').unwrap_or((time_of_day, ""));
    if !has_pattern(date, "0000-00-00") || !has_pattern(time_of_day, "00:00:00") {
        return reject(Cause::InvalidValue, "is not a date like 2020-05-05 10:00:00; convert it with `parse_date`");
    }
    let fraction = convert_fractional_seconds(fraction, precision.unwrap_or(0))?;
    match precision {
        Some(_) => Ok(Value::from_text(format!("{date} {time_of_day}{fraction}"))),
        None if time_of_day == "00:00:00" => Ok(Value::from_text(date)),
        None => reject(Cause::WouldRound, "has a time of day"),
    }
}

fn convert_time<'a>(cell: ValueRef<'_>, precision: u32) -> ConversionResult<'a> {
    let input = decode_utf8(cell)?;
    let (time_of_day, fraction) = input.split_once('.').unwrap_or((input, ""));
    if !["00:00:00", "000:00:00"].iter().any(|pattern| has_pattern(time_of_day.trim_prefix('-'), pattern)) {
        return reject(Cause::InvalidValue, "is not a time like 10:00:00");
    }
    Ok(Value::from_text(format!("{time_of_day}{}", convert_fractional_seconds(fraction, precision)?)))
}

fn convert_fractional_seconds(fraction: &str, precision: u32) -> Result<String, ConversionError> {
    let (fraction, precision) = (fraction.trim_end_matches('0'), precision as usize);
    if !fraction.bytes().all(|byte| byte.is_ascii_digit()) {
        return reject(
            Cause::InvalidValue,
            "has an offset or other text after its seconds; convert it with `parse_date`",
        );
    }
    if fraction.len() > precision {
        return reject(Cause::WouldRound, format!("has {} fractional digits in its seconds", fraction.len()));
    }
    Ok(if precision == 0 { String::new() } else { format!(".{fraction:0<precision$}") })
}

fn convert_json(cell: ValueRef<'_>, parsed: bool) -> ConversionResult<'_> {
    if cell.value_type != ValueType::Json && !json::is_valid(cell.bytes) {
        return reject(Cause::InvalidValue, "is not JSON; use `tojson` to store it as a JSON string");
    }
    if parsed {
        check_json_round_trip(ValueRef::new(ValueType::Json, cell.bytes), 0)
            .or_else(|message| reject(Cause::WouldRound, message))?;
    }
    Ok(cell.into())
}

/// MySQL drops one of two members with the same name, and converts any number that is not a 64-bit integer to a double.
fn check_json_round_trip(value: ValueRef<'_>, depth: usize) -> Result<(), String> {
    if depth > MAX_JSON_DEPTH {
        return Err(format!("is nested more than {MAX_JSON_DEPTH} deep"));
    }
    if json::is_array(value) {
        return json::parse_elements(value)?
            .into_iter()
            .try_for_each(|element| check_json_round_trip(element, depth + 1));
    }
    if json::is_object(value) {
        let mut names = HashSet::new();
        return json::parse_members(value)?.into_iter().try_for_each(|(name, member)| match names.insert(name) {
            true => check_json_round_trip(member, depth + 1),
            false => Err("has two members with one name, of which MySQL would drop one".to_owned()),
        });
    }
    let scalar = json::parse_scalar(value)?;
    let scalar = scalar.as_value_ref();
    let is_preserved = || {
        scalar.parse::<i64>().is_some() || scalar.parse::<u64>().is_some() || convert_float(scalar, true, None).is_ok()
    };
    if !scalar.value_type.is_number() || is_preserved() {
        return Ok(());
    }
    Err("has a number with more digits than MySQL's JSON keeps; store it in a LONGTEXT column".to_owned())
}
