//! The HTTP server of `run --listen`: the status page and the metrics. It is read-only, and no client can block the
//! run.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use crate::cancellation::POLL_INTERVAL;
use crate::error::{Result, usage};
use crate::ledger::Ledger;
use crate::monitor::RunHandle;
use crate::report::{self, Status, StatusPage, TableFilter};

const MAX_CLIENTS: usize = 32;
const MAX_REQUEST_BYTES: usize = 32 << 10;
const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);
const CONTENT_SECURITY_POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'self'; connect-src 'self'; img-src data:";
const TEXT_PLAIN: &str = "text/plain; charset=utf-8";

pub struct StatusServer {
    listener: TcpListener,
    title: String,
    is_loopback: bool,
    is_closing: AtomicBool,
}

struct Response {
    status: &'static str,
    content_type: &'static str,
    body: Vec<u8>,
}

impl Response {
    fn error(status: &'static str, message: &str) -> Self {
        Self { status, content_type: TEXT_PLAIN, body: message.into() }
    }
}

impl StatusServer {
    /// An `address` that is only a port number binds to 127.0.0.1.
    pub fn bind(address: &str, title: String) -> Result<Self> {
        let bind_result = match address.trim_start_matches(':').parse::<u16>() {
            Ok(port) => TcpListener::bind(("127.0.0.1", port)),
            Err(_) => TcpListener::bind(address),
        };
        let bind_result = bind_result.and_then(|listener| {
            listener.set_nonblocking(true)?;
            Ok((listener.local_addr()?, listener))
        });
        let (local_address, listener) = bind_result.map_err(|error| {
            usage!(
                "cannot listen on {address}: {error}; set --listen to a free port on this host, such as 127.0.0.1:9184"
            )
        })?;
        log::info!("the status page is at http://{local_address}/, and metrics are at /metrics");
        if !local_address.ip().is_loopback() {
            log::warn!(
                "the status page has no authentication, and shows keys and error messages to anyone who can reach {local_address}"
            );
        }
        Ok(Self { listener, title, is_loopback: local_address.ip().is_loopback(), is_closing: false.into() })
    }

