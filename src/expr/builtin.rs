//! Calls minijinja's built-in filters and tests, and converts values to and from its type without losing digits.

use std::fmt;
use std::sync::{Arc, LazyLock};

use minijinja::value::{Kwargs, Object, ObjectRepr, ValueKind};
use minijinja::{Environment, ErrorKind, Expression, UndefinedBehavior, Value as JinjaValue};

use super::number;
use crate::record::{Value, ValueRef, ValueType, json};

pub const FILTER_NAMES: &[&str] = &[
    "attr",
    "batch",
    "capitalize",
    "chain",
    "count",
    "dictsort",
    "e",
    "escape",
    "first",
    "format",
    "groupby",
    "indent",
    "items",
    "join",
    "last",
    "length",
    "lines",
    "list",
    "map",
    "max",
    "min",
    "reject",
    "rejectattr",
    "replace",
    "reverse",
    "safe",
    "select",
    "selectattr",
    "slice",
    "sort",
    "split",
    "title",
    "trim",
    "unique",
    "urlencode",
    "zip",
];

const MAX_DEPTH: usize = 128;

static ENVIRONMENT: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Chainable);
    environment
});

static SLICE_EXPRESSION: LazyLock<Result<Expression<'static, 'static>, minijinja::Error>> =
    LazyLock::new(|| ENVIRONMENT.compile_expression("value[start:stop:step]"));

pub fn apply_filter<'a>(name: &str, operands: &[Value<'_>], keywords: &[String]) -> Result<Value<'a>, String> {
    let mut arguments = to_jinja_values(operands)?;
    match operands[0].value_type {
        ValueType::Missing => return Ok(Value::MISSING),
        ValueType::Null => return Ok(Value::NULL),
        // Passed as text so that `12.50` keeps its trailing zero.
        ValueType::Decimal => arguments[0] = JinjaValue::from(operands[0].as_value_ref().as_str()?),
        // A text filter needs valid UTF-8; minijinja would substitute U+FFFD for invalid bytes.
        ValueType::Binary if !matches!(name, "length" | "count" | "urlencode") => {
            arguments[0] = JinjaValue::from(operands[0].as_value_ref().as_str()?);
        }
        ValueType::Json if matches!(name, "sort" | "min" | "max") && contains_exact_number(&arguments[0]) => {
            return Err("cannot order the list: a number has too many digits for a 64-bit float".to_owned());
        }
        _ => {}
    }
    if !keywords.is_empty() {
        let keyword_arguments = arguments.split_off(arguments.len() - keywords.len());
        arguments.push(Kwargs::from_iter(keywords.iter().map(String::as_str).zip(keyword_arguments)).into());
    }
    from_jinja(&ENVIRONMENT.empty_state().apply_filter(name, &arguments).map_err(format_error)?)
}

fn contains_exact_number(list: &JinjaValue) -> bool {
    list.try_iter().is_ok_and(|mut items| items.any(|item| item.downcast_object_ref::<ExactNumber>().is_some()))
}

pub fn validate_test_name(name: &str) -> Result<(), String> {
    match ENVIRONMENT.empty_state().perform_test(name, &[]) {
        Err(error) if error.kind() == ErrorKind::UnknownTest => {
            Err(format!("unknown test `{name}`; use a test such as `defined`, `none`, `string` or `number`"))
        }
        _ => Ok(()),
    }
}

pub fn evaluate_test(name: &str, operands: &[Value<'_>]) -> Result<bool, String> {
    let kind = operands[0].value_type;
    match name {
        "defined" => Ok(kind != ValueType::Missing),
        "none" => Ok(kind.is_null()),
        "number" => Ok(kind.is_number()),
        _ => ENVIRONMENT.empty_state().perform_test(name, &to_jinja_values(operands)?).map_err(format_error),
    }
}

pub fn apply_slice<'a>(operands: &[Value<'_>]) -> Result<Value<'a>, String> {
    if operands[0].value_type.is_null() {
        return Ok(Value::NULL);
    }
    let context =
        JinjaValue::from_pairs(["value", "start", "stop", "step"].into_iter().zip(to_jinja_values(operands)?));
    from_jinja(&SLICE_EXPRESSION.as_ref().map_err(ToString::to_string)?.eval(context).map_err(format_error)?)
}

