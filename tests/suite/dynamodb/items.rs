//! Conversion of rows to items, and DynamoDB's limits.

use rowferry_test_support::dynamodb::{Fault, build_error_response, dynalite};
use rowferry_test_support::mysql::Flavor;

use crate::support::cases::{Case, canonicalize_json, get_nondefault_server};
use crate::support::*;

#[test]
fn column_types_map_to_attribute_types() {
    let rows = r#"CREATE TABLE t (id BIGINT UNSIGNED PRIMARY KEY, price DECIMAL(40, 10), name TEXT, photo BLOB, born DATE,
                    nothing INT, tags TEXT);
                  INSERT INTO t VALUES (18446744073709551615, 1234567890123456789012345678.0123456789, 'Zoë "Z"', X'00FF',
                    '2020-05-05', NULL, '[1, true, "", {"a": null}]')"#;
    let fields = "table.fields = { id = '{{ row.id }}', price = '{{ row.price }}', tags = '{{ row.tags | json }}', \
                  who = { name = '{{ row.name }}', more = ['{{ row.photo }}', '{{ row.born }}'], no = '{{ row.nothing }}' } }";
    for fixture in DynamoDbFixture::in_both_modes(|| DynamoDbFixture::new(rows, &["id:N"]).with(fields)) {
        fixture.job.run().assert_totals(done(1));
        let more = json!({"L": [{"B": "AP8="}, {"S": "2020-05-05"}]});
        let item = json!({
            "id": {"N": "18446744073709551615"},
            "price": {"N": "1234567890123456789012345678.0123456789"},
            "tags": {"L": [{"N": "1"}, {"BOOL": true}, {"S": ""}, {"M": {"a": {"NULL": true}}}]},
            "who": {"M": {"name": {"S": "Zoë \"Z\""}, "more": more, "no": {"NULL": true}}},
        });
        assert_eq!(fixture.table.scan_items(), [item]);
    }
}

/// Converts a typed attribute to the JSON that an HTTP target would receive.
fn format_as_json(attribute: &Value) -> String {
    let (tag, value) = attribute.as_object().unwrap().iter().next().unwrap();
    let member = |(name, value): (&String, &Value)| format!("{}:{}", json!(name), format_as_json(value));
    match tag.as_str() {
        "N" => value.as_str().unwrap().to_owned(),
        "NULL" => "null".to_owned(),
        "L" => format!("[{}]", Vec::from_iter(value.as_array().unwrap().iter().map(format_as_json)).join(",")),
        "M" => format!("{{{}}}", Vec::from_iter(value.as_object().unwrap().iter().map(member)).join(",")),
        _ => value.to_string(),
    }
}

#[test]
fn cases_are_stored_unchanged_or_fail_on_number_limits_and_rerun_agrees() {
    let cases = Case::load_all("keys")
        .into_iter()
        .chain(Case::load_all("values"))
        .filter(|case| case.invalid_key_column().is_none());
    let mut failures = Vec::new();
    for case in cases {
        println!("{}", case.name);
        let fixture = DynamoDbFixture::from_parts(
            case.load(get_nondefault_server(Flavor::MySql84)),
            dynalite().create_table(&["pk:S"]),
        );
        let fields = fixture.db.query_column("SHOW COLUMNS FROM t").into_iter();
        let fields =
            String::from_iter(fields.map(|name| format!("table.fields.row.{name} = '{{{{ row.{name} }}}}'\n")));
        fixture.job.set(&format!("table.fields.pk = '{{{{ guid }}}}'\n{fields}"));
        let totals = fixture.job.run().parse_totals();
        let expected = case.expected_records(Flavor::MySql84);
        let stored = Vec::from_iter(
            fixture.table.scan_items().iter().map(|item| canonicalize_json(&format_as_json(&item["row"]))),
        );
        assert!(stored.iter().all(|record| expected.contains(record)), "{stored:?} are not among {expected:?}");
        assert_eq!((stored.len(), totals), (totals.done, done(expected.len() - totals.failed).failed(totals.failed)));
        let failed = fixture.job.query(&["--state", "failed"]);
        failures.extend(failed.iter().map(|record| format!("{} {}", case.name, record["cause"].as_str().unwrap())));

        fixture.job.run_command(&["reset", "--yes"]).assert_exit_code(0);
        fixture.job.run().assert_totals(totals);
    }
    failures.dedup();
    assert_eq!(failures, ["values/floats.sql out_of_range", "values/wide-decimal.sql too_many_digits"]);
}

#[test]
fn batches_contain_between_1_and_25_items() {
    for (rows, sizes) in [(0, &[][..]), (25, &[25]), (50, &[25, 25]), (51, &[1, 25, 25])] {
        let fixture = DynamoDbFixture::with_rows(rows).with_update_on_conflict();
        fixture.assert_completes();
        assert_eq!(sorted(fixture.proxy.filter_calls("BatchWriteItem").iter().map(|call| call.item_count())), sizes);
    }
}

