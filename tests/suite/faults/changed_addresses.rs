//! Records that the target identifies by a column value that has changed. A failed lookup then does not prove absence.

use super::*;

/// The target's only key is the column `s`.
fn create_job_keyed_by_value(row_count: usize) -> MysqlFixture {
    MysqlFixture::with_target_schema(&build_table_sql(row_count), "CREATE TABLE t (s VARCHAR(20) PRIMARY KEY)")
        .with("table.drop = ['id']")
}

fn create_job_with_row_lookup() -> HttpFixture {
    let fixture = HttpFixture::batched(8).with_lookup();
    fixture.job.set("target.lookup.found = '{{ reply.total > 0 and row.note is none }}'");
    fixture
}

#[test]
fn mysql_row_whose_target_key_changed_while_in_doubt_is_unknown() {
    let fixture = create_job_keyed_by_value(5);
    assert!(fixture.job.run_crashing_at("sent:1").was_killed());
    fixture.source.execute("UPDATE t SET s = 'changed' WHERE id = 2");
    fixture.job.run().assert_totals(done(4).unknown(1));
    assert_eq!(fixture.query_causes("unknown"), ["2 not_found"]);
    assert_eq!(fixture.target.count_rows("t"), 5);
}

#[test]
fn record_whose_lookup_value_changed_while_in_doubt_is_unknown() {
    let fixture = create_job_with_row_lookup();
    assert!(fixture.job.run_crashing_at("sent:1").was_killed());
    fixture.db.execute("UPDATE users SET note = 'changed' WHERE id = 2");
    fixture.job.run().assert_totals(done(7).unknown(1));
    fixture.assert_record(2, "unknown", "not_found");
    assert_stored_once(&fixture);
}

#[test]
fn repair_does_not_duplicate_record_whose_lookup_value_changed() {
    let fixture = create_job_with_row_lookup();
    fixture.assert_completes(8);
    fixture.db.execute("UPDATE users SET note = 'changed' WHERE id = 2");
    fixture.job.run_command(&["verify", "--repair", "--wait=0"]);
    fixture.assert_record(2, "unknown", "not_found");
    assert_stored_once(&fixture);
}

#[test]
fn repair_writes_missing_row_only_if_target_has_no_extra_row() {
    let fixture = create_job_keyed_by_value(5);
    fixture.job.run().assert_totals(done(5));
    fixture.target.execute("DELETE FROM t WHERE s = 'row 1'");
    fixture.job.run_command(&["verify", "--repair", "--wait=0"]).assert_exit_code(0);
    fixture.source.execute("UPDATE t SET s = 'changed' WHERE id = 2");
    fixture.job.run_command(&["verify", "--repair", "--wait=0"]).assert_exit_code(4);
    assert_eq!(fixture.target.count_rows("t"), 5);
}

#[test]
fn unrelated_delete_does_not_duplicate_row_whose_target_key_changed() {
    let fixture = create_job_keyed_by_value(50);
    fixture.job.run().assert_totals(done(50));
    fixture.source.execute("UPDATE t SET s = 'changed' WHERE id = 2; DELETE FROM t WHERE id = 9");
    fixture.target.execute("DELETE FROM t WHERE s = 'row 9'");
    fixture.job.run().assert_totals(done(49).unknown(1));
    assert_eq!(fixture.target.count_rows("t"), 49);
}
