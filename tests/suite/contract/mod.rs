//! The guarantees common to all targets. Each case is written once and runs against every target.
//!
//! Each target implements [`Store`]: it maps email addresses to GUIDs, and rejects addresses of 3,000 characters. A TCP
//! proxy injects the same faults for all of them.

mod cases;
mod stores;

use rowferry_test_support::proxy::Proxy;

use crate::support::*;

trait Store {
    /// A substring of the request that makes the write of user 7 durable.
    const COMMIT_MARKER: &str = "user7@";

    fn start() -> Self;

    fn port(&self) -> u16;

    /// The job settings that connect to this store through `port`.
    fn settings(&self, port: u16) -> String;

    /// Returns each record as `EMAIL GUID`, including duplicates.
    fn list_records(&self) -> Vec<String>;

    /// Inserts a record directly, as another application would.
    fn insert_record(&self, email: &str, guid: &str);

    fn delete_record(&self, email: &str, guid: &str);
}

const JOB: &str = r#"
guid_namespace = "${GUID_NAMESPACE}"
max_outage = "100s"
source.chunk_rows = 10

[[table]]
name = "users"
association = "user_guid"
fields = { guid = "{{ guid }}", email = "{{ row.email }}" }
"#;

struct ContractFixture<S> {
    job: Job,
    db: Database,
    store: S,
    proxy: Proxy,
}

impl<S: Store> ContractFixture<S> {
    /// Creates users 1 to `user_count`.
    fn new(user_count: usize) -> Self {
        let job = with_fake_keys(Job::new(BINARY, JOB));
        let db = mysql::mariadb().create_database();
        let store = S::start();
        let proxy = Proxy::start(store.port());
        db.execute("CREATE TABLE users (id INT PRIMARY KEY, email TEXT NOT NULL)");
        add_users(&db, 1..=user_count);
        job.set(&format!("source.url = '{}'\n{}", db.url(), store.settings(proxy.port())));
        Self { job, db, store, proxy }
    }

    /// Asserts that the store and the association table contain exactly the users that match the SQL `condition`. The
    /// store must also contain `foreign_records`.
    #[track_caller]
    fn assert_contains_users(&self, condition: &str, foreign_records: &[&str]) {
        let users = self.db.query_rows(&format!("SELECT email, CONCAT('users/', id) FROM users WHERE {condition}"));
        let expected = sorted(users.iter().map(|user| format!("{} {}", user[0], derive_guid(&user[1]))));
        let associated =
            self.db.query_column("SELECT CONCAT(email, ' ', guid) FROM user_guid LEFT JOIN users USING (id)");
        assert_eq!(sorted(associated), expected, "the association table");
        assert_eq!(
            sorted(self.store.list_records()),
            sorted(expected.into_iter().chain(foreign_records.iter().map(|record| record.to_string())))
        );
    }

    #[track_caller]
    fn assert_completes(&self) {
        self.job.run().assert_totals(done(self.db.count_rows("users")));
        self.assert_contains_users("TRUE", &[]);
    }
}

macro_rules! contract_tests {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            use super::{cases, stores};

            #[test]
            fn http() {
                cases::$name::<stores::Http>();
            }

            #[test]
            fn mysql() {
                cases::$name::<stores::Mysql>();
            }

            #[test]
            fn dynamodb() {
                cases::$name::<stores::DynamoDb>();
            }
        }
    )*};
}

contract_tests!(
    each_row_is_delivered_once_and_rerun_adds_only_new_keys,
    limit_is_respected_and_next_run_continues,
    rejected_record_fails_individually_and_can_be_retried,
    preexisting_record_fails_as_conflict_and_is_unchanged,
    lost_request_or_response_causes_no_loss_or_duplicate,
    kill_after_send_causes_no_duplicate,
    run_continues_after_outage,
    outage_beyond_max_outage_stops_run_and_fails_no_record,
    interrupt_leaves_ledger_consistent_with_target,
    lost_ledger_is_detected_and_adopt_causes_no_duplicate,
    changed_target_address_requires_moved,
    verify_reports_lost_record_and_repairs_it_once,
);
