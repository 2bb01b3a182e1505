//! `plan` reports all problems at once, predicts the result of a run, and writes nothing.

use rowferry_test_support::job::Output;
use rowferry_test_support::net::Port;

use crate::support::*;

fn run_plan(job: &Job) -> Output {
    job.run_command(&["plan", "--json"])
}

/// Returns the predicted failures as `CAUSE COUNT`.
fn list_predicted_failures(output: &Output) -> Vec<String> {
    let format_problem = |problem: &Value| Some(format!("{} {}", problem["cause"].as_str()?, problem["records"]));
    sorted(output.parse_json()["problems"].as_array().unwrap().iter().filter_map(format_problem))
}

#[track_caller]
fn assert_prediction_matches_run(job: &Job, expected: &[&str]) {
    assert_eq!(list_predicted_failures(run_plan(job).assert_exit_code(3)), expected);
    let causes = job.run().assert_exit_code(3).parse_json()["tables"][0]["causes"].clone();
    assert_eq!(sorted(causes.as_object().unwrap().iter().map(|(cause, count)| format!("{cause} {count}"))), expected);
}

#[test]
fn plan_shows_redacted_sample_records_and_writes_nothing() {
    let fixture = HttpFixture::batched(30).with_lookup().with_env("API_TOKEN", "t0ken-0f-the-api");
    fixture.db.execute("ALTER TABLE users ADD pwd CHAR(20) DEFAULT 'hunter-two'");
    fixture.job.set("table.where = 'id > 5'\ntable.fields.login = 'x{{ row.pwd }}'\ntable.fields.by = '${API_TOKEN}'");
    fixture.job.set("table.fields.password = '{{ row.pwd | upper }}'");
    let output = fixture.job.run_command(&["plan"]);
    output
        .assert_exit_code(0)
        .assert_stdout_contains("users: 25 rows, by id (index PRIMARY)")
        .assert_stdout_contains("at least")
        .assert_stdout_contains("--limit 25");
    assert!(!output.stdout.to_lowercase().contains("hunter") && !output.stdout.contains("t0ken"), "{output}");
    let user = json!({"guid": derive_guid("users/6"), "email": format_email(6), "login": "x***", "by": "***", "password": "***"});
    assert_eq!(run_plan(&fixture.job).parse_json()["tables"][0]["samples"][0]["record"], json!({"users": [user]}));
    assert!(
        !fixture.job.state_directory().exists()
            && !fixture.db.has_table("user_guid")
            && fixture.api.stats().registrations == 0
    );
}

#[test]
fn plan_reports_all_problems_at_once() {
    let fixture = HttpFixture::new(3);
    let closed_port = Port::reserve();
    fixture.db.execute("CREATE TABLE notes (text TEXT); CREATE TABLE teams (id INT PRIMARY KEY)");
    fixture.job.set(&format!("target.url = 'http://{}/users'\nstate = 'job.toml/state'", closed_port.address()));
    fixture.job.set("table.fields.note = '{{ row.email | json }}'\nsource.pause_when = 'no_such_column > 1'");
    let entry = |name, fields| format!("[[table]]\nname = '{name}'\nfields = {{ {fields} }}\n");
    let extra_tables =
        [entry("absent", "a = 1"), entry("notes", "a = 1"), entry("teams", "a = '{{ row.x }}', b = '{{ row.y }}'")];
    fixture.job.write("job.toml", fixture.job.read("job.toml") + &extra_tables.concat());
    let output = fixture.job.run_command(&["plan"]);
    for problem in [
        "has no table `absent`",
        "`notes` has no primary key",
        "no column `x`",
        "no column `y`",
        "cannot be reached",
        "no_such_column",
        "the ledger cannot be stored",
        "failures: users: 3 of 3 records would fail with cause `shape`",
        "warning: a record whose response is lost",
    ] {
        output.assert_exit_code(2).assert_stdout_contains(problem);
    }
}

#[test]
fn plan_validates_lookup_and_request_sizes() {
    let fixture =
        HttpFixture::new(4).with_lookup().with("target.max_request_bytes = 500\ntable.fields.note = '{{ row.note }}'");
    fixture.db.execute("UPDATE users SET note = REPEAT('x', 600) WHERE id = 3");
    fixture.api.inject_lookup_faults(|_| Some(Response::status(401)));
    run_plan(&fixture.job).assert_exit_code(1).assert_stdout_contains("credentials");
    fixture.api.inject_lookup_faults(|_| None);
    assert_prediction_matches_run(&fixture.job, &["too_large 1"]);
}

#[test]
fn plan_predicts_lossy_values_and_collisions_in_target_collation() {
    let source = "CREATE TABLE t (id INT PRIMARY KEY, s VARCHAR(20) COLLATE utf8mb4_bin, n INT);
        INSERT INTO t VALUES (1, 'bean', 1), (2, 'BÉAN ', 1), (3, NULL, 1), (4, NULL, 1), (5, 'far too long', 1),
                             (6, 'f', 300), (7, 'g', 1), (8, 'TAKEN', 1), (9, 'same', 1)";
    let target = "CREATE TABLE t (id INT PRIMARY KEY, s VARCHAR(5) UNIQUE, n TINYINT);
        INSERT INTO t VALUES (7, 'other', 1), (9, 'same', 1), (99, 'taken', 1)";
    for fixture in MysqlFixture::on_each_server(source, target) {
        run_plan(&fixture.job);
        assert_eq!(fixture.target.count_rows("t"), 3);
        assert_prediction_matches_run(&fixture.job, &["conflict 3", "out_of_range 1", "too_long 1"]);
    }
}

