//! Job file errors are detected before any write, and are reported with their line.

use rowferry_test_support::job::Output;

use crate::support::*;

const JOB: &str = r#"guid_namespace = "${GUID_NAMESPACE}"

[source]
url = "${SOURCE_URL}"
chunk_rows = 100

[target]
kind = "http"
url = "${API_URL}/users"
timeout = "30s"
concurrency = 2

[[table]]
name = "users"
association = "user_guid"

[table.fields]
guid = "{{ guid }}"
email = "{{ row.email | lower }}"
"#;

/// Uses `JOB` verbatim, so that line numbers are stable.
fn create_fixture() -> HttpFixture {
    let fixture = HttpFixture::new(2);
    fixture.job.write("job.toml", JOB);
    let source = fixture.db.url();
    let api = fixture.api.url();
    fixture.with_env("SOURCE_URL", source).with_env("API_URL", api)
}

#[track_caller]
fn assert_job_rejected(fixture: &HttpFixture) -> Output {
    let output = fixture.job.run();
    assert_eq!(output.assert_exit_code(2).stdout, "");
    assert!(
        !fixture.job.state_directory().exists()
            && !fixture.db.has_table("user_guid")
            && fixture.api.connection_count() == 0,
        "the rejected job had side effects\n{output}"
    );
    output
}

/// Each case is the text to replace, its invalid replacement, the expected line and a fragment of the expected message.
fn assert_error_lines(cases: &[(&str, &str, usize, &str)]) {
    let fixture = create_fixture();
    for &(valid_text, invalid_text, line, expected_message) in cases {
        assert!(JOB.contains(valid_text));
        fixture.job.write("job.toml", JOB.replacen(valid_text, invalid_text, 1));
        assert_job_rejected(&fixture)
            .assert_stderr_contains(&format!("job.toml:{line}"))
            .assert_stderr_contains(expected_message);
    }
}

#[test]
fn misspelled_name_reports_line_and_suggestion() {
    assert_error_lines(&[
        ("guid_namespace", "guid_namspace", 1, "guid_namespace"),
        ("chunk_rows", "chunk_row", 5, "chunk_rows"),
        ("\"http\"", "\"htpp\"", 8, "http"),
        ("concurrency", "concurency", 11, "concurrency"),
        ("association", "asociation", 15, "association"),
        ("{{ guid }}", "{{ giud }}", 18, "guid"),
        ("row.email", "row.emial", 19, "email"),
        ("lower", "lowr", 19, "lower"),
    ]);
}

#[test]
fn invalid_value_reports_line() {
    assert_error_lines(&[
        ("${GUID_NAMESPACE}", "not-a-uuid", 1, "UUID"),
        ("${SOURCE_URL}", "${UNSET_URL}", 4, "UNSET_URL"),
        ("${SOURCE_URL}", "not a url", 4, "mysql://"),
        ("= 100", "= 0", 5, "chunk_rows"),
        ("= 100", "= \"many\"", 5, "chunk_rows"),
        ("${API_URL}", "nowhere", 9, "url"),
        ("30s", "soon", 10, "timeout"),
        ("= 2", "= -1", 11, "concurrency"),
        ("= 2", "= 5000", 11, "concurrency"),
    ]);
}

#[test]
fn syntax_error_reports_line() {
    assert_error_lines(&[
        ("\"30s\"", "\"30s", 10, "string"),
        ("lower }}", "lower", 19, "}}"),
        ("| lower", "+", 19, "email"),
    ]);
}

#[test]
fn missing_setting_is_named() {
    for setting in [
        "guid_namespace",
        "source",
        "source.url",
        "target",
        "target.kind",
        "target.url",
        "table",
        "table.name",
        "table.fields",
    ] {
        let fixture = create_fixture();
        fixture.job.unset(setting);
        assert_job_rejected(&fixture).assert_stderr_contains(setting.rsplit('.').next().unwrap());
    }
}

#[test]
fn conflicting_settings_are_rejected() {
    let lookup = "target.lookup.url = '${API_URL}/users?guid={{ guid }}'";
    let combinations = [
        ("target.batch = 10", "atomic"),
        ("target = { batch = 10, reply.results = '{{ reply }}' }", "status"),
        ("target = { batch = 10, atomic = true, url = '${API_URL}/{{ row.id }}' }", "url"),
        ("target = { batch = 10, atomic = true, body.users = [] }", "items"),
        (lookup, "found"),
        (
            &format!(
                "{lookup}\ntarget.lookup.found = '{{{{ reply.n }}}}'\ntarget.reply.remote_id = '{{{{ result.id }}}}'"
            ),
            "remote_id",
        ),
        (
            "target.auth = { token_url = '${API_URL}/token', client_id = 'a', client_secret = 'b', command = ['/bin/true'] }",
            "command",
        ),
        ("target.ca_file = 'absent.pem'", "absent.pem"),
        ("source.urls.eu = '${SOURCE_URL}'", "urls"),
        ("table.association = 'users'", "users"),
    ];
    for (settings, expected_message) in combinations {
        assert_job_rejected(&create_fixture().with(settings)).assert_stderr_contains(expected_message);
    }
}

#[test]
fn duplicate_table_entry_is_rejected() {
    let fixture = create_fixture();
    fixture.job.write("job.toml", format!("{JOB}{}", &JOB[JOB.find("[[table]]").unwrap()..]));
    assert_job_rejected(&fixture).assert_stderr_contains("users");
}

#[test]
fn malformed_file_is_rejected_without_panic() {
    let fixture = create_fixture();
    let deep = format!("{JOB}deep = {}1{}", "[".repeat(50_000), "]".repeat(50_000));
    let huge = format!("{JOB}#{}", "x".repeat(5 << 20));
    for contents in [&b""[..], b"\xff\xfe\x00\x01", deep.as_bytes(), huge.as_bytes()] {
        fixture.job.write("job.toml", contents);
        assert_job_rejected(&fixture).assert_stderr_contains("job.toml");
    }
    std::fs::remove_file(fixture.job.path("job.toml")).unwrap();
    assert_job_rejected(&fixture).assert_stderr_contains("job.toml");
}

#[test]
fn byte_order_mark_crlf_and_any_letter_case_are_accepted() {
    let fixture = create_fixture();
    let job = JOB.replace("[source]", "[Source]").replace("chunk_rows", "CHUNK_ROWS").replace("row.email", "row.EMail");
    fixture.job.write("job.toml", format!("\u{feff}{}", job.replace("\"30s\"", "30").replace('\n', "\r\n")));
    fixture.job.run().assert_totals(done(2));
    assert_eq!(sorted(fixture.api.users().into_iter().map(|user| user.email)), [1, 2].map(format_email));
}

#[test]
fn usage_error_exits_with_2_and_help_with_0() {
    let fixture = create_fixture();
    for arguments in [&["rnu"][..], &["run", "--limit", "many"], &["export", "everything"], &["resolve", "--key", "1"]]
    {
        fixture.job.run_command(arguments).assert_exit_code(2);
    }
    fixture.job.run_command(&["run", "--help"]).assert_exit_code(0).assert_stdout_contains("--adopt");
}
