//! Creation of target tables, and writes to existing ones.

use crate::support::*;

pub const SHOP: &str = include_str!("../../cases/shop.sql");
const SHOP_ROW_COUNT: usize = 15;

fn create_shop_fixture(from: &mysql::Server, to: &mysql::Server) -> MysqlFixture {
    let fixture = MysqlFixture::from_databases(from.create_database(), to.create_database()).with("table.name = '*'");
    fixture.source.execute(SHOP);
    fixture
}

#[test]
fn database_is_copied_with_definitions_and_omissions_are_reported() {
    for server in [mysql::mariadb(), mysql::mysql84()] {
        let fixture = create_shop_fixture(server, server);
        fixture
            .job
            .run()
            .assert_totals(done(SHOP_ROW_COUNT))
            .assert_stderr_contains("view `bosses`")
            .assert_stderr_contains("trigger `on_hire`");
        fixture.assert_all_equal();
        for table in ["store", "staff", "sale", "place", "visit", "no rows"] {
            let lines = |db| {
                sorted(show_create_table(db, table).lines().map(|line| {
                    line.trim_end_matches(',')
                        .replace("CHARACTER SET latin1 COLLATE latin1_swedish_ci", "CHARACTER SET latin1")
                }))
            };
            assert_eq!(lines(&fixture.target), lines(&fixture.source));
        }
    }
}

#[test]
fn database_round_trips_between_mariadb_and_mysql() {
    for (first, second) in [(mysql::mariadb(), mysql::mysql84()), (mysql::mysql84(), mysql::mariadb())] {
        let forward = create_shop_fixture(first, second);
        forward.job.run().assert_totals(done(SHOP_ROW_COUNT));
        forward.assert_all_equal();
        let reverse = MysqlFixture::from_databases(forward.target, first.create_database()).with("table.name = '*'");
        reverse.job.run().assert_totals(done(SHOP_ROW_COUNT));
        MysqlFixture { source: forward.source, ..reverse }.assert_all_equal();
    }
}

#[test]
fn database_copy_is_complete_after_repeated_kills() {
    let fixture = create_shop_fixture(mysql::mariadb(), mysql::mariadb()).with("source.chunk_rows = 1");
    for failpoint in ["creating:2", "creating:3", "read:3", "gated:2", "sent:2", "sent:3", "indexing:1", "indexing:2"] {
        assert!(fixture.job.run_crashing_at(failpoint).was_killed(), "{failpoint} was not reached");
    }
    fixture.job.run().assert_totals(done(SHOP_ROW_COUNT));
    fixture.assert_all_equal();
}

#[test]
fn patterns_exclusions_and_renames_apply_to_indexes_checks_and_foreign_keys() {
    let fixture = create_shop_fixture(mysql::mariadb(), mysql::mariadb())
        .with("table.exclude = ['s?le', 'no*', 'visit', 'place']")
        .append_toml(
            "[[table]]\nname = 'staff'\nto = 'person'\nrename = { id = 'person_id', pay = 'wage' }\ndrop = ['story']\n\
         set = { role = '{{ row.role | upper }}', origin = 'v1' }\ntypes = { role = 'CHAR(5)' }",
        );
    fixture.job.run().assert_totals(done(5)).assert_stderr_contains("story_words");
    assert_eq!(sorted(fixture.target.query_column("SHOW TABLES")), ["person", "store"]);
    assert_eq!(
        fixture.target.query_rows("SELECT role, yearly, origin FROM person WHERE person_id = 1"),
        [["CLERK", "126.00", "v1"]]
    );
    for (table, part) in [
        ("store", "REFERENCES `person` (`person_id`)"),
        ("person", "CHECK (`wage` >= 0)"),
        ("person", "(`bio`(10),`wage`)"),
    ] {
        assert!(
            show_create_table(&fixture.target, table).contains(part),
            "{}",
            show_create_table(&fixture.target, table)
        );
    }
}

