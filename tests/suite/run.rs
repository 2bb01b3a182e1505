//! Runs and reruns without faults.

use crate::support::*;

#[test]
fn mysql_works_as_source_and_association_database() {
    let api = Api::start(Config { response_format: ResponseFormat::ByGuid, ..Config::default() });
    HttpFixture::from_parts(mysql::mysql84().create_database(), api)
        .with_users(3000)
        .with("target.batch = 500")
        .assert_completes(3000);
}

#[test]
fn table_with_text_key_is_read_by_parallel_readers() {
    let fixture = HttpFixture::batched(0)
        .with("table.key = ['phone']\ntarget.batch = 500\nsource = { readers = 4, chunk_rows = 3000 }");
    fixture.db.execute(
        "DROP TABLE users;
         CREATE TABLE users (phone VARCHAR(16) NOT NULL UNIQUE, email VARCHAR(40));
         INSERT INTO users SELECT CONCAT('+336', seq * 7919 % 1000003), CONCAT(seq, '@example.test') FROM seq_1_to_30000",
    );
    fixture.job.run().assert_totals(done(30_000));
    fixture.assert_associations_match();
    assert_eq!(fixture.db.count_rows("users JOIN user_guid USING (phone)"), 30_000);
}

#[test]
fn rerun_of_finished_job_sends_nothing() {
    let fixture = HttpFixture::batched(95).with_lookup().with("source.chunk_rows = 20");
    fixture.set_invalid_emails("7");
    fixture.job.run().assert_totals(done(94).failed(1));
    let before = fixture.api.stats().registrations;
    fixture.db.execute("UPDATE users SET email = 'changed@example.test' WHERE id = 3");

    fixture.job.run().assert_totals(done(94).failed(1));
    assert_eq!(fixture.api.stats().registrations, before);
}

#[test]
fn rerun_finds_new_rows_anywhere_in_key_range() {
    let fixture = HttpFixture::new(0).with("source.chunk_rows = 4");
    add_users(&fixture.db, (1..=20).map(|index| index * 10));
    fixture.assert_completes(20);
    add_users(&fixture.db, [1, 41, 42, 43, 44, 45, 46, 199, 500]);
    fixture.assert_completes(29);
}

#[test]
fn replaced_row_is_detected_although_row_count_is_unchanged() {
    let fixture = HttpFixture::new(0);
    add_users(&fixture.db, [10, 20, 30]);
    fixture.assert_completes(3);
    fixture.db.execute("UPDATE users SET id = 21 WHERE id = 20");

    fixture.job.run().assert_totals(done(4));
    assert_eq!(fixture.api.users()[3].guid, derive_guid("users/21"));
    fixture.assert_associations_match();
}

#[test]
fn row_deleted_before_sending_is_skipped() {
    let fixture = HttpFixture::new(10).with("target.concurrency = 1");
    fixture.api.inject_faults(|call| (call.number > 2).then(|| Fault::Before(Response::status(403))));
    fixture.job.run().assert_exit_code(1);
    fixture.db.execute("DELETE FROM users WHERE id = 9");

    fixture.api.clear_faults();
    fixture.job.run().assert_totals(done(9).skipped(1));
    fixture.assert_record(9, "skipped", "row_gone");
    fixture.assert_exactly_once();
}

#[test]
fn connections_are_reused() {
    let fixture = HttpFixture::new(300).with("target.concurrency = 3");
    fixture.assert_completes(300);
    assert!(fixture.api.connection_count() <= 3, "{} connections", fixture.api.connection_count());
}

#[test]
fn multiple_tables_are_migrated_and_counted_separately() {
    let fixture = HttpFixture::new(5);
    fixture.db.execute("CREATE TABLE staff (id INT PRIMARY KEY); INSERT INTO staff VALUES (1), (2)");
    fixture.job.run().assert_totals(done(5));
    let staff = "\n[[table]]\nname = 'staff'\nassociation = 'staff_guid'\nfields = { guid = '{{ guid }}' }\n";
    fixture.job.write("job.toml", fixture.job.read("job.toml") + staff);

    let report = fixture.job.run().assert_totals(done(7)).parse_json();
    let counts =
        report["tables"].as_array().unwrap().iter().map(|table| format!("{} {}", table["table"], table["done"]));
    assert_eq!(sorted(counts), [r#""staff" 2"#, r#""users" 5"#]);
    assert_eq!(fixture.db.query_value("SELECT guid FROM staff_guid WHERE id = 1"), derive_guid("staff/1"));
    assert_eq!(fixture.job.query(&["--key", "1"]).len(), 2);
    assert_eq!(fixture.job.query(&["--key", "1", "--table", "staff"])[0]["guid"], derive_guid("staff/1"));
}

#[test]
fn summary_suggests_commands_for_failures() {
    let fixture = HttpFixture::new(5);
    fixture.set_invalid_emails("2");
    let output = fixture.job.run_command(&["run"]);
    let text = format!("{}{}", output.assert_exit_code(3).stdout, output.stderr);
    assert!(text.contains("export") && text.contains("retry"), "{output}");
    assert!(!text.contains('\x1b'), "terminal codes without a terminal\n{output}");
}

#[test]
fn debug_log_names_every_record_and_is_appended_to_log_file() {
    let fixture = HttpFixture::new(0).with_env("RUST_LOG", "debug");
    add_users(&fixture.db, [770_001, 770_002]);
    fixture.job.write("run.log", "earlier\n");
    fixture
        .job
        .run_command(&["run", "--json", "--log-file", "run.log"])
        .assert_totals(done(2))
        .assert_stderr_contains("770001")
        .assert_stderr_contains("770002");
    let log = fixture.job.read("run.log");
    assert!(log.starts_with("earlier\n") && log.contains("770001") && log.contains("770002"), "{log}");
}
