//! Filters for time zones, locales, encoding repair and foreign keys.

use super::*;

const LEGACY_TABLE_SQL: &str = r#"SET sql_mode = '';
    CREATE TABLE users (id INT PRIMARY KEY, at DATETIME, price VARCHAR(20), locale CHAR(2), name VARCHAR(20) CHARSET latin1, prefs TEXT);
    INSERT INTO users VALUES
      (1, '2020-07-01 12:00:00', '1.234,50', 'fr', X'636166C3A9', 'a:1:{s:4:"lang";s:2:"fr";}'),
      (2, '2021-03-28 02:30:00', '7', 'de', X'636166E9', 'a:0:{}'),
      (3, '2021-10-31 02:30:00', NULL, NULL, NULL, NULL),
      (4, '0000-00-00 00:00:00', NULL, NULL, NULL, NULL),
      (5, NULL, '1.5', NULL, NULL, NULL),
      (6, NULL, NULL, 'xx', NULL, NULL)"#;

const CONVERTED_FIELDS: &str = r#"
    at = "{{ row.at | tz('Europe/Paris', 'UTC') }}"
    price = "{{ row.price | number(',') }}"
    locale = "{{ row.locale | lookup({'fr': 'fr_FR', 'de': 'de_DE'}) }}"
    name = "{{ row.name | fix_utf8 }}"
    prefs = "{{ (row.prefs | php).lang }}""#;

#[test]
fn legacy_values_are_converted_for_http_target() {
    let fixture = create_expression_fixture(mysql::mariadb(), LEGACY_TABLE_SQL, "0");
    fixture.job.set(&format!("[table.fields.v]{CONVERTED_FIELDS}"));

    let run = fixture.job.run();

    assert_eq!(run.assert_totals(done(4).failed(2)).parse_json()["tallies"], json!({"utf8_repaired": 1}));
    let first = json!({"at": "2020-07-01T10:00:00", "price": 1234.5, "locale": "fr_FR", "name": "café", "prefs": "fr"});
    assert_eq!(get_sent_value(&fixture, 1), Some(first));
    let times = [2, 3, 4].map(|id| get_sent_value(&fixture, id).unwrap()["at"].clone());
    assert_eq!(times, ["2021-03-28T01:30:00", "2021-10-31T00:30:00", "0000-00-00T00:00:00"]);
    assert_failed(&fixture.job, 5, "shape", "number");
    assert_failed(&fixture.job, 6, "shape", "lookup");
}

#[test]
fn legacy_values_are_converted_for_mysql_target() {
    for fixture in MysqlFixture::on_each_server(LEGACY_TABLE_SQL, "") {
        fixture.job.set(&format!(
            "[table]\nname = 'users'\ntypes = {{ price = 'DECIMAL(9,2)', locale = 'CHAR(5)' }}\n[table.set]{CONVERTED_FIELDS}"
        ));

        fixture.job.run().assert_totals(done(4).failed(2));

        assert_eq!(fixture.query_causes("failed"), ["5 shape", "6 shape"]);
        assert_eq!(
            fixture.target.query_column("SELECT CONCAT_WS('|', at, price, locale, name, prefs) FROM users ORDER BY id"),
            [
                "2020-07-01 10:00:00|1234.50|fr_FR|café|fr",
                "2021-03-28 01:30:00|7.00|de_DE|café",
                "2021-10-31 00:30:00",
                "0000-00-00 00:00:00"
            ]
        );
    }
}

const PARENT_CHILD_SQL: &str = "CREATE TABLE teams (id INT PRIMARY KEY); INSERT INTO teams VALUES (7);
    CREATE TABLE users (id INT PRIMARY KEY, team INT); INSERT INTO users VALUES (1, 7), (2, NULL)";

#[test]
fn guid_of_returns_guid_of_parent_row() {
    let fixture = MysqlFixture::new(PARENT_CHILD_SQL).with(
        r#"guid_namespace = "${GUID_NAMESPACE}"
           table = { name = "users", set.team = "{{ row.team | guid_of('teams') }}" }"#,
    );
    let fixture = fixture.append_toml("[[table]]\nname = 'teams'\nset.guid = '{{ guid }}'");

    fixture.job.run().assert_totals(done(3));

    assert_eq!(fixture.target.query_value("SELECT guid FROM users JOIN teams ON team = guid"), derive_guid("teams/7"));
    assert_eq!(fixture.target.count_rows("users WHERE team IS NULL"), 1);
}

