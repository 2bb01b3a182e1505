//! Evaluates and encodes one column of the transformed rows.

use crate::expr::{Scope, Template};
use crate::record::{Rows, ValueType, json};

/// One column of the transformed rows.
pub struct Output {
    pub name: String,
    pub template: Template,
    pub encoding: Encoding,
}

pub enum Encoding {
    /// The value keeps its type.
    Value,
    /// A JSON document. `embedded` holds the indices of the source's JSON columns, which are copied verbatim and must
    /// therefore be validated.
    Json { omit_null: bool, embedded: Vec<usize> },
}

impl Output {
    pub(super) fn write_value(&self, scope: &Scope<'_>, transformed_rows: &mut Rows) -> Result<(), String> {
        match &self.encoding {
            Encoding::Value => {
                transformed_rows.push_value(
                    self.template.evaluate(scope).map_err(|error| format!("{}: {error}", self.name))?.as_value_ref(),
                );
                Ok(())
            }
            Encoding::Json { omit_null, embedded } => {
                for cell in embedded.iter().filter_map(|&index| scope.row.map(|row| row.get_value(index))) {
                    if cell.value_type == ValueType::Json {
                        json::validate(cell.bytes).map_err(|error| format!("a JSON column is {error}"))?;
                    }
                }
                transformed_rows
                    .push_value_with(ValueType::Json, |out| self.template.write_json(scope, *omit_null, out))
            }
        }
    }
}
