//! Triggers in the target, which may alter the rows that are written.

use crate::support::*;

const COLUMNS: &str = "(id INT NOT NULL, made DATETIME, UNIQUE KEY (id))";
const KEYLESS_COLUMNS: &str = "(id INT, made DATETIME)";
const ALTER_EVEN_ROWS: &str =
    "CREATE TRIGGER stamp BEFORE INSERT ON t FOR EACH ROW SET NEW.made = IF(NEW.id % 2, NEW.made, NOW())";

fn create_fixtures(columns: &str, target_sql: &str) -> [MysqlFixture; 2] {
    let rows = format!("INSERT INTO t SELECT seq, '2004-04-04' FROM {}", generate_series(300));
    MysqlFixture::on_each_server(
        &format!("CREATE TABLE t {columns}; {rows}"),
        &format!("CREATE TABLE t {columns}{target_sql}"),
    )
}

#[test]
fn row_modified_by_trigger_fails_and_is_rolled_back() {
    for columns in [COLUMNS, KEYLESS_COLUMNS] {
        // MySQL hides the trigger from the second user.
        for privileges in ["ALL ON DB.*", "SELECT, INSERT, DROP ON DB.*"] {
            for fixture in create_fixtures(columns, &format!("; {ALTER_EVEN_ROWS}")) {
                let fixture = fixture.with_target_user(privileges);
                fixture
                    .job
                    .run()
                    .assert_totals(done(150).failed(150))
                    .assert_stdout_contains("a trigger on `t` altered");
                assert_eq!(
                    (fixture.target.count_rows("t"), fixture.target.count_rows("t WHERE made = '2004-04-04'")),
                    (150, 150)
                );
                fixture.target.execute("DROP TRIGGER stamp");
                fixture.job.run_command(&["retry", "--json"]).assert_totals(done(300));
                fixture.assert_equal("t");
            }
        }
    }
}

#[test]
fn row_with_key_modified_by_trigger_fails() {
    for fixture in
        create_fixtures(COLUMNS, "; CREATE TRIGGER shift BEFORE INSERT ON t FOR EACH ROW SET NEW.id = -NEW.id")
    {
        fixture.job.run().assert_totals(done(0).failed(300)).assert_stdout_contains("altered `id`");
        assert_eq!(fixture.target.count_rows("t"), 0);
    }
}

#[test]
fn row_modified_by_trigger_fails_in_nontransactional_table() {
    for fixture in create_fixtures(COLUMNS, &format!(" ENGINE MyISAM; {ALTER_EVEN_ROWS}")) {
        fixture.job.run().assert_totals(done(150).failed(150)).assert_stdout_contains("cannot roll back");
    }
}

#[test]
fn update_modified_by_trigger_fails() {
    let target_sql = "; INSERT INTO t VALUES (1, '1999-01-01'); CREATE TRIGGER stamp BEFORE UPDATE ON t FOR EACH ROW SET NEW.made = NOW()";
    for fixture in create_fixtures(COLUMNS, target_sql) {
        let fixture = fixture.with("target.on_conflict = 'update'");
        fixture.job.run().assert_totals(done(299).failed(1));
        assert_eq!(fixture.target.query_value("SELECT made FROM t WHERE id = 1"), "1999-01-01 00:00:00");
    }
}

#[test]
fn keyless_table_too_large_to_read_back_is_compared_at_end() {
    let fixture = MysqlFixture::with_target_schema(
        "CREATE TABLE t (n INT); INSERT INTO t SELECT seq FROM seq_1_to_200002",
        "CREATE TABLE t (n INT); CREATE TRIGGER alter_last_row BEFORE INSERT ON t FOR EACH ROW
           SET @row_count = IFNULL(@row_count, 0) + 1, NEW.n = IF(@row_count = 200002, 0, NEW.n)",
    );
    let fixture = fixture.with("source.chunk_rows = 100000\ntarget.concurrency = 1");
    for _ in 0..2 {
        fixture.job.run().assert_exit_code(1).assert_stderr_contains("`t` lacks 1 of the rows that were written to it");
    }
}
