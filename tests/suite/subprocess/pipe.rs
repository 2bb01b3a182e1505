//! A table's `pipe`.

use super::*;

const PIPE: &str = "table.pipe = ['python3', 'child.py']";

fn create_http_fixture(user_count: usize) -> HttpFixture {
    let fixture = HttpFixture::batched(user_count).with(PIPE);
    write_child_script(&fixture.job);
    fixture
}

fn with_pipe(fixture: MysqlFixture) -> MysqlFixture {
    write_child_script(&fixture.job);
    fixture.with(PIPE)
}

#[test]
fn pipe_modifies_fails_and_skips_rows_before_fields_are_evaluated() {
    let fixture = create_http_fixture(6).with("table.pipe_batch = 4\ntable.fields.email = '{{ row.email | lower }}'");
    set_note(&fixture.db, "users", 1, r#"{"set": {"email": "Zoë@Example.test"}}"#);
    set_note(&fixture.db, "users", 2, r#"{"fail": "no consent"}"#);
    set_note(&fixture.db, "users", 3, r#"{"skip": "a robot"}"#);
    set_note(&fixture.db, "users", 4, r#"{"set": {"id": 40}}"#);
    set_note(&fixture.db, "users", 5, "flood_stderr");

    fixture.job.run().assert_totals(done(3).failed(2).skipped(1));

    fixture.assert_associations_match();
    assert_eq!(
        sorted(fixture.api.users().into_iter().map(|user| user.email)),
        [&format_email(5), &format_email(6), "zoë@example.test"]
    );
    fixture.assert_record(2, "failed", "pipe");
    assert_eq!(fixture.query_record(2)["message"], "no consent");
    fixture.assert_record(3, "skipped", "pipe_skip");
    assert!(fixture.query_record(4)["message"].as_str().unwrap().contains("part of the key"));
    let requests = read_requests(&fixture.job);
    assert_eq!(Vec::from_iter(requests.iter().map(|request| request["records"].as_array().unwrap().len())), [0, 4, 2]);
    assert_eq!(requests[2]["records"][1], json!({"id": 6, "email": format_email(6), "note": null}));
    assert_eq!(read_child_lines(&fixture.job, "started").len(), 1);
}

#[test]
fn transient_process_fault_fails_no_record() {
    for (fault, expected_message) in PROCESS_FAULTS {
        let fixture = create_http_fixture(12).with("table.pipe_timeout = '2s'");
        set_note(&fixture.db, "users", 7, &format!("once {fault}"));

        fixture.job.run().assert_totals(done(12)).assert_stderr_contains(expected_message);

        fixture.assert_exactly_once();
    }
}

#[test]
fn row_that_always_breaks_pipe_fails_individually_and_can_be_retried() {
    let fixture = create_http_fixture(12);
    let notes = ["die", "print_garbage", "[]", r#"{"sett": {}}"#, r#"{"set": {"emial": "x"}}"#];
    (1..).zip(notes).for_each(|(index, note)| set_note(&fixture.db, "users", 2 * index, note));

    fixture.job.run().assert_totals(done(7).failed(5)).assert_stderr_contains("`emial`, which is not a column");

    (1..=5).for_each(|index| fixture.assert_record(2 * index, "failed", "pipe_broke"));
    fixture.db.execute("UPDATE users SET note = NULL");
    fixture.job.run_command(&["retry", "--json"]).assert_totals(done(12));
    fixture.assert_exactly_once();
}

#[test]
fn pipe_that_fails_on_every_row_stops_run() {
    for (chunk_rows, max_failed) in [(100, 0), (2, 9)] {
        let fixture = create_http_fixture(30).with(&format!("source.chunk_rows = {chunk_rows}"));
        fixture.db.execute("UPDATE users SET note = 'die'");

        assert!(
            fixture.job.run().assert_exit_code(1).assert_stderr_contains("consecutive records").parse_totals().failed
                <= max_failed
        );

        fixture.db.execute("UPDATE users SET note = NULL");
        fixture.job.run();
        fixture.job.run_command(&["retry", "--json"]).assert_totals(done(30));
        fixture.assert_exactly_once();
    }
}

#[test]
fn invalid_program_is_rejected_before_sending() {
    let fixture = create_http_fixture(3).with("table.pipe_timeout = '2s'");
    for (command, expected_message) in INVALID_COMMANDS {
        fixture.job.set(&format!("table.pipe = {command}"));
        fixture.job.run().assert_exit_code(2).assert_stderr_contains(expected_message);
        assert!(!fixture.job.state_directory().exists() && fixture.api.user_count() == 0);
    }
}

#[test]
fn echoed_values_are_unchanged_although_program_parses_numbers_as_floats() {
    let sql = r#"CREATE TABLE t (id BIGINT PRIMARY KEY, note TEXT, d DECIMAL(40,20), f FLOAT, x DOUBLE, b BLOB, j JSON, bits BIT(9),
           at DATETIME(6), ts TIMESTAMP(3) NULL, span TIME, y YEAR, l CHAR(9) CHARSET latin1, g VARCHAR(9) CHARSET gbk, e ENUM('a', 'é'));
         INSERT INTO t VALUES (9007199254740993, 'echo', 12345678901234567890.12345678901234567891, 0.1, 1e-300, X'00FF0A',
           '{"n":\n[1, 9007199254740993]}', 257, '2020-05-05 10:00:00.000007', '2020-05-05 10:00:00.25', '-838:59:59', 2001, 'café', '中文', 'é');
         INSERT INTO t (id, note) VALUES (2, 'echo')"#;
    for fixture in MysqlFixture::on_each_server(sql, "") {
        let fixture = with_pipe(fixture).with("table.pipe = ['python3', 'child.py', 'doubles']");
        fixture.job.run().assert_totals(done(2));
        fixture.assert_equal("t");
    }
}

#[test]
fn values_set_by_pipe_are_validated_against_unchanged_column_type() {
    let sql = "CREATE TABLE t (id INT PRIMARY KEY, note TEXT, n INT, d DECIMAL(5,2), c CHAR(4), at DATETIME, b BLOB,
           g VARCHAR(9) CHARSET gbk, u INT UNIQUE);
         INSERT INTO t (id, u) VALUES (1,1), (2,2), (3,3), (4,4), (5,5), (6,6), (7,7), (8,8)";
    let assignments = [
        r#"{"n": 7, "d": "1.5", "c": "é", "at": "2020-05-05T10:00:00", "b": "AP8=", "g": "中"}"#,
        r#"{"n": 1.5}"#,
        r#"{"d": 1.005}"#,
        r#"{"c": "ab "}"#,
        r#"{"at": "2020-05-05T10:00:00.5"}"#,
        r#"{"n": "1\t2"}"#,
        r#"{"b": "not base64"}"#,
        r#"{"u": 1}"#,
    ];
    for fixture in MysqlFixture::on_each_server(sql, "") {
        (1..)
            .zip(assignments)
            .for_each(|(id, set)| set_note(&fixture.source, "t", id, &format!(r#"{{"set": {set}}}"#)));
        let fixture = with_pipe(fixture);

        fixture.job.run().assert_totals(done(1).failed(7));

        let causes = ["2 would_round", "3 would_round", "4 bad_value", "5 would_round", "6 bad_value", "7 pipe"];
        assert_eq!(fixture.query_causes("failed")[..6], causes);
        let row = fixture.target.query_value("SELECT CONCAT_WS(' ', n, d, c, at, HEX(b), HEX(g)) FROM t");
        assert_eq!(row, "7 1.50 é 2020-05-05 10:00:00 00FF D6D0");
    }
}

#[test]
fn text_that_does_not_round_trip_through_utf8_fails() {
    let sql = "CREATE TABLE t (id INT PRIMARY KEY, s VARCHAR(9) CHARSET cp932); INSERT INTO t VALUES (1, X'81E0'), (2, X'8790')";
    let fixture = with_pipe(MysqlFixture::new(sql));

    fixture.job.run().assert_totals(done(1).failed(1));

    assert_eq!(fixture.query_causes("failed"), ["2 would_round"]);
    assert_eq!(fixture.target.query_value("SELECT HEX(s) FROM t"), "81E0");
}

#[test]
fn routing_and_php_filter_use_pipe_output() {
    let fixture = with_pipe(MysqlFixture::new(
        r#"CREATE TABLE t (id INT PRIMARY KEY, note TEXT, v TEXT CHARSET latin1); INSERT INTO t VALUES (1, NULL, 'i:1;')"#,
    ));
    set_note(&fixture.source, "t", 1, r#"{"set": {"shard": 3, "v": "s:4:\"café\";"}}"#);
    fixture.job.set("[table]\nselect.shard = '0'\nto = 't_{{ row.shard }}'\nset.v = '{{ row.v | php | string }}'");

    fixture.job.run().assert_totals(done(1));

    assert_eq!(fixture.target.query_value("SELECT v FROM t_3"), "café");
}

#[test]
fn pipe_works_on_keyless_table() {
    let fixture = with_pipe(MysqlFixture::new(
        r#"CREATE TABLE t (n INT, note TEXT); INSERT INTO t VALUES (1, NULL), (1, '{"set": {"n": 2}}'), (1, '{"skip": "x"}')"#,
    ));

    fixture.job.run().assert_totals(done(2).skipped(1));

    assert_eq!(sorted(fixture.target.query_column("SELECT n FROM t")), ["1", "2"]);
}
