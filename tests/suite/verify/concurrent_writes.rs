//! Verifying while the application writes to both sides.

use std::mem::DropGuard;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use rowferry_test_support::proxy::{Proxy, ProxyAction};

use super::*;

const TABLE: &str = "CREATE TABLE t (id INT PRIMARY KEY, version INT NOT NULL)";

#[test]
fn backfill_with_dual_writes_converges_without_false_difference_or_stale_write() {
    let trigger_sql = "CREATE TABLE stale_writes (id INT); CREATE TRIGGER watch AFTER UPDATE ON t FOR EACH ROW \
                 INSERT INTO stale_writes SELECT NEW.id FROM DUAL WHERE NEW.version < OLD.version";
    let fixture = MysqlFixture::with_target_schema(
        &format!("{TABLE}; INSERT INTO t SELECT seq, 0 FROM seq_1_to_2000"),
        &format!("{TABLE}; {trigger_sql}"),
    );
    let fixture = fixture.with("target.on_conflict = 'keep'\nsource.chunk_rows = 100");
    let source = fixture.source.open_session();
    let target = fixture.target.open_session();
    let should_stop = &AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let mut random = fastrand::Rng::with_seed(1);
            for version in (1..).take_while(|_| !should_stop.load(SeqCst)) {
                let id = random.u32(1..=2000);
                let sql = match random.u8(..10) {
                    0 => format!("INSERT IGNORE INTO t VALUES (2000 + {version}, {version})"),
                    // This has no effect on a target row that the backfill has read but not yet written.
                    1..5 => format!("UPDATE t SET version = {version} WHERE id = {id}"),
                    _ => format!("INSERT INTO t VALUES ({id}, {version}) ON DUPLICATE KEY UPDATE version = {version}"),
                };
                source.execute(&sql);
                std::thread::sleep(millis(3));
                target.execute(&sql);
            }
        });
        let _stop_guard = DropGuard::new(should_stop, |should_stop| should_stop.store(true, SeqCst));
        fixture.job.run().assert_exit_code(0);
        fixture.job.run_command(&["verify", "--repair", "--kept", "--wait=1s"]).assert_exit_code(0);
        fixture.job.run_command(&["verify", "--kept", "--wait=1s"]).assert_exit_code(0);
    });
    fixture.assert_equal("t");
    assert_eq!(fixture.target.count_rows("stale_writes"), 0);
}

#[test]
fn repair_does_not_overwrite_concurrent_update() {
    let fixture = MysqlFixture::new(&format!("{TABLE}; INSERT INTO t VALUES (1, 1), (2, 1)"));
    let proxy = Proxy::start(fixture.target.port());
    fixture.job.set(&format!("target.url = '{}'", fixture.target.url_through(proxy.port())));
    fixture.job.run().assert_totals(done(2));
    fixture.target.execute("UPDATE t SET version = 0");
    let mut sessions = Some([fixture.source.open_session(), fixture.target.open_session()]);
    proxy.on_request(move |bytes| {
        if String::from_utf8_lossy(bytes).contains("START TRANSACTION") {
            sessions
                .take()
                .iter()
                .flatten()
                .for_each(|session| session.execute("UPDATE t SET version = 2 WHERE id = 1"));
        }
        ProxyAction::Forward
    });
    let report = run_verify(&fixture.job, &["--repair"], 0);
    assert_eq!(
        (fixture.target.query_column("SELECT version FROM t ORDER BY id"), &report["repaired"]),
        (vec!["2".into(), "1".into()], &json!(2))
    );
    assert_eq!(fixture.source.query_value("SELECT version FROM t WHERE id = 1"), "2");
}

#[test]
fn late_commit_is_reported_missing() {
    let fixture = MysqlFixture::new(&format!("{TABLE}; INSERT INTO t VALUES (51, 0)"));
    let uncommitted_session = fixture.source.open_session();
    uncommitted_session.execute("BEGIN; INSERT INTO t VALUES (50, 0)");
    fixture.job.run().assert_totals(done(1));
    uncommitted_session.execute("COMMIT");
    assert_eq!(list_differences(&run_verify(&fixture.job, &[], 4)), ["missing 50"]);
}
