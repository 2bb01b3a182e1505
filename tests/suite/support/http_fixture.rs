//! The fixture that most tests use: a `users` table, a mock HTTP API and an association table.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};

use rowferry_test_support::api::Call;

use super::*;

pub const USERS: &str = "CREATE TABLE users (id INT PRIMARY KEY, email VARCHAR(200) NOT NULL, note LONGTEXT)";

const JOB: &str = r#"
guid_namespace = "${GUID_NAMESPACE}"
max_outage = "100s"

[[table]]
name = "users"
association = "user_guid"
fields = { guid = "{{ guid }}", email = "{{ row.email }}" }
"#;

pub struct HttpFixture {
    pub job: Job,
    pub api: Api,
    pub db: Database,
}

impl HttpFixture {
    /// Users 1 to `user_count`, sent one per request.
    pub fn new(user_count: usize) -> Self {
        Self::with_format(ResponseFormat::Single, user_count)
    }

    /// Users 1 to `user_count`, sent ten per request.
    pub fn batched(user_count: usize) -> Self {
        Self::with_format(ResponseFormat::ByGuid, user_count)
    }

    pub fn with_format(response_format: ResponseFormat, user_count: usize) -> Self {
        Self::with_config(Config { response_format, ..Config::default() }, user_count)
    }

    pub fn with_config(api: Config, user_count: usize) -> Self {
        Self::from_parts(mysql::mariadb().create_database(), Api::start(api)).with_users(user_count)
    }

    /// The caller must create the source table.
    pub fn from_parts(db: Database, api: Api) -> Self {
        let job = Job::new(BINARY, JOB);
        job.set(&format!("source.url = '{}'\n{}", db.url(), api.settings()));
        Self { job, api, db }
    }

    /// `sql` creates the table `users`. The records contain only a GUID.
    pub fn from_sql(sql: &str) -> Self {
        let fixture = Self::from_parts(mysql::mariadb().create_database(), Api::start(Config::default()));
        fixture.db.execute(sql);
        fixture.job.unset("table.fields.email");
        fixture
    }

    pub fn with_users(self, user_count: usize) -> Self {
        self.db.execute(USERS);
        add_users(&self.db, 1..=user_count);
        self
    }

    #[track_caller]
    pub fn with(self, settings: &str) -> Self {
        self.job.set(settings);
        self
    }

    pub fn with_lookup(self) -> Self {
        self.job.set(&self.api.lookup_settings());
        self.with("target.lookup.wait = '500ms'")
    }

    pub fn with_env(self, name: &str, value: impl ToString) -> Self {
        Self { job: self.job.env(name, value), ..self }
    }

    /// Sets an email address that the API rejects. `ids` is the contents of an SQL `IN (...)` list.
    pub fn set_invalid_emails(&self, ids: &str) {
        self.db.execute(&format!("UPDATE users SET email = CONCAT('broken', id) WHERE id IN ({ids})"));
    }

    pub fn restore_emails(&self) {
        self.db.execute("UPDATE users SET email = CONCAT('user', id, '@example.test')");
    }

    /// Blocks every registration after the first `request_count` until the latch opens.
    pub fn block_after(&self, request_count: usize) -> Latch {
        let latch = Latch::default();
        let handler_latch = latch.clone();
        self.api.inject_faults(move |call| {
            if call.number > request_count {
                handler_latch.wait();
            }
            None
        });
        latch
    }

    /// Starts a run, and returns once a registration after the first `request_count` is blocked.
    #[track_caller]
    pub fn start_and_block(&self, request_count: usize) -> (ChildProcess, Latch) {
        let latch = self.block_after(request_count);
        let mut run = self.job.start();
        run.wait_until("a request is blocked", || latch.arrival_count() > 0);
        (run, latch)
    }

    /// Returns the ledger record of the user `id`.
    #[track_caller]
    pub fn query_record(&self, id: usize) -> Value {
        let [record] = self.job.query(&["--key", &id.to_string()]).try_into().expect("one record has the key");
        record
    }

    #[track_caller]
    pub fn assert_record(&self, id: usize, state: &str, cause: &str) {
        let record = self.query_record(id);
        assert!(
            record["state"] == state && record["cause"] == cause,
            "expected state {state} with cause {cause}: {record}"
        );
    }

