//! The syntax tree of a compiled expression. Column indices are valid only after `bind_columns`.

use super::filters::FilterCall;
use super::number::Operator;
use super::scope::Variable;
use crate::record::Value;

/// The encoding in which a column is read from the source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ColumnEncoding {
    /// Text is converted to UTF-8.
    Utf8,
    /// Text keeps the bytes of the column's character set.
    Raw,
}

/// A column of the rows that the source returns.
#[derive(Clone, Debug)]
pub struct ResolvedColumn {
    pub index: usize,
    /// MySQL's name for the character set of the column's bytes, if they are text and not UTF-8.
    pub charset: Option<String>,
}

/// Resolves a column name to its index, and adds the column to the source query if necessary.
pub type ColumnResolver<'a> = dyn FnMut(&str, ColumnEncoding) -> Result<ResolvedColumn, String> + 'a;

#[derive(Clone, Debug)]
pub enum Node {
    Const(Value<'static>),
    Var(Variable),
    Column { name: String, encoding: ColumnEncoding, index: usize },
    Apply(Op, Vec<Node>),
}

#[derive(Clone, Debug)]
pub enum Op {
    Member(String),
    Index,
    Slice,
    Not,
    And,
    Or,
    If,
    Arithmetic(Operator),
    Compare(Comparison),
    Equal,
    In,
    Concat,
    List,
    /// The operands alternate between keys and values.
    Map,
    Filter(FilterCall),
    /// The GUID of the row of the named table whose key is the operands.
    GuidOf(String),
    /// A minijinja filter. `keywords` names the last operands, which were passed as keyword arguments.
    BuiltinFilter {
        name: String,
        keywords: Vec<String>,
    },
    Test(String),
    /// Evaluates its operand, which reads from a list or map that may contain dates, with a `TemporalTracker`.
    TrackTemporals,
}

#[derive(Clone, Copy, Debug)]
pub enum Comparison {
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
}

impl Node {
    /// Whether `predicate` is true for this node or one of its descendants, visited in pre-order.
    pub(super) fn any(&self, predicate: &mut impl FnMut(&Self) -> bool) -> bool {
        predicate(self)
            || matches!(self, Self::Apply(_, operands) if operands.iter().any(|operand| operand.any(predicate)))
    }

    pub(super) fn depends_on_record(&self) -> bool {
        self.any(&mut |node| matches!(node, Self::Var(_) | Self::Column { .. } | Self::Apply(Op::GuidOf(_), _)))
    }

    pub(super) fn bind_columns(&mut self, resolve: &mut ColumnResolver<'_>) -> Result<(), String> {
        match self {
            Self::Const(_) | Self::Var(_) => {}
            Self::Column { name, encoding, index } => *index = resolve(name, *encoding)?.index,
            Self::Apply(Op::Filter(call), operands) => call.bind_columns(operands, resolve)?,
            Self::Apply(_, operands) => operands.iter_mut().try_for_each(|operand| operand.bind_columns(resolve))?,
        }
        Ok(())
    }
}
