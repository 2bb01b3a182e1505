//! Collisions on an item key, between two records or with an existing item.

use rowferry_test_support::dynamodb::dynalite;

use crate::support::*;

/// Rows 1 and 2 share a GUID within a batch of 25, and rows 25 and 26 across two.
fn create_duplicate_key_fixture() -> DynamoDbFixture {
    let rows = "CREATE TABLE t (id INT PRIMARY KEY, guid VARCHAR(9));
                INSERT INTO t SELECT seq, CONCAT('g', IF(seq IN (2, 26), seq - 1, seq)) FROM seq_1_to_30";
    DynamoDbFixture::new(rows, &["guid:S"])
}

#[test]
fn second_row_with_same_item_key_fails_as_conflict() {
    let fixture = create_duplicate_key_fixture();
    fixture.job.run().assert_totals(done(28).failed(2));
    let failed = fixture.job.query(&["--state", "failed"]);
    assert!(failed.iter().all(|record| record["cause"] == "conflict"), "{failed:?}");
    assert!(failed[0]["message"].as_str().unwrap().contains("differs in id"), "{failed:?}");
    let ids = failed.iter().map(|record| record["key"][0].as_str().unwrap().to_owned());
    assert_eq!(
        sorted(ids.chain(fixture.table.scan_attributes(&["id"]))),
        sorted(fixture.db.query_column("SELECT id FROM t"))
    );
}

#[test]
fn rows_that_produce_equal_items_conflict() {
    let fixture = create_duplicate_key_fixture().with("table.fields.guid = '{{ row.guid }}'");
    fixture.job.run().assert_totals(done(28).failed(2));
    assert_eq!(fixture.table.count_items(), 28);
}

#[test]
fn equal_items_from_two_sources_conflict_unless_key_includes_source() {
    for (table_key, totals) in [(&["id:N"][..], done(5).failed(5)), (&["id:N", "shard:S"], done(10))] {
        let fixture = DynamoDbFixture::new(&build_table_sql(5), table_key);
        let other = mysql::mariadb().create_database();
        other.execute(&build_table_sql(5));
        fixture.job.unset("source.url");
        fixture.job.set(&format!("source.urls = {{ a = '{}', b = '{}' }}", fixture.db.url(), other.url()));
        if table_key.len() == 2 {
            fixture.job.set("table.set.shard = '{{ source }}'");
        }
        fixture.job.run().assert_totals(totals);
        assert_eq!(fixture.table.count_items(), totals.done);
    }
}

#[test]
fn batch_has_no_duplicate_keys_and_overwritten_record_fails() {
    let fixture = create_duplicate_key_fixture().with_update_on_conflict();
    fixture.job.run().assert_totals(done(28).failed(2)).assert_stdout_contains("collides");
    assert_eq!(fixture.table.count_items(), 28);
    assert_eq!(fixture.proxy.filter_calls("BatchWriteItem").iter().map(|call| call.item_count()).sum::<usize>(), 30);
}

#[test]
fn existing_item_is_replaced_only_with_on_conflict_update() {
    for (on_conflict, totals, text) in
        [("fail", done(2).failed(1), "theirs"), ("keep", done(2).skipped(1), "theirs"), ("update", done(3), "row 2")]
    {
        let fixture = DynamoDbFixture::with_rows(3).with(&format!("target.on_conflict = '{on_conflict}'"));
        fixture.table.put(json!({"id": {"N": "2"}, "s": {"S": "theirs"}}));
        fixture.job.run().assert_totals(totals);
        assert_eq!(fixture.table.scan_attributes(&["s"]), sorted(["row 1", "row 3", text]));
    }
}

#[test]
fn items_are_compared_by_consistent_reads_and_dynamodb_equality() {
    let rows = r#"CREATE TABLE t (id DECIMAL(4, 2) PRIMARY KEY, n DECIMAL(4, 2), j TEXT);
                  INSERT INTO t SELECT seq, 1.50, '{"a": 1e2, "b": null}' FROM seq_1_to_4"#;
    let fixture = DynamoDbFixture::new(rows, &["id:N"]).with("table.set.j = '{{ row.j | json }}'");
    let document = json!({"M": {"b": {"NULL": true}, "a": {"N": "100"}}});
    fixture.table.put(json!({"id": {"N": "1"}, "n": {"N": "1.5"}, "j": document}));
    fixture.table.put(json!({"id": {"N": "2"}, "n": {"S": "1.50"}, "j": document}));
    fixture.table.put(json!({"id": {"N": "3"}, "n": {"N": "1.5"}, "j": document, "more": {"SS": ["x"]}}));
    fixture.table.put(json!({"id": {"N": "4"}, "n": {"N": "1.5000000000000000000000001"}, "j": document}));
    fixture.job.run().assert_totals(done(1).failed(3));
    assert_eq!(query_causes(&fixture.job, "failed"), ["2.00 conflict", "3.00 conflict", "4.00 conflict"]);
    let reads = fixture.proxy.filter_calls("BatchGetItem");
    assert!(!reads.is_empty());
    assert!(reads.iter().all(|call| call.body["RequestItems"][&fixture.table.name]["ConsistentRead"] == true));
}

#[test]
fn to_expression_routes_records_to_tables() {
    let fixture = DynamoDbFixture::with_rows(60).with_update_on_conflict();
    let tables = [0, 1].map(|remainder| {
        dynalite().create_named_table(&format!("{}.{remainder}", fixture.table.name), &["id:N"], None)
    });
    fixture.job.set(&format!("table.to = '{}.{{{{ row.id | modulo(2) }}}}'", fixture.table.name));
    fixture.job.run().assert_totals(done(60));
    for (remainder, table) in tables.iter().enumerate() {
        assert_eq!(
            table.scan_attributes(&["id"]),
            sorted(fixture.db.query_column(&format!("SELECT id FROM t WHERE id % 2 = {remainder}")))
        );
    }
}
