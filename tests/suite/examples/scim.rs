//! The two SCIM jobs against the real `scim2-server`, which `scripts/test` installs.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rowferry_test_support::http::Response;
use rowferry_test_support::job::{ChildProcess, Job, done};
use rowferry_test_support::mysql::Database;
use rowferry_test_support::net::Port;
use serde_json::{Value, json};

use super::{
    Account, FOREIGN_GUID, TOKEN, assert_associations_match, assert_failed, get_str, load_example, start_lossy_server,
};

struct Scim {
    address: SocketAddr,
    _process: ChildProcess,
}

impl Scim {
    fn start() -> Self {
        let program = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/venv/bin/scim2-server");
        assert!(program.exists(), "no {}: run scripts/test", program.display());
        let port = Port::reserve();
        let arguments = ["--hostname", "127.0.0.1", "--port", &port.number().to_string(), "--bearer-token", TOKEN];
        let mut process = ChildProcess::spawn(Command::new(program).args(arguments));
        process.wait_until("scim2-server listens", || TcpStream::connect(port.address()).is_ok());
        Self { address: port.address(), _process: process }
    }

    fn request_json(&self, method: &str, target: &str, body: &str) -> Value {
        let response = send_request(self.address, method, target, body);
        assert!(response.starts_with("HTTP/1.0 2"), "{response}");
        serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap()
    }

    fn list_users(&self) -> Vec<Value> {
        self.request_json("GET", "/v2/Users?count=1000", "")["Resources"].as_array().unwrap().clone()
    }

    fn list_accounts(&self) -> Vec<Account> {
        let account = |user: &Value| {
            let [email, guid, id] = ["userName", "externalId", "id"].map(|name| get_str(&user[name]).to_owned());
            Account { email, guid, id }
        };
        self.list_users().iter().map(account).collect()
    }
}

/// Sends one request, and returns the raw response.
fn send_request(address: SocketAddr, method: &str, target: &str, body: &str) -> String {
    let request = format!(
        "{method} {target} HTTP/1.0\r\nHost: {address}\r\nAuthorization: Bearer {TOKEN}\r\n\
         Content-Type: application/scim+json\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    );
    let mut stream = TcpStream::connect(address).unwrap();
    let mut response = String::new();
    stream.write_all(request.as_bytes()).unwrap();
    stream.read_to_string(&mut response).unwrap();
    response
}

fn create_job(file: &str, user_count: usize, address: SocketAddr) -> (Database, Job) {
    let (db, job) = load_example(file, user_count);
    (db, job.env("SCIM_URL", format!("http://{address}/v2")).env("SCIM_TOKEN", TOKEN))
}

fn assert_duplicate_username_conflicts(file: &str) {
    let scim = Scim::start();
    let schemas = ["urn:ietf:params:scim:schemas:core:2.0:User"];
    let foreign_user = json!({"schemas": schemas, "userName": "user3@example.com", "externalId": FOREIGN_GUID});
    scim.request_json("POST", "/v2/Users", &foreign_user.to_string());
    let (db, job) = create_job(file, 10, scim.address);

    job.run().assert_totals(done(9).failed(1));

    assert_failed(&job, "3", "conflict", "");
    assert_associations_match(&db, "user_scim", "remote_id", scim.list_accounts());
    let first = scim.list_users().into_iter().find(|user| user["userName"] == "user1@example.com").unwrap();
    assert_eq!(first["name"], json!({"givenName": "Zoë", "familyName": "O'Neil"}));
    assert_eq!(first["emails"], json!([{"value": "user1@example.com", "primary": true}]));
}

fn assert_lost_response_is_resolved(file: &str, user_count: usize) {
    let scim = Scim::start();
    let sent_count = Arc::new(AtomicUsize::new(0));
    let address = scim.address;
    let counter = Arc::clone(&sent_count);
    let relay = start_lossy_server(move |request| {
        counter.fetch_add(request.text().matches("userName").count(), Ordering::SeqCst);
        Response::Raw(send_request(address, request.method, request.target, request.text()).into_bytes())
    });
    let (db, job) = create_job(file, user_count, relay.address());

    job.run().assert_totals(done(user_count));

    assert_eq!(sent_count.load(Ordering::SeqCst), user_count);
    assert_associations_match(&db, "user_scim", "remote_id", scim.list_accounts());
}

#[test]
fn single_job_fails_duplicate_username_as_conflict() {
    assert_duplicate_username_conflicts("scim.toml");
}

#[test]
fn bulk_job_fails_duplicate_username_as_conflict() {
    assert_duplicate_username_conflicts("scim-bulk.toml");
}

#[test]
fn single_job_resolves_lost_response_by_lookup() {
    assert_lost_response_is_resolved("scim.toml", 10);
}

#[test]
fn bulk_job_resolves_lost_response_by_lookup() {
    assert_lost_response_is_resolved("scim-bulk.toml", 120);
}
