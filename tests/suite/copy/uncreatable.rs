//! Table definitions that `run` cannot create, which `plan` must reject.

use rowferry_test_support::mysql::{Flavor, Options, Server};

use crate::support::*;

fn create_fixture(source: &Server, target: &Server, sql: &str) -> MysqlFixture {
    let fixture = MysqlFixture::from_databases(source.create_database(), target.create_database());
    fixture.source.execute(sql);
    fixture
}

#[track_caller]
fn assert_plan_predicts_failure(fixture: &MysqlFixture, cause: &str) {
    fixture
        .job
        .run_command(&["plan"])
        .assert_exit_code(1)
        .assert_stdout_contains("cannot be created")
        .assert_stdout_contains(cause);
    assert!(fixture.target.query_column("SHOW TABLES").is_empty());
    fixture.job.run().assert_exit_code(1).assert_stderr_contains(cause);
}

#[test]
fn plan_rejects_missing_primary_key_if_target_requires_one() {
    let sql = "CREATE TABLE t (n INT); INSERT INTO t VALUES (1)";
    for (flavor, option) in
        [(Flavor::MySql84, "--sql-require-primary-key=ON"), (Flavor::MariaDb, "--innodb-force-primary-key=ON")]
    {
        let server = Server::start(flavor, &Options { arguments: &[option], ..Options::default() });
        let create = || create_fixture(mysql::mariadb(), &server, sql);
        assert_plan_predicts_failure(&create(), "primary key");
        assert_plan_predicts_failure(&create().with("table.to = 't{{ row.n }}'"), "primary key");
        assert_plan_predicts_failure(
            &create().with_target_user("SELECT, INSERT, CREATE, ALTER ON DB.*"),
            "primary key",
        );
    }
}

#[test]
fn plan_rejects_unsupported_unique_index_or_type() {
    let functional = "CREATE TABLE t (id INT PRIMARY KEY, s CHAR(9), UNIQUE KEY ((LOWER(s))))";
    assert_plan_predicts_failure(&create_fixture(mysql::mysql84(), mysql::mariadb(), functional), "1064");
    // This index is added only after the load.
    let on_text = "CREATE TABLE t (id INT PRIMARY KEY, s TEXT, UNIQUE KEY u (s))";
    assert_plan_predicts_failure(&create_fixture(mysql::mariadb(), mysql::mysql84(), on_text), "1170");
    assert_plan_predicts_failure(
        &MysqlFixture::new(&build_table_sql(1)).with("table.types.s = 'VARCHAR(70000)'"),
        "1074",
    );
}

#[test]
fn plan_accepts_features_unsupported_in_temporary_tables_and_creates_nothing() {
    for server in [mysql::mariadb(), mysql::mysql84()] {
        let sql =
            "CREATE TABLE t (hidden INT DEFAULT 1 INVISIBLE, id INT PRIMARY KEY) PARTITION BY HASH (id) PARTITIONS 2;
                   CREATE TABLE u (id INT PRIMARY KEY, s TEXT, FULLTEXT KEY (s))";
        let fixture = create_fixture(server, server, sql).with("table.name = '*'");
        assert_eq!(
            fixture.job.run_command(&["plan", "--json"]).assert_exit_code(0).parse_json()["problems"],
            json!([])
        );
        assert!(fixture.target.query_column("SHOW TABLES").is_empty());
    }
}

#[test]
fn plan_rejects_association_table_with_oversized_key() {
    let fixture = HttpFixture::new(1).with("table.key = ['a', 'b']");
    fixture.db.execute("ALTER TABLE users ADD a VARCHAR(450) NOT NULL DEFAULT 'a', ADD b VARCHAR(450) NOT NULL DEFAULT 'b', ADD UNIQUE KEY (a(9), b(9))");
    fixture
        .job
        .run_command(&["plan"])
        .assert_exit_code(1)
        .assert_stdout_contains("the association table `user_guid` cannot be created");
    assert!(!fixture.db.has_table("user_guid"));
}
