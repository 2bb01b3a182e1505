//! Runs the commands in `docs/runbooks.md` verbatim.

use super::*;

/// Returns the shell code blocks under `heading`.
fn read_steps(heading: &str) -> Vec<&'static str> {
    let section = include_str!("../../../docs/runbooks.md").split("\n## ").find(|section| section.starts_with(heading));
    section.unwrap().split("```sh\n").skip(1).map(|block| block.split("```").next().unwrap()).collect()
}

/// Runs the commands of `step`, and returns the first nonzero exit code, or 0.
fn run_step(job: &Job, step: &str) -> i32 {
    let run_line = |line: &str| {
        let mut arguments: Vec<&str> = line.split(' ').collect();
        assert_eq!([arguments.remove(2), arguments.remove(0)], ["job.toml", "rowferry"]);
        job.run_command(&arguments).status.code().unwrap()
    };
    step.lines().map(run_line).find(|status| *status != 0).unwrap_or(0)
}

#[test]
fn cut_over_runbook_catches_up_and_lists_deleted_rows() {
    let fixture = MysqlFixture::new(&build_table_sql(9));
    let steps = read_steps("Cut-over");
    assert_eq!(run_step(&fixture.job, steps[0]), 0);
    fixture.source.execute(
        "INSERT INTO t VALUES (10, 'new'); UPDATE t SET s = 'changed' WHERE id = 1; DELETE FROM t WHERE id = 2",
    );
    assert_eq!(run_step(&fixture.job, steps[1]), 4);
    assert!(fixture.job.read("changes.csv").contains(",t,2,extra,"));
    fixture.target.execute("DELETE FROM t WHERE id = 2");
    assert_eq!(run_step(&fixture.job, steps[1]), 0);
    fixture.assert_all_equal();
}

#[test]
fn dual_writes_runbook_converges_and_detects_lost_write() {
    let fixture = MysqlFixture::with_target_schema(
        &build_table_sql(9),
        &format!("{}; UPDATE t SET s = 'stale'", build_table_sql(2)),
    );
    let fixture = fixture.with("target.on_conflict = 'keep'");
    let steps = read_steps("Dual writes");
    assert_eq!(run_step(&fixture.job, steps[0]), 0);
    fixture.assert_all_equal();
    fixture.source.execute("UPDATE t SET s = 'only here' WHERE id = 1");
    assert_eq!(run_step(&fixture.job, steps[1]), 4);
}

#[test]
fn nightly_runbook_passes_until_dump_has_orphan() {
    let fixture = MysqlFixture::new(include_str!("../../cases/shop.sql"));
    let job = Job::new(BINARY, include_str!("../../../examples/nightly/job.toml"));
    let job = job.env("SOURCE_URL", fixture.source.url()).env("TARGET_URL", fixture.target.url());
    let replay = read_steps("Nightly")[0];
    assert_eq!([run_step(&job, replay), run_step(&job, replay)], [0, 0]);
    fixture.assert_all_equal();
    fixture.source.execute("DELETE FROM store WHERE id = 2");
    assert_eq!(run_step(&job, replay), 4);
}
