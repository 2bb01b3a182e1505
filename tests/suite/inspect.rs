//! `status`, `query` and `export`.

use std::io::Read;
use std::process::Stdio;

use crate::support::*;

/// Users 1 to 6, of whom 2 and 4 failed and 5 is unknown.
pub fn create_mixed_state_fixture() -> HttpFixture {
    let fixture = HttpFixture::new(6);
    fixture.set_invalid_emails("2, 4");
    fixture.api.inject_faults(inject_once(fault_for_user(5, Fault::After(Response::Drop))));
    fixture.job.run().assert_totals(done(3).failed(2).unknown(1));
    fixture
}

fn list_keys(records: &[Value]) -> Vec<&str> {
    sorted(records.iter().map(|record| record["key"][0].as_str().unwrap()))
}

#[test]
fn status_reports_totals_and_causes_per_table() {
    let fixture = create_mixed_state_fixture();
    let status = fixture.job.run_status();
    assert_eq!(status.assert_exit_code(0).parse_totals(), done(3).failed(2).unknown(1));
    let status = status.parse_json();
    assert_eq!((&status["complete"], &status["running"]), (&json!(true), &json!(false)));
    let table = &status["tables"][0];
    assert_eq!(
        (&table["table"], &table["read"], &table["causes"]["http_400"]),
        (&json!("users"), &json!(6), &json!(2))
    );
    for name in ["rate", "eta_seconds", "waiting"] {
        assert!(status.get(name).is_some(), "no {name} in {status}");
    }
    for name in ["source", "complete", "estimated_rows", "position"] {
        assert!(table.get(name).is_some(), "no {name} in {table}");
    }
    fixture
        .job
        .run_command(&["status"])
        .assert_exit_code(0)
        .assert_stdout_contains("users")
        .assert_stdout_contains("http_400");
}

#[test]
fn read_only_commands_create_no_state() {
    let fixture = HttpFixture::new(3);
    for arguments in [&["status"][..], &["query", "--key", "1"], &["export", "failures"]] {
        let output = fixture.job.run_command(arguments);
        std::assert_matches!(output.status.code(), Some(0..=2), "{output}");
    }
    assert!(!fixture.job.state_directory().exists());
}

#[test]
fn query_finds_record_by_key_guid_or_remote_id() {
    let fixture = create_mixed_state_fixture();
    let guid = derive_guid("users/3");
    let remote_id = fixture.db.query_value("SELECT remote_id FROM user_guid WHERE id = 3");
    let expected = json!({
        "source": fixture.query_record(3)["source"], "table": "users", "key": ["3"], "state": "done",
        "guid": guid, "remote_id": remote_id, "cause": null, "message": null,
    });
    for selector in [["--key", "3"], ["--guid", &guid], ["--guid", &guid.to_uppercase()], ["--remote-id", &remote_id]] {
        assert_eq!(fixture.job.query(&selector), std::slice::from_ref(&expected));
    }
    fixture.job.run_command(&["query", "--key", "3"]).assert_exit_code(0).assert_stdout_contains(&guid);
    assert_eq!(fixture.job.query(&["--key", "99"]).len(), 0);
}

#[test]
fn query_lists_records_by_state() {
    let fixture = create_mixed_state_fixture();
    for (state, expected) in
        [("done", &["1", "3", "6"][..]), ("failed", &["2", "4"]), ("unknown", &["5"]), ("pending", &[])]
    {
        assert_eq!(list_keys(&fixture.job.query(&["--state", state])), expected);
    }
}

#[test]
fn negative_key_is_not_parsed_as_option() {
    let fixture = HttpFixture::from_sql("CREATE TABLE users (id INT PRIMARY KEY); INSERT INTO users VALUES (-5), (5)");
    fixture.job.run().assert_totals(done(2));
    assert_eq!(list_keys(&fixture.job.query(&["--key", "-5"])), ["-5"]);
}

#[test]
fn invalid_query_is_usage_error() {
    let fixture = create_mixed_state_fixture();
    for arguments in [&[][..], &["--state", "lost"], &["--guid", "xyz"], &["--key", "1", "--table", "usres"]] {
        fixture.job.run_command(&[&["query"], arguments].concat()).assert_exit_code(2);
    }
}

#[test]
fn failures_and_mappings_are_exported_as_csv() {
    let fixture = create_mixed_state_fixture();
    let failures = fixture.job.run_command(&["export", "failures"]);
    failures.assert_exit_code(0).assert_stdout_contains(&format!(
        "users,2,{},failed,http_400,broken2 is not an email address",
        derive_guid("users/2")
    ));
    failures.assert_stdout_contains(&format!("users,5,{},unknown,connection_lost,", derive_guid("users/5")));
    assert!(failures.stdout.starts_with("source,table,key,guid,state,cause,message"));
    assert_eq!(failures.stdout.lines().count(), 4);

    assert_eq!(fixture.job.run_command(&["export", "mappings", "--output", "map.csv"]).assert_exit_code(0).stdout, "");
    let mappings = fixture.job.read("map.csv");
    assert_eq!(mappings.lines().next(), Some("source,table,key,guid,remote_id"));
    let exported = mappings.lines().skip(1).map(|line| line.split_once(',').unwrap().1);
    assert_eq!(
        sorted(exported),
        fixture.db.query_column("SELECT CONCAT_WS(',', 'users', id, guid, remote_id) FROM user_guid ORDER BY id")
    );
}

