//! A fixture for jobs with a MySQL target, and server-side comparisons of source and target.

use super::*;

const JOB: &str = "max_outage = '100s'\ntarget.kind = 'mysql'\n\n[[table]]\nname = 't'\n";

pub struct MysqlFixture {
    pub job: Job,
    pub source: Database,
    pub target: Database,
}

impl MysqlFixture {
    /// A job that copies the table `t`, created by `sql`, to an empty database.
    pub fn new(sql: &str) -> Self {
        Self::on_server(mysql::mariadb(), sql, "")
    }

    pub fn with_target_schema(source_sql: &str, target_sql: &str) -> Self {
        Self::on_server(mysql::mariadb(), source_sql, target_sql)
    }

    pub fn on_server(server: &mysql::Server, source_sql: &str, target_sql: &str) -> Self {
        let fixture = Self::from_databases(server.create_database(), server.create_database());
        for (db, sql) in [(&fixture.source, source_sql), (&fixture.target, target_sql)] {
            db.execute(&format!("SET NAMES utf8mb4; {}", if sql.is_empty() { "DO 0" } else { sql }));
        }
        fixture
    }

    /// One fixture on MariaDB and one on MySQL.
    pub fn on_each_server(source_sql: &str, target_sql: &str) -> [Self; 2] {
        [mysql::mariadb(), mysql::mysql84()].map(|server| Self::on_server(server, source_sql, target_sql))
    }

    pub fn from_databases(source: Database, target: Database) -> Self {
        let job = Job::new(BINARY, JOB);
        job.set(&format!("source.url = '{}'\ntarget.url = '{}'", source.url(), target.url()));
        Self { job, source, target }
    }

    #[track_caller]
    pub fn with(self, settings: &str) -> Self {
        self.job.set(settings);
        self
    }

    pub fn append_toml(self, toml: &str) -> Self {
        self.job.write("job.toml", format!("{}\n{toml}", self.job.read("job.toml")));
        self
    }

    /// Connects to the source as a new user with `privileges`, in which `DB` is replaced by the database name.
    pub fn with_source_user(self, privileges: &str) -> Self {
        let url = create_user(&self.source, privileges);
        self.with(&format!("source.url = '{url}'"))
    }

    /// Like `with_source_user`, for the target.
    pub fn with_target_user(self, privileges: &str) -> Self {
        let url = create_user(&self.target, privileges);
        self.with(&format!("target.url = '{url}'"))
    }

    /// Returns each record in `state` as `KEY CAUSE`, sorted.
    pub fn query_causes(&self, state: &str) -> Vec<String> {
        query_causes(&self.job, state)
    }

    #[track_caller]
    pub fn assert_equal(&self, table: &str) {
        assert_eq!(dump_rows(&self.target, table), dump_rows(&self.source, table), "the rows of {table}");
    }

    /// Compares rows, indexes and foreign keys of every table.
    #[track_caller]
    pub fn assert_all_equal(&self) {
        let list_tables_sql = "SELECT table_name FROM information_schema.tables WHERE table_schema = DATABASE() AND table_type = 'BASE TABLE'";
        assert_eq!(
            sorted(self.target.query_column(list_tables_sql)),
            sorted(self.source.query_column(list_tables_sql))
        );
        self.source.query_column(list_tables_sql).iter().for_each(|table| self.assert_equal(table));
        assert_eq!(list_indexes_and_foreign_keys(&self.target), list_indexes_and_foreign_keys(&self.source));
    }
}

/// Creates a user named after `database`, and returns its connection URL.
fn create_user(database: &Database, privileges: &str) -> String {
    let name = database.name();
    let port = database.port();
    let privileges = privileges.replace("DB", name);
    database.execute(&format!("CREATE USER {name} IDENTIFIED BY 'pw-of-a-test-user'; GRANT {privileges} TO {name}"));
    format!("mysql://{name}:pw-of-a-test-user@127.0.0.1:{port}/{name}")
}

/// Returns the stored bytes of every row as hex, sorted. Floats are returned at full precision.
pub fn dump_rows(db: &Database, table: &str) -> Vec<Vec<String>> {
    db.execute("SET time_zone = '+00:00', sql_mode = '', NAMES utf8mb4");
    let build_expression = |column: &Vec<String>| match (&column[0], column[1].as_str()) {
        (name, sql_type) if sql_type.starts_with("float") || sql_type.starts_with("double") => {
            format!("`{name}` + 0e0")
        }
        (name, _) => format!("HEX(CAST(`{name}` AS BINARY))"),
    };
    let columns = db.query_rows(&format!("SHOW COLUMNS FROM `{table}`"));
    let columns: Vec<_> =
        columns.iter().map(|column| format!("IFNULL({}, 'null')", build_expression(column))).collect();
    sorted(db.query_rows(&format!("SELECT {} FROM `{table}`", columns.join(", "))))
}

pub fn show_create_table(db: &Database, table: &str) -> String {
    db.query_rows(&format!("SHOW CREATE TABLE `{table}`")).remove(0).remove(1)
}

pub fn list_indexes_and_foreign_keys(db: &Database) -> Vec<String> {
    sorted(db.query_column(
        "SELECT CONCAT_WS(' ', table_name, index_name, non_unique, seq_in_index, column_name, sub_part, index_type)
           FROM information_schema.statistics WHERE table_schema = DATABASE()
         UNION ALL SELECT CONCAT_WS(' ', k.table_name, column_name, '->', k.referenced_table_name, referenced_column_name,
                REPLACE(delete_rule, 'NO ACTION', 'RESTRICT'))
           FROM information_schema.key_column_usage k JOIN information_schema.referential_constraints r
             ON (r.constraint_schema, r.constraint_name) = (k.constraint_schema, k.constraint_name)
          WHERE k.table_schema = DATABASE() AND k.referenced_table_name IS NOT NULL",
    ))
}

/// A derived table whose column `seq` has the values 1 to `row_count`, at most 1,000, on either kind of server.
pub fn generate_series(row_count: usize) -> String {
    format!(
        "(WITH RECURSIVE s (seq) AS (SELECT 1 UNION ALL SELECT seq + 1 FROM s WHERE seq < {row_count}) SELECT seq FROM s) series"
    )
}

/// Returns MariaDB SQL that creates `t (id, s)` with the ids 1 to `row_count`.
pub fn build_table_sql(row_count: usize) -> String {
    format!(
        "CREATE TABLE t (id INT PRIMARY KEY, s VARCHAR(20), KEY by_s (s)); INSERT INTO t SELECT seq, CONCAT('row ', seq) FROM seq_0_to_{row_count} WHERE seq > 0"
    )
}
