//! Target tables that also contain rows not written by the job.

use super::*;

const SEEDED: &str =
    "CREATE TABLE t (id INT PRIMARY KEY, s VARCHAR(20)); INSERT INTO t VALUES (-1, 'seed'), (-2, 'seed')";

#[test]
fn rows_outside_target_where_are_neither_extra_nor_deleted() {
    let fixture =
        MysqlFixture::with_target_schema(&build_table_sql(20), SEEDED).with("table.target_where = 'id > 0 -- ours'");
    for _ in 0..2 {
        fixture.job.run_command(&["reset", "--target", "--yes"]).assert_exit_code(0);
        assert_eq!(fixture.target.query_column("SELECT s FROM t"), ["seed", "seed"]);
        fixture.job.run().assert_totals(done(20));
        fixture.job.run_command(&["verify", "--wait", "0"]).assert_exit_code(0);
    }
    fixture.target.execute("INSERT INTO t VALUES (99, 'stray')");
    fixture.job.run_command(&["verify", "--wait", "0"]).assert_exit_code(4).assert_stdout_contains("extra: t 99");
}

#[test]
fn invalid_target_where_is_rejected() {
    for condition in ["legacy_id IS NOT NULL", "TRUE); DELETE FROM t; SELECT (1"] {
        let fixture = MysqlFixture::with_target_schema(&build_table_sql(3), SEEDED)
            .with(&format!("table.target_where = '{condition}'"));
        fixture.job.run().assert_exit_code(2).assert_stderr_contains("target_where");
        fixture.job.run_command(&["reset", "--target", "--yes"]).assert_exit_code(2);
        assert_eq!(fixture.target.count_rows("t"), 2);
    }
}

#[test]
fn rows_of_another_job_outside_where_are_not_extra() {
    let sql = "CREATE TABLE t (id INT PRIMARY KEY, tenant INT); INSERT INTO t SELECT seq, 1 + seq % 2 FROM seq_1_to_40";
    // With and without the source key in the target.
    for fields in ["", "table.fields = { id = '{{ row.id + 100 }}', tenant = '{{ row.tenant }}' }"] {
        let fixture = MysqlFixture::with_target_schema(sql, "CREATE TABLE t (id INT PRIMARY KEY, tenant INT)")
            .with(&format!("table.where = 'tenant = 1'\n{fields}"));
        let other_job = Job::new(BINARY, &fixture.job.read("job.toml").replace("tenant = 1", "tenant = 2"));
        fixture.job.run().assert_totals(done(20));
        other_job.run().assert_totals(done(20));
        fixture.job.run_command(&["verify", "--wait", "0"]).assert_exit_code(0);

        fixture.source.execute("UPDATE t SET tenant = 3 WHERE id = 2; DELETE FROM t WHERE id = 4");
        assert_eq!(
            fixture.job.run_command(&["verify", "--json", "--wait", "0"]).assert_exit_code(4).parse_json()["extra"],
            2
        );
    }
}

#[test]
fn rows_that_overwrite_each_other_fail_and_report_collision() {
    // With different values, with equal values, and with keys that are equal only under the collation.
    for copied in ["id, 'other'", "id, s", "UPPER(id), s"] {
        let fixture = MysqlFixture::new(&format!(
            "CREATE TABLE t (id VARCHAR(9) PRIMARY KEY, s VARCHAR(20)); INSERT INTO t SELECT CONCAT('k', seq), 'row' FROM seq_1_to_150;
             CREATE TABLE u LIKE t; INSERT INTO u SELECT {copied} FROM t LIMIT 100"
        ))
        .with("target.on_conflict = 'update'")
        .append_toml("[[table]]\nname = 'u'\nto = 't'");
        for _ in 0..2 {
            fixture.job.run().assert_totals(done(150).failed(100)).assert_stdout_contains("collides with a record of");
        }
        assert_eq!(fixture.target.count_rows("t"), 150);
    }
}

