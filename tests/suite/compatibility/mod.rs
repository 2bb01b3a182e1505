//! Names and formats that are persisted or exchanged. Refactoring must not change an expected value in this module.

mod archives;
mod cli;
mod identity;
mod job_files;
mod ledgers;
mod output;
mod servers;
mod storage;

use std::fs;
use std::path::{Path, PathBuf};

use crate::support::*;

fn get_test_path(relative_path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests").join(relative_path)
}

/// The address of `database` as the ledger stores it.
fn format_address(database: &Database) -> String {
    format!("127.0.0.1:{}/{}", database.port(), database.name())
}

/// Compares `lines` with `snapshots/NAME.txt`.
#[track_caller]
fn assert_snapshot(name: &str, lines: impl IntoIterator<Item = String>) {
    let actual = String::from_iter(lines.into_iter().map(|line| line + "\n"));
    let expected_path = get_test_path(&format!("suite/compatibility/snapshots/{name}.txt"));
    let expected = fs::read_to_string(&expected_path).unwrap_or_default();
    assert!(!actual.is_empty(), "the output for snapshot {name} is empty");
    if actual != expected {
        let actual_path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}.txt"));
        fs::write(&actual_path, &actual).unwrap();
        let subtract = |left: &str, right: &str| {
            Vec::from_iter(left.lines().filter(|line| !right.lines().any(|other| other == *line))).join("\n")
        };
        panic!(
            "{} differs from {}. A removed line breaks compatibility.\nRemoved:\n{}\nAdded:\n{}",
            actual_path.display(),
            expected_path.display(),
            subtract(&expected, &actual),
            subtract(&actual, &expected)
        );
    }
}
