//! Generated columns, which are not written but must have the same values in the target.

use crate::support::*;

fn build_create_sql(expression: &str) -> String {
    format!("CREATE TABLE t (id INT PRIMARY KEY, n INT, g INT AS ({expression}) STORED, h INT AS (g + 1))")
}

fn build_populated_sql(expression: &str) -> String {
    format!("{}; INSERT INTO t (id, n) VALUES (1, 0), (2, 5), (3, 0)", build_create_sql(expression))
}

#[test]
fn different_generated_value_fails_row_until_column_is_dropped_from_job() {
    for fixture in MysqlFixture::on_each_server(&build_populated_sql("n * 2"), &build_create_sql("n * 3")) {
        fixture.job.run().assert_totals(done(2).failed(1));
        assert_eq!(fixture.query_causes("failed"), ["2 bad_value"]);
        assert_eq!(fixture.target.query_column("SELECT id FROM t ORDER BY id"), ["1", "3"]);
        fixture.job.set("table.drop = ['g', 'h']");
        fixture.job.run_command(&["retry"]).assert_exit_code(0);
        assert_eq!(fixture.target.query_value("SELECT g FROM t WHERE id = 2"), "15");
    }
}

#[test]
fn stored_date_generated_in_another_time_zone_is_not_changed() {
    let sql = "SET time_zone = '+08:00'; CREATE TABLE t (id INT PRIMARY KEY, at TIMESTAMP NULL, day DATE AS (DATE(at)) STORED);
               INSERT INTO t (id, at) VALUES (1, '2020-01-01 03:00'), (2, '2020-01-01 13:00')";
    for fixture in MysqlFixture::on_each_server(sql, "") {
        fixture.job.run().assert_totals(done(1).failed(1));
        fixture.target.execute("ALTER TABLE t MODIFY day DATE");
        fixture.job.run_command(&["retry"]).assert_exit_code(0);
        fixture.assert_equal("t");
    }
}

#[test]
fn verify_compares_generated_columns() {
    for fixture in MysqlFixture::on_each_server(&build_populated_sql("n * 2"), "") {
        fixture.job.run().assert_totals(done(3));
        fixture.job.run_command(&["verify"]).assert_exit_code(0);
        fixture.target.execute("ALTER TABLE t MODIFY g INT AS (n * 3) STORED");
        fixture.job.run_command(&["verify"]).assert_exit_code(4).assert_stdout_contains("differs in g, h");
        fixture.job.run_command(&["verify", "--repair"]).assert_exit_code(4);
    }
}

#[test]
fn generated_column_with_transformed_or_random_input_is_not_compared() {
    let transformed = MysqlFixture::new(&build_populated_sql("n * 2")).with("table.set.n = '{{ row.n + 1 }}'");
    let random = MysqlFixture::new(
        "CREATE TABLE t (id INT PRIMARY KEY, g DOUBLE AS (RAND()), h DOUBLE AS (g + 1)); INSERT INTO t (id) VALUES (1), (2), (3)",
    );
    for fixture in [transformed, random] {
        fixture.job.run().assert_totals(done(3));
        fixture.job.run_command(&["verify"]).assert_exit_code(0);
    }
}

#[test]
fn generated_column_works_as_key() {
    let sql = "CREATE TABLE t (n INT NOT NULL, s CHAR(1), g INT AS (n + 1) STORED PRIMARY KEY); INSERT INTO t (n, s) VALUES (1, 'a'), (2, 'b'), (3, 'c')";
    for server in [mysql::mysql84(), mysql::mariadb()] {
        let fixture = MysqlFixture::from_databases(mysql::mysql84().create_database(), server.create_database())
            .with("source.chunk_rows = 1");
        fixture.source.execute(sql);
        assert!(fixture.job.run_crashing_at("sent:2").was_killed());
        fixture.job.run().assert_totals(done(3));
        fixture.target.execute("UPDATE t SET s = 'x' WHERE n = 2");
        fixture.job.run_command(&["verify", "--repair"]).assert_exit_code(0);
        fixture.assert_equal("t");
    }
}
