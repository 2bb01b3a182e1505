//! The Redis connection, with one typed method for each operation of the queue's Lua script.
//!
//! If the session no longer exists in Redis, an operation that needs it returns `None` or `false`.

use std::error::Error as StdError;
use std::io;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{AsyncConnectionConfig, Client, FromRedisValue, InfoDict, IntoConnectionInfo, RedisError, RedisResult};
use redis::{ErrorKind, Script, ServerErrorKind, TlsCertificates, ToRedisArgs};
use rustls::AlertDescription;

use crate::error::{Error, Result, fatal, outage, usage};
use crate::runtime::Runtime;
use crate::secret;

const TIMEOUT: Duration = Duration::from_secs(5);
/// In the order in which the script unpacks `KEYS`. The script describes each key.
const KEY_SUFFIXES: [&str; 7] = ["terms", "lots", "reports", "workers", "failure", "bitmaps", "ended"];
const PASSWORD_HINT: &str = "set the correct password in ROWFERRY_QUEUE_PASSWORD or in the URL";

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("queue.lua")));

/// Does not implement `Debug`, because `client` contains the password.
#[derive(Clone)]
pub struct RedisEndpoint {
    client: Client,
    queue_name: String,
}

impl RedisEndpoint {
    /// `ca_certificates` is a PEM bundle that replaces the system's trusted CAs.
    pub fn new(
        url: &str,
        queue_name: &str,
        password: Option<String>,
        ca_certificates: Option<Vec<u8>>,
    ) -> Result<Self> {
        let server = url.into_connection_info().map_err(|_| {
            usage!("--queue takes redis://HOST:PORT/DATABASE, or rediss://... for TLS; percent-encode a password in it")
        })?;
        let mut settings = server.redis_settings().clone();
        if let Some(password) = settings.password().map(str::to_owned).or(password) {
            secret::register_secret(&password);
            settings = settings.set_password(password);
        }
        let server = server.set_redis_settings(settings).set_tcp_settings(TcpSettings::default().set_nodelay(true));
        let client = match ca_certificates {
            None => Client::open(server),
            root_cert => Client::build_with_tls(server, TlsCertificates { client_tls: None, root_cert }),
        };
        let client = client.map_err(|error| usage!("--queue-ca-file needs a rediss:// URL and a PEM file: {error}"))?;
        Ok(Self { client, queue_name: queue_name.to_owned() })
    }

    fn classify_error(&self, error: RedisError) -> Error {
        let message = format!("{self}: {error}");
        match (error.kind(), error.code()) {
            (ErrorKind::AuthenticationFailed, _) | (_, Some("NOAUTH" | "WRONGPASS")) => {
                fatal!("{message}; {PASSWORD_HINT}")
            }
            // The server is loading its data, running a script, failing over, or temporarily unable to write.
            (_, Some("LOADING" | "BUSY" | "READONLY" | "MASTERDOWN" | "OOM" | "MISCONF")) => outage!("{message}"),
            (ErrorKind::Io, _) if is_certificate_error(&error) => fatal!("{message}; check --queue-ca-file"),
            (ErrorKind::Io, _) => outage!("{message}; if it is up, check its host, its port and whether it uses TLS"),
            _ => fatal!("{message}"),
        }
    }

    /// The client reports every failure of its initial `SELECT` as `ResponseError`, including `NOAUTH`.
    fn classify_connect_error(&self, error: RedisError) -> Error {
        if error.kind() == ErrorKind::Server(ServerErrorKind::ResponseError) {
            return fatal!("{self}: {error}; check the database number in the URL, or {PASSWORD_HINT}");
        }
        self.classify_error(error)
    }
}

fn is_certificate_error(error: &RedisError) -> bool {
    matches!(
        get_tls_error(error),
        Some(
            rustls::Error::InvalidCertificate(_)
                | rustls::Error::NoCertificatesPresented
                | rustls::Error::AlertReceived(
                    AlertDescription::BadCertificate | AlertDescription::CertificateRequired
                )
        )
    )
}

fn get_tls_error(error: &RedisError) -> Option<&rustls::Error> {
    // `RedisError::source` returns the `Arc` that holds the I/O error, not the I/O error itself.
    let source = error.source()?.downcast_ref::<Arc<dyn StdError + Send + Sync>>()?;
    source.downcast_ref::<io::Error>()?.get_ref()?.downcast_ref()
}

impl std::fmt::Display for RedisEndpoint {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "the queue `{}` in Redis at {}", self.queue_name, self.client.get_connection_info().addr())
    }
}

