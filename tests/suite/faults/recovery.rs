//! Recovery after a run was killed or suspended, or lost its ledger.

use std::fs;

use rowferry_test_support::proxy::Proxy;

use super::*;

/// Longer than the 2 s after which a run must renew its advisory lock before it sends again.
const SUSPENSION_DURATION: Duration = millis(2500);

fn create_job_without_association(user_count: usize) -> HttpFixture {
    let fixture = HttpFixture::batched(user_count).with_lookup();
    fixture.job.unset("table.association");
    fixture
}

#[test]
fn new_ledger_for_delivered_records_stops_run_until_adopted() {
    for limit in ["1", "60"] {
        let fixture = create_job_without_association(100);
        fixture.job.run_command(&["run", "--limit", limit]).assert_exit_code(0);
        fixture.job.set("state = 'renamed'");
        fixture.job.run().assert_exit_code(1).assert_stderr_contains("--adopt");
        fixture.job.run_command(&["run", "--json", "--adopt"]).assert_totals(done(100));
        assert_stored_once(&fixture);
    }
}

#[test]
fn new_ledger_is_detected_if_only_later_keys_were_delivered() {
    for condition in ["id > 4990", "id BETWEEN 600 AND 900", "id BETWEEN 4300 AND 4400"] {
        let fixture = create_job_without_association(5000).with(&format!("table.where = '{condition}'"));
        fixture.job.run().assert_exit_code(0);
        fixture.job.set("state = 'renamed'");
        fixture.job.unset("table.where");
        fixture.job.run().assert_exit_code(1).assert_stderr_contains("--adopt");
        fixture.assert_no_duplicates();
    }
}

#[test]
fn stale_ledger_backup_stops_run() {
    // The later run delivered an unread range, or rows that were inserted into one that was read.
    for is_in_read_range in [false, true] {
        let fixture = create_job_without_association(0);
        add_users(&fixture.db, 100..150);
        fixture.job.run().assert_totals(done(50));
        copy_directory(&fixture.job.state_directory(), &fixture.job.path("backup"));
        add_users(&fixture.db, if is_in_read_range { 1..20 } else { 200..219 });
        fixture.job.run().assert_totals(done(69));
        fs::remove_dir_all(fixture.job.state_directory()).unwrap();
        copy_directory(&fixture.job.path("backup"), &fixture.job.state_directory());
        fixture.job.run().assert_exit_code(1).assert_stderr_contains("--adopt");
        assert_stored_once(&fixture);
    }
}

#[test]
fn adopt_without_lookup_sends_no_possibly_delivered_record() {
    for has_association in [true, false] {
        let fixture = HttpFixture::batched(100);
        fixture.job.run_command(&["run", "--limit", "60"]).assert_exit_code(0);
        fixture.db.execute("DELETE FROM user_guid WHERE id > 40");
        if !has_association {
            fixture.job.unset("table.association");
        }
        fixture.job.run_command(&["reset", "--yes"]).assert_exit_code(0);
        let done_count = if has_association { 40 } else { 0 };
        fixture
            .job
            .run_command(&["run", "--json", "--adopt"])
            .assert_totals(done(done_count).unknown(100 - done_count));
        assert_eq!(fixture.api.user_count(), 60);

        fixture.job.write("unsent.csv", (61..=100).fold("key\n".to_owned(), |csv, id| format!("{csv}{id}\n")));
        fixture
            .job
            .run_command(&["retry", "--json", "--unknown", "--from", "unsent.csv"])
            .assert_totals(done(done_count + 40).unknown(60 - done_count));
        assert_stored_once(&fixture);
    }
}

#[test]
fn suspended_run_sends_nothing_after_another_host_finishes() {
    for has_lookup in [true, false] {
        let fixture =
            create_job_without_association(600).with("target = { concurrency = 1, max_requests_per_second = 10 }");
        if !has_lookup {
            fixture.job.unset("target.lookup");
        }
        let proxy = Proxy::start(fixture.db.port());
        let second_host = Job::new(BINARY, &fixture.job.read("job.toml"));
        second_host.unset("target.max_requests_per_second");
        fixture.job.set(&format!("source.url = '{}'", fixture.db.url_through(proxy.port())));
        let (mut run, latch) = fixture.start_and_block(2);
        run.send_signal(Signal::STOP);
        latch.open();
        // Closes the idle session, as the server would after `wait_timeout`.
        proxy.close_connections();
        let suspended_at = std::time::Instant::now();
        second_host.run_command(&["run", "--adopt"]);
        std::thread::sleep(SUSPENSION_DURATION.saturating_sub(suspended_at.elapsed()));
        let stored_count = fixture.api.user_count();
        run.send_signal(Signal::CONT);
        run.wait().assert_exit_code(1).assert_stderr_contains(if has_lookup { "--adopt" } else { "lost its lock" });
        assert_eq!(fixture.api.user_count(), stored_count);
    }
}

