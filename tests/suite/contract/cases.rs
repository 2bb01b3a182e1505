//! The contract test cases, which are generic over the target.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use rowferry_test_support::proxy::ProxyAction;

use super::*;
use crate::outages::on_first_match;
use crate::verify::{get_counts, list_differences, run_verify};

/// Starts a run, and returns once the proxy has blocked the request that contains user 25.
fn start_and_block<S: Store>(fixture: &ContractFixture<S>) -> (ChildProcess, Latch) {
    let latch = Latch::default();
    let handler_latch = latch.clone();
    fixture.proxy.on_request(move |bytes| {
        if String::from_utf8_lossy(bytes).contains("user25@") {
            handler_latch.wait();
        }
        ProxyAction::Forward
    });
    let mut run = fixture.job.start();
    run.wait_until("a request is blocked", || latch.arrival_count() > 0);
    (run, latch)
}

pub fn each_row_is_delivered_once_and_rerun_adds_only_new_keys<S: Store>() {
    let fixture = ContractFixture::<S>::new(0);
    assert_eq!(fixture.job.run().assert_totals(done(0)).parse_json()["complete"], true);
    fixture.assert_contains_users("TRUE", &[]);
    add_users(&fixture.db, (1..=30).map(|id| 2 * id));
    fixture.assert_completes();
    add_users(&fixture.db, [0, 31, 99]);
    fixture.assert_completes();
}

pub fn limit_is_respected_and_next_run_continues<S: Store>() {
    let fixture = ContractFixture::<S>::new(30);
    let output = fixture.job.run_command(&["run", "--json", "--limit", "13"]);
    assert_eq!(output.assert_exit_code(0).parse_totals().done, 13);
    assert_eq!(output.parse_json()["complete"], false);
    fixture.assert_contains_users("id <= 13", &[]);
    fixture.assert_completes();
}

pub fn rejected_record_fails_individually_and_can_be_retried<S: Store>() {
    let fixture = ContractFixture::<S>::new(20);
    fixture.db.execute("UPDATE users SET email = REPEAT('x', 3000) WHERE id = 7");
    fixture.job.run().assert_totals(done(19).failed(1));
    fixture.assert_contains_users("id <> 7", &[]);
    let record = &fixture.job.query(&["--state", "failed"])[0];
    assert!(record["key"] == json!(["7"]) && record["cause"].is_string() && record["message"].is_string(), "{record}");

    fixture.db.execute(&format!("UPDATE users SET email = '{}' WHERE id = 7", format_email(7)));
    fixture.job.run_command(&["retry", "--json"]).assert_totals(done(20));
    fixture.assert_contains_users("TRUE", &[]);
}

pub fn preexisting_record_fails_as_conflict_and_is_unchanged<S: Store>() {
    let fixture = ContractFixture::<S>::new(20);
    fixture.store.insert_record(&format_email(7), "theirs");
    for command in ["run", "retry"] {
        fixture.job.run_command(&[command, "--json"]).assert_totals(done(19).failed(1));
        assert_eq!(query_causes(&fixture.job, "failed"), ["7 conflict"]);
        fixture.assert_contains_users("id <> 7", &["user7@example.test theirs"]);
    }
}

pub fn lost_request_or_response_causes_no_loss_or_duplicate<S: Store>() {
    for action in [ProxyAction::Disconnect, ProxyAction::DropResponse] {
        let fixture = ContractFixture::<S>::new(20);
        let match_count = Arc::default();
        fixture.proxy.on_request(on_first_match(S::COMMIT_MARKER.to_owned(), action, &match_count));
        fixture.assert_completes();
        assert!(match_count.load(SeqCst) >= 1, "no connection was cut");
    }
}

pub fn kill_after_send_causes_no_duplicate<S: Store>() {
    let fixture = ContractFixture::<S>::new(30);
    assert!(fixture.job.run_crashing_at("sent:2").was_killed());
    assert!(
        fixture.store.list_records().len() > fixture.job.run_status().parse_totals().done,
        "no record was left in doubt"
    );
    fixture.assert_completes();
}

pub fn run_continues_after_outage<S: Store>() {
    let fixture = ContractFixture::<S>::new(40);
    let (mut run, latch) = start_and_block(&fixture);
    fixture.proxy.stop();
    latch.open();
    run.wait_until("status reports the outage", || fixture.job.run_status().parse_json()["waiting"].is_string());
    fixture.proxy.resume();
    run.wait().assert_totals(done(40));
    fixture.assert_contains_users("TRUE", &[]);
}

pub fn outage_beyond_max_outage_stops_run_and_fails_no_record<S: Store>() {
    let fixture = ContractFixture::<S>::new(40);
    fixture.job.set("max_outage = '1s'");
    let (run, latch) = start_and_block(&fixture);
    fixture.proxy.stop();
    latch.open();
    let totals =
        run.wait().assert_exit_code(1).assert_stderr_contains(&fixture.proxy.address().to_string()).parse_totals();
    assert_eq!((totals.failed, totals.unknown), (0, 0));
    fixture.proxy.resume();
    fixture.assert_completes();
}

pub fn interrupt_leaves_ledger_consistent_with_target<S: Store>() {
    let fixture = ContractFixture::<S>::new(400);
    fixture.job.set("target.concurrency = 2");
    let (mut run, latch) = start_and_block(&fixture);
    run.send_signal(Signal::INT);
    run.wait_for_stderr("stopping");
    latch.open();
    let totals = run.wait().assert_exit_code(130).parse_totals();
    assert_eq!((totals.done, totals.failed, totals.unknown), (fixture.store.list_records().len(), 0, 0));
    fixture.assert_completes();
}

pub fn lost_ledger_is_detected_and_adopt_causes_no_duplicate<S: Store>() {
    let fixture = ContractFixture::<S>::new(30);
    fixture.job.run_command(&["run", "--limit", "20"]).assert_exit_code(0);
    // Simulates records that were delivered before their association rows were written.
    fixture.db.execute("DELETE FROM user_guid WHERE id > 15");
    std::fs::remove_dir_all(fixture.job.state_directory()).unwrap();
    fixture.job.run().assert_exit_code(1).assert_stderr_contains("--adopt");
    fixture.job.run_command(&["run", "--json", "--adopt"]).assert_totals(done(30));
    fixture.assert_contains_users("TRUE", &[]);
}

pub fn changed_target_address_requires_moved<S: Store>() {
    let fixture = ContractFixture::<S>::new(10);
    fixture.job.run_command(&["run", "--limit", "5"]).assert_exit_code(0);
    let other_proxy = Proxy::start(fixture.store.port());
    fixture.job.set(&fixture.store.settings(other_proxy.port()));
    fixture.job.run().assert_exit_code(2).assert_stderr_contains("--moved");
    fixture.assert_contains_users("id <= 5", &[]);
    fixture.job.run_command(&["run", "--json", "--moved"]).assert_totals(done(10));
    fixture.assert_contains_users("TRUE", &[]);
}

pub fn verify_reports_lost_record_and_repairs_it_once<S: Store>() {
    let fixture = ContractFixture::<S>::new(20);
    fixture.assert_completes();
    assert_eq!(get_counts(&run_verify(&fixture.job, &[], 0)), [20, 0, 0, 0]);
    fixture.store.delete_record(&format_email(7), &derive_guid("users/7"));
    assert_eq!(list_differences(&run_verify(&fixture.job, &[], 4)), ["missing 7"]);
    assert_eq!(run_verify(&fixture.job, &["--repair"], 0)["repaired"], 1);
    fixture.assert_contains_users("TRUE", &[]);
}