#[test]
fn json_export_has_one_record_per_line() {
    let output = create_mixed_state_fixture().job.run_command(&["export", "failures", "--json"]);
    let records: Vec<Value> =
        output.assert_exit_code(0).stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(list_keys(&records), ["2", "4", "5"]);
}

#[test]
fn read_only_commands_need_no_database_or_secret() {
    let fixture = create_mixed_state_fixture();
    fixture.job.set("source.url = '${SOURCE_URL}'\ntarget.headers.Authorization = '${TOKEN}'");
    fixture.api.stop();
    let run_without_env = |arguments| ChildProcess::spawn(fixture.job.build_command(arguments).env_clear()).wait();
    assert_eq!(run_without_env(&["status", "--json"]).parse_totals().done, 3);
    let guid = derive_guid("users/3");
    run_without_env(&["query", "--key", "3"]).assert_exit_code(0).assert_stdout_contains(&guid);
    run_without_env(&["export", "mappings"]).assert_exit_code(0).assert_stdout_contains(&guid);
}

#[test]
fn read_only_commands_work_during_run_with_long_state_path() {
    for state in ["state/job".to_owned(), "deep/".repeat(40)] {
        let fixture = HttpFixture::new(50).with(&format!("state = '{state}'\ntarget.concurrency = 1"));
        fixture.set_invalid_emails("2");
        let (mut run, latch) = fixture.start_and_block(10);
        run.wait_until("status reports 9 done records", || fixture.job.run_status().parse_totals().done == 9);

        let status = fixture.job.run_status().parse_json();
        assert_eq!((&status["running"], &status["complete"]), (&json!(true), &json!(false)));
        fixture.assert_record(2, "failed", "http_400");
        assert_eq!(fixture.query_record(11)["state"], "pending");
        fixture.job.run_command(&["export", "failures"]).assert_exit_code(0).assert_stdout_contains("broken2");
        assert_eq!(fixture.job.run_command(&["export", "mappings"]).assert_exit_code(0).stdout.lines().count(), 10);
        latch.open();
        run.wait().assert_totals(done(49).failed(1));
    }
}

#[test]
fn status_after_kill_reports_not_running() {
    let fixture = HttpFixture::new(20);
    let (run, latch) = fixture.start_and_block(10);
    run.kill();
    latch.open();
    let status = fixture.job.run_status().assert_exit_code(0).parse_json();
    assert_eq!((&status["running"], &status["complete"]), (&json!(false), &json!(false)));
}

#[test]
fn concurrent_readers_of_stopped_job_succeed() {
    let fixture = create_mixed_state_fixture();
    for reader in [(); 4].map(|()| fixture.job.spawn(&["status", "--json"])) {
        assert_eq!(reader.wait().assert_exit_code(0).parse_totals().done, 3);
    }
}

#[test]
fn export_to_closed_pipe_exits_without_error() {
    let fixture = HttpFixture::batched(5000).with("target.batch = 500");
    fixture.job.run().assert_totals(done(5000));
    let mut export = fixture
        .job
        .build_command(&["export", "mappings"])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    export.stdout.take().unwrap().read_exact(&mut [0; 10]).unwrap();
    let output = export.wait_with_output().unwrap();
    assert_eq!((output.status.code(), String::from_utf8_lossy(&output.stderr).as_ref()), (Some(0), ""));
}

#[test]
fn readers_time_out_on_suspended_run_before_and_during_response() {
    let fixture = HttpFixture::batched(20_000).with("target.batch = 1000\ntarget.concurrency = 1");
    let (mut run, latch) = fixture.start_and_block(18);
    // Its output is far larger than the buffers between the two processes, and is not read yet.
    let mut query = fixture.job.build_command(&["query", "--state", "done"]);
    let mut query = query.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut stdout = query.stdout.take().unwrap();
    stdout.read_exact(&mut [0]).unwrap();
    run.send_signal(Signal::STOP);
    std::thread::spawn(move || std::io::copy(&mut stdout, &mut std::io::sink()));

    for reader in [&["status"][..], &["export", "failures"]].map(|arguments| fixture.job.spawn(arguments)) {
        reader.wait_with_timeout(Duration::from_secs(40)).assert_exit_code(1).assert_stderr_contains("did not answer");
    }
    let output = query.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("did not answer"));
    run.send_signal(Signal::CONT);
    fixture.job.run_status().assert_exit_code(0);
    latch.open();
    run.wait().assert_totals(done(20_000));
}
