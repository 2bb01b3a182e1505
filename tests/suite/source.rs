//! Reading the source: keys, filters, chunks and connection errors.

use rowferry_test_support::mysql::{Flavor, Options, PASSWORD, Server, USER};
use rowferry_test_support::net::Port;

use crate::support::*;

#[test]
fn no_key_is_lost_at_chunk_or_reader_range_boundary() {
    for (rows, readers) in
        [0, 1, 9, 10, 11, 20].into_iter().flat_map(|rows| (1..=4).map(move |readers| (rows, readers)))
    {
        let settings = format!("source = {{ chunk_rows = 10, readers = {readers} }}");
        HttpFixture::batched(rows).with(&settings).assert_completes(rows);
    }
}

#[test]
fn composite_key_pagination_seeks_without_rescanning() {
    const ROWS: usize = 20_000;
    // The counter is global, so the server is not shared.
    let server = Server::start(Flavor::MariaDb, &Options::default());
    let fixture = HttpFixture::from_parts(
        server.create_database(),
        Api::start(Config { response_format: ResponseFormat::Atomic, ..Config::default() }),
    )
    .with("source.chunk_rows = 200\ntarget.batch = 200");
    fixture.job.unset("table.association");
    fixture.db.execute(&format!(
        "CREATE TABLE users (shop INT, line INT, email TEXT, PRIMARY KEY (shop, line));
         INSERT INTO users SELECT 3, seq, 'a@example.test' FROM seq_1_to_{ROWS}"
    ));
    fixture.job.run().assert_totals(done(ROWS));
    let index_read_count: usize =
        fixture.db.query_rows("SHOW GLOBAL STATUS LIKE 'Handler_read_next'")[0][1].parse().unwrap();
    assert!(index_read_count < 4 * ROWS, "{index_read_count} steps through the index for {ROWS} rows");
}

#[test]
fn where_with_or_and_question_mark_filters_rows() {
    let fixture =
        HttpFixture::new(10).with("source.chunk_rows = 2\ntable.where = \"id < 4 OR id = 9 OR note = 'why?'\"");
    fixture.job.run().assert_totals(done(4));
    assert_eq!(sorted(fixture.api.users().into_iter().map(|user| user.email)), [1, 2, 3, 9].map(format_email));
}

#[test]
fn invalid_where_is_rejected_and_changes_nothing() {
    for condition in ["no_such_column = 1", "1); DELETE FROM users; SELECT (1"] {
        let fixture = HttpFixture::new(3).with(&format!("table.where = '{condition}'"));
        fixture.job.run().assert_error_exit().assert_stderr_contains("users");
        assert_eq!((fixture.db.count_rows("users"), fixture.api.user_count()), (3, 0));
    }
}

#[test]
fn unique_not_null_key_is_used_without_primary_key() {
    let fixture = HttpFixture::from_sql(
        "CREATE TABLE users (nick VARCHAR(9) UNIQUE, phone VARCHAR(16) NOT NULL UNIQUE);
         INSERT INTO users VALUES (NULL, '+331')",
    );
    fixture.job.run().assert_totals(done(1));
    assert_eq!(fixture.api.users()[0].guid, derive_guid("users/+331"));
}

#[test]
fn view_is_read_by_configured_unique_key() {
    let fixture = HttpFixture::new(6).with("table = { name = 'even', key = ['id'] }\nsource.chunk_rows = 2");
    fixture.db.execute("CREATE VIEW even AS SELECT id, email FROM users WHERE id % 2 = 0");
    fixture.job.run().assert_totals(done(3));
    fixture.assert_associations_match();
}

#[test]
fn special_identifiers_are_quoted() {
    let fixture = HttpFixture::from_sql(
        "CREATE TABLE `odd ``table` (`key` INT PRIMARY KEY, `first name` TEXT); INSERT INTO `odd ``table` VALUES (1, 'Ada')",
    )
    .with("table = { name = 'odd `table', association = 'order', fields.name = \"{{ row['first name'] }}\" }");
    fixture.job.run().assert_totals(done(1));
    assert_eq!(fixture.list_received_records()[0]["name"], "Ada");
    assert_eq!(fixture.db.query_value("SELECT guid FROM `order` WHERE `key` = 1"), derive_guid("odd `table/1"));
}

