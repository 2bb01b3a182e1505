//! The text that operators read: help, next steps, log lines and closing summaries.

use crate::support::*;

#[test]
fn help_defines_ledger_and_association_table() {
    let output = run_rowferry(&Job::new(BINARY, ""), &["--help"]);
    output
        .assert_exit_code(0)
        .assert_stdout_contains("A local database in the job's state directory")
        .assert_stdout_contains("Archive the ledger");
    output.assert_stdout_contains("association table  An optional MySQL table");
}

#[test]
fn status_of_idle_job_gives_next_step() {
    let fixture = HttpFixture::new(3);
    let get_status = || fixture.job.run_command(&["status"]);
    get_status().assert_exit_code(0).assert_stdout_contains("The job has not run yet.\nStart it with `rowferry run ");
    fixture.set_invalid_emails("3");
    fixture.job.run_command(&["run", "--limit", "1"]).assert_exit_code(0);
    get_status()
        .assert_exit_code(0)
        .assert_stdout_contains("The job is not running.\nThe job is not complete. Resume it with `rowferry run ");
    fixture.job.run_command(&["run"]).assert_exit_code(3);
    get_status()
        .assert_exit_code(0)
        .assert_stdout_contains("The job is not running.\nList the failed records")
        .assert_stdout_contains("`rowferry retry ");
    fixture.restore_emails();
    fixture.job.run_command(&["retry"]).assert_exit_code(0);
    get_status()
        .assert_exit_code(0)
        .assert_stdout_contains("The job is not running.\nEvery table listed is complete")
        .assert_stdout_contains("`rowferry verify ");
}

#[test]
fn status_of_running_job_gives_no_next_step() {
    let fixture = HttpFixture::new(3);
    let (run, latch) = fixture.start_and_block(1);
    let output = fixture.job.run_command(&["status"]);
    assert!(!output.assert_exit_code(0).assert_stdout_contains("Running").stdout.contains("not running"), "{output}");
    latch.open();
    run.wait().assert_totals(done(3));
}

#[test]
fn log_has_start_and_end_of_each_run() {
    let fixture = HttpFixture::new(3);
    fixture.job.run_command(&["run", "--log-file", "run.log"]).assert_exit_code(0);
    fixture.job.set("table.name = 'absent'");
    fixture.job.run_command(&["run", "--log-file", "run.log"]).assert_exit_code(2);
    let log = fixture.job.read("run.log");
    let lines = Vec::from_iter(log.lines().filter(|line| line.contains("run of ")));
    let expected_fragments = [" started (", ": finished; 3 records delivered, 0 failed", " started (", ": error"];
    assert_eq!(lines.len(), expected_fragments.len(), "{log}");
    for (line, fragment) in lines.iter().zip(expected_fragments) {
        assert!(line.contains(fragment), "no {fragment:?} in {line:?}");
    }
}

#[test]
fn summaries_of_run_verify_and_reset_give_counts() {
    let fixture = MysqlFixture::new(&build_table_sql(1200));
    fixture
        .job
        .run_command(&["run", "--limit", "1"])
        .assert_exit_code(0)
        .assert_stdout_contains(". 1 record delivered, 0 failed");
    fixture
        .job
        .run_command(&["run"])
        .assert_exit_code(0)
        .assert_stdout_contains(". 1,200 records delivered, 0 failed.\n");
    fixture.job.run_command(&["verify"]).assert_exit_code(0).assert_stdout_contains(". All 1,200 records match.\n");
    fixture.target.execute("DELETE FROM t WHERE id = 7");
    fixture
        .job
        .run_command(&["verify", "--wait=0"])
        .assert_exit_code(4)
        .assert_stdout_contains("To rewrite 1 missing or different record, run");
    fixture
        .job
        .run_command(&["verify", "--wait=0", "--repair"])
        .assert_exit_code(0)
        .assert_stdout_contains(". 1 record repaired. All 1,200 records");
    fixture.job.run_command(&["reset"]).assert_exit_code(2).assert_stderr_contains("would archive the ledger");
    fixture.job.run_command(&["reset", "--yes"]).assert_exit_code(0).assert_stdout_contains("Archived the ledger as ");
}
