//! The locks, tables and comments that a run creates on database servers, which other versions read.

use sha1::{Digest, Sha1};

use super::*;

#[track_caller]
fn assert_lock_is_held(database: &Database, identity: &str) {
    let name = format!("rowferry-{}", hex::encode(Sha1::digest(format!("{} {identity}", database.name()))));
    assert_eq!(database.query_value(&format!("SELECT IS_FREE_LOCK('{name}')")), "0", "the lock for {identity}");
}

#[test]
fn run_acquires_same_advisory_locks_as_release() {
    for (settings, condition) in [("", "None"), ("table.where = 'email <> \"\"'", r#"Some("email <> \"\"")"#)] {
        let fixture = HttpFixture::new(3).with(settings);
        let (run, latch) = fixture.start_and_block(0);
        assert_lock_is_held(&fixture.db, &format!("users {condition} {}/users", fixture.api.url()));
        latch.open();
        run.wait().assert_totals(done(3));
    }
}

#[test]
fn run_acquires_url_independent_advisory_lock() {
    let fixture = HttpFixture::new(3);
    fixture.job.unset("table.fields.guid");
    let (run, latch) = fixture.start_and_block(0);
    let namespace = rowferry_test_support::job::NAMESPACE;
    assert_lock_is_held(&fixture.db, &format!(r#"users None {namespace} fields = {{email = "{{{{ row.email }}}}"}}"#));
    latch.open();
    run.wait().assert_totals(done(3));
}

#[test]
fn copy_acquires_advisory_locks_for_target_address_and_id() {
    let fixture = MysqlFixture::new(&build_table_sql(100)).with("source = { max_rows_per_second = 1, chunk_rows = 1 }");
    let mut run = fixture.job.start();
    run.wait_until("a row is read", || {
        serde_json::from_str::<Value>(&fixture.job.run_status().stdout)
            .is_ok_and(|status| status["read"].as_u64() > Some(0))
    });
    let database_id = fixture.target.query_value("SELECT CONCAT_WS(' ', @@hostname, @@port, @@datadir, DATABASE())");
    assert_lock_is_held(&fixture.source, &format!("t None {}", format_address(&fixture.target)));
    assert_lock_is_held(&fixture.source, &format!("t None {database_id}"));
}

#[test]
fn association_table_columns_indexes_and_comment_match_snapshot() {
    let fixture = HttpFixture::new(1);
    fixture.job.unset("source.url");
    fixture.job.set(&format!("source.urls.eu = '{0}'\nassociation.url = '{0}'", fixture.db.url()));
    fixture.job.run().assert_totals(done(1));
    let mut lines = fixture.db.query_column(
        "SELECT CONCAT_WS(' ', column_name, data_type, character_maximum_length, is_nullable)
           FROM information_schema.columns WHERE table_schema = DATABASE() AND table_name = 'user_guid'
          ORDER BY ordinal_position",
    );
    lines.extend(list_indexes_and_foreign_keys(&fixture.db).into_iter().filter(|line| line.starts_with("user_guid")));
    lines.push(get_table_comment(&fixture.db, "user_guid").replace(&fixture.api.url(), "API"));
    assert_snapshot("association-table", lines);
}

#[test]
fn deferred_index_comment_suffix_is_unchanged() {
    let fixture = MysqlFixture::new(&build_table_sql(5));
    fixture.job.run_command(&["run", "--limit", "2"]).assert_exit_code(0);
    assert_eq!(get_table_comment(&fixture.target, "t"), " [rowferry: indexes to come]");
}

fn get_table_comment(database: &Database, table: &str) -> String {
    database.query_value(&format!(
        "SELECT table_comment FROM information_schema.tables WHERE table_schema = DATABASE() AND table_name = '{table}'"
    ))
}
