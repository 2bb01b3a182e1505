//! Resumes the ledgers of earlier releases in `tests/ledgers`. Never regenerate an archive; add one for each new
//! format.

use std::process::Command;

use super::archives::*;
use super::storage::read_identity;
use super::*;

/// The release copied `build_table_sql(50)` with `--limit 20`. Row 7 failed, and the secondary index was deferred.
#[test]
fn format_1_ledger_is_read_and_resumed() {
    let source = format!("{}; UPDATE t SET s = 'far too long' WHERE id = 7", build_table_sql(50));
    let fixture =
        MysqlFixture::with_target_schema(&source, "CREATE TABLE t (id INT PRIMARY KEY, s VARCHAR(6), guid CHAR(36))")
            .with("guid_namespace = '${GUID_NAMESPACE}'\ntable.set.guid = '{{ guid }}'");
    std::fs::create_dir_all(fixture.job.state_directory()).unwrap();
    let archive = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/ledgers/format-1.tar.gz");
    assert!(
        Command::new("tar")
            .args(["-xzf", archive])
            .current_dir(fixture.job.state_directory())
            .status()
            .unwrap()
            .success()
    );

    assert_eq!(fixture.query_causes("failed"), ["7 too_long"]);
    fixture.job.run_command(&["export", "mappings"]).assert_exit_code(0).assert_stdout_contains(&derive_guid("t/20"));
    // The rows that the release wrote, marked so that a second write is detectable.
    fixture.target.execute("INSERT INTO t SELECT seq, 'old', '' FROM seq_1_to_20 WHERE seq <> 7");
    fixture.job.run_command(&["run", "--moved", "--json"]).assert_totals(done(49).failed(1));
    assert_eq!(fixture.target.query_column("SELECT CONCAT(MIN(id), ' ', COUNT(*)) FROM t WHERE s <> 'old'"), ["21 30"]);
    assert_eq!(list_indexes_and_foreign_keys(&fixture.target), list_indexes_and_foreign_keys(&fixture.source));
}

/// Later releases may add object members.
fn is_subset(expected: &Value, actual: &Value) -> bool {
    match (expected, actual) {
        (Value::Object(expected), Value::Object(actual)) => {
            expected.iter().all(|(name, value)| actual.get(name).is_some_and(|other| is_subset(value, other)))
        }
        (Value::Array(expected), Value::Array(actual)) => {
            expected.len() == actual.len() && expected.iter().zip(actual).all(|(left, right)| is_subset(left, right))
        }
        _ => expected == actual,
    }
}

#[track_caller]
fn assert_output_matches_release(job: &Job) {
    let outputs: [String; READ_COMMANDS.len()] = serde_json::from_str(&job.read("outputs.json")).unwrap();
    for (command, expected) in READ_COMMANDS.into_iter().zip(outputs) {
        let output = job.run_command(&Vec::from_iter(command.split(' ')));
        output.assert_exit_code(0);
        if command.starts_with("status") {
            assert!(is_subset(&serde_json::from_str(&expected).unwrap(), &output.parse_json()), "{expected}\n{output}");
        } else {
            assert_eq!(output.stdout, expected, "{command}");
        }
    }
}

#[track_caller]
fn assert_requires_moved(job: &Job, current_target: &str) {
    let output = job.run();
    output
        .assert_exit_code(2)
        .assert_stderr_contains(&read_identity(job)["the target"])
        .assert_stderr_contains(current_target)
        .assert_stderr_contains("--moved");
}

#[test]
fn killed_format_1_http_job_resumes_exactly_once() {
    let fixture = restore_http_job();
    let job = &fixture.job;
    assert_output_matches_release(job);
    assert_eq!(query_causes(job, "failed"), ["3 http_400"]);
    assert_eq!(fixture.query_record(15)["remote_id"], "u-14");
    // The API stored only a part of the request that is in doubt.
    for id in [16, 17] {
        fixture.api.insert_user(&json!({"guid": derive_guid(&format!("users/{id}")), "email": format_email(id)}));
    }

    assert_requires_moved(job, &fixture.api.url());
    assert_eq!(fixture.api.stats().registrations, 0);
    job.run_command(&["run", "--moved", "--json"]).assert_totals(done(29).failed(1));
    assert_eq!(fixture.query_record(17)["remote_id"], "u-16");
    fixture.restore_emails();
    job.run_command(&["retry", "--json"]).assert_totals(done(30));
    fixture.assert_exactly_once();
    job.run_command(&["verify", "--wait=0"]).assert_exit_code(0);
}

#[test]
fn killed_format_1_sharded_copy_resumes_and_builds_indexes() {
    let fixture = restore_sharded_job();
    assert_output_matches_release(&fixture.job);
    let count_indexes =
        || list_indexes_and_foreign_keys(&fixture.target).iter().filter(|line| line.contains("by_s")).count();
    let stored_count: usize = (0..3).map(|shard| fixture.target.count_rows(&format!("t_{shard}"))).sum();
    assert!(
        (fixture.job.run_status().parse_totals().done + 1..60).contains(&stored_count),
        "stored_count = {stored_count}"
    );
    assert_eq!(count_indexes(), 0);

    assert_requires_moved(&fixture.job, &format_address(&fixture.target));
    fixture.job.run_command(&["run", "--moved", "--json"]).assert_totals(done(60));
    for shard in 0..3 {
        let expected = fixture.source.query_rows(&format!("SELECT * FROM t WHERE id % 3 = {shard} ORDER BY id"));
        assert_eq!(fixture.target.query_rows(&format!("SELECT * FROM t_{shard} ORDER BY id")), expected);
        assert!(!show_create_table(&fixture.target, &format!("t_{shard}")).contains("rowferry"));
    }
    assert_eq!(count_indexes(), 3);
    fixture.job.run_command(&["verify", "--wait=0"]).assert_exit_code(0);
}

#[test]
fn killed_format_1_dynamodb_job_resumes_without_rewriting_done_items() {
    let fixture = restore_dynamodb_job();
    assert_output_matches_release(&fixture.job);
    let done_records = fixture.job.query(&["--state", "done"]);
    assert!((10..fixture.table.count_items()).contains(&done_records.len()), "{} records are done", done_records.len());

    assert_requires_moved(&fixture.job, &fixture.proxy.url());
    fixture.job.run_command(&["run", "--moved", "--json"]).assert_totals(done(40));
    fixture.assert_completes();
    let writes = fixture.proxy.filter_calls("PutItem");
    assert!(writes.len() >= 25, "{} writes", writes.len());
    for id in writes.iter().map(|call| &call.body["Item"]["id"]["N"]) {
        assert!(done_records.iter().all(|record| record["key"][0] != *id), "item {id} was written again");
    }
    fixture.job.run_command(&["verify", "--wait=0"]).assert_exit_code(0);
}