#[test]
fn fields_define_all_columns_of_created_table() {
    let fixture = MysqlFixture::new(&build_table_sql(3)).with("guid_namespace = '${GUID_NAMESPACE}'\ntable.fields = { n = '{{ row.id }}', guid = '{{ guid }}', doc = { s = '{{ row.s }}' } }");
    fixture.job.run().assert_totals(done(3));
    assert_eq!(
        fixture.target.query_rows("SELECT guid, doc FROM t WHERE n = 2"),
        [[derive_guid("t/2"), r#"{"s":"row 2"}"#.to_owned()]]
    );
    assert!(show_create_table(&fixture.target, "t").contains("PRIMARY KEY (`n`)"));
}

#[test]
fn secondary_indexes_are_deferred_until_load_ends() {
    let fixture = MysqlFixture::new(&build_table_sql(10));
    fixture.job.run_command(&["run", "--limit", "5"]).assert_exit_code(0);
    assert!(!show_create_table(&fixture.target, "t").contains("by_s"));
    fixture.job.run().assert_totals(done(10));
    fixture.assert_all_equal();
}

#[test]
fn adding_deferred_indexes_does_not_rebuild_table() {
    let sql = "CREATE TABLE t (id INT PRIMARY KEY, n INT, KEY (n)) COMMENT 'own'; INSERT INTO t VALUES (1, 1), (2, 2)";
    for (fixture, tables) in
        MysqlFixture::on_each_server(sql, "").into_iter().zip(["innodb_sys_tables", "innodb_tables"])
    {
        let id = format!("SELECT table_id FROM information_schema.{tables} WHERE name = CONCAT(DATABASE(), '/t')");
        fixture.job.run_command(&["run", "--limit", "1"]).assert_exit_code(0);
        let before = fixture.target.query_value(&id);
        fixture.job.run().assert_totals(done(2));
        assert_eq!(
            (fixture.target.query_value(&id), show_create_table(&fixture.target, "t")),
            (before, show_create_table(&fixture.source, "t"))
        );
    }
}

#[test]
fn unique_index_on_transformed_column_is_not_deferred() {
    let fixture = MysqlFixture::new(
        "CREATE TABLE t (id INT PRIMARY KEY, u VARCHAR(9) COLLATE utf8mb4_bin UNIQUE); INSERT INTO t VALUES (1, 'a'), (2, 'A')",
    );
    fixture.job.set("table.set.u = '{{ row.u | lower }}'");
    fixture.job.run().assert_totals(done(1).failed(1));
    assert_eq!(fixture.query_causes("failed"), ["2 conflict"]);
}

#[test]
fn existing_table_is_not_altered() {
    let fixture = MysqlFixture::with_target_schema(
        &build_table_sql(5),
        "CREATE TABLE t (extra INT DEFAULT 7, S TEXT, id BIGINT PRIMARY KEY)",
    );
    let before = show_create_table(&fixture.target, "t");
    fixture.job.run().assert_totals(done(5));
    assert_eq!(show_create_table(&fixture.target, "t"), before);
    assert_eq!(fixture.target.query_rows("SELECT * FROM t WHERE id = 5"), [["7", "row 5", "5"]]);
}

#[test]
fn invalid_column_mapping_is_rejected_before_writing() {
    let cases = [
        ("CREATE TABLE t (id INT PRIMARY KEY, ss TEXT)", "", "did you mean `ss`"),
        ("CREATE TABLE t (id INT PRIMARY KEY, s TEXT, must INT NOT NULL)", "", "`must`"),
        ("CREATE TABLE t (id INT PRIMARY KEY, s INT AS (id + 1))", "", "generated"),
        ("CREATE TABLE t (own INT AUTO_INCREMENT PRIMARY KEY, s TEXT)", "table.drop = ['id']", "interruption"),
        ("", "table.rename.ss = 'x'", "did you mean `s`"),
        ("", "table.rename.s = 'id'", "already"),
        ("", "table.types.sss = 'TEXT'", "sss"),
        ("", "table.name = 'x*'", "no table"),
        ("", "table.server = 'b'", "urls"),
    ];
    for (target, setting, expected_message) in cases {
        let fixture = MysqlFixture::with_target_schema(&build_table_sql(3), target).with(setting);
        fixture.job.run().assert_exit_code(2).assert_stderr_contains(expected_message);
        assert!(!fixture.job.state_directory().exists() && fixture.target.has_table("t") != target.is_empty());
    }
    let fixture = MysqlFixture::new(&build_table_sql(3));
    fixture.job.set(&format!("target.url = '{}'", fixture.source.url()));
    fixture.job.run().assert_exit_code(2).assert_stderr_contains("onto itself");
}

#[test]
fn target_triggers_are_reported() {
    let table = "CREATE TABLE t (id INT PRIMARY KEY, made DATETIME)";
    let triggers = "CREATE TRIGGER stamp BEFORE INSERT ON t FOR EACH ROW SET NEW.made = NOW();
                    CREATE TRIGGER tally AFTER INSERT ON t FOR EACH ROW SET @n = 1";
    for fixture in MysqlFixture::on_each_server(
        &format!("{table}; INSERT INTO t VALUES (1, '2004-04-04')"),
        &format!("{table}; {triggers}"),
    ) {
        fixture
            .job
            .run()
            .assert_totals(done(0).failed(1))
            .assert_stderr_contains("`stamp`")
            .assert_stderr_contains("`tally`");
    }
}