#[test]
fn wide_rows_are_chunked_by_size_and_all_delivered() {
    let fixture = HttpFixture::new(24).with("table.fields.note = '{{ row.note }}'");
    fixture.db.execute("UPDATE users SET note = REPEAT('x', IF(id = 5, 5000000, 400000))");
    fixture.assert_completes(24);
    assert!(fixture.api.stats().max_body_bytes > 5_000_000);
}

#[test]
fn equal_keys_in_named_sources_get_distinct_guids() {
    let fixture = HttpFixture::new(3);
    let other = HttpFixture::new(2);
    let association_db = mysql::mariadb().create_database();
    fixture.job.unset("source.url");
    let eu = fixture.db.url();
    let us = other.db.url();
    fixture
        .job
        .set(&format!("source.urls = {{ eu = '{eu}', us = '{us}' }}\nassociation.url = '{}'", association_db.url()));

    fixture.job.run().assert_totals(done(5));
    assert_eq!(
        association_db.query_value("SELECT guid FROM user_guid WHERE source = 'us' AND id = 1"),
        derive_guid("us/users/1")
    );
    assert_eq!(association_db.count_rows("user_guid"), 5);
    assert_eq!(fixture.job.query(&["--key", "1", "--source", "eu"])[0]["guid"], derive_guid("eu/users/1"));
    fixture.assert_no_duplicates();
}

#[test]
fn select_privilege_suffices_and_environment_password_needs_no_escaping() {
    let password = "p@ss/w:o?r#d%41 ";
    let fixture = HttpFixture::new(3).with_env("DB_PASSWORD", password);
    let association_db = mysql::mariadb().create_database();
    let name = fixture.db.name();
    fixture
        .db
        .execute(&format!("CREATE USER {name}@'%' IDENTIFIED BY '{password}'; GRANT SELECT ON {name}.* TO {name}@'%'"));
    fixture.job.edit(&format!("{USER}:{PASSWORD}"), &format!("{name}:${{DB_PASSWORD}}"));
    fixture.job.set(&format!("association.url = '{}'", association_db.url()));

    fixture.job.run().assert_totals(done(3));
    assert_eq!(association_db.count_rows("user_guid"), 3);
    assert!(!fixture.db.has_table("user_guid"));
}

#[test]
fn wrong_password_is_reported_and_loses_no_record() {
    let fixture = HttpFixture::new(3);
    fixture.job.edit(PASSWORD, "not-the-password");
    fixture.job.run().assert_exit_code(1).assert_stderr_contains("denied");
    fixture.job.edit("not-the-password", PASSWORD);
    fixture.assert_completes(3);
}

#[test]
fn unreachable_server_fails_immediately_with_its_address() {
    let fixture = HttpFixture::new(3);
    let closed_port = Port::reserve();
    fixture.job.edit(&fixture.db.url(), &fixture.db.url_through(closed_port.number()));
    fixture
        .job
        .start()
        .wait_with_timeout(Duration::from_secs(30))
        .assert_exit_code(1)
        .assert_stderr_contains(&closed_port.address().to_string());
    fixture.job.edit(&fixture.db.url_through(closed_port.number()), &fixture.db.url());
    fixture.assert_completes(3);
}

#[test]
fn unknown_table_or_column_is_reported_with_suggestion() {
    let cases = [
        ("table.name = 'usres'", "usres", "users"),
        ("table.key = ['emial']", "emial", "email"),
        ("table.fields.extra = '{{ row.noet }}'", "noet", "note"),
    ];
    for (setting, misspelled, suggestion) in cases {
        let fixture = HttpFixture::new(3).with(setting);
        fixture.job.run().assert_exit_code(2).assert_stderr_contains(misspelled).assert_stderr_contains(suggestion);
        assert_eq!(fixture.api.user_count(), 0);
        assert!(!fixture.db.has_table("user_guid"));
    }
}

