//! Servers whose global settings are not the defaults.

use mysql::{Flavor, Options, Server};

use crate::support::*;

fn start_server(flavor: Flavor, arguments: &[&str]) -> Server {
    Server::start(flavor, &Options { arguments, ..Options::default() })
}

#[test]
fn target_with_lower_case_table_names_is_loaded_indexed_and_checked() {
    let server = start_server(Flavor::MariaDb, &["--lower-case-table-names=1"]);
    let fixture = MysqlFixture::from_databases(mysql::mariadb().create_database(), server.create_database())
        .with("table.to = 'T_{{ row.land }}'");
    let fixture = fixture.append_toml("[[table]]\nname = '*s'\n[[check]]\nchild = 'T_*.id'\nparent = 'Users.id'");
    fixture.source.execute(
        "CREATE TABLE t (id INT PRIMARY KEY, land CHAR(2)); INSERT INTO t VALUES (1, 'FR'), (2, 'fr');
         CREATE TABLE Users (id INT PRIMARY KEY); INSERT INTO Users VALUES (1), (2); SET foreign_key_checks = 0;
         CREATE TABLE Orders (id INT PRIMARY KEY, u INT, FOREIGN KEY (u) REFERENCES Users (id)); INSERT INTO Orders VALUES (1, 7)",
    );
    assert_eq!(fixture.job.run().assert_exit_code(4).parse_json()["orphans"], 1);
    assert!(!show_create_table(&fixture.target, "orders").contains("rowferry"));
    fixture.source.execute("UPDATE Orders SET u = 1");
    fixture.job.run_command(&["verify", "--repair"]).assert_exit_code(0);

    let self_copy = MysqlFixture::on_server(&server, &build_table_sql(1), "").with("table.to = 'T'");
    self_copy.job.set(&format!("target.url = '{}'", self_copy.source.url()));
    self_copy.job.run().assert_exit_code(2).assert_stderr_contains("onto itself");
}

#[test]
fn global_isolation_level_and_completion_type_are_overridden() {
    for flavor in [Flavor::MariaDb, Flavor::MySql84] {
        let server = start_server(flavor, &["--transaction-isolation=READ-UNCOMMITTED", "--completion-type=RELEASE"]);
        let fixture = MysqlFixture::on_server(&server, "CREATE TABLE t (n INT); INSERT INTO t VALUES (1), (2)", "");
        fixture.source.execute("START TRANSACTION; INSERT INTO t VALUES (3)");
        fixture.job.run().assert_totals(done(2));
    }
}

#[test]
fn statement_time_limit_does_not_abort_keyless_scan() {
    for (flavor, limit) in [(Flavor::MariaDb, "max_statement_time = 1"), (Flavor::MySql84, "max_execution_time = 1000")]
    {
        let server = start_server(flavor, &[]);
        let sql = format!("CREATE TABLE t (n INT); INSERT INTO t VALUES (1), (2); SET GLOBAL {limit}");
        MysqlFixture::on_server(&server, &sql, "")
            .with("table.where = 'SLEEP(n - 0.9) = 0'")
            .job
            .run()
            .assert_totals(done(2));
    }
}

#[test]
fn table_names_that_differ_in_case_are_merged_and_checked_as_one() {
    let server = start_server(Flavor::MariaDb, &["--lower-case-table-names=1"]);
    let fixture = MysqlFixture::from_databases(mysql::mariadb().create_database(), server.create_database())
        .with("table.to = 'People'");
    let fixture = fixture.append_toml("[[table]]\nname = 'u'\nto = 'people'\n[[table]]\nname = 'parents'");
    fixture.source.execute(
        "CREATE TABLE parents (id INT PRIMARY KEY); INSERT INTO parents VALUES (1); SET foreign_key_checks = 0;
         CREATE TABLE t (id INT PRIMARY KEY, p INT, FOREIGN KEY (p) REFERENCES parents (id));
         CREATE TABLE u (id INT PRIMARY KEY, p INT, FOREIGN KEY (p) REFERENCES parents (id));
         INSERT INTO t VALUES (1, 1), (2, 7); INSERT INTO u VALUES (3, 1)",
    );
    assert_eq!(fixture.job.run().assert_exit_code(4).parse_json()["orphans"], 1);
    fixture.source.execute("UPDATE t SET p = 1");
    fixture.job.run_command(&["verify", "--repair"]).assert_exit_code(0);
    fixture.target.execute("INSERT INTO people VALUES (4, 1)");
    assert_eq!(fixture.job.run_command(&["verify", "--json"]).assert_exit_code(4).parse_json()["extra"], 1);
}

#[test]
fn copy_succeeds_with_small_packet_limit_and_instant_alter_algorithm() {
    let server = start_server(Flavor::MariaDb, &["--max-allowed-packet=64K", "--alter-algorithm=INSTANT"]);
    let fixture = MysqlFixture::from_databases(mysql::mariadb().create_database(), server.create_database());
    fixture.source.execute(
        "CREATE TABLE t (id VARCHAR(200) PRIMARY KEY, n INT, KEY by_n (n));
         INSERT INTO t SELECT REPEAT(MD5(seq), 6), seq FROM seq_1_to_5000",
    );
    fixture.job.run().assert_totals(done(5000));
    assert!(show_create_table(&fixture.target, "t").contains("by_n"));
    fixture.job.run_command(&["verify"]).assert_exit_code(0);

    // An `IN` list of these keys exceeds the packet limit.
    fixture.target.execute("UPDATE t SET n = 0 WHERE n % 2");
    fixture
        .job
        .run_command(&["verify", "--repair"])
        .assert_exit_code(1)
        .assert_stderr_contains("over its max_allowed_packet");
    fixture.target.execute("SET GLOBAL max_allowed_packet = 1 << 20");
    fixture.job.run_command(&["verify", "--repair"]).assert_exit_code(0);
}

#[test]
fn job_sql_over_source_packet_limit_is_rejected_immediately() {
    let server = start_server(Flavor::MariaDb, &["--max-allowed-packet=64K"]);
    let long_condition = format!("id IN ({}0)", "1,".repeat(40_000));
    for setting in ["where", "select.is_listed"] {
        let fixture = MysqlFixture::on_server(&server, &build_table_sql(1), "")
            .with(&format!("table.{setting} = '{long_condition}'"));
        fixture.job.run().assert_exit_code(2).assert_stderr_contains("over its max_allowed_packet");
    }
}
