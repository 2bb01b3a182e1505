//! `verify` detects and repairs seeded random changes to the target.

use super::*;

#[test]
fn injected_corruption_is_detected_exactly_and_only_extra_rows_remain_after_repair() {
    const ROWS: usize = 3000;
    for (seed, target, shards) in [(1, mysql::mariadb(), 1), (2, mysql::mariadb(), 3), (3, mysql::mysql84(), 2)] {
        let fixture = MysqlFixture::from_databases(mysql::mariadb().create_database(), target.create_database());
        fixture.source.execute(&format!(
            "CREATE TABLE t (id INT PRIMARY KEY, s VARCHAR(20), f DOUBLE, at DATETIME(6));
             INSERT INTO t SELECT 2 * seq, CONCAT('row ', seq), seq / 7e0, '2020-01-01' FROM seq_1_to_{ROWS}"
        ));
        let fixture =
            fixture.with(&format!("source.chunk_rows = 700\ntable.to = 't{{{{ row.id | modulo({shards}) }}}}'"));
        fixture.job.run().assert_totals(done(ROWS));

        let mut random = fastrand::Rng::with_seed(seed);
        let mut expected = Vec::new();
        for id in random.choose_multiple((1..=ROWS).map(|row| 2 * row), 60) {
            let table = format!("t{}", id % shards);
            let change = |column: &str, value: &str| {
                (format!("UPDATE {table} SET {column} = {value} WHERE id = {id}"), format!("different {id} {column}"))
            };
            let (sql, difference) = match random.u8(..7) {
                0 => (format!("DELETE FROM {table} WHERE id = {id}"), format!("missing {id}")),
                1 => (format!("INSERT INTO {table} (id) VALUES ({id} + 1)"), format!("extra {}", id + 1)),
                2 => change("s", "UPPER(s)"),
                3 => change("s", "CONCAT(s, ' ')"),
                4 => change("s", "NULL"),
                5 => change("f", "f * 1.0000000000000002e0"),
                _ => change("at", "at + INTERVAL 1 MICROSECOND"),
            };
            fixture.target.execute(&sql);
            expected.push(difference);
        }
        expected.sort();
        assert_eq!(list_differences(&run_verify(&fixture.job, &[], 4)), expected);
        expected.retain(|difference| difference.starts_with("extra"));
        assert_eq!(list_differences(&run_verify(&fixture.job, &["--repair"], 4)), expected);
        assert_eq!(list_differences(&run_verify(&fixture.job, &[], 4)), expected);
        fixture.job.run_status().assert_totals(done(ROWS));
    }
}
