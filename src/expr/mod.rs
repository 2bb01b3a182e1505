//! Compiles and evaluates the `{{ ... }}` expressions of a job file.
//!
//! minijinja supplies the parser and its built-in filters and tests. The evaluator is separate from minijinja's for
//! three reasons: `row.x` and `result.x` are read without copying, DECIMAL never becomes a float, and NULL propagates.

mod ast;
mod builtin;
mod compare;
mod compile;
mod counters;
mod datetime;
mod eval;
mod filters;
pub mod guid;
mod number;
mod scope;
mod template;
mod temporal;
mod temporal_tracker;
#[cfg(test)]
mod tests;

pub use ast::{ColumnEncoding, ColumnResolver, Node, Op, ResolvedColumn};
pub use compare::is_truthy;
pub use counters::get_filter_counts;
pub use filters::Charset;
pub use scope::{AllowedVariables, ParentKey, Scope, Variable};
pub use template::Template;
