//! Creation, validation and population of the association table.

use rowferry_test_support::mysql::{Flavor, Options, Server};

use crate::support::*;

const TEXT_KEY_TABLE_SQL: &str =
    "CREATE TABLE users (word VARCHAR(9) CHARACTER SET latin1 COLLATE latin1_german1_ci PRIMARY KEY);
                     INSERT INTO users VALUES ('apple'), ('bean')";

fn list_columns(fixture: &HttpFixture) -> Vec<String> {
    fixture.db.query_column("SHOW COLUMNS FROM user_guid")
}

fn show_association_table(fixture: &HttpFixture) -> String {
    fixture.db.query_rows("SHOW CREATE TABLE user_guid").remove(0).remove(1)
}

#[test]
fn created_table_has_source_key_unique_guid_and_target_address() {
    let fixture = HttpFixture::from_sql(TEXT_KEY_TABLE_SQL);
    fixture.job.run().assert_totals(done(2));
    assert_eq!(list_columns(&fixture), ["word", "guid", "remote_id"]);
    let definition = show_association_table(&fixture);
    for part in
        ["varchar(9)", "latin1_german1_ci", "PRIMARY KEY (`word`)", "char(36)", &fixture.api.address().to_string()]
    {
        assert!(definition.contains(part), "no {part} in {definition}");
    }
    assert!(has_guid_index(&fixture));
}

pub fn has_guid_index(fixture: &HttpFixture) -> bool {
    !fixture.db.query_rows("SHOW INDEX FROM user_guid WHERE Column_name = 'guid' AND Non_unique = 0").is_empty()
}

#[test]
fn job_without_remote_ids_creates_no_remote_id_column() {
    let fixture = HttpFixture::with_format(ResponseFormat::Atomic, 3);
    fixture.assert_completes(3);
    assert_eq!(list_columns(&fixture), ["id", "guid"]);
}

#[test]
fn existing_table_is_populated_and_not_altered() {
    let fixture = HttpFixture::new(5);
    fixture.db.execute(
        "CREATE TABLE user_guid (remote_id TEXT, made DATE DEFAULT '2020-01-01', guid CHAR(36), id INT PRIMARY KEY)",
    );
    let before = show_association_table(&fixture);
    fixture.assert_completes(5);
    assert_eq!(show_association_table(&fixture), before);
}

#[test]
fn existing_table_with_missing_column_is_rejected_before_sending() {
    let fixture = HttpFixture::new(5);
    fixture.db.execute("CREATE TABLE user_guid (id INT PRIMARY KEY, guid CHAR(36))");
    fixture.job.run().assert_error_exit().assert_stderr_contains("remote_id");
    assert_eq!(fixture.api.user_count(), 0);
}

#[test]
fn guid_column_that_is_too_short_fails_instead_of_truncating() {
    let fixture = HttpFixture::new(5);
    fixture.db.execute("CREATE TABLE user_guid (id INT PRIMARY KEY, guid CHAR(20), remote_id TEXT)");
    fixture.job.run().assert_error_exit().assert_stderr_contains("guid");
    assert_eq!(fixture.db.count_rows("user_guid"), 0);

    fixture.db.execute("ALTER TABLE user_guid MODIFY guid CHAR(36)");
    fixture.assert_completes(5);
}

#[test]
fn failed_association_write_is_retried_without_resending_record() {
    let fixture = HttpFixture::batched(30);
    fixture.db.execute(
        "CREATE TABLE user_guid (id INT PRIMARY KEY, guid CHAR(36), remote_id TEXT);
         CREATE TRIGGER refuse BEFORE INSERT ON user_guid FOR EACH ROW SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = 'not today'",
    );
    fixture.job.run().assert_exit_code(1).assert_stderr_contains("not today");
    assert_eq!(fixture.job.run_status().parse_totals().done, 0);
    assert!(fixture.api.user_count() > 0);

    fixture.db.execute("DROP TRIGGER refuse");
    fixture.assert_completes(30);
}

#[test]
fn concurrently_inserted_guid_is_not_overwritten() {
    let fixture = HttpFixture::new(3).with("target.concurrency = 1");
    let (run, latch) = fixture.start_and_block(2);
    let foreign_guid = derive_guid("foreign");
    fixture.db.execute(&format!("INSERT INTO user_guid VALUES (3, '{foreign_guid}', 'theirs')"));
    latch.open();

    let output = run.wait();
    assert!(!output.status.success(), "{output}");
    assert_eq!(fixture.db.query_value("SELECT guid FROM user_guid WHERE id = 3"), foreign_guid);
}

#[test]
fn key_with_changed_letter_case_is_not_registered_again() {
    let fixture = HttpFixture::from_sql(TEXT_KEY_TABLE_SQL);
    fixture.job.run().assert_totals(done(2));
    fixture.db.execute("UPDATE users SET word = 'Bean' WHERE word = 'bean'");

    fixture.job.run().assert_totals(done(2).skipped(1));
    assert_eq!(fixture.job.query(&["--key", "Bean"])[0]["cause"], "same_key");
    assert_eq!(fixture.api.user_count(), 2);
}

#[test]
fn associations_are_written_without_load_data_and_with_small_packets() {
    let options = Options { local_infile: Some(false), max_allowed_packet: Some(64 << 10), ..Options::default() };
    let server = Server::start(Flavor::MariaDb, &options);
    let api = Api::start(Config { response_format: ResponseFormat::ByGuid, ..Config::default() });
    let fixture = HttpFixture::from_parts(server.create_database(), api).with_users(0).with("target.batch = 2500");
    fixture.db.execute("INSERT INTO users (id, email) SELECT seq, CONCAT(seq, '@example.test') FROM seq_1_to_5000");
    fixture.assert_completes(5000);
}
