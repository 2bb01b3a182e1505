//! The target, or the association table, loses records that it acknowledged.

use std::sync::Arc;

use rowferry_test_support::proxy::Proxy;

use super::*;

#[test]
fn rows_lost_after_limited_run_are_redelivered() {
    for change in ["DROP TABLE t", "TRUNCATE t", "DELETE FROM t WHERE id = 7"] {
        let fixture = MysqlFixture::new(&build_table_sql(500));
        fixture.job.run_command(&["run", "--limit", "100"]).assert_exit_code(0);
        fixture.target.execute(change);
        fixture.job.run().assert_totals(done(500)).assert_stderr_contains("delivering them again");
        fixture.assert_all_equal();
    }
}

#[test]
fn truncate_during_run_is_detected_at_end() {
    let fixture = MysqlFixture::new(&build_table_sql(900));
    change_during_run(&fixture.job, 1, || fixture.target.execute("TRUNCATE t")).assert_totals(done(900));
    fixture.assert_all_equal();
}

#[test]
fn target_restored_from_backup_during_run_receives_every_row() {
    let server = mysql::Server::start(mysql::Flavor::MariaDb, &mysql::Options::default());
    let mut fixture = MysqlFixture::from_databases(mysql::mariadb().create_database(), server.create_database())
        .with("table.to = 't{{ row.id | modulo(2) }}'");
    fixture.source.execute(&build_table_sql(1500));
    fixture.job.run_command(&["run", "--limit", "100"]).assert_exit_code(0);
    server.save_backup();
    change_during_run(&fixture.job, 200, || server.restore_backup()).assert_totals(done(1500));
    fixture.target.reconnect();
    assert_eq!(
        sorted([dump_rows(&fixture.target, "t0"), dump_rows(&fixture.target, "t1")].concat()),
        dump_rows(&fixture.source, "t")
    );
}

#[test]
fn loss_is_detected_after_reconnect_before_run_ends() {
    let fixture = MysqlFixture::new(&build_table_sql(50_000)).with("source.max_rows_per_second = 400");
    let proxy = Proxy::start(fixture.target.port());
    fixture.job.set(&format!("target.url = '{}'", fixture.target.url_through(proxy.port())));
    let mut run = fixture.job.start();
    run.wait_until("100 records are done", || fixture.job.run_status().parse_totals().done >= 100);
    fixture.target.execute("DELETE FROM t WHERE id <= 50");
    proxy.close_connections();
    run.wait_until("the lost rows are redelivered", || fixture.target.count_rows("t WHERE id <= 50") == 50);
    assert!(fixture.target.count_rows("t") < 25_000);
}

#[test]
fn foreign_rows_do_not_hide_lost_rows() {
    let fixture = MysqlFixture::with_target_schema(
        &build_table_sql(300),
        "CREATE TABLE t (id INT PRIMARY KEY, s VARCHAR(20)); INSERT INTO t VALUES (-1, 'seed')",
    );
    for added_count in [10, 25] {
        fixture.job.run().assert_totals(done(300));
        fixture.target.execute(&format!(
            "DELETE FROM t WHERE id BETWEEN 101 AND 110; INSERT INTO t SELECT {added_count}000 + seq, 'theirs' FROM seq_1_to_{added_count}"
        ));
        fixture.job.run().assert_totals(done(300));
        assert_eq!(fixture.target.count_rows("t WHERE s LIKE 'row %'"), 300);
    }
    assert_eq!(fixture.target.count_rows("t WHERE s NOT LIKE 'row %'"), 36);
}

#[test]
fn rows_deleted_from_both_sides_or_edited_in_target_are_not_rewritten() {
    let fixture = MysqlFixture::new(&build_table_sql(100)).with("target.on_conflict = 'update'");
    fixture.job.run().assert_totals(done(100));
    fixture.source.execute("DELETE FROM t WHERE id = 5; INSERT INTO t VALUES (200, 'new')");
    fixture.target.execute("DELETE FROM t WHERE id = 5; UPDATE t SET s = 'edited' WHERE id = 6");
    fixture.job.run().assert_totals(done(101));
    assert_eq!(fixture.target.query_column("SELECT s FROM t WHERE id IN (5, 6)"), ["edited"]);
}

#[test]
fn lost_update_is_written_again() {
    let fixture = MysqlFixture::with_target_schema(
        &build_table_sql(900),
        &format!("{}; UPDATE t SET s = 'old'", build_table_sql(900)),
    )
    .with("target.on_conflict = 'update'");
    change_during_run(&fixture.job, 50, || fixture.target.execute("UPDATE t SET s = 'old'")).assert_totals(done(900));
    fixture.assert_equal("t");
}

#[test]
fn lost_rows_with_guid_key_are_redelivered() {
    let fixture = MysqlFixture::with_target_schema(
        &build_table_sql(50),
        "CREATE TABLE t (guid CHAR(36) PRIMARY KEY, s VARCHAR(20))",
    )
    .with("guid_namespace = '${GUID_NAMESPACE}'\ntable.fields = { guid = '{{ guid }}', s = '{{ row.s }}' }");
    fixture.job.run().assert_totals(done(50));
    fixture.target.execute("DELETE FROM t LIMIT 9");
    fixture.job.run().assert_totals(done(50));
    assert_eq!(fixture.target.count_rows("t"), 50);
}

