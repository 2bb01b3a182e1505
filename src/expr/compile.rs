//! Compiles minijinja's syntax tree into a [`Node`]. Unknown variables, filters and tests are compile-time errors.

use minijinja::machinery::ast::{self, BinOpKind, CallArg, CompareOpKind, Expr, UnaryOpKind};

use super::ast::{ColumnEncoding, Comparison, Node, Op};
use super::number::{Operator, parse_decimal, to_decimal_value};
use super::scope::{AllowedVariables, Variable};
use super::{builtin, filters, guid};
use crate::error::{NON_ASCII_SPACE_HINT, is_non_ascii_space, suggest_name};
use crate::record::{Value, ValueRef, ValueType};

const MAX_SOURCE_BYTES: usize = 1 << 20;
/// Prevents a stack overflow: minijinja limits only the nesting of brackets, but each operator deepens the tree.
const MAX_DEPTH: usize = 200;

pub fn compile_expression(source: &str, allowed_variables: AllowedVariables) -> Result<Node, String> {
    if source.len() > MAX_SOURCE_BYTES || count_operators(source) > 10 * MAX_DEPTH {
        return Err("the expression is too long; split it, or use `select`".to_owned());
    }
    let tree = minijinja::machinery::parse_expr(source).map_err(|error| {
        let hint = if source.contains(is_non_ascii_space) { NON_ASCII_SPACE_HINT } else { "" };
        format!("cannot parse `{{{{{source}}}}}`: {}{hint}", error.detail().unwrap_or("syntax error"))
    })?;
    Compiler { source, allowed_variables, depth: 0 }.compile_node(&tree)
}

/// Lists the names of the custom and the minijinja filters.
pub fn list_filter_names() -> impl Iterator<Item = &'static str> {
    let custom_names = filters::list_filters().map(|filter| filter.name);
    custom_names.chain([guid::FILTER_NAME]).chain(builtin::FILTER_NAMES.iter().copied())
}

/// Counts the operators and identifiers, which can deepen the tree. String literals cannot, and are not counted.
fn count_operators(source: &str) -> usize {
    let mut count = 0;
    let mut open_quote = None;
    let mut is_escaped = false;
    let mut previous = ' ';
    for character in source.chars() {
        match open_quote {
            Some(_) if is_escaped => is_escaped = false,
            Some(quote) if character == quote => open_quote = None,
            Some(_) => is_escaped = character == '\\',
            None if character == '\'' || character == '"' => open_quote = Some(character),
            None => {
                let starts_identifier = character.is_alphabetic() && !previous.is_alphabetic();
                if starts_identifier || "|.+-*/~%<>=([".contains(character) {
                    count += 1;
                }
            }
        }
        previous = character;
    }
    count
}

#[derive(Clone, Copy)]
struct Compiler<'s> {
    source: &'s str,
    allowed_variables: AllowedVariables,
    depth: usize,
}

