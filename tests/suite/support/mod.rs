//! Fixtures and helpers specific to this suite, and re-exports used by most tests.

pub mod cases;
mod command_fixture;
mod dynamodb_fixture;
mod http_fixture;
mod mysql_fixture;

use std::path::{Path, PathBuf};
use std::process::Command;
pub use std::time::Duration;
use std::{env, fs};

pub use command_fixture::{CommandFixture, read_child_lines, set_note, write_child_script};
pub use dynamodb_fixture::{DynamoDbFixture, with_fake_keys};
pub use http_fixture::{HttpFixture, USERS, add_users, fault_for_user, format_email, inject_once};
pub use mysql_fixture::{
    MysqlFixture, build_table_sql, dump_rows, generate_series, list_indexes_and_foreign_keys, show_create_table,
};
pub use rowferry_test_support::api::{Api, Config, Duplicates, Fault, ResponseFormat};
pub use rowferry_test_support::http::Response;
pub use rowferry_test_support::job::{ChildProcess, Job, Signal, derive_guid, done};
pub use rowferry_test_support::mysql::{self, Database};
pub use rowferry_test_support::wait::Latch;
pub use serde_json::{Value, json};

pub const BINARY: &str = env!("CARGO_BIN_EXE_rowferry");

pub const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Reads a test parameter, such as those that `scripts/crash-suite` sets.
pub fn get_env_u64(variable: &str, default: u64) -> u64 {
    env::var(variable).map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{variable} is not a number")))
}

pub fn sorted<T: Ord>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items = Vec::from_iter(items);
    items.sort();
    items
}

/// Returns each record in `state` as `KEY CAUSE`, sorted.
pub fn query_causes(job: &Job, state: &str) -> Vec<String> {
    let format_record =
        |record: &Value| format!("{} {}", record["key"][0].as_str().unwrap(), record["cause"].as_str().unwrap());
    sorted(job.query(&["--state", state]).iter().map(format_record))
}

/// Copies the contents of `from` with `cp -a`.
pub fn copy_directory(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    assert!(Command::new("cp").arg("-a").arg(from.join(".")).arg(to).status().unwrap().success());
}

/// Lists the regular files under `directory` recursively, sorted.
pub fn list_files(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    sorted(
        paths.flat_map(|path| if path.is_dir() { list_files(&path) } else { vec![path] }).filter(|path| path.is_file()),
    )
}

/// Runs a command that takes no job file, in the job's directory.
#[track_caller]
pub fn run_rowferry(job: &Job, arguments: &[&str]) -> rowferry_test_support::job::Output {
    let template = job.build_command(&["run"]);
    let mut command = Command::new(BINARY);
    command.args(arguments).current_dir(job.path("")).env_clear();
    ChildProcess::spawn(command.envs(template.get_envs().filter_map(|(name, value)| Some((name, value?))))).wait()
}
