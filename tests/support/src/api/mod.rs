//! A mock registration API. By default it does not deduplicate, so tests can detect duplicate deliveries.
//!
//! | Route | Behavior |
//! |---|---|
//! | `POST /users` | Registers the body, or the list under `users`, and responds in the configured [`ResponseFormat`]. |
//! | `GET /users?guid=G`, `POST /search` with `{"guid": G}` | `{"total": N, "users": [{"id": ...}]}` |
//! | `GET /users/G` | `{"id": ...}`, or a 404. |
//! | `POST /token` | OAuth2 client credentials. |

mod fault;
mod limit;
mod response_format;
mod store;
mod token;

use std::ops::Deref;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

pub use fault::{Call, Fault, create_random_faults};
pub use limit::Limits;
use parking_lot::Mutex;
pub use response_format::ResponseFormat;
use serde_json::{Value, json};
use store::Store;
pub use store::{Duplicates, User};
use token::Tokens;
pub use token::{CLIENT_ID, CLIENT_SECRET};

use crate::http::{Request, Response, Server};
use crate::tls::Certificates;

/// The behavior of the API when no fault is injected.
#[derive(Clone, Copy, Default)]
pub struct Config {
    pub response_format: ResponseFormat,
    pub duplicates: Duplicates,
    /// The delay before each registration response.
    pub latency: Duration,
    /// The delay before a stored user is visible to lookups.
    pub lookup_lag: Duration,
    /// Registrations beyond this limit or `max_per_second` get a 429 without `Retry-After`.
    pub max_concurrent: Option<usize>,
    pub max_per_second: Option<u32>,
    /// If set, requests need a bearer token, and issued tokens expire after this duration.
    pub token_lifetime: Option<Duration>,
}

/// Counters of the requests received so far.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RequestStats {
    pub registrations: usize,
    pub lookups: usize,
    pub tokens_issued: usize,
    pub unauthorized: usize,
    pub throttled: usize,
    pub peak_concurrency: usize,
    pub max_body_bytes: usize,
    pub max_batch_size: usize,
}

type FaultInjector = dyn Fn(&Call) -> Option<Fault> + Send + Sync;
type LookupFaultInjector = dyn Fn(&str) -> Option<Response> + Send + Sync;

pub struct Api {
    server: Server,
    service: Arc<Service>,
}

impl Api {
    pub fn start(config: Config) -> Self {
        let service = Service::new(config);
        let handler = Arc::clone(&service);
        Self { server: Server::start(move |request| handler.handle(request)), service }
    }

    pub fn start_tls(config: Config, certificates: &Certificates) -> Self {
        let service = Service::new(config);
        let handler = Arc::clone(&service);
        Self { server: Server::start_tls(certificates, move |request| handler.handle(request)), service }
    }

    /// The TOML settings of a job that writes to this API and parses its responses.
    pub fn settings(&self) -> String {
        format!(
            "target.kind = 'http'\ntarget.url = '{}/users'\n{}",
            self.url(),
            self.service.config.response_format.settings()
        )
    }

    /// The TOML settings of a lookup by GUID.
    pub fn lookup_settings(&self) -> String {
        let mut settings = format!("target.lookup.url = '{}/users?guid={{{{ guid }}}}'\n", self.url());
        settings.push_str("target.lookup.found = '{{ reply.total > 0 }}'\n");
        if self.reports_ids() {
            settings.push_str("target.lookup.remote_id = '{{ reply.users[0].id }}'\n");
        }
        settings
    }

    pub fn reports_ids(&self) -> bool {
        self.service.config.response_format.reports_ids()
    }

    /// Calls `injector` for every later registration. It may block.
    pub fn inject_faults(&self, injector: impl Fn(&Call) -> Option<Fault> + Send + Sync + 'static) {
        *self.service.injector.lock() = Some(Arc::new(injector));
    }

    /// Calls `injector` with the GUID of every later lookup. `Some` replaces the normal response.
    pub fn inject_lookup_faults(&self, injector: impl Fn(&str) -> Option<Response> + Send + Sync + 'static) {
        *self.service.lookup_injector.lock() = Some(Arc::new(injector));
    }

    pub fn clear_faults(&self) {
        *self.service.injector.lock() = None;
        *self.service.lookup_injector.lock() = None;
    }

    /// Every stored user, including duplicates, in insertion order.
    pub fn users(&self) -> Vec<User> {
        self.service.store.lock().users().to_vec()
    }

    pub fn user_count(&self) -> usize {
        self.service.store.lock().users().len()
    }

