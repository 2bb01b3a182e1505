//! The mock registration API for the demo and the benchmarks. It prints its URL and serves until killed.
//!
//! It shares cores with the benchmarked process, so it scans bytes instead of parsing JSON. Requests must be compact
//! JSON with `guid` as each user's first field. It does not deduplicate, so duplicate deliveries are detectable.

use std::collections::HashSet;
use std::process::ExitCode;
use std::str::FromStr;
use std::time::Duration;
use std::{env, thread};

use memchr::memchr;
use memchr::memmem::Finder;
use parking_lot::Mutex;
use rowferry_test_support::api::Limits;
use rowferry_test_support::http::{Request, Response, Server};
use serde_json::json;
use uuid::Uuid;
use uuid::fmt::Hyphenated;

const USAGE: &str = r#"usage: demo-api [OPTION...]

  --latency-ms N      delays each import response by N milliseconds
  --assign-ids        assigns each user an id: its reversed GUID
  --reject-bad        returns 422 for a user with no @ in any field
  --max-concurrent N  returns 429 above N concurrent imports
  --max-rate N        returns 429 above N imports per second
  --retry-after S     sends Retry-After with each 429
  --remember          stores the GUIDs, for lookups and to count duplicates

  POST /users/import        {"users":[{"guid":...}]} gets {"results":[{"guid":...,"status":201}]}
  GET  /users?externalId=G  {"total","users"}
  GET  /stats               {"requests","refused","stored","doubles","checksum"}"#;

const GUID_FIELD: &[u8] = br#""guid":""#;

#[derive(Default)]
struct Options {
    latency: Duration,
    assign_ids: bool,
    reject_bad: bool,
    max_concurrent: Option<usize>,
    max_rate: Option<u32>,
    retry_after: Option<u32>,
    remember: bool,
}

impl Options {
    fn parse(arguments: &[String]) -> Option<Self> {
        fn parse_positive<T: FromStr + From<u8> + PartialOrd>(argument: Option<&str>) -> Option<T> {
            argument?.parse().ok().filter(|number| *number > T::from(0))
        }
        let mut options = Self::default();
        let mut tokens = arguments.iter().flat_map(|argument| argument.splitn(2, '='));
        while let Some(argument) = tokens.next() {
            match argument {
                "--latency-ms" => options.latency = Duration::from_millis(tokens.next()?.parse().ok()?),
                "--assign-ids" => options.assign_ids = true,
                "--reject-bad" => options.reject_bad = true,
                "--max-concurrent" => options.max_concurrent = Some(parse_positive(tokens.next())?),
                "--max-rate" => options.max_rate = Some(parse_positive(tokens.next())?),
                "--retry-after" => options.retry_after = Some(parse_positive(tokens.next())?),
                "--remember" => options.remember = true,
                _ => return None,
            }
        }
        Some(options)
    }
}

#[derive(Default)]
struct Store {
    /// The number of import requests, including throttled ones.
    requests: u64,
    refused: u64,
    stored: u64,
    /// The sum of the last 12 hex digits of each stored GUID. It verifies the deliveries in constant memory.
    checksum: u128,
    guids: Option<HashSet<Uuid>>,
}

impl Store {
    fn add(&mut self, guids: &[Uuid]) {
        self.stored += guids.len() as u64;
        self.checksum += guids.iter().map(|guid| guid.as_u128() & 0xffff_ffff_ffff).sum::<u128>();
        if let Some(stored_guids) = &mut self.guids {
            stored_guids.extend(guids);
        }
    }

    fn build_stats_response(&self) -> Response {
        let Self { requests, refused, stored, checksum, guids } = self;
        let doubles = json!(guids.as_ref().map(|guids| stored - guids.len() as u64));
        // Formatted manually, because `serde_json::Value` cannot represent a `u128`.
        let counts = format!(r#""requests":{requests},"refused":{refused},"stored":{stored}"#);
        Response::new(200, format!(r#"{{{counts},"doubles":{doubles},"checksum":{checksum}}}"#))
    }
}

struct Api {
    options: Options,
    limits: Limits,
    guid_field: Finder<'static>,
    store: Mutex<Store>,
}

impl Api {
    fn new(options: Options) -> Self {
        Self {
            limits: Limits::new(options.max_concurrent, options.max_rate),
            guid_field: Finder::new(GUID_FIELD),
            store: Mutex::new(Store { guids: options.remember.then(HashSet::new), ..Store::default() }),
            options,
        }
    }

    fn handle_request(&self, request: &Request) -> Response {
        match (request.method, request.path()) {
            ("POST", "/users/import") => self.import(request.body),
            ("GET", "/users") => self.handle_lookup(&request.query("externalId").unwrap_or_default()),
            ("GET", "/stats") => self.store.lock().build_stats_response(),
            _ => Response::status(404),
        }
    }

    fn import(&self, body: &[u8]) -> Response {
        self.store.lock().requests += 1;
        let Some(_permit) = self.limits.try_acquire() else {
            self.store.lock().refused += 1;
            let response = Response::status(429);
            return match self.options.retry_after {
                Some(seconds) => response.header("Retry-After", seconds),
                None => response,
            };
        };
        let Some((accepted, results)) = self.validate_users(body) else {
            return Response::json(400, &json!({"error": "every user needs a GUID"}));
        };
        self.store.lock().add(&accepted);
        thread::sleep(self.options.latency);
        Response::new(200, results)
    }

    /// Returns the accepted GUIDs and the response body, or `None` if a user has no valid GUID.
    fn validate_users(&self, body: &[u8]) -> Option<(Vec<Uuid>, Vec<u8>)> {
        let mut accepted = Vec::new();
        let mut results = Vec::with_capacity(body.len() / 2 + 64);
        results.extend_from_slice(br#"{"results":["#);
        let mut offsets = self.guid_field.find_iter(body).peekable();
        offsets.peek()?;
        while let Some(offset) = offsets.next() {
            let user = &body[offset + GUID_FIELD.len()..offsets.peek().copied().unwrap_or(body.len())];
            let guid = user.get(..Hyphenated::LENGTH)?;
            results.extend_from_slice(br#"{"guid":""#);
            results.extend_from_slice(guid);
            if self.options.reject_bad && memchr(b'@', user).is_none() {
                results.extend_from_slice(br#"","status":422,"error":"not an email address"},"#);
                continue;
            }
            accepted.push(Uuid::try_parse_ascii(guid).ok()?);
            if self.options.assign_ids {
                results.extend_from_slice(br#"","id":""#);
                results.extend(guid.iter().rev());
            }
            results.extend_from_slice(br#"","status":201},"#);
        }
        results.pop();
        results.extend_from_slice(b"]}");
        Some((accepted, results))
    }

    fn handle_lookup(&self, guid: &str) -> Response {
        let store = self.store.lock();
        let Some(stored_guids) = &store.guids else {
            return Response::json(501, &json!({"error": "lookups need --remember"}));
        };
        let found = guid.parse().is_ok_and(|guid: Uuid| stored_guids.contains(&guid));
        let id = self.options.assign_ids.then(|| guid.chars().rev().collect::<String>());
        let users = Vec::from_iter(found.then(|| json!({"guid": guid, "id": id})));
        Response::json(200, &json!({"total": users.len(), "users": users}))
    }
}

fn main() -> ExitCode {
    let Some(options) = Options::parse(&Vec::from_iter(env::args().skip(1))) else {
        eprintln!("{USAGE}");
        return ExitCode::from(2);
    };
    let api = Api::new(options);
    let server = Server::start(move |request| api.handle_request(request));
    println!("{}", server.url());
    loop {
        thread::park();
    }
}
