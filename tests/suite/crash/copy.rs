//! Crash tests for the MySQL target, with and without sharding.

use super::*;

struct MysqlCrashFixture {
    fixture: MysqlFixture,
    tables: &'static [&'static str],
}

impl MysqlCrashFixture {
    fn new(server: &mysql::Server, to: &str, tables: &'static [&'static str]) -> Self {
        let fixture = MysqlFixture::from_databases(mysql::mariadb().create_database(), server.create_database());
        fixture.source.execute(&format!("{USERS}; CREATE UNIQUE INDEX one_email ON users (email)"));
        Self {
            fixture: fixture.with(&format!("table = {{ name = 'users', to = '{to}' }}\nsource.chunk_rows = 10")),
            tables,
        }
    }

    fn unsharded() -> Self {
        Self::new(mysql::mariadb(), "users", &["users"])
    }

    fn sharded() -> Self {
        Self::new(mysql::mysql84(), "u{{ row.id | modulo(3) }}", &["u0", "u1", "u2"])
    }

    fn list_stored_ids(&self) -> Vec<String> {
        let existing_tables = self.tables.iter().filter(|table| self.fixture.target.has_table(table));
        sorted(existing_tables.flat_map(|table| {
            self.fixture
                .target
                .query_column(&format!("SELECT id FROM {table} WHERE email = CONCAT('user', id, '@example.test')"))
        }))
    }
}

impl CrashFixture for MysqlCrashFixture {
    const FAILPOINTS: &[&str] = &["opening", "read", "gated", "sent"];

    fn get_job(&self) -> &Job {
        &self.fixture.job
    }

    fn get_source(&self) -> &Database {
        &self.fixture.source
    }

    fn count_target_records(&self) -> usize {
        self.list_stored_ids().len()
    }

    fn assert_invariants(&self, last_run: &Output) {
        assert!(self.list_stored_ids() == assert_none_lost(self, last_run), "the target and the ledger disagree");
        assert_eq!(
            list_indexes_and_foreign_keys(&self.fixture.target)
                .iter()
                .filter(|line| line.contains("one_email"))
                .count(),
            self.tables.len()
        );
    }
}

#[test]
fn kill_at_each_failpoint_causes_no_loss_or_duplicate() {
    kill_at_each_failpoint(MysqlCrashFixture::unsharded);
}

#[test]
fn random_kills_cause_no_loss_or_duplicate() {
    kill_at_random(|_| MysqlCrashFixture::unsharded());
}

#[test]
fn random_kills_with_shards_cause_no_loss_or_duplicate() {
    kill_at_random(|_| MysqlCrashFixture::sharded());
}
