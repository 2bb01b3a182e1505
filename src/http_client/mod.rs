//! An HTTP client with one keep-alive connection. Its errors state whether the server may have received the request.

mod body;

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ureq::Agent;
use ureq::config::Config;
use ureq::http::{HeaderMap, Request, Uri};
use ureq::tls::{PemItem, RootCerts, TlsConfig};
use ureq::unversioned::resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{
    Buffers, ConnectionDetails, Connector, DefaultConnector, NextTimeout, Transport, time,
};
use url::Url;

use crate::config::http::is_loopback;
use crate::record::MemoryReservation;

const BUFFER_BYTES: usize = 32 << 10;

/// Below any server's keep-alive timeout. A connection that closes during a send would leave its records in doubt.
const MAX_IDLE_TIME: Duration = Duration::from_secs(1);
const DNS_CACHE_TTL: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct ConnectionConfig {
    pub timeout: Duration,
    /// A PEM bundle that replaces the built-in root certificates.
    pub ca_certificates: Option<Vec<u8>>,
    pub proxy: Option<ureq::Proxy>,
}

pub struct Client {
    agent: Agent,
    timeout: Duration,
    deadline: Deadline,
}

/// When the current request times out. ureq's own deadline cannot be extended by the time spent waiting for memory.
type Deadline = Arc<Mutex<time::Instant>>;

pub struct Response {
    pub status: u16,
    pub headers: HeaderMap,
    /// Decompressed, and converted to UTF-8.
    pub body: Vec<u8>,
    /// Set for a large body. A thread must drop it before its next request, which could otherwise deadlock on it.
    _reservation: Option<MemoryReservation>,
}

pub enum TransportError {
    /// No byte of the request was sent. A retry may succeed.
    Unreachable(String),
    /// No byte was sent, and no retry can succeed: for example, the certificate is not trusted.
    Permanent(String),
    /// The server may have received the request.
    TimedOut,
    /// The server may have received the request.
    ConnectionLost(String),
}

impl Client {
    pub fn new(config: &ConnectionConfig, address: &Url) -> Self {
        let root_certificates = config.ca_certificates.as_deref().map_or(RootCerts::WebPki, parse_certificates);
        let agent_config = Config::builder()
            .http_status_as_error(false)
            // A redirected POST would be repeated as a GET, and a login page's 200 treated as success.
            .max_redirects(0)
            .timeout_resolve(Some(config.timeout))
            .timeout_connect(Some(config.timeout))
            .max_idle_age(MAX_IDLE_TIME)
            .input_buffer_size(BUFFER_BYTES)
            .output_buffer_size(BUFFER_BYTES)
            .max_response_header_size(BUFFER_BYTES)
            .user_agent(concat!("rowferry/", env!("CARGO_PKG_VERSION")))
            .proxy(config.proxy.clone().filter(|_| !is_loopback(address)))
            .tls_config(TlsConfig::builder().root_certs(root_certificates).build())
            .build();
        let deadline = Arc::new(Mutex::new(time::Instant::NotHappening));
        let connector = BufferedConnector { inner: DefaultConnector::new(), deadline: Arc::clone(&deadline) };
        let agent = Agent::with_parts(agent_config, connector, CachingResolver::default());
        Self { agent, timeout: config.timeout, deadline }
    }

    pub fn send_request(&self, request: Request<Option<&[u8]>>) -> Result<Response, TransportError> {
        let (request_parts, request_body) = request.into_parts();
        *self.deadline.lock() = time::Instant::now() + self.timeout.into();
        let result = match request_body {
            Some(body) => self.agent.run(Request::from_parts(request_parts, body)),
            None => self.agent.run(Request::from_parts(request_parts, ())),
        };
        let (parts, body) = result.map_err(classify_error)?.into_parts();
        let extend_deadline = |wait_time: Duration| {
            let mut deadline = self.deadline.lock();
            *deadline = *deadline + wait_time.into();
        };
        let (body, reservation) = body::read_body(body, extend_deadline).map_err(classify_error)?;
        Ok(Response { status: parts.status.as_u16(), headers: parts.headers, body, _reservation: reservation })
    }
}

fn parse_certificates(pem: &[u8]) -> RootCerts {
    RootCerts::from(ureq::tls::parse_pem(pem).filter_map(|item| match item {
        Ok(PemItem::Certificate(certificate)) => Some(certificate),
        _ => None,
    }))
}

fn classify_error(error: ureq::Error) -> TransportError {
    match error {
        ureq::Error::Other(other) => match other.downcast::<ConnectError>() {
            Ok(connect_error) if connect_error.is_tls_error() => {
                TransportError::Permanent(format!("TLS failed: {connect_error}; check `ca_file` and the URL"))
            }
            Ok(connect_error) => TransportError::Unreachable(connect_error.to_string()),
            Err(other) => TransportError::ConnectionLost(other.to_string()),
        },
        ureq::Error::BadUri(_) | ureq::Error::Http(_) => {
            TransportError::Permanent("the request is malformed; check `url` and `headers`".into())
        }
        ureq::Error::Timeout(ureq::Timeout::Resolve | ureq::Timeout::Connect) => {
            TransportError::Unreachable("timed out".into())
        }
        ureq::Error::Timeout(_) => TransportError::TimedOut,
        other => TransportError::ConnectionLost(other.to_string()),
    }
}

