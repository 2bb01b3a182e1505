//! Lost connections, lock timeouts, deadlocks and restarts of the MySQL target.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rowferry_test_support::mysql::{Flavor, Options, Server};
use rowferry_test_support::proxy::{Proxy, ProxyAction};

use crate::outages::on_first_match;
use crate::support::*;

#[test]
fn batch_is_written_once_after_disconnect_at_any_statement() {
    for server in [mysql::mariadb(), mysql::mysql84()] {
        for (text, action) in [
            ("row 150", ProxyAction::Disconnect),
            ("row 150", ProxyAction::DropResponse),
            ("COMMIT", ProxyAction::Disconnect),
            ("COMMIT", ProxyAction::DropResponse),
            ("ALTER TABLE", ProxyAction::DropResponse),
        ] {
            let fixture = MysqlFixture::from_databases(mysql::mariadb().create_database(), server.create_database())
                .with("source.chunk_rows = 100");
            fixture.source.execute(&build_table_sql(300));
            let proxy = Proxy::start(fixture.target.port());
            let match_count = Arc::<AtomicUsize>::default();
            fixture.job.set(&format!("target.url = '{}'", fixture.target.url_through(proxy.port())));
            proxy.on_request(on_first_match(text.into(), action, &match_count));
            fixture.job.run().assert_totals(done(300));
            fixture.assert_all_equal();
            assert!(match_count.load(Ordering::SeqCst) >= 1, "no connection was cut");
        }
    }
}

#[test]
fn lock_wait_timeout_and_deadlock_are_retried() {
    let server =
        Server::start(Flavor::MariaDb, &Options { arguments: &["--innodb-lock-wait-timeout=1"], ..Options::default() });
    let fixture = MysqlFixture::on_server(&server, &build_table_sql(20), "CREATE TABLE t (id INT PRIMARY KEY, s TEXT)");
    let other_session = fixture.target.open_session();
    // The larger transaction wins a deadlock.
    other_session.execute("BEGIN; INSERT INTO t SELECT seq, '' FROM seq_10_to_1000");
    let mut run = fixture.job.start();
    let get_status_counter = |name: &str| {
        fixture.target.query_rows(&format!("SHOW GLOBAL STATUS LIKE '{name}'"))[0][1].parse::<usize>().unwrap()
    };
    run.wait_until("the retry waits for a row lock", || get_status_counter("Innodb_row_lock_waits") >= 2);
    other_session.execute("INSERT INTO t VALUES (1, ''); ROLLBACK");
    run.wait().assert_totals(done(20));
    fixture.assert_equal("t");
    assert_eq!(get_status_counter("Innodb_deadlocks"), 1);
}

#[test]
fn run_continues_after_target_restart() {
    let server = Server::start(Flavor::MariaDb, &Options::default());
    let mut fixture = MysqlFixture::from_databases(mysql::mariadb().create_database(), server.create_database())
        .with("source.chunk_rows = 2");
    fixture.source.execute(&build_table_sql(2000));
    let mut run = fixture.job.start();
    run.wait_until("the run has started writing", || {
        fixture.target.has_table("t") && fixture.target.count_rows("t") > 0
    });
    server.stop();
    server.resume();
    run.wait().assert_totals(done(2000));
    fixture.target.reconnect();
    fixture.assert_all_equal();
}