#[test]
fn suspended_run_continues_if_its_lock_is_free() {
    let fixture = HttpFixture::batched(200).with_lookup().with("target.concurrency = 1");
    let proxy = Proxy::start(fixture.db.port());
    fixture.job.set(&format!("source.url = '{}'", fixture.db.url_through(proxy.port())));
    let (mut run, latch) = fixture.start_and_block(2);
    run.send_signal(Signal::STOP);
    latch.open();
    proxy.close_connections();
    std::thread::sleep(SUSPENSION_DURATION);
    run.send_signal(Signal::CONT);
    run.wait().assert_totals(done(200));
    fixture.assert_exactly_once();
}

#[test]
fn mysql_rows_changed_while_in_doubt_are_updated() {
    let sql = "CREATE TABLE t (id INT PRIMARY KEY, s VARCHAR(20), n INT, doc LONGTEXT);
        INSERT INTO t VALUES (1, 'a', 1, '{\"b\":1, \"a\":2}'), (2, NULL, 2, '[]'), (3, 'c', 3, NULL)";
    let target_sql = "CREATE TABLE t (id INT PRIMARY KEY, s VARCHAR(30), n DECIMAL(5,2), doc JSON)";
    for (fixture, on_conflict) in MysqlFixture::on_each_server(sql, target_sql).into_iter().zip(["keep", "fail"]) {
        fixture.job.set(&format!("target.on_conflict = '{on_conflict}'"));
        assert!(fixture.job.run_crashing_at("sent:1").was_killed());
        // The second version is recorded and never written, so the first must still be recognized.
        fixture.source.execute("UPDATE t SET s = 'second'");
        assert!(fixture.job.run_crashing_at("read:1").was_killed());
        fixture.source.execute("UPDATE t SET s = 'third' WHERE id < 3");
        fixture.job.run().assert_totals(done(3));
        assert_eq!(fixture.target.query_column("SELECT s FROM t ORDER BY id"), ["third", "third", "second"]);
    }
}

#[test]
fn foreign_row_with_key_in_doubt_is_not_overwritten() {
    let fixture = MysqlFixture::new(&build_table_sql(5));
    assert!(fixture.job.run_crashing_at("gated:1").was_killed());
    fixture.target.execute("INSERT INTO t VALUES (2, 'theirs'), (3, 'theirs')");
    fixture.source.execute("UPDATE t SET s = 'changed'; DELETE FROM t WHERE id = 3");
    fixture.job.run().assert_totals(done(3).failed(1).skipped(1));
    assert_eq!(fixture.target.count_rows("t WHERE s = 'theirs'"), 2);
}

#[test]
fn dynamodb_items_changed_while_in_doubt_are_updated() {
    let fixture = DynamoDbFixture::with_rows(5);
    assert!(fixture.job.run_crashing_at("sent:1").was_killed());
    assert!(fixture.table.count_items() > 0);
    fixture.db.execute("UPDATE t SET s = 'changed'");
    fixture.assert_completes();
}

/// All rows are in shard 0, and a run is killed after it has written them.
fn create_killed_sharded_copy() -> MysqlFixture {
    let fixture = MysqlFixture::new(
        "CREATE TABLE t (id INT PRIMARY KEY, shard INT); INSERT INTO t SELECT seq, 0 FROM seq_1_to_200",
    )
    .with("table.to = 't{{ row.shard }}'");
    assert!(fixture.job.run_crashing_at("sent:1").was_killed());
    assert_eq!(fixture.target.count_rows("t0"), 200);
    fixture
}

#[test]
fn row_rerouted_while_in_doubt_is_stored_in_exactly_one_shard() {
    let fixture = create_killed_sharded_copy();
    fixture.source.execute("UPDATE t SET shard = 1 WHERE id % 2 = 1");
    fixture.job.run().assert_totals(done(200));
    assert_eq!(
        sorted([dump_rows(&fixture.target, "t0"), dump_rows(&fixture.target, "t1")].concat()),
        dump_rows(&fixture.source, "t")
    );
}

#[test]
fn sharded_row_deleted_while_in_doubt_is_done_or_skipped() {
    let fixture = create_killed_sharded_copy();
    fixture.source.execute("DELETE FROM t WHERE id IN (1, 2)");
    fixture.target.execute("DELETE FROM t0 WHERE id = 2");
    fixture.job.run().assert_totals(done(199).skipped(1));
    assert_eq!(fixture.query_causes("skipped"), ["2 row_gone"]);
}

#[test]
fn panic_on_ledger_thread_terminates_process() {
    let fixture = HttpFixture::new(50);
    let run = ChildProcess::spawn(fixture.job.build_command(&["run"]).env("ROWFERRY_CRASH_AT", "panic-in-commit"));
    assert!(!run.wait_with_timeout(Duration::from_secs(30)).assert_stderr_contains("panicked").status.success());
}
