//! `verify` with a MySQL target.

use super::*;

fn create_completed_fixture(row_count: usize) -> MysqlFixture {
    let fixture = MysqlFixture::new(&build_table_sql(row_count)).with("source.chunk_rows = 200");
    fixture.job.run().assert_totals(done(row_count));
    fixture
}

#[test]
fn changes_that_cancel_in_checksum_are_detected_without_ledger() {
    let table = "CREATE TABLE t (id INT PRIMARY KEY, s CHAR(1)); INSERT INTO t VALUES";
    for fixture in MysqlFixture::on_each_server(
        &format!("{table} (1,'N'),(2,'N'),(3,'A'),(4,'B')"),
        &format!("{table} (1,'Y'),(2,'Y'),(3,'B'),(4,'A')"),
    ) {
        assert_eq!(get_counts(&run_verify(&fixture.job, &[], 4)), [4, 0, 0, 4]);
        assert!(!fixture.job.state_directory().exists());
        assert_eq!(run_verify(&fixture.job, &["--repair"], 0)["repaired"], 4);
        fixture.assert_equal("t");
        fixture.job.run().assert_totals(done(4));
    }
}

#[test]
fn rows_with_ambiguous_concatenation_are_compared_by_column() {
    let table = "CREATE TABLE t (id INT PRIMARY KEY, a VARCHAR(9), b VARCHAR(9), g BINARY(2), f DOUBLE) COLLATE utf8mb4_general_ci; INSERT INTO t VALUES";
    let source = "(1,'pq','r',NULL,0),(2,'p,q','r',NULL,0),(3,NULL,'r',NULL,0),(4,NULL,'r',NULL,0),(5,'p','r',X'0001',0),(6,'p','r',NULL,0),(7,'',NULL,NULL,0.1)";
    let target = "(1,'p','qr',NULL,0),(2,'p','q,r',NULL,0),(3,'NULL','r',NULL,0),(4,'r',NULL,NULL,0),(5,'p','r',X'0002',0),(6,'P ','r',NULL,0),(7,NULL,NULL,NULL,0.10000000000000002),(99,'x','x',NULL,0)";
    for fixture in MysqlFixture::on_each_server(&format!("{table} {source}"), &format!("{table} {target}")) {
        let expected = ["1 a,b", "2 a,b", "3 a", "4 a,b", "5 g", "6 a", "7 a,f"].map(|row| format!("different {row}"));
        assert_eq!(
            list_differences(&run_verify(&fixture.job, &[], 4)),
            [&expected[..], &["extra 99".to_owned()]].concat()
        );
        assert_eq!(list_differences(&run_verify(&fixture.job, &["--repair"], 4)), ["extra 99"]);
    }
}

#[test]
fn key_with_changed_case_is_different_and_not_extra() {
    let fixture = MysqlFixture::new(
        "CREATE TABLE t (k VARCHAR(9) PRIMARY KEY) COLLATE utf8mb4_general_ci; INSERT INTO t VALUES ('bean'), ('pea')",
    );
    fixture.job.run().assert_totals(done(2));
    fixture.target.execute("UPDATE t SET k = 'Bean' WHERE k = 'bean'; INSERT INTO t VALUES ('corn')");
    assert_eq!(list_differences(&run_verify(&fixture.job, &[], 4)), ["different bean k", "extra corn"]);
    assert_eq!(list_differences(&run_verify(&fixture.job, &["--repair"], 4)), ["extra corn"]);
}

#[test]
fn rows_inserted_after_run_are_missing_until_repaired() {
    let fixture = create_completed_fixture(500);
    fixture.source.execute("INSERT INTO t VALUES (0, 'below'), (501, 'above')");
    assert_eq!(list_differences(&run_verify(&fixture.job, &[], 4)), ["missing 0", "missing 501"]);
    assert_eq!(get_counts(&run_verify(&fixture.job, &["--repair"], 0)), [502, 0, 0, 0]);
    fixture.job.run_status().assert_totals(done(502));
}

