//! Schema features whose omission requires `allow_loss`, and how other omissions are reported.

use rowferry_test_support::job::Output;
use rowferry_test_support::mysql::{Flavor, Options, Server};

use crate::support::*;

/// Copies every table. `plain` is the largest, so it would be created first.
fn create_fixture(source: &Server, target: &Server, sql: &str) -> MysqlFixture {
    let fixture =
        MysqlFixture::from_databases(source.create_database(), target.create_database()).with("table.name = '*'");
    fixture.source.execute(&format!("CREATE TABLE plain (id INT PRIMARY KEY); INSERT INTO plain VALUES (1); {sql}"));
    fixture
}

fn list_omitted_kinds(output: &Output) -> Vec<String> {
    let omitted = output.parse_json()["omitted"].as_array().cloned().unwrap_or_default();
    sorted(omitted.iter().map(|omission| omission["kind"].as_str().unwrap().to_owned()))
}

#[track_caller]
fn assert_needs_allow_loss(fixture: &MysqlFixture, loss: &str) {
    let tables_before = fixture.target.query_column("SHOW TABLES");
    let hint = format!("allow_loss = [\"{loss}\"]");
    fixture.job.run_command(&["plan"]).assert_exit_code(2).assert_stdout_contains(&hint);
    fixture.job.run().assert_exit_code(2).assert_stderr_contains(&hint);
    assert_eq!(fixture.target.query_column("SHOW TABLES"), tables_before);
    assert!(!fixture.job.state_directory().exists());

    fixture.job.set(&format!("target.allow_loss = ['{loss}']"));
    fixture.job.run_command(&["plan"]).assert_exit_code(0).assert_stdout_contains("is copied without the");
    assert_eq!(list_omitted_kinds(fixture.job.run().assert_exit_code(0)), [loss]);
    assert_eq!(list_omitted_kinds(fixture.job.run().assert_exit_code(0)), [loss]);
}

#[test]
fn unsupported_check_or_default_requires_allow_loss() {
    let check = "CREATE TABLE t (id INT PRIMARY KEY, s CHAR(1), CHECK (s REGEXP '^a')); INSERT INTO t VALUES (1, 'a')";
    let default = "CREATE TABLE t (id INT PRIMARY KEY, u BINARY(16) DEFAULT (UUID_TO_BIN(UUID())))";
    assert_needs_allow_loss(&create_fixture(mysql::mysql84(), mysql::mariadb(), check), "check");
    let limited = create_fixture(mysql::mysql84(), mysql::mariadb(), default);
    assert_needs_allow_loss(&limited.with_target_user("SELECT, INSERT, CREATE, ALTER ON DB.*"), "default");

    let sharded = create_fixture(mysql::mysql84(), mysql::mariadb(), check);
    assert_needs_allow_loss(&sharded.append_toml("[[table]]\nname = 't'\nto = 't{{ row.id }}'"), "check");

    let column_check = "CREATE TABLE t (id INT PRIMARY KEY, s CHAR(9) DEFAULT 'a' CHECK (JSON_EXISTS(s, '$')))";
    assert_needs_allow_loss(&create_fixture(mysql::mariadb(), mysql::mysql84(), column_check), "check");
}

#[test]
fn dropped_column_requires_allow_loss_only_if_its_check_references_another_column() {
    let sql = "CREATE TABLE t (id INT PRIMARY KEY, a INT, b INT, CHECK (a > 0), CHECK (b > id))";
    assert_needs_allow_loss(&MysqlFixture::new(sql).with("table.drop = ['b']"), "check");
    assert_eq!(
        list_omitted_kinds(MysqlFixture::new(sql).with("table.drop = ['a']").job.run().assert_exit_code(0)),
        ["check"]
    );
}

