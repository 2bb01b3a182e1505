//! Conflicts with rows that already exist in the target.

use crate::support::*;

const SOURCE: &str =
    "CREATE TABLE t (id INT PRIMARY KEY, s VARCHAR(9)); INSERT INTO t VALUES (1, 'same'), (2, 'new'), (3, 'only')";
const TARGET: &str = "CREATE TABLE t (id INT PRIMARY KEY, s VARCHAR(9)); INSERT INTO t VALUES (1, 'same'), (2, 'NEW');
    CREATE TABLE kid (p INT, FOREIGN KEY (p) REFERENCES t (id) ON DELETE CASCADE); INSERT INTO kid VALUES (1), (2)";

#[test]
fn equal_row_is_done_and_different_row_follows_on_conflict_without_cascading() {
    let outcomes =
        [("fail", done(2).failed(1), "NEW"), ("keep", done(2).skipped(1), "NEW"), ("update", done(3), "new")];
    for (policy, totals, expected_second_value) in outcomes {
        for fixture in MysqlFixture::on_each_server(SOURCE, TARGET) {
            fixture.job.set(&format!("target.on_conflict = '{policy}'"));
            fixture.job.run().assert_totals(totals);
            assert_eq!(
                fixture.target.query_column("SELECT s FROM t ORDER BY id"),
                ["same", expected_second_value, "only"]
            );
            assert_eq!(fixture.target.count_rows("kid"), 2);
        }
    }
}

#[test]
fn secondary_unique_key_collision_fails_row_under_every_on_conflict() {
    let source = "CREATE TABLE t (id INT PRIMARY KEY, u VARCHAR(9) COLLATE utf8mb4_bin);
                  INSERT INTO t VALUES (1,'rene'),(2,'RENE'),(3,'rené'),(4,'rene '),(5,'ola')";
    let target = "CREATE TABLE t (id INT PRIMARY KEY, u VARCHAR(9) COLLATE utf8mb4_general_ci UNIQUE)";
    for policy in ["fail", "keep", "update"] {
        for fixture in MysqlFixture::on_each_server(source, target) {
            fixture.job.set(&format!("target.on_conflict = '{policy}'"));
            assert!(fixture.job.run_crashing_at("sent:1").was_killed());
            fixture.job.run().assert_totals(done(2).failed(3));
            assert_eq!(fixture.query_causes("failed"), ["2 conflict", "3 conflict", "4 conflict"]);
            assert_eq!(fixture.target.query_column("SELECT u FROM t ORDER BY id"), ["rene", "ola"]);
        }
    }
}

#[test]
fn update_that_violates_unique_key_changes_neither_row() {
    let table = "CREATE TABLE t (id INT PRIMARY KEY, u INT UNIQUE); INSERT INTO t VALUES";
    for fixture in
        MysqlFixture::on_each_server(&format!("{table} (1, 9), (2, 5)"), &format!("{table} (1, 1), (2, 2), (7, 9)"))
    {
        fixture.job.set("target.on_conflict = 'update'");
        fixture.job.run().assert_totals(done(1).failed(1));
        assert_eq!(fixture.target.query_column("SELECT u FROM t ORDER BY id"), ["1", "5", "9"]);
    }
}

#[test]
fn keys_equal_only_in_target_collation_conflict() {
    let table = |collation| format!("CREATE TABLE t (k VARCHAR(9) COLLATE {collation} PRIMARY KEY)");
    for fixture in MysqlFixture::on_each_server(
        &format!("{}; INSERT INTO t VALUES ('A'), ('a')", table("utf8mb4_bin")),
        &table("utf8mb4_general_ci"),
    ) {
        fixture.job.run().assert_totals(done(1).failed(1));
    }
}

#[test]
fn target_without_unique_index_has_no_duplicates_after_kill() {
    let fixture = MysqlFixture::with_target_schema(&build_table_sql(50), "CREATE TABLE t (id INT, s TEXT)")
        .with("source.chunk_rows = 10");
    assert!(fixture.job.run_crashing_at("sent:2").was_killed());
    fixture.job.run().assert_totals(done(50));
    fixture.assert_equal("t");
}
