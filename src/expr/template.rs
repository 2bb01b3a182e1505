//! The compiled value of a setting: text with embedded expressions, or an array or table of such values.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::ast::{ColumnEncoding, ColumnResolver, Node, Op};
use super::compile::compile_expression;
use super::scope::{AllowedVariables, Scope, Variable};
use crate::record::{Value, ValueRef, ValueType, json};

const PERCENT_ENCODED_SET: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// Expands each `${NAME}` in its argument to the value of that environment variable.
pub type EnvironmentExpander<'a> = dyn Fn(&str) -> Result<String, String> + 'a;

#[derive(Clone, Debug)]
pub enum Template {
    /// A constant, or a string that is exactly one expression and so keeps its type.
    Value(Node),
    /// Literal text at even indices, and expressions at odd indices.
    Text(Vec<Node>),
    List(Vec<Template>),
    Object(Vec<Member>),
}

#[derive(Clone, Debug)]
pub struct Member {
    pub name: String,
    /// `name` as a JSON string, followed by `:`.
    encoded_name: Vec<u8>,
    pub value: Template,
}

impl Template {
    pub fn from_constant(value: Value<'static>) -> Self {
        Self::Value(Node::Const(value))
    }

    pub fn from_variable(variable: Variable) -> Self {
        Self::Value(Node::Var(variable))
    }

    pub fn from_column(name: &str) -> Self {
        Self::Value(Node::Column { name: name.to_owned(), encoding: ColumnEncoding::Utf8, index: 0 })
    }

    /// The column name, if the template is exactly `{{ row.name }}`.
    pub fn as_column_name(&self) -> Option<&str> {
        if let Self::Value(Node::Column { name, .. }) = self { Some(name) } else { None }
    }

    pub fn from_members(members: impl IntoIterator<Item = (String, Self)>) -> Self {
        let build_member = |(name, value): (String, Self)| {
            let mut encoded_name = Vec::new();
            json::write_string(&name, &mut encoded_name);
            encoded_name.push(b':');
            Member { name, encoded_name, value }
        };
        Self::Object(members.into_iter().map(build_member).collect())
    }

    /// Expressions are delimited before environment variables are expanded, so a variable's value is never parsed as
    /// code.
    pub fn parse(
        text: &str,
        allowed_variables: AllowedVariables,
        expand_variables: &EnvironmentExpander<'_>,
    ) -> Result<Self, String> {
        let compile_literal = |text: &str| {
            if text.contains("{%") && text.contains("%}") {
                return Err("`{% ... %}` blocks are not supported; write `{{ a if condition else b }}`".to_owned());
            }
            Ok(Node::Const(Value::from_text(expand_variables(text)?)))
        };
        let mut segments = Vec::new();
        let mut rest = text;
        while let Some((before, after)) = rest.split_once("{{") {
            let (source, remainder) = split_expression(after, expand_variables)?;
            segments.extend([compile_literal(before)?, compile_expression(&source, allowed_variables)?]);
            rest = remainder;
        }
        segments.push(compile_literal(rest)?);
        Ok(match segments.len() {
            1 => Self::Value(segments.remove(0)),
            3 if text.starts_with("{{") && rest.is_empty() => Self::Value(segments.remove(1)),
            _ => Self::Text(segments),
        })
    }

    pub fn bind_columns(&mut self, resolve: &mut ColumnResolver<'_>) -> Result<(), String> {
        match self {
            Self::Value(node) => node.bind_columns(resolve),
            Self::Text(segments) => segments.iter_mut().try_for_each(|segment| segment.bind_columns(resolve)),
            Self::List(items) => items.iter_mut().try_for_each(|item| item.bind_columns(resolve)),
            Self::Object(members) => members.iter_mut().try_for_each(|member| member.value.bind_columns(resolve)),
        }
    }

    fn any(&self, predicate: &mut impl FnMut(&Node) -> bool) -> bool {
        match self {
            Self::Value(node) => node.any(predicate),
            Self::Text(segments) => segments.iter().any(|segment| segment.any(predicate)),
            Self::List(items) => items.iter().any(|item| item.any(predicate)),
            Self::Object(members) => members.iter().any(|member| member.value.any(predicate)),
        }
    }

