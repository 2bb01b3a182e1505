//! A proxy for dynalite that injects the faults dynalite lacks: throttling, unprocessed items and lost responses.

use std::ops::Deref;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{dynalite, get_operation};
use crate::http::{Request, Response, Server};

/// A received API call.
#[derive(Clone)]
pub struct Call {
    pub operation: String,
    /// The 1-based sequence number among calls of the same `operation`.
    pub number: usize,
    pub body: Value,
    /// The access key id in the request's signature.
    pub access_key_id: String,
}

#[derive(Clone)]
pub enum Fault {
    /// Sends this response without forwarding the call.
    Before(Response),
    /// Forwards the call, then sends this response.
    After(Response),
    /// Returns this many leading items or keys of a batch as unprocessed.
    Unprocessed(usize),
}

/// Builds a response in DynamoDB's error format.
pub fn build_error_response(status: u16, error_type: &str) -> Response {
    Response::json(
        status,
        &json!({"__type": format!("com.amazonaws.dynamodb.v20120810#{error_type}"), "message": "injected fault"}),
    )
}

type FaultInjector = dyn Fn(&Call, &Request) -> Option<Fault> + Send + Sync;

#[derive(Default)]
struct State {
    calls: Vec<Call>,
    injector: Option<Arc<FaultInjector>>,
}

pub struct FaultProxy {
    server: Server,
    state: Arc<Mutex<State>>,
}

impl FaultProxy {
    pub fn start() -> Self {
        let state = Arc::<Mutex<State>>::default();
        let shared = Arc::clone(&state);
        Self { server: Server::start(move |request| handle_request(&shared, request)), state }
    }

    /// Calls `injector` for every later call. It may block.
    pub fn inject_faults(&self, injector: impl Fn(&Call, &Request) -> Option<Fault> + Send + Sync + 'static) {
        self.state.lock().injector = Some(Arc::new(injector));
    }

    pub fn clear_faults(&self) {
        self.state.lock().injector = None;
    }

    /// Every call so far, in order of arrival.
    pub fn calls(&self) -> Vec<Call> {
        self.state.lock().calls.clone()
    }

    pub fn filter_calls(&self, operation: &str) -> Vec<Call> {
        self.calls().into_iter().filter(|call| call.operation == operation).collect()
    }
}

impl Deref for FaultProxy {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.server
    }
}

impl Call {
    pub fn is_write(&self) -> bool {
        ["PutItem", "BatchWriteItem"].contains(&self.operation.as_str())
    }

    /// The number of items or keys in the call.
    pub fn item_count(&self) -> usize {
        get_batch_mut(&mut self.body["RequestItems"].clone()).map_or(1, |batch| batch.len())
    }
}

/// Returns the write requests or keys for the first table in `RequestItems`.
fn get_batch_mut(request_items: &mut Value) -> Option<&mut Vec<Value>> {
    match request_items.as_object_mut()?.values_mut().next()? {
        Value::Array(writes) => Some(writes),
        reads => reads["Keys"].as_array_mut(),
    }
}

fn handle_request(state: &Mutex<State>, request: &Request) -> Response {
    let operation = get_operation(request);
    let body = request.json();
    let access_key_id =
        request.header("authorization").and_then(|text| text.split(['=', '/']).nth(1)).unwrap_or_default();
    let (call, injector) = {
        let mut state = state.lock();
        let number = state.calls.iter().rfind(|call| call.operation == operation).map_or(0, |call| call.number) + 1;
        let call = Call { operation: operation.to_owned(), number, body, access_key_id: access_key_id.to_owned() };
        state.calls.push(call.clone());
        (call, state.injector.clone())
    };
    let (status, response) = match injector.and_then(|injector| injector(&call, request)) {
        None => dynalite().forward(operation, request.body),
        Some(Fault::Before(response)) => return response,
        Some(Fault::After(response)) => {
            dynalite().forward(operation, request.body);
            return response;
        }
        Some(Fault::Unprocessed(unprocessed_count)) => forward_partially(call, unprocessed_count),
    };
    Response::json(status, &response)
}

fn forward_partially(Call { operation, mut body, .. }: Call, unprocessed_count: usize) -> (u16, Value) {
    let mut unprocessed = body["RequestItems"].clone();
    get_batch_mut(&mut unprocessed).expect("only a batch has unprocessed items").truncate(unprocessed_count);
    let processed = get_batch_mut(&mut body["RequestItems"]).expect("it is a batch");
    processed.drain(..unprocessed_count.min(processed.len()));
    let (status, mut response) = match processed.is_empty() {
        true => (200, json!({"Responses": {}})),
        false => dynalite().forward(&operation, body.to_string().as_bytes()),
    };
    response[if operation == "BatchGetItem" { "UnprocessedKeys" } else { "UnprocessedItems" }] = unprocessed;
    (status, response)
}
