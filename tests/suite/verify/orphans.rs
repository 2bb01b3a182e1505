//! Detection of target rows whose parent rows are missing.

use super::*;

const PARENT_CHILD_SQL: &str = "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1), (2);
    CREATE TABLE kid (id INT PRIMARY KEY, p INT, q INT, FOREIGN KEY (p) REFERENCES t (id));
    INSERT INTO kid VALUES (10, 1, 1), (20, 2, 9), (21, 2, NULL), (30, NULL, 2)";

#[test]
fn excluded_parent_fails_run_and_reports_relation() {
    for fixture in MysqlFixture::on_each_server(PARENT_CHILD_SQL, "") {
        let fixture = fixture.with("table.where = 'id = 1'").append_toml("[[table]]\nname = 'kid'");
        fixture
            .job
            .run_command(&["run"])
            .assert_exit_code(4)
            .assert_stdout_contains("2 rows of kid.p have no t.id")
            .assert_stdout_contains("id = 20, p = 2");
        assert_eq!(fixture.job.run().assert_exit_code(4).parse_json()["orphans"], 2);
        assert_eq!(
            run_verify(&fixture.job, &[], 4)["relations"][0]["samples"],
            json!(["id = 20, p = 2", "id = 21, p = 2"])
        );
        fixture.job.unset("table.where");
        assert_eq!(fixture.job.run().assert_exit_code(0).parse_json()["orphans"], 0);
    }
}

#[test]
fn check_covers_undeclared_references_and_shards() {
    let fixture = MysqlFixture::new(PARENT_CHILD_SQL).with("table.to = 't_{{ row.id }}'");
    let fixture = fixture.append_toml("[[table]]\nname = 'kid'\n[[check]]\nchild = 'kid.q'\nparent = 't_*.id'");
    fixture.job.run_command(&["run", "--limit", "1"]).assert_exit_code(0);
    fixture
        .job
        .run_command(&["run"])
        .assert_exit_code(4)
        .assert_stdout_contains("1 row of kid.q has no t_*.id")
        .assert_stdout_contains("id = 20, q = 9");
}

#[test]
fn misspelled_check_is_rejected_before_writing() {
    for (child, expected_message) in [("kids.p", "did you mean `kid`"), ("kid.z", "has no column `z`")] {
        let fixture = MysqlFixture::new(PARENT_CHILD_SQL)
            .append_toml(&format!("[[table]]\nname = 'kid'\n[[check]]\nchild = '{child}'\nparent = 't.id'"));
        fixture.job.run().assert_exit_code(2).assert_stderr_contains(expected_message);
        assert!(!fixture.target.has_table("t"));
    }
}
