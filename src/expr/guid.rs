//! `guid_of`: computes the GUID of a parent table's row from a foreign key.

use super::ast::{Node, Op};
use super::datetime::ParsedDateTime;
use super::number;
use super::scope::{ParentKey, Scope, Variable};
use crate::record::{GuidGenerator, Value, ValueRef, ValueType, json, write_key};

pub const FILTER_NAME: &str = "guid_of";

const USAGE_ERROR: &str = "`guid_of` takes a key and a table name in quotes, as in `row.user_id | guid_of('users')`";

pub fn compile_call(operands: Vec<Node>) -> Result<Node, String> {
    let Ok([key, Node::Const(parent)]) = <[Node; 2]>::try_from(operands) else { return Err(USAGE_ERROR.to_owned()) };
    // The parts remain separate operands: a JSON list encodes binary values and dates differently from a key.
    let mut parts = vec![key];
    while let [Node::Apply(Op::List, elements)] = &mut parts[..] {
        parts = std::mem::take(elements);
    }
    if parts.is_empty() || parent.value_type != ValueType::Text || parent.bytes.is_empty() {
        return Err(USAGE_ERROR.to_owned());
    }
    Ok(Node::Apply(Op::GuidOf(parent.as_value_ref().as_str()?.to_owned()), parts))
}

pub fn evaluate_call<'a>(table: &str, operands: Vec<Value<'_>>, scope: &Scope<'_>) -> Result<Value<'a>, String> {
    let parent = scope.parent_keys.iter().find(|parent| parent.table == table);
    let Some((key, _)) = build_key(operands, parent)? else { return Ok(Value::NULL) };
    let namespace = scope.namespace.ok_or("the job has no `guid_namespace`")?;
    let canonical_key = scope.canonical_parent_keys.and_then(|by_table| by_table.get(table)?.get(&key));
    let key = canonical_key.map_or(Ok(&key), Result::as_ref)?;
    let source = scope.variables[Variable::Source as usize].as_str()?;
    Ok(Value::from_text(GuidGenerator::new(namespace, source, table).generate_guid(key).as_str()))
}

/// Returns the encoded key and its parts, or `None` if a part is NULL: as in SQL, such a foreign key references no row.
pub fn build_key<'a>(
    mut parts: Vec<Value<'a>>,
    parent: Option<&ParentKey>,
) -> Result<Option<(String, Vec<Value<'a>>)>, String> {
    if let [list] = &parts[..]
        && json::is_array(list.as_value_ref())
    {
        let elements = json::parse_elements(list.as_value_ref())?.into_iter();
        parts = elements.map(|element| json::parse_scalar(element).map(Value::into_owned)).collect::<Result<_, _>>()?;
    }
    for part in parts.iter_mut().filter(|part| part.value_type == ValueType::Json) {
        *part = std::mem::take(part).select_part(json::parse_scalar)?;
    }
    if parts.iter().any(|part| part.value_type.is_null()) {
        return Ok(None);
    }
    if parts.is_empty() || parts.iter().any(|part| matches!(part.value_type, ValueType::Json | ValueType::Bool)) {
        return Err("each key part must be a number, text, binary or a date".to_owned());
    }
    if let Some(parent) = parent {
        convert_integers(&mut parts, parent)?;
    }
    let mut key = String::new();
    write_key(parts.iter().map(Value::as_value_ref), &mut key).map_err(|error| format!("the key {error}"))?;
    Ok(Some((key, parts)))
}

/// Normalizes values such as `'007'` and `7.0` for the integer columns of the parent's key.
fn convert_integers(parts: &mut [Value<'_>], parent: &ParentKey) -> Result<(), String> {
    let table = &parent.table;
    if parts.len() != parent.is_integer.len() {
        if !parent.is_in_job {
            return Ok(());
        }
        let expected_count = parent.is_integer.len();
        let noun = if expected_count == 1 { "part" } else { "parts" };
        return Err(format!("the key of `{table}` has {expected_count} {noun}, not {}", parts.len()));
    }
    for (part, &is_integer) in parts.iter_mut().zip(&parent.is_integer) {
        if !is_integer || part.value_type == ValueType::Integer {
            continue;
        }
        match number::parse_decimal(part.as_value_ref()).ok().filter(|number| number.is_integer()) {
            Some(number) => *part = number::to_decimal_value(&number.with_scale(0)),
            None if parent.is_in_job => {
                return Err(format!("the key of `{table}` is an integer, but the value is not"));
            }
            None => {}
        }
    }
    Ok(())
}

/// Formats a number or numeric text without an exponent.
pub fn format_number(value: ValueRef<'_>) -> Option<String> {
    let decimal = number::parse_decimal(value).ok()?;
    String::from_utf8(number::to_decimal_value(&decimal).bytes.into_owned()).ok()
}

/// Formats a date or ISO 8601 text as a MySQL DATETIME in UTC.
pub fn format_datetime(value: ValueRef<'_>) -> Option<String> {
    let datetime = ParsedDateTime::from_value(value).and_then(ParsedDateTime::to_utc).ok()?;
    String::from_utf8(datetime.to_value(ValueType::DateTime).ok()?.bytes.into_owned()).ok()
}
