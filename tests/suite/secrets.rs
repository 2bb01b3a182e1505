//! Secrets appear in neither the output nor the ledger, even at trace level.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use rowferry_test_support::api::{CLIENT_ID, CLIENT_SECRET};
use rowferry_test_support::job::{NAMESPACE, Output};
use rowferry_test_support::mysql::PASSWORD;

use crate::auth::create_oauth_fixture;
use crate::support::*;

const API_KEY: &str = "api-key-61f0c3d9";

/// Runs `run` and the reporting commands at trace level, and asserts that no secret is printed or stored. Returns the
/// output of `run`.
#[track_caller]
fn assert_secrets_redacted(fixture: HttpFixture, secrets: &[&str]) -> Output {
    let fixture = fixture.with_env("RUST_LOG", "trace");
    let run = fixture.job.run_command(&["run", "--log-file", "run.log"]);
    let others = [&["status"][..], &["query", "--state", "failed"], &["export", "failures"], &["retry", "--json"]];
    let mut all_output =
        format!("{}{}{}", run.stdout, run.stderr, fs::read_to_string(fixture.job.path("run.log")).unwrap_or_default());
    all_output.extend(
        others.map(|arguments| fixture.job.run_command(arguments)).map(|output| output.stdout + &output.stderr),
    );
    for secret in [secrets, &[PASSWORD, NAMESPACE]].concat() {
        assert_eq!(all_output.lines().find(|line| line.contains(secret)), None, "{secret} was shown");
    }
    if fixture.job.state_directory().exists() {
        for secret in [secrets, &[PASSWORD]].concat() {
            assert_not_stored(&fixture, secret);
        }
    }
    run
}

#[track_caller]
fn assert_not_stored(fixture: &HttpFixture, text: &str) {
    for file in list_files(&fixture.job.state_directory()) {
        assert!(!String::from_utf8_lossy(&fs::read(&file).unwrap()).contains(text), "{text} is in {file:?}");
    }
}

/// Responds to user 2 with `status` and a body that echoes the request.
fn echo_request(fixture: &HttpFixture, status: u16) {
    fixture.api.inject_faults(move |call| {
        let request = call.request;
        let error =
            json!([request.header("authorization"), request.header("x-api-key"), request.target, request.json()]);
        (call.users[0].email == format_email(2))
            .then(|| Fault::Before(Response::json(status, &json!({"error": error.to_string()}))))
    });
}

#[test]
fn echoed_header_is_redacted_from_failures_and_errors() {
    for (value, status, exit_code) in [("${API_KEY}", 400, 3), ("${API_KEY}", 403, 1), (API_KEY, 400, 3)] {
        let fixture =
            HttpFixture::new(3).with_env("API_KEY", API_KEY).with(&format!("target.headers.X-Api-Key = '{value}'"));
        echo_request(&fixture, status);
        assert_secrets_redacted(fixture, &[API_KEY]).assert_exit_code(exit_code);
    }
}

#[test]
fn api_key_in_url_is_redacted() {
    let fixture = HttpFixture::new(3).with_env("API_KEY", API_KEY);
    fixture.job.edit("/users", "/users?key=${API_KEY}");
    echo_request(&fixture, 404);
    assert_secrets_redacted(fixture, &[API_KEY]).assert_exit_code(1);
}

#[test]
fn oauth_secrets_and_tokens_are_redacted() {
    let fixture = create_oauth_fixture(Duration::from_secs(3600), 3);
    echo_request(&fixture, 400);
    let basic = BASE64_STANDARD.encode(format!("{CLIENT_ID}:{CLIENT_SECRET}"));
    assert_secrets_redacted(fixture, &[CLIENT_SECRET, &basic, "issued-token-"]).assert_exit_code(3);
}

#[test]
fn echoed_user_password_is_redacted() {
    let fixture = HttpFixture::new(3).with("table.fields.login.password = '{{ row.note }}'");
    fixture.db.execute("UPDATE users SET note = CONCAT('hunter2-of-user-', id)");
    echo_request(&fixture, 400);
    assert_secrets_redacted(fixture, &["hunter2-of-user-"]).assert_exit_code(3);
}

#[test]
fn wrong_database_password_is_not_printed() {
    let fixture = HttpFixture::new(3);
    fixture.job.edit(PASSWORD, "wrong-pw-77aa01");
    assert_secrets_redacted(fixture, &["wrong-pw-77aa01"]).assert_exit_code(1);
}

#[test]
fn config_error_on_line_with_password_does_not_print_it() {
    for (valid_text, invalid_text) in
        [("mysql://", "mysq://"), ("mysql://", "\"'mysql://"), ("@127.0.0.1:", "@127.0.0.1:x")]
    {
        let fixture = HttpFixture::new(3);
        fixture.job.edit(valid_text, invalid_text);
        assert_secrets_redacted(fixture, &[]).assert_exit_code(2);
    }
}

#[test]
fn identity_mismatch_error_prints_no_secret() {
    let fixture = HttpFixture::new(3);
    let other = HttpFixture::new(3);
    fixture.job.run().assert_totals(done(3));
    let namespace = derive_guid("another");
    let fixture = fixture.with(&format!("source.url = '{}'", other.db.url())).with_env("GUID_NAMESPACE", &namespace);
    assert_secrets_redacted(fixture, &[&namespace]).assert_error_exit();
}

#[test]
fn ledger_stores_only_key_columns() {
    let fixture = HttpFixture::new(1);
    fixture.assert_completes(1);
    assert_not_stored(&fixture, "example.test");
}

