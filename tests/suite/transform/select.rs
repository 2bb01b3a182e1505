//! `select`: columns computed by the source, and detection of truncated values.

use rowferry_test_support::mysql::{Flavor, Options, Server};

use super::*;

const SURVEY_TABLES_SQL: &str = "CREATE TABLE users (id INT PRIMARY KEY, n INT, s VARCHAR(9) CHARSET latin1);
    INSERT INTO users VALUES (1, 1, 'é'), (2, 2, 'b'), (3, 3, NULL);
    CREATE TABLE answers (id INT AUTO_INCREMENT PRIMARY KEY, user_id INT, value LONGTEXT);
    INSERT INTO answers (user_id, value) VALUES (1, 'Zoë'), (1, 'no'), (2, 'yes')";

const ANSWERS_SUBQUERY: &str = "(SELECT JSON_ARRAYAGG(a.value) FROM answers a WHERE a.user_id = users.id)";

fn create_select_fixture(server: &Server, sql: &str, expression: &str) -> HttpFixture {
    create_expression_fixture(server, SURVEY_TABLES_SQL, expression).with(&format!("table.select.x = '''{sql}'''"))
}

fn list_servers() -> [&'static Server; 2] {
    [mysql::mariadb(), mysql::mysql84()]
}

#[test]
fn aggregated_child_rows_may_exceed_server_default_limit() {
    for server in list_servers() {
        let fixture = create_select_fixture(server, ANSWERS_SUBQUERY, "[row.x | json, row.joined | length]");
        fixture
            .job
            .set("table.select.joined = 'SELECT GROUP_CONCAT(value) FROM answers WHERE user_id = users.id -- all'");
        fixture.db.execute("INSERT INTO answers (user_id, value) VALUES (2, REPEAT('x', 1100000))");

        fixture.job.run().assert_totals(done(3));

        assert_eq!(get_sent_value(&fixture, 1), Some(json!([["Zoë", "no"], 6])));
        assert!(get_sent_value(&fixture, 2) == Some(json!([["yes", "x".repeat(1_100_000)], 1_100_004])));
        assert_eq!(get_sent_value(&fixture, 3), Some(json!([null, null])));
    }
}

#[test]
fn computed_value_is_encoded_like_column_of_same_type() {
    let cases = [
        ("n + 1", json!(2)),
        ("CAST(18446744073709551615 AS UNSIGNED)", json!(u64::MAX)),
        ("n / 4", json!(0.25)),
        ("n * 1e-1", json!(0.1)),
        ("CONCAT(s, '!')", json!("é!")),
        ("UNHEX('00FF')", json!("AP8=")),
        ("DATE('2020-05-05')", json!("2020-05-05")),
        ("CAST('2020-05-05 10:00:00.25' AS DATETIME(3))", json!("2020-05-05T10:00:00.250")),
        ("SEC_TO_TIME(-n)", json!("-00:00:01")),
        ("n = 1", json!(1)),
        ("NULL", json!(null)),
    ];
    for server in list_servers() {
        let columns = Vec::from_iter((0..cases.len()).map(|index| format!("row.c{index}")));
        let fixture = create_expression_fixture(server, SURVEY_TABLES_SQL, &format!("[{}]", columns.join(", ")));
        (0..).zip(&cases).for_each(|(index, (sql, _))| fixture.job.set(&format!("table.select.c{index} = \"{sql}\"")));

        fixture.job.run().assert_totals(done(3));

        assert_eq!(get_sent_value(&fixture, 1), Some(cases.iter().map(|(_, value)| value.clone()).collect()));
    }
}

#[test]
fn value_truncated_by_server_fails_only_its_record() {
    let joined = "(SELECT GROUP_CONCAT(value ORDER BY id) FROM answers a WHERE a.user_id = users.id)";
    for flavor in [Flavor::MariaDb, Flavor::MySql84] {
        let server = Server::start(flavor, &Options { max_allowed_packet: Some(1 << 20), ..Options::default() });
        let unordered = joined.replace(" ORDER BY id", "");
        for sql in [ANSWERS_SUBQUERY, joined, &unordered, "REPEAT('x', IF(id = 2, 1500000, 1))"] {
            let fixture = create_select_fixture(&server, sql, "row.x | string | length");
            fixture.db.execute(&"INSERT INTO answers (user_id, value) VALUES (2, REPEAT('x', 500000));".repeat(3));

            let run = fixture.job.run();

            // MySQL does not apply the packet limit to `GROUP_CONCAT`.
            if flavor == Flavor::MySql84 && sql.contains("GROUP_CONCAT") {
                run.assert_totals(done(3));
                assert_eq!(get_sent_value(&fixture, 2), Some(json!(1_500_006)));
            } else {
                run.assert_totals(done(2).failed(1));
                assert_failed(&fixture.job, 2, "select", "the source truncated");
            }
        }
    }
}