    /// Returns the records stored by the API, in insertion order.
    pub fn list_received_records(&self) -> Vec<Value> {
        self.api.users().iter().map(|user| serde_json::from_str(&user.json).unwrap()).collect()
    }

    #[track_caller]
    pub fn assert_no_duplicates(&self) {
        let mut seen = BTreeSet::new();
        let duplicates: Vec<_> = self.api.users().into_iter().filter(|user| !seen.insert(user.guid.clone())).collect();
        assert!(duplicates.is_empty(), "{} registered twice, the first being {:?}", duplicates.len(), duplicates[0]);
    }

    /// Asserts that the API and the association table contain the same GUIDs and remote ids.
    #[track_caller]
    pub fn assert_associations_match(&self) {
        self.assert_no_duplicates();
        let has_ids = self.api.reports_ids();
        let sql = format!("SELECT CONCAT(guid, ' ', {}) FROM user_guid", if has_ids { "remote_id" } else { "''" });
        let stored = self.api.users().into_iter().map(|user| user.guid + " " + if has_ids { &user.id } else { "" });
        assert_same_items(("the API", stored.collect()), ("the association table", self.db.query_column(&sql)));
    }

    /// Asserts that the API and the association table contain exactly the source's users, once each, with their derived
    /// GUIDs.
    #[track_caller]
    pub fn assert_exactly_once(&self) {
        self.assert_associations_match();
        let stored = self.api.users().into_iter().map(|user| format!("{} {}", user.guid, user.email));
        let source = self.db.query_rows("SELECT CONCAT('users/', id), email FROM users");
        let expected: Vec<_> = source.iter().map(|row| format!("{} {}", derive_guid(&row[0]), row[1])).collect();
        assert_same_items(("the API", stored.collect()), ("the source", expected.clone()));
        let associated = self.db.query_column("SELECT CONCAT(guid, ' ', email) FROM users JOIN user_guid USING (id)");
        assert_same_items(("the association table", associated), ("the source", expected));
    }

    /// Runs the job, and asserts that `user_count` users are delivered exactly once.
    #[track_caller]
    pub fn assert_completes(&self, user_count: usize) {
        self.job.run().assert_totals(done(user_count));
        self.assert_exactly_once();
    }

    #[track_caller]
    pub fn assert_no_failed_or_unknown(&self) {
        let totals = self.job.run_status().parse_totals();
        assert_eq!((totals.failed, totals.unknown), (0, 0), "expected no failed or unknown records");
    }
}

/// Compares two labeled lists in any order, and prints only the first difference.
#[track_caller]
fn assert_same_items(left: (&str, Vec<String>), right: (&str, Vec<String>)) {
    for ((label, items), (other_label, other_items)) in [(&left, &right), (&right, &left)] {
        let other_items: BTreeSet<_> = other_items.iter().collect();
        let unmatched: Vec<_> = items.iter().filter(|item| !other_items.contains(item)).collect();
        assert!(
            unmatched.is_empty(),
            "{} in {label} but not in {other_label}, the first being {}",
            unmatched.len(),
            unmatched[0]
        );
    }
    assert_eq!(left.1.len(), right.1.len(), "the sizes of {} and {}", left.0, right.0);
}

pub fn format_email(id: usize) -> String {
    format!("user{id}@example.test")
}

pub fn add_users(db: &Database, ids: impl IntoIterator<Item = usize>) {
    let rows: Vec<_> = ids.into_iter().map(|id| format!("({id}, '{}')", format_email(id))).collect();
    for rows in rows.chunks(10_000) {
        db.execute(&format!("INSERT INTO users (id, email) VALUES {}", rows.join(",")));
    }
}

/// Returns an injector that applies `fault` to every request that contains the user `id`.
pub fn fault_for_user(id: usize, fault: Fault) -> impl Fn(&Call) -> Option<Fault> {
    let email = format_email(id);
    move |call| call.users.iter().any(|user| user.email == email).then(|| fault.clone())
}

/// Returns an injector that applies only the first fault of `injector`.
pub fn inject_once(injector: impl Fn(&Call) -> Option<Fault>) -> impl Fn(&Call) -> Option<Fault> {
    let has_fired = AtomicBool::new(false);
    move |call| injector(call).filter(|_| !has_fired.swap(true, Ordering::SeqCst))
}
