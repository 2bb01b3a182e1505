//! Copies tables of seeded random types and values, and compares the stored bytes.

use fastrand::Rng;

use crate::support::*;

fn format_hex_literal(bytes: impl IntoIterator<Item = u8>) -> String {
    format!("X'{}'", String::from_iter(bytes.into_iter().map(|byte| format!("{byte:02x}"))))
}

fn generate_text(random: &mut Rng) -> String {
    let pieces = [
        "a", "A", "é", "€", "中", "誠", "🙂", "\\", "\\N", "'", "\"", "\t", "\n", "\r", "\0", " ", "NULL", ",", "%",
        "/",
    ];
    let value = String::from_iter((0..random.usize(..6)).map(|_| pieces[random.usize(..pieces.len())]));
    format!("_utf8mb4 {}", format_hex_literal(value.into_bytes()))
}

fn generate_digits(random: &mut Rng, max_length: usize) -> String {
    String::from_iter((0..random.usize(1..=max_length)).map(|_| random.digit(10)))
}

fn generate_datetime(random: &mut Rng) -> String {
    let year = random.u32(1971..2038);
    let month = random.u8(..=12);
    let day = random.u8(..=28);
    format!("'{year}-{month}-{day} {}:{}:07.{}'", random.u8(..24), random.u8(..60), generate_digits(random, 6))
}

type Generator = fn(&mut Rng) -> String;

/// The number of leading entries in `TYPES` that can be key columns.
const KEY_TYPE_COUNT: usize = 19;
/// Each column type, and a generator of literals that the source may truncate or round.
const TYPES: &[(&str, Generator)] = &[
    ("TINYINT", |random| random.i8(..).to_string()),
    ("BIGINT", |random| random.i64(..).to_string()),
    ("BIGINT UNSIGNED", |random| random.u64(..).to_string()),
    ("INT(6) ZEROFILL", |random| random.u16(..).to_string()),
    ("DECIMAL(65,30)", |random| format!("-{}.{}", generate_digits(random, 35), generate_digits(random, 30))),
    ("BIT(64)", |random| random.u64(..).to_string()),
    ("YEAR", |random| random.u16(1895..2156).to_string()),
    ("DATE", generate_datetime),
    ("DATETIME(6)", generate_datetime),
    ("TIME(3)", |random| format!("'{}:00:01.{}'", random.i16(-838..838), generate_digits(random, 3))),
    ("VARCHAR(30) CHARACTER SET utf8mb4", generate_text),
    ("VARCHAR(30) COLLATE utf8mb4_bin", generate_text),
    ("CHAR(30) CHARACTER SET latin1", generate_text),
    ("VARCHAR(30) CHARACTER SET sjis", generate_text),
    ("VARCHAR(30) CHARACTER SET utf16", generate_text),
    ("VARBINARY(30)", generate_text),
    ("BINARY(4)", |random| format_hex_literal((0..random.usize(..5)).map(|_| random.u8(..)))),
    ("ENUM('z','a,b','it''s','1','')", |random| random.u8(1..=5).to_string()),
    ("DOUBLE", |random| format!("{:e}", f64::from_bits(random.u64(..0x7ff << 52)))),
    ("FLOAT", |random| format!("{:e}", -f64::from(f32::from_bits(random.u32(..0xff << 23))))),
    ("FLOAT(7,2)", |random| format!("{}.{}", generate_digits(random, 5), generate_digits(random, 2))),
    ("TIMESTAMP(2) NULL", generate_datetime),
    ("SET('x','é','1')", |random| random.u8(..8).to_string()),
    ("TEXT CHARACTER SET gbk", generate_text),
    ("TEXT CHARACTER SET utf8mb3", generate_text),
    ("BLOB", |random| format_hex_literal((0..random.usize(..300)).map(|_| random.u8(..)))),
    ("JSON", |random| format!("JSON_OBJECT('k', {}, 'n', {})", generate_text(random), random.i64(..))),
    ("GEOMETRY", |random| format!("POINT({}, {})", random.f64(), random.i32(..))),
];

fn generate_table_sql(random: &mut Rng) -> String {
    let key_column_count = random.usize(1..=2);
    let types: Vec<_> = (0..10)
        .map(|index| TYPES[random.usize(..if index < key_column_count { KEY_TYPE_COUNT } else { TYPES.len() })])
        .collect();
    let columns =
        String::from_iter(types.iter().enumerate().map(|(index, (sql_type, _))| format!("c{index} {sql_type}, ")));
    let row = |_| {
        let value = |(index, (_, generate)): (usize, &(_, Generator))| {
            if index >= key_column_count && random.u8(..8) == 0 { "NULL".into() } else { generate(random) }
        };
        format!("({})", Vec::from_iter(types.iter().enumerate().map(value)).join(", "))
    };
    let key = ["c0", "c1"][..key_column_count].join(", ");
    let rows = Vec::from_iter((0..40).map(row)).join(", ");
    format!(
        "SET sql_mode = ''; CREATE TABLE t ({columns}PRIMARY KEY ({key})) CHARSET utf8mb4; INSERT IGNORE INTO t VALUES {rows}"
    )
}

#[test]
fn random_tables_are_copied_exactly() {
    let first_seed = get_env_u64("ROWFERRY_SEED", 1);
    for seed in first_seed..first_seed + get_env_u64("ROWFERRY_TABLES", 20) {
        let sql = generate_table_sql(&mut Rng::with_seed(seed));
        println!("seed {seed}: {}", sql.split(';').nth(1).unwrap());
        for fixture in MysqlFixture::on_each_server(&sql, "") {
            // On MySQL, every row of a user without TRIGGER is read back.
            let fixture =
                if seed % 2 == 0 { fixture.with_target_user("SELECT, INSERT, CREATE ON DB.*") } else { fixture };
            fixture.job.set("source.chunk_rows = 7");
            fixture.job.run().assert_totals(done(fixture.source.count_rows("t")));
            fixture.assert_equal("t");
        }
    }
}

#[test]
fn random_keyless_tables_restart_without_finding_foreign_rows() {
    let first_seed = get_env_u64("ROWFERRY_SEED", 1);
    for seed in first_seed..first_seed + get_env_u64("ROWFERRY_TABLES", 10) {
        let sql = format!("{}; ALTER TABLE t DROP PRIMARY KEY", generate_table_sql(&mut Rng::with_seed(seed)));
        println!("seed {seed}: {}", sql.split(';').nth(1).unwrap());
        for (source, target) in [(mysql::mariadb(), mysql::mysql84()), (mysql::mysql84(), mysql::mariadb())] {
            let fixture = MysqlFixture::from_databases(source.create_database(), target.create_database())
                .with("source.chunk_rows = 2");
            let fixture = fixture.with_target_user("SELECT, INSERT, CREATE, DROP ON DB.*");
            fixture.source.execute(&format!("SET NAMES utf8mb4; {sql}"));
            let last_batch = fixture.source.count_rows("t").div_ceil(2);
            assert!(fixture.job.run_crashing_at(&format!("sent:{last_batch}")).was_killed());
            fixture.job.run().assert_totals(done(fixture.source.count_rows("t")));
            assert_eq!(fixture.target.count_rows("t"), fixture.source.count_rows("t"));
        }
    }
}