#[test]
fn keyless_table_with_lost_rows_is_copied_again() {
    let fixture = MysqlFixture::new("CREATE TABLE t (n INT); INSERT INTO t SELECT seq % 7 FROM seq_1_to_100");
    fixture.job.run().assert_totals(done(100));
    fixture.target.execute("DELETE FROM t LIMIT 3");
    fixture.job.run().assert_totals(done(100));
    fixture.assert_equal("t");
}

#[test]
fn table_that_repeatedly_loses_rows_stops_run() {
    let fixture = MysqlFixture::with_target_schema(
        &build_table_sql(20),
        "CREATE TABLE t (id INT PRIMARY KEY, s VARCHAR(20)); CREATE TABLE spare LIKE t",
    );
    let proxy = Proxy::start(fixture.target.port());
    let session = fixture.target.open_session();
    proxy.on_request(move |bytes| {
        if bytes.windows(8).any(|word| word == b"COUNT(*)") {
            session.execute("DELETE FROM t");
        }
        rowferry_test_support::proxy::ProxyAction::Forward
    });
    fixture.job.set(&format!("target.url = '{}'", fixture.target.url_through(proxy.port())));
    assert_eq!(
        fixture
            .job
            .run()
            .assert_exit_code(1)
            .assert_stderr_contains("has lost acknowledged records")
            .parse_totals()
            .done,
        0
    );
}

#[test]
fn lost_association_rows_are_written_again() {
    for change in ["DROP TABLE user_guid", "TRUNCATE user_guid", "DELETE FROM user_guid WHERE id = 7"] {
        let fixture = HttpFixture::batched(100);
        fixture.job.run_command(&["run", "--limit", "30"]).assert_exit_code(0);
        fixture.db.execute(change);
        fixture.assert_completes(100);
    }
    let fixture = HttpFixture::batched(900);
    change_during_run(&fixture.job, 1, || fixture.db.execute("TRUNCATE user_guid")).assert_totals(done(900));
    fixture.assert_exactly_once();
}

#[test]
fn association_table_added_later_is_backfilled() {
    let fixture = HttpFixture::batched(100);
    fixture.job.unset("table.association");
    fixture.job.run_command(&["run", "--limit", "30"]).assert_exit_code(0);
    fixture.with("table.association = 'user_guid'").assert_completes(100);
}

#[test]
fn records_lost_by_api_between_runs_are_redelivered() {
    let fixture = HttpFixture::batched(2000).with_lookup();
    fixture.job.run_command(&["run", "--limit", "1500"]).assert_exit_code(0);
    fixture.api.users()[1490..].iter().for_each(|user| fixture.api.delete_user(&user.guid));
    fixture.assert_completes(2000);
}

#[test]
fn records_lost_by_api_in_failover_are_redelivered() {
    // After a lost connection, the most recent records are rechecked. Otherwise only sampling detects the loss, so it
    // must be larger.
    for (lost_count, fault) in [(15, Some(Fault::Before(Response::Drop))), (200, None)] {
        let fixture = Arc::new(HttpFixture::batched(3000).with_lookup().with("target.concurrency = 2"));
        let weak_fixture = Arc::downgrade(&fixture);
        fixture.api.inject_faults(move |call| {
            let api = &weak_fixture.upgrade().filter(|_| call.number == 100)?.api;
            api.users().iter().rev().take(lost_count).for_each(|user| api.delete_user(&user.guid));
            fault.clone()
        });
        fixture.assert_completes(3000);
    }
}

#[test]
fn record_resolved_as_done_is_not_resent() {
    let fixture = HttpFixture::new(5).with_lookup();
    fixture.api.inject_faults(fault_for_user(3, Fault::Before(Response::status(409))));
    fixture.job.run().assert_totals(done(4).failed(1));
    fixture.api.clear_faults();
    fixture.job.run_command(&["resolve", "--as", "done", "--key", "3", "--remote-id", "theirs"]).assert_exit_code(0);
    fixture.job.run().assert_totals(done(5));
    assert_eq!(fixture.api.user_count(), 4);
}

#[test]
fn lookup_that_depends_on_changed_value_causes_no_duplicate() {
    let fixture = HttpFixture::new(20).with_lookup();
    fixture.job.set("target.lookup.found = \"{{ reply.total > 0 and row.note is none }}\"");
    fixture.job.run().assert_totals(done(20));
    set_note(&fixture.db, "users", 20, "changed");
    fixture.job.run().assert_totals(done(20));
    (10..20).for_each(|id| set_note(&fixture.db, "users", id, "changed"));
    fixture.job.run().assert_totals(done(9).unknown(11));
    assert_eq!(fixture.api.user_count(), 20);
}

#[test]
fn items_lost_by_dynamodb_are_written_again() {
    for fixture in DynamoDbFixture::in_both_modes(|| DynamoDbFixture::with_rows(60)) {
        fixture.job.run_command(&["run", "--limit", "40"]).assert_exit_code(0);
        (31..=40).for_each(|id: u32| fixture.table.delete(json!({"id": {"N": id.to_string()}})));
        fixture.assert_completes();
    }
}

#[test]
fn run_without_lookup_reports_reliance_on_acknowledgements() {
    HttpFixture::new(3)
        .job
        .run_command(&["run"])
        .assert_exit_code(0)
        .assert_stdout_contains("based only on the target's responses");
    assert!(
        !HttpFixture::new(3)
            .with_lookup()
            .job
            .run_command(&["run"])
            .assert_exit_code(0)
            .stdout
            .contains("based only on the target's responses")
    );
}