/// Connects on first use, and reconnects after any error.
pub struct QueueClient {
    pub endpoint: RedisEndpoint,
    pub session_id: String,
    connection: Option<RedisConnection>,
}

/// Asynchronous, because the client's blocking connection loses a pending reply when a signal interrupts the read.
struct RedisConnection {
    inner: MultiplexedConnection,
    runtime: Runtime,
}

pub enum SessionStatus {
    /// Holds the coordinator's `SessionConfig` as JSON.
    Active(String),
    /// Holds the time since the last run finished.
    Ended(Duration),
    Absent,
}

pub struct QueueStatus {
    /// Assignments that no worker has claimed.
    pub unclaimed_count: usize,
    /// One entry for each live worker: its preferred number of records in an assignment.
    pub preferred_sizes: Vec<usize>,
    pub completed: Vec<CompletedAssignment>,
    /// The error message of a worker that has failed.
    pub encrypted_failure: Option<Vec<u8>>,
}

pub struct CompletedAssignment {
    pub id: u64,
    pub encrypted_result: Vec<u8>,
    pub queued_bitmap: Vec<u8>,
    pub written_bitmap: Vec<u8>,
}

pub struct ClaimedAssignment {
    pub stream_id: String,
    pub id: u64,
    pub encrypted_request: Vec<u8>,
    pub queued_bitmap: Vec<u8>,
    /// Its previous owner sent no heartbeat for `claim_after`.
    pub is_reclaimed: bool,
}

pub struct HeartbeatReply {
    pub directives_json: String,
    pub worker_count: usize,
}

impl QueueClient {
    pub fn new(endpoint: &RedisEndpoint) -> Self {
        Self { endpoint: endpoint.clone(), session_id: String::new(), connection: None }
    }

    pub fn check_version(&mut self) -> Result<()> {
        let server_info: InfoDict =
            self.execute(async |connection| redis::cmd("INFO").arg("server").query_async(connection).await)?;
        let version: String = server_info.get("redis_version").unwrap_or_default();
        let components: Vec<u32> = version.split('.').map_while(|component| component.parse().ok()).collect();
        if components < vec![6, 2] {
            return Err(fatal!("{} has version {version}; use 6.2 or later", self.endpoint));
        }
        Ok(())
    }

    /// Clears the queue and starts a new session. Returns false if the coordinator of another job is using the queue.
    pub fn open_session(&mut self, job_digest: &str, config_json: &str, directives_json: &str) -> Result<bool> {
        self.session_id = uuid::Uuid::new_v4().to_string();
        self.invoke_script("open_session", (job_digest, config_json, directives_json))
    }

    /// With `is_run_finished` the workers exit. Otherwise they wait for the next coordinator.
    pub fn close_session(&mut self, is_run_finished: bool) -> Result<()> {
        self.invoke_script("close_session", is_run_finished)
    }

    /// Returns the id of the new stream entry.
    pub fn post_assignment(
        &mut self,
        id: u64,
        encrypted_request: &[u8],
        queued_bitmap: &[u8],
    ) -> Result<Option<String>> {
        self.invoke_script("post_assignment", (id, encrypted_request, queued_bitmap))
    }

    /// Removes and returns the results. Returns `None` if `poll_count` or `outstanding_count` differs from the count in
    /// Redis, which means that data or a reply was lost.
    pub fn poll_queue(
        &mut self,
        poll_count: u64,
        outstanding_count: usize,
        directives_json: &str,
    ) -> Result<Option<QueueStatus>> {
        let reply: Option<(_, _, Vec<_>, _)> =
            self.invoke_script("poll_queue", (poll_count, outstanding_count, directives_json))?;
        let Some((unclaimed_count, preferred_sizes, completed, encrypted_failure)) = reply else { return Ok(None) };
        let completed = completed.into_iter().map(|(id, encrypted_result, queued_bitmap, written_bitmap)| {
            CompletedAssignment { id, encrypted_result, queued_bitmap, written_bitmap }
        });
        Ok(Some(QueueStatus { unclaimed_count, preferred_sizes, completed: completed.collect(), encrypted_failure }))
    }

    pub fn get_owner(&mut self, stream_id: &str) -> Result<Option<String>> {
        self.invoke_script("get_owner", stream_id)
    }

    /// If a session is active, also sets `session_id` to it.
    pub fn find_session(&mut self) -> Result<SessionStatus> {
        Ok(match self.invoke_script("find_session", "")? {
            (Some((session_id, config_json)), _) => {
                self.session_id = session_id;
                SessionStatus::Active(config_json)
            }
            (None, Some(milliseconds)) => SessionStatus::Ended(Duration::from_millis(milliseconds)),
            (None, None) => SessionStatus::Absent,
        })
    }