impl Compiler<'_> {
    fn compile_node(self, expr: &Expr<'_>) -> Result<Node, String> {
        self.compile_untracked(expr).map(add_temporal_tracking)
    }

    fn compile_untracked(mut self, expr: &Expr<'_>) -> Result<Node, String> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(format!("the expression is nested more than {MAX_DEPTH} levels deep"));
        }
        match expr {
            Expr::Var(var) => self.compile_variable(var.id),
            Expr::Const(constant) => {
                let span = constant.span().start_offset as usize..constant.span().end_offset as usize;
                compile_literal(&constant.value, self.source.get(span).unwrap_or_default())
            }
            Expr::GetAttr(get) => self.compile_member(&get.expr, get.name),
            Expr::GetItem(get) => match &get.subscript_expr {
                Expr::Const(key) if let Some(name) = key.value.as_str() => self.compile_member(&get.expr, name),
                index => self.compile_operation(Op::Index, [&get.expr, index]),
            },
            Expr::Slice(slice) => {
                let parts = [Some(&slice.expr), slice.start.as_ref(), slice.stop.as_ref(), slice.step.as_ref()];
                let parts = parts.into_iter().map(|part| self.compile_optional(part, Value::NULL));
                Ok(Node::Apply(Op::Slice, parts.collect::<Result<_, _>>()?))
            }
            Expr::UnaryOp(unary) => match unary.op {
                UnaryOpKind::Not => self.compile_operation(Op::Not, [&unary.expr]),
                UnaryOpKind::Neg => {
                    let operands = vec![Node::Const(Value::from_integer(0)), self.compile_node(&unary.expr)?];
                    Ok(Node::Apply(Op::Arithmetic(Operator::Subtract), operands))
                }
            },
            Expr::BinOp(binary) => self.compile_binary(&binary.op, &binary.left, &binary.right),
            Expr::Compare(chain) => self.compile_comparison_chain(chain),
            Expr::IfExpr(conditional) => {
                let else_branch = self.compile_optional(conditional.false_expr.as_ref(), Value::MISSING)?;
                Ok(Node::Apply(
                    Op::If,
                    vec![
                        self.compile_node(&conditional.test_expr)?,
                        self.compile_node(&conditional.true_expr)?,
                        else_branch,
                    ],
                ))
            }
            Expr::Filter(filter) => self.compile_filter(
                filter.name,
                self.compile_optional(filter.expr.as_ref(), Value::NULL)?,
                &filter.args,
            ),
            Expr::Test(test) => {
                builtin::validate_test_name(test.name)?;
                let (operands, _) = self.compile_arguments(self.compile_node(&test.expr)?, &test.args)?;
                Ok(Node::Apply(Op::Test(test.name.to_owned()), operands))
            }
            Expr::Call(call) if matches!(&call.expr, Expr::Var(function) if function.id == guid::FILTER_NAME) => {
                // `guid_of(table, a, b)` is `[a, b] | guid_of(table)`.
                let (mut operands, _) = self.compile_arguments(Node::Const(Value::NULL), &call.args)?;
                let key_parts = operands.split_off(operands.len().min(2));
                operands[0] = Node::Apply(Op::List, key_parts);
                self.compile_guid_of(operands)
            }
            Expr::Call(_) => {
                Err("functions and methods cannot be called; use a filter, as in `row.name | lower`".into())
            }
            Expr::List(list) => self.compile_operation(Op::List, &list.items),
            Expr::Tuple(tuple) => self.compile_operation(Op::List, &tuple.items),
            Expr::Map(map) => {
                self.compile_operation(Op::Map, map.keys.iter().zip(&map.values).flat_map(|(key, value)| [key, value]))
            }
        }
    }

    fn compile_operation<'e>(self, op: Op, operands: impl IntoIterator<Item = &'e Expr<'e>>) -> Result<Node, String> {
        let operands = operands.into_iter().map(|operand| self.compile_node(operand)).collect::<Result<_, _>>()?;
        Ok(add_temporal_tracking(Node::Apply(op, operands)))
    }

    fn compile_optional(self, expr: Option<&Expr<'_>>, default: Value<'static>) -> Result<Node, String> {
        expr.map_or(Ok(Node::Const(default)), |expr| self.compile_node(expr))
    }

    fn compile_variable(self, name: &str) -> Result<Node, String> {
        let allows_row = self.allowed_variables.allows_row;
        let variables = self.allowed_variables.variables;
        match variables.iter().find(|variable| variable.name() == name) {
            Some(variable) => Ok(Node::Var(*variable)),
            None if name == "null" => Ok(Node::Const(Value::NULL)),
            None if name == "row" && allows_row => {
                Err("`row` needs a column, as in `row.email` or `row['first name']`".into())
            }
            None => {
                let mut names: Vec<_> = variables.iter().map(|variable| variable.name()).collect();
                let mut column_hint = String::new();
                if allows_row {
                    names.push("row");
                    column_hint = format!(" (for a column, write `row.{name}`)");
                }
                Err(format!(
                    "the variable `{name}` is not defined in this setting{column_hint}{}",
                    suggest_name(name, names)
                ))
            }
        }
    }

    fn compile_member(self, object: &Expr<'_>, name: &str) -> Result<Node, String> {
        match object {
            Expr::Var(var) if var.id == "row" && self.allowed_variables.allows_row => {
                Ok(Node::Column { name: name.to_owned(), encoding: ColumnEncoding::Utf8, index: 0 })
            }
            _ => self.compile_operation(Op::Member(name.to_owned()), [object]),
        }
    }

    fn compile_binary(self, kind: &BinOpKind, left: &Expr<'_>, right: &Expr<'_>) -> Result<Node, String> {
        let op = match kind {
            BinOpKind::Eq => Op::Equal,
            BinOpKind::Ne => return self.compile_binary(&BinOpKind::Eq, left, right).map(negate_node),
            BinOpKind::Lt => Op::Compare(Comparison::Less),
            BinOpKind::Lte => Op::Compare(Comparison::LessOrEqual),
            BinOpKind::Gt => Op::Compare(Comparison::Greater),
            BinOpKind::Gte => Op::Compare(Comparison::GreaterOrEqual),
            BinOpKind::ScAnd => Op::And,
            BinOpKind::ScOr => Op::Or,
            BinOpKind::Add => Op::Arithmetic(Operator::Add),
            BinOpKind::Sub => Op::Arithmetic(Operator::Subtract),
            BinOpKind::Mul => Op::Arithmetic(Operator::Multiply),
            BinOpKind::Div => Op::Arithmetic(Operator::Divide),
            BinOpKind::FloorDiv => Op::Arithmetic(Operator::Quotient),
            BinOpKind::Rem => Op::Arithmetic(Operator::Remainder),
            BinOpKind::Pow => Op::Arithmetic(Operator::Power),
            BinOpKind::Concat => Op::Concat,
            BinOpKind::In => Op::In,
        };
        self.compile_operation(op, [left, right])
    }

    /// `a < b < c` is `a < b and b < c`.
    fn compile_comparison_chain(self, chain: &ast::Compare<'_>) -> Result<Node, String> {
        let left_operands = std::iter::once(&chain.expr).chain(chain.ops.iter().map(|step| &step.expr));
        let mut conjunction = Node::Const(Value::from_bool(true));
        for (left, step) in left_operands.zip(&chain.ops) {
            let compare = |kind| self.compile_binary(&kind, left, &step.expr);
            let comparison = match step.op {
                CompareOpKind::Eq => compare(BinOpKind::Eq),
                CompareOpKind::Ne => compare(BinOpKind::Ne),
                CompareOpKind::Lt => compare(BinOpKind::Lt),
                CompareOpKind::Lte => compare(BinOpKind::Lte),
                CompareOpKind::Gt => compare(BinOpKind::Gt),
                CompareOpKind::Gte => compare(BinOpKind::Gte),
                CompareOpKind::In => compare(BinOpKind::In),
                CompareOpKind::NotIn => compare(BinOpKind::In).map(negate_node),
            };
            conjunction = Node::Apply(Op::And, vec![conjunction, comparison?]);
        }
        Ok(conjunction)
    }

    fn compile_filter(self, name: &str, input: Node, arguments: &[CallArg<'_>]) -> Result<Node, String> {
        let (operands, keywords) = self.compile_arguments(input, arguments)?;
        match filters::find_filter(name) {
            Some(filter) => filter.compile_call(operands, &keywords),
            None if name == guid::FILTER_NAME => self.compile_guid_of(operands),
            None if builtin::FILTER_NAMES.contains(&name) => {
                Ok(Node::Apply(Op::BuiltinFilter { name: name.to_owned(), keywords }, operands))
            }
            None => Err(format!("unknown filter `{name}`{}", suggest_name(name, list_filter_names()))),
        }
    }

    fn compile_guid_of(self, operands: Vec<Node>) -> Result<Node, String> {
        if !self.allowed_variables.variables.contains(&Variable::Guid) {
            return Err("`guid_of` is not available in this setting".to_owned());
        }
        guid::compile_call(operands)
    }

    /// Returns the operands, which are `input` and then the arguments, and the names of the trailing keyword arguments.
    fn compile_arguments(self, input: Node, arguments: &[CallArg<'_>]) -> Result<(Vec<Node>, Vec<String>), String> {
        let mut operands = vec![input];
        let mut keywords = Vec::new();
        for argument in arguments {
            match argument {
                CallArg::Pos(expr) => operands.push(self.compile_node(expr)?),
                CallArg::Kwarg(name, expr) => {
                    keywords.push((*name).to_owned());
                    operands.push(self.compile_node(expr)?);
                }
                CallArg::PosSplat(_) | CallArg::KwargSplat(_) => {
                    return Err("`*` and `**` arguments are not supported; list each argument".to_owned());
                }
            }
        }
        Ok((operands, keywords))
    }
}

/// Wraps `node` if it reads or compares the elements of a list or map literal that may contain a date.
fn add_temporal_tracking(node: Node) -> Node {
    let reads_elements = match &node {
        Node::Apply(Op::Filter(call), _) => call.returns_element(),
        Node::Apply(op, _) => {
            matches!(op, Op::Member(_) | Op::Index | Op::Equal | Op::In | Op::BuiltinFilter { .. } | Op::Test(_))
        }
        _ => false,
    };
    // A date is never a literal, so a list of constants contains none.
    let mut may_contain_date = |node: &Node| match node {
        Node::Apply(Op::List | Op::Map, elements) => elements.iter().any(|element| !matches!(element, Node::Const(_))),
        _ => false,
    };
    if reads_elements && node.any(&mut may_contain_date) { Node::Apply(Op::TrackTemporals, vec![node]) } else { node }
}

fn negate_node(node: Node) -> Node {
    Node::Apply(Op::Not, vec![node])
}

fn compile_literal(value: &minijinja::Value, source_text: &str) -> Result<Node, String> {
    let value = builtin::from_jinja(value)?;
    if value.value_type != ValueType::Double {
        return Ok(Node::Const(value));
    }
    // minijinja parses `1.10` as a float. Parsing the source text again keeps `row.price * 1.10` exact.
    let decimal = parse_decimal(ValueRef::from_text(&source_text.replace('_', "")))?;
    Ok(Node::Const(to_decimal_value(&decimal)))
}
