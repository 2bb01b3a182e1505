//! The ledger's identity keys are English phrases. Unknown keys are added silently, so rewording one disables its
//! check.

use super::archives::{restore_http_job, restore_sharded_job};
use super::storage::{read_identity, read_metadata, replace_addresses};
use super::*;

/// The HTTP job, with a ledger that matches its addresses.
fn restore_matching_http_job() -> HttpFixture {
    let fixture = restore_http_job();
    let identity = read_identity(&fixture.job);
    let source = (identity["the source"].clone(), format_address(&fixture.db));
    let target = (identity["the target"].clone(), format!("{}/users", fixture.api.url()));
    replace_addresses(&fixture.job, &[source, target]);
    fixture
}

/// Asserts that `settings` are rejected with each of `expected_texts`, then reverts them.
#[track_caller]
fn assert_change_is_rejected(job: &Job, settings: &str, expected_texts: &[&str]) {
    let original = job.read("job.toml");
    job.set(settings);
    let output = job.run();
    output.assert_exit_code(2).assert_stderr_contains("rowferry reset");
    for text in expected_texts {
        output.assert_stderr_contains(text);
    }
    job.write("job.toml", original);
}

#[test]
fn released_http_ledger_rejects_each_identity_change() {
    let fixture = restore_matching_http_job();
    let job = &fixture.job;
    let url = fixture.api.url();
    let address = format_address(&fixture.db);
    let other_database = mysql::mariadb().create_database();
    let other_url = other_database.url();
    let other_address = format_address(&other_database);
    other_database.execute(USERS);
    fixture.db.execute("CREATE UNIQUE INDEX by_email ON users (email)");

    assert_change_is_rejected(job, &format!("target.url = '{url}/v2'"), &["the target", &format!("{url}/users")]);
    assert_change_is_rejected(job, "guid_namespace = '0b6f3c1e-52a7-4d19-9c84-7e2a5d10f6b3'", &["the GUID namespace"]);
    assert_change_is_rejected(
        job,
        &format!("source.url = '{other_url}'"),
        &["the source is", &address, &other_address],
    );
    assert_change_is_rejected(job, "table = { key = ['email'], association = 'other' }", &["the key of `users`"]);
    assert_change_is_rejected(job, "table.association = 'other'", &[&format!("{address}/user_guid")]);
    let expected_texts = ["the association table of `users`", &format!("{other_address}/user_guid")];
    assert_change_is_rejected(job, &format!("association.url = '{other_url}'"), &expected_texts);
    job.unset("source.url");
    let settings = format!("source.urls.eu = '{}'", fixture.db.url());
    assert_change_is_rejected(job, &settings, &[&format!("the name of the source at {address}")]);
    assert_eq!(fixture.api.stats().registrations, 0);
}

#[test]
fn released_mysql_ledger_rejects_each_identity_change_and_accepts_unchanged_job() {
    let fixture = restore_sharded_job();
    let identity = read_identity(&fixture.job);
    let source = (identity["the source `eu`"].clone(), format_address(&fixture.source));
    replace_addresses(&fixture.job, &[source, (identity["the target"].clone(), format_address(&fixture.target))]);
    let other_database = mysql::mariadb().create_database();
    other_database.execute(&build_table_sql(60));

    assert_change_is_rejected(&fixture.job, "table.to = 't_{{ row.id | modulo(2) }}'", &["the destination of `eu/t`"]);
    assert_change_is_rejected(
        &fixture.job,
        &format!("source.urls.eu = '{}'", other_database.url()),
        &["the source `eu`"],
    );
    assert_change_is_rejected(&fixture.job, &format!("target.url = '{}'", other_database.url()), &["the target"]);
    let output = fixture.job.run();
    assert!(!output.assert_totals(done(60)).stderr.contains("` of `eu/t`"), "{output}");
}

#[test]
fn released_ledger_reports_changed_where_or_fields() {
    for (settings, changed, unchanged) in
        [("table.where = 'id >= 1'", "where", "fields"), ("table.fields.extra = 1", "fields", "where")]
    {
        let fixture = restore_matching_http_job().with(settings);
        let output = fixture.job.run_command(&["run", "--moved", "--json"]);
        output.assert_totals(done(29).failed(1)).assert_stderr_contains(&format!("`{changed}` of `users`"));
        assert!(!output.stderr.contains(&format!("`{unchanged}` of `users`")), "{output}");
    }
}