#[test]
fn items_that_overwrite_each_other_fail_and_report_collision() {
    let fixture = DynamoDbFixture::with_rows(40).with_update_on_conflict();
    fixture.db.execute("CREATE TABLE u LIKE t; INSERT INTO u SELECT id, 'other' FROM t WHERE id > 10");
    fixture.job.write(
        "job.toml",
        format!("{}\n[[table]]\nname = 'u'\nto = '{}'", fixture.job.read("job.toml"), fixture.table.name),
    );
    fixture.job.run().assert_totals(done(40).failed(30)).assert_stdout_contains("collides with a record of");
}

#[test]
fn reset_rejects_target_view_before_truncating_any_table() {
    let fixture =
        MysqlFixture::new(&format!("{}; CREATE TABLE a LIKE t; INSERT INTO a SELECT * FROM t", build_table_sql(10)))
            .with("table.target_where = 'id > 0'")
            .append_toml("[[table]]\nname = 'a'");
    fixture.target.execute(&format!("CREATE VIEW t AS SELECT * FROM {}.t", fixture.source.name()));
    fixture.job.run();
    fixture.job.run_command(&["reset", "--target", "--yes"]).assert_exit_code(2).assert_stderr_contains("it is a view");
    assert_eq!(fixture.source.count_rows("t"), 10);
    assert_eq!(fixture.target.count_rows("a"), 10);
}

#[test]
fn reset_rejects_association_view() {
    let fixture = MysqlFixture::new(&build_table_sql(10))
        .with("guid_namespace = '${GUID_NAMESPACE}'\ntable.association = 't_guid'");
    fixture.job.run().assert_totals(done(10));
    fixture.source.execute("RENAME TABLE t_guid TO base; CREATE VIEW t_guid AS SELECT * FROM base");
    fixture.job.run_command(&["reset", "--target", "--yes"]).assert_exit_code(2).assert_stderr_contains("it is a view");
    assert_eq!(fixture.source.count_rows("base"), 10);
    assert_eq!(fixture.target.count_rows("t"), 10);
}

#[test]
fn keyless_restart_rejects_target_view() {
    let fixture = MysqlFixture::with_target_schema(
        "CREATE TABLE t (n INT); INSERT INTO t SELECT seq FROM seq_1_to_10",
        "CREATE TABLE base (n INT); CREATE VIEW t AS SELECT * FROM base",
    );
    fixture.job.run().assert_totals(done(10));
    fixture.target.execute("DELETE FROM base LIMIT 3");
    fixture.job.run().assert_exit_code(1).assert_stderr_contains("it is a view");
    assert_eq!(fixture.target.count_rows("base"), 7);
}

#[test]
fn source_keys_that_are_equal_in_the_target_key_fail_as_conflicts() {
    for (second_row, target_columns) in [
        ("'ABC', 2", "k VARCHAR(9) COLLATE utf8mb4_general_ci PRIMARY KEY, v INT"),
        ("'ABC', 1", "k VARCHAR(9) COLLATE utf8mb4_general_ci PRIMARY KEY, v INT"),
        ("'abc ', 2", "k VARCHAR(9) COLLATE utf8mb4_bin PRIMARY KEY, v INT"),
        ("'abcd', 2", "k VARCHAR(9) COLLATE utf8mb4_nopad_bin, v INT, PRIMARY KEY (k(3))"),
        ("'def', 1", "k VARCHAR(9) COLLATE utf8mb4_nopad_bin, v INT PRIMARY KEY"),
    ] {
        for on_conflict in ["update", "fail"] {
            let source_sql = format!(
                "CREATE TABLE t (k VARCHAR(9) COLLATE utf8mb4_nopad_bin PRIMARY KEY, v INT);
                 INSERT INTO t VALUES ('abc', 1), ({second_row}), ('xyz', 3)"
            );
            let fixture = MysqlFixture::with_target_schema(&source_sql, &format!("CREATE TABLE t ({target_columns})"))
                .with(&format!("target.on_conflict = '{on_conflict}'"));
            for _ in 0..2 {
                fixture.job.run().assert_totals(done(2).failed(1));
            }
            assert!(fixture.query_causes("failed")[0].ends_with(" conflict"));
            assert_eq!(fixture.target.count_rows("t"), 2);
        }
    }
}