    /// Returns `None` if `worker_name` no longer owns all of `stream_ids`.
    pub fn send_heartbeat(
        &mut self,
        worker_name: &str,
        preferred_size: usize,
        stream_ids: &[&str],
    ) -> Result<Option<HeartbeatReply>> {
        let reply: Option<_> = self.invoke_script("send_heartbeat", (worker_name, preferred_size, stream_ids))?;
        Ok(reply.map(|(directives_json, worker_count)| HeartbeatReply { directives_json, worker_count }))
    }

    pub fn claim_assignment(&mut self, worker_name: &str, claim_after: Duration) -> Result<Option<ClaimedAssignment>> {
        let reply: Option<_> = self.invoke_script("claim_assignment", (worker_name, claim_after.as_millis() as u64))?;
        Ok(reply.map(|(stream_id, id, encrypted_request, queued_bitmap, is_reclaimed)| ClaimedAssignment {
            stream_id,
            id,
            encrypted_request,
            queued_bitmap,
            is_reclaimed,
        }))
    }

    /// Returns false, and discards the result, if `worker_name` no longer owns the assignment.
    pub fn submit_result(
        &mut self,
        worker_name: &str,
        assignment: &ClaimedAssignment,
        encrypted_result: &[u8],
        written_bitmap: &[u8],
    ) -> Result<bool> {
        let arguments = (worker_name, &assignment.stream_id, assignment.id, encrypted_result, written_bitmap);
        self.invoke_script("submit_result", arguments)
    }

    /// `encrypted_failure` is empty unless the worker has failed.
    pub fn unregister_worker(&mut self, worker_name: &str, encrypted_failure: &[u8]) -> Result<()> {
        self.invoke_script("unregister_worker", (worker_name, encrypted_failure))
    }

    fn invoke_script<T: FromRedisValue>(&mut self, operation: &str, arguments: impl ToRedisArgs) -> Result<T> {
        let keys = KEY_SUFFIXES.map(|suffix| format!("rowferry:{{{}}}:{suffix}", self.endpoint.queue_name));
        let mut invocation = SCRIPT.prepare_invoke();
        invocation.key(&keys[..]).arg(operation).arg(&self.session_id).arg(arguments);
        self.execute(async |connection| invocation.invoke_async(connection).await)
    }

    fn execute<T>(&mut self, command: impl AsyncFnOnce(&mut MultiplexedConnection) -> RedisResult<T>) -> Result<T> {
        let mut connection = self.connection.take().map_or_else(|| self.connect(), Ok)?;
        let result = connection.runtime.block_on(command(&mut connection.inner));
        let reply = result.map_err(|error| self.endpoint.classify_error(error))?;
        self.connection = Some(connection);
        Ok(reply)
    }

    fn connect(&self) -> Result<RedisConnection> {
        let runtime = Runtime::new()?;
        let config =
            AsyncConnectionConfig::new().set_connection_timeout(Some(TIMEOUT)).set_response_timeout(Some(TIMEOUT));
        let result = runtime.block_on(self.endpoint.client.get_multiplexed_async_connection_with_config(&config));
        let inner = result.map_err(|error| self.endpoint.classify_connect_error(error))?;
        Ok(RedisConnection { inner, runtime })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn classify(error: impl Into<RedisError>) -> Error {
        RedisEndpoint::new("redis://127.0.0.1", "default", None, None).unwrap().classify_error(error.into())
    }

    fn parse_server_error(reply: &str) -> RedisError {
        redis::parse_redis_value(format!("-{reply}\r\n").as_bytes()).unwrap().extract_error().unwrap_err()
    }

    #[test]
    fn invalid_certificate_is_fatal_and_names_the_ca_file() {
        let error = classify(io::Error::other(rustls::Error::from(rustls::CertificateError::UnknownIssuer)));
        assert!(!error.is_outage() && error.message.contains("--queue-ca-file"));
    }

    #[test]
    fn missing_password_is_fatal_and_names_the_variable() {
        let error = classify(parse_server_error("NOAUTH Authentication required."));
        assert!(!error.is_outage() && error.message.contains("ROWFERRY_QUEUE_PASSWORD"));
    }

    #[test]
    fn message_text_does_not_affect_classification() {
        assert!(classify(io::Error::other("cannot resolve auth-certificate.invalid")).is_outage());
        assert!(classify(parse_server_error("MISCONF cannot write to /var/lib/auth")).is_outage());
    }
}
