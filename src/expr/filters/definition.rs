//! The types with which a custom filter is defined, and the parsers of its common argument types.
//!
//! A filter's leading parameters are its options. A prepared filter parses them into a closure once, at compile time,
//! if they are literals, and otherwise once per record.

use std::fmt;
use std::sync::Arc;

use crate::record::{Value, ValueRef, ValueType};

pub const MAX_PARAMETER_COUNT: usize = 5;

/// In the order of the filter's parameters; `Missing` for an omitted argument.
pub type Arguments<'a> = [Value<'a>; MAX_PARAMETER_COUNT];

pub type FilterResult<'a> = Result<Value<'a>, String>;
/// A filter that has captured its parsed options.
pub type PreparedFilter = Arc<dyn for<'a> Fn(Value<'a>, &Arguments<'a>) -> FilterResult<'a> + Send + Sync>;
type ApplyFn = for<'a> fn(Value<'a>, &Arguments<'a>) -> FilterResult<'a>;
type PrepareFn = fn(&Arguments<'_>) -> Result<PreparedFilter, String>;
/// Prepares the filter for the raw bytes of a column. `None` if the filter does not support `charset`.
type PrepareRawFn = fn(&Arguments<'_>, charset: &str) -> Option<PreparedFilter>;
type ValidateFn = fn(parameter: &str, literal: ValueRef<'_>) -> Result<(), String>;

#[derive(Clone, Copy)]
pub enum Implementation {
    Direct(ApplyFn),
    Prepared(PrepareFn),
}

pub struct Filter {
    pub name: &'static str,
    pub(super) implementation: Implementation,
    pub(super) parameters: &'static [&'static str],
    /// The number of leading parameters that cannot be omitted.
    pub(super) required_count: usize,
    /// The number of leading parameters that are options. A `PreparedFilter` does not receive these again.
    pub(super) option_count: usize,
    /// If false, a NULL input is returned without calling the filter.
    pub(super) accepts_null: bool,
    /// If set, the filter receives a column's raw bytes when it is applied directly to the column without `charset`.
    pub(super) prepare_raw: Option<PrepareRawFn>,
    /// Validates one literal argument at compile time, even if other arguments depend on the record.
    pub(super) validate_literal: ValidateFn,
}

impl Filter {
    pub(super) const fn new(name: &'static str, apply: ApplyFn) -> Self {
        Self::from_implementation(name, Implementation::Direct(apply))
    }

    pub(super) const fn new_prepared(name: &'static str, prepare: PrepareFn) -> Self {
        Self::from_implementation(name, Implementation::Prepared(prepare))
    }

    const fn from_implementation(name: &'static str, implementation: Implementation) -> Self {
        Self {
            name,
            implementation,
            parameters: &[],
            required_count: 0,
            option_count: 0,
            accepts_null: false,
            prepare_raw: None,
            validate_literal: |_, _| Ok(()),
        }
    }

    pub(super) const fn with_parameters(self, parameters: &'static [&'static str], required_count: usize) -> Self {
        Self { parameters, required_count, option_count: parameters.len(), ..self }
    }

    pub(super) const fn with_null_input(self) -> Self {
        Self { accepts_null: true, ..self }
    }

    pub(super) const fn with_raw_input(self, prepare_raw: PrepareRawFn) -> Self {
        Self { prepare_raw: Some(prepare_raw), ..self }
    }

    pub(super) const fn with_validator(self, validate_literal: ValidateFn) -> Self {
        Self { validate_literal, ..self }
    }
}

/// One call of a filter in an expression.
#[derive(Clone)]
pub struct FilterCall {
    pub(super) filter: &'static Filter,
    pub(super) prepared: Option<PreparedFilter>,
}

impl fmt::Debug for FilterCall {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.filter.name)
    }
}

pub fn wrap_closure(
    apply: impl for<'a> Fn(Value<'a>, &Arguments<'a>) -> FilterResult<'a> + Send + Sync + 'static,
) -> Result<PreparedFilter, String> {
    Ok(Arc::new(apply))
}

/// An omitted `argument` selects the first of `choices`.
pub fn parse_choice<T: Copy>(parameter: &str, argument: ValueRef<'_>, choices: &[(&str, T)]) -> Result<T, String> {
    let is_selected = |name: &str| argument.value_type == ValueType::Missing || argument.bytes == name.as_bytes();
    if let Some((_, choice)) = choices.iter().find(|(name, _)| is_selected(name)) {
        return Ok(*choice);
    }
    let names: Vec<_> = choices.iter().map(|(name, _)| format!("'{name}'")).collect();
    Err(format!("`{parameter}` must be one of {}", names.join(", ")))
}

/// An omitted `argument` is false.
pub fn parse_bool(parameter: &str, argument: ValueRef<'_>) -> Result<bool, String> {
    match argument.value_type {
        ValueType::Missing | ValueType::Bool => Ok(argument.bytes == b"true"),
        _ => Err(format!("`{parameter}` must be true or false")),
    }
}
