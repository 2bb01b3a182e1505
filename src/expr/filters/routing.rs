//! Filters that select a shard. Each must match the arithmetic of the application that reads the sharded rows.

use super::definition::{Arguments, Filter, FilterResult, PreparedFilter, parse_choice, wrap_closure};
use crate::expr::datetime::ParsedDateTime;
use crate::expr::number::{self, Operator};
use crate::record::{Value, ValueRef, ValueType};

pub const FILTERS: &[Filter] = &[
    Filter::new_prepared("modulo", prepare_modulo).with_parameters(&["count"], 1),
    Filter::new("crc32", compute_crc32).with_raw_input(|_, _| wrap_closure(compute_crc32).ok()),
    Filter::new_prepared("java_hash", prepare_java_hash).with_parameters(&["type"], 0),
    Filter::new("year", |date, _| Ok(Value::from_integer(ParsedDateTime::from_value(date.as_value_ref())?.year))),
    Filter::new("month", |date, _| Ok(Value::from_integer(ParsedDateTime::from_value(date.as_value_ref())?.month))),
];

fn prepare_modulo([count, ..]: &Arguments<'_>) -> Result<PreparedFilter, String> {
    let count = count
        .as_value_ref()
        .parse::<i64>()
        .filter(|count| *count > 0)
        .ok_or("`count` must be an integer greater than 0")?;
    wrap_closure(move |value, _| {
        if let Some(number) = value.as_value_ref().parse::<i64>() {
            return Ok(Value::from_integer(number.rem_euclid(count)));
        }
        let number = number::parse_decimal(value.as_value_ref()).ok().filter(|number| number.is_integer());
        let number = number.ok_or("the value is not an integer; hash it first, with `crc32` or `java_hash`")?;
        let number = number::to_decimal_value(&number.with_scale(0));
        number::apply_operator(Operator::Remainder, number.as_value_ref(), Value::from_integer(count).as_value_ref())
    })
}

fn compute_crc32<'a>(value: Value<'a>, _: &Arguments<'a>) -> FilterResult<'a> {
    let bytes = match value.value_type {
        ValueType::Bool => number::coerce_to_number(value.as_value_ref())?.bytes,
        _ => reject_float(value.as_value_ref())?.bytes,
    };
    Ok(Value::from_integer(crc32fast::hash(bytes)))
}

fn prepare_java_hash([java_type, ..]: &Arguments<'_>) -> Result<PreparedFilter, String> {
    let is_long = parse_choice("type", java_type.as_value_ref(), &[("string", false), ("long", true)])?;
    if is_long {
        return wrap_closure(|value, _| {
            let number =
                value.as_value_ref().parse::<i64>().ok_or("the value is not an integer in the range of a Java long")?;
            Ok(Value::from_integer((number ^ (number >> 32)) as i32))
        });
    }
    wrap_closure(|value, _| {
        let code_units = reject_float(value.as_value_ref())?.as_str()?.encode_utf16();
        Ok(Value::from_integer(code_units.fold(0i32, |hash, unit| hash.wrapping_mul(31).wrapping_add(unit.into()))))
    })
}

/// The application may format a float differently, and its hash would then differ without an error.
fn reject_float(value: ValueRef<'_>) -> Result<ValueRef<'_>, String> {
    match value.value_type {
        ValueType::Float | ValueType::Double => {
            Err("cannot hash a float, which has no canonical text; apply `int` or `round` first".to_owned())
        }
        _ => Ok(value),
    }
}
