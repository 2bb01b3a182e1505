//! MySQL tables on a server that is restarted from a backup, and a DynamoDB table that loses its latest items.

use super::*;

const FOREIGN_EMAIL: &str = "theirs";

struct MysqlTarget<'a> {
    fixture: MysqlFixture,
    server: &'a mysql::Server,
    shard_count: usize,
    foreign_count: usize,
}

impl<'a> MysqlTarget<'a> {
    /// With several shards, an update moves a row to the next.
    fn new(server: &'a mysql::Server, shard_count: usize) -> Self {
        let fixture = MysqlFixture::from_databases(mysql::mariadb().create_database(), server.create_database());
        fixture.job.set(&format!(
            "table = {{ name = 'users', to = 'u{{{{ (row.id + row.version) | modulo({shard_count}) }}}}' }}"
        ));
        (0..shard_count).for_each(|shard| fixture.target.execute(&ACCOUNTS.replace("users", &format!("u{shard}"))));
        Self { fixture, server, shard_count, foreign_count: 0 }
    }
}

impl Drop for MysqlTarget<'_> {
    /// Keeps the backups small.
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.fixture.target.execute(&format!("DROP DATABASE {}", self.fixture.target.name()));
        }
    }
}

impl Target for MysqlTarget<'_> {
    fn get_job(&self) -> &Job {
        &self.fixture.job
    }

    fn get_source(&self) -> &Database {
        &self.fixture.source
    }

    fn list_records(&mut self) -> Vec<StoredRecord> {
        let selects = (0..self.shard_count).map(|shard| format!("SELECT id, balance, version, email FROM u{shard}"));
        let rows = self.fixture.target.query_rows(&Vec::from_iter(selects).join(" UNION ALL "));
        let (foreign, own): (Vec<_>, Vec<_>) = rows.into_iter().partition(|row| row[3] == FOREIGN_EMAIL);
        assert_eq!(foreign.len(), self.foreign_count, "another owner's row was overwritten or deleted");
        let parse_row = |row: Vec<String>| StoredRecord {
            id: row[0].parse().unwrap(),
            balance: row[1].parse().unwrap(),
            version: row[2].parse().unwrap(),
        };
        own.into_iter().map(parse_row).collect()
    }

    fn start_faults(&mut self, foreign_ids: &BTreeSet<usize>, _: u64) {
        for (shard, id) in (0..self.shard_count).flat_map(|shard| foreign_ids.iter().map(move |id| (shard, id))) {
            self.fixture.target.execute(&format!("INSERT INTO u{shard} VALUES ({id}, '{FOREIGN_EMAIL}', 0, 0)"));
            self.foreign_count += 1;
        }
    }

    fn stop_faults(&mut self) {}

    fn save_backup(&mut self) {
        self.server.save_backup();
        self.fixture.target.reconnect();
    }

    fn restore_backup(&mut self) {
        self.server.restore_backup();
        self.fixture.target.reconnect();
    }
}

struct DynamoDbTarget {
    fixture: DynamoDbFixture,
    foreign_count: usize,
    backup: Vec<Value>,
}

impl Target for DynamoDbTarget {
    fn get_job(&self) -> &Job {
        &self.fixture.job
    }

    fn get_source(&self) -> &Database {
        &self.fixture.db
    }

    fn list_records(&mut self) -> Vec<StoredRecord> {
        let (foreign, own): (Vec<_>, Vec<_>) =
            self.fixture.table.scan_items().into_iter().partition(|item| item["email"]["S"] == FOREIGN_EMAIL);
        assert_eq!(foreign.len(), self.foreign_count, "another owner's item was overwritten");
        let parse_item = |item: Value| {
            let [id, balance, version] =
                ["id", "balance", "version"].map(|name| item[name]["N"].as_str().unwrap().parse::<f64>().unwrap());
            StoredRecord { id: id as usize, balance, version: version as usize }
        };
        own.into_iter().map(parse_item).collect()
    }

    fn start_faults(&mut self, foreign_ids: &BTreeSet<usize>, _: u64) {
        foreign_ids
            .iter()
            .for_each(|id| self.fixture.table.put(json!({"id": {"N": id.to_string()}, "email": {"S": FOREIGN_EMAIL}})));
        self.foreign_count = foreign_ids.len();
    }

    fn stop_faults(&mut self) {}

    fn save_backup(&mut self) {
        self.backup = self.fixture.table.scan_items().into_iter().map(|item| item["id"].clone()).collect();
    }

    fn restore_backup(&mut self) {
        let later_items = self.fixture.table.scan_items().into_iter().filter(|item| !self.backup.contains(&item["id"]));
        later_items.for_each(|item| self.fixture.table.delete(json!({"id": item["id"]})));
        let is_restarting = std::sync::atomic::AtomicBool::new(true);
        self.fixture.proxy.inject_faults(move |call, _| {
            let is_dropped = call.is_write() && is_restarting.swap(false, std::sync::atomic::Ordering::SeqCst);
            is_dropped.then_some(rowferry_test_support::dynamodb::Fault::After(Response::Drop))
        });
    }
}

#[test]
fn mysql_tables_store_each_row_once() {
    let server = mysql::Server::start(mysql::Flavor::MariaDb, &mysql::Options::default());
    run_rounds(|random| MysqlTarget::new(&server, if random.bool() { 1 } else { 3 }));
}

#[test]
fn dynamodb_table_stores_each_item_once() {
    run_rounds(|_| {
        let fixture = DynamoDbFixture::new("DO 0", &["id:N"])
            .with("table.name = 'users'\ntarget = { timeout = '1s', concurrency = 3 }");
        DynamoDbTarget { fixture, foreign_count: 0, backup: Vec::new() }
    });
}
