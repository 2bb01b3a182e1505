//! `verify` with a DynamoDB target.

use rowferry_test_support::dynamodb::{Fault, build_error_response, dynalite};

use super::*;

const ROWS: &str = "CREATE TABLE t (id INT PRIMARY KEY, n DECIMAL(4, 2), s TEXT);
                    INSERT INTO t SELECT seq, 1.50, CONCAT('row ', seq) FROM seq_1_to_130";

fn build_item(id: usize, text: &str) -> Value {
    json!({"id": {"N": id.to_string()}, "n": {"N": "1.5"}, "s": {"S": text}, "doc": {"L": [{"B": "AA=="}]}})
}

/// dynalite never evaluates two lists or maps as equal, so it rejects the repair of an item that has one.
fn build_scalar_item(id: usize, text: &str) -> Value {
    json!({"id": {"N": id.to_string()}, "n": {"N": "1.5"}, "s": {"S": text}})
}

fn run_initial_copy(fixture: DynamoDbFixture) -> DynamoDbFixture {
    fixture.db.execute("ALTER TABLE t ADD b BLOB DEFAULT X'00'");
    fixture.job.set("table.drop = ['b']\ntable.set.doc = ['{{ row.b }}']");
    fixture.job.run().assert_totals(done(130));
    fixture
}

#[test]
fn missing_and_different_items_are_repaired_and_extra_items_only_reported() {
    for fixture in DynamoDbFixture::in_both_modes(|| DynamoDbFixture::new(ROWS, &["id:N"])).map(run_initial_copy) {
        let run_read_count = fixture.proxy.filter_calls("BatchGetItem").len();
        assert_eq!(get_counts(&run_verify(&fixture.job, &[], 0)), [130, 0, 0, 0]);
        let reads = &fixture.proxy.filter_calls("BatchGetItem")[run_read_count..];
        assert_eq!(sorted(reads.iter().map(|call| call.item_count())), [30, 100]);

        fixture.table.delete(json!({"id": {"N": "3"}}));
        fixture.table.put(build_scalar_item(4, "Row 4"));
        fixture.table.put(json!({"id": {"N": "5"}, "s": {"S": "row 5"}, "doc": {"S": ""}, "set": {"SS": ["b", "a"]}}));
        fixture.table.put(build_item(999, "theirs"));
        let found = list_differences(&run_verify(&fixture.job, &[], 4));
        assert_eq!(found, ["different 4 doc,s", "different 5 doc,n,set", "extra", "missing 3"]);
        assert_eq!(get_counts(&run_verify(&fixture.job, &["--repair"], 4)), [130, 0, 1, 0]);
        let items = fixture.table.scan_items();
        assert!([3, 4, 5].iter().all(|id| items.contains(&build_item(*id, &format!("row {id}")))));
        assert!(items.contains(&build_item(999, "theirs")));
        assert!(fixture.proxy.filter_calls("Scan").iter().all(|call| call.body["ConsistentRead"] == true));
    }
}

#[test]
fn repair_does_not_overwrite_concurrent_write() {
    let fixture = run_initial_copy(DynamoDbFixture::new(ROWS, &["id:N"]));
    fixture.table.put(build_scalar_item(4, "stale"));
    let session = fixture.db.open_session();
    let table = fixture.table.name.clone();
    fixture.proxy.inject_faults(move |call, _| {
        if call.is_write() {
            session.execute("UPDATE t SET s = 'newer' WHERE id = 4");
            dynalite().call("PutItem", &json!({"TableName": table, "Item": build_item(4, "newer")}));
        }
        None
    });
    fixture.job.run_command(&["verify", "--repair", "--wait=0"]);
    assert_eq!(fixture.proxy.filter_calls("PutItem").len(), 131);
    assert!(fixture.table.scan_items().contains(&build_item(4, "newer")));
}

#[test]
fn repair_condition_compares_list_by_value_and_is_not_weakened_after_failure() {
    let fixture = run_initial_copy(DynamoDbFixture::new(ROWS, &["id:N"]));
    let stale_item = build_item(4, "stale");
    fixture.table.put(stale_item.clone());
    fixture.proxy.inject_faults(|call, _| {
        call.is_write().then(|| Fault::Before(build_error_response(400, "ConditionalCheckFailedException")))
    });
    fixture.job.run_command(&["verify", "--repair", "--wait=0"]);
    let repair_calls = &fixture.proxy.filter_calls("PutItem")[130..];
    assert!(!repair_calls.is_empty());
    for call in repair_calls {
        let compared_values = call.body["ExpressionAttributeValues"].as_object().unwrap();
        assert!(compared_values.values().any(|value| *value == stale_item["doc"]), "{}", call.body);
    }
}

#[test]
fn repair_completes_under_write_unit_limit() {
    let fixture = DynamoDbFixture::new(ROWS, &["id:N"]);
    fixture.job.run().assert_totals(done(130));
    fixture.db.execute("UPDATE t SET s = REPEAT('x', 20000) WHERE id <= 3");
    fixture.job.set("target.max_write_units_per_second = 40");
    assert_eq!(run_verify(&fixture.job, &["--repair"], 0)["repaired"], 3);
}

#[test]
fn throttling_and_unprocessed_keys_are_not_reported_as_missing() {
    let fixture = run_initial_copy(DynamoDbFixture::new(ROWS, &["id:N"]).with_update_on_conflict());
    fixture.proxy.inject_faults(|call, _| match (call.operation.as_str(), call.number) {
        ("BatchGetItem" | "Scan", 1) => {
            Some(Fault::Before(build_error_response(400, "ProvisionedThroughputExceededException")))
        }
        ("BatchGetItem", 2..6) => Some(Fault::Unprocessed(20)),
        _ => None,
    });
    assert_eq!(get_counts(&run_verify(&fixture.job, &[], 0)), [130, 0, 0, 0]);
}

#[test]
fn item_count_covers_all_scan_pages() {
    let fixture = DynamoDbFixture::new(ROWS, &["id:N"]).with_update_on_conflict().with("target.concurrency = 1");
    fixture.db.execute("UPDATE t SET s = REPEAT('x', 20000)");
    let fixture = run_initial_copy(fixture);
    (200..210).for_each(|id| fixture.table.put(build_item(id, "theirs")));
    assert_eq!(get_counts(&run_verify(&fixture.job, &[], 4)), [130, 0, 10, 0]);
    assert!(fixture.proxy.filter_calls("Scan").iter().any(|call| call.body["ExclusiveStartKey"].is_object()));
}

#[test]
fn overwritten_item_is_failed_record_and_not_difference() {
    let fixture = DynamoDbFixture::new(ROWS, &["s:S"]).with_update_on_conflict();
    fixture.db.execute("UPDATE t SET s = 'row 1' WHERE id = 2");
    fixture.job.run().assert_exit_code(3);
    assert_eq!(query_causes(&fixture.job, "failed"), ["1 conflict"]);
    assert!(list_differences(&run_verify(&fixture.job, &[], 3)).is_empty());
}
