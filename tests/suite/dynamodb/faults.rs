//! Throttling, unprocessed items, lost responses and fatal errors.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use rowferry_test_support::dynamodb::{Fault, build_error_response};

use crate::support::*;

#[test]
fn only_unprocessed_items_are_resent_and_stay_pending_until_stored() {
    let rows = "CREATE TABLE t (id INT PRIMARY KEY, pk TEXT, sk TEXT);
                INSERT INTO t SELECT seq, IF(seq = 25, 'y', 'x'), IF(seq = 25, 'x', IF(seq = 1, 'y', seq)) FROM seq_1_to_25";
    let fixture = DynamoDbFixture::new(rows, &["pk:S", "sk:S"]).with_update_on_conflict();
    let latch = Latch::default();
    let handler_latch = latch.clone();
    fixture.proxy.inject_faults(move |call, _| {
        if call.number == 4 {
            handler_latch.wait();
        }
        (call.is_write() && call.number <= 3).then_some(Fault::Unprocessed(10))
    });
    let mut run = fixture.job.start();
    run.wait_until("the unprocessed items are resent a third time", || latch.arrival_count() > 0);
    assert!(fixture.table.count_items() == 15 && fixture.job.run_status().parse_totals().pending >= 10);
    latch.open();
    run.wait().assert_totals(done(25));
    assert_eq!(
        Vec::from_iter(fixture.proxy.filter_calls("BatchWriteItem").iter().map(|call| call.item_count())),
        [25, 10, 10, 10]
    );
    assert_eq!(
        fixture.table.scan_attributes(&["pk", "sk"]),
        sorted(fixture.db.query_column("SELECT CONCAT(pk, ' ', sk) FROM t"))
    );
}

#[test]
fn persistently_unprocessed_items_stop_run_and_stay_pending() {
    let fixture = DynamoDbFixture::with_rows(30).with_update_on_conflict().with("max_outage = '500ms'");
    fixture.proxy.inject_faults(|call, _| call.is_write().then_some(Fault::Unprocessed(25)));
    let output = fixture.job.run();
    assert_eq!(output.assert_exit_code(1).assert_stderr_contains("unprocessed").parse_totals().pending, 30);
    fixture.proxy.clear_faults();
    fixture.assert_completes();
}

#[test]
fn unprocessed_key_is_requested_again_and_not_treated_as_absent() {
    let fixture = DynamoDbFixture::with_rows(1);
    fixture.table.put(json!({"id": {"N": "1"}, "s": {"S": "row 1"}}));
    fixture.proxy.inject_faults(|call, _| {
        (call.operation == "BatchGetItem" && call.number <= 4).then_some(Fault::Unprocessed(1))
    });
    fixture.assert_completes();
    // The sixth call is the check at the end of the run.
    assert_eq!(fixture.proxy.filter_calls("BatchGetItem").len(), 6);
}

#[test]
fn throttling_errors_fail_no_record() {
    const ERROR_TYPES: [&str; 4] = [
        "ProvisionedThroughputExceededException",
        "ThrottlingException",
        "RequestLimitExceeded",
        "TransactionConflictException",
    ];
    for fixture in DynamoDbFixture::in_both_modes(|| DynamoDbFixture::with_rows(60)) {
        // More consecutive errors than the retry limit of a single record.
        fixture.proxy.inject_faults(|call, _| {
            let throttled_count = if call.is_write() { 8 } else { 1 };
            (call.number <= throttled_count)
                .then(|| Fault::Before(build_error_response(400, ERROR_TYPES[call.number % ERROR_TYPES.len()])))
        });
        fixture.assert_completes();
    }
}

#[test]
fn write_with_lost_or_corrupt_response_does_not_conflict_with_itself() {
    let bad_checksum = Response::new(200, "{}").header("x-amz-crc32", 1);
    for response in [
        Response::Drop,
        Response::Stall,
        build_error_response(500, "InternalServerError"),
        Response::new(200, "<html>"),
        bad_checksum,
    ] {
        // Without `id`, these items cannot be distinguished from another record's items.
        let create =
            || DynamoDbFixture::new(&build_table_sql(5), &["s:S"]).with("table.drop = ['id']\ntarget.timeout = '2s'");
        let [conditional, batched] = DynamoDbFixture::in_both_modes(create).map(|fixture| {
            let response = response.clone();
            fixture.proxy.inject_faults(move |call, _| {
                (call.is_write() && call.number == 1).then(|| Fault::After(response.clone()))
            });
            (fixture.job.start(), fixture)
        });
        for ((run, fixture), writes) in [(conditional, 6), (batched, 2)] {
            run.wait().assert_totals(done(5));
            assert_eq!(fixture.table.count_items(), 5);
            assert!(fixture.proxy.calls().iter().filter(|call| call.is_write()).count() >= writes);
        }
    }
}

#[test]
fn access_error_or_missing_table_stops_run_and_fails_no_record() {
    for (error_type, hint) in [
        ("AccessDeniedException", "allow dynamodb:PutItem"),
        ("ResourceNotFoundException", "create the table"),
        ("UnrecognizedClientException", "check the AWS credentials"),
        ("InvalidSignatureException", "clock"),
        ("ExpiredTokenException", "check the AWS credentials"),
    ] {
        let fixture = DynamoDbFixture::with_rows(20);
        fixture.proxy.inject_faults(move |call, _| {
            (call.number > 5).then(|| Fault::Before(build_error_response(400, error_type)))
        });
        let totals = fixture
            .job
            .run()
            .assert_exit_code(1)
            .assert_stderr_contains(error_type)
            .assert_stderr_contains(hint)
            .parse_totals();
        assert_eq!((totals.done, totals.pending), (5, 15));
        fixture.proxy.clear_faults();
        fixture.assert_completes();
    }
}

#[test]
fn writes_respect_max_write_units_per_second() {
    // Each item costs three write units.
    let rows =
        "CREATE TABLE t (id INT PRIMARY KEY, s TEXT); INSERT INTO t SELECT seq, REPEAT('x', 2100) FROM seq_1_to_60";
    for fixture in DynamoDbFixture::in_both_modes(|| {
        DynamoDbFixture::new(rows, &["id:N"]).with("target.max_write_units_per_second = 150")
    }) {
        let started_at = Instant::now();
        let arrivals = Arc::new(Mutex::new(Vec::new()));
        let recorded_arrivals = Arc::clone(&arrivals);
        fixture.proxy.inject_faults(move |call, _| {
            recorded_arrivals.lock().extend(call.is_write().then(|| (started_at.elapsed(), 3 * call.item_count())));
            None
        });
        fixture.assert_completes();
        let mut consumed_units = 0;
        for (elapsed, units) in arrivals.lock().iter() {
            assert!(
                *units <= 15 && consumed_units as f64 <= 150.0 * elapsed.as_secs_f64() + 15.0,
                "{consumed_units} units within {elapsed:?}"
            );
            consumed_units += units;
        }
        assert_eq!(consumed_units, 180);
    }
}
