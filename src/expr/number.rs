//! Arithmetic and comparison of numbers. Results are exact unless an operand is a float.

use std::cmp::Ordering;

use bigdecimal::{BigDecimal, RoundingMode, Signed, Zero};

use crate::record::{Value, ValueRef, ValueType};

/// Exceeds the range of DECIMAL(65) and DOUBLE. Without a limit, `1e999999999` in a JSON column would exhaust memory.
const MAX_DIGIT_COUNT: u64 = 2000;

/// The scale of a non-terminating quotient, which is the maximum scale of MySQL's DECIMAL.
const QUOTIENT_SCALE: i64 = 30;

#[derive(Clone, Copy, Debug)]
pub enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
    Quotient,
    Remainder,
    Power,
}

pub fn apply_operator<'a>(operator: Operator, left: ValueRef<'_>, right: ValueRef<'_>) -> Result<Value<'a>, String> {
    let left = coerce_to_number(left)?;
    let right = coerce_to_number(right)?;
    if is_float(left) || is_float(right) {
        return Value::from_double(apply_to_floats(operator, parse_float(left)?, parse_float(right)?));
    }
    if let (Some(left), Some(right)) = (left.parse(), right.parse())
        && let Some(result) = apply_to_integers(operator, left, right)
    {
        return Ok(Value::from_integer(result));
    }
    apply_to_decimals(operator, parse_decimal(left)?, parse_decimal(right)?).map(|result| to_decimal_value(&result))
}

pub fn compare_values(left: ValueRef<'_>, right: ValueRef<'_>) -> Result<Ordering, String> {
    let left = coerce_to_number(left)?;
    let right = coerce_to_number(right)?;
    match (left.parse::<i128>(), right.parse::<i128>()) {
        (Some(left), Some(right)) => Ok(left.cmp(&right)),
        _ => Ok(parse_decimal(left)?.cmp(&parse_decimal(right)?)),
    }
}

/// Accepts a number, a boolean or numeric text.
pub fn parse_decimal(value: ValueRef<'_>) -> Result<BigDecimal, String> {
    let value = if value.value_type == ValueType::Bool { coerce_to_number(value)? } else { value };
    let text = value.as_str()?.trim();
    if text.len() as u64 <= MAX_DIGIT_COUNT
        && !text.contains('_')
        && let Ok(number) = text.parse::<BigDecimal>()
        && number.fractional_digit_count().unsigned_abs() <= MAX_DIGIT_COUNT
    {
        return Ok(number);
    }
    Err("the value is not a number".to_owned())
}

pub fn to_decimal_value<'a>(number: &BigDecimal) -> Value<'a> {
    let scale = number.fractional_digit_count();
    let text = number.with_scale(scale.max(0)).to_plain_string();
    Value::new_owned(if scale > 0 { ValueType::Decimal } else { ValueType::Integer }, text)
}

pub fn coerce_to_number(value: ValueRef<'_>) -> Result<ValueRef<'_>, String> {
    match value.value_type {
        ValueType::Bool => Ok(ValueRef::new(ValueType::Integer, if value.bytes == b"true" { b"1" } else { b"0" })),
        value_type if value_type.is_number() => Ok(value),
        value_type => Err(format!("arithmetic is not supported on {value_type:?}; convert it with `int` or `number`")),
    }
}

fn is_float(value: ValueRef<'_>) -> bool {
    matches!(value.value_type, ValueType::Float | ValueType::Double)
}

fn parse_float(value: ValueRef<'_>) -> Result<f64, String> {
    value.parse().ok_or_else(|| "the value is not a number".to_owned())
}

fn apply_to_floats(operator: Operator, left: f64, right: f64) -> f64 {
    match operator {
        Operator::Add => left + right,
        Operator::Subtract => left - right,
        Operator::Multiply => left * right,
        Operator::Divide => left / right,
        Operator::Quotient => left.div_euclid(right),
        Operator::Remainder => left.rem_euclid(right),
        Operator::Power => left.powf(right),
    }
}

fn apply_to_integers(operator: Operator, left: i128, right: i128) -> Option<i128> {
    match operator {
        Operator::Add => left.checked_add(right),
        Operator::Subtract => left.checked_sub(right),
        Operator::Multiply => left.checked_mul(right),
        Operator::Divide => None,
        Operator::Quotient => left.checked_div_euclid(right),
        Operator::Remainder => left.checked_rem_euclid(right),
        Operator::Power => left.checked_pow(right.try_into().ok()?),
    }
}

fn apply_to_decimals(operator: Operator, left: BigDecimal, right: BigDecimal) -> Result<BigDecimal, String> {
    if right.is_zero() && matches!(operator, Operator::Divide | Operator::Quotient | Operator::Remainder) {
        return Err("division by zero".to_owned());
    }
    let compute_remainder = || {
        let remainder = &left % &right;
        if remainder.is_negative() { remainder + right.abs() } else { remainder }
    };
    Ok(match operator {
        Operator::Add => left + right,
        Operator::Subtract => left - right,
        Operator::Multiply => left * right,
        Operator::Divide => (left / right).with_scale_round(QUOTIENT_SCALE, RoundingMode::HalfUp).normalized(),
        Operator::Quotient => ((&left - compute_remainder()) / &right).with_scale(0),
        Operator::Remainder => compute_remainder(),
        Operator::Power => {
            let exponent = to_decimal_value(&right).as_value_ref().parse::<u8>().filter(|exponent| *exponent <= 64);
            let exponent = exponent.ok_or(
                "the exponent of a decimal power must be an integer from 0 to 64; otherwise convert with `float`",
            )?;
            (0..exponent).fold(BigDecimal::from(1), |product, _| product * &left)
        }
    })
}
