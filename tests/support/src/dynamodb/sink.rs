//! A mock table that accepts every write and only counts it, for tests in which dynalite would be the bottleneck.
//!
//! The key is the number attribute `id`, which is found by a byte scan without parsing the JSON. `GET /stats` returns
//! the counters.

use std::ops::Deref;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use memchr::memmem;
use parking_lot::Mutex;
use serde_json::json;

use super::{build_error_response, get_operation};
use crate::http::{Request, Response, Server};

const ID_FIELD: &[u8] = br#""id":"#;

#[derive(Clone, Copy, Debug, Default)]
pub struct WriteStats {
    pub conditional_puts: u64,
    pub batches: u64,
    pub items: u64,
    /// The sum of the ids.
    pub checksum: u64,
}

pub struct Sink {
    server: Server,
    stats: Arc<Mutex<WriteStats>>,
}

impl Sink {
    /// Delays the response to every write by `latency`.
    pub fn start(latency: Duration) -> Self {
        let stats = Arc::<Mutex<WriteStats>>::default();
        let shared = Arc::clone(&stats);
        Self { server: Server::start(move |request| handle_request(&shared, latency, request)), stats }
    }

    pub fn stats(&self) -> WriteStats {
        *self.stats.lock()
    }
}

impl Deref for Sink {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.server
    }
}

fn handle_request(stats: &Mutex<WriteStats>, latency: Duration, request: &Request) -> Response {
    let is_batch = match get_operation(request) {
        "BatchWriteItem" => true,
        "PutItem" if memmem::find(request.body, b"attribute_not_exists").is_some() => false,
        // No items are stored, so every requested key is reported as present.
        "BatchGetItem" => {
            let body = request.json();
            let tables = body["RequestItems"].as_object().into_iter().flatten();
            let responses =
                serde_json::Map::from_iter(tables.map(|(name, requested)| (name.clone(), requested["Keys"].clone())));
            return Response::json(200, &json!({"Responses": responses}));
        }
        "DescribeTable" => {
            let table = json!({
                "KeySchema": [{"AttributeName": "id", "KeyType": "HASH"}],
                "AttributeDefinitions": [{"AttributeName": "id", "AttributeType": "N"}],
            });
            return Response::json(200, &json!({"Table": table}));
        }
        _ if request.path() == "/stats" => {
            let WriteStats { conditional_puts, batches, items, checksum } = *stats.lock();
            let body =
                json!({"conditional_puts": conditional_puts, "batches": batches, "items": items, "checksum": checksum});
            return Response::json(200, &body);
        }
        _ => return build_error_response(400, "UnknownOperationException"),
    };
    let parse_id = |offset: usize| {
        let digits = request.body[offset + ID_FIELD.len()..].iter().skip_while(|byte| !byte.is_ascii_digit());
        digits.take_while(|byte| byte.is_ascii_digit()).fold(0, |id, digit| 10 * id + u64::from(digit - b'0'))
    };
    let mut items = 0;
    let mut id_sum = 0;
    for offset in memmem::find_iter(request.body, ID_FIELD) {
        items += 1;
        id_sum += parse_id(offset);
    }
    if !(1..=25).contains(&items) {
        return build_error_response(400, "ValidationException");
    }
    {
        let mut stats = stats.lock();
        if is_batch {
            stats.batches += 1;
        } else {
            stats.conditional_puts += 1;
        }
        stats.items += items;
        stats.checksum += id_sum;
    }
    thread::sleep(latency);
    Response::new(200, if is_batch { r#"{"UnprocessedItems":{}}"# } else { "{}" })
}
