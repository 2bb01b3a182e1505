//! Source users whose privileges hide part of the schema.

use crate::support::*;

const SOURCE: &str = "CREATE TABLE t (id INT PRIMARY KEY, email CHAR(9), secret INT); INSERT INTO t VALUES (1, 'a', 7)";
const FIELDS: &str = "table.key = ['id']\ntable.fields = { id = '{{ row.id }}', email = '{{ row.email }}' }";

#[track_caller]
fn assert_rejected(fixture: &MysqlFixture) {
    fixture.job.run_command(&["plan"]).assert_exit_code(2).assert_stdout_contains("GRANT SELECT ON");
    for command in ["run", "verify"] {
        fixture
            .job
            .run_command(&[command])
            .assert_exit_code(2)
            .assert_stderr_contains("single columns of `t`")
            .assert_stderr_contains("GRANT SELECT ON");
    }
}

#[test]
fn column_privileges_require_fields_and_existing_target_table() {
    for fixture in MysqlFixture::on_each_server(SOURCE, "") {
        let fixture = fixture.with_source_user("SELECT (id, email) ON DB.t").with("table.name = '*'");
        assert_rejected(&fixture);
        fixture.job.set(FIELDS);
        assert_rejected(&fixture);
        assert!(fixture.target.query_column("SHOW TABLES").is_empty());

        fixture.target.execute("CREATE TABLE t (id INT PRIMARY KEY, email CHAR(9), secret INT)");
        fixture.job.run().assert_totals(done(1));
        assert_eq!(fixture.target.query_rows("SELECT id, email FROM t"), [["1", "a"]]);
        fixture.job.unset("table.fields");
        assert_rejected(&fixture);
    }
}

#[test]
fn column_privileges_are_detected_with_table_privilege_and_on_view() {
    let view = "CREATE TABLE base (id INT PRIMARY KEY, email CHAR(9), secret INT); CREATE VIEW t AS SELECT * FROM base";
    for (sql, other_privilege) in [(SOURCE, ", DELETE"), (SOURCE, ", INSERT"), (view, "")] {
        for fixture in MysqlFixture::on_each_server(sql, "") {
            assert_rejected(
                &fixture
                    .with_source_user(&format!("SELECT (id, email){other_privilege} ON DB.t"))
                    .with("table.key = ['id']"),
            );
        }
    }
}

#[test]
fn hidden_objects_are_reported_with_required_grant() {
    let objects =
        "CREATE TRIGGER stamp BEFORE INSERT ON t FOR EACH ROW SET NEW.secret = 1; CREATE PROCEDURE report () DO 0;
                   CREATE EVENT nightly ON SCHEDULE EVERY 1 DAY DISABLE DO DO 0";
    for fixture in MysqlFixture::on_each_server(&format!("{SOURCE}; {objects}"), "") {
        let fixture = fixture.with_source_user("SELECT ON DB.*").with("table.name = '*'");
        let name = fixture.source.name();
        let grant = format!("GRANT TRIGGER, EXECUTE, EVENT ON `{name}`.* TO '{name}'@'%'");
        fixture.job.run_command(&["plan"]).assert_exit_code(0).assert_stdout_contains(&grant);
        fixture
            .job
            .run()
            .assert_totals(done(1))
            .assert_stderr_contains("triggers, routines, events cannot be listed")
            .assert_stderr_contains(&grant);

        fixture.source.execute(&grant);
        let output = fixture.job.run();
        output
            .assert_stderr_contains("trigger `stamp`")
            .assert_stderr_contains("procedure `report`")
            .assert_stderr_contains("event `nightly`");
        assert!(!output.stderr.contains("cannot be listed"), "{output}");
    }
}
