//! `verify` exits with 0 only if every record was checked and matches.

use rowferry_test_support::proxy::{Proxy, ProxyAction};

use super::*;

#[test]
fn unchecked_records_fail_verification() {
    let fixture = HttpFixture::batched(3);
    fixture.job.run().assert_totals(done(3));
    fixture.job.run_command(&["verify"]).assert_exit_code(1).assert_stdout_contains("0 of 3 records were checked");

    let fixture = fixture.with_lookup();
    fixture.api.inject_lookup_faults(|guid| (guid == super::derive_guid("users/2")).then(|| Response::status(500)));
    fixture.job.run_command(&["verify"]).assert_exit_code(1).assert_stdout_contains("2 of 3 records were checked");
}

#[test]
fn unknown_record_with_deleted_row_gives_exit_code_3() {
    let fixture = HttpFixture::new(3);
    fixture.api.inject_faults(fault_for_user(2, Fault::After(Response::Drop)));
    fixture.job.run().assert_totals(done(2).unknown(1));
    fixture.db.execute("DELETE FROM users WHERE id = 2");
    assert_eq!(
        fixture.with_lookup().job.run_command(&["verify", "--json"]).assert_exit_code(3).parse_json()["unknown"],
        1
    );
}

#[test]
fn row_concurrently_deleted_from_both_sides_does_not_hide_extra_row() {
    for fields in ["", "table.fields = { id = '{{ row.id * 1 }}', s = '{{ row.s }}' }"] {
        let fixture = MysqlFixture::with_target_schema(
            &build_table_sql(50),
            "CREATE TABLE t (id INT PRIMARY KEY, s VARCHAR(20))",
        )
        .with(fields);
        let proxy = Proxy::start(fixture.target.port());
        fixture.job.set(&format!("target.url = '{}'", fixture.target.url_through(proxy.port())));
        fixture.job.run().assert_totals(done(50));
        fixture.target.execute("INSERT INTO t VALUES (99, 'extra')");
        let sessions = [fixture.source.open_session(), fixture.target.open_session()];
        proxy.on_request(move |bytes| {
            if bytes.windows(8).any(|word| word == b"COUNT(*)") {
                sessions.iter().for_each(|session| session.execute("DELETE FROM t WHERE id = 1"));
            }
            ProxyAction::Forward
        });
        assert_eq!(
            fixture.job.run_command(&["verify", "--json", "--wait", "0"]).assert_exit_code(4).parse_json()["extra"],
            1
        );
    }
}

#[test]
fn failed_repair_is_not_counted_as_repaired() {
    let fixture =
        MysqlFixture::new("CREATE TABLE t (id INT PRIMARY KEY, s CHAR(1) UNIQUE); INSERT INTO t VALUES (1, 'a')");
    fixture.job.run().assert_totals(done(1));
    fixture.source.execute("DELETE FROM t; INSERT INTO t VALUES (2, 'a')");
    let output = fixture.job.run_command(&["verify", "--json", "--repair", "--wait", "0"]);
    let report = output
        .assert_exit_code(4)
        .assert_stderr_contains("could not be repaired")
        .assert_stderr_contains("Duplicate entry")
        .parse_json();
    assert_eq!((&report["repaired"], &report["unrepaired"]), (&json!(0), &json!(1)));
}

#[test]
fn repair_without_differences_still_raises_auto_increment() {
    let fixture = MysqlFixture::new("CREATE TABLE t (id INT AUTO_INCREMENT PRIMARY KEY); INSERT INTO t VALUES (1)");
    fixture.job.run().assert_totals(done(1));
    fixture.source.execute("INSERT INTO t VALUES (5); DELETE FROM t WHERE id = 5");
    fixture.job.run_command(&["verify", "--repair", "--wait", "0"]).assert_exit_code(0);
    assert!(show_create_table(&fixture.target, "t").contains("AUTO_INCREMENT=6"));
}

#[test]
fn record_no_longer_skipped_by_pipe_is_missing_and_repaired() {
    let fixture = HttpFixture::new(3).with_lookup().with("table.pipe = ['python3', 'child.py']");
    write_child_script(&fixture.job);
    set_note(&fixture.db, "users", 2, r#"{"skip": "a draft"}"#);
    fixture.job.run().assert_totals(done(2).skipped(1));
    assert_eq!(
        fixture.job.run_command(&["verify", "--json", "--wait", "0"]).assert_exit_code(0).parse_json()["skipped"],
        1
    );

    set_note(&fixture.db, "users", 2, "published");
    fixture.job.run_command(&["verify", "--wait", "0"]).assert_exit_code(4).assert_stdout_contains("missing: users 2");
    fixture.job.run_command(&["verify", "--repair", "--wait", "0"]).assert_exit_code(0);
    fixture.assert_exactly_once();
}
