//! Filters for default values, type conversions and arithmetic.

use bigdecimal::{BigDecimal, RoundingMode};

use super::definition::{Arguments, Filter, FilterResult};
use crate::expr::compare::{is_equal, is_truthy};
use crate::expr::number::{parse_decimal, to_decimal_value};
use crate::record::{Value, ValueRef, ValueType, json};

pub const FILTERS: &[Filter] = &[
    Filter::new("default", apply_default).with_parameters(&["value", "boolean"], 0).with_null_input(),
    Filter::new("d", apply_default).with_parameters(&["value", "boolean"], 0).with_null_input(),
    Filter::new("required", require_value).with_parameters(&["message"], 0).with_null_input(),
    Filter::new("null_if", apply_null_if).with_parameters(&["value"], 1),
    Filter::new("bool", |value, _| Ok(Value::from_bool(is_truthy(value.as_value_ref())))),
    Filter::new("int", |number, _| Ok(to_decimal_value(&parse_decimal(number.as_value_ref())?.with_scale(0)))),
    Filter::new("float", |number, _| {
        Value::from_double(
            to_decimal_value(&parse_decimal(number.as_value_ref())?).as_value_ref().parse().unwrap_or(f64::NAN),
        )
    }),
    Filter::new("abs", |number, _| Ok(to_decimal_value(&parse_decimal(number.as_value_ref())?.abs()))),
    Filter::new("round", round_number)
        .with_parameters(&["precision"], 0)
        .with_validator(|_, precision| parse_precision(precision).map(drop)),
    Filter::new("sum", sum_list),
    Filter::new("json", parse_json),
    Filter::new("tojson", format_json),
];

fn apply_default<'a>(value: Value<'a>, [fallback, replaces_false, ..]: &Arguments<'a>) -> FilterResult<'a> {
    let uses_fallback =
        value.value_type.is_null() || (is_truthy(replaces_false.as_value_ref()) && !is_truthy(value.as_value_ref()));
    Ok(match (uses_fallback, fallback.value_type) {
        (false, _) => value,
        (true, ValueType::Missing) => Value::from_text(""),
        (true, _) => fallback.clone(),
    })
}

fn require_value<'a>(value: Value<'a>, [message, ..]: &Arguments<'a>) -> FilterResult<'a> {
    match (value.value_type.is_null(), message.value_type) {
        (false, _) => Ok(value),
        (true, ValueType::Missing) => Err("the value is NULL".to_owned()),
        (true, _) => Err(message.as_value_ref().to_text()?.into_owned()),
    }
}

fn apply_null_if<'a>(value: Value<'a>, [null_value, ..]: &Arguments<'a>) -> FilterResult<'a> {
    // `null_if('')` must work on a column of any type, but comparing a date with `''` is an error.
    if value.value_type.is_temporal() && null_value.bytes.is_empty() {
        return Ok(value);
    }
    Ok(if is_equal(value.as_value_ref(), null_value.as_value_ref())? { Value::NULL } else { value })
}

fn parse_precision(precision: ValueRef<'_>) -> Result<i8, String> {
    if precision.value_type.is_null() {
        Ok(0)
    } else {
        precision.parse().ok_or_else(|| "`precision` must be an integer from -128 to 127".into())
    }
}

fn round_number<'a>(number: Value<'a>, [precision, ..]: &Arguments<'a>) -> FilterResult<'a> {
    let precision = parse_precision(precision.as_value_ref())?;
    Ok(to_decimal_value(
        &parse_decimal(number.as_value_ref())?.with_scale_round(precision.into(), RoundingMode::HalfUp),
    ))
}

fn sum_list<'a>(list: Value<'a>, _: &Arguments<'a>) -> FilterResult<'a> {
    let numbers = json::parse_elements(list.as_value_ref())?
        .into_iter()
        .filter(|number| number.bytes != b"null")
        .map(parse_decimal);
    Ok(to_decimal_value(&numbers.sum::<Result<BigDecimal, _>>()?))
}

fn format_json<'a>(value: Value<'a>, _: &Arguments<'a>) -> FilterResult<'a> {
    let document = json::build_value(|output| value.as_value_ref().write_json(output))?;
    Ok(Value { value_type: ValueType::Text, ..document })
}

fn parse_json<'a>(text: Value<'a>, _: &Arguments<'a>) -> FilterResult<'a> {
    text.select_part(|text| json::validate(text.bytes).map(Value::from))
}
