//! A source table is altered during a run, or between two.

use super::*;

const ACCOUNTS: &str = "CREATE TABLE t (id INT PRIMARY KEY, balance INT, seen DATETIME, unused INT);
    INSERT INTO t WITH RECURSIVE n (id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM n WHERE id < 900)
    SELECT id, 12, '2020-01-01', 0 FROM n";

#[test]
fn source_column_type_change_stops_run_and_alters_no_value() {
    let swap = "CREATE TABLE new LIKE t; ALTER TABLE new MODIFY balance DECIMAL(10,2); INSERT INTO new SELECT * FROM t;
        RENAME TABLE t TO old, new TO t";
    let [mariadb, mysql] = MysqlFixture::on_each_server(ACCOUNTS, "");
    for (fixture, change) in [(mariadb, "ALTER TABLE t MODIFY balance DECIMAL(10,2)"), (mysql, swap)] {
        change_during_run(&fixture.job, 1, || fixture.source.execute(change))
            .assert_exit_code(1)
            .assert_stderr_contains("`balance`");
        assert_eq!(fixture.target.count_rows("t WHERE balance <> 12"), 0);
        fixture.job.run().assert_totals(done(900));
        assert_eq!(fixture.target.count_rows("t WHERE balance = 12"), 900);
    }
}

#[test]
fn source_column_with_increased_precision_is_not_rounded() {
    let fixture = MysqlFixture::new(ACCOUNTS);
    let change = "ALTER TABLE t MODIFY seen DATETIME(6); UPDATE t SET seen = '2021-01-01 00:00:00.7' WHERE id = 900";
    change_during_run(&fixture.job, 1, || fixture.source.execute(change))
        .assert_exit_code(1)
        .assert_stderr_contains("`seen`");
    fixture.job.run().assert_totals(done(899).failed(1));
    assert_eq!(fixture.query_causes("failed"), ["900 would_round"]);
}

#[test]
fn added_source_column_stops_copy_of_all_columns() {
    let fixture = MysqlFixture::new(ACCOUNTS);
    change_during_run(&fixture.job, 1, || fixture.source.execute("ALTER TABLE t ADD tier INT DEFAULT 3"))
        .assert_exit_code(1)
        .assert_stderr_contains("`tier`");
    fixture.job.run().assert_exit_code(2).assert_stderr_contains("`tier`");
}

#[test]
fn changes_to_indexes_and_unread_columns_do_not_stop_run() {
    let fixture =
        MysqlFixture::new(ACCOUNTS).with("table.fields = { id = '{{ row.id }}', balance = '{{ row.balance }}' }");
    let change = "ALTER TABLE t MODIFY unused TEXT, ADD tier INT, ADD KEY (balance), COMMENT 'changed'";
    change_during_run(&fixture.job, 1, || fixture.source.execute(change)).assert_totals(done(900));
}

fn create_mixed_case_job() -> HttpFixture {
    let fixture = HttpFixture::from_sql(
        "CREATE TABLE users (name VARCHAR(20) COLLATE utf8mb4_bin PRIMARY KEY);
         INSERT INTO users SELECT CONCAT(ELT(1 + seq % 4, 'a', 'B', 'c', 'D'), seq) FROM seq_1_to_120",
    );
    fixture.job.unset("table.association");
    fixture.with_lookup().with("source.chunk_rows = 10")
}

const CHANGE_COLLATION: &str = "ALTER TABLE users MODIFY name VARCHAR(20) COLLATE utf8mb4_general_ci";

#[test]
fn key_collation_change_between_runs_is_rejected() {
    let fixture = create_mixed_case_job();
    fixture.job.run_command(&["run", "--limit", "70"]).assert_exit_code(0);
    fixture.db.execute(CHANGE_COLLATION);
    fixture
        .job
        .run()
        .assert_exit_code(2)
        .assert_stderr_contains("utf8mb4_bin")
        .assert_stderr_contains("utf8mb4_general_ci")
        .assert_stderr_contains("--adopt");
    assert_eq!(fixture.api.user_count(), 70);

    fixture.job.run_command(&["reset", "--yes"]).assert_exit_code(0);
    fixture.job.run_command(&["run", "--json", "--adopt"]).assert_totals(done(120));
    fixture.assert_no_duplicates();
}

#[test]
fn key_collation_change_during_run_stops_run() {
    let fixture = create_mixed_case_job();
    fixture.db.execute("INSERT INTO users SELECT CONCAT('e', seq) FROM seq_1_to_800");
    change_during_run(&fixture.job, 1, || fixture.db.execute(CHANGE_COLLATION))
        .assert_exit_code(1)
        .assert_stderr_contains("`name`");
    fixture.assert_no_duplicates();
}

#[test]
fn key_may_be_widened_or_gain_labels_but_not_reorder_them() {
    let fixture = MysqlFixture::with_target_schema(
        "CREATE TABLE t (id INT, kind ENUM('a', 'b'), s VARCHAR(5), PRIMARY KEY (id, kind, s));
         INSERT INTO t SELECT seq, 'b', 'x' FROM seq_1_to_20",
        "",
    );
    fixture.job.run_command(&["run", "--limit", "10"]).assert_exit_code(0);
    fixture.source.execute("ALTER TABLE t MODIFY id BIGINT, MODIFY kind ENUM('a', 'b', 'c'), MODIFY s VARCHAR(50)");
    fixture.job.run().assert_totals(done(20));
    fixture.source.execute("ALTER TABLE t MODIFY kind ENUM('b', 'a', 'c')");
    fixture.job.run().assert_exit_code(2).assert_stderr_contains("`kind`");
}