#[test]
fn system_versioned_history_requires_allow_loss() {
    let sql = "CREATE TABLE t (id INT PRIMARY KEY, n INT) WITH SYSTEM VERSIONING; INSERT INTO t VALUES (1, 1); UPDATE t SET n = 2";
    assert_needs_allow_loss(&create_fixture(mysql::mariadb(), mysql::mariadb(), sql), "history");
    assert_needs_allow_loss(
        &MysqlFixture::with_target_schema(sql, "CREATE TABLE t (id INT PRIMARY KEY, n INT)"),
        "history",
    );
}

#[test]
fn encrypted_table_stays_encrypted_or_requires_allow_loss() {
    let keys = Job::new(BINARY, "");
    keys.write("keys", format!("1;{}", "ab".repeat(32)));
    let key_file = format!("--file-key-management-filename={}", keys.path("keys").display());
    let arguments = &["--plugin-load-add=file_key_management", &key_file];
    let server = Server::start(Flavor::MariaDb, &Options { arguments, ..Options::default() });
    let sql = "CREATE TABLE t (id INT PRIMARY KEY) COMMENT 'own' encrypted = yes; INSERT INTO t VALUES (2)";

    // `plain` defines the merged table.
    let merged = create_fixture(&server, &server, sql).with("table.to = 'merged'");
    merged.job.run().assert_totals(done(2));
    assert!(show_create_table(&merged.target, "merged").contains("`ENCRYPTED`"));

    assert_needs_allow_loss(&create_fixture(&server, mysql::mariadb(), sql), "encryption");
    assert_needs_allow_loss(&create_fixture(&server, mysql::mysql84(), sql), "encryption");
    assert_needs_allow_loss(
        &MysqlFixture::on_server(&server, sql, "CREATE TABLE t (id INT PRIMARY KEY)"),
        "encryption",
    );
    let existing_shard = MysqlFixture::on_server(&server, sql, "CREATE TABLE t2 (id INT PRIMARY KEY)");
    assert_needs_allow_loss(&existing_shard.with("table.to = 't{{ row.id }}'"), "encryption");

    let by_default = MysqlFixture::from_databases(server.create_database(), mysql::mariadb().create_database());
    by_default.source.execute("SET GLOBAL innodb_encrypt_tables = ON; CREATE TABLE t (id INT PRIMARY KEY)");
    assert_needs_allow_loss(&by_default, "encryption");
}

#[test]
fn omissions_are_reported_in_plan_summary_and_json() {
    let to_mariadb = create_fixture(
        mysql::mysql84(),
        mysql::mariadb(),
        "CREATE TABLE excluded (id INT PRIMARY KEY);
         CREATE TABLE t (id INT PRIMARY KEY, s CHAR(9) COLLATE utf8mb4_0900_as_cs, KEY by_s (s), KEY folded ((LOWER(s))),
           CONSTRAINT to_excluded FOREIGN KEY (id) REFERENCES excluded (id)) CHARSET latin1",
    );
    let to_mysql = create_fixture(
        mysql::mariadb(),
        mysql::mysql84(),
        "CREATE TABLE t (id INT PRIMARY KEY) PARTITION BY LIST (id) (PARTITION a VALUES IN (1), PARTITION b DEFAULT)",
    );
    let cases = [
        (
            to_mariadb.with("table.exclude = ['excluded']"),
            vec![("collation", "utf8mb4_0900_as_cs"), ("foreign_key", "`to_excluded`"), ("index", "`folded`")],
        ),
        (to_mysql, vec![("partitioning", "PARTITION BY LIST")]),
    ];
    for (fixture, expected) in cases {
        let plan = fixture.job.run_command(&["plan", "--json"]);
        let summary = fixture.job.run_command(&["run"]);
        for (_, text) in &expected {
            plan.assert_exit_code(0).assert_stdout_contains(text);
            summary
                .assert_exit_code(0)
                .assert_stdout_contains("Omitted from the target's tables")
                .assert_stdout_contains(text);
        }
        assert!(!plan.stdout.contains("by_s"), "{plan}");
        assert_eq!(
            list_omitted_kinds(&fixture.job.run_status()),
            Vec::from_iter(expected.iter().map(|(kind, _)| *kind))
        );
    }
}