#[test]
fn item_over_limit_fails_individually_and_is_not_sent() {
    let rows = "CREATE TABLE t (id INT PRIMARY KEY, pk TEXT, sk TEXT, n DECIMAL(65, 12), f DOUBLE, s LONGTEXT, j TEXT);
        INSERT INTO t SELECT seq, 'p', seq, 1.50, 0, '', '0' FROM seq_10_to_29;
        UPDATE t SET s = REPEAT('x', 410000) WHERE id = 10;
        UPDATE t SET n = -1234567890123456789012345678.123456789012 WHERE id = 11;
        UPDATE t SET pk = '' WHERE id = 12;
        UPDATE t SET sk = NULL WHERE id = 13;
        UPDATE t SET pk = REPEAT('é', 1025) WHERE id = 14;
        UPDATE t SET sk = REPEAT('x', 1025) WHERE id = 15;
        UPDATE t SET j = CONCAT(REPEAT('[', 33), REPEAT(']', 33)) WHERE id = 16;
        UPDATE t SET f = 1e126 WHERE id = 17;
        UPDATE t SET j = '{\"\": 1}' WHERE id = 18;
        UPDATE t SET s = REPEAT('é', 205000) WHERE id = 19;
        UPDATE t SET pk = REPEAT('x', 2048), sk = REPEAT('x', 1024), f = 9e125 WHERE id = 20;
        UPDATE t SET j = CONCAT(REPEAT('[', 32), REPEAT(']', 32)) WHERE id = 21";
    for fixture in DynamoDbFixture::in_both_modes(|| {
        DynamoDbFixture::new(rows, &["pk:S", "sk:S"]).with("table.set.j = '{{ row.j | json }}'")
    }) {
        fixture.job.run().assert_totals(done(10).failed(10));
        let expected = "10 too_large, 11 too_many_digits, 12 empty_key, 13 empty_key, 14 key_too_long, 15 key_too_long, \
                        16 too_deep, 17 out_of_range, 18 empty_name, 19 too_large";
        assert_eq!(query_causes(&fixture.job, "failed").join(", "), expected);
        assert_eq!(
            fixture.proxy.calls().iter().filter(|call| call.is_write()).map(|call| call.item_count()).sum::<usize>(),
            10
        );
        assert_eq!(fixture.table.scan_attributes(&["n"]), ["1.5"; 10]);
    }
}

#[test]
fn item_of_maximum_size_is_sent_and_larger_item_fails() {
    // The names and the key take four bytes.
    let rows = "CREATE TABLE t (id INT PRIMARY KEY, s LONGTEXT);
                INSERT INTO t VALUES (1, REPEAT('x', 409596)), (2, REPEAT('x', 409597))";
    let fixture = DynamoDbFixture::new(rows, &["id:S"]);
    fixture.job.run().assert_totals(done(1).failed(1));
    assert!(fixture.job.query(&["--key", "2"])[0]["message"].as_str().unwrap().contains("409601 bytes"));
}

#[test]
fn item_rejected_by_service_is_isolated_by_batch_splitting() {
    let fixture = DynamoDbFixture::with_rows(50).with_update_on_conflict();
    fixture.proxy.inject_faults(|_, request| {
        request.text().contains("\"row 7\"").then(|| Fault::Before(build_error_response(400, "ValidationException")))
    });
    fixture.job.run().assert_totals(done(49).failed(1));
    assert_eq!(
        (query_causes(&fixture.job, "failed"), fixture.table.count_items()),
        (vec!["7 rejected".to_owned()], 49)
    );
}

#[test]
fn key_is_converted_to_table_type_only_if_lossless() {
    let rows =
        "CREATE TABLE t (id INT PRIMARY KEY, code TEXT); INSERT INTO t VALUES (1, '7'), (2, '007'), (3, 'seven')";
    let fixture = DynamoDbFixture::new(rows, &["code:N", "id:S"]);
    fixture.job.run().assert_totals(done(1).failed(2));
    assert_eq!(query_causes(&fixture.job, "failed"), ["2 key_type", "3 key_type"]);
    assert_eq!(fixture.table.scan_items(), [json!({"id": {"S": "1"}, "code": {"N": "7"}})]);
}

#[test]
fn null_index_key_is_omitted_and_empty_index_key_fails() {
    let fixture = DynamoDbFixture::from_parts(
        mysql::mariadb().create_database(),
        dynalite().create_named_table("indexed", &["id:N"], Some("s:S")),
    );
    fixture.db.execute("CREATE TABLE t (id INT PRIMARY KEY, s TEXT); INSERT INTO t VALUES (1, NULL), (2, '')");
    fixture.job.run().assert_totals(done(1).failed(1));
    assert_eq!(fixture.table.scan_items(), [json!({"id": {"N": "1"}})]);
    assert_eq!(query_causes(&fixture.job, "failed"), ["2 empty_key"]);
}

#[test]
fn invalid_job_is_rejected_before_writing() {
    for (setting, status, expected_message) in [
        ("table.fields.idd = '{{ row.id }}'", 2, "did you mean `idd`"),
        ("table.to = 'absent'", 1, "create the table"),
        ("target.region = 'eu west'", 2, "region"),
        ("target.endpoint = '127.0.0.1:1'", 2, "must be a URL"),
        ("target.max_write_units_per_second = 0", 2, "above 0"),
    ] {
        let fixture = DynamoDbFixture::with_rows(3).with(setting);
        fixture.job.run().assert_exit_code(status).assert_stderr_contains(expected_message);
        assert!(!fixture.proxy.calls().iter().any(|call| call.is_write()) && !fixture.job.state_directory().exists());
    }
}