#[test]
fn guid_of_requires_one_value_per_parent_key_column() {
    let fixture = MysqlFixture::new(PARENT_CHILD_SQL).with(
        r#"guid_namespace = "${GUID_NAMESPACE}"
           table = { name = "teams", set.captain = "{{ row.id | guid_of('users') }}" }"#,
    );
    let fixture = fixture.append_toml("[[table]]\nname = 'users'\nkey = ['team', 'id']\nwhere = 'team > 0'");
    fixture.job.run().assert_exit_code(2).assert_stderr_contains("the key of `users` is (`team`, `id`)");
    fixture.job.edit("row.id |", "[row.id, 1, 2] |");
    fixture.job.run().assert_exit_code(2).assert_stderr_contains("one value for each part");

    fixture.job.edit(", 1, 2]", ", 1]");
    fixture.job.run().assert_totals(done(2));
    assert_eq!(fixture.target.query_value("SELECT captain FROM teams"), derive_guid("users/7/1"));
}

#[test]
fn guid_of_with_unknown_table_is_rejected_before_sending() {
    let fixture = create_expression_fixture(mysql::mariadb(), PARENT_CHILD_SQL, "row.team | guid_of('taems')");
    fixture.job.run().assert_exit_code(2).assert_stderr_contains("`taems`").assert_stderr_contains("`teams`");
    fixture.job.edit("taems", "Teams");
    fixture.job.run().assert_exit_code(2).assert_stderr_contains("`Teams`");
    fixture.job.edit("Teams", "teams");
    fixture.job.set(r#"target.headers.X-Team = "{{ guid_of('clubs', row.id) }}""#);
    fixture.job.run().assert_exit_code(2).assert_stderr_contains("`clubs`");
    assert!(fixture.api.user_count() == 0 && !fixture.job.state_directory().exists());

    fixture.job.unset("target.headers.X-Team");
    fixture.job.run().assert_totals(done(2));
    assert_eq!(get_sent_value(&fixture, 1), Some(json!(derive_guid("teams/7"))));

    for setting in ["set.team", "to"] {
        let fixture = MysqlFixture::new(PARENT_CHILD_SQL).with(&format!(
            r#"guid_namespace = "${{GUID_NAMESPACE}}"
               table = {{ name = "users", {setting} = "{{{{ row.team | guid_of('team') }}}}" }}"#
        ));
        fixture.job.run().assert_exit_code(2).assert_stderr_contains("`team`, which is not a table");
        assert!(fixture.target.query_column("SHOW TABLES").is_empty());
    }
}

#[test]
fn dates_compare_by_instant_and_fail_against_other_text() {
    let sql = "SET time_zone = '+00:00'; CREATE TABLE users (id INT PRIMARY KEY, t TIMESTAMP NULL, s VARCHAR(40));
               INSERT INTO users VALUES (1, '2020-05-05 10:00', '2020-05-05T11:00:00+02:00'),
                 (2, '2020-05-05 10:00', '2020-05-05T12:00:00+02:00'), (3, '2020-05-05 10:00', '31/12/2021')";
    let fixture = create_expression_fixture(mysql::mariadb(), sql, "[row.t > row.s, row.t == row.s, row.t in [row.s]]");
    fixture.job.run().assert_totals(done(2).failed(1));
    assert_eq!(
        [get_sent_value(&fixture, 1), get_sent_value(&fixture, 2)],
        [Some(json!([true, false, false])), Some(json!([false, true, true]))]
    );
    assert_failed(&fixture.job, 3, "shape", "not a date");
}

#[test]
fn non_ascii_header_is_sent_as_utf8() {
    let sql =
        "CREATE TABLE users (id INT PRIMARY KEY, name VARCHAR(9)); INSERT INTO users VALUES (1, 'Zoë'), (2, 'a\nb')";
    let fixture = create_expression_fixture(mysql::mariadb(), sql, "1")
        .with("target.headers = { X-Name = '{{ row.name }}', X-City = 'Köln' }");
    let (sender, headers) = std::sync::mpsc::channel();
    fixture.api.inject_faults(move |call| {
        sender.send(json!([call.request.header("x-name"), call.request.header("x-city")])).unwrap();
        None
    });
    fixture.job.run().assert_totals(done(1).failed(1));
    assert_eq!(Vec::from_iter(headers.try_iter()), [json!(["Zoë", "Köln"])]);
    assert_failed(&fixture.job, 2, "shape", "control character");
}