#[test]
fn row_in_wrong_shard_is_both_missing_and_extra() {
    let fixture = MysqlFixture::new(&build_table_sql(40)).with("table.to = 't_{{ row.id | modulo(4) }}'");
    fixture.job.run().assert_totals(done(40));
    fixture.target.execute("INSERT INTO t_0 SELECT * FROM t_1 WHERE id = 5; DELETE FROM t_1 WHERE id = 5");
    fixture
        .job
        .run_command(&["verify", "--wait=0"])
        .assert_exit_code(4)
        .assert_stdout_contains("extra: t 5: the row is in `t_0`, but its source row is routed to another table");
    assert_eq!(list_differences(&run_verify(&fixture.job, &["--repair"], 4)), ["extra 5"]);
    assert_eq!(fixture.target.count_rows("t_1 WHERE id = 5"), 1);
}

#[test]
fn merged_and_transformed_tables_are_compared_after_transform() {
    let sql = "CREATE TABLE t (id INT PRIMARY KEY, s TEXT); CREATE TABLE u LIKE t; INSERT INTO t VALUES (1,'a'),(3,'c'); INSERT INTO u VALUES (2,'b')";
    let fixture = MysqlFixture::new(sql)
        .with("table.set.s = '{{ row.s | upper }}'")
        .append_toml("[[table]]\nname = 'u'\nto = 't'");
    fixture.job.run().assert_totals(done(3));
    assert_eq!(get_counts(&run_verify(&fixture.job, &[], 0)), [3, 0, 0, 0]);
    fixture.target.execute("UPDATE t SET s = 'a' WHERE id = 1; INSERT INTO t VALUES (4, 'd')");
    assert_eq!(list_differences(&run_verify(&fixture.job, &[], 4)), ["different 1 s", "extra 4"]);
    assert_eq!(get_counts(&run_verify(&fixture.job, &["--table", "u"], 0)), [1, 0, 0, 0]);
    fixture.job.run_command(&["verify", "--table", "v"]).assert_exit_code(2).assert_stderr_contains("no table `v`");
}

#[test]
fn extra_rows_are_counted_if_target_lacks_source_key() {
    let fixture =
        MysqlFixture::with_target_schema(&build_table_sql(9), "CREATE TABLE t (guid CHAR(36) PRIMARY KEY, s TEXT)");
    let fixture =
        fixture.with("guid_namespace = '${GUID_NAMESPACE}'\ntable.fields = { guid = '{{ guid }}', s = '{{ row.s }}' }");
    fixture.job.run().assert_totals(done(9));
    fixture.target.execute("INSERT INTO t VALUES ('a', ''), ('b', ''); DELETE FROM t WHERE s = 'row 1'");
    assert_eq!(get_counts(&run_verify(&fixture.job, &[], 4)), [9, 1, 2, 0]);
}

#[test]
fn duplicate_row_is_extra_without_unique_index() {
    let fixture = MysqlFixture::with_target_schema(&build_table_sql(5), "CREATE TABLE t (id INT, s TEXT)");
    fixture.job.run().assert_totals(done(5));
    fixture.target.execute("INSERT INTO t VALUES (2, 'row 2'), (NULL, '')");
    assert_eq!(list_differences(&run_verify(&fixture.job, &[], 4)), ["extra", "extra 2"]);
}

#[test]
fn keyless_table_is_compared_as_multiset() {
    let sql = r#"CREATE TABLE t (s VARCHAR(9), j JSON); INSERT INTO t VALUES ('a', '{"b":1,"a":[1.5]}'), ('b', NULL), ('b', NULL), (NULL, NULL)"#;
    let fixture = MysqlFixture::from_databases(mysql::mariadb().create_database(), mysql::mysql84().create_database());
    fixture.source.execute(sql);
    fixture.job.run().assert_totals(done(4));
    assert_eq!(get_counts(&run_verify(&fixture.job, &[], 0)), [4, 0, 0, 0]);
    fixture.target.execute("DELETE FROM t WHERE s = 'b' LIMIT 1; UPDATE t SET s = '' WHERE s IS NULL");
    assert_eq!(get_counts(&run_verify(&fixture.job, &["--repair"], 4)), [4, 2, 1, 0]);
}

