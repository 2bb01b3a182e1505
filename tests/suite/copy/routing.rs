//! Sharding and merging.

use crate::support::*;

const SOURCE_SQL: &str = "CREATE TABLE t (id INT PRIMARY KEY, u BIGINT, at DATE DEFAULT '2021-03-04', KEY by_u (u));
    INSERT INTO t (id, u) VALUES (1,-7),(2,0),(3,7),(4,NULL),(5,-9223372036854775808)";

fn list_ids_by_table(db: &Database) -> Vec<String> {
    let format_ids = |table: &String| {
        format!("{table}: {}", db.query_value(&format!("SELECT GROUP_CONCAT(id ORDER BY id) FROM `{table}`")))
    };
    sorted(db.query_column("SHOW TABLES").iter().map(format_ids))
}

#[test]
fn modulo_routes_negative_numbers_and_fails_null() {
    let fixture = MysqlFixture::new(SOURCE_SQL).with("table.to = 't_{{ row.u | modulo(4) }}'");
    fixture.job.run().assert_totals(done(4).failed(1));
    assert_eq!(list_ids_by_table(&fixture.target), ["t_0: 2,5", "t_1: 1", "t_3: 3"]);
    assert_eq!(fixture.query_causes("failed"), ["4 route"]);

    fixture.source.execute("UPDATE t SET u = 2 WHERE id = 4");
    fixture.job.run_command(&["retry", "--json"]).assert_totals(done(5));
    assert_eq!(list_indexes_and_foreign_keys(&fixture.target).iter().filter(|line| line.contains("by_u")).count(), 4);
}

#[test]
fn rows_are_routed_by_date_or_range_and_table_names_are_quoted() {
    let routes = [
        ("t_{{ row.at | year }}_{{ row.at | month }}", vec!["t_2021_3: 1,2,3,4,5"]),
        ("{{ table }}{{ row.id // 3 }}", vec!["t0: 1,2", "t1: 3,4,5"]),
        ("{{ 'a; DROP TABLE b' if row.id else 'x' }}", vec!["a; DROP TABLE b: 1,2,3,4,5"]),
    ];
    for (to, expected) in routes {
        let fixture = MysqlFixture::new(SOURCE_SQL).with(&format!("table.to = \"{to}\""));
        fixture.job.run().assert_totals(done(5));
        assert_eq!(list_ids_by_table(&fixture.target), expected);
    }
}

#[test]
fn server_expression_routes_rows_across_servers() {
    let fixture = MysqlFixture::new(SOURCE_SQL);
    let other = mysql::mysql84().create_database();
    fixture.job.unset("target.url");
    fixture.job.set(&format!("target.urls = {{ s0 = '{}', s1 = '{}' }}", fixture.target.url(), other.url()));
    fixture.job.run().assert_exit_code(2).assert_stderr_contains("server");
    fixture.job.set("table.server = 's{{ row.id | modulo(2) if row.id < 5 else 9 }}'");
    fixture.job.run().assert_totals(done(4).failed(1));
    assert_eq!([list_ids_by_table(&fixture.target), list_ids_by_table(&other)], [["t: 2,4"], ["t: 1,3"]]);
}

#[test]
fn max_tables_limits_table_creation() {
    let fixture = MysqlFixture::new(&build_table_sql(5000)).with("table.to = 't_{{ row.id }}'");
    fixture.job.run().assert_exit_code(1).assert_stderr_contains("max_tables");
    assert_eq!(list_ids_by_table(&fixture.target), [""; 0]);

    fixture.job.set("source.chunk_rows = 1\ntarget.max_tables = 5");
    for _ in 0..3 {
        fixture.job.run().assert_exit_code(1).assert_stderr_contains("max_tables");
    }
    assert!(fixture.target.query_column("SHOW TABLES").len() <= 5);
}

#[test]
fn changed_routing_is_rejected_by_existing_ledger() {
    let fixture = MysqlFixture::new(&build_table_sql(9)).with("table.to = 't_{{ row.id | modulo(2) }}'");
    fixture.job.run_command(&["run", "--limit", "4"]).assert_exit_code(0);
    fixture.job.edit("modulo(2)", "modulo(3)");
    fixture.job.run().assert_exit_code(2).assert_stderr_contains("modulo(2)").assert_stderr_contains("modulo(3)");
}

fn create_two_source_fixture(first: &str, second: &str) -> MysqlFixture {
    let table = "CREATE TABLE t (id INT PRIMARY KEY, u INT UNIQUE); INSERT INTO t VALUES";
    let fixture = MysqlFixture::new(&format!("{table} {first}"));
    let other = MysqlFixture::new(&format!("{table} {second}"));
    fixture.job.unset("source.url");
    fixture.job.set(&format!("source.urls = {{ a = '{}', b = '{}' }}", fixture.source.url(), other.source.url()));
    fixture
}

#[test]
fn sources_merge_into_one_table_after_kill() {
    let fixture =
        create_two_source_fixture("(1,1),(3,3),(5,5),(7,7)", "(2,2),(4,4),(6,6),(8,8)").with("source.chunk_rows = 1");
    assert!(fixture.job.run_crashing_at("sent:5").was_killed());
    fixture.job.run().assert_totals(done(8));
    assert_eq!(list_ids_by_table(&fixture.target), ["t: 1,2,3,4,5,6,7,8"]);
}

#[test]
fn merged_records_with_same_target_key_are_not_both_done() {
    let fixture = create_two_source_fixture("(1,1),(2,2),(3,3)", "(1,1),(2,9),(4,3)");
    fixture.job.run().assert_totals(done(3).failed(3));
    assert_eq!(fixture.target.count_rows("t"), 3);
}

#[test]
fn tables_matching_pattern_merge_into_one() {
    let fixture = MysqlFixture::new(
        "CREATE TABLE t_0 (id INT PRIMARY KEY); CREATE TABLE t_1 LIKE t_0; INSERT INTO t_0 VALUES (2); INSERT INTO t_1 VALUES (1), (3)",
    );
    fixture.job.set("table = { name = 't_*', to = 'whole', set.origin = '{{ table }}' }");
    fixture.job.run().assert_totals(done(3));
    assert_eq!(fixture.target.query_column("SELECT origin FROM whole ORDER BY id"), ["t_1", "t_0", "t_1"]);
}
