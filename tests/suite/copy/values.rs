//! Copies every table in `tests/cases` between servers with different time zones and SQL modes.

use std::panic::{AssertUnwindSafe, catch_unwind};

use rowferry_test_support::mysql::Flavor::{self, MariaDb, MySql84};
use rowferry_test_support::mysql::{Options, Server};

use crate::support::cases::{CHUNK_SIZES, Case, get_nondefault_server};
use crate::support::*;

fn assert_cases_copied(source_flavor: Flavor, target_server: &Server, chunk_sizes: &[usize]) {
    let check = |case: &Case| {
        let mut source = case.load(get_nondefault_server(source_flavor));
        for chunk_rows in case.select_chunk_sizes(chunk_sizes) {
            let fixture = MysqlFixture::from_databases(source, target_server.create_database())
                .with(&format!("source.chunk_rows = {chunk_rows}"));
            let output = fixture.job.run();
            let rows = dump_rows(&fixture.source, "t");
            let expected_failures = case.expected_copy_failures(source_flavor);
            output.assert_totals(done(rows.len() - expected_failures.len()).failed(expected_failures.len()));
            assert_eq!(fixture.query_causes("failed"), expected_failures);
            let copied = dump_rows(&fixture.target, "t");
            assert!(
                copied.len() == rows.len() - expected_failures.len() && copied.iter().all(|row| rows.contains(row)),
                "{copied:?} from {rows:?}"
            );
            let verified = fixture.job.run_command(&["verify", "--json", "--wait=0"]);
            assert_eq!(
                verified.assert_exit_code(if expected_failures.is_empty() { 0 } else { 3 }).parse_json()["checked"],
                copied.len()
            );
            source = fixture.source;
        }
    };
    let cases = ["keys", "values"].into_iter().flat_map(Case::load_all);
    let failed = cases.filter(|case| catch_unwind(AssertUnwindSafe(|| check(case))).is_err());
    assert_eq!(Vec::from_iter(failed.map(|case| case.name)), [""; 0]);
}

fn start_target_server(flavor: Flavor, local_infile: bool) -> Server {
    let time_zone = Some("+08:00");
    let sql_mode = Some("");
    Server::start(flavor, &Options { time_zone, sql_mode, local_infile: Some(local_infile), ..Options::default() })
}

#[test]
fn load_data_into_mariadb_preserves_every_key_and_value() {
    assert_cases_copied(MariaDb, &start_target_server(MariaDb, true), &CHUNK_SIZES);
}

#[test]
fn insert_into_mariadb_preserves_every_key_and_value() {
    assert_cases_copied(MariaDb, &start_target_server(MariaDb, false), &[2]);
}

#[test]
fn insert_into_mysql_preserves_every_key_and_value() {
    assert_cases_copied(MySql84, &start_target_server(MySql84, false), &CHUNK_SIZES);
}

#[test]
fn load_data_into_mysql_preserves_every_key_and_value() {
    assert_cases_copied(MySql84, &start_target_server(MySql84, true), &[2]);
}

#[test]
fn rerun_after_reset_finds_no_conflict_for_any_key_or_value() {
    for flavor in [MariaDb, MySql84] {
        for case in
            ["keys", "values"].into_iter().flat_map(Case::load_all).filter(|case| case.invalid_key_column().is_none())
        {
            let fixture = MysqlFixture::from_databases(
                case.load(get_nondefault_server(flavor)),
                get_nondefault_server(flavor).create_database(),
            );
            let first_totals = fixture.job.run().parse_totals();
            fixture.job.run_command(&["reset", "--yes"]).assert_exit_code(0);
            assert_eq!(fixture.job.run().parse_totals(), first_totals, "{}", case.name);
        }
    }
}