#[test]
fn failed_and_kept_records_are_reported_separately() {
    let target = "CREATE TABLE t (id INT PRIMARY KEY, s VARCHAR(5)); INSERT INTO t VALUES (1, 'ours'), (2, 'ours')";
    let fixture = MysqlFixture::with_target_schema(&build_table_sql(10), target).with("target.on_conflict = 'keep'");
    fixture.job.run().assert_totals(done(7).failed(1).skipped(2));
    fixture.target.execute("DELETE FROM t WHERE id = 2");
    let report = run_verify(&fixture.job, &["--repair"], 3);
    assert_eq!((get_counts(&report), list_differences(&report)), ([8, 0, 0, 0], vec!["kept 1 s".to_owned()]));
    assert_eq!([&report["failed"], &report["skipped"], &report["repaired"]], [1, 1, 1]);
    assert_eq!(fixture.target.query_value("SELECT s FROM t WHERE id = 1"), "ours");
    assert_eq!(get_counts(&run_verify(&fixture.job, &["--kept"], 4)), [9, 0, 0, 1]);
    run_verify(&fixture.job, &["--kept", "--repair"], 3);
    assert_eq!(fixture.job.run_status().parse_totals(), done(9).failed(1));
}

#[test]
fn row_modified_by_trigger_stays_different_and_repair_terminates() {
    let trigger = |event| format!("CREATE TRIGGER on_{event} BEFORE {event} ON t FOR EACH ROW SET NEW.s = 'mine'");
    let fixture = MysqlFixture::with_target_schema(&build_table_sql(1), "CREATE TABLE t (id INT PRIMARY KEY, s TEXT)");
    fixture.job.run().assert_totals(done(1));
    fixture.target.execute(&format!("{}; {}; UPDATE t SET s = ''", trigger("INSERT"), trigger("UPDATE")));
    assert_eq!(list_differences(&run_verify(&fixture.job, &["--repair"], 4)), ["different 1 s"]);
}

#[test]
fn dropped_table_is_missing_and_recreated_by_repair() {
    let fixture = create_completed_fixture(300);
    fixture.target.execute("DROP TABLE t");
    assert_eq!(get_counts(&run_verify(&fixture.job, &[], 4)), [300, 300, 0, 0]);
    assert!(!fixture.target.has_table("t"));
    run_verify(&fixture.job, &["--repair"], 0);
    fixture.assert_all_equal();
}

#[test]
fn sampled_verification_reports_coverage() {
    let fixture = create_completed_fixture(2000);
    fixture.target.execute("UPDATE t SET s = ''");
    assert_eq!(get_counts(&run_verify(&fixture.job, &["--sample", "250"], 4)), [250, 0, 0, 250]);
    fixture
        .job
        .run_command(&["verify", "--wait=0", "--sample", "5%"])
        .assert_exit_code(4)
        .assert_stdout_contains("This was a sample: 100 of about");
    fixture.job.run_command(&["verify", "--sample", "0"]).assert_exit_code(2).assert_stderr_contains("such as 1%");
}

#[test]
fn differences_are_exported_as_csv_with_formulas_escaped() {
    let fixture = MysqlFixture::new(
        "CREATE TABLE t (k VARCHAR(9), n INT, s TEXT, PRIMARY KEY (k, n)); INSERT INTO t VALUES ('=1+1', 2, 'a')",
    );
    fixture.job.run().assert_totals(done(1));
    fixture.target.execute("UPDATE t SET s = 'b'");
    run_verify(&fixture.job, &["--output", "found.csv"], 4);
    let header = "source,table,key,key_2,difference,count,columns,message\n";
    assert!(
        fixture.job.read("found.csv").starts_with(&format!("{header},t,'=1+1,2,different,1,s,")),
        "{}",
        fixture.job.read("found.csv")
    );
}

#[test]
fn verify_respects_source_rate_limit_and_reports_interruption() {
    let fixture = create_completed_fixture(300).with("source.max_rows_per_second = 200");
    let started_at = std::time::Instant::now();
    run_verify(&fixture.job, &[], 0);
    assert!(started_at.elapsed() >= millis(1200));
    fixture.job.set("source.max_rows_per_second = 1");
    let mut process = fixture.job.spawn(&["verify"]);
    process.wait_until("status reports a running process", || fixture.job.run_status().parse_json()["running"] == true);
    process.send_signal(Signal::INT);
    process.wait().assert_exit_code(130).assert_stdout_contains("the job is not verified");
}
