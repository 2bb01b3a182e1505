//! The command-line arguments. Doc comments here are the `--help` text, and clap derives flags from the field names.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};
use uuid::Uuid;

use crate::commands::init;
use crate::commands::record_selection::RecordSelection;
use crate::commands::verify::SampleSize;
use crate::config;
use crate::record::encode_key;
use crate::report::{RecordSelector, TableFilter};
use crate::throttle::SettingOverride;

const AFTER_HELP: &str = "\
Terms:
  job file           A TOML file that names the source tables, the target and the fields to send.
  record             One source row, after it has been transformed for the target.
  ledger             A local database in the job's state directory. It stores the state of every
                     record, so that an interrupted job resumes without duplicates.
  association table  An optional MySQL table that rowferry fills. It maps the key of each
                     delivered record to its GUID, and to the id that the target assigned.
  lookup             A request that checks whether the target has a record.
  unknown            The state of a record that was sent, but whose delivery is not confirmed.

Getting started:
  rowferry init --source mysql://me:secret@db/app --table users --target http > users.toml
  rowferry plan users.toml
  rowferry run users.toml --limit 1000
  rowferry run users.toml

Exit status:
  0    success
  1    stopped by an error; it is safe to run the command again
  2    invalid arguments or job file; nothing was written
  3    finished, with failed or unknown records
  4    differences or orphan rows found
  130  interrupted";

/// Migrates MySQL rows to an HTTP API, MySQL, DynamoDB or a command, exactly once, and resumes after any interruption
#[derive(Parser)]
#[command(name = "rowferry", version, after_help = AFTER_HELP)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// Print the result as JSON
    #[arg(long, global = true)]
    pub json: bool,
    /// Also append the log to this file
    #[arg(long, global = true, value_name = "FILE")]
    pub log_file: Option<PathBuf>,
    /// The format of log lines; RUST_LOG sets the log level
    #[arg(long, global = true, value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,
}

#[derive(Subcommand)]
pub enum Command {
    /// Generate a commented job file from the source's schema
    #[command(after_help = "Examples:
  rowferry init --source 'mysql://me:${DB_PASSWORD}@db/app' --table users --target http > users.toml
  rowferry init --source '${V1_URL}' --table '*' --target mysql > copy.toml")]
    Init(Init),
    /// Validate a job, show example records and estimate the duration; writes nothing
    #[command(after_help = "Examples:\n  rowferry plan users.toml\n  rowferry plan users.toml --all")]
    Plan(Plan),
    /// Start or resume a job
    #[command(after_help = "Examples:
  rowferry run users.toml --limit 1000
  rowferry run users.toml --listen 127.0.0.1:9184
  rowferry run users.toml --queue redis://cache:6379")]
    Run(Run),
    /// Run a worker for a job that was started with `run --queue`
    #[command(after_help = "Example:\n  rowferry work users.toml --queue redis://cache:6379")]
    Work(Work),
    /// Show whether a job is running, with its totals, rate, ETA and failures by cause
    #[command(after_help = "Example:\n  rowferry status users.toml --json")]
    Status(TableSelectionArgs),
    /// Show the state of records in the ledger
    #[command(
        after_help = "Examples:\n  rowferry query users.toml --key +33612345678\n  rowferry query users.toml --state unknown"
    )]
    Query(Query),
    /// Export failed and unknown records, or the GUIDs of delivered records, as CSV
    #[command(after_help = "Example:\n  rowferry export users.toml failures --output failures.csv")]
    Export(Export),
    /// Read failed records from the source again, and send them with the same GUIDs
    #[command(
        after_help = "Examples:\n  rowferry retry users.toml --cause http_400\n  rowferry retry users.toml --from failures.csv"
    )]
    Retry(Retry),
    /// Mark failed or unknown records as done or skipped
    #[command(
        after_help = "Examples:\n  rowferry resolve users.toml --as done --key 42 --remote-id u-981\n  rowferry resolve users.toml --as skipped --from spam.csv"
    )]
    Resolve(Resolve),
    /// Change the rate limits or the concurrency of a running job
    #[command(after_help = "Examples:
  rowferry tune users.toml max_rows_per_second=500 concurrency=8
  rowferry tune users.toml max_rows_per_second=0          # pause
  rowferry tune users.toml max_rows_per_second=default    # resume")]
    Tune(Tune),
    /// Write the status page as one HTML file
    #[command(after_help = "Example:\n  rowferry report users.toml --output users.html")]
    Report(Report),
    /// Compare the source with the target, the ledger and the association table
    #[command(
        after_help = "Examples:\n  rowferry verify users.toml --sample 1%\n  rowferry verify users.toml --output differences.csv\n  rowferry verify users.toml --repair"
    )]
    Verify(Verify),
    /// Archive the ledger, so that the next run starts from the first row
    #[command(after_help = "Examples:\n  rowferry reset users.toml --yes\n  rowferry reset copy.toml --yes --target")]
    Reset(Reset),
    /// Print a completion script for your shell
    #[command(after_help = "Example:\n  source <(rowferry completions bash)")]
    Completions {
        /// The shell to generate the script for
        shell: clap_complete::Shell,
    },
    /// Print the man page, or write one for each command
    #[command(after_help = "Examples:\n  rowferry man | man -l -\n  rowferry man ~/.local/share/man/man1")]
    Man {
        /// Write one man page per command to this directory
        directory: Option<PathBuf>,
    },
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// A job file and an optional filter on its tables.
#[derive(Args)]
pub struct TableSelectionArgs {
    /// The job file
    pub job: PathBuf,
    /// Select only this table
    #[arg(long)]
    table: Option<String>,
    /// Select only the source with this name
    #[arg(long)]
    source: Option<String>,
}

