//! Sends every table in `tests/cases` to the HTTP target, from servers with non-default settings.

use std::panic::{AssertUnwindSafe, catch_unwind};

use rowferry_test_support::mysql::Flavor::{self, MariaDb, MySql84};

use crate::support::cases::{CHUNK_SIZES, Case, canonicalize_json, get_nondefault_server};
use crate::support::*;

/// A loaded case, and a job that sends all of its columns.
struct CaseFixture {
    http: HttpFixture,
    expected: Vec<String>,
}

impl CaseFixture {
    fn new(case: &Case, flavor: Flavor, chunk_rows: usize) -> Self {
        let fixture = HttpFixture::from_parts(case.load(get_nondefault_server(flavor)), Api::start(Config::default()));
        fixture.job.unset("table.fields");
        let columns = fixture.db.query_column("SHOW COLUMNS FROM t");
        let fields = columns.iter().map(|column| format!("table.fields.{column} = '{{{{ row.{column} }}}}'\n"));
        let fixture =
            fixture.with(&format!("table.name = 't'\nsource.chunk_rows = {chunk_rows}\n{}", String::from_iter(fields)));
        Self { http: fixture, expected: case.expected_records(flavor) }
    }

    #[track_caller]
    fn assert_delivered(&self) {
        assert_eq!(sorted(self.http.api.users().iter().map(|user| canonicalize_json(&user.json))), self.expected);
        assert_eq!(
            self.http.db.count_rows("t NATURAL JOIN user_guid"),
            self.expected.len(),
            "rows with a matching association row"
        );
        assert_eq!(self.http.db.count_rows("user_guid"), self.expected.len());
    }
}

/// Calls `check` for every case that has a key, and reports all failing cases together.
fn for_each_case(categories: &[&str], check: impl Fn(&Case)) {
    let cases = categories
        .iter()
        .flat_map(|category| Case::load_all(category))
        .filter(|case| case.invalid_key_column().is_none());
    let failed = cases.filter(|case| catch_unwind(AssertUnwindSafe(|| check(case))).is_err());
    assert_eq!(Vec::from_iter(failed.map(|case| case.name)), [""; 0]);
}

fn assert_cases_delivered(category: &str, flavor: Flavor) {
    for_each_case(&[category], |case| {
        for &chunk_rows in case.select_chunk_sizes(&CHUNK_SIZES) {
            let fixture = CaseFixture::new(case, flavor, chunk_rows);
            fixture.http.job.run().assert_totals(done(fixture.expected.len()));
            fixture.assert_delivered();
        }
    });
}

#[test]
fn key_cases_from_mariadb_are_delivered_once() {
    assert_cases_delivered("keys", MariaDb);
}

#[test]
fn key_cases_from_mysql_are_delivered_once() {
    assert_cases_delivered("keys", MySql84);
}

#[test]
fn value_cases_from_mariadb_are_delivered_unchanged() {
    assert_cases_delivered("values", MariaDb);
}

#[test]
fn value_cases_from_mysql_are_delivered_unchanged() {
    assert_cases_delivered("values", MySql84);
}

#[test]
fn key_cases_split_across_readers_are_not_resent_on_rerun() {
    for flavor in [MariaDb, MySql84] {
        for_each_case(&["keys"], |case| {
            let fixture = CaseFixture::new(case, flavor, 1);
            fixture.http.job.set("source.readers = 3");
            for _ in 0..2 {
                fixture.http.job.run().assert_totals(done(fixture.expected.len()));
            }
            fixture.assert_delivered();
        });
    }
}

#[test]
fn run_resumes_from_every_key_value() {
    for_each_case(&["keys"], |case| {
        let fixture = CaseFixture::new(case, MariaDb, 1);
        for sent_count in 1..fixture.expected.len() {
            fixture.http.job.run_command(&["run", "--limit", "1"]).assert_exit_code(0);
            assert_eq!(fixture.http.api.user_count(), sent_count);
        }
        fixture.http.job.run().assert_totals(done(fixture.expected.len()));
        fixture.assert_delivered();
    });
}

#[test]
fn every_key_round_trips_through_failure_csv() {
    for flavor in [MariaDb, MySql84] {
        for_each_case(&["keys", "values"], |case| {
            let fixture = CaseFixture::new(case, flavor, 2);
            let HttpFixture { job, api, .. } = &fixture.http;
            api.inject_faults(|_| Some(Fault::Before(Response::status(400))));
            job.run().assert_totals(done(0).failed(fixture.expected.len()));
            job.run_command(&["export", "failures", "--output", "failures.csv"]).assert_exit_code(0);

            api.clear_faults();
            job.run_command(&["retry", "--json", "--from", "failures.csv"]).assert_totals(done(fixture.expected.len()));
            fixture.assert_delivered();
        });
    }
}

#[test]
fn nonunique_or_nullable_column_is_rejected_as_key() {
    let keyless: Vec<_> =
        Case::load_all("keys").into_iter().filter(|case| case.invalid_key_column().is_some()).collect();
    assert!(!keyless.is_empty());
    for (case, flavor) in keyless.iter().flat_map(|case| [(case, MariaDb), (case, MySql84)]) {
        let column = case.invalid_key_column().unwrap();
        let CaseFixture { http: fixture, .. } = CaseFixture::new(case, flavor, 2);
        fixture.job.run().assert_error_exit().assert_stderr_contains("key");
        fixture.job.set(&format!("table.key = ['{column}']"));
        fixture.job.run().assert_error_exit().assert_stderr_contains(column);
        assert_eq!(fixture.api.user_count(), 0);
    }
}
