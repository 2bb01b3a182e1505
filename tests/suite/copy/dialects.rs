//! DDL that differs between MariaDB and MySQL, is unsupported by the target, or is printed lossily by the source.

use crate::support::*;

const BINARY_COLLATION: &str = "CHARSET utf8mb4 COLLATE utf8mb4_bin";

fn create_fixture(source_server: &mysql::Server, target_server: &mysql::Server, sql: &str) -> MysqlFixture {
    let fixture = MysqlFixture::from_databases(source_server.create_database(), target_server.create_database())
        .with("table.name = '*'");
    fixture.source.execute(&format!("SET NAMES utf8mb4; {sql}"));
    fixture
}

fn create_mysql_to_mariadb(sql: &str) -> MysqlFixture {
    create_fixture(mysql::mysql84(), mysql::mariadb(), sql)
}

fn create_mariadb_to_mysql(sql: &str) -> MysqlFixture {
    create_fixture(mysql::mariadb(), mysql::mysql84(), sql)
}

#[track_caller]
fn assert_definition_contains(db: &Database, table: &str, fragments: &[&str]) {
    let definition = show_create_table(db, table);
    fragments.iter().for_each(|fragment| assert!(definition.contains(fragment), "no {fragment} in {definition}"));
}

#[test]
fn mysql_syntax_is_translated_for_mariadb() {
    let fixture = create_mysql_to_mariadb(
        "CREATE TABLE t (id INT PRIMARY KEY, n INT COLUMN_FORMAT FIXED STORAGE DISK DEFAULT 4, area GEOMETRYCOLLECTION,
           s VARCHAR(9) CHECK (s IN ('é', 'it''s')), g VARCHAR(19) AS (CONCAT(s, ' é😀')) STORED, KEY hidden (n) INVISIBLE);
         INSERT INTO t (id, s) VALUES (1, 'é'), (2, 'it''s')",
    );
    assert!(!fixture.job.run().assert_totals(done(2)).stderr.contains("without"));
    fixture.assert_all_equal();
    assert_definition_contains(&fixture.target, "t", &["DEFAULT 4", "STORED", "CHECK (`s` in ('é',", "IGNORED"]);
}

#[test]
fn mariadb_syntax_is_translated_for_mysql() {
    let fixture = create_mariadb_to_mysql(
        "CREATE TABLE t (id INT PRIMARY KEY, n INT DEFAULT (id), m INT CHECK (m > n), day DATE DEFAULT (NOW()),
           KEY hidden (n) IGNORED, CHECK (n > 0)) ENGINE Aria PARTITION BY RANGE (id) (PARTITION low VALUES LESS THAN (9));
         CREATE TABLE u (id INT PRIMARY KEY, CHECK (id > 0));
         INSERT INTO t (id, m) VALUES (1, 2)",
    );
    assert!(!fixture.job.run().assert_totals(done(1)).stderr.contains("without"));
    fixture.assert_all_equal();
    let fragments = ["DEFAULT (`id`)", "(`m` > `n`)", "(`n` > 0)", "DEFAULT (now())", "INVISIBLE", "PARTITION low"];
    assert_definition_contains(&fixture.target, "t", &fragments);
    assert_definition_contains(&fixture.target, "u", &["(`id` > 0)"]);
}

const MYSQL_ONLY_TABLE_SQL: &str = "
    CREATE TABLE t (id INT PRIMARY KEY, u BINARY(16) DEFAULT (UUID_TO_BIN(UUID())) COMMENT 'own', n INT DEFAULT 4,
      s VARCHAR(9), j JSON, g INT AS (s REGEXP 'a'), twice INT AS (n * 2), CHECK (s REGEXP '^a'), CHECK (n > 0),
      CHECK (n > 9) NOT ENFORCED, KEY by_n (n), KEY folded ((LOWER(s))), KEY tags ((CAST(j->'$' AS UNSIGNED ARRAY))),
      FULLTEXT KEY grams (s) WITH PARSER ngram);
    INSERT INTO t (id, s, j) VALUES (1, 'a', '[1]')";

#[test]
fn only_unsupported_definitions_are_omitted_and_reported() {
    let fixture = create_mysql_to_mariadb(MYSQL_ONLY_TABLE_SQL).with("target.allow_loss = ['check', 'default']");
    let output = fixture.job.run();
    output.assert_totals(done(1));
    for omitted in ["uuid_to_bin", "`g` int GENERATED", "'^a'", "NOT ENFORCED", "`folded`", "`tags`", "`grams`"] {
        output.assert_stderr_contains(omitted);
    }
    fixture.assert_equal("t");
    assert_definition_contains(
        &fixture.target,
        "t",
        &["COMMENT 'own'", "DEFAULT 4", "AS (`n` * 2)", "CHECK (`n` > 0)", "`by_n`"],
    );
    assert_eq!(fixture.target.query_column("SHOW TABLES"), ["t"]);
    assert!(!show_create_table(&fixture.target, "t").contains("rowferry"));
}

