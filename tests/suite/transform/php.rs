//! PHP-serialized columns.

use rowferry_test_support::job::Output;

use super::*;

/// A stored value, and either its expected JSON or a fragment of the expected error.
type Case = (&'static str, Result<Value, &'static str>);

/// Applies `filter` to each case, for an HTTP target and a JSON column on both MariaDB and MySQL. Returns the output of
/// each run.
fn assert_decodes(charset: &str, filter: &str, cases: &[Case]) -> Vec<Output> {
    let hex = |text: &str| text.bytes().map(|byte| format!("{byte:02x}")).collect::<String>();
    let rows = (1..).zip(cases).map(|(id, (text, _))| format!("({id}, CONVERT(X'{}' USING utf8mb4))", hex(text)));
    let sql = format!(
        "CREATE TABLE users (id INT PRIMARY KEY, v LONGTEXT CHARSET {charset}); INSERT INTO users VALUES {}",
        Vec::from_iter(rows).join(",")
    );
    let run_and_check = |job: &Job, delivered: &dyn Fn(usize) -> Option<Value>| {
        let run = job.run();
        let valid_count = cases.iter().filter(|(_, expected)| expected.is_ok()).count();
        run.assert_totals(done(valid_count).failed(cases.len() - valid_count));
        for (id, (text, expected)) in (1..).zip(cases) {
            assert_eq!(delivered(id).as_ref(), expected.as_ref().ok(), "{text}");
            expected.as_ref().err().into_iter().for_each(|message| assert_failed(job, id, "shape", message));
        }
        run
    };
    let fixture = create_expression_fixture(mysql::mariadb(), &sql, &format!("row.v | {filter}"));
    let mut runs = vec![run_and_check(&fixture.job, &|id| get_sent_value(&fixture, id))];
    for (fixture, chunk_rows) in MysqlFixture::on_each_server(&sql, "").into_iter().zip([1, 2]) {
        fixture.job.set(&format!(
            "source.chunk_rows = {chunk_rows}
             table = {{ name = 'users', types.v = 'JSON', set.v = '''{{{{ row.v | {filter} }}}}''' }}"
        ));
        let stored = |id| fixture.target.query_column(&format!("SELECT v FROM users WHERE id = {id}")).pop();
        runs.push(run_and_check(&fixture.job, &|id| stored(id).map(|text| serde_json::from_str(&text).unwrap())));
    }
    runs
}

#[test]
fn string_lengths_count_bytes_in_column_character_set() {
    assert_decodes("latin1", "php", &[(r#"s:4:"café";"#, Ok(json!("café")))]);
    assert_decodes("utf8mb4", "php", &[(r#"s:5:"café";"#, Ok(json!("café"))), (r#"s:4:"café";"#, Err("byte 9"))]);
}

#[test]
fn malformed_values_fail_with_offset_and_edge_cases_decode() {
    let cases = [
        (r#"a:1:{i:0;s:6:"new.example";}"#, Err("byte 20")),
        (r#"a:1:{i:0;s:8:"x";i:1;y";}"#, Ok(json!(["x\";i:1;y"]))),
        (r#"s:14:"a:1:{i:0;i:5;}";"#, Ok(json!("a:1:{i:0;i:5;}"))),
        ("a:2:{i:0;i:1;", Err("byte 13")),
        ("hello", Err("byte 0")),
        (
            "O:3:\"Kid\":3:{s:4:\"\0*\0a\";i:1;s:6:\"\0Kid\0b\";i:2;s:6:\"\0Dad\0b\";i:3;}",
            Ok(json!({"a": 1, "Kid::b": 2, "Dad::b": 3})),
        ),
        (r#"a:2:{i:0;s:1:"w";i:1;R:2;}"#, Ok(json!(["w", "w"]))),
        (r#"a:2:{s:2:"0k";N;i:4;b:0;}"#, Ok(json!({"0k": null, "4": false}))),
        ("b:0;", Ok(json!(false))),
        ("N;", Ok(json!(null))),
        ("d:INF;", Ok(json!("INF"))),
        ("d:-INF;", Ok(json!("-INF"))),
        ("d:NAN;", Ok(json!("NAN"))),
        (r#"O:1:"N":1:{s:1:"n";r:1;}"#, Err("cycle")),
    ];
    for run in assert_decodes("utf8mb4", "php", &cases) {
        assert_eq!(run.parse_json().get("tallies"), None);
    }
}

#[test]
fn doubly_serialized_value_is_decoded_by_two_filters() {
    assert_decodes("utf8mb4", "php | php", &[(r#"s:14:"a:1:{i:0;i:5;}";"#, Ok(json!([5])))]);
}

#[test]
fn plain_strings_and_repaired_lengths_are_counted() {
    let cases = [
        ("hello", Ok(json!("hello"))),
        (r#"s:4:"café";"#, Ok(json!("café"))),
        (r#"a:1:{i:0;s:6:"new.example";}"#, Ok(json!(["new.example"]))),
        ("i:5;", Ok(json!(5))),
        ("a:2:{i:0;i:1;", Err("byte 13")),
    ];
    for run in assert_decodes("utf8mb4", "php(plain=true, repair=true)", &cases) {
        assert_eq!(run.parse_json()["tallies"], json!({"php_plain": 1, "php_repaired": 2}));
    }
}

#[test]
fn filter_counts_appear_in_summary() {
    let sql = r#"CREATE TABLE users (id INT PRIMARY KEY, v TEXT); INSERT INTO users VALUES (1, 'a'), (2, 'b'), (3, 's:1:"ab";')"#;
    let fixture = create_expression_fixture(mysql::mariadb(), sql, "row.v | php(plain=true, repair=true)");

    fixture.job.run_command(&["run"]).assert_exit_code(0).assert_stdout_contains("php_plain 2, php_repaired 1");
}
