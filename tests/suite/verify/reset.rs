//! `reset --target`.

use super::*;

#[test]
fn reset_truncates_only_tables_written_by_job() {
    let fixture = MysqlFixture::with_target_schema(
        include_str!("../../cases/shop.sql"),
        "CREATE TABLE mine (id INT); INSERT INTO mine VALUES (1)",
    );
    let fixture = fixture.with("table.name = '*'");
    fixture.job.run().assert_exit_code(0);
    fixture
        .job
        .run_command(&["reset", "--target"])
        .assert_exit_code(2)
        .assert_stderr_contains("staff in ")
        .assert_stderr_contains("with 3 rows")
        .assert_stderr_contains("add --yes");
    run_verify(&fixture.job, &[], 0);
    fixture.job.run_command(&["reset", "--target", "--yes"]).assert_exit_code(0).assert_stdout_contains("Emptied:");
    assert_eq!(
        [fixture.target.count_rows("staff"), fixture.target.count_rows("visit"), fixture.target.count_rows("mine")],
        [0, 0, 1]
    );
    fixture.job.run().assert_exit_code(0);
    fixture.target.execute("DROP TABLE mine");
    fixture.assert_all_equal();
}

#[test]
fn reset_finds_shards_in_ledger() {
    let fixture = MysqlFixture::with_target_schema(
        &build_table_sql(6),
        "CREATE TABLE t_archive (id INT); INSERT INTO t_archive VALUES (1)",
    );
    let fixture = fixture.with("table.to = 't_{{ row.id | modulo(2) }}'");
    fixture.job.run().assert_totals(done(6));
    let emptied = fixture.job.run_command(&["reset", "--target", "--yes", "--json"]).assert_exit_code(0).parse_json();
    assert_eq!(emptied["emptied"], json!([{ "table": "t_0", "rows": 3 }, { "table": "t_1", "rows": 3 }]));
    assert_eq!(fixture.target.count_rows("t_archive"), 1);
}

#[test]
fn deferred_indexes_are_created_after_reset() {
    for options in [&["reset", "--yes"][..], &["reset", "--yes", "--target"]] {
        let fixture = MysqlFixture::new(&format!("{}; ALTER TABLE t COMMENT 'ours'", build_table_sql(20)));
        fixture.job.run_command(&["run", "--limit", "5"]).assert_exit_code(0);
        fixture.job.run_command(options).assert_exit_code(0);
        fixture.job.run().assert_totals(done(20));
        fixture.assert_all_equal();
        assert_eq!(
            fixture
                .target
                .query_value("SELECT table_comment FROM information_schema.tables WHERE table_schema = DATABASE()"),
            "ours"
        );
    }
}

#[test]
fn reset_rejects_target_that_differs_from_ledger() {
    let fixture = MysqlFixture::new(&build_table_sql(3));
    let production = mysql::mariadb().create_database();
    fixture.job.run().assert_totals(done(3));
    production.execute(&build_table_sql(5));
    fixture.job.set(&format!("target.url = '{}'", production.url()));
    fixture
        .job
        .run_command(&["reset", "--target", "--yes"])
        .assert_exit_code(2)
        .assert_stderr_contains("in the ledger");
    assert_eq!(production.count_rows("t"), 5);
}

#[test]
fn reset_of_http_job_truncates_association_table_with_warning() {
    let fixture = HttpFixture::new(3);
    fixture.assert_completes(3);
    fixture
        .job
        .run_command(&["reset", "--target", "--yes"])
        .assert_exit_code(0)
        .assert_stderr_contains("empty the target yourself");
    assert_eq!([fixture.db.count_rows("user_guid"), fixture.db.count_rows("users")], [0, 3]);
}
