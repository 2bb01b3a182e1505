//! The variables that an expression may use, and their values during one evaluation.

use super::temporal_tracker::TemporalTracker;
use crate::record::json::Member;
use crate::record::{CanonicalParentKeys, Row, ValueRef};

/// The variables other than `row`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Variable {
    Guid,
    Source,
    Table,
    Item,
    Items,
    Reply,
    Result,
    Status,
    Headers,
}

impl Variable {
    const NAMES: [&str; 9] = ["guid", "source", "table", "item", "items", "reply", "result", "status", "headers"];

    pub(super) fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}

/// The variables that the expressions of one setting may use.
#[derive(Clone, Copy)]
pub struct AllowedVariables {
    pub allows_row: bool,
    pub variables: &'static [Variable],
}

/// The key schema of a table that `guid_of` references.
pub struct ParentKey {
    pub table: String,
    /// One flag per key column. An integer has one canonical form, so it needs no query of the parent table.
    pub is_integer: Vec<bool>,
    pub is_in_job: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Scope<'a> {
    pub row: Option<Row<'a>>,
    /// Indexed by `Var`.
    pub(super) variables: [ValueRef<'a>; Variable::NAMES.len()],
    /// The job's `guid_namespace`, for `guid_of`.
    pub namespace: Option<uuid::Uuid>,
    pub parent_keys: &'a [ParentKey],
    /// The keys that the parent tables store for the foreign keys of the current chunk.
    pub canonical_parent_keys: Option<&'a CanonicalParentKeys>,
    /// The members of `reply` and of `result`, if the caller has parsed them, so that no access parses them again.
    pub reply_members: Option<&'a [Member<'a>]>,
    pub result_members: Option<&'a [Member<'a>]>,
    /// Set while the operand of an `Op::TrackTemporals` is evaluated.
    pub(super) temporal_tracker: Option<&'a TemporalTracker>,
}

impl<'a> Scope<'a> {
    pub fn with_variable(mut self, variable: Variable, value: ValueRef<'a>) -> Self {
        self.variables[variable as usize] = value;
        self
    }

    pub(super) fn get_parsed_members(&self, variable: Variable) -> Option<&'a [Member<'a>]> {
        match variable {
            Variable::Reply => self.reply_members,
            Variable::Result => self.result_members,
            _ => None,
        }
    }
}