#[test]
fn definitions_are_probed_without_create_temporary_tables_privilege() {
    let fixture =
        create_mysql_to_mariadb(MYSQL_ONLY_TABLE_SQL).with_target_user("SELECT, INSERT, CREATE, ALTER, INDEX ON DB.*");
    fixture.job.set("target.allow_loss = ['check', 'default']");
    fixture.job.run().assert_totals(done(1)).assert_stderr_contains("uuid_to_bin");
    assert_definition_contains(&fixture.target, "t", &["DEFAULT 4", "CHECK (`n` > 0)"]);
    assert_eq!(fixture.target.query_column("SHOW TABLES"), ["t"]);
}

#[test]
fn unsupported_unique_index_stops_run_instead_of_being_omitted() {
    let fixture = create_mysql_to_mariadb("CREATE TABLE t (id INT PRIMARY KEY, s CHAR(9), UNIQUE KEY ((LOWER(s))))");
    fixture.job.run().assert_exit_code(1).assert_stderr_contains("create the table yourself");
    assert!(!fixture.target.has_table("t"));

    let fixture = create_mariadb_to_mysql(
        "CREATE TABLE t (id INT PRIMARY KEY, s TEXT, UNIQUE KEY u (s)); INSERT INTO t VALUES (1, 'a')",
    );
    fixture.job.run().assert_exit_code(1).assert_stderr_contains("add an index of that name");
    fixture.target.execute("ALTER TABLE t ADD UNIQUE KEY u (s(100))");
    fixture.job.run().assert_totals(done(1));
}

#[test]
fn unsupported_options_partitions_and_character_sets_are_reported() {
    let fixture = create_mariadb_to_mysql(
        "CREATE TABLE t (id INT PRIMARY KEY) STATS_PERSISTENT 0 PARTITION BY LIST (id) (PARTITION a VALUES IN (1), PARTITION b DEFAULT);
         CREATE TABLE v (id INT PRIMARY KEY, n INT WITHOUT SYSTEM VERSIONING, since TIMESTAMP(6) AS ROW START,
           until TIMESTAMP(6) AS ROW END, PERIOD FOR SYSTEM_TIME (since, until)) WITH SYSTEM VERSIONING;
         INSERT INTO t VALUES (1), (5); INSERT INTO v (id, n) VALUES (1, 1)",
    );
    fixture.job.set("target.allow_loss = ['history']");
    fixture
        .job
        .run()
        .assert_totals(done(3))
        .assert_stderr_contains("PARTITION BY LIST")
        .assert_stderr_contains("WITH SYSTEM VERSIONING");
    ["t", "v"].into_iter().for_each(|table| fixture.assert_equal(table));
    assert_definition_contains(&fixture.target, "t", &["STATS_PERSISTENT=0"]);

    let fixture = create_mysql_to_mariadb(
        "CREATE TABLE t (id INT PRIMARY KEY, s CHAR(2)) CHARSET gb18030; INSERT INTO t VALUES (1, '中😀')",
    );
    fixture.job.run().assert_totals(done(1)).assert_stderr_contains("no collation gb18030_chinese_ci");
    assert_eq!(fixture.target.query_value("SELECT s FROM t"), "中😀");
}

#[test]
fn mariadb_specific_tables_are_copied_unchanged_to_mariadb() {
    let wide = (0..60).map(|index| format!("c{index} VARCHAR(60)")).collect::<Vec<_>>().join(",");
    let sql = format!(
        "SET innodb_strict_mode = 0; CREATE TABLE wide (id INT PRIMARY KEY, {wide}, KEY (c1));
         CREATE TABLE fixed (id INT PRIMARY KEY, n INT, KEY (n)) ROW_FORMAT FIXED;
         CREATE TABLE bytes (id INT PRIMARY KEY) CHARSET binary COMMENT 'a b' PAGE_COMPRESSED = 1;
         CREATE TABLE broken (id INT PRIMARY KEY, `two\nlines` INT DEFAULT 4, KEY (`two\nlines`));
         CREATE TABLE terms (id INT, a DATE, b DATE, PERIOD FOR p (a, b), PRIMARY KEY (id, p WITHOUT OVERLAPS));
         INSERT INTO terms VALUES (1, '2020-01-01', '2021-01-01'), (1, '2021-01-01', '2022-01-01')"
    );
    let fixture = create_fixture(mysql::mariadb(), mysql::mariadb(), &sql);
    fixture.job.run().assert_totals(done(2));
    for table in fixture.source.query_column("SHOW TABLES") {
        let [target, source] =
            [&fixture.target, &fixture.source].map(|db| show_create_table(db, &table).replace('\'', "").to_uppercase());
        assert_eq!(target, source);
    }
}

