//! Runs the real binary on a job file in a temporary directory. It inherits no environment variables.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::{self, File};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};
use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};
use uuid::Uuid;

use crate::wait;

/// The value of `${GUID_NAMESPACE}` in every job.
pub const NAMESPACE: &str = "7d1c0b52-93e4-4a6f-8b27-5c9e0f3a61d8";

/// Derives the documented UUIDv5 for a record `name` such as `users/42`.
pub fn derive_guid(name: &str) -> String {
    Uuid::new_v5(&NAMESPACE.parse().expect("the namespace is a UUID"), name.as_bytes()).to_string()
}

pub struct Job {
    binary: PathBuf,
    directory: TempDir,
    environment: BTreeMap<String, String>,
}

impl Job {
    pub fn new(binary: impl Into<PathBuf>, toml: &str) -> Self {
        let directory = tempfile::Builder::new().prefix("rowferry-job-").tempdir().expect("create a directory");
        let job = Self { binary: binary.into(), directory, environment: BTreeMap::new() };
        job.write("job.toml", toml);
        job.env("GUID_NAMESPACE", NAMESPACE)
    }

    /// Sets an environment variable for every later command.
    pub fn env(mut self, name: &str, value: impl ToString) -> Self {
        self.environment.insert(name.to_owned(), value.to_string());
        self
    }

    pub fn without_env(mut self, name: &str) -> Self {
        self.environment.remove(name);
        self
    }

    /// Resolves `name` against the directory of the job file.
    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// The default state directory.
    pub fn state_directory(&self) -> PathBuf {
        self.path("state/job")
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).expect("write a file in the job directory");
    }

    pub fn read(&self, name: &str) -> String {
        read_lossy(&self.path(name))
    }

    /// Merges TOML into the job file, as in `target.batch = 5`. Keys under `table` go to the first `[[table]]`.
    #[track_caller]
    pub fn set(&self, settings: &str) {
        let mut file = parse_toml(&self.read("job.toml"));
        merge_tables(&mut file, parse_toml(settings));
        self.write("job.toml", file.to_string());
    }

    /// Removes the setting at a dotted `path` such as `target.lookup`. Panics if it is absent.
    #[track_caller]
    pub fn unset(&self, path: &str) {
        let mut file = parse_toml(&self.read("job.toml"));
        let mut names = path.split('.');
        let last = names.next_back().unwrap_or(path);
        let parent = names.try_fold(&mut file, |table, name| get_first_table(table.get_mut(name)?));
        assert!(parent.and_then(|table| table.remove(last)).is_some(), "the job file has no {path}");
        self.write("job.toml", file.to_string());
    }

    /// Replaces every occurrence of `old` in the job file. Panics if there is none.
    #[track_caller]
    pub fn edit(&self, old: &str, new: &str) {
        let toml = self.read("job.toml");
        assert!(toml.contains(old), "no {old:?} in:\n{toml}");
        self.write("job.toml", toml.replace(old, new));
    }

    /// Builds `rowferry COMMAND job.toml REST...`, for a test to modify and pass to [`ChildProcess::spawn`].
    pub fn build_command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.binary);
        command.arg(arguments[0]).arg("job.toml").args(&arguments[1..]);
        command.current_dir(self.directory.path()).env_clear().envs(&self.environment).stdin(Stdio::null());
        command
    }

    pub fn spawn(&self, arguments: &[&str]) -> ChildProcess {
        ChildProcess::spawn(&mut self.build_command(arguments))
    }

    #[track_caller]
    pub fn run_command(&self, arguments: &[&str]) -> Output {
        self.spawn(arguments).wait()
    }

    /// Starts `run --json`.
    pub fn start(&self) -> ChildProcess {
        self.spawn(&["run", "--json"])
    }

    /// Runs `run --json` and waits for it to exit.
    #[track_caller]
    pub fn run(&self) -> Output {
        self.start().wait()
    }

    /// Runs `run --json` with a `failpoint` such as `sent:3`. Only debug builds have failpoints.
    #[track_caller]
    pub fn run_crashing_at(&self, failpoint: &str) -> Output {
        ChildProcess::spawn(self.build_command(&["run", "--json"]).env("ROWFERRY_CRASH_AT", failpoint)).wait()
    }

    #[track_caller]
    pub fn run_status(&self) -> Output {
        self.run_command(&["status", "--json"])
    }

    /// Returns the records printed by `query --json`.
    #[track_caller]
    pub fn query(&self, arguments: &[&str]) -> Vec<Value> {
        let output = self.run_command(&[&["query", "--json"], arguments].concat());
        output.assert_exit_code(0).parse_json().as_array().expect("query prints a list").clone()
    }
}

#[track_caller]
fn parse_toml(toml: &str) -> toml::Table {
    toml.parse().unwrap_or_else(|error| panic!("{error}"))
}

fn merge_tables(destination: &mut toml::Table, settings: toml::Table) {
    for (name, value) in settings {
        match (destination.get_mut(&name).and_then(get_first_table), value) {
            (Some(table), toml::Value::Table(inner)) => merge_tables(table, inner),
            (_, value) => drop(destination.insert(name, value)),
        }
    }
}

fn get_first_table(value: &mut toml::Value) -> Option<&mut toml::Table> {
    match value {
        toml::Value::Array(tables) => tables.first_mut()?.as_table_mut(),
        other => other.as_table_mut(),
    }
}

