//! Common configuration errors. Each is rejected with a hint, and fails no record.

use rowferry_test_support::job::Output;
use rowferry_test_support::net::Port;

use crate::support::*;

const JOB: &str = r#"guid_namespace = "${GUID_NAMESPACE}"

[source]
url = "${SOURCE_URL}"

[target]
kind = "http"
url = "${API_URL}/users"

[[table]]
name = "users"
association = "user_guid"

[table.fields]
guid = "{{ guid }}"
email = "{{ row.email }}"
"#;

fn create_fixture() -> HttpFixture {
    let fixture = HttpFixture::new(2);
    fixture.job.write("job.toml", JOB);
    let source = fixture.db.url();
    let api = fixture.api.url();
    fixture.with_env("SOURCE_URL", source).with_env("API_URL", api)
}

/// Reports all outputs that lack their hint, not only the first.
#[track_caller]
fn assert_hints(fixture: &HttpFixture, cases: impl IntoIterator<Item = (Output, &'static str)>) {
    let failures = cases.into_iter().filter(|(output, hint)| !output.assert_error_exit().stderr.contains(hint));
    let failures: Vec<_> = failures.map(|(output, hint)| format!("no {hint:?} in {}", output.stderr)).collect();
    assert!(failures.is_empty(), "{}", failures.concat());
    assert_eq!((fixture.api.user_count(), fixture.job.run_status().parse_totals().failed), (0, 0));
}

fn run_with_replacement(fixture: &HttpFixture, valid_text: &str, invalid_text: &str) -> Output {
    fixture.job.write("job.toml", JOB);
    fixture.job.edit(valid_text, invalid_text);
    let output = fixture.job.run();
    fixture.job.write("job.toml", JOB);
    output
}

#[test]
fn job_file_errors_include_hint() {
    let fixture = create_fixture();
    let cases = [
        ("${GUID_NAMESPACE}", "my-app", "uuidgen"),
        ("guid_namespace", "# guid_namespace", "add `guid_namespace"),
        ("${API_URL}/users", "${HOST}/${API_PATH}", "nor is API_PATH; export"),
        ("${SOURCE_URL}", "$SOURCE_URL", "`${SOURCE_URL}`"),
        ("${API_URL}", "id.example.test", "https://"),
        ("\"http\"", "http", "in quotes"),
        ("\"http\"", "“http”", "straight"),
        ("kind = ", "kind\u{a0}= ", "non-breaking"),
        ("{{ row.email }}", "{{\u{a0}row.email }}", "non-breaking"),
        ("[target]\n", "[target]\r", "line endings"),
        ("kind = ", "kind: ", "NAME = VALUE"),
        ("[[table]]", "[[tables]]", "did you mean `table`"),
        ("name = \"users\"", "name = \"user\"", "did you mean `users`"),
        ("[source]", "[source]\nconcurrency = 4", "under [target]"),
        ("[target]", "[target]\nbatch = 100", "`atomic = true`"),
        ("[table.fields]", "where = \"WHERE id > 1\"\n[table.fields]", "without the word WHERE"),
        ("[table.fields]", "[table.fields]\nwhere = \"id > 1\"", "move it above [table.fields]"),
        ("{{ row.email }}", "{{ email }}", "row.email"),
        ("{{ row.email }}", "{{ row.mail }}", "did you mean `email`"),
        ("\"{{ row.email }}\"", "\"row.email\"", "{{ row.email }}"),
        ("\"{{ row.email }}\"", "{{ row.email }}", "in quotes"),
    ];
    assert_hints(
        &fixture,
        cases.map(|(valid_text, invalid_text, hint)| (run_with_replacement(&fixture, valid_text, invalid_text), hint)),
    );
}

#[test]
fn connection_errors_include_hint() {
    let fixture = create_fixture();
    let closed_port = Port::reserve();
    let url = fixture.db.url();
    fixture.db.execute("CREATE TABLE people (email TEXT)");
    let cases = [
        ("${SOURCE_URL}", url.replace(mysql::PASSWORD, "wrong"), "check the user and password"),
        ("${SOURCE_URL}", format!("{url}x"), "check the database"),
        ("${SOURCE_URL}", fixture.db.url_through(closed_port.number()), "check its host and port"),
        ("${SOURCE_URL}", format!("jdbc:{url}"), "mysql://USER:PASSWORD@HOST:PORT/DATABASE"),
        ("name = \"users\"", "name = \"people\"".to_owned(), "`key = ["),
        ("/users", "/user".to_owned(), "check `url`"),
    ];
    assert_hints(
        &fixture,
        cases.map(|(valid_text, invalid_text, hint)| (run_with_replacement(&fixture, valid_text, &invalid_text), hint)),
    );
    fixture.api.inject_faults(|_| Some(Fault::Before(Response::status(401))));
    assert_hints(&fixture, [(fixture.job.run(), "credentials")]);
}

#[test]
fn command_line_errors_include_hint() {
    let fixture = create_fixture();
    let used_address = format!("127.0.0.1:{}", mysql::mariadb().port());
    let cases: [(&[&str], _); _] = [
        (&["run", "job"], "did you mean job.toml"),
        (&["run", "other.toml"], "`rowferry init`"),
        (&["run", "job.toml", "--listen", &used_address], "a free port"),
        (&["retry", "job.toml"], "`rowferry run`"),
        (&["reset", "job.toml"], "add --yes"),
        (&["tune", "job.toml", "concurrency=4"], "put the setting in the job file"),
        (&["init", "--source", &fixture.db.url(), "--table", "Users", "--target", "http"], "did you mean `users`"),
        (&["init", "--source", "db.example.test/app", "--table", "users", "--target", "http"], "mysql://USER"),
    ];
    assert_hints(&fixture, cases.map(|(arguments, hint)| (run_rowferry(&fixture.job, arguments), hint)));
    assert!(!fixture.job.state_directory().exists());
}
