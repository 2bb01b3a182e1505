//! Copies of tables that have no unique NOT NULL key.

use crate::support::*;

const KEYLESS_TABLE_SQL: &str =
    "CREATE TABLE t (n INT, s VARCHAR(9)); INSERT INTO t SELECT seq % 7, 'same' FROM seq_1_to_100";

#[test]
fn interrupted_copy_restarts_and_finished_copy_is_not_repeated() {
    let fixture = MysqlFixture::new(KEYLESS_TABLE_SQL).with("source.chunk_rows = 10");
    assert!(fixture.job.run_crashing_at("sent:3").was_killed());
    fixture.job.run_command(&["run", "--limit", "15"]).assert_exit_code(0);
    fixture.job.run().assert_totals(done(100));
    fixture.assert_equal("t");

    fixture.source.execute("DELETE FROM t");
    fixture.job.run().assert_totals(done(100));
    assert_eq!(fixture.target.count_rows("t"), 100);
}

#[test]
fn retry_copies_whole_table_again() {
    let fixture = MysqlFixture::with_target_schema(
        &format!("{KEYLESS_TABLE_SQL}; INSERT INTO t VALUES (1, 'too long')"),
        "CREATE TABLE t (n INT, s VARCHAR(4))",
    );
    fixture.job.run().assert_totals(done(100).failed(1));
    fixture.source.execute("UPDATE t SET s = LEFT(s, 4)");
    assert_eq!(fixture.job.run_command(&["retry", "--json"]).assert_totals(done(101)).parse_json()["complete"], true);
    fixture.assert_equal("t");
}

#[test]
fn foreign_rows_stop_run_and_are_not_deleted() {
    let fixture = MysqlFixture::with_target_schema(
        KEYLESS_TABLE_SQL,
        "CREATE TABLE t (n INT, s TEXT); INSERT INTO t VALUES (1, 'theirs')",
    );
    fixture.job.run().assert_exit_code(1).assert_stderr_contains("no key");

    fixture.target.execute("DELETE FROM t");
    fixture.job.run_command(&["run", "--limit", "15"]).assert_exit_code(0);
    fixture.target.execute("INSERT INTO t VALUES (1, 'theirs')");
    fixture.job.run().assert_exit_code(1).assert_stderr_contains("no key");
    assert_eq!(fixture.target.count_rows("t"), 16);
}

#[test]
fn configured_key_that_is_not_unique_is_rejected() {
    MysqlFixture::new(KEYLESS_TABLE_SQL)
        .with("table.key = ['n']")
        .job
        .run()
        .assert_exit_code(2)
        .assert_stderr_contains("not unique");
}

#[test]
fn restart_preserves_application_row_although_row_count_is_plausible() {
    let source_sql = format!(
        "CREATE TABLE t (n INT, s VARCHAR(9)); INSERT INTO t SELECT seq % 7, 'same' FROM {}",
        generate_series(100)
    );
    for server in [mysql::mariadb(), mysql::mysql84()] {
        for privileges in ["ALL ON DB.*", "SELECT, INSERT, CREATE, DROP ON DB.*"] {
            let fixture = MysqlFixture::on_server(server, &source_sql, "")
                .with("source.chunk_rows = 10")
                .with_target_user(privileges);
            assert!(fixture.job.run_crashing_at("gated:3").was_killed());
            fixture.target.execute("INSERT INTO t VALUES (1, 'theirs')");
            let rows_before = dump_rows(&fixture.target, "t");
            fixture
                .job
                .run()
                .assert_exit_code(1)
                .assert_stderr_contains("no key")
                .assert_stderr_contains("1 of the rows in `t`");
            assert_eq!(dump_rows(&fixture.target, "t"), rows_before);

            fixture.target.execute("DELETE FROM t WHERE s = 'theirs'");
            assert!(fixture.job.run_crashing_at("sent:4").was_killed());
            fixture.job.run().assert_totals(done(100));
            fixture.assert_equal("t");
        }
    }
}

#[test]
fn retry_preserves_rows_inserted_or_updated_by_application() {
    for change in ["DELETE FROM t LIMIT 1; INSERT INTO t VALUES (9, 'app')", "UPDATE t SET s = 'app' LIMIT 1"] {
        let fixture = MysqlFixture::with_target_schema(
            &format!("{KEYLESS_TABLE_SQL}; INSERT INTO t VALUES (1, 'too long')"),
            "CREATE TABLE t (n INT, s VARCHAR(4))",
        );
        fixture.job.run().assert_totals(done(100).failed(1));
        fixture.target.execute(change);
        fixture.job.run_command(&["retry"]).assert_exit_code(1).assert_stderr_contains("no key");
        assert_eq!((fixture.target.count_rows("t"), fixture.target.count_rows("t WHERE s = 'app'")), (100, 1));
    }
}

#[test]
fn restart_truncates_no_shard_if_one_has_application_row() {
    let fixture =
        MysqlFixture::new(KEYLESS_TABLE_SQL).with("table.to = 't{{ row.n | modulo(2) }}'\nsource.chunk_rows = 10");
    fixture.job.run_command(&["run", "--limit", "20"]).assert_exit_code(0);
    fixture.target.execute("UPDATE t1 SET s = 'app' LIMIT 1");
    fixture.job.run().assert_exit_code(1).assert_stderr_contains("`t1`");
    assert_eq!(fixture.target.count_rows("t0") + fixture.target.count_rows("t1"), 20);
    fixture.target.execute("TRUNCATE t1");
    fixture.job.run().assert_totals(done(100));
    assert_eq!(fixture.target.count_rows("t0") + fixture.target.count_rows("t1"), 100);
}

#[test]
fn retry_recognizes_own_rows_after_columns_are_widened() {
    let source_sql = "CREATE TABLE t (d DECIMAL(6,2), at DATETIME(3), s VARCHAR(9) CHARSET sjis, j JSON);
        INSERT INTO t VALUES (1.5, '2020-01-01', '中', '{\"b\": 1, \"a\": 2}'), (1.25, '2020-01-01 00:00:00.5', NULL, NULL)";
    for fixture in MysqlFixture::on_each_server(
        source_sql,
        "CREATE TABLE t (d DECIMAL(5,1), at DATETIME, s VARCHAR(9) CHARSET sjis, j JSON)",
    ) {
        fixture.job.run().assert_totals(done(1).failed(1));
        fixture
            .target
            .execute("ALTER TABLE t MODIFY d DECIMAL(6,2), MODIFY at DATETIME(3), MODIFY s TEXT CHARSET utf8mb4");
        fixture.job.run_command(&["retry", "--json"]).assert_totals(done(2));
        assert_eq!(fixture.target.query_column("SELECT d FROM t ORDER BY d"), ["1.25", "1.50"]);
    }
}