    /// Stores `user` directly, without counting a request.
    pub fn insert_user(&self, user: &Value) {
        self.service.store.lock().register(&User::parse(&user.to_string()));
    }

    /// Simulates the loss of an acknowledged record.
    pub fn delete_user(&self, guid: &str) {
        self.service.store.lock().delete(guid);
    }

    pub fn stats(&self) -> RequestStats {
        *self.service.stats.lock()
    }

    /// Makes `token` valid for one hour.
    pub fn grant_token(&self, token: &str) {
        self.service.tokens.lock().grant(token, Duration::from_secs(3600));
    }

    /// Invalidates every token before its advertised expiry.
    pub fn revoke_tokens(&self) {
        self.service.tokens.lock().revoke();
    }
}

impl Deref for Api {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.server
    }
}

struct Service {
    config: Config,
    limits: Limits,
    store: Mutex<Store>,
    tokens: Mutex<Tokens>,
    stats: Mutex<RequestStats>,
    injector: Mutex<Option<Arc<FaultInjector>>>,
    lookup_injector: Mutex<Option<Arc<LookupFaultInjector>>>,
}

impl Service {
    fn new(config: Config) -> Arc<Self> {
        Arc::new(Self {
            config,
            limits: Limits::new(config.max_concurrent, config.max_per_second),
            store: Mutex::new(Store::new(config.duplicates)),
            tokens: Mutex::default(),
            stats: Mutex::default(),
            injector: Mutex::default(),
            lookup_injector: Mutex::default(),
        })
    }

    fn handle(&self, request: &Request) -> Response {
        if let Some(lifetime) = self.config.token_lifetime {
            if request.path() == "/token" {
                self.stats.lock().tokens_issued += 1;
                return self.tokens.lock().issue(request, lifetime);
            }
            if !self.tokens.lock().is_authorized(request) {
                self.stats.lock().unauthorized += 1;
                return Response::json(401, &json!({"error": "invalid token"}));
            }
        }
        let build_list_response = |ids: Vec<Value>| Response::json(200, &json!({"total": ids.len(), "users": ids}));
        match (request.method, request.path()) {
            ("POST", "/users") => self.handle_registration(request),
            ("GET", "/users") => self.handle_lookup(&request.query("guid").unwrap_or_default(), build_list_response),
            ("POST", "/search") => {
                self.handle_lookup(request.json()["guid"].as_str().unwrap_or_default(), build_list_response)
            }
            ("GET", path) if path.starts_with("/users/") => self.handle_lookup(&path["/users/".len()..], |ids| {
                ids.first().map_or(Response::status(404), |user| Response::json(200, user))
            }),
            _ => Response::json(404, &json!({"error": "no such route"})),
        }
    }

    fn handle_registration(&self, request: &Request) -> Response {
        let response_format = self.config.response_format;
        let users = response_format.parse_users(request.text());
        let permit = self.limits.try_acquire();
        let number = {
            let mut stats = self.stats.lock();
            stats.registrations += 1;
            stats.throttled += usize::from(permit.is_none());
            stats.peak_concurrency = stats.peak_concurrency.max(self.limits.active_count());
            stats.max_body_bytes = stats.max_body_bytes.max(request.body.len());
            stats.max_batch_size = stats.max_batch_size.max(users.len());
            stats.registrations
        };
        if permit.is_none() {
            return Response::json(429, &json!({"error": "rate limit exceeded"}));
        }
        let injector = self.injector.lock().clone();
        let fault = injector.and_then(|injector| injector(&Call { number, users: &users, request }));
        let stored_count = fault.as_ref().map_or(users.len(), |fault| fault.count_stored_users(users.len()));
        let mut results =
            self.store.lock().register_all(&users[..stored_count], response_format == ResponseFormat::Atomic);
        // The delay follows the write, so that a client killed during it loses only the acknowledgement.
        thread::sleep(self.config.latency);
        fault
            .and_then(|fault| fault.apply(&mut results))
            .unwrap_or_else(|| response_format.build_response(&users, &results))
    }

    fn handle_lookup(&self, guid: &str, build_response: impl Fn(Vec<Value>) -> Response) -> Response {
        self.stats.lock().lookups += 1;
        let injector = self.lookup_injector.lock().clone();
        injector.and_then(|injector| injector(guid)).unwrap_or_else(|| {
            let ids = self.store.lock().find(guid, self.config.lookup_lag);
            build_response(ids.into_iter().map(|id| json!({"id": id})).collect())
        })
    }
}
