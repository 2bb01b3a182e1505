//! A resume while the killed run's COMMIT is still in progress, as when it waits for a semi-synchronous replica.

use rowferry_test_support::mysql::{Flavor, Options, Server};

use crate::support::*;

#[test]
fn resume_waits_for_slow_commit_and_writes_no_duplicates() {
    let rows = format!("INSERT INTO t (id, s) SELECT seq, 'a' FROM {}", generate_series(300));
    for flavor in [Flavor::MariaDb, Flavor::MySql84] {
        let server = Server::start(flavor, &Options::default());
        for (isolation, index) in
            [("REPEATABLE READ", ", KEY (id)"), ("READ COMMITTED", ", KEY (id)"), ("READ COMMITTED", "")]
        {
            let target_table = format!("CREATE TABLE t (own INT AUTO_INCREMENT PRIMARY KEY, id INT, s TEXT{index})");
            let fixture = MysqlFixture::on_server(
                &server,
                &format!("CREATE TABLE t (id INT PRIMARY KEY, s TEXT); {rows}"),
                &target_table,
            );
            fixture.target.execute(&format!("SET GLOBAL TRANSACTION ISOLATION LEVEL {isolation}"));
            assert!(fixture.job.run_crashing_at("gated").was_killed());
            let slow_commit = fixture.target.open_session();
            slow_commit.execute(&format!("START TRANSACTION; {rows}"));

            let mut run = fixture.job.start();
            let is_waiting =
                || fixture.target.query_rows("SHOW GLOBAL STATUS LIKE 'Innodb_row_lock_current_waits'")[0][1] != "0";
            rowferry_test_support::wait::wait_until("the run waits for a lock or ends", || {
                is_waiting() || run.has_exited()
            });
            slow_commit.execute("COMMIT");
            run.wait().assert_totals(done(300));
            assert_eq!(fixture.target.count_rows("t"), 300, "{flavor:?}, {isolation}");
        }
    }
}
