//! The settings of a MySQL target, and the `[[check]]` entries.

use super::OnConflict;
use super::database::{self, DatabaseConfig};
use super::setting::{ConfigLocation, Setting};
use crate::error::Result;

#[derive(Clone)]
pub struct MysqlConfig {
    pub servers: Vec<DatabaseConfig>,
    pub on_conflict: OnConflict,
    pub concurrency: Option<usize>,
    /// The maximum number of target tables to which one `to` expression may route.
    pub max_tables: usize,
    pub allow_loss: Vec<Loss>,
    pub checks: Vec<ForeignKeyCheck>,
}

/// A property of a source table that its copy may lack only with `allow_loss`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Loss {
    Encryption,
    Check,
    Default,
    History,
}

impl Loss {
    const ALL: [Self; 4] = [Self::Encryption, Self::Check, Self::Default, Self::History];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Encryption => "encryption",
            Self::Check => "check",
            Self::Default => "default",
            Self::History => "history",
        }
    }

    fn parse_list(setting: &Setting<'_>) -> Result<Vec<Self>> {
        setting
            .list_elements()
            .iter()
            .map(|element| element.parse_choice(&Self::ALL.map(|loss| (loss.as_str(), loss))))
            .collect()
    }
}

/// A foreign key check: each row of `child` must have a matching row in `parent`.
#[derive(Clone)]
pub struct ForeignKeyCheck {
    pub child: TableColumns,
    pub parent: TableColumns,
    pub location: ConfigLocation,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TableColumns {
    pub table: String,
    pub names: Vec<String>,
}

impl MysqlConfig {
    pub(super) fn parse(setting: &Setting<'_>) -> Result<Self> {
        let section = setting.parse_section(
            &[&["kind", "urls", "on_conflict", "concurrency", "max_tables", "allow_loss"], database::SETTINGS].concat(),
        )?;
        Ok(Self {
            servers: database::parse_all(&section, "target")?,
            on_conflict: OnConflict::parse(&section)?,
            concurrency: section.parse_optional("concurrency", |writers| writers.parse_count(1..=64))?,
            max_tables: section.parse_optional("max_tables", |tables| tables.parse_count(1..=100_000))?.unwrap_or(1024),
            allow_loss: section.parse_optional("allow_loss", Loss::parse_list)?.unwrap_or_default(),
            checks: Vec::new(),
        })
    }
}

impl ForeignKeyCheck {
    pub(super) fn parse(setting: &Setting<'_>) -> Result<Self> {
        let section = setting.parse_section(&["child", "parent"])?;
        let child = TableColumns::parse(section.get_required("child", "`child = \"orders.user_id\"`")?)?;
        let parent = TableColumns::parse(section.get_required("parent", "`parent = \"users.id\"`")?)?;
        if child.names.len() != parent.names.len() {
            return Err(setting.error("`child` and `parent` must have the same number of columns"));
        }
        Ok(Self { child, parent, location: setting.get_location() })
    }
}

impl TableColumns {
    fn parse(setting: &Setting<'_>) -> Result<Self> {
        let text = setting.parse_string()?;
        let (table, names) = text
            .rsplit_once('.')
            .ok_or_else(|| setting.error("must be \"TABLE.COLUMN\", or \"TABLE.COLUMN,COLUMN\""))?;
        Ok(Self {
            table: table.trim().to_owned(),
            names: names.split(',').map(|name| name.trim().to_owned()).collect(),
        })
    }
}

impl std::fmt::Display for TableColumns {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{}.{}", self.table, self.names.join(","))
    }
}
