//! A fixture for jobs that copy the table `t` to dynalite through a fault-injecting proxy.

use std::sync::LazyLock;

use rowferry_test_support::dynamodb::{FaultProxy, Table, dynalite};
use rowferry_test_support::net::Port;

use super::*;

const JOB: &str = r#"
guid_namespace = "${GUID_NAMESPACE}"
max_outage = "100s"
target = { kind = "dynamodb", region = "eu-west-1" }

[[table]]
name = "t"
"#;

/// Sets fake AWS credentials, disables the instance metadata service, and proxies non-loopback requests to a closed
/// port.
pub fn with_fake_keys(job: Job) -> Job {
    static CLOSED_PORT: LazyLock<Port> = LazyLock::new(Port::reserve);
    let home = job.path("");
    let closed_url = format!("http://{}", CLOSED_PORT.address());
    job.env("AWS_ACCESS_KEY_ID", "FAKEKEY")
        .env("AWS_SECRET_ACCESS_KEY", "fake-secret-83d1")
        .env("AWS_EC2_METADATA_DISABLED", true)
        .env("AWS_EC2_METADATA_SERVICE_ENDPOINT", &closed_url)
        .env("ALL_PROXY", closed_url)
        .env("HOME", home.display())
}

pub struct DynamoDbFixture {
    pub job: Job,
    pub db: Database,
    pub table: Table,
    pub proxy: FaultProxy,
}

impl DynamoDbFixture {
    /// `sql` creates the source table `t`, and `key` is the key schema of the target table.
    pub fn new(sql: &str, key: &[&str]) -> Self {
        let fixture = Self::from_parts(mysql::mariadb().create_database(), dynalite().create_table(key));
        fixture.db.execute(&format!("SET NAMES utf8mb4; {sql}"));
        fixture
    }

    /// A job with the ids 1 to `row_count`, keyed by `id`.
    pub fn with_rows(row_count: usize) -> Self {
        Self::new(&build_table_sql(row_count), &["id:N"])
    }

    pub fn from_parts(db: Database, table: Table) -> Self {
        let job = with_fake_keys(Job::new(BINARY, JOB));
        let proxy = FaultProxy::start();
        let source = db.url();
        let endpoint = proxy.url();
        job.set(&format!("source.url = '{source}'\ntarget.endpoint = '{endpoint}'\ntable.to = '{}'", table.name));
        Self { job, db, table, proxy }
    }

    #[track_caller]
    pub fn with(self, settings: &str) -> Self {
        self.job.set(settings);
        self
    }

    pub fn with_env(self, name: &str, value: impl ToString) -> Self {
        Self { job: self.job.env(name, value), ..self }
    }

    pub fn with_update_on_conflict(self) -> Self {
        self.with("target.on_conflict = 'update'")
    }

    /// One fixture that uses conditional `PutItem`, and one that uses `BatchWriteItem`.
    pub fn in_both_modes(create: impl Fn() -> Self) -> [Self; 2] {
        [create(), create().with_update_on_conflict()]
    }

    /// Runs a job created by [`with_rows`](Self::with_rows), and asserts that the target equals the source.
    #[track_caller]
    pub fn assert_completes(&self) {
        self.job.run().assert_totals(done(self.db.count_rows("t")));
        assert_eq!(
            self.table.scan_attributes(&["id", "s"]),
            sorted(self.db.query_column("SELECT CONCAT(id, ' ', s) FROM t"))
        );
    }
}
