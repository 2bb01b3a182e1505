//! The top level of the job file, and its `[source]` section.

use std::path::{Path, PathBuf};
use std::time::Duration;

use uuid::Uuid;

use super::database::{self, DatabaseConfig};
use super::limits::{self, FailureThreshold, SourceThrottleConfig};
use super::setting::{File, Section, Setting};
use super::table::{self, TableConfig};
use super::{Environment, TargetConfig, mysql};
use crate::error::Result;
use crate::mysql::Endpoint;
use crate::secret;

#[derive(Clone)]
pub struct Job {
    pub state_directory: PathBuf,
    pub guid_namespace: Option<Uuid>,
    pub max_outage: Duration,
    pub failure_threshold: FailureThreshold,
    pub stuck_after: Duration,
    pub source: SourceConfig,
    /// The database for association tables. `None` keeps them in each source.
    pub association: Option<Endpoint>,
    pub target: TargetConfig,
    pub tables: Vec<TableConfig>,
    /// The canonical text of each top-level section. A coordinator and its workers must agree on these.
    pub canonical_sections: Vec<(&'static str, String)>,
}

#[derive(Clone)]
pub struct SourceConfig {
    pub databases: Vec<DatabaseConfig>,
    pub chunk_rows: Option<usize>,
    pub readers: Option<usize>,
    pub throttle_config: SourceThrottleConfig,
}

impl Job {
    pub fn load(path: &Path, environment: &Environment<'_>) -> Result<Self> {
        let file = File::read(path, environment)?;
        let document = file.parse()?;
        let sections = ["source", "association", "target", "table", "check"];
        let known_names =
            [["guid_namespace", "state", "max_outage", "max_failure_share", "stuck_after"], sections].concat();
        let root = Setting::root(&file, &document).parse_section(&known_names)?;

        let source = SourceConfig::parse(root.get_required("source", "a [source] section with a url")?)?;
        let mut target = TargetConfig::parse(root.get_required("target", "a [target] section with a kind")?)?;
        for check in root.get("check").into_iter().flat_map(Setting::list_elements) {
            let TargetConfig::Mysql(mysql) = &mut target else { return Err(check.error("is only for a MySQL target")) };
            mysql.checks.push(mysql::ForeignKeyCheck::parse(&check)?);
        }
        let job = Self {
            state_directory: parse_state_directory(path, &root)?,
            guid_namespace: root.parse_optional("guid_namespace", parse_namespace)?,
            max_outage: root
                .parse_optional("max_outage", Setting::parse_duration)?
                .unwrap_or(Duration::from_secs(15 * 60)),
            failure_threshold: root.parse_optional("max_failure_share", FailureThreshold::parse)?.unwrap_or_default(),
            stuck_after: root
                .parse_optional("stuck_after", Setting::parse_duration)?
                .unwrap_or(Duration::from_secs(5 * 60)),
            association: root.parse_optional("association", parse_association)?,
            tables: table::parse_all(root.get_required("table", "a [[table]] section with a name")?, &target)?,
            canonical_sections: build_canonical_sections(&root),
            source,
            target,
        };
        if job.uses_guids() {
            root.get_required(
                "guid_namespace",
                "`guid_namespace = \"${GUID_NAMESPACE}\"` at the top, set to a new random UUID",
            )?;
        }
        Ok(job)
    }

    /// Parses only `state`, so that the variables that hold secrets need not be set.
    pub fn load_state_directory(path: &Path, environment: &Environment<'_>) -> Result<PathBuf> {
        let file = File::read(path, environment)?;
        let document = file.parse()?;
        parse_state_directory(path, &Setting::root(&file, &document).parse_unchecked_section()?)
    }

    pub fn uses_guids(&self) -> bool {
        let target_uses_guids = match &self.target {
            TargetConfig::Http(http) => http.uses_guids(),
            TargetConfig::Command(_) => true,
            TargetConfig::Mysql(_) | TargetConfig::DynamoDb(_) => false,
        };
        target_uses_guids || self.tables.iter().any(TableConfig::uses_guids)
    }

    pub fn has_remote_ids(&self) -> bool {
        match &self.target {
            TargetConfig::Http(http) => http.response.remote_id.is_some(),
            TargetConfig::Command(command) => command.remote_ids,
            TargetConfig::Mysql(_) | TargetConfig::DynamoDb(_) => false,
        }
    }
}

impl SourceConfig {
    /// With this many databases, the memory for each must be reduced.
    pub fn has_many_databases(&self) -> bool {
        self.databases.len() > 4
    }

    fn parse(setting: &Setting<'_>) -> Result<Self> {
        let section = setting
            .parse_section(&[&["urls", "chunk_rows", "readers"], limits::SETTINGS, database::SETTINGS].concat())?;
        Ok(Self {
            databases: database::parse_all(&section, "source")?,
            chunk_rows: section.parse_optional("chunk_rows", |rows| rows.parse_count(1..=10_000_000))?,
            readers: section.parse_optional("readers", |readers| readers.parse_count(1..=64))?,
            throttle_config: SourceThrottleConfig::parse(&section)?,
        })
    }
}

/// Variables are expanded only under `[[table]]`. In other sections they hold credentials and paths, which may differ
/// between hosts.
fn build_canonical_sections(root: &Section<'_>) -> Vec<(&'static str, String)> {
    let tables = root.to_canonical_string(&["table"]);
    let tables = root.setting.expand_variables(&tables, str::to_owned).unwrap_or(tables);
    let unexpanded = ["source", "association", "target", "check"].map(|name| (name, root.to_canonical_string(&[name])));
    unexpanded.into_iter().chain([("table", tables)]).collect()
}

fn parse_association(setting: &Setting<'_>) -> Result<Endpoint> {
    let section = setting.parse_section(database::SETTINGS)?;
    database::parse(
        section.get_required("url", "the primary's URL, or remove the section")?,
        &section,
        "association database",
    )
}

fn parse_state_directory(path: &Path, root: &Section<'_>) -> Result<PathBuf> {
    let default = || root.setting.file.get_directory().join("state").join(path.file_stem().unwrap_or_default());
    Ok(root.parse_optional("state", Setting::parse_path)?.unwrap_or_else(default))
}

fn parse_namespace(setting: &Setting<'_>) -> Result<Uuid> {
    let namespace = Uuid::parse_str(setting.as_secret().parse_string()?.trim()).map_err(|_| {
        setting.error("must be a UUID; make one with `uuidgen` or `rowferry init`, and keep it for the life of the job")
    })?;
    secret::register_secret(&namespace.to_string());
    Ok(namespace)
}
