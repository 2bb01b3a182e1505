//! SQL conditions for keyset pagination: a range of keys, or a list of them.
//!
//! Each bound is written as a literal of its column's type, so that the server compares it exactly as it sorts.

use super::{Column, Type, quote_name, quote_names, quote_text};
use crate::error::{Result, fatal};
use crate::record::{KeyRange, ValueType, format_key, split_key};

#[derive(Clone, Debug)]
pub struct Keyset {
    pub columns: Vec<Column>,
}

impl Keyset {
    /// MariaDB turns a list of 1,000 or more into a subquery, which can lose the index.
    pub const MAX_IN_LIST_LENGTH: usize = 999;

    pub fn format_column_names(&self) -> String {
        quote_names(self.columns.iter().map(|column| column.name.as_str()))
    }

    pub fn format_descending_order(&self) -> String {
        self.columns.iter().map(|column| quote_name(&column.name) + " DESC").collect::<Vec<_>>().join(", ")
    }

    pub fn get_value_types(&self) -> Vec<ValueType> {
        self.columns.iter().map(Column::kind).collect()
    }

    /// Whether the server may treat keys with different bytes as equal, under a collation.
    pub fn has_text_columns(&self) -> bool {
        self.columns.iter().any(|column| matches!(column.ty, Type::Text { .. }))
    }

    pub fn format_range_condition(&self, bounds: &KeyRange) -> Result<String> {
        Ok(format!(
            "{} AND {}",
            self.format_after_condition(bounds.start_exclusive.as_deref())?,
            self.format_inequality(&bounds.end_inclusive, "<", "<=")?
        ))
    }

    pub fn format_after_condition(&self, key: Option<&str>) -> Result<String> {
        key.map_or(Ok("TRUE".to_owned()), |key| self.format_inequality(key, ">", ">"))
    }

    pub fn format_in_condition<'a>(&self, keys: impl Iterator<Item = &'a str>) -> Result<String> {
        let uses_in_list =
            matches!(self.columns.as_slice(), [column] if !matches!(column.ty, Type::Enum(_) | Type::Set(_)));
        let terms = keys.map(|key| {
            let parts = self.split_key(key)?;
            if uses_in_list {
                return format_literal(parts[0].0, &parts[0].1);
            }
            let equalities = parts.iter().map(|(column, part)| format_comparison(column, "=", part));
            Ok(format!("({})", equalities.collect::<Result<Vec<_>>>()?.join(" AND ")))
        });
        let terms = terms.collect::<Result<Vec<_>>>()?;
        Ok(if uses_in_list {
            format!("{} IN ({})", self.format_column_names(), terms.join(","))
        } else {
            format!("({})", terms.join(" OR "))
        })
    }

    /// `a > 1 OR (a = 1 AND b > 2)`. The shorter `(a, b) > (1, 2)` would scan the index from its start.
    fn format_inequality(&self, key: &str, operator: &str, last_operator: &str) -> Result<String> {
        let mut condition = String::new();
        for (column, part) in self.split_key(key)?.iter().rev() {
            condition = match condition.is_empty() {
                true => format_comparison(column, last_operator, part)?,
                false => {
                    let inequality = format_comparison(column, operator, part)?;
                    let equality = format_comparison(column, "=", part)?;
                    format!("({inequality} OR ({equality} AND {condition}))")
                }
            };
        }
        Ok(condition)
    }

    fn split_key(&self, key: &str) -> Result<Vec<(&Column, String)>> {
        let parts: Vec<String> = split_key(key).map(Into::into).collect();
        if parts.len() != self.columns.len() {
            return Err(fatal!("the key {} does not fit the columns {}", format_key(key), self.format_column_names()));
        }
        Ok(self.columns.iter().zip(parts).collect())
    }
}

fn format_comparison(column: &Column, operator: &str, part: &str) -> Result<String> {
    let name = quote_name(&column.name);
    let find_index = |labels: &[String], label: &str| labels.iter().position(|candidate| candidate == label);
    Ok(match &column.ty {
        // The index of such a label is known only from the rows, and equality does not need it.
        Type::Enum(_) | Type::Set(_) if operator == "=" && column.has_ambiguous_labels() && !part.is_empty() => {
            format!("{name} = {}", quote_text(part))
        }
        // ENUM sorts by position but compares by label, and only a list of labels seeks in the index.
        Type::Enum(labels) => match (find_index(labels, part).map_or(0, |index| index + 1), operator) {
            (0, _) if !part.is_empty() => return Err(build_type_error(column, part)),
            (1.., "=") => format!("{name} = {}", quote_text(part)),
            (index, ">") if index < labels.len() && !column.has_ambiguous_labels() => {
                format!(
                    "{name} IN ({})",
                    labels[index..].iter().map(|label| quote_text(label)).collect::<Vec<_>>().join(",")
                )
            }
            (index, _) => format!("{name} + 0 {operator} {index}"),
        },
        Type::Set(labels) => {
            let bits =
                part.split_terminator(',').try_fold(0u64, |bits, label| Some(bits | 1 << find_index(labels, label)?));
            format!("CAST({name} AS UNSIGNED) {operator} {}", bits.ok_or_else(|| build_type_error(column, part))?)
        }
        _ => format!("{name} {operator} {}", format_literal(column, part)?),
    })
}

fn format_literal(column: &Column, part: &str) -> Result<String> {
    let has_only_digits_and =
        |allowed: &[u8]| part.bytes().all(|byte| byte.is_ascii_digit() || allowed.contains(&byte));
    let sql = match column.kind() {
        ValueType::Integer | ValueType::Decimal => {
            (has_only_digits_and(b"-.") && !part.is_empty()).then(|| part.to_owned())
        }
        ValueType::Float => part.parse::<f32>().ok().map(|number| format!("{:e}", f64::from(number))),
        ValueType::Double => part.parse::<f64>().ok().map(|number| format!("{number:e}")),
        ValueType::Binary => has_only_digits_and(b"abcdef").then(|| format!("_binary X'{part}'")),
        kind if kind.is_temporal() => has_only_digits_and(b"-:. ").then(|| format!("'{part}'")),
        _ => Some(quote_text(part)),
    };
    sql.ok_or_else(|| build_type_error(column, part))
}

fn build_type_error(column: &Column, part: &str) -> crate::error::Error {
    fatal!(
        "the key value `{part}` is not a {} as the column `{}` is; if its type was changed, change it back or reset the job",
        column.sql_type,
        column.name
    )
}