    pub fn uses_variable(&self, variable: Variable) -> bool {
        self.any(&mut |node| match node {
            Node::Var(used) => *used == variable,
            Node::Apply(Op::GuidOf(_), _) => variable == Variable::Guid,
            _ => false,
        })
    }

    /// The parent table name and the key parts of each `guid_of` call.
    pub fn list_parent_references(&self) -> Vec<(String, Vec<Self>)> {
        let mut references = Vec::new();
        self.any(&mut |node| {
            if let Node::Apply(Op::GuidOf(parent), parts) = node {
                references.push((parent.clone(), parts.iter().cloned().map(Self::Value).collect()));
            }
            false
        });
        references
    }

    pub fn uses_row(&self) -> bool {
        self.any(&mut |node| matches!(node, Node::Column { .. } | Node::Var(Variable::Item)))
    }

    /// Whether the template is exactly `{{ variable }}`.
    pub fn is_variable(&self, variable: Variable) -> bool {
        matches!(self, Self::Value(Node::Var(used)) if *used == variable)
    }

    /// The expressions whose values can be recovered from the template's value: a single expression, or expressions
    /// that are separated by literal text.
    pub fn list_recoverable_expressions(&self) -> Vec<Self> {
        let is_separator = |segment: &Node| matches!(segment, Node::Const(text) if !text.bytes.is_empty());
        match self {
            Self::Value(_) => vec![self.clone()],
            Self::Text(segments) if segments[..segments.len() - 1].iter().skip(2).step_by(2).all(is_separator) => {
                segments.iter().skip(1).step_by(2).cloned().map(Self::Value).collect()
            }
            Self::Text(_) => Vec::new(),
            Self::List(items) => items.iter().flat_map(Self::list_recoverable_expressions).collect(),
            Self::Object(members) => {
                members.iter().flat_map(|member| member.value.list_recoverable_expressions()).collect()
            }
        }
    }

    /// Whether the value is the same for every record.
    pub fn is_constant(&self) -> bool {
        !self.any(&mut |node| node.depends_on_record())
    }

    /// The literal text, with `_` in place of each expression.
    pub fn to_literal_pattern(&self) -> String {
        let format_segment = |node: &Node| match node {
            Node::Const(text) => String::from_utf8_lossy(&text.bytes).into_owned(),
            _ => "_".to_owned(),
        };
        match self {
            Self::Value(node) => format_segment(node),
            Self::Text(segments) => segments.iter().map(format_segment).collect(),
            Self::List(_) | Self::Object(_) => "_".to_owned(),
        }
    }

    pub fn evaluate<'a>(&'a self, scope: &Scope<'a>) -> Result<Value<'a>, String> {
        match self {
            Self::Value(node) => node.evaluate(scope),
            Self::Text(_) => self
                .render_text(scope, |value, output| value.to_text().map(|text| output.push_str(&text)))
                .map(Value::from_text),
            Self::List(_) | Self::Object(_) => json::build_value(|output| self.write_json(scope, false, output)),
        }
    }

    /// The value as text, or `None` for NULL.
    pub fn evaluate_text(&self, scope: &Scope<'_>) -> Result<Option<String>, String> {
        let value = self.evaluate(scope)?.select_part(json::parse_scalar)?;
        if value.value_type.is_null() { Ok(None) } else { Ok(Some(value.as_value_ref().to_text()?.into_owned())) }
    }

    /// Percent-encodes each value. A value cannot change the URL's structure by being NULL or by containing `/`, `?` or
    /// `..`.
    pub fn render_url(&self, scope: &Scope<'_>) -> Result<String, String> {
        self.render_text(scope, |value, url| {
            let text = value.to_text()?;
            let is_path_segment = url.ends_with('/') && !url.contains('?');
            if value.value_type.is_null() || (is_path_segment && matches!(&*text, "" | "." | "..")) {
                return Err("a value in the URL is NULL, or a path segment is empty, `.` or `..`".to_owned());
            }
            url.extend(utf8_percent_encode(&text, PERCENT_ENCODED_SET));
            Ok(())
        })
    }