    /// Serves requests on background threads until `operation` returns.
    pub fn serve<T>(&self, ledger: &Ledger, run_handle: &RunHandle, operation: impl FnOnce() -> T) -> T {
        let client_count = &AtomicUsize::new(0);
        std::thread::scope(|scope| {
            scope.spawn(move || {
                while !self.is_closing.load(SeqCst) {
                    let has_capacity = client_count.load(SeqCst) < MAX_CLIENTS;
                    let Some(Ok((stream, _))) = has_capacity.then(|| self.listener.accept()) else {
                        std::thread::sleep(POLL_INTERVAL);
                        continue;
                    };
                    client_count.fetch_add(1, SeqCst);
                    let spawned = std::thread::Builder::new().spawn_scoped(scope, move || {
                        let _ = self.handle_connection(stream, ledger, run_handle);
                        client_count.fetch_sub(1, SeqCst);
                    });
                    if spawned.is_err() {
                        client_count.fetch_sub(1, SeqCst);
                    }
                }
            });
            // The scope joins the accept thread, so `is_closing` must also be set after a panic.
            let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(operation));
            self.is_closing.store(true, SeqCst);
            result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    fn handle_connection(&self, mut stream: TcpStream, ledger: &Ledger, run_handle: &RunHandle) -> io::Result<()> {
        stream.set_nonblocking(false)?;
        stream.set_read_timeout(Some(POLL_INTERVAL))?;
        stream.set_write_timeout(Some(POLL_INTERVAL))?;
        let accepted_at = Instant::now();
        let mut buffer = vec![0; MAX_REQUEST_BYTES];
        let mut length = 0;
        let mut is_head_request = false;
        let Response { status, content_type, body } = loop {
            length += self.retry_io(accepted_at, || stream.read(&mut buffer[length..]))?;
            let mut headers = [httparse::EMPTY_HEADER; 100];
            let mut request = httparse::Request::new(&mut headers);
            match request.parse(&buffer[..length]) {
                Ok(httparse::Status::Partial) if length < MAX_REQUEST_BYTES => {}
                Ok(httparse::Status::Complete(_)) => {
                    is_head_request = request.method == Some("HEAD");
                    break self.route_request(&request, ledger, run_handle);
                }
                _ => break Response::error("400 Bad Request", "Expected an HTTP/1.1 request without TLS.\n"),
            }
        };
        let headers = format!(
            "HTTP/1.1 {status}\r\nContent-Type: {content_type}\r\nContent-Length: {}\r\nContent-Security-Policy: {CONTENT_SECURITY_POLICY}\r\n\
             X-Content-Type-Options: nosniff\r\nCache-Control: no-store\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n",
            body.len()
        );
        let mut bytes = headers.into_bytes();
        if !is_head_request {
            bytes.extend(body);
        }
        let mut offset = 0;
        while offset < bytes.len() {
            offset += self.retry_io(accepted_at, || stream.write(&bytes[offset..]))?;
        }
        Ok(())
    }

    /// Retries `transfer` until it moves a byte. Fails on disconnection, after `CLIENT_TIMEOUT`, or when the run ends.
    fn retry_io(&self, accepted_at: Instant, mut transfer: impl FnMut() -> io::Result<usize>) -> io::Result<usize> {
        while accepted_at.elapsed() < CLIENT_TIMEOUT && !self.is_closing.load(SeqCst) {
            match transfer() {
                Ok(0) => break,
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                result => return result,
            }
        }
        Err(ErrorKind::ConnectionAborted.into())
    }

    fn route_request(&self, request: &httparse::Request<'_, '_>, ledger: &Ledger, run_handle: &RunHandle) -> Response {
        if !matches!(request.method, Some("GET" | "HEAD")) {
            return Response::error("405 Method Not Allowed", "This server is read-only; use `rowferry tune`.\n");
        }
        let host = request.headers.iter().find(|header| header.name.eq_ignore_ascii_case("host"));
        if self.is_loopback && host.is_some_and(|host| !is_localhost_or_ip(&String::from_utf8_lossy(host.value))) {
            return Response::error("403 Forbidden", "The Host header must be localhost or an IP address.\n");
        }
        let filter = TableFilter::default();
        let load_status = || Status::from_ledger(ledger, &filter, Some(run_handle));
        let mut body = Vec::new();
        let (content_type, result) = match request.path.and_then(|path| path.split('?').next()) {
            Some("/") => {
                let page = StatusPage { title: &self.title, auto_refresh: true };
                ("text/html; charset=utf-8", page.write(ledger, &filter, Some(run_handle), &mut body))
            }
            Some("/live.js") => {
                body.extend_from_slice(include_bytes!("live.js"));
                ("text/javascript", Ok(()))
            }
            Some("/metrics") => (
                "text/plain; version=0.0.4; charset=utf-8",
                load_status().map(|status| body = report::format_metrics(&status).into_bytes()),
            ),
            Some("/status") => ("application/json", load_status().and_then(|status| status.write(true, &mut body))),
            _ => return Response::error("404 Not Found", "The available paths are /, /metrics and /status.\n"),
        };
        match result {
            Ok(()) => Response { status: "200 OK", content_type, body },
            Err(error) => Response::error("500 Internal Server Error", &crate::secret::redact_secrets(&error.message)),
        }
    }
}

/// Prevents DNS rebinding: a web site could resolve its own name to loopback, so that its scripts can read the page.
fn is_localhost_or_ip(host: &str) -> bool {
    let name = host.rsplit_once(':').filter(|(_, port)| !port.ends_with(']')).map_or(host, |(name, _)| name);
    name.eq_ignore_ascii_case("localhost") || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
}