#[test]
fn plan_validates_rows_for_tables_not_yet_created() {
    let fixture = MysqlFixture::new(&build_table_sql(12))
        .with("table.to = 't{{ row.id | modulo(2) }}'\ntable.types.s = 'VARCHAR(5)'");
    fixture
        .job
        .run_command(&["plan"])
        .assert_stdout_contains("t 2 -> t0 (to be created)\n  {\"id\":2,\"s\":\"row 2\"}");
    assert!(fixture.target.query_column("SHOW TABLES").is_empty());
    assert_prediction_matches_run(&fixture.job, &["too_long 3"]);
}

#[test]
fn plan_reports_missing_grants() {
    for fixture in MysqlFixture::on_each_server(
        "CREATE TABLE t (id INT PRIMARY KEY, s CHAR(1), KEY (s)); INSERT INTO t VALUES (1, 'a')",
        "",
    ) {
        let db = fixture.target.name();
        let user = format!("planner_{}", fixture.target.name());
        fixture.target.execute(&format!("CREATE USER {user}@'127.0.0.1' IDENTIFIED BY 'its-pw'"));
        let grant = |privileges| fixture.target.execute(&format!("GRANT {privileges} ON {db}.* TO {user}@'127.0.0.1'"));
        fixture.job.set(&format!("target.url = 'mysql://{user}:its-pw@127.0.0.1:{}/{db}'", fixture.target.port()));
        grant("SELECT");
        run_plan(&fixture.job).assert_exit_code(1).assert_stdout_contains("GRANT INSERT, CREATE, ALTER ON");
        grant("INSERT, CREATE, ALTER");
        run_plan(&fixture.job).assert_exit_code(0);
        assert!(!fixture.target.has_table("t"));
        fixture.job.run().assert_totals(done(1));
    }
}

#[test]
fn plan_predicts_oversized_items_and_duplicate_keys() {
    let fixture = DynamoDbFixture::new(
        "CREATE TABLE t (id INT PRIMARY KEY, pk CHAR(1), s LONGTEXT);
         INSERT INTO t VALUES (1, 'a', ''), (2, 'a', 'twin'), (3, 'b', REPEAT('x', 410000)), (4, 'c', '')",
        &["pk:S"],
    );
    fixture.table.put(json!({"pk": {"S": "c"}}));
    assert_eq!(run_plan(&fixture.job).parse_json()["tables"][0]["samples"][0]["record"]["id"], json!({"N": "1"}));
    assert!(fixture.proxy.calls().iter().all(|call| !call.is_write()));
    assert_prediction_matches_run(&fixture.job, &["conflict 2", "too_large 1"]);
}

#[test]
fn sample_spans_table_and_all_flag_checks_every_row() {
    let fixture = MysqlFixture::new(&build_table_sql(30_000)).with("table.types.s = 'VARCHAR(9)'");
    fixture.source.execute("UPDATE t SET s = 'much too long' WHERE id IN (27500, 29999); ANALYZE TABLE t");
    let sampled = run_plan(&fixture.job);
    assert_eq!(
        (&sampled.parse_json()["tables"][0]["rows"], list_predicted_failures(&sampled)),
        (&json!(30_000), vec!["too_long 1".into()])
    );
    assert_eq!(list_predicted_failures(&fixture.job.run_command(&["plan", "--all", "--json"])), ["too_long 2"]);
}

#[test]
fn estimate_uses_trial_throughput_unless_rate_limit_is_lower() {
    let fixture = HttpFixture::with_config(Config { latency: millis(200), ..Config::default() }, 204)
        .with("target.concurrency = 2");
    assert!(run_plan(&fixture.job).parse_json()["estimate"]["trial"].is_null());
    fixture.job.run_command(&["run", "--limit", "4"]).assert_exit_code(0);
    let estimate = run_plan(&fixture.job).parse_json()["estimate"].clone();
    assert_eq!((&estimate["records"], &estimate["trial"]["records"]), (&json!(200), &json!(4)));
    // The API's latency is a lower bound on any machine.
    assert!(
        estimate["seconds"].as_f64().unwrap() >= 20.0 && estimate["capacities"]["target"].as_f64().unwrap() <= 10.0,
        "{estimate}"
    );
    fixture.job.set("target.max_requests_per_second = 0.01");
    fixture
        .job
        .run_command(&["plan"])
        .assert_stdout_contains("about 5h 33m")
        .assert_stdout_contains("Limited by: `max_requests_per_second`");
}

#[test]
fn plan_reports_startup_errors_of_run() {
    let fixture = HttpFixture::new(2);
    fixture.assert_completes(2);
    run_plan(&fixture.job).assert_exit_code(0);
    fixture.job.set("table.key = ['email']\ntable.association = 'by_email'");
    run_plan(&fixture.job).assert_exit_code(2).assert_stdout_contains("belongs to another job");
    fixture.job.set("table.key = ['id']\ntable.association = 'user_guid'\nstate = 'elsewhere'");
    run_plan(&fixture.job).assert_exit_code(1).assert_stdout_contains("--adopt");
}
