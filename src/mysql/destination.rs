//! A table to write to, its fields, and the source of their values.

use std::sync::Arc;

use super::convert::{self, ConversionError};
use super::{Column, Keyset, PlannedDefinition};
use crate::record::{RecordError, Value, ValueRef};

/// A table to write to.
#[derive(Clone, Debug, Default)]
pub struct Destination {
    pub table: String,
    /// Generated columns come last. They are not written, but their computed values must equal the supplied ones.
    pub fields: Vec<Field>,
    /// The indices in `fields` of the key columns. Empty if the table has no key.
    pub key: Vec<usize>,
    /// Whether a unique index enforces the key.
    pub key_is_unique: bool,
    /// Whether the rows of a batch come in this table's key order.
    pub in_key_order: bool,
    pub transactional: bool,
    pub definition: Arc<PlannedDefinition>,
}

impl Destination {
    /// Only for a table that has no key, since a generated column may be part of one.
    pub fn without_generated_fields(&self) -> Self {
        Self { fields: self.get_written_fields().to_vec(), ..self.clone() }
    }

    /// The fields that are not generated.
    pub fn get_written_fields(&self) -> &[Field] {
        &self.fields[..self.fields.partition_point(|field| !field.column.generated)]
    }

    pub fn to_keyset(&self) -> Keyset {
        Keyset { columns: self.key.iter().map(|&index| self.fields[index].column.clone()).collect() }
    }
}

/// The values to write, by row and by index in `Destination::fields`.
pub trait CellSource {
    fn cell(&self, row: u32, field: usize) -> ValueRef<'_>;
}

/// A column that the job writes.
#[derive(Clone, Debug)]
pub struct Field {
    pub column: Column,
    /// Its values are the stored bytes of a source column of the same type, and need no conversion.
    pub is_verbatim: bool,
}

impl Field {
    /// Converts `cell` to the form in which the column stores it, or fails if that would change the value.
    pub fn convert_lossless<'a>(&self, cell: ValueRef<'a>) -> Result<Value<'a>, RecordError> {
        let result = match (cell.value_type.is_null(), self.is_verbatim) {
            (true, _) => convert::convert_null(&self.column),
            (false, true) => return Ok(cell.into()),
            (false, false) => convert::convert_lossless(cell, &self.column),
        };
        let Column { name, sql_type, .. } = &self.column;
        result.map_err(|ConversionError { cause, message }| {
            RecordError::new(cause, format!("the value for `{name}` {sql_type} {message}"))
        })
    }
}
