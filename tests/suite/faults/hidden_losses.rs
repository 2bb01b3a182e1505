//! Lost records that the target's row count does not reveal, and changes that must not be treated as losses.

use super::*;

const OLD_ROWS: &str =
    "CREATE TABLE t (id INT PRIMARY KEY, s VARCHAR(20)); INSERT INTO t SELECT seq, 'old' FROM seq_1_to_300";

#[test]
fn lost_records_with_reused_ids_are_unknown() {
    let fixture = MysqlFixture::new(&build_table_sql(300).replace("PRIMARY KEY", "AUTO_INCREMENT PRIMARY KEY"));
    fixture.job.run().assert_totals(done(300));
    fixture.source.execute("UPDATE t SET s = 'changed' WHERE id = 7");
    fixture.target.execute("DELETE FROM t WHERE id > 200; INSERT INTO t SELECT seq, 'theirs' FROM seq_201_to_230");
    fixture.job.run().assert_totals(done(270).unknown(30));
    assert_eq!(fixture.target.count_rows("t WHERE s = 'theirs'"), 30);
    assert_eq!(fixture.target.count_rows("t"), 300);
}

#[test]
fn updates_reverted_by_restore_between_runs_are_written_again() {
    let fixture =
        MysqlFixture::with_target_schema(&build_table_sql(300), OLD_ROWS).with("target.on_conflict = 'update'");
    fixture.job.run_command(&["run", "--limit", "100"]).assert_exit_code(0);
    fixture.target.execute("UPDATE t SET s = 'old'");
    fixture.job.run().assert_totals(done(300));
    assert_eq!(dump_rows(&fixture.target, "t"), dump_rows(&fixture.source, "t"));
}

#[test]
fn edited_rows_are_not_treated_as_lost_with_on_conflict_update() {
    for target_sql in ["DO 0", OLD_ROWS] {
        let fixture =
            MysqlFixture::with_target_schema(&build_table_sql(900), target_sql).with("target.on_conflict = 'update'");
        let output = change_during_run(&fixture.job, 20, || {
            fixture.source.execute("UPDATE t SET s = 'changed' WHERE id = 15");
            fixture.target.execute("UPDATE t SET s = 'edited' WHERE id <= 10; INSERT INTO t VALUES (-1, 'theirs')");
        });
        output.assert_totals(done(900));
        assert_eq!(fixture.target.count_rows("t WHERE s = 'edited'"), 10);
    }
}

#[test]
fn lost_rows_skipped_by_on_conflict_keep_are_delivered() {
    let fixture = MysqlFixture::with_target_schema(&build_table_sql(400), OLD_ROWS).with("target.on_conflict = 'keep'");
    fixture.job.run().assert_totals(done(100).skipped(300));
    fixture.target.execute("TRUNCATE t");
    fixture.job.run().assert_totals(done(400));
    assert_eq!(dump_rows(&fixture.target, "t"), dump_rows(&fixture.source, "t"));
}

#[test]
fn foreign_row_does_not_hide_key_collision() {
    let sql = format!("{}; CREATE TABLE u LIKE t; INSERT INTO u VALUES (5, 'other')", build_table_sql(900));
    let fixture =
        MysqlFixture::new(&sql).with("target.on_conflict = 'update'").append_toml("[[table]]\nname = 'u'\nto = 't'");
    let output = change_during_run(&fixture.job, 20, || fixture.target.execute("INSERT INTO t VALUES (-1, 'theirs')"));
    output.assert_totals(done(900).failed(1));
}

#[test]
fn keyless_table_is_copied_again_if_source_has_grown() {
    let fixture = MysqlFixture::new("CREATE TABLE t (n INT)");
    for row_count in [0, 10, 20] {
        fixture.job.run().assert_totals(done(row_count));
        fixture.assert_all_equal();
        fixture.source.execute("INSERT INTO t SELECT seq FROM seq_1_to_10");
    }
}

#[test]
fn keyless_table_changed_in_source_and_target_is_not_treated_as_loss() {
    let fixture = MysqlFixture::new("CREATE TABLE t (n INT); INSERT INTO t SELECT seq FROM seq_1_to_100");
    fixture.job.run().assert_totals(done(100));
    for database in [&fixture.source, &fixture.target] {
        database.execute("DELETE FROM t WHERE n <= 10; INSERT INTO t VALUES (-1)");
    }
    fixture.job.run().assert_totals(done(100));
    fixture.target.execute("INSERT INTO t SELECT -seq FROM seq_2_to_50");
    fixture.job.run().assert_totals(done(100));
    fixture.target.execute("DELETE FROM t WHERE n > 80");
    fixture.job.run().assert_exit_code(1);
    assert_eq!(fixture.target.count_rows("t WHERE n < 0"), 50);
}

#[test]
fn lookup_that_misses_stored_records_stops_run_after_one_resend() {
    let fixture = HttpFixture::batched(200).with_lookup();
    let hidden_guids = Vec::from_iter((101..=200).map(|id| derive_guid(&format!("users/{id}"))));
    let empty_result = Response::json(200, &json!({"total": 0, "users": []}));
    fixture.api.inject_lookup_faults(move |guid| hidden_guids.contains(&guid.to_owned()).then(|| empty_result.clone()));
    for _ in 0..2 {
        fixture.job.run().assert_exit_code(1).assert_stderr_contains("although it was delivered again");
        let mut guids = sorted(fixture.api.users().into_iter().map(|user| user.guid));
        let duplicate_count = guids.chunk_by(|a, b| a == b).filter(|copies| copies.len() > 1).count();
        guids.dedup();
        assert_eq!((guids.len(), duplicate_count), (200, 1));
    }
}