/// Marks an error from resolving or connecting. Its `io::ErrorKind` does not distinguish it from one during a request.
#[derive(Debug)]
struct ConnectError(ureq::Error);

impl ConnectError {
    fn wrap_error(error: ureq::Error) -> ureq::Error {
        ureq::Error::Other(Box::new(Self(error)))
    }

    fn is_tls_error(&self) -> bool {
        match &self.0 {
            ureq::Error::Io(error) => error.get_ref().is_some_and(|inner| inner.is::<rustls::Error>()),
            other => matches!(other, ureq::Error::Rustls(_) | ureq::Error::Tls(_) | ureq::Error::Pem(_)),
        }
    }
}

impl fmt::Display for ConnectError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            ureq::Error::Io(error) => error.fmt(formatter),
            other => other.fmt(formatter),
        }
    }
}

impl std::error::Error for ConnectError {}

/// Without a cache, ureq resolves the host for every request, on a new thread, even when it reuses a connection.
#[derive(Debug, Default)]
struct CachingResolver(Mutex<Option<DnsCacheEntry>>);

#[derive(Debug)]
struct DnsCacheEntry {
    uri: Uri,
    resolved_at: Instant,
    addresses: ResolvedSocketAddrs,
}

impl Resolver for CachingResolver {
    fn resolve(&self, uri: &Uri, config: &Config, timeout: NextTimeout) -> Result<ResolvedSocketAddrs, ureq::Error> {
        let mut cache = self.0.lock();
        if let Some(entry) = &*cache
            && entry.uri.authority() == uri.authority()
            && entry.resolved_at.elapsed() < DNS_CACHE_TTL
        {
            return Ok(entry.addresses.clone());
        }
        let addresses = DefaultResolver::default().resolve(uri, config, timeout).map_err(ConnectError::wrap_error)?;
        *cache = Some(DnsCacheEntry { uri: uri.clone(), resolved_at: Instant::now(), addresses: addresses.clone() });
        Ok(addresses)
    }
}

#[derive(Debug)]
struct BufferedConnector {
    inner: DefaultConnector,
    deadline: Deadline,
}

impl Connector for BufferedConnector {
    type Out = BufferedTransport;

    fn connect(&self, details: &ConnectionDetails<'_>, chained: Option<()>) -> Result<Option<Self::Out>, ureq::Error> {
        let transport = self.inner.connect(details, chained).map_err(ConnectError::wrap_error)?;
        // If resolving and connecting together exceeded the timeout, nothing has been sent yet.
        get_remaining_time(&self.deadline).map_err(ConnectError::wrap_error)?;
        Ok(transport.map(|inner| BufferedTransport {
            inner,
            deadline: Arc::clone(&self.deadline),
            pending_output: Vec::new(),
            has_write_failed: false,
            has_just_read: false,
        }))
    }
}

/// Sends a small request's headers and body in one write, which halves the system calls and wake-ups on both sides.
#[derive(Debug)]
struct BufferedTransport {
    inner: Box<dyn Transport>,
    deadline: Deadline,
    pending_output: Vec<u8>,
    /// The server closed the connection during a write. It may have sent a response first, such as a 413.
    has_write_failed: bool,
    has_just_read: bool,
}

impl BufferedTransport {
    fn flush(&mut self) -> Result<(), ureq::Error> {
        for segment in self.pending_output.chunks(BUFFER_BYTES) {
            if self.has_write_failed {
                break;
            }
            self.inner.buffers().output()[..segment.len()].copy_from_slice(segment);
            match self.inner.transmit_output(segment.len(), get_remaining_time(&self.deadline)?) {
                Err(ureq::Error::Io(_)) => self.has_write_failed = true,
                result => result?,
            }
        }
        self.pending_output.clear();
        Ok(())
    }
}

/// Rounded up to a multiple of 20 ms, because each new socket timeout value costs a system call.
fn get_remaining_time(deadline: &Deadline) -> Result<NextTimeout, ureq::Error> {
    let time::Instant::Exact(deadline) = *deadline.lock() else { return Ok(NextTimeout::default()) };
    let remaining =
        deadline.checked_duration_since(Instant::now()).ok_or(ureq::Error::Timeout(ureq::Timeout::Global))?;
    let millis = (remaining.as_millis() as u64 + 1).next_multiple_of(20);
    Ok(NextTimeout { after: time::Duration::Exact(Duration::from_millis(millis)), ..NextTimeout::default() })
}

impl Transport for BufferedTransport {
    fn buffers(&mut self) -> &mut dyn Buffers {
        self.inner.buffers()
    }

    fn transmit_output(&mut self, byte_count: usize, _: NextTimeout) -> Result<(), ureq::Error> {
        self.pending_output.extend_from_slice(&self.inner.buffers().output()[..byte_count]);
        if self.pending_output.len() >= BUFFER_BYTES { self.flush() } else { Ok(()) }
    }

    fn await_input(&mut self, _: NextTimeout) -> Result<bool, ureq::Error> {
        self.flush()?;
        self.has_just_read = true;
        self.inner.await_input(get_remaining_time(&self.deadline)?)
    }

    /// ureq calls this when it returns a connection to its pool and when it reuses it. Only reuse needs a system call.
    fn is_open(&mut self) -> bool {
        if self.has_write_failed || !self.pending_output.is_empty() {
            return false;
        }
        std::mem::take(&mut self.has_just_read) || self.inner.is_open()
    }

    fn is_tls(&self) -> bool {
        self.inner.is_tls()
    }
}