#[test]
fn warning_or_error_fails_only_affected_rows() {
    let sql = "CREATE TABLE t (id INT PRIMARY KEY, s VARCHAR(9)); CREATE TABLE remote (local INT, id INT);
        INSERT INTO t WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 900) SELECT i, 'ab' FROM n;
        INSERT INTO remote SELECT id, id + 1000 FROM t;
        INSERT INTO remote VALUES (450, 0);
        UPDATE t SET s = 'abcdef' WHERE id IN (1, 700, 701)";
    for fixture in MysqlFixture::on_each_server(sql, "") {
        fixture.job.set(
            r#"[table]
               select = { remote = "(SELECT id FROM remote WHERE local = t.id)", short = "CAST(s AS CHAR(3))" }
               set = { remote_id = "{{ row.remote }}", s = "{{ row.short }}" }
               types = { remote_id = "INT" }"#,
        );

        fixture.job.run().assert_totals(done(896).failed(4));

        assert_eq!(fixture.query_causes("failed"), ["1 select", "450 select", "700 select", "701 select"]);
        assert_failed(&fixture.job, 450, "select", "more than 1 row");
        assert_failed(&fixture.job, 700, "select", "Truncated");
        assert_eq!(fixture.target.count_rows("t WHERE remote_id = id + 1000 AND s = 'ab'"), 896);

        fixture.source.execute("DELETE FROM remote WHERE id = 0; UPDATE t SET s = 'ab' WHERE id <> 1");
        fixture.job.run_command(&["retry", "--json"]).assert_totals(done(899).failed(1));
    }
}

#[test]
fn rows_exceeding_chunk_byte_limit_are_all_delivered() {
    let fixture = MysqlFixture::new(&build_table_sql(60))
        .with("table = { select.x = \"REPEAT('x', 200000)\", set.n = '{{ row.x | length }}' }");

    fixture.job.run().assert_totals(done(60));

    assert_eq!(fixture.target.count_rows("t WHERE n = 200000"), 60);
}

#[test]
fn non_scalar_sql_is_rejected() {
    for server in list_servers() {
        let fixture = create_select_fixture(server, "1", "row.x");
        for sql in ["nonesuch", "1, 2", "COUNT(*)", "ROW_NUMBER() OVER ()", "1); SELECT (2", "?", ""] {
            fixture.job.set(&format!("table.select.x = '{sql}'"));
            fixture.job.run().assert_exit_code(2).assert_stderr_contains("select.x");
        }
        fixture.job.set("table.select = { x = '1', N = '2' }");
        fixture.job.run().assert_exit_code(2).assert_stderr_contains("has a column `n` already");
        assert_eq!(fixture.api.user_count(), 0);
    }
}

#[test]
fn select_on_keyless_table_is_rejected() {
    MysqlFixture::new("CREATE TABLE t (n INT)")
        .with("table.select.x = 'n + 1'")
        .job
        .run()
        .assert_exit_code(2)
        .assert_stderr_contains("key");
}

#[test]
fn latin1_mislabeled_as_utf8_by_mariadb_fails_until_converted() {
    let fixture = create_select_fixture(
        mysql::mariadb(),
        "(SELECT JSON_ARRAYAGG(s) FROM users u WHERE u.id = users.id)",
        "row.x | json",
    );
    fixture.job.run().assert_totals(done(2).failed(1));

    fixture.job.edit("JSON_ARRAYAGG(s)", "JSON_ARRAYAGG(CONVERT(s USING utf8mb4))");
    fixture.job.run_command(&["retry", "--json"]).assert_totals(done(3));

    assert_eq!(get_sent_value(&fixture, 1), Some(json!(["é"])));
}
