//! Evaluates a compiled expression. A result borrows from the row or the syntax tree wherever it can.

use super::ast::{Comparison, Node, Op};
use super::compare::{self, is_truthy};
use super::number::{self, Operator};
use super::scope::Scope;
use super::temporal_tracker::TemporalTracker;
use super::{builtin, guid};
use crate::record::{Value, ValueRef, ValueType, json};

/// The minijinja filters that return one element of their input. Others, such as `join`, return new text.
const ELEMENT_FILTERS: [&str; 5] = ["first", "last", "min", "max", "attr"];

impl Node {
    #[inline(always)]
    pub(super) fn evaluate<'a>(&'a self, scope: &Scope<'a>) -> Result<Value<'a>, String> {
        match self {
            Self::Const(value) => Ok(value.as_value_ref().into()),
            Self::Var(variable) => Ok(scope.variables[*variable as usize].into()),
            Self::Column { index, .. } => Ok(scope.row.map_or_default(|row| row.get_value(*index)).into()),
            Self::Apply(Op::Filter(call), operands) => call.evaluate(operands, scope),
            Self::Apply(Op::TrackTemporals, operands) => evaluate_tracked(&operands[0], scope),
            Self::Apply(op, operands) => evaluate_operation(op, operands, scope),
        }
    }

    /// Also parses a JSON scalar: as an operand, a JSON column that contains `5` is the number 5.
    #[inline(always)]
    pub(super) fn evaluate_operand<'a>(&'a self, scope: &Scope<'a>) -> Result<Value<'a>, String> {
        let value = self.evaluate(scope)?;
        if value.value_type == ValueType::Json { value.select_part(json::parse_scalar) } else { Ok(value) }
    }
}

#[inline(never)]
fn evaluate_tracked<'a>(node: &Node, scope: &Scope<'_>) -> Result<Value<'a>, String> {
    let new_tracker = TemporalTracker::default();
    let tracker = scope.temporal_tracker.unwrap_or(&new_tracker);
    let value = node.evaluate(&Scope { temporal_tracker: Some(tracker), ..*scope })?.into_owned();
    Ok(match node {
        Node::Apply(Op::BuiltinFilter { name, .. }, _) if !ELEMENT_FILTERS.contains(&name.as_str()) => value,
        _ => tracker.restore_type(value),
    })
}

fn evaluate_operation<'a>(op: &'a Op, operands: &'a [Node], scope: &Scope<'a>) -> Result<Value<'a>, String> {
    let operand = |index: usize| operands[index].evaluate_operand(scope);
    let empty_tracker = TemporalTracker::default();
    let tracker = scope.temporal_tracker.unwrap_or(&empty_tracker);
    match op {
        Op::Member(name) => {
            if let Node::Var(variable) = operands[0]
                && let Some(members) = scope.get_parsed_members(variable)
            {
                let member = members.iter().rfind(|(key, _)| key == name);
                return json::parse_scalar(member.map_or_default(|(_, value)| *value));
            }
            operand(0)?.select_part(|object| json::get_member(object, name))
        }
        Op::Index => {
            let index = operand(1)?;
            operand(0)?.select_part(|container| get_element(container, index.as_value_ref()))
        }
        Op::Slice => builtin::apply_slice(&evaluate_operands(operands, scope)?),
        Op::Not => Ok(Value::from_bool(!is_truthy(operand(0)?.as_value_ref()))),
        Op::And | Op::Or => {
            let left = operand(0)?;
            if is_truthy(left.as_value_ref()) == matches!(op, Op::And) { operand(1) } else { Ok(left) }
        }
        Op::If => {
            let branch = if is_truthy(operand(0)?.as_value_ref()) { &operands[1] } else { &operands[2] };
            branch.evaluate(scope)
        }
        Op::Arithmetic(operator) => {
            evaluate_arithmetic(*operator, operand(0)?.as_value_ref(), operand(1)?.as_value_ref())
        }
        Op::Compare(comparison) => {
            evaluate_comparison(*comparison, operand(0)?.as_value_ref(), operand(1)?.as_value_ref())
        }
        Op::Equal => compare::is_equal_tracked(operand(0)?.as_value_ref(), operand(1)?.as_value_ref(), tracker)
            .map(Value::from_bool),
        // The elements of a list literal are compared directly, with their own types.
        Op::In if let Node::Apply(Op::List, elements) = &operands[1] => {
            let value = operand(0)?;
            let elements = elements.iter().map(|element| element.evaluate_operand(scope));
            compare::contains_element(elements, value.as_value_ref(), tracker).map(Value::from_bool)
        }
        Op::In => compare::contains_value(operand(1)?.as_value_ref(), operand(0)?.as_value_ref(), tracker)
            .map(Value::from_bool),
        Op::Concat => concatenate_text(operand(0)?.as_value_ref(), operand(1)?.as_value_ref()),
        Op::List => build_list(&evaluate_elements(operands, scope)?),
        Op::Map => build_map(&evaluate_elements(operands, scope)?),
        Op::Filter(call) => call.evaluate(operands, scope),
        Op::GuidOf(table) => guid::evaluate_call(table, evaluate_operands(operands, scope)?, scope)
            .map_err(|error| format!("guid_of: {error}")),
        Op::BuiltinFilter { name, keywords } => {
            apply_builtin_filter(name, &evaluate_operands(operands, scope)?, keywords, tracker)
                .map_err(|error| format!("{name}: {error}"))
        }
        Op::Test(name) => {
            compare::evaluate_test(name, &evaluate_operands(operands, scope)?, tracker).map(Value::from_bool)
        }
        Op::TrackTemporals => evaluate_tracked(&operands[0], scope),
    }
}

