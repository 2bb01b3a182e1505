//! The `[[table]]` entries.

use super::setting::{ConfigLocation, Located, Section, Setting};
use super::{ProgramConfig, TargetConfig};
use crate::error::Result;
use crate::expr::{AllowedVariables, Template, Variable};

/// The variables available to the expressions of a `[[table]]`.
const ROW_VARIABLES: AllowedVariables =
    AllowedVariables { allows_row: true, variables: &[Variable::Guid, Variable::Source, Variable::Table] };

/// The settings that are valid for every kind of target.
const SETTINGS: &[&str] = &[
    "name",
    "exclude",
    "key",
    "where",
    "association",
    "omit_null",
    "fields",
    "select",
    "pipe",
    "pipe_batch",
    "pipe_timeout",
];

pub type Fields = Vec<(String, Located<Template>)>;

#[derive(Clone)]
pub struct TableConfig {
    pub name: Located<String>,
    pub exclude: Vec<Located<String>>,
    pub key: Option<Vec<Located<String>>>,
    pub condition: Option<Located<String>>,
    /// Selects the rows of the target table that belong to the job.
    pub target_condition: Option<Located<String>>,
    pub association: Option<Located<String>>,
    /// Computed columns, as names and SQL expressions.
    pub select: Vec<(String, Located<String>)>,
    pub pipe: Option<ProgramConfig>,
    pub omit_null: bool,
    /// All of the record's fields. If `None`, they are the source columns modified by `rename`, `drop` and `set`.
    pub fields: Option<Fields>,
    pub rename: Vec<(String, Located<String>)>,
    pub drop: Vec<Located<String>>,
    pub set: Fields,
    pub types: Vec<(String, Located<String>)>,
    pub to: Option<Located<Template>>,
    pub server: Option<Located<Template>>,
    /// The canonical text of the settings that transform records. Stored in the ledger.
    pub canonical_transform_settings: String,
    /// The canonical text of the settings that route records. Stored in the ledger.
    pub canonical_routing_settings: String,
    pub location: ConfigLocation,
}

pub fn parse_all(setting: &Setting<'_>, target: &TargetConfig) -> Result<Vec<TableConfig>> {
    let mut tables: Vec<TableConfig> = Vec::new();
    for entry in setting.list_elements() {
        let table = TableConfig::parse(&entry, target)?;
        if tables.iter().any(|other| *other.name == *table.name) {
            return Err(table.name.location.error(format!("`{}` is listed twice; keep one entry", *table.name)));
        }
        if let Some(association) = &table.association {
            let build_error = |message: &str| Err(association.location.error(format!("`{}` {message}", **association)));
            if tables.iter().chain([&table]).any(|other| *other.name == **association) {
                return build_error("is a source table; name a new table, such as \"user_guid\"");
            } else if table.is_pattern() || tables.iter().any(|other| other.association.as_deref() == Some(association))
            {
                return build_error(
                    "would be shared by several tables; give each its own [[table]] and association table",
                );
            }
        }
        tables.push(table);
    }
    if tables.is_empty() { Err(setting.error("is empty; add a [[table]] section with a name")) } else { Ok(tables) }
}

impl TableConfig {
    fn parse(entry: &Setting<'_>, target: &TargetConfig) -> Result<Self> {
        let section = entry.parse_section(&[SETTINGS, target.get_table_setting_names()].concat())?;
        // An external service receives only the columns that `fields` lists explicitly.
        if !target.get_table_setting_names().contains(&"drop") {
            section.get_required(
                "fields",
                "a [table.fields] section; only the columns that it lists are sent to the target",
            )?;
        }
        for name in ["rename", "drop", "set"] {
            section.check_mutually_exclusive(&["fields", name])?;
        }
        let parse_route = |name| {
            section.parse_optional(name, |setting| {
                setting.as_raw_str().and_then(|_| setting.parse_template(ROW_VARIABLES))
            })
        };
        Ok(Self {
            name: section.get_required("name", "`name = \"users\"`")?.parse_located_string()?,
            exclude: section.parse_optional("exclude", Setting::parse_strings)?.unwrap_or_default(),
            key: section.parse_optional("key", parse_key)?,
            condition: section.parse_optional("where", parse_condition)?.filter(|sql| !sql.trim().is_empty()),
            target_condition: section
                .parse_optional("target_where", parse_condition)?
                .filter(|sql| !sql.trim().is_empty()),
            association: section.parse_optional("association", Setting::parse_located_string)?,
            select: parse_string_map(&section, "select")?,
            pipe: ProgramConfig::parse_pipe(&section)?,
            omit_null: section.parse_flag("omit_null")?,
            fields: section.parse_optional("fields", parse_fields)?,
            rename: parse_string_map(&section, "rename")?,
            drop: section.parse_optional("drop", Setting::parse_strings)?.unwrap_or_default(),
            set: section.parse_optional("set", parse_fields)?.unwrap_or_default(),
            types: parse_string_map(&section, "types")?,
            to: parse_route("to")?,
            server: parse_route("server")?,
            canonical_transform_settings: section.to_canonical_string(&[
                "fields",
                "omit_null",
                "rename",
                "drop",
                "set",
                "select",
                "pipe",
            ]),
            canonical_routing_settings: section.to_canonical_string(&["to", "server"]),
            location: entry.get_location(),
        })
    }

    pub fn is_pattern(&self) -> bool {
        self.name.contains(['*', '?'])
    }

    pub fn list_templates(&self) -> impl Iterator<Item = &Located<Template>> {
        self.fields.iter().flatten().chain(&self.set).map(|(_, field)| field).chain(&self.to).chain(&self.server)
    }

    pub fn uses_guids(&self) -> bool {
        self.association.is_some() || self.list_templates().any(|template| template.uses_variable(Variable::Guid))
    }
}

fn parse_condition(setting: &Setting<'_>) -> Result<Located<String>> {
    let sql = setting.parse_located_string()?;
    if sql.split_whitespace().next().is_some_and(|first| first.eq_ignore_ascii_case("where")) {
        return Err(setting.error("write the condition without the word WHERE"));
    }
    Ok(sql)
}

fn parse_key(setting: &Setting<'_>) -> Result<Vec<Located<String>>> {
    let columns = setting.parse_strings()?;
    if columns.is_empty() { Err(setting.error("is empty; name the columns, or leave it out")) } else { Ok(columns) }
}

fn parse_fields(setting: &Setting<'_>) -> Result<Fields> {
    let entries = setting.list_entries()?;
    if entries.is_empty() {
        return Err(setting.error("is empty; add a field, such as `email = \"{{ row.email }}\"`"));
    }
    // A `where` below [table.fields] would be sent as a field, and would filter no rows.
    let is_misplaced_setting = |(name, field): &&(String, Setting<'_>)| {
        ["where", "target_where", "association"].contains(&name.as_str())
            && field.as_raw_str().is_ok_and(|text| !text.contains("{{"))
    };
    if let Some((_, misplaced)) = entries.iter().find(is_misplaced_setting) {
        return Err(
            misplaced.error("would be sent as a field; move it above [table.fields], or write \"{{ 'text' }}\"")
        );
    }
    entries.into_iter().map(|(name, field)| Ok((name, field.parse_template(ROW_VARIABLES)?))).collect()
}

fn parse_string_map(section: &Section<'_>, setting: &str) -> Result<Vec<(String, Located<String>)>> {
    let entries = section.parse_optional(setting, Setting::list_entries)?.unwrap_or_default();
    entries.into_iter().map(|(name, text)| Ok((name, text.parse_located_string()?))).collect()
}