/// Returns the combined output of `run` at trace level and of the read-only commands.
fn collect_output(job: &Job, expected_status: i32) -> String {
    let run = ChildProcess::spawn(job.build_command(&["run"]).env("RUST_LOG", "trace")).wait();
    run.assert_exit_code(expected_status);
    let commands = [&["status"][..], &["query", "--state", "failed"], &["export", "failures"], &["plan"]];
    let outputs = commands.into_iter().map(|arguments| job.run_command(arguments)).chain([run]);
    outputs.map(|output| output.stdout + &output.stderr).collect()
}

#[track_caller]
fn assert_absent(output: &str, fragments: &[&str]) {
    for fragment in fragments {
        assert_eq!(output.lines().find(|line| line.contains(fragment)), None, "{fragment} was shown");
    }
}

#[test]
fn secrets_are_redacted_in_every_encoding_and_other_echoed_values_are_kept() {
    let fixture = HttpFixture::new(1).with_env("API_KEY", "Staplé/Key🙂7");
    fixture
        .job
        .set("target.body = { user = '{{ item }}', key = '${API_KEY}' }\ntable.fields.password = '{{ row.note }}'");
    fixture.db.execute("SET NAMES utf8mb4; ALTER TABLE users MODIFY note TEXT CHARSET utf8mb4; UPDATE users SET note = 'CorrectHorsé9'");
    let base64 = BASE64_STANDARD.encode("user:CorrectHorsé9");
    let mut body = format!(
        r"user1@example.test CorrectHors\u00e99 CorrectHors\\u00E99 CorrectHors%c3%a99 CorrectHors&eacute;9 CorrectHorsÃ©9
          {base64} Stapl\u00e9\/Key\ud83d\ude427 Stapl%C3%A9%2fKey%F0%9F%99%827 Stapl&#233;/Key&#x1F642;7 "
    )
    .into_bytes();
    body.extend(b"CorrectHors\xe99");
    let server = rowferry_test_support::http::Server::start(move |_| Response::new(400, body.clone()));
    fixture.job.edit(&fixture.api.url(), &server.url());

    assert_absent(&collect_output(&fixture.job, 3), &["Hors", "Stapl", &base64[8..20]]);
    let message = fixture.query_record(1)["message"].as_str().unwrap().to_owned();
    assert!(message.starts_with("user1@example.test *** *** *** *** ***"), "{message}");
}

#[test]
fn password_in_duplicate_key_error_is_redacted() {
    let long_password = format!("CorrectHorsé9{}", "Battery".repeat(20));
    let source = format!(
        "CREATE TABLE t (id INT PRIMARY KEY, password VARCHAR(200), legacy VARCHAR(200) CHARSET latin1) CHARSET utf8mb4;
         INSERT INTO t VALUES (1, 'CorrectHorsé9', NULL), (2, '{long_password}', NULL), (3, NULL, 'Staplé-77')"
    );
    let target = format!(
        "CREATE TABLE t (id INT PRIMARY KEY, password VARCHAR(200) UNIQUE, old_pwd VARCHAR(200) CHARSET latin1 UNIQUE) CHARSET utf8mb4;
         INSERT INTO t VALUES (11, 'CorrectHorsé9', 'Staplé-77'), (12, '{long_password}', NULL)"
    );
    for fixture in MysqlFixture::on_each_server(&source, &target) {
        fixture.job.set("table.rename.legacy = 'old_pwd'");
        let output = collect_output(&fixture.job, 3);
        assert_absent(&output, &["Hors", "Battery", "Stapl"]);
        assert_eq!(fixture.query_causes("failed"), ["1 conflict", "2 conflict", "3 conflict"]);
        assert!(output.contains("Duplicate entry '***'"), "{output}");
    }
}

#[test]
fn password_in_conversion_error_is_redacted() {
    let source = "CREATE TABLE t (id INT PRIMARY KEY, password VARCHAR(40)) CHARSET utf8mb4;
                  INSERT INTO t VALUES (1, 'Correct🙂Zq9'), (2, 'plain')";
    for fixture in
        MysqlFixture::on_each_server(source, "CREATE TABLE t (id INT PRIMARY KEY, password VARCHAR(40) CHARSET latin1)")
    {
        let output = collect_output(&fixture.job, 3);
        assert_absent(&output, &["\\xF0", "Zq", "F09F"]);
        assert_eq!(fixture.query_causes("failed"), ["1 bad_value"]);
    }
}

#[test]
fn password_in_select_warning_is_redacted() {
    let fixture = MysqlFixture::new(
        "CREATE TABLE t (id INT PRIMARY KEY, password VARCHAR(40)); INSERT INTO t VALUES (1, 'CorrectHorse')",
    )
    .with("table.select.n = 'CAST(password AS UNSIGNED)'\ntable.set.n = '{{ row.n }}'");
    assert_absent(&collect_output(&fixture.job, 3), &["Horse"]);
    assert_eq!(fixture.query_causes("failed"), ["1 select"]);
}

#[test]
fn password_in_dynamodb_error_is_redacted_from_failures_and_errors() {
    for (kind, expected_status) in [("ValidationException", 3), ("AccessDeniedException", 1)] {
        let sql =
            "CREATE TABLE t (id INT PRIMARY KEY, s TEXT) CHARSET utf8mb4; INSERT INTO t VALUES (1, 'CorrectHorsé9')";
        let fixture = DynamoDbFixture::new(sql, &["id:N"])
            .with("table.fields = { id = '{{ row.id }}', login.password = '{{ row.s }}' }");
        fixture.proxy.inject_faults(move |call, request| {
            let response =
                Response::json(400, &json!({"__type": kind, "message": format!("refused {}", request.text())}));
            call.is_write().then_some(rowferry_test_support::dynamodb::Fault::Before(response))
        });
        let output = collect_output(&fixture.job, expected_status);
        assert_absent(&output, &["Hors"]);
        assert!(output.contains("refused {"), "{output}");
    }
}