#[derive(Args)]
pub struct Init {
    /// mysql://USER:PASSWORD@HOST:PORT/DATABASE. `${NAME}` is read from the environment, and stays unexpanded in the
    /// job file
    #[arg(long, value_name = "URL")]
    pub source: String,
    /// A table name, or a pattern such as '*'; may be repeated
    #[arg(long, required = true, value_name = "NAME")]
    pub table: Vec<String>,
    /// The kind of target that receives the records
    #[arg(long, value_name = "KIND", ignore_case = true)]
    pub target: init::TargetKind,
    /// Require TLS, and verify the source's certificate against the public root CAs
    #[arg(long)]
    pub tls: bool,
    /// Require TLS, and trust the CA certificates in this PEM file
    #[arg(long, value_name = "FILE")]
    pub ca_file: Option<String>,
}

#[derive(Args)]
pub struct Plan {
    /// The job file
    pub job: PathBuf,
    /// Examine every row instead of a sample
    #[arg(long)]
    pub all: bool,
}

#[derive(Args)]
pub struct Report {
    #[command(flatten)]
    pub tables: TableSelectionArgs,
    /// Write to this file instead of stdout
    #[arg(long, short, value_name = "FILE")]
    pub output: Option<PathBuf>,
}

#[derive(Args)]
pub struct Run {
    /// The job file
    pub job: PathBuf,
    /// Send at most N records, then stop
    #[arg(long, value_name = "N")]
    pub limit: Option<u64>,
    /// Recover from a lost or outdated ledger: treat records in the association table as done
    #[arg(long)]
    pub adopt: bool,
    /// Confirm that a server whose address has changed is the one that earlier runs used
    #[arg(long)]
    pub moved: bool,
    /// Serve the status page and Prometheus /metrics on this address, such as 127.0.0.1:9184
    #[arg(long, value_name = "ADDRESS")]
    pub listen: Option<String>,
    /// Distribute the job to workers through this Redis server: redis://HOST:PORT/DATABASE, or rediss://... for TLS
    #[arg(long, value_name = "URL")]
    pub queue: Option<String>,
    #[command(flatten)]
    pub queue_options: QueueArgs,
    /// Reassign a worker's chunks if it sends no heartbeat for this long
    #[arg(long, value_name = "TIME", default_value = "15s", value_parser = parse_claim_timeout, requires = "queue")]
    pub claim_after: Duration,
}

#[derive(Args)]
pub struct Work {
    /// The job file; it must match the one given to `run --queue`
    pub job: PathBuf,
    /// The Redis URL given to `run --queue`. ROWFERRY_QUEUE_PASSWORD can supply the password
    #[arg(long, value_name = "URL")]
    pub queue: String,
    #[command(flatten)]
    pub queue_options: QueueArgs,
}

#[derive(Args)]
pub struct QueueArgs {
    /// The name of the queue; jobs that share a Redis database need different names
    #[arg(long, value_name = "NAME", default_value = "default", requires = "queue")]
    pub queue_name: String,
    /// Verify Redis with the CA certificates in this PEM file instead of the system's
    #[arg(long, value_name = "FILE", requires = "queue")]
    pub queue_ca_file: Option<PathBuf>,
}

fn parse_claim_timeout(text: &str) -> Result<Duration, &'static str> {
    let timeout = config::parse_duration(text).filter(|timeout| timeout.as_secs() >= 1);
    timeout.ok_or("expected a duration of at least 1s, such as 30s or 2m")
}

