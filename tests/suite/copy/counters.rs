//! `AUTO_INCREMENT` counters and MariaDB's sequences.

use crate::support::*;

const TABLE: &str = "CREATE TABLE t (id INT AUTO_INCREMENT PRIMARY KEY, s CHAR(1) NOT NULL DEFAULT '')";
const ROWS: &str = "INSERT INTO t (id) VALUES (1), (2), (47); DELETE FROM t WHERE id = 47";

/// Inserts a row as the application would, and deletes it.
fn get_next_id(database: &Database, table: &str) -> String {
    database.query_value(&format!(
        "INSERT INTO {table} () VALUES (); SELECT MAX(id) FROM {table}; DELETE FROM {table} ORDER BY id DESC LIMIT 1"
    ))
}

#[test]
fn auto_increment_follows_source_after_repair_reset_and_rerun() {
    for fixture in MysqlFixture::on_each_server(&format!("{TABLE}; INSERT INTO t (id) VALUES (1), (2)"), "") {
        fixture.job.run().assert_totals(done(2));
        fixture.source.execute("INSERT INTO t (id) VALUES (3), (4), (5); DELETE FROM t WHERE id > 3");
        fixture.job.run_command(&["verify", "--repair"]).assert_exit_code(0);
        assert_eq!(get_next_id(&fixture.target, "t"), "6");

        fixture.source.execute("ALTER TABLE t AUTO_INCREMENT = 48000");
        fixture.job.run_command(&["reset", "--target", "--yes"]).assert_exit_code(0);
        fixture.job.run().assert_totals(done(3));
        assert_eq!(get_next_id(&fixture.target, "t"), "48000");

        fixture.source.execute("ALTER TABLE t AUTO_INCREMENT = 50000");
        fixture.job.run().assert_totals(done(3));
        assert_eq!(get_next_id(&fixture.target, "t"), "50000");
    }
}

#[test]
fn higher_target_auto_increment_is_not_altered() {
    for fixture in MysqlFixture::on_each_server(&format!("{TABLE}; {ROWS}"), &format!("{TABLE} AUTO_INCREMENT = 900")) {
        // This transaction's metadata lock would block any ALTER.
        let reader = fixture.target.open_session();
        reader.execute("START TRANSACTION; SELECT * FROM t");
        fixture.job.run().assert_totals(done(2));
        assert_eq!(get_next_id(&fixture.target, "t"), "900");
    }
}

#[test]
fn shards_and_merged_table_get_highest_auto_increment() {
    for fixture in MysqlFixture::on_each_server(&format!("{TABLE}; {ROWS}"), &TABLE.replace(" t ", " t0 ")) {
        let fixture = fixture.with("table.to = 't{{ row.id | modulo(2) }}'");
        fixture
            .job
            .run_command(&["plan"])
            .assert_exit_code(0)
            .assert_stdout_contains("counters of the shards of `t` are independent");
        fixture.job.run().assert_totals(done(2));
        assert_eq!([get_next_id(&fixture.target, "t0"), get_next_id(&fixture.target, "t1")], ["48", "48"]);
    }
    let source_sql = format!("{TABLE}; {ROWS}; CREATE TABLE u LIKE t; ALTER TABLE u AUTO_INCREMENT = 70");
    let fixture = MysqlFixture::new(&source_sql).append_toml("[[table]]\nname = 'u'\nto = 't'");
    fixture.job.run().assert_totals(done(2));
    assert_eq!(get_next_id(&fixture.target, "t"), "70");
}

#[test]
fn auto_increment_is_raised_with_minimal_privileges() {
    for fixture in MysqlFixture::on_each_server(&format!("{TABLE}; {ROWS}"), TABLE) {
        let fixture = fixture.with_source_user("SELECT (id) ON DB.t").with_target_user("SELECT, INSERT ON DB.t");
        fixture.job.set("table.key = ['id']\ntable.fields.id = '{{ row.id }}'");
        // MySQL now has the counter in its statistics cache.
        fixture
            .source
            .execute("ANALYZE TABLE t; SHOW TABLE STATUS; INSERT INTO t (id) VALUES (60); DELETE FROM t WHERE id = 60");
        fixture.job.run().assert_totals(done(2));
        assert_eq!((get_next_id(&fixture.target, "t").as_str(), fixture.target.count_rows("t")), ("61", 2));
    }
    let fixture = MysqlFixture::with_target_schema(&format!("{TABLE}; {ROWS}"), &format!("{TABLE} ENGINE MyISAM"));
    fixture
        .with_target_user("SELECT, INSERT ON DB.t")
        .job
        .run()
        .assert_exit_code(1)
        .assert_stderr_contains("GRANT ALTER ON");
}

const SEQUENCES: &str = "
    CREATE SEQUENCE s START WITH 10 INCREMENT BY 5 CACHE 2; CREATE SEQUENCE unused NOCACHE; DO SETVAL(unused, 41);
    CREATE TABLE t (id INT PRIMARY KEY DEFAULT NEXTVAL(s)); INSERT INTO t () VALUES (), ()";

#[test]
fn sequences_are_copied_with_positions_and_referenced_by_defaults() {
    let fixture = MysqlFixture::new(SEQUENCES).with("table.name = '*'");
    fixture.job.run_command(&["plan"]).assert_exit_code(0);
    assert!(fixture.target.query_column("SHOW TABLES").is_empty());
    fixture.job.run().assert_totals(done(2));
    assert!(show_create_table(&fixture.target, "t").contains(&format!("nextval(`{}`.`s`)", fixture.target.name())));
    assert_eq!([get_next_id(&fixture.target, "t"), fixture.target.query_value("SELECT NEXTVAL(unused)")], ["20", "42"]);

    fixture.source.execute("INSERT INTO t () VALUES (), ()");
    fixture.job.run().assert_totals(done(4));
    assert_eq!([get_next_id(&fixture.target, "t"), get_next_id(&fixture.source, "t")], ["30", "30"]);

    let one_table = MysqlFixture::new(SEQUENCES);
    one_table.job.run().assert_totals(done(2));
    assert_eq!(sorted(one_table.target.query_column("SHOW TABLES")), ["s", "t"]);
}

#[test]
fn sequence_default_copied_to_mysql_requires_allow_loss() {
    let fixture = MysqlFixture::from_databases(mysql::mariadb().create_database(), mysql::mysql84().create_database())
        .with("table.name = '*'");
    fixture.source.execute(SEQUENCES);
    fixture
        .job
        .run()
        .assert_exit_code(2)
        .assert_stderr_contains("nextval")
        .assert_stderr_contains("allow_loss = [\"default\"]");
    fixture.job.set("target.allow_loss = ['default']");
    fixture
        .job
        .run()
        .assert_totals(done(2))
        .assert_stderr_contains("sequence `unused`")
        .assert_stdout_contains("\"kind\":\"sequence\"");
}
