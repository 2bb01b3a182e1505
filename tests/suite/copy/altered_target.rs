//! A target table that is altered while a run writes to it.

use std::sync::atomic::{AtomicUsize, Ordering};

use rowferry_test_support::job::Output;
use rowferry_test_support::proxy::{Proxy, ProxyAction};

use crate::support::*;

const TABLE: &str = "CREATE TABLE t (id INT PRIMARY KEY, s VARCHAR(20) CHARSET utf8mb4, at DATETIME(6))";

fn create_fixture(server: &mysql::Server, target_sql: &str) -> MysqlFixture {
    let series = generate_series(30);
    let rows = format!(
        "INSERT INTO t SELECT seq, CONCAT('é ', seq), '2020-01-01 00:00:00.6' + INTERVAL seq DAY FROM {series}"
    );
    MysqlFixture::on_server(server, &format!("{TABLE}; {rows}"), target_sql)
        .with("source.chunk_rows = 10\ntarget.concurrency = 1")
}

/// Blocks the second transaction that passes through `proxy` until the latch opens.
fn hold_second_transaction(proxy: &Proxy) -> Latch {
    let latch = Latch::default();
    let transaction_count = AtomicUsize::new(0);
    let handler_latch = latch.clone();
    proxy.on_request(move |request| {
        let is_begin = String::from_utf8_lossy(request).contains("START TRANSACTION");
        if is_begin && transaction_count.fetch_add(1, Ordering::SeqCst) == 1 {
            handler_latch.wait();
        }
        ProxyAction::Forward
    });
    latch
}

/// Executes `sql` in the target after the first batch of 10 rows is committed, and before the second is written.
fn run_with_change(fixture: &MysqlFixture, sql: &str) -> Output {
    let proxy = Proxy::start(fixture.target.port());
    fixture.job.set(&format!("target.url = '{}'", fixture.target.url_through(proxy.port())));
    let latch = hold_second_transaction(&proxy);
    let mut run = fixture.job.start();
    run.wait_until("the second transaction begins", || latch.arrival_count() > 0);
    fixture.target.execute(sql);
    latch.open();
    run.wait()
}

#[test]
fn column_change_stops_run_before_next_commit() {
    let swap = "CREATE TABLE u LIKE t; ALTER TABLE u MODIFY at DATETIME; INSERT INTO u SELECT * FROM t; RENAME TABLE t TO old, u TO t";
    let changes = [
        ("ALTER TABLE t MODIFY at DATETIME", "column `at` was datetime(6) and is now datetime."),
        ("ALTER TABLE t MODIFY s VARCHAR(20) CHARSET latin1", "is now varchar(20) CHARACTER SET latin1"),
        ("ALTER TABLE t MODIFY s VARCHAR(4)", "is now varchar(4)"),
        ("ALTER TABLE t DROP at", "column `at` was datetime(6) and no longer exists"),
        ("ALTER TABLE t DROP s, ADD s VARCHAR(20) CHARSET utf8mb4", "column `s` has another position"),
        ("ALTER TABLE t DROP at; ALTER TABLE t ADD at DATETIME(6)", "column `at` has lost its values"),
        (swap, "column `at` was datetime(6) and is now datetime."),
    ];
    for server in [mysql::mariadb(), mysql::mysql84()] {
        for (sql, expected) in changes {
            let fixture = create_fixture(server, "");
            run_with_change(&fixture, sql)
                .assert_exit_code(1)
                .assert_stderr_contains("table `t`")
                .assert_stderr_contains(expected)
                .assert_stderr_contains("run again");
            assert_eq!(fixture.target.count_rows("t"), 10, "{sql}");
        }
    }
}

#[test]
fn column_change_stops_run_before_nontransactional_table_is_written() {
    let fixture = create_fixture(mysql::mariadb(), &format!("{TABLE} ENGINE MyISAM"));
    run_with_change(&fixture, "ALTER TABLE t MODIFY at DATETIME")
        .assert_exit_code(1)
        .assert_stderr_contains("was datetime(6) and is now datetime.");
    assert_eq!(fixture.job.run_status().parse_totals().done, 10);
}

#[test]
fn column_change_after_last_write_to_table_stops_run() {
    let fixture = create_fixture(mysql::mariadb(), "").append_toml("[[table]]\nname = 'empty'");
    fixture.source.execute("CREATE TABLE empty LIKE t");
    run_with_change(&fixture, "ALTER TABLE empty MODIFY at DATETIME")
        .assert_exit_code(1)
        .assert_stderr_contains("table `empty`")
        .assert_stderr_contains("now datetime.");
}

#[test]
fn index_and_comment_changes_do_not_stop_run() {
    let sql = "ALTER TABLE t ADD KEY (s), COMMENT 'new', MODIFY at DATETIME(6) COMMENT 'new'; \
               ALTER TABLE t ADD extra INT DEFAULT 1 AFTER id; UPDATE t SET s = NULL WHERE id = 1";
    for server in [mysql::mariadb(), mysql::mysql84()] {
        let fixture = create_fixture(server, "");
        run_with_change(&fixture, sql).assert_totals(done(30));
        assert_eq!(fixture.target.count_rows("t WHERE MICROSECOND(at) = 600000"), 30);
    }
}

#[test]
fn trigger_created_during_run_fails_rows_that_it_modifies() {
    for server in [mysql::mariadb(), mysql::mysql84()] {
        let fixture = create_fixture(server, "");
        let trigger = "CREATE TRIGGER stamp BEFORE INSERT ON t FOR EACH ROW SET NEW.at = NOW()";
        run_with_change(&fixture, trigger).assert_totals(done(10).failed(20));
        assert_eq!(fixture.target.count_rows("t"), 10);
    }
}

#[test]
fn column_change_in_association_table_stops_run() {
    let fixture = HttpFixture::new(3).with("target.concurrency = 1");
    let latch = Latch::default();
    let handler_latch = latch.clone();
    fixture.api.inject_faults(move |_| {
        handler_latch.wait();
        None
    });
    let mut run = fixture.job.start();
    run.wait_until("the first request arrives", || latch.arrival_count() > 0);
    fixture.db.execute("ALTER TABLE user_guid MODIFY id FLOAT");
    latch.open();
    run.wait().assert_exit_code(1).assert_stderr_contains("table `user_guid`").assert_stderr_contains("is now float");
    assert_eq!(fixture.db.count_rows("user_guid"), 0);
}
