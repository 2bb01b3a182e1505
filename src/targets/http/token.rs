//! Fetches, caches and renews the access token that all sessions share.

use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ureq::http::{HeaderName, HeaderValue, Request, header};

use crate::config::http::{AuthConfig, TokenSource};
use crate::error::{Result, fatal, outage};
use crate::http_client::{Client, ConnectionConfig, TransportError};
use crate::record::{Value, json};
use crate::secret;
use crate::subprocess::credential_command::{self, LastFailure};

/// How long a 401 waits for a concurrent request with the same token to succeed, before it is treated as fatal.
const REJECTION_GRACE_PERIOD: Duration = Duration::from_millis(300);

pub struct TokenProvider {
    config: AuthConfig,
    connection_config: ConnectionConfig,
    cached_token: Mutex<Option<Arc<Token>>>,
    last_failure: Mutex<LastFailure>,
}

pub struct Token {
    pub header_name: HeaderName,
    pub header_value: HeaderValue,
    renew_at: Option<Instant>,
    /// It was fetched because the previous token got a 401.
    replaces_rejected_token: bool,
    was_accepted: AtomicBool,
    is_invalidated: AtomicBool,
    _registration: secret::Registration,
}

impl Token {
    pub fn mark_accepted(&self) {
        self.was_accepted.store(true, Ordering::Relaxed);
    }

    /// Handles a 401. Returns false if renewal cannot help: this token replaced a rejected one and was never accepted.
    pub fn try_invalidate(&self) -> bool {
        let is_renewable = || !self.replaces_rejected_token || self.was_accepted.load(Ordering::Relaxed);
        if !is_renewable() {
            std::thread::sleep(REJECTION_GRACE_PERIOD);
            if !is_renewable() {
                return false;
            }
        }
        self.is_invalidated.store(true, Ordering::Relaxed);
        true
    }
}

impl TokenProvider {
    pub fn new(config: &AuthConfig, connection_config: &ConnectionConfig) -> Self {
        Self {
            config: config.clone(),
            connection_config: connection_config.clone(),
            cached_token: Mutex::default(),
            last_failure: Mutex::default(),
        }
    }

    /// One thread fetches a new token while the others wait for the lock.
    pub fn get_token(&self) -> Result<Arc<Token>> {
        let requested_at = Instant::now();
        let mut cached_token = self.cached_token.lock();
        let is_invalidated = cached_token.as_ref().is_some_and(|token| token.is_invalidated.load(Ordering::Relaxed));
        if let Some(token) = &*cached_token
            && !is_invalidated
            && token.renew_at.is_none_or(|renew_at| requested_at < renew_at)
        {
            return Ok(Arc::clone(token));
        }
        let token = self.last_failure.lock().fetch_unless_failed(requested_at, || self.fetch_token(is_invalidated))?;
        Ok(Arc::clone(cached_token.insert(Arc::new(token))))
    }

    fn fetch_token(&self, replaces_rejected_token: bool) -> Result<Token> {
        let started_at = Instant::now();
        let source_name = match &self.config.token_source {
            TokenSource::Command { .. } => "the token command".to_owned(),
            TokenSource::OAuth { address, .. } => format!("the token endpoint {address}"),
        };
        let output = self.query_token_source(&source_name)?;
        let document = json::validate(&output).ok().filter(|document| json::is_object(*document));
        let get_member =
            |name| document.and_then(|document| json::get_member(document, name).ok()).unwrap_or(Value::MISSING);
        let token = match (document, &self.config.token_source) {
            (None, TokenSource::Command { .. }) => String::from_utf8_lossy(&output).trim().to_owned(),
            _ => String::from_utf8_lossy(&get_member("access_token").bytes).into_owned(),
        };
        let registration = secret::register_renewable_secret(&token);
        let header_value = match HeaderValue::from_bytes(format!("{}{token}", self.config.prefix).as_bytes()) {
            Ok(value) if !token.is_empty() => value,
            _ => return Err(fatal!("{source_name} returned no token: expected one line, or JSON with `access_token`")),
        };
        let expires_in = get_member("expires_in")
            .as_value_ref()
            .parse()
            .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        let lifetime = expires_in.filter(|lifetime| !lifetime.is_zero()).or(self.config.lifetime);
        log::debug!("fetched a new token from {source_name}");
        Ok(Token {
            header_name: self.config.header.clone(),
            header_value,
            renew_at: lifetime.and_then(|lifetime| started_at.checked_add(lifetime / 5 * 4)),
            replaces_rejected_token,
            was_accepted: AtomicBool::new(false),
            is_invalidated: AtomicBool::new(false),
            _registration: registration,
        })
    }

    /// Returns the command's stdout or the endpoint's response body.
    fn query_token_source(&self, source_name: &str) -> Result<Vec<u8>> {
        match &self.config.token_source {
            TokenSource::Command { argv, directory } => {
                run_token_command(argv, directory, self.connection_config.timeout)
            }
            TokenSource::OAuth { url, address, authorization, form } => {
                let mut builder = Request::post(url);
                if let Some(value) = authorization {
                    builder = builder.header(header::AUTHORIZATION, value);
                }
                let request = builder
                    .header(header::CONTENT_TYPE, "application/x-www-form-urlencoded")
                    .body(Some(form.as_bytes()))
                    .map_err(|error| fatal!("{source_name}: {error}"))?;
                let client = Client::new(&self.connection_config, address);
                send_token_request(&client, request).map_err(|error| error.with_context(source_name))
            }
        }
    }
}

fn send_token_request(client: &Client, request: Request<Option<&[u8]>>) -> Result<Vec<u8>> {
    let response = client.send_request(request).map_err(|error| match error {
        TransportError::Permanent(cause) => fatal!("{cause}"),
        TransportError::Unreachable(cause) | TransportError::ConnectionLost(cause) => {
            outage!("cannot be reached: {cause}")
        }
        TransportError::TimedOut => outage!("timed out"),
    })?;
    // Only the OAuth error code is reported, since the rest of the body may contain the credentials.
    let error_code =
        json::validate(&response.body).and_then(|body| json::get_member(body, "error")).unwrap_or_default();
    let error_code: String = String::from_utf8_lossy(&error_code.bytes).chars().take(40).collect();
    match response.status {
        200..=299 => Ok(response.body),
        status_code @ (408 | 429 | 500..) => Err(outage!("returned {status_code}")),
        status_code => Err(fatal!(
            "returned {status_code} {error_code}; check `token_url`, `client_id`, `client_secret` and `client_auth`"
        )),
    }
}

fn run_token_command(argv: &[String], directory: &Path, timeout: Duration) -> Result<Vec<u8>> {
    let Some((program, arguments)) = argv.split_first() else { return Err(fatal!("the token command is empty")) };
    credential_command::capture_stdout(Command::new(program).args(arguments).current_dir(directory), timeout)
        .map_err(|error| fatal!("the token command `{program}` {error}; run it manually in {}", directory.display()))
}