/// A copy of `t` whose ledger has one key range with `row_count` random text keys, nearly all added by a rescan.
fn create_grown_copy(server: &Server, row_count: usize, key_length: usize, chunk_rows: usize) -> MysqlFixture {
    let insert = |from: usize, to: usize| {
        format!("INSERT INTO t SELECT RPAD(MD5(seq), {key_length}, 'x') FROM seq_{from}_to_{to}")
    };
    let fixture = MysqlFixture::from_databases(server.create_database(), mysql::mariadb().create_database());
    fixture.source.execute(&format!(
        "CREATE TABLE t (id VARCHAR({key_length}) CHARSET ascii PRIMARY KEY); INSERT INTO t VALUES ('z'); {}",
        insert(2, 100)
    ));
    fixture.job.set(&format!("source.chunk_rows = {chunk_rows}"));
    fixture.job.run().assert_totals(done(100));
    fixture.source.execute(&insert(101, row_count));
    fixture.job.run().assert_totals(done(row_count));
    fixture
}

#[test]
fn rescan_of_grown_range_reads_each_key_once() {
    const ROWS: usize = 30_000;
    // The counter is global, so the server is not shared.
    let server = Server::start(Flavor::MariaDb, &Options::default());
    let fixture = create_grown_copy(&server, ROWS, 700, 1000);
    fixture.source.execute(
        "INSERT INTO t SELECT MD5(CONCAT('new', seq)) FROM seq_1_to_200;
         UPDATE t SET id = UPPER(id) WHERE id LIKE 'a%x' ORDER BY id LIMIT 3;
         UPDATE t SET id = UPPER(id) WHERE id LIKE 'f%x' ORDER BY id DESC LIMIT 2",
    );
    let count_rows_sent =
        || fixture.source.query_rows("SHOW GLOBAL STATUS LIKE 'Rows_sent'")[0][1].parse::<usize>().unwrap();
    let before = count_rows_sent();
    fixture.job.run().assert_totals(done(ROWS + 200).skipped(5));
    let rows_sent = count_rows_sent() - before;
    println!("{rows_sent} rows sent");
    assert!(rows_sent < ROWS + ROWS / 10, "{rows_sent} rows were sent for a table of {ROWS}");
    assert!(fixture.query_causes("skipped").iter().all(|record| record.ends_with("X same_key")));
    assert_eq!(fixture.target.count_rows("t"), ROWS + 200);
}

#[test]
fn verify_of_grown_range_takes_linear_time_and_repairs_correct_records() {
    const ROWS: usize = 20_000;
    let grown = create_grown_copy(mysql::mariadb(), ROWS, 32, 100);
    let fresh = MysqlFixture::new(&format!(
        "CREATE TABLE t LIKE {0}.t; INSERT INTO t SELECT * FROM {0}.t",
        grown.source.name()
    ));
    fresh.job.set("source.chunk_rows = 100");
    fresh.job.run().assert_totals(done(ROWS));
    // No server counter reflects ledger reads, so this compares CPU time, which is independent of machine load.
    let [grown_seconds, fresh_seconds] = [&grown, &fresh].map(|fixture| {
        let (output, usage) = crate::memory::measure_command(&fixture.job, &["verify"]);
        output.assert_exit_code(0);
        usage.cpu_seconds
    });
    assert!(grown_seconds < 4.0 * fresh_seconds, "{grown_seconds} s, and {fresh_seconds} s with one chunk per range");

    grown.target.execute("DELETE FROM t WHERE id IN (MD5(5), MD5(777), MD5(19999))");
    grown.job.run_command(&["verify", "--repair", "--wait", "10ms"]);
    grown.assert_equal("t");
    assert_eq!(grown.job.run_status().parse_totals(), done(ROWS));
}