    /// Concatenates the literal text and the value of each expression, which `write_value` formats.
    pub fn render_text(
        &self,
        scope: &Scope<'_>,
        mut write_value: impl FnMut(ValueRef<'_>, &mut String) -> Result<(), String>,
    ) -> Result<String, String> {
        let mut output = String::new();
        match self {
            Self::Value(Node::Const(literal)) => output.push_str(literal.as_value_ref().as_str()?),
            Self::Text(segments) => {
                for (index, segment) in segments.iter().enumerate() {
                    let value = segment.evaluate(scope)?.select_part(json::parse_scalar)?;
                    if index % 2 == 0 {
                        output.push_str(value.as_value_ref().as_str()?)
                    } else {
                        write_value(value.as_value_ref(), &mut output)?
                    }
                }
            }
            _ => write_value(self.evaluate(scope)?.as_value_ref(), &mut output)?,
        }
        Ok(output)
    }

    pub fn write_json(&self, scope: &Scope<'_>, omit_null: bool, output: &mut Vec<u8>) -> Result<(), String> {
        match self {
            Self::Value(_) | Self::Text(_) => self.evaluate(scope)?.as_value_ref().write_json(output),
            Self::List(items) => {
                json::write_sequence(b"[]", items, output, |item, output| item.write_json(scope, omit_null, output))
            }
            Self::Object(members) => {
                output.push(b'{');
                let body_start = output.len();
                for Member { name, encoded_name, value } in members {
                    let start = output.len();
                    if start > body_start {
                        output.push(b',');
                    }
                    output.extend_from_slice(encoded_name);
                    let value_start = output.len();
                    value.write_json(scope, omit_null, output).map_err(|error| format!("{name}: {error}"))?;
                    if omit_null && &output[value_start..] == b"null" {
                        output.truncate(start);
                    }
                }
                output.push(b'}');
                Ok(())
            }
        }
    }
}

/// Splits `text` at the `}}` that closes an expression, and expands the expression's environment variables as literals.
fn split_expression<'t>(
    text: &'t str,
    expand_variables: &EnvironmentExpander<'_>,
) -> Result<(String, &'t str), String> {
    let mut source = String::new();
    let mut rest = text;
    let mut open_quote = None;
    let mut depth = 0usize;
    while let Some(character) = rest.chars().next() {
        let mut length = character.len_utf8();
        if let Some(after) = rest.strip_prefix("$${") {
            source.push_str("${");
            rest = after;
            continue;
        }
        if rest.starts_with("${")
            && let Some(end) = rest.find('}')
        {
            source.push_str(&format_literal(&expand_variables(&rest[..=end])?, open_quote.is_some()));
            rest = &rest[end + 1..];
            continue;
        }
        match (character, open_quote) {
            ('\\', Some(_)) => length += rest[1..].chars().next().map_or(0, char::len_utf8),
            (_, Some(quote)) if character == quote => open_quote = None,
            ('\'' | '"', None) => open_quote = Some(character),
            ('{', None) => depth += 1,
            ('}', None) if depth == 0 && rest.starts_with("}}") => return Ok((source, &rest[2..])),
            ('}', None) => depth = depth.saturating_sub(1),
            _ => {}
        }
        source.push_str(&rest[..length]);
        rest = &rest[length..];
    }
    Err("`{{` has no closing `}}`".to_owned())
}

fn format_literal(value: &str, in_quotes: bool) -> String {
    let escaped = value.replace('\\', "\\\\").replace('\'', "\\'").replace('"', "\\\"");
    let is_integer = json::validate(value.as_bytes())
        .and_then(json::parse_scalar)
        .is_ok_and(|value| value.value_type == ValueType::Integer);
    if in_quotes || is_integer { escaped } else { format!("'{escaped}'") }
}
