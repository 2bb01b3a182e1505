//! A part of a source table's definition that its copy lacks.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

/// The ledger stores these, so fields may not be reordered.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Omission {
    /// In the target: `orders`, or `eu/orders`.
    pub table: String,
    pub source_table: String,
    pub kind: OmissionKind,
    pub definition: String,
    pub replacement: Option<String>,
}

/// The ledger stores these, so new variants go last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OmissionKind {
    Encryption,
    Check,
    Default,
    History,
    Index,
    ForeignKey,
    Partitioning,
    Collation,
    GeneratedColumn,
    ColumnAttribute,
    TableOption,
    Sequence,
    AutoIncrement,
}

impl Omission {
    /// The ledger has a `Vec<Omission>` for each target table, as the metadata value named by this prefix and the table.
    pub const METADATA_PREFIX: &str = "mysql omissions ";

    /// What is omitted, without the table's name.
    pub fn describe(&self) -> String {
        let replacement = self.replacement.as_ref().map_or_default(|sql| format!("; replaced by {sql}"));
        format!("{} {}{replacement}", self.kind.as_str(), self.definition)
    }
}

impl Display for Omission {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            OmissionKind::Collation => write!(formatter, "`{}`: the target has no {}", self.table, self.describe()),
            _ => write!(formatter, "`{}` is copied without the {}", self.table, self.describe()),
        }
    }
}

impl OmissionKind {
    fn as_str(self) -> &'static str {
        match self {
            Self::Encryption => "encryption",
            Self::Check => "check constraint",
            Self::Default => "default of",
            Self::History => "row history of",
            Self::Index => "index",
            Self::ForeignKey => "foreign key",
            Self::Partitioning => "partitioning",
            Self::Collation => "collation",
            Self::GeneratedColumn => "formula of",
            Self::ColumnAttribute => "attributes of",
            Self::TableOption => "table option",
            Self::Sequence => "sequence",
            Self::AutoIncrement => "counter",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ledger::assert_layout;

    #[test]
    fn the_stored_layout_and_the_kind_names_do_not_change() {
        let names = "encryption check default history index foreign_key partitioning collation generated_column \
                     column_attribute table_option sequence auto_increment";
        for (index, name) in (0u32..).zip(names.split(' ')) {
            let omission = Omission {
                table: "table".into(),
                source_table: "source".into(),
                kind: serde_json::from_value(name.into()).unwrap(),
                definition: "definition".into(),
                replacement: Some("replacement".into()),
            };
            assert_layout(&omission, &("table", "source", index, "definition", Some("replacement")));
        }
    }
}
