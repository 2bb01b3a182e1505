//! The command target.

use rowferry_test_support::wait;

use super::*;

#[test]
fn one_process_delivers_every_batch_and_remote_ids_are_associated() {
    let fixture = CommandFixture::new(12).with_lookup();

    fixture.job.run().assert_totals(done(12));

    fixture.assert_consistent();
    assert_eq!(fixture.db.count_rows("user_guid WHERE remote_id = CONCAT('id-', guid)"), 12);
    assert_eq!(read_child_lines(&fixture.job, "started").len(), 1);
    let requests = read_requests(&fixture.job);
    assert_eq!(requests[0], json!({"id": 1, "op": "send", "source": null, "table": null, "records": []}));
    let first_send = requests[1..].iter().find(|request| request["op"] == "send").unwrap();
    assert_eq!(first_send["table"], "users");
    assert_eq!(first_send["records"].as_array().unwrap().len(), 5);
    assert_eq!(
        first_send["records"][0],
        json!({"guid": derive_guid("users/1"), "fields": {"email": format_email(1), "note": null}})
    );
}

#[test]
fn each_outcome_applies_to_its_own_record() {
    let fixture = CommandFixture::new(10)
        .with_note(2, r#"{"outcome": "reject", "message": "too young"}"#)
        .with_note(3, r#"{"outcome": "duplicate"}"#)
        .with_note(4, r#"{"outcome": "doubt"}"#)
        .with_note(6, r#"once {"outcome": "retry"}"#)
        .with_note(7, r#"once {"outcome": "retry", "retry_after": 0.05}"#)
        .with_note(8, r#"{"outcome": "fine"}"#);

    fixture.job.run().assert_totals(done(6).failed(2).unknown(2));

    fixture.assert_consistent();
    for (id, cause) in [("2", "rejected"), ("3", "conflict"), ("4", "doubt"), ("8", "bad_reply")] {
        assert_eq!(fixture.job.query(&["--key", id])[0]["cause"], cause);
    }
    assert_eq!(fixture.job.query(&["--key", "2"])[0]["message"], "too young");
}

#[test]
fn stop_outcome_leaves_remaining_records_pending() {
    let fixture =
        CommandFixture::new(20).with_note(7, r#"once {"outcome": "stop", "message": "the licence has expired"}"#);

    let totals = fixture.job.run().assert_exit_code(1).assert_stderr_contains("the licence has expired").parse_totals();
    assert_eq!((totals.failed, totals.unknown), (0, 0));

    fixture.job.run().assert_totals(done(20));
    fixture.assert_consistent();
}

#[test]
fn lookup_resolves_stored_and_unstored_records_after_process_fault() {
    for (fault, expected_message) in PROCESS_FAULTS {
        let fixture = CommandFixture::new(20).with_lookup().with("target.timeout = '2s'");
        let fixture = fixture.with_note(7, &format!("once {fault}")).with_note(18, "once drop and die");

        fixture.job.run().assert_totals(done(20)).assert_stderr_contains(expected_message);

        fixture.assert_consistent();
        assert_eq!(read_child_lines(&fixture.job, "started").len(), 3, "{fault}");
    }
}

#[test]
fn process_fault_without_lookup_leaves_batch_unknown_and_not_resent() {
    for (fault, cause) in [("die", "command_died"), ("hang", "timeout"), ("print_garbage", "bad_reply")] {
        let fixture = CommandFixture::new(20).with("target.timeout = '2s'").with_note(7, &format!("once {fault}"));

        fixture.job.run().assert_totals(done(15).unknown(5));
        fixture.job.run().assert_totals(done(15).unknown(5));

        fixture.assert_consistent();
        assert_eq!(fixture.job.query(&["--key", "7"])[0]["cause"], cause);
    }
}

#[test]
fn lost_batch_is_resent_to_idempotent_program() {
    let fixture = CommandFixture::new(10).with("target.idempotent = true").with_note(6, "once drop and die");

    fixture.job.run().assert_totals(done(10));

    fixture.assert_consistent();
}

#[test]
fn record_that_always_crashes_program_fails_individually() {
    let fixture = CommandFixture::new(40).with_lookup().with_note(7, "drop and die");

    fixture.job.run().assert_totals(done(39).failed(1));

    fixture.assert_consistent();
    assert_eq!(fixture.job.query(&["--key", "7"])[0]["cause"], "command_died");
}

#[test]
fn lookup_that_finds_every_guid_stops_run() {
    let fixture = CommandFixture::new(10).with_lookup().with_note(6, "once drop and die");
    fixture.job.write("finds-all", "");

    fixture.job.run().assert_exit_code(1).assert_stderr_contains("random GUID");

    std::fs::remove_file(fixture.job.path("finds-all")).unwrap();
    fixture.job.run().assert_totals(done(10));
    fixture.assert_consistent();
}

#[test]
fn invalid_program_is_rejected_before_writing() {
    let fixture = CommandFixture::new(3).with("target.timeout = '2s'");
    for (command, expected_message) in INVALID_COMMANDS {
        fixture.job.set(&format!("target.command = {command}"));
        fixture.job.run().assert_exit_code(2).assert_stderr_contains(expected_message);
        assert!(!fixture.job.state_directory().exists() && !fixture.db.has_table("user_guid"));
    }
}

#[test]
fn child_process_exits_when_run_is_killed() {
    let fixture = CommandFixture::new(10).with_lookup().with_note(7, "once hang");
    let mut run = fixture.job.start();
    run.wait_until("the child hangs", || !read_child_lines(&fixture.job, "hanging").is_empty());
    let child = read_child_lines(&fixture.job, "hanging").remove(0);
    assert!(wait::is_process_alive(&child));

    run.kill();

    wait::wait_until("the child process has exited", || !wait::is_process_alive(&child));
    fixture.job.run().assert_totals(done(10));
    fixture.assert_consistent();
}

#[test]
fn secrets_echoed_by_program_are_redacted() {
    let password = "correct-horse-battery";
    let token = "vendor-token-83b1";
    let mut fixture =
        CommandFixture::new(1).with(r#"table.fields = { password = "{{ row.password }}", misc = "{{ row.email }}" }"#);
    fixture.db.execute(&format!(
        "ALTER TABLE users ADD password TEXT; UPDATE users SET password = '{password}', email = '{token}'"
    ));
    fixture.job = fixture.job.env("VENDOR_TOKEN", token);
    let fixture = fixture.with_note(1, "die");

    let run = fixture.job.run();

    run.assert_totals(done(0).unknown(1)).assert_stderr_contains("cannot go on");
    let all_output = format!("{}{}{:?}", run.stdout, run.stderr, fixture.job.query(&["--key", "1"]));
    assert!(!all_output.contains(password) && !all_output.contains(token), "{all_output}");
}

#[test]
fn ledger_rejects_changed_arguments_but_accepts_rotated_secret() {
    let fixture = CommandFixture::new(3).with("target.command = ['python3', 'child.py', '${SITE}', '${SITE_TOKEN}']");
    let job = fixture.job.env("SITE", "staging").env("SITE_TOKEN", "first-secret");
    job.run().assert_totals(done(3));

    let job = job.env("SITE_TOKEN", "second-secret");
    job.run().assert_totals(done(3));

    job.env("SITE", "production").run().assert_exit_code(2).assert_stderr_contains("belongs to another job");
}

#[test]
fn lookup_receives_fields_only_if_configured() {
    for (fields, expected) in [(false, Value::Null), (true, json!({"email": format_email(1), "note": "once die"}))] {
        let fixture = CommandFixture::new(1)
            .with_lookup()
            .with(&format!("target.lookup.fields = {fields}"))
            .with_note(1, "once die");

        fixture.job.run().assert_totals(done(1));

        let last = read_requests(&fixture.job).pop().unwrap();
        assert_eq!(last["op"], "lookup");
        assert_eq!(
            [&last["records"][0]["guid"], &last["records"][0]["fields"]],
            [&json!(derive_guid("users/1")), &expected]
        );
    }
}

#[test]
fn grandchild_processes_exit_with_run() {
    let fixture = CommandFixture::new(3)
        .with("target.command = ['sh', '-c', 'sleep 600 & echo $! > helper; exec python3 child.py']");

    fixture.job.run().assert_totals(done(3));

    wait::wait_until("the grandchild process has exited", || {
        !wait::is_process_alive(fixture.job.read("helper").trim())
    });
}
