//! `guid_of` with a foreign key whose bytes or type differ from the parent's key.

use super::{assert_failed, create_expression_fixture, get_sent_value};
use crate::support::*;

fn create_tables(parent_type: &str, parent_keys: &str, child_type: &str, child_keys: &[&str]) -> String {
    let children: Vec<_> = (1..).zip(child_keys).map(|(id, key)| format!("({id}, {key})")).collect();
    format!(
        "CREATE TABLE teams (code {parent_type} PRIMARY KEY); INSERT INTO teams VALUES {parent_keys};
         CREATE TABLE users (id INT PRIMARY KEY, team {child_type}) CHARSET utf8mb4; INSERT INTO users VALUES {}",
        children.join(", ")
    )
}

const CASE_INSENSITIVE: &str = "VARCHAR(9) COLLATE utf8mb4_general_ci";

#[test]
fn foreign_key_with_different_case_or_type_resolves_to_parent_guid() {
    // The parent's type and keys, the child's type and keys, and the keys that the GUIDs are made from.
    type Case<'a> = (&'a str, &'a str, &'a str, &'a [&'a str], &'a [&'a str]);
    let cases: [Case<'_>; 8] = [
        (
            CASE_INSENSITIVE,
            "('abc'), ('é/1')",
            "VARCHAR(9)",
            &["'abc'", "'ABC'", "'abc  '", "'E/1'", "'orphan'"],
            &["abc", "abc", "abc", "é%2F1", "orphan"],
        ),
        ("INT", "(1), (7)", "VARCHAR(9)", &["'007'", "'1.0'"], &["7", "1"]),
        ("INT", "(1)", "DECIMAL(5, 1)", &["1.0"], &["1"]),
        ("DECIMAL(5, 2)", "(1)", "INT", &["1"], &["1.00"]),
        ("VARCHAR(9)", "('007'), ('8'), ('x')", "INT", &["7", "8", "0"], &["007", "8", "0"]),
        ("VARBINARY(9)", "('ab')", "VARCHAR(9)", &["'ab'"], &["6162"]),
        ("DATETIME(3)", "('2020-05-05')", "DATE", &["'2020-05-05'"], &["2020-05-05 00:00:00.000"]),
        ("ENUM('red', 'blue')", "('blue')", "VARCHAR(9)", &["'BLUE'"], &["blue"]),
    ];
    for server in [mysql::mariadb(), mysql::mysql84()] {
        for (parent_type, parent_keys, child_type, child_keys, expected) in cases {
            let sql = create_tables(parent_type, parent_keys, child_type, child_keys);
            let fixture = create_expression_fixture(server, &sql, "row.team | guid_of('teams')");
            fixture.job.run().assert_totals(done(expected.len()));
            for (id, key) in (1..).zip(expected) {
                assert_eq!(
                    get_sent_value(&fixture, id),
                    Some(json!(derive_guid(&format!("teams/{key}")))),
                    "{parent_type}: {key}"
                );
            }
        }
    }
}

#[test]
fn computed_and_composite_keys_agree_in_plan_run_and_verify() {
    let fixture = MysqlFixture::new(&format!(
        "CREATE TABLE teams (region INT, code {CASE_INSENSITIVE}, PRIMARY KEY (region, code));
         INSERT INTO teams SELECT 7, CONCAT('t', seq) FROM seq_1_to_1100;
         CREATE TABLE users (id INT PRIMARY KEY, team VARCHAR(40)); INSERT INTO users SELECT seq, '' FROM seq_1_to_1100"
    ))
    .with(
        r#"guid_namespace = "${GUID_NAMESPACE}"
           table = { name = "users", set.team = "{{ ['07', 'T' ~ row.id] | guid_of('teams') }}" }"#,
    )
    .append_toml("[[table]]\nname = 'teams'\nset.guid = '{{ guid }}'");

    let samples = fixture.job.run_command(&["plan", "--json"]).assert_exit_code(0).stdout.clone();
    assert!(
        samples.contains(&derive_guid("teams/7/t2")) && !samples.contains(&derive_guid("teams/07/T2")),
        "{samples}"
    );
    fixture.job.run().assert_totals(done(2200));
    assert_eq!(fixture.target.count_rows("users JOIN teams ON team = guid AND code = CONCAT('t', id)"), 1100);
    fixture.job.run_command(&["verify"]).assert_exit_code(0);
}

#[test]
fn keys_in_headers_are_resolved_from_item_and_constant() {
    let sql = create_tables(CASE_INSENSITIVE, "('abc')", "VARCHAR(9)", &["'ABC'", "'Abc'"]);
    for operand in ["item.v", "'aBC'"] {
        let fixture = create_expression_fixture(mysql::mariadb(), &sql, "row.team")
            .with(&format!("target.headers.X-Team = \"{{{{ {operand} | guid_of('teams') }}}}\""));
        let (sender, headers) = std::sync::mpsc::channel();
        fixture.api.inject_faults(move |call| {
            sender.send(call.request.header("x-team").unwrap().to_owned()).unwrap();
            None
        });
        fixture.job.run().assert_totals(done(2));
        assert_eq!(Vec::from_iter(headers.try_iter()), vec![derive_guid("teams/abc"); 2]);
    }
}

#[test]
fn unresolvable_key_fails_only_its_record() {
    let sql = create_tables("VARCHAR(9)", "('07'), ('007'), ('08')", "INT", &["7", "8"]);
    let fixture = create_expression_fixture(mysql::mariadb(), &sql, "row.team | guid_of('teams')");
    fixture.job.run().assert_totals(done(1).failed(1));
    assert_failed(&fixture.job, 1, "shape", "several rows of `teams`");

    let sql = create_tables("VARCHAR(9) CHARSET latin1", "('abc')", "VARCHAR(9)", &["'🙂'", "'ABC'"]);
    let fixture = create_expression_fixture(mysql::mariadb(), &sql, "row.team | guid_of('teams')");
    fixture.job.run().assert_totals(done(1).failed(1));
    assert_failed(&fixture.job, 1, "shape", "cannot compare the key");
    assert_eq!(get_sent_value(&fixture, 2), Some(json!(derive_guid("teams/abc"))));
}

#[test]
fn worker_resolves_parent_keys() {
    let sql = create_tables(CASE_INSENSITIVE, "('abc')", "VARCHAR(9)", &["'ABC'"]);
    let fixture = create_expression_fixture(mysql::mariadb(), &sql, "row.team | guid_of('teams')")
        .with("target.idempotent = true");
    let redis = rowferry_test_support::redis::Redis::start();
    let worker = fixture.job.spawn(&["work", "--queue", &redis.url()]);
    fixture.job.run_command(&["run", "--json", "--queue", &redis.url()]).assert_totals(done(1));
    worker.wait().assert_exit_code(0);
    assert_eq!(get_sent_value(&fixture, 1), Some(json!(derive_guid("teams/abc"))));
}
