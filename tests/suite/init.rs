//! `init` generates a job file that runs unmodified and contains no password.

use crate::support::*;

const PROGRAM: &str = r#"
import json, sys
for request in map(json.loads, sys.stdin):
    print(json.dumps({"id": request["id"], "results": [{"outcome": "done"}] * len(request["records"])}), flush=True)
"#;

/// Runs `init`, writes its output to `job.toml` and returns it.
#[track_caller]
fn run_init(job: &Job, source: &str, table: &str, kind: &str) -> String {
    let output = run_rowferry(job, &["init", "--source", source, "--table", table, "--target", kind]);
    assert!(!output.assert_exit_code(0).stdout.contains(mysql::PASSWORD), "{output}");
    job.write("job.toml", &output.stdout);
    output.stdout
}

fn with_api_environment(fixture: HttpFixture) -> HttpFixture {
    let url = format!("{}/users", fixture.api.url());
    fixture.with_env("DB_PASSWORD", mysql::PASSWORD).with_env("API_URL", url).with_env("API_TOKEN", "t0k3n")
}

#[test]
fn generated_http_job_runs_and_omits_secret_columns() {
    let fixture = with_api_environment(HttpFixture::new(3));
    fixture.db.execute("ALTER TABLE users ADD password_hash CHAR(9) DEFAULT 'h4sh-h4sh', ADD resetToken INT");
    let first = run_init(&fixture.job, &fixture.db.url(), "users", "http");
    let second = run_init(&fixture.job, &fixture.db.url(), "users", "HTTP");
    let namespace = |text: &str| text.split_once("GUID_NAMESPACE=").unwrap().1[..36].to_owned();
    assert_ne!(namespace(&first), namespace(&second));
    assert!(first.starts_with("# Export GUID_NAMESPACE, DB_PASSWORD, API_URL, API_TOKEN.\n"), "{first}");
    assert!(first.contains("\n# password_hash = ") && first.contains("\n# resetToken = "), "{first}");

    fixture.job.run().assert_totals(done(3));
    let sent = fixture.list_received_records().into_iter().find(|user| user["id"] == 1);
    assert_eq!(sent, Some(json!({"guid": derive_guid("users/1"), "id": 1, "email": format_email(1), "note": null})));
    assert_eq!(fixture.db.count_rows("users_guid"), 3);
}

#[test]
fn commented_settings_work_when_uncommented() {
    let fixture = with_api_environment(HttpFixture::batched(3));
    let text = run_init(&fixture.job, &fixture.db.url(), "users", "http");
    let lookup = format!("{}/users", fixture.api.url());
    let is_setting = |line: &&str| line.starts_with('[') || line.split(' ').nth(1) == Some("=");
    let lines: Vec<_> = text.lines().map(|line| line.strip_prefix("# ").filter(is_setting).unwrap_or(line)).collect();
    fixture.job.write("job.toml", lines.join("\n").replace("externalId", "guid"));
    let fixture = fixture.with_env("LOOKUP_URL", lookup);
    fixture.job.run().assert_totals(done(3));
    assert_eq!(fixture.api.stats().max_batch_size, 3);
}

#[test]
fn special_characters_in_names_are_escaped() {
    let names = ["guid", "2nd", "first name", "a\"b'c\\d", "${HOME}", "{{ x }}", "line\nbreak", "é#", "if", "none"];
    let fixture = with_api_environment(HttpFixture::from_parts(
        mysql::mariadb().create_database(),
        Api::start(Config::default()),
    ));
    let columns: String = names.iter().map(|name| format!(", `{name}` CHAR(1) DEFAULT 'v'")).collect();
    fixture.db.execute(&format!(
        "SET NAMES utf8mb4; CREATE TABLE `odd \"${{T}}` (id INT PRIMARY KEY, email ENUM('a@b\\n${{X}}'){columns});
         INSERT INTO `odd \"${{T}}` (id, email) VALUES (1, 1)"
    ));
    run_init(&fixture.job, &fixture.db.url(), "odd*", "http");
    fixture.job.run().assert_totals(done(1));
    let [sent] = fixture.list_received_records().try_into().unwrap();
    assert!(names.iter().all(|name| sent[name] == "v") && sent["new_guid"].is_string(), "{sent}");
}

#[test]
fn generated_mysql_job_copies_every_table() {
    for fixture in MysqlFixture::on_each_server(
        "CREATE TABLE a (id INT PRIMARY KEY, password TEXT) SELECT 1 AS id; CREATE TABLE b SELECT 2",
        "",
    ) {
        let job = fixture.job.env("V1", fixture.source.url()).env("TARGET_URL", fixture.target.url());
        assert!(run_init(&job, "${V1}", "*", "mysql").contains("url = \"${V1}\""));
        job.run().assert_totals(done(2));
        MysqlFixture { job, ..fixture }.assert_all_equal();
    }
}

#[test]
fn generated_job_for_keyless_table_requires_key() {
    let fixture = with_api_environment(HttpFixture::from_sql("CREATE TABLE users (email TEXT)"));
    run_init(&fixture.job, &fixture.db.url().replace(mysql::PASSWORD, "${DB_PASSWORD}"), "users", "http");
    fixture.job.run().assert_exit_code(2).assert_stderr_contains("name the columns");
}

#[test]
fn generated_command_job_runs_program_in_job_directory() {
    let fixture = with_api_environment(HttpFixture::new(2)).with_env("PATH", std::env::var("PATH").unwrap());
    run_init(&fixture.job, &fixture.db.url(), "users", "command");
    fixture.job.write("deliver.py", PROGRAM);
    fixture.job.run().assert_totals(done(2));
}

#[test]
fn generated_dynamodb_job_requires_only_table_and_endpoint() {
    let fixture =
        DynamoDbFixture::with_rows(3).with_env("DB_PASSWORD", mysql::PASSWORD).with_env("AWS_REGION", "eu-west-1");
    run_init(&fixture.job, &fixture.db.url(), "t", "dynamodb");
    fixture.job.set(&format!("target.endpoint = '{}'\ntable.to = '{}'", fixture.proxy.url(), fixture.table.name));
    fixture.assert_completes();
}