fn evaluate_operands<'a>(operands: &'a [Node], scope: &Scope<'a>) -> Result<Vec<Value<'a>>, String> {
    operands.iter().map(|operand| operand.evaluate_operand(scope)).collect()
}

/// Evaluates the elements of a list or map literal, and records the dates among them in the scope's tracker.
fn evaluate_elements<'a>(operands: &'a [Node], scope: &Scope<'a>) -> Result<Vec<Value<'a>>, String> {
    let elements = evaluate_operands(operands, scope)?;
    if let Some(tracker) = scope.temporal_tracker {
        tracker.record_values(&elements)?;
    }
    Ok(elements)
}

fn build_list<'a>(elements: &[Value<'_>]) -> Result<Value<'a>, String> {
    json::build_value(|output| {
        json::write_sequence(b"[]", elements, output, |element, output| element.as_value_ref().write_json(output))
    })
}

fn build_map<'a>(keys_and_values: &[Value<'_>]) -> Result<Value<'a>, String> {
    let (members, _) = keys_and_values.as_chunks();
    json::build_value(|output| {
        json::write_sequence(b"{}", members, output, |[key, value], output| {
            json::write_string(&key.as_value_ref().to_text()?, output);
            output.push(b':');
            value.as_value_ref().write_json(output)
        })
    })
}

fn apply_builtin_filter<'a>(
    name: &str,
    operands: &[Value<'_>],
    keywords: &[String],
    tracker: &TemporalTracker,
) -> Result<Value<'a>, String> {
    match tracker.apply_comparing_filter(name, operands, keywords)? {
        Some(value) => Ok(value),
        None => builtin::apply_filter(name, operands, keywords),
    }
}

/// A negative `index` counts from the end of a list or text. An index that is out of range returns `Missing`.
fn get_element<'a>(container: ValueRef<'a>, index: ValueRef<'_>) -> Result<Value<'a>, String> {
    let resolve_index = |length: usize| {
        let index: isize = index.parse()?;
        if index < 0 { length.checked_add_signed(index) } else { Some(index.unsigned_abs()) }
    };
    if json::is_array(container) {
        let elements = json::parse_elements(container)?;
        let element = resolve_index(elements.len()).and_then(|index| elements.get(index).copied());
        json::parse_scalar(element.unwrap_or_default())
    } else if container.value_type == ValueType::Text {
        let text = container.as_str()?;
        let character = resolve_index(text.chars().count()).and_then(|index| text.chars().nth(index));
        Ok(character.map_or(Value::MISSING, Value::from_text))
    } else {
        json::get_member(container, &index.to_text()?)
    }
}

fn evaluate_comparison<'a>(
    comparison: Comparison,
    left: ValueRef<'_>,
    right: ValueRef<'_>,
) -> Result<Value<'a>, String> {
    let Some(ordering) = compare::compare_values(left, right)? else { return Ok(Value::NULL) };
    Ok(Value::from_bool(match comparison {
        Comparison::Less => ordering.is_lt(),
        Comparison::LessOrEqual => ordering.is_le(),
        Comparison::Greater => ordering.is_gt(),
        Comparison::GreaterOrEqual => ordering.is_ge(),
    }))
}

fn evaluate_arithmetic<'a>(operator: Operator, left: ValueRef<'_>, right: ValueRef<'_>) -> Result<Value<'a>, String> {
    match operator {
        _ if left.value_type.is_null() || right.value_type.is_null() => Ok(Value::NULL),
        Operator::Add if left.value_type == ValueType::Text && right.value_type == ValueType::Text => {
            concatenate_text(left, right)
        }
        Operator::Add if json::is_array(left) && json::is_array(right) => json::build_value(|output| {
            let elements = json::parse_elements(left)?.into_iter().chain(json::parse_elements(right)?);
            json::write_sequence(b"[]", elements, output, ValueRef::write_json)
        }),
        _ => number::apply_operator(operator, left, right),
    }
}

fn concatenate_text<'a>(left: ValueRef<'_>, right: ValueRef<'_>) -> Result<Value<'a>, String> {
    Ok(Value::from_text(left.to_text()? + right.to_text()?))
}