#[test]
fn encrypted_table_stays_encrypted() {
    let keys = Job::new(BINARY, "");
    keys.write("keys", format!("1;{}", "ab".repeat(32)));
    let file = keys.path("keys");
    let plugin =
        ["--plugin-load-add=file_key_management", &format!("--file-key-management-filename={}", file.display())];
    let server =
        mysql::Server::start(mysql::Flavor::MariaDb, &mysql::Options { arguments: &plugin, ..Default::default() });
    let sql = "CREATE TABLE t (id INT PRIMARY KEY) COMMENT 'own' encrypted = yes";
    let fixture = create_fixture(&server, &server, sql);
    fixture.job.run().assert_totals(done(0));
    assert_definition_contains(&fixture.target, "t", &["`ENCRYPTED`"]);
    create_fixture(&server, mysql::mariadb(), sql)
        .job
        .run()
        .assert_exit_code(2)
        .assert_stderr_contains("ENCRYPTED=YES");
    create_fixture(&server, mysql::mysql84(), sql)
        .job
        .run()
        .assert_exit_code(2)
        .assert_stderr_contains("ENCRYPTION='Y'");
}

#[test]
fn foreign_key_with_duplicate_name_is_renamed() {
    let build_table_sql = |name| {
        format!(
            "CREATE TABLE {name} (id INT PRIMARY KEY, up INT, CONSTRAINT parent FOREIGN KEY (up) REFERENCES {name} (id))"
        )
    };
    for fixture in [create_mariadb_to_mysql(&build_table_sql("t")), create_mysql_to_mariadb(&build_table_sql("t"))] {
        fixture.target.execute(&build_table_sql("older"));
        fixture.job.run().assert_totals(done(0));
        assert_definition_contains(&fixture.target, "t", &["REFERENCES `t` (`id`)"]);
    }
}

#[test]
fn incompatible_engine_falls_back_to_innodb() {
    let fixture = MysqlFixture::new("CREATE TABLE t (id INT PRIMARY KEY) ENGINE MEMORY; INSERT INTO t VALUES (1)");
    fixture.job.set("table.set.note = 'a TEXT, which MEMORY lacks'");
    fixture.job.run().assert_totals(done(1)).assert_stderr_contains("ENGINE=MEMORY");
    assert_definition_contains(&fixture.target, "t", &["ENGINE=InnoDB"]);
}

#[test]
fn timestamp_column_gains_no_implicit_on_update() {
    let arguments = &["--explicit-defaults-for-timestamp=OFF"];
    let server = mysql::Server::start(mysql::Flavor::MariaDb, &mysql::Options { arguments, ..Default::default() });
    let fixture =
        create_fixture(mysql::mariadb(), &server, "CREATE TABLE t (id INT PRIMARY KEY, made TIMESTAMP NOT NULL)");
    fixture.job.run().assert_totals(done(0));
    assert_eq!(show_create_table(&fixture.target, "t"), show_create_table(&fixture.source, "t"));
}

#[test]
fn labels_and_defaults_printed_as_question_marks_are_recovered() {
    let sql = format!(
        "CREATE TABLE t (id INT PRIMARY KEY, e ENUM('😀', '😎', 'why?') DEFAULT '😎', s SET('😀', 'b', '😎'),
           v VARCHAR(9) DEFAULT 'a''😀', b VARBINARY(3) DEFAULT X'ff00fe') {BINARY_COLLATION};
         INSERT INTO t (id, e, s) VALUES (1, '😀', '😀,😎'), (2, '😎', 'b'), (3, 'why?', '')"
    );
    for fixture in [create_mariadb_to_mysql(&sql), create_mysql_to_mariadb(&sql)] {
        fixture.job.run().assert_totals(done(3));
        for db in [&fixture.source, &fixture.target] {
            db.execute("INSERT INTO t (id, s) VALUES (4, 4)");
        }
        fixture.assert_equal("t");
    }
}

#[test]
fn unrecoverable_labels_require_types_setting() {
    let fixture = MysqlFixture::new(&format!(
        "CREATE TABLE t (id INT PRIMARY KEY, s SET('😀', '😎', '🎉', '🔥')) {BINARY_COLLATION}; INSERT INTO t VALUES (1, '😀,😎')"
    ));
    fixture
        .job
        .run()
        .assert_exit_code(1)
        .assert_stderr_contains("`t`.`s` may replace a character")
        .assert_stderr_contains("`types`");
    fixture.job.set(r#"table.types.s = "SET('😀', '😎', '🎉', '🔥')""#);
    fixture.job.run().assert_totals(done(1));
    fixture.assert_equal("t");
}

#[test]
fn key_with_unprintable_labels_loses_no_row() {
    for (key, rows) in [("ENUM", "('😀'), ('a'), ('😎'), ('b')"), ("SET", "('a'), ('😀'), ('😎'), ('😀,😎')")]
    {
        let sql = format!(
            "CREATE TABLE t (k {key}('a', '😀', '😎', 'b') PRIMARY KEY) {BINARY_COLLATION}; INSERT INTO t VALUES {rows}"
        );
        for fixture in MysqlFixture::on_each_server(&sql, "") {
            fixture.job.set("source.chunk_rows = 1");
            assert!(fixture.job.run_crashing_at("sent:2").was_killed());
            fixture.job.run().assert_totals(done(4));
            fixture.assert_equal("t");
            fixture.job.run_command(&["verify"]).assert_exit_code(0);
        }
    }
}
