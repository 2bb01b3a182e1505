//! Compares dates and times. A value without an offset is in UTC.

use std::cmp::Ordering;

use super::datetime::ParsedDateTime;
use crate::record::{Value, ValueRef, ValueType};

/// Keys are comparable only if they are the same variant, or `Null`, which sorts first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum SortKey {
    Null,
    /// A TIME, in nanoseconds.
    Duration(i64),
    /// Calendar fields in UTC, because a zero date or February 30 in a column has no timestamp.
    DateTime {
        year: i16,
        month: i8,
        day: i8,
        time: [i8; 3],
        nanoseconds: i32,
    },
}

/// At least one operand is a date or a time; the other may be text.
pub fn compare_values(left: ValueRef<'_>, right: ValueRef<'_>) -> Result<Ordering, String> {
    let is_duration = left.value_type == ValueType::Time || right.value_type == ValueType::Time;
    Ok(build_sort_key(left, is_duration)?.cmp(&build_sort_key(right, is_duration)?))
}

/// At least one of `values` is a date or a time; the others may be text or NULL.
pub fn build_sort_keys(values: &[Value<'_>]) -> Result<Vec<SortKey>, String> {
    let is_duration = values.iter().any(|value| value.value_type == ValueType::Time);
    values.iter().map(|value| build_sort_key(value.as_value_ref(), is_duration)).collect()
}

fn build_sort_key(value: ValueRef<'_>, is_duration: bool) -> Result<SortKey, String> {
    if value.value_type.is_null() {
        return Ok(SortKey::Null);
    }
    if is_duration {
        let nanoseconds = parse_nanoseconds(value).ok_or("a TIME can be compared only with a time like '10:00:00'")?;
        return Ok(SortKey::Duration(nanoseconds));
    }
    let is_valid = |datetime: &ParsedDateTime| {
        // A column may contain a date that is not in the calendar; text may only be a valid date or a zero date.
        if value.value_type.is_temporal() {
            return true;
        }
        let normalized = if datetime.is_zero() { ParsedDateTime { month: 1, day: 1, ..*datetime } } else { *datetime };
        normalized.to_civil().is_ok()
    };
    let datetime = ParsedDateTime::from_value(value).ok().filter(is_valid).ok_or(
        "cannot compare a date with text that is not a date like '2020-05-05' or '2020-05-05T10:00:00+02:00'; \
         parse other formats with `parse_date`",
    )?;
    let ParsedDateTime { year, month, day, time, nanoseconds, .. } = datetime.to_utc()?;
    Ok(SortKey::DateTime { year, month, day, time: time.unwrap_or_default(), nanoseconds })
}

/// Parses `[-]H:MM[:SS[.fraction]]`, where the hours may exceed 23.
fn parse_nanoseconds(value: ValueRef<'_>) -> Option<i64> {
    let text = value.as_str().ok()?.trim_ascii();
    let (sign, text) = text.strip_prefix('-').map_or((1, text), |unsigned| (-1, unsigned));
    let (integer_part, fraction) =
        text.split_once('.').map_or((text, None), |(integer_part, fraction)| (integer_part, Some(fraction)));
    let parse_digits = |digits: &str, max_length: usize| {
        let is_valid = digits.len() <= max_length && digits.bytes().all(|byte| byte.is_ascii_digit());
        digits.parse::<i64>().ok().filter(|_| is_valid)
    };
    let parse_sexagesimal = |digits: &str| parse_digits(digits, 2).filter(|number| *number < 60);
    let mut fields = integer_part.splitn(3, ':');
    let hours = parse_digits(fields.next()?, 3)?;
    let minutes = parse_sexagesimal(fields.next()?)?;
    let seconds = match fields.next() {
        None if fraction.is_none() => 0,
        digits => parse_sexagesimal(digits?)?,
    };
    let nanoseconds = match fraction {
        Some(digits) => parse_digits(digits, 9)? * 10i64.pow(9 - digits.len() as u32),
        None => 0,
    };
    Some(sign * (((hours * 60 + minutes) * 60 + seconds) * 1_000_000_000 + nanoseconds))
}
