//! The settings of user-supplied programs: a table's `pipe`, and the command target.

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};
use std::time::Duration;

use sha1::{Digest, Sha1};

use super::setting::{ConfigLocation, Section, Setting};
use crate::error::Result;
use crate::secret;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct ProgramConfig {
    pub path: PathBuf,
    pub arguments: Vec<String>,
    /// The working directory, which is the job file's directory.
    pub directory: PathBuf,
    /// Applies to startup and to each request.
    pub timeout: Duration,
    /// The maximum number of records in one request.
    pub batch_size: usize,
    pub location: ConfigLocation,
    /// The command line before variable expansion, so that no variable's value is shown.
    display_name: String,
    /// A digest of the expanded command line. Secrets are redacted first, so that they can be rotated.
    fingerprint: String,
}

#[derive(Clone)]
pub struct CommandConfig {
    pub program: ProgramConfig,
    pub concurrency: usize,
    pub max_requests_per_second: Option<f64>,
    pub idempotent: bool,
    pub remote_ids: bool,
    pub lookup: Option<LookupConfig>,
}

#[derive(Clone, Copy)]
pub struct LookupConfig {
    pub wait: Duration,
    /// The lookup request includes the record's fields, not only its GUID.
    pub includes_fields: bool,
}

impl ProgramConfig {
    /// `prefix` is prepended to the names of the settings `timeout` and `batch`.
    fn parse(argv_setting: &Setting<'_>, section: &Section<'_>, prefix: &str, batch: usize) -> Result<Self> {
        let mut arguments = argv_setting.parse_argv()?;
        let fingerprint = hex::encode(&Sha1::digest(secret::redact_secrets(&arguments.join("\0")).as_bytes())[..6]);
        let display_name =
            argv_setting.list_elements().iter().map(Setting::as_raw_str).collect::<Result<Vec<_>>>()?.join(" ");
        let program = arguments.remove(0);
        let directory =
            std::path::absolute(argv_setting.file.get_directory()).map_err(|error| argv_setting.error(error))?;
        Ok(Self {
            // A name without `/` is resolved through PATH.
            path: if program.contains('/') { directory.join(program) } else { Path::new(&program).to_owned() },
            timeout: section
                .parse_optional(&format!("{prefix}timeout"), Setting::parse_duration)?
                .unwrap_or(DEFAULT_TIMEOUT),
            batch_size: section
                .parse_optional(&format!("{prefix}batch"), |batch| batch.parse_count(1..=100_000))?
                .unwrap_or(batch),
            display_name: secret::redact_secrets(&display_name).split_whitespace().collect::<Vec<_>>().join(" "),
            fingerprint,
            location: argv_setting.get_location(),
            arguments,
            directory,
        })
    }

    pub(super) fn parse_pipe(table: &Section<'_>) -> Result<Option<Self>> {
        if table.get("pipe_timeout").or(table.get("pipe_batch")).is_some() {
            table.get_required("pipe", "`pipe = [\"python3\", \"script.py\"]`, or remove its other settings")?;
        }
        table.parse_optional("pipe", |argv_setting| Self::parse(argv_setting, table, "pipe_", 500))
    }

    /// Identifies the program in the ledger, independently of the job file's directory. The format must not change.
    pub fn get_address(&self) -> String {
        format!("{self} (fingerprint {})", self.fingerprint)
    }
}

impl Display for ProgramConfig {
    /// Truncated, because it prefixes every log line from the program.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:.60}", self.display_name)
    }
}

impl CommandConfig {
    pub(super) fn parse(setting: &Setting<'_>) -> Result<Self> {
        let section = setting.parse_section(&[
            "kind",
            "command",
            "batch",
            "concurrency",
            "max_requests_per_second",
            "timeout",
            "idempotent",
            "remote_ids",
            "lookup",
        ])?;
        let argv_setting = section.get_required("command", "`command = [\"python3\", \"deliver.py\"]`")?;
        let program = ProgramConfig::parse(argv_setting, &section, "", 1)?;
        let lookup = |lookup: &Setting<'_>| {
            let section = lookup.parse_section(&["wait", "fields"])?;
            let wait = section.parse_optional("wait", Setting::parse_duration)?.unwrap_or(program.timeout);
            Ok(LookupConfig { wait, includes_fields: section.parse_flag("fields")? })
        };
        Ok(Self {
            concurrency: section
                .parse_optional("concurrency", |processes| processes.parse_count(1..=256))?
                .unwrap_or(1),
            max_requests_per_second: section.parse_optional("max_requests_per_second", Setting::parse_rate)?,
            idempotent: section.parse_flag("idempotent")?,
            remote_ids: section.parse_flag("remote_ids")?,
            lookup: section.parse_optional("lookup", lookup)?,
            program,
        })
    }
}
