//! An HTTP target that returns conflicts for foreign records, and random error pages.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;

use super::*;

struct ApiTarget {
    fixture: HttpFixture,
    has_lookup: bool,
    foreign_emails: Arc<Mutex<BTreeSet<String>>>,
    backup: BTreeSet<String>,
    /// A restart is simulated by dropping one connection.
    is_restarting: Arc<AtomicBool>,
    error_probability: Arc<Mutex<f64>>,
}

fn create_error_page(status: u16) -> Response {
    Response::new(status, "<html><body>Please sign in</body></html>")
}

impl ApiTarget {
    fn new(response_format: ResponseFormat, has_lookup: bool) -> Self {
        let duplicates = if has_lookup { Duplicates::Store } else { Duplicates::Ignore };
        let api = Api::start(Config { response_format, duplicates, lookup_lag: millis(20), ..Config::default() });
        let fixture = HttpFixture::from_parts(mysql::mariadb().create_database(), api).with("target.concurrency = 3");
        fixture.job.set(
            "table.fields = { id = '{{ row.id }}', balance = '{{ row.balance }}', version = '{{ row.version }}' }",
        );
        let fixture = match has_lookup {
            true => fixture.with_lookup().with("target.lookup.wait = '150ms'"),
            false => fixture.with("target.idempotent = true"),
        };
        if response_format == ResponseFormat::Single {
            fixture.job.unset("target.reply");
            fixture.job.unset("target.lookup.remote_id");
        }
        let (foreign_emails, backup, is_restarting, error_probability) = Default::default();
        Self { fixture, has_lookup, foreign_emails, backup, is_restarting, error_probability }
    }
}

impl Target for ApiTarget {
    fn get_job(&self) -> &Job {
        &self.fixture.job
    }

    fn get_source(&self) -> &Database {
        &self.fixture.db
    }

    fn list_records(&mut self) -> Vec<StoredRecord> {
        let parse_record = |user: Value| StoredRecord {
            id: user["id"].as_u64().unwrap() as usize,
            balance: user["balance"].as_f64().unwrap(),
            version: user["version"].as_u64().unwrap() as usize,
        };
        self.fixture.list_received_records().into_iter().map(parse_record).collect()
    }

    fn start_faults(&mut self, foreign_ids: &BTreeSet<usize>, seed: u64) {
        *self.foreign_emails.lock() = foreign_ids.iter().copied().map(format_email).collect();
        *self.error_probability.lock() = 0.05;
        let foreign_emails = Arc::clone(&self.foreign_emails);
        let is_restarting = Arc::clone(&self.is_restarting);
        let error_probability = Arc::clone(&self.error_probability);
        let random = Mutex::new(Rng::with_seed(seed));
        self.fixture.api.inject_faults(move |call| {
            if is_restarting.swap(false, SeqCst) {
                return Some(Fault::Before(Response::Drop));
            }
            if call.users.iter().any(|user| foreign_emails.lock().contains(&user.email)) {
                return Some(Fault::Before(Response::json(409, &json!({"error": "taken"}))));
            }
            let mut random = random.lock();
            let responses = [
                create_error_page(200),
                create_error_page(502),
                Response::json(200, &json!({"ok": false})),
                Response::status(408),
            ];
            let response = random.choice(responses)?;
            let fault = if random.bool() { Fault::Before(response) } else { Fault::After(response) };
            (random.f64() < *error_probability.lock()).then_some(fault)
        });
        let error_probability = Arc::clone(&self.error_probability);
        let random = Mutex::new(Rng::with_seed(seed));
        self.fixture.api.inject_lookup_faults(move |_| {
            (random.lock().f64() < *error_probability.lock()).then(|| create_error_page(404))
        });
    }

    fn stop_faults(&mut self) {
        *self.error_probability.lock() = 0.0;
    }

    fn save_backup(&mut self) {
        self.backup = self.fixture.api.users().into_iter().map(|user| user.guid).collect();
    }

    fn restore_backup(&mut self) {
        let later_users = self.fixture.api.users().into_iter().filter(|user| !self.backup.contains(&user.guid));
        later_users.for_each(|user| self.fixture.api.delete_user(&user.guid));
        self.is_restarting.store(true, SeqCst);
    }

    fn supports_lookup(&self) -> bool {
        self.has_lookup
    }
}

#[test]
fn api_with_lookup_stores_each_single_record_once() {
    run_rounds(|_| ApiTarget::new(ResponseFormat::Single, true));
}

#[test]
fn api_with_lookup_stores_each_batched_record_once() {
    run_rounds(|_| ApiTarget::new(ResponseFormat::ByGuid, true));
}

#[test]
fn idempotent_api_stores_each_done_record() {
    run_rounds(|_| ApiTarget::new(ResponseFormat::ByGuid, false));
}