/// A running process whose output is captured in files. It is killed when dropped.
pub struct ChildProcess {
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl ChildProcess {
    pub fn spawn(command: &mut Command) -> Self {
        let stdout = NamedTempFile::new().expect("create a file for stdout");
        let stderr = NamedTempFile::new().expect("create a file for stderr");
        let open = |file: &NamedTempFile| File::options().append(true).open(file).expect("open the file for output");
        let child = command.stdout(open(&stdout)).stderr(open(&stderr)).spawn().expect("start the program");
        Self { child, stdout, stderr }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().expect("poll the program").is_some()
    }

    /// Returns the stderr output so far.
    pub fn read_stderr(&self) -> String {
        read_lossy(self.stderr.path())
    }

    /// Polls until `condition` is true. Panics with `description` if the process exits or the timeout elapses first.
    #[track_caller]
    pub fn wait_until(&mut self, description: &str, mut condition: impl FnMut() -> bool) {
        wait::wait_with_timeout(wait::DEFAULT_TIMEOUT, || condition() || self.has_exited());
        assert!(
            condition(),
            "condition not met: {description} (exit status {:?}):\n{}",
            self.child.try_wait(),
            get_tail(&self.read_stderr())
        );
    }

    /// Polls until stderr contains `text`. Panics if the process exits or the timeout elapses first.
    #[track_caller]
    pub fn wait_for_stderr(&mut self, text: &str) {
        let path = self.stderr.path().to_owned();
        self.wait_until(&format!("stderr contains {text:?}"), || read_lossy(&path).contains(text));
    }

    pub fn send_signal(&mut self, signal: Signal) {
        if !self.has_exited() {
            kill_process(Pid::from_child(&self.child), signal).expect("signal the program");
        }
    }

    pub fn kill(mut self) -> Output {
        self.send_signal(Signal::KILL);
        self.wait()
    }

    #[track_caller]
    pub fn wait(self) -> Output {
        self.wait_with_timeout(wait::DEFAULT_TIMEOUT)
    }

    #[track_caller]
    pub fn wait_with_timeout(mut self, timeout: Duration) -> Output {
        assert!(
            wait::wait_with_timeout(timeout, || self.has_exited()),
            "still running after {timeout:?}:\n{}",
            get_tail(&self.read_stderr())
        );
        let status = self.child.wait().expect("reap the program");
        Output { status, stdout: read_lossy(self.stdout.path()), stderr: self.read_stderr() }
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The result of an exited process. Its assertions chain, and print the output on failure.
pub struct Output {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    #[track_caller]
    pub fn assert_exit_code(&self, code: i32) -> &Self {
        assert!(self.status.code() == Some(code), "expected exit status {code}\n{self}");
        self
    }

    /// Asserts exit code 1 (runtime error) or 2 (usage or configuration error).
    #[track_caller]
    pub fn assert_error_exit(&self) -> &Self {
        std::assert_matches!(self.status.code(), Some(1 | 2), "expected exit status 1 or 2\n{self}");
        self
    }

    pub fn was_killed(&self) -> bool {
        self.status.signal() == Some(Signal::KILL.as_raw())
    }

    /// The comparison is case-insensitive.
    #[track_caller]
    pub fn assert_stderr_contains(&self, text: &str) -> &Self {
        assert!(self.stderr.to_lowercase().contains(&text.to_lowercase()), "expected {text:?} on stderr\n{self}");
        self
    }

    /// The comparison is case-sensitive.
    #[track_caller]
    pub fn assert_stdout_contains(&self, text: &str) -> &Self {
        assert!(self.stdout.contains(text), "expected {text:?} on stdout\n{self}");
        self
    }

    #[track_caller]
    pub fn parse_json(&self) -> Value {
        match serde_json::from_str(&self.stdout) {
            Ok(document) => document,
            Err(error) => panic!("stdout is not one JSON document: {error}\n{self}"),
        }
    }

    /// Parses the record counts from stdout, and asserts that they sum to `read`.
    #[track_caller]
    pub fn parse_totals(&self) -> Totals {
        let document = self.parse_json();
        let [read, done, failed, unknown, skipped, pending] =
            ["read", "done", "failed", "unknown", "skipped", "pending"]
                .map(|name| document[name].as_u64().unwrap_or_else(|| panic!("no count {name}\n{self}")) as usize);
        assert!(read == done + failed + unknown + skipped + pending, "the totals do not add up\n{self}");
        Totals { done, failed, unknown, skipped, pending }
    }

    /// Asserts the `expected` record counts and the matching exit code: 3 if any is failed or unknown, otherwise 0.
    #[track_caller]
    pub fn assert_totals(&self, expected: Totals) -> &Self {
        self.assert_exit_code(if expected.failed + expected.unknown == 0 { 0 } else { 3 });
        assert!(self.parse_totals() == expected, "expected {expected:?}\n{self}");
        self
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}\n--- stdout\n{}\n--- stderr\n{}", self.status, get_tail(&self.stdout), get_tail(&self.stderr))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Totals {
    pub done: usize,
    pub failed: usize,
    pub unknown: usize,
    pub skipped: usize,
    pub pending: usize,
}

/// Starts a builder for expected totals, as in `done(8).failed(2)`.
pub fn done(done: usize) -> Totals {
    Totals { done, ..Totals::default() }
}

impl Totals {
    pub fn failed(self, failed: usize) -> Self {
        Self { failed, ..self }
    }

    pub fn unknown(self, unknown: usize) -> Self {
        Self { unknown, ..self }
    }

    pub fn skipped(self, skipped: usize) -> Self {
        Self { skipped, ..self }
    }
}

fn read_lossy(path: &Path) -> String {
    let bytes = fs::read(path).unwrap_or_else(|error| panic!("read {}: {error}", path.display()));
    String::from_utf8_lossy_owned(bytes)
}

fn get_tail(text: &str) -> &str {
    &text[text.floor_char_boundary(text.len().saturating_sub(3000))..]
}
