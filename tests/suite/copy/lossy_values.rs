//! Values that the target server would truncate, round, coerce or drop.

use rowferry_test_support::mysql::{Flavor, Options, Server};

use crate::support::*;

#[test]
fn lossy_rows_fail_individually_and_other_rows_are_written() {
    let source = "CREATE TABLE t (id INT PRIMARY KEY, s VARCHAR(20), n INT);
                  INSERT INTO t VALUES (1,'fits',1),(2,'too long',1),(3,NULL,1),(4,'ok',900),(5,'new',1),(6,'pad   ',1)";
    for engine in ["InnoDB", "MyISAM"] {
        let target = format!(
            "CREATE TABLE t (id INT PRIMARY KEY, s VARCHAR(4) NOT NULL, n TINYINT) ENGINE {engine}; INSERT INTO t VALUES (5,'old',0)"
        );
        for fixture in MysqlFixture::on_each_server(source, &target) {
            fixture.job.run().assert_totals(done(1).failed(5));
            assert_eq!(
                fixture.query_causes("failed"),
                ["2 too_long", "3 null", "4 out_of_range", "5 conflict", "6 too_long"]
            );
            assert_eq!(fixture.target.query_column("SELECT s FROM t ORDER BY id"), ["fits", "old"]);
        }
    }
}

#[test]
fn lossy_type_conversion_fails_row() {
    let pairs = [
        ("DECIMAL(5,3)", "1.500", "1.505", "DECIMAL(5,2)"),
        ("DOUBLE", "0.5", "0.1", "FLOAT"),
        ("DOUBLE", "2", "2.5", "INT"),
        ("BIGINT", "5", "9007199254740993", "DOUBLE"),
        ("DATETIME(6)", "'2020-01-01'", "'2020-01-01 00:00:00.6'", "DATETIME"),
        ("DATETIME", "'2020-01-01'", "'2020-01-01 10:00'", "DATE"),
        ("DATETIME", "'2020-01-01'", "'1960-01-01'", "TIMESTAMP NULL"),
        ("TEXT", "'7'", "'007'", "INT"),
        ("TEXT", "'é'", "'中'", "TEXT CHARACTER SET latin1"),
        ("TEXT", "'é'", "'🙂'", "TEXT CHARACTER SET utf8mb3"),
        ("TEXT", "'a'", "'a '", "CHAR(5)"),
        ("TEXT", "'b'", "'B'", "ENUM('a','b')"),
        ("TEXT", "'[]'", "'[1'", "JSON"),
        ("BLOB", "'ab'", "'a'", "BINARY(2)"),
        ("BLOB", "'a'", "X'FF'", "TEXT"),
        ("INT", "1", "-1", "INT CHECK (v > 0)"),
    ];
    for (source_type, valid_value, lossy_value, target_type) in pairs {
        let table = |sql_type| format!("CREATE TABLE t (id INT PRIMARY KEY, v {sql_type}) CHARSET utf8mb4");
        for fixture in MysqlFixture::on_each_server(
            &format!("{}; INSERT INTO t VALUES (1, {valid_value}), (2, {lossy_value}), (3, NULL)", table(source_type)),
            &table(target_type),
        ) {
            println!("{source_type} to {target_type}");
            fixture.job.run().assert_totals(done(2).failed(1));
            assert_eq!(fixture.target.query_column("SELECT id FROM t ORDER BY id"), ["1", "3"]);
        }
    }
}

#[test]
fn invalid_rows_beyond_server_warning_limit_all_fail() {
    for column in ["VARCHAR(4)", "TEXT CHARACTER SET latin1", "TEXT CHECK (LENGTH(s) < 5)", "VARCHAR(20) UNIQUE"] {
        let fixture = MysqlFixture::with_target_schema(
            "CREATE TABLE t (id INT PRIMARY KEY, s VARCHAR(20)) CHARSET utf8mb4;
             INSERT INTO t SELECT seq, IF(seq % 3, '中 too long', seq) FROM seq_1_to_3000",
            &format!("CREATE TABLE t (id INT PRIMARY KEY, s {column}) CHARSET utf8mb4"),
        );
        let extra_done_count = usize::from(column.contains("UNIQUE"));
        fixture.job.run().assert_totals(done(1000 + extra_done_count).failed(2000 - extra_done_count));
        assert_eq!(
            (fixture.target.count_rows("t WHERE s = CAST(id AS CHAR)"), fixture.target.count_rows("t")),
            (1000, 1000 + extra_done_count)
        );
    }
}

#[test]
fn retry_writes_corrected_row() {
    let fixture =
        MysqlFixture::with_target_schema(&build_table_sql(12), "CREATE TABLE t (id INT PRIMARY KEY, s VARCHAR(5))");
    fixture.job.run().assert_totals(done(9).failed(3));
    fixture.source.execute("UPDATE t SET s = 'short' WHERE id > 9");
    fixture.job.run_command(&["retry", "--json"]).assert_totals(done(12));
    fixture.assert_equal("t");
}

#[test]
fn batches_respect_packet_limit_and_oversized_row_requires_load_data() {
    for local_infile in [true, false] {
        let options =
            Options { max_allowed_packet: Some(1 << 20), local_infile: Some(local_infile), ..Options::default() };
        let server = Server::start(Flavor::MariaDb, &options);
        let fixture = MysqlFixture::from_databases(mysql::mariadb().create_database(), server.create_database());
        fixture.source.execute(
            "CREATE TABLE t (id INT PRIMARY KEY, b LONGBLOB);
             INSERT INTO t SELECT seq, REPEAT(X'00', IF(seq = 31, 10000000, 300000)) FROM seq_1_to_31",
        );
        fixture.job.run().assert_totals(if local_infile { done(31) } else { done(30).failed(1) });
        let digests = |db: &Database| {
            db.query_column(&format!("SELECT MD5(b) FROM t WHERE id < 31 OR {local_infile} ORDER BY id"))
        };
        assert_eq!(digests(&fixture.target), digests(&fixture.source));
    }
}

#[test]
fn table_with_300_columns_is_copied() {
    let columns = |format_column: fn(usize) -> String| Vec::from_iter((0..300).map(format_column)).join(", ");
    let definitions = columns(|index| format!("c{index} INT"));
    let values = columns(|index| format!("seq + {index}"));
    let fixture = MysqlFixture::from_databases(mysql::mariadb().create_database(), mysql::mysql84().create_database());
    fixture.source.execute(&format!(
        "CREATE TABLE t ({definitions}, PRIMARY KEY (c0)); INSERT INTO t SELECT {values} FROM seq_1_to_1000"
    ));
    fixture.job.run().assert_totals(done(1000));
    fixture.assert_equal("t");
}
