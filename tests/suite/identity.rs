//! Ledgers that belong to another job, or are lost or stale.

use std::fs;

use rowferry_test_support::proxy::Proxy;

use crate::support::*;

fn create_half_done_fixture() -> HttpFixture {
    let fixture = HttpFixture::batched(40).with_lookup();
    fixture.job.run_command(&["run", "--limit", "20"]).assert_exit_code(0);
    fixture
}

fn delete_ledger(fixture: &HttpFixture) {
    fs::remove_dir_all(fixture.job.state_directory()).unwrap();
}

#[test]
fn changed_target_is_rejected_with_both_addresses() {
    let fixture = create_half_done_fixture();
    let other = Api::start(Config::default());
    fixture.job.edit(&fixture.api.url(), &other.url());
    fixture
        .job
        .run()
        .assert_error_exit()
        .assert_stderr_contains(&fixture.api.url())
        .assert_stderr_contains(&other.url())
        .assert_stderr_contains("--moved");
    assert_eq!(other.connection_count(), 0);
}

#[test]
fn changed_source_or_association_database_is_rejected_with_both_names() {
    for section in ["source", "association"] {
        let fixture = create_half_done_fixture();
        let other = HttpFixture::new(40);
        fixture.job.set(&format!("{section}.url = '{}'", other.db.url()));
        fixture
            .job
            .run()
            .assert_error_exit()
            .assert_stderr_contains(fixture.db.name())
            .assert_stderr_contains(other.db.name());
        assert_eq!(fixture.api.user_count(), 20);
    }
}

#[test]
fn changed_key_or_namespace_is_rejected_even_with_moved() {
    let other_key = create_half_done_fixture().with("table.key = ['email']");
    let other_namespace = create_half_done_fixture().with_env("GUID_NAMESPACE", derive_guid("another"));
    for (fixture, expected_message) in [(other_key, "email"), (other_namespace, "namespace")] {
        fixture.job.run().assert_error_exit().assert_stderr_contains(expected_message);
        fixture.job.run_command(&["run", "--moved"]).assert_error_exit().assert_stderr_contains(expected_message);
        assert_eq!(fixture.api.user_count(), 20);
    }
}

#[test]
fn moved_flag_is_required_only_once() {
    let fixture = create_half_done_fixture();
    let db = Proxy::start(fixture.db.port());
    let api = Proxy::start(fixture.api.address().port());
    fixture.job.edit(&fixture.db.url(), &fixture.db.url_through(db.port()));
    fixture.job.edit(&fixture.api.address().to_string(), &api.address().to_string());
    fixture.job.run().assert_error_exit();
    fixture.job.run_command(&["run", "--moved", "--limit", "5"]).assert_exit_code(0);
    fixture.assert_completes(40);
}

#[test]
fn changed_rate_settings_and_credentials_are_accepted() {
    create_half_done_fixture()
        .with(
            "source = { chunk_rows = 3, readers = 2 }\ntarget = { batch = 4, concurrency = 2, headers.X-Key = 'new' }",
        )
        .assert_completes(40);
}

#[test]
fn changed_fields_or_where_is_accepted_and_logged() {
    for (setting, expected_message) in
        [("table.fields.id = '{{ row.id }}'", "fields"), ("table.where = 'id > 0'", "where")]
    {
        create_half_done_fixture()
            .with(setting)
            .job
            .run()
            .assert_totals(done(40))
            .assert_stderr_contains(expected_message);
    }
}

#[test]
fn lost_ledger_stops_run_until_associations_are_adopted() {
    let fixture = create_half_done_fixture();
    delete_ledger(&fixture);
    for _ in 0..2 {
        fixture.job.run().assert_exit_code(1).assert_stderr_contains("--adopt");
    }
    assert_eq!(fixture.api.user_count(), 20);

    fixture.job.run_command(&["run", "--json", "--adopt"]).assert_totals(done(40));
    fixture.assert_completes(40);
    assert_eq!(
        fixture.query_record(1)["remote_id"],
        fixture.db.query_value("SELECT remote_id FROM user_guid WHERE id = 1")
    );
}

#[test]
fn adopt_looks_up_delivered_records_without_association() {
    let fixture = create_half_done_fixture();
    fixture.db.execute("DELETE FROM user_guid WHERE id > 12");
    delete_ledger(&fixture);
    fixture.job.run_command(&["run", "--json", "--adopt"]).assert_totals(done(40));
    fixture.assert_exactly_once();
}

#[test]
fn killed_adoption_continues_lookups_on_rerun() {
    let fixture = create_half_done_fixture().with("source.chunk_rows = 2");
    fixture.db.execute("DELETE FROM user_guid WHERE id > 12");
    delete_ledger(&fixture);
    let mut adoption = fixture.job.build_command(&["run", "--adopt"]);
    assert!(ChildProcess::spawn(adoption.env("ROWFERRY_CRASH_AT", "read:4")).wait().was_killed());
    fixture.job.run_command(&["run", "--json", "--adopt"]).assert_totals(done(40));
    fixture.assert_exactly_once();
}

#[test]
fn stale_ledger_backup_is_detected() {
    let fixture = create_half_done_fixture();
    copy_directory(&fixture.job.state_directory(), &fixture.job.path("backup"));
    fixture.job.run_command(&["run", "--limit", "10"]).assert_exit_code(0);
    delete_ledger(&fixture);
    copy_directory(&fixture.job.path("backup"), &fixture.job.state_directory());

    fixture.job.run().assert_exit_code(1).assert_stderr_contains("--adopt");
    assert_eq!(fixture.api.user_count(), 30);
    fixture.job.run_command(&["run", "--json", "--adopt"]).assert_totals(done(40));
    fixture.assert_exactly_once();
}

#[test]
fn adopt_preserves_guids_assigned_by_another_tool() {
    let fixture = HttpFixture::new(3);
    let foreign_guid = derive_guid("another tool's");
    fixture.db.execute(&format!(
        "CREATE TABLE user_guid (id INT PRIMARY KEY, guid CHAR(36), remote_id VARCHAR(255));
         INSERT INTO user_guid VALUES (2, '{foreign_guid}', 'old-2')"
    ));
    fixture.job.run_command(&["run", "--json", "--adopt"]).assert_totals(done(3));
    assert_eq!(fixture.api.user_count(), 2);
    let record = &fixture.job.query(&["--guid", &foreign_guid])[0];
    assert_eq!((&record["key"], &record["remote_id"]), (&json!(["2"]), &json!("old-2")));
    fixture.job.run_command(&["export", "mappings"]).assert_stdout_contains(&format!("2,{foreign_guid},old-2"));
}

#[test]
fn associations_of_another_target_are_not_adopted() {
    let fixture = create_half_done_fixture();
    let production = Api::start(Config { response_format: ResponseFormat::ByGuid, ..Config::default() });
    fixture.job.edit(&fixture.api.url(), &production.url());
    fixture.job.run_command(&["reset", "--yes"]).assert_exit_code(0);
    fixture.job.run().assert_error_exit();
    fixture
        .job
        .run_command(&["run", "--adopt"])
        .assert_error_exit()
        .assert_stderr_contains(&fixture.api.address().to_string());
    assert_eq!(production.user_count(), 0);

    fixture.db.execute("DROP TABLE user_guid");
    HttpFixture { api: production, ..fixture }.assert_completes(40);
}
