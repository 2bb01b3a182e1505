//! Runs the files of `examples/` unchanged: SCIM against a real server, the others against mocks.

mod clerk;
mod keycloak;
mod kratos;
mod register;
mod scim;
mod subprocess;
mod surveys;

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use rowferry_test_support::http::{Request, Response, Server};
use rowferry_test_support::job::{Job, derive_guid};
use rowferry_test_support::mysql::{Database, mariadb};
use serde_json::Value;

const TOKEN: &str = "example-token-51c7";
const HASH: &str = "$2y$10$abcdefghijklmnopqrstuuJ4kLmN0pQrStUvWxYz0123456789AbC";
/// The GUID of an account that existed before the job.
const FOREIGN_GUID: &str = "stranger";

/// Loads the example `file` with `user_count` users, from `User1@Example.com`. User 2 has no last name, and user 0 is
/// soft-deleted.
fn load_example(file: &str, user_count: usize) -> (Database, Job) {
    let read = |name: &str| fs::read_to_string(format!("{}/examples/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let db = mariadb().create_database();
    db.execute(&read("users.sql"));
    db.execute(&format!(
        "INSERT INTO users
         SELECT seq, CONCAT('User', seq, '@Example.com'), 'Zoë', IF(seq = 2, NULL, 'O''Neil'), '{HASH}',
                IF(seq = 0, NOW(), NULL)
         FROM seq_0_to_{user_count}"
    ));
    let job = Job::new(env!("CARGO_BIN_EXE_rowferry"), &read(file)).env("DATABASE_URL", db.url());
    (db, job)
}

/// A user stored by a service.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Account {
    email: String,
    guid: String,
    id: String,
}

/// Asserts that the service's accounts, except foreign ones, match the rows of the association `table`. `id_column`
/// contains the service's id.
#[track_caller]
fn assert_associations_match(db: &Database, table: &str, id_column: &str, mut accounts: Vec<Account>) {
    let rows = db.query_rows(&format!("SELECT LOWER(email), guid, {id_column} FROM {table} JOIN users USING (id)"));
    let mut associated = Vec::from_iter(rows.into_iter().map(|row| {
        let [email, guid, id] = row.try_into().unwrap();
        Account { email, guid, id }
    }));
    accounts.retain(|account| account.guid != FOREIGN_GUID);
    accounts.sort();
    associated.sort();
    assert_eq!(associated, accounts);
}

#[track_caller]
fn assert_failed(job: &Job, key: &str, cause: &str, message: &str) {
    let record = &job.query(&["--key", key])[0];
    assert_eq!([&record["state"], &record["cause"]], ["failed", cause], "{record}");
    assert!(record["message"].as_str().unwrap().contains(message), "{record}");
}

/// Serves `handler`. The first write takes effect, but its response is dropped.
fn start_lossy_server(handler: impl Fn(&Request) -> Response + Send + Sync + 'static) -> Server {
    let has_dropped = AtomicBool::new(false);
    Server::start(move |request| {
        let response = handler(request);
        let is_write = request.method != "GET" && !request.path().ends_with("/token");
        if is_write && !has_dropped.swap(true, Ordering::SeqCst) { Response::Drop } else { response }
    })
}

fn has_token(request: &Request) -> bool {
    request.header("authorization").and_then(|value| value.strip_prefix("Bearer ")) == Some(TOKEN)
}

fn get_str(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// A mock's state: accounts with unique email addresses, and every user received.
#[derive(Default)]
struct AccountStore {
    accounts: Vec<Account>,
    received: Vec<Value>,
}

impl AccountStore {
    /// Returns the new account's id, or `None` if `email` already exists.
    fn add(&mut self, email: &str, guid: &str, id: Option<&str>) -> Option<String> {
        if self.find_by_email(email).is_some() {
            return None;
        }
        let id = id.map_or_else(|| format!("user_{}", self.accounts.len()), str::to_owned);
        self.accounts.push(Account { email: email.to_owned(), guid: guid.to_owned(), id: id.clone() });
        Some(id)
    }

    fn find_by_email(&self, email: &str) -> Option<&Account> {
        self.accounts.iter().find(|account| account.email == email)
    }

    fn find_by_guid(&self, guid: &str) -> Option<&Account> {
        self.accounts.iter().find(|account| account.guid == guid)
    }
}

/// A mock service implemented by one handler function.
struct Mock {
    store: Arc<Mutex<AccountStore>>,
    server: Server,
}

type Handler = fn(&mut AccountStore, &Request) -> Response;

impl Mock {
    /// A foreign account already has the email address of user 3.
    fn with_foreign_account(service: Handler) -> Self {
        let store = Arc::new(Mutex::new(AccountStore::default()));
        store.lock().add("user3@example.com", FOREIGN_GUID, None);
        let shared = Arc::clone(&store);
        Self { store, server: Server::start(move |request| service(&mut shared.lock(), request)) }
    }

    fn with_lost_response(service: Handler) -> Self {
        let store = Arc::new(Mutex::new(AccountStore::default()));
        let shared = Arc::clone(&store);
        Self { store, server: start_lossy_server(move |request| service(&mut shared.lock(), request)) }
    }

    fn list_accounts(&self) -> Vec<Account> {
        self.store.lock().accounts.clone()
    }

    fn list_received(&self) -> Vec<Value> {
        self.store.lock().received.clone()
    }

    /// Returns the received JSON of the user with this `key`.
    fn find_received(&self, key: usize) -> Value {
        let guid = derive_guid(&format!("users/{key}"));
        self.list_received().into_iter().find(|user| user.to_string().contains(&guid)).expect("the user was sent")
    }
}
