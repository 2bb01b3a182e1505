//! The variables that an expression can read from one record of a chunk.

use crate::expr::{Scope, Variable};
use crate::record::{Chunk, ValueRef};

#[inline]
pub fn add_record_variables<'a>(mut scope: Scope<'a>, chunk: &'a Chunk, row_index: u32) -> Scope<'a> {
    scope.row = Some(chunk.rows.get_row(row_index as usize));
    scope.canonical_parent_keys = chunk.canonical_parent_keys.as_deref();
    scope.with_variable(
        Variable::Guid,
        chunk.guids.get(row_index as usize).map_or(ValueRef::NULL, |guid| guid.as_value_ref()),
    )
}
