//! Three DynamoDB test doubles: dynalite, a [`FaultProxy`] in front of it, and a [`Sink`] that only counts writes.

mod fault_proxy;
mod sink;

use std::path::Path;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

pub use fault_proxy::{Call, Fault, FaultProxy, build_error_response};
use serde_json::{Value, json};
pub use sink::{Sink, WriteStats};
use ureq::Agent;

use crate::http::Request;
use crate::net::Port;
use crate::process_guard::Process;
use crate::wait;

const TARGET_PREFIX: &str = "DynamoDB_20120810.";

/// dynalite validates only the syntax of a signature.
const AUTHORIZATION: &str = "AWS4-HMAC-SHA256 Credential=test, SignedHeaders=host, Signature=0";

pub struct Dynalite {
    port: Port,
    agent: Agent,
    table_count: AtomicUsize,
    _process: Process,
}

/// The instance shared by the test process.
pub fn dynalite() -> &'static Dynalite {
    static SERVER: LazyLock<Dynalite> = LazyLock::new(Dynalite::start);
    &SERVER
}

fn get_operation<'a>(request: &'a Request) -> &'a str {
    request.header("x-amz-target").and_then(|target| target.strip_prefix(TARGET_PREFIX)).unwrap_or_default()
}

impl Dynalite {
    fn start() -> Self {
        let install_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/dynalite");
        let port = Port::reserve();
        assert!(
            install_directory.join("node").exists(),
            "no dynalite in {}: run scripts/test",
            install_directory.display()
        );
        let script = install_directory.join("node_modules/dynalite/cli.js").display().to_string();
        let arguments = [&script, "--host", "127.0.0.1", "--port", &port.number().to_string(), "--createTableMs", "0"];
        let mut process = Process::spawn(&install_directory.join("node"), arguments);
        wait::wait_until("dynalite listens", || {
            assert!(!process.has_exited(), "dynalite did not start");
            std::net::TcpStream::connect(port.address()).is_ok()
        });
        // dynalite closes idle connections after 5 s, which could race with a request, so none are pooled.
        let config = Agent::config_builder().http_status_as_error(false).proxy(None).max_idle_connections(0);
        Self { port, agent: config.build().into(), table_count: 0.into(), _process: process }
    }

    pub fn port(&self) -> u16 {
        self.port.number()
    }

    /// Returns the response's status and body.
    fn forward(&self, operation: &str, body: &[u8]) -> (u16, Value) {
        let request = self.agent.post(format!("http://{}/", self.port.address()));
        let mut http_response = request
            .header("content-type", "application/x-amz-json-1.0")
            .header("x-amz-target", format!("{TARGET_PREFIX}{operation}"))
            .header("x-amz-date", "20200101T000000Z")
            .header("authorization", AUTHORIZATION)
            .send(body)
            .expect("call dynalite");
        let response = serde_json::from_reader(std::io::BufReader::new(http_response.body_mut().as_reader()));
        (http_response.status().as_u16(), response.expect("parse dynalite's JSON response"))
    }

    #[track_caller]
    pub fn call(&self, operation: &str, body: &Value) -> Value {
        let (status, response) = self.forward(operation, body.to_string().as_bytes());
        assert_eq!(status, 200, "{operation}: {response}");
        response
    }

    /// Creates a table. `key` is the partition key and an optional sort key, each as `NAME:TYPE`, such as `id:N`.
    pub fn create_table(&self, key: &[&str]) -> Table {
        self.create_named_table(&format!("table{}", self.table_count.fetch_add(1, Ordering::Relaxed)), key, None)
    }

    /// Creates the table `name`, with a global secondary index on the attribute `index` if it is given.
    pub fn create_named_table(&self, name: &str, key: &[&str], index: Option<&str>) -> Table {
        let parse_attribute = |part: &&str| {
            part.split_once(':').map(|(name, attribute_type)| (json!(name), json!(attribute_type))).expect("NAME:TYPE")
        };
        let build_key_schema = |key: &[&str]| {
            let element = |((name, _), key_type)| json!({"AttributeName": name, "KeyType": key_type});
            Vec::from_iter(key.iter().map(parse_attribute).zip(["HASH", "RANGE"]).map(element))
        };
        let definition = |(name, attribute_type)| json!({"AttributeName": name, "AttributeType": attribute_type});
        let mut table = json!({
            "TableName": name,
            "BillingMode": "PAY_PER_REQUEST",
            "KeySchema": build_key_schema(key),
            "AttributeDefinitions": Vec::from_iter(key.iter().chain(&index).map(parse_attribute).map(definition)),
        });
        if let Some(index) = index {
            let projection = json!({"ProjectionType": "KEYS_ONLY"});
            table["GlobalSecondaryIndexes"] =
                json!([{"IndexName": "other", "KeySchema": build_key_schema(&[index]), "Projection": projection}]);
        }
        self.call("CreateTable", &table);
        let status = || self.call("DescribeTable", &json!({"TableName": name}))["Table"]["TableStatus"].clone();
        wait::wait_until("the table is active", || status() == "ACTIVE");
        Table { name: name.to_owned() }
    }
}

/// A table of the shared dynalite.
pub struct Table {
    pub name: String,
}

impl Table {
    /// Returns every item in wire format.
    pub fn scan_items(&self) -> Vec<Value> {
        self.scan("ALL_ATTRIBUTES").iter().flat_map(|page| page["Items"].as_array().expect("items").clone()).collect()
    }

    pub fn count_items(&self) -> usize {
        self.scan("COUNT").iter().map(|page| page["Count"].as_u64().expect("a count") as usize).sum()
    }

    /// Returns one sorted line per item: the string or number attributes in `names`, joined by spaces.
    pub fn scan_attributes(&self, names: &[&str]) -> Vec<String> {
        let format_attribute = |value: &Value| value["S"].as_str().or(value["N"].as_str()).unwrap_or("-").to_owned();
        let format_item =
            |item: &Value| Vec::from_iter(names.iter().map(|name| format_attribute(&item[name]))).join(" ");
        let mut lines = Vec::from_iter(self.scan_items().iter().map(format_item));
        lines.sort();
        lines
    }

    pub fn put(&self, item: Value) {
        dynalite().call("PutItem", &json!({"TableName": self.name, "Item": item}));
    }

    pub fn delete(&self, key: Value) {
        dynalite().call("DeleteItem", &json!({"TableName": self.name, "Key": key}));
    }

    fn scan(&self, select: &str) -> Vec<Value> {
        let mut request = json!({"TableName": self.name, "ConsistentRead": true, "Select": select});
        let mut pages = Vec::new();
        loop {
            let page = dynalite().call("Scan", &request);
            request["ExclusiveStartKey"] = page["LastEvaluatedKey"].clone();
            pages.push(page);
            if request["ExclusiveStartKey"].is_null() {
                return pages;
            }
        }
    }
}