fn format_error(error: minijinja::Error) -> String {
    error.detail().map_or_else(|| error.kind().to_string(), str::to_owned)
}

fn to_jinja_values(values: &[Value<'_>]) -> Result<Vec<JinjaValue>, String> {
    values.iter().map(|value| to_jinja(value.as_value_ref(), 0)).collect()
}

fn to_jinja(value: ValueRef<'_>, depth: usize) -> Result<JinjaValue, String> {
    if depth > MAX_DEPTH {
        return Err(format!("the value is nested more than {MAX_DEPTH} levels deep"));
    }
    let value = json::parse_scalar(value)?;
    let value = value.as_value_ref();
    let convert_child = |child| to_jinja(child, depth + 1);
    Ok(match value.value_type {
        ValueType::Missing => JinjaValue::UNDEFINED,
        ValueType::Null => JinjaValue::from(()),
        ValueType::Bool => JinjaValue::from(value.bytes == b"true"),
        ValueType::Integer if let Some(number) = value.parse::<i64>() => JinjaValue::from(number),
        ValueType::Integer if let Some(number) = value.parse::<i128>() => JinjaValue::from(number),
        ValueType::Integer | ValueType::Decimal | ValueType::Float | ValueType::Double => {
            match to_lossless_float(value) {
                Some(number) => JinjaValue::from(number),
                None => JinjaValue::from_object(ExactNumber(value.as_str()?.to_owned())),
            }
        }
        ValueType::Binary => JinjaValue::from_bytes(value.bytes.to_vec()),
        ValueType::Json if json::is_array(value) => JinjaValue::from(
            json::parse_elements(value)?.into_iter().map(convert_child).collect::<Result<Vec<_>, _>>()?,
        ),
        ValueType::Json => {
            let members = json::parse_members(value)?
                .into_iter()
                .map(|(name, child)| Ok((name.into_owned(), convert_child(child)?)));
            JinjaValue::from_pairs(members.collect::<Result<Vec<_>, String>>()?)
        }
        ValueType::Text | ValueType::Date | ValueType::DateTime | ValueType::Timestamp | ValueType::Time => {
            JinjaValue::from(&*value.to_text()?)
        }
    })
}

fn to_lossless_float(value: ValueRef<'_>) -> Option<f64> {
    let float = value.parse()?;
    let round_trip = Value::from_double(float).ok()?;
    let ordering = number::compare_values(round_trip.as_value_ref(), value).ok()?;
    ordering.is_eq().then_some(float)
}

pub fn from_jinja<'a>(value: &JinjaValue) -> Result<Value<'a>, String> {
    if let Some(ExactNumber(digits)) = value.downcast_object_ref() {
        return Ok(Value::new_owned(ValueType::Decimal, digits.as_str()));
    }
    let iterate_items = || value.try_iter().map_err(format_error);
    let write_item = |item: &JinjaValue, output: &mut Vec<u8>| from_jinja(item)?.as_value_ref().write_json(output);
    match value.kind() {
        ValueKind::Undefined => Ok(Value::MISSING),
        ValueKind::None => Ok(Value::NULL),
        ValueKind::Bool => Ok(Value::from_bool(value.is_true())),
        ValueKind::Number if value.is_integer() => Ok(Value::new_owned(ValueType::Integer, value.to_string())),
        ValueKind::Number => Value::from_double(f64::try_from(value.clone()).map_err(format_error)?),
        ValueKind::String => Ok(Value::from_text(value.as_str().unwrap_or_default())),
        ValueKind::Bytes => Ok(Value::new_owned(ValueType::Binary, value.as_bytes().unwrap_or_default())),
        ValueKind::Seq | ValueKind::Iterable => json::build_value(|output| {
            json::write_sequence(b"[]", iterate_items()?, output, |item, output| write_item(&item, output))
        }),
        ValueKind::Map => json::build_value(|output| {
            json::write_sequence(b"{}", iterate_items()?, output, |key, output| {
                json::write_string(&key.to_string(), output);
                output.push(b':');
                write_item(&value.get_item(&key).map_err(format_error)?, output)
            })
        }),
        _ => Err(format!("cannot convert {value} to JSON")),
    }
}

/// A number that an `f64` cannot represent exactly. It passes through a filter unchanged.
#[derive(Debug)]
struct ExactNumber(String);

impl Object for ExactNumber {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}