/// Lists the metadata names and identity entries, with variable values replaced by `placeholders`.
fn describe_ledger(job: &Job, placeholders: &[(String, &str)]) -> Vec<String> {
    let metadata_names = read_metadata(job).into_keys().map(|name| format!("memo: {name}"));
    let identity = read_identity(job).into_iter().map(|(key, value)| format!("fact: {key} => {value}"));
    let replace = |line: String| placeholders.iter().fold(line, |line, (value, name)| line.replace(value, name));
    sorted(metadata_names.chain(identity).map(replace))
}

#[test]
fn http_job_metadata_identity_and_files_match_snapshot() {
    let fixture = HttpFixture::new(3).with("table.where = 'id > 0'");
    fixture.job.run().assert_totals(done(3));
    // `--adopt` without a lookup stores an additional metadata entry.
    fixture.job.run_command(&["reset", "--yes"]).assert_exit_code(0);
    fixture.job.run_command(&["run", "--adopt", "--json"]).assert_totals(done(3));
    let state = fixture.job.state_directory();
    let paths = list_files(&state).into_iter().map(|path| path.strip_prefix(&state).unwrap().display().to_string());
    // The archived ledger's directory has a timestamp in its name.
    let format_line =
        |path: String| format!("file: {}", path.replace(|character: char| character.is_ascii_digit(), "0"));
    let files = Vec::from_iter(paths.filter(|path| !path.contains("/snap.")).map(format_line));
    let placeholders = [(format_address(&fixture.db), "SOURCE"), (fixture.api.url(), "API")];
    assert_snapshot("ledger-http", [describe_ledger(&fixture.job, &placeholders), files].concat());
}

#[test]
fn mysql_job_metadata_and_identity_match_snapshot() {
    let fixture = MysqlFixture::new(
        "CREATE TABLE t (a INT, b DECIMAL(5, 2), c VARCHAR(5) COLLATE utf8mb3_bin, d VARBINARY(5), e ENUM('x', 'y'),
                         f DATETIME(3), g BINARY(2), v INT, w INT, PRIMARY KEY (a, b, c, d, e, f, g), KEY (w));
         INSERT INTO t VALUES (1, 1, 'c', 'd', 'x', '2020-01-01', 'gg', 1, 1);
         CREATE TABLE keyless (v INT); INSERT INTO keyless VALUES (1)",
    );
    let second_target = mysql::mariadb().create_database();
    fixture.job.unset("target.url");
    fixture.job.set(&format!("target.urls = {{ a = '{}', b = '{}' }}", fixture.target.url(), second_target.url()));
    fixture.job.set("table = { server = 'a', to = 'u', rename.v = 'x', drop = ['w'], set = { y = 1, z = true } }");
    let fixture = fixture.append_toml("[[table]]\nname = 'keyless'\nserver = 'b'");
    fixture.job.run().assert_totals(done(2));
    let placeholders = [(&fixture.source, "SOURCE"), (&fixture.target, "TARGET_A"), (&second_target, "TARGET_B")];
    assert_snapshot(
        "ledger-mysql",
        describe_ledger(&fixture.job, &placeholders.map(|(db, name)| (format_address(db), name))),
    );
}

#[test]
fn dynamodb_job_metadata_and_identity_match_snapshot() {
    let fixture = DynamoDbFixture::with_rows(3).with("table = { omit_null = true, select.n = 'id + 1' }");
    let mut description =
        rowferry_test_support::dynamodb::dynalite().call("DescribeTable", &json!({"TableName": fixture.table.name}));
    description["Table"]["TableId"] = json!("table-id");
    fixture.proxy.inject_faults(move |call, _| {
        (call.operation == "DescribeTable")
            .then(|| rowferry_test_support::dynamodb::Fault::Before(Response::json(200, &description)))
    });
    fixture.assert_completes();
    let placeholders = [
        (format_address(&fixture.db), "SOURCE"),
        (fixture.proxy.url(), "ENDPOINT"),
        (fixture.table.name.clone(), "TABLE"),
    ];
    assert_snapshot("ledger-dynamodb", describe_ledger(&fixture.job, &placeholders));
}

#[test]
fn command_job_metadata_and_identity_match_snapshot() {
    let fixture = CommandFixture::new(3).with("table.pipe = ['python3', 'child.py']");
    fixture.job.run().assert_totals(done(3));
    assert_snapshot("ledger-command", describe_ledger(&fixture.job, &[(format_address(&fixture.db), "SOURCE")]));
}
