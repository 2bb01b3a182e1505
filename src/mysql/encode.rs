//! Encodes rows for `LOAD DATA` and `INSERT`, and builds those statements.

use super::{CellSource, Destination, Field, Type, quote_name, quote_names};
use crate::record::{RecordError, ValueRef, ValueType};

impl Field {
    /// Whether its bytes are UTF-8 that the server must convert to the column's character set or type.
    fn needs_conversion(&self) -> bool {
        let is_utf8 = self.column.charset().is_some_and(|charset| charset.starts_with("utf8") || charset == "ascii");
        match self.column.ty {
            Type::Json { parsed: true } | Type::UuidOrInet => true,
            Type::Enum(_) | Type::Set(_) => !is_utf8,
            Type::Text { .. } | Type::Json { .. } => !is_utf8 && !self.is_verbatim,
            _ => false,
        }
    }

    /// Writes the values that need no quotes and no escapes. Returns false for any other.
    fn write_number(&self, value: ValueRef<'_>, output: &mut Vec<u8>) -> bool {
        match (&self.column.ty, value.value_type) {
            // The year `0` would be read as 2000.
            (Type::Year, _) if value.bytes == b"0" => output.extend_from_slice(b"0000"),
            // The server parses a double and narrows it, so write the float's exact value as a double.
            (_, ValueType::Float) => {
                let exact = f64::from(value.parse::<f32>().unwrap_or(f32::NAN));
                output.extend_from_slice(zmij::Buffer::new().format(exact).as_bytes());
            }
            (_, ValueType::Integer | ValueType::Decimal | ValueType::Double) => output.extend_from_slice(value.bytes),
            _ => return false,
        }
        true
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Syntax {
    Load,
    Values,
}

/// Appends one row to `output`. If a value cannot be converted, leaves `output` unchanged.
pub fn write_row(
    syntax: Syntax,
    fields: &[Field],
    cells: &impl CellSource,
    row: u32,
    output: &mut Vec<u8>,
) -> Result<(), RecordError> {
    let start = output.len();
    let (separator, end) = if syntax == Syntax::Load { (b'\t', b'\n') } else { (b',', b')') };
    if syntax == Syntax::Values {
        output.push(b'(');
    }
    for (index, field) in fields.iter().enumerate() {
        let value = field.convert_lossless(cells.cell(row, index)).inspect_err(|_| output.truncate(start))?;
        let value_start = output.len();
        match syntax {
            Syntax::Load if value.value_type.is_null() => output.extend_from_slice(b"\\N"),
            Syntax::Values if value.value_type.is_null() => output.extend_from_slice(b"NULL"),
            _ if field.write_number(value.as_value_ref(), output) => {
                // Without an exponent a literal is a DECIMAL, which has no -0 and only so many digits.
                let is_float =
                    syntax == Syntax::Values && matches!(value.value_type, ValueType::Float | ValueType::Double);
                if is_float && !output[value_start..].contains(&b'e') {
                    output.extend_from_slice(b"e0");
                }
            }
            Syntax::Load => escape(&value.bytes, *b"\t\n", output),
            Syntax::Values => {
                let is_text = field.needs_conversion() || value.value_type.is_temporal();
                output.extend_from_slice(if is_text { b"'" } else { b"_binary'" });
                escape(&value.bytes, *b"''", output);
                output.push(b'\'');
            }
        }
        output.push(if index + 1 < fields.len() { separator } else { end });
    }
    Ok(())
}

/// Puts a backslash before each backslash and each of `special`.
fn escape(bytes: &[u8], special: [u8; 2], output: &mut Vec<u8>) {
    let mut copied_length = 0;
    for index in memchr::memchr3_iter(b'\\', special[0], special[1], bytes) {
        output.extend_from_slice(&bytes[copied_length..index]);
        output.push(b'\\');
        copied_length = index;
    }
    output.extend_from_slice(&bytes[copied_length..]);
}

pub fn format_load_statement(destination: &Destination) -> String {
    let mut targets = Vec::new();
    let mut assignments = Vec::new();
    for (index, field) in destination.get_written_fields().iter().enumerate() {
        let name = quote_name(&field.column.name);
        let conversion = match field.column.ty {
            Type::Bit { .. } => Some(format!("CAST(@v{index} AS UNSIGNED)")),
            _ => field.needs_conversion().then(|| format!("CONVERT(@v{index} USING utf8mb4)")),
        };
        match conversion {
            Some(conversion) => {
                targets.push(format!("@v{index}"));
                assignments.push(format!("{name} = {conversion}"));
            }
            None => targets.push(name),
        }
    }
    format!(
        "LOAD DATA LOCAL INFILE 'rowferry' INTO TABLE {} CHARACTER SET binary \
         FIELDS TERMINATED BY '\\t' ESCAPED BY '\\\\' LINES TERMINATED BY '\\n' ({}){}{}",
        quote_name(&destination.table),
        targets.join(", "),
        if assignments.is_empty() { "" } else { " SET " },
        assignments.join(", ")
    )
}

pub fn format_insert_prefix(destination: &Destination, modifier: &str) -> String {
    let names = quote_names(destination.get_written_fields().iter().map(|field| field.column.name.as_str()));
    format!("INSERT {modifier} INTO {} ({names}) VALUES ", quote_name(&destination.table))
}

/// Updates only a row with the same key: the clause also fires for a collision on any other unique index.
pub fn format_update_clause(destination: &Destination) -> String {
    let quote_field = |index: usize| quote_name(&destination.fields[index].column.name);
    let same_key: Vec<_> =
        destination.key.iter().map(|&index| format!("{0} <=> VALUES({0})", quote_field(index))).collect();
    let format_assignment =
        |index| format!("{0} = IF({1}, VALUES({0}), {0})", quote_field(index), same_key.join(" AND "));
    format!(
        " ON DUPLICATE KEY UPDATE {}",
        (0..destination.get_written_fields().len()).map(format_assignment).collect::<Vec<_>>().join(", ")
    )
}