#[derive(Args)]
pub struct Query {
    #[command(flatten)]
    pub tables: TableSelectionArgs,
    #[command(flatten)]
    pub selector_args: RecordSelectorArgs,
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct RecordSelectorArgs {
    /// The record's key; repeat the option for each column of a composite key
    #[arg(long, allow_hyphen_values = true)]
    key: Vec<String>,
    /// The record's GUID
    #[arg(long)]
    guid: Option<Uuid>,
    /// The id that the target assigned to the record
    #[arg(long, value_name = "ID", allow_hyphen_values = true)]
    remote_id: Option<String>,
    /// Show every record in this state
    #[arg(long, ignore_case = true, value_parser = ["done", "failed", "unknown", "skipped", "pending"])]
    state: Option<String>,
}

#[derive(Args)]
pub struct Export {
    #[command(flatten)]
    pub tables: TableSelectionArgs,
    /// The records to export
    pub records: ExportKind,
    /// Write to this file instead of stdout
    #[arg(long, short, value_name = "FILE")]
    pub output: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum ExportKind {
    /// Failed and unknown records, with their causes
    Failures,
    /// Delivered records, with their GUIDs and remote ids
    Mappings,
}

#[derive(Args)]
pub struct Retry {
    #[command(flatten)]
    pub tables: TableSelectionArgs,
    /// Retry only the records with this cause, as shown by `status`
    #[arg(long)]
    pub cause: Option<String>,
    /// Retry only the records listed in this CSV file
    #[arg(long, value_name = "FILE.csv")]
    pub from: Option<PathBuf>,
    /// Also retry unknown records; without a lookup, this can create duplicates
    #[arg(long)]
    pub unknown: bool,
}

#[derive(Args)]
pub struct Resolve {
    #[command(flatten)]
    pub tables: TableSelectionArgs,
    /// The new state of the records
    #[arg(long = "as", value_name = "STATE")]
    pub state: ResolvedState,
    /// The record's key; repeat the option for each column of a composite key
    #[arg(long, allow_hyphen_values = true, required_unless_present = "from")]
    key: Vec<String>,
    /// The id that the target assigned to the record
    #[arg(long, value_name = "ID", allow_hyphen_values = true, conflicts_with = "from")]
    remote_id: Option<String>,
    /// Resolve the records listed in this CSV file
    #[arg(long, value_name = "FILE.csv", conflicts_with = "key")]
    from: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum ResolvedState {
    /// The target already has the records
    Done,
    /// The records must never be sent
    Skipped,
}

#[derive(Args)]
pub struct Tune {
    /// The job file
    pub job: PathBuf,
    /// max_rows_per_second, max_requests_per_second or concurrency. A rate of 0 pauses, `none` removes a limit, and
    /// `default` restores the value in the job file
    #[arg(required = true, value_name = "NAME=VALUE")]
    pub settings: Vec<SettingOverride>,
}

#[derive(Args)]
pub struct Reset {
    /// The job file
    pub job: PathBuf,
    /// Confirm the reset
    #[arg(long)]
    pub yes: bool,
    /// Also empty the MySQL tables that the job writes to; without --yes, list them
    #[arg(long)]
    pub target: bool,
}

#[derive(Args)]
pub struct Verify {
    #[command(flatten)]
    pub tables: TableSelectionArgs,
    /// Rewrite missing and different records, and restore association rows; nothing is deleted
    #[arg(long)]
    pub repair: bool,
    /// Check only this many records of each table, or a percentage such as 1%
    #[arg(long, value_name = "N", num_args = 0..=1, default_missing_value = "10000", value_parser = parse_sample_size, conflicts_with = "repair")]
    pub sample: Option<SampleSize>,
    /// Report only differences that persist this long; set it above the write lag between source and target
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = parse_duration)]
    pub wait: Duration,
    /// Also compare rows skipped by `on_conflict = "keep"`
    #[arg(long)]
    pub kept: bool,
    /// Write every difference to this file, as CSV
    #[arg(long, short, value_name = "FILE.csv")]
    pub output: Option<PathBuf>,
}

fn parse_sample_size(text: &str) -> Result<SampleSize, &'static str> {
    let sample_size = match text.strip_suffix('%') {
        Some(percent) => percent
            .parse()
            .ok()
            .filter(|percent| *percent > 0.0 && *percent <= 100.0)
            .map(|percent: f64| SampleSize::Fraction(percent / 100.0)),
        None => text.parse().ok().filter(|record_count| *record_count > 0).map(SampleSize::Records),
    };
    sample_size.ok_or("expected a number of records, such as 10000, or a percentage, such as 1%")
}

fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    config::parse_duration(text).ok_or("expected a duration such as 500ms, 30s or 15m")
}

impl TableSelectionArgs {
    pub fn for_all_tables(job: PathBuf) -> Self {
        Self { job, table: None, source: None }
    }

    pub fn to_filter(&self) -> TableFilter {
        TableFilter { table: self.table.clone(), source: self.source.clone() }
    }
}

impl RecordSelectorArgs {
    pub fn into_selector(self) -> RecordSelector {
        if let Some(guid) = self.guid {
            RecordSelector::Guid(guid)
        } else if let Some(remote_id) = self.remote_id {
            RecordSelector::RemoteId(remote_id)
        } else if let Some(state) = self.state {
            RecordSelector::State(state.to_lowercase())
        } else {
            RecordSelector::Key(encode_key(&self.key))
        }
    }
}

impl Resolve {
    pub fn to_selection(&self) -> RecordSelection {
        match &self.from {
            Some(path) => RecordSelection::File(path.clone()),
            None => RecordSelection::Single { key_parts: self.key.clone(), remote_id: self.remote_id.clone() },
        }
    }
}
