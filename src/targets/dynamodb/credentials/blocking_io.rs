//! Implements reqsign's asynchronous I/O traits with blocking calls, so that no async runtime is needed.

use std::process::Command;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use bytes::Bytes;
use futures_util::FutureExt;
use parking_lot::Mutex;
use reqsign_core::CommandOutput;
use ureq::http::{Request, Response};
use url::Url;

use crate::error::{Error, fatal, outage};
use crate::http_client::{Client, ConnectionConfig, TransportError};
use crate::subprocess::credential_command;

/// A metadata service is link-local, so it either responds immediately or does not exist.
const METADATA_TIMEOUT: Duration = Duration::from_secs(2);

/// Runs a future whose only I/O is [`BlockingIo`], and which is therefore never pending.
pub fn poll_once<T>(future: impl Future<Output = reqsign_core::Result<T>>) -> reqsign_core::Result<T> {
    future.now_or_never().unwrap_or_else(|| Err(to_reqsign_error("the credential provider did not complete")))
}

fn to_reqsign_error(cause: impl ToString) -> reqsign_core::Error {
    reqsign_core::Error::unexpected(cause.to_string())
}

#[derive(Clone)]
pub struct BlockingIo {
    connection_config: ConnectionConfig,
    sts_endpoint: Option<Url>,
    /// Kept separately, because reqsign replaces or discards the cause of a failure.
    last_error: Arc<Mutex<Option<Error>>>,
}

impl BlockingIo {
    pub fn new(connection_config: ConnectionConfig, sts_endpoint: Option<Url>) -> Self {
        Self { connection_config, sts_endpoint, last_error: Arc::default() }
    }

    pub fn take_last_error(&self) -> Option<Error> {
        self.last_error.lock().take()
    }

    fn record_error(&self, error: Error) -> reqsign_core::Error {
        to_reqsign_error(self.last_error.lock().insert(error))
    }
}

impl fmt::Debug for BlockingIo {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("BlockingIo")
    }
}

impl reqsign_core::FileRead for BlockingIo {
    async fn file_read(&self, path: &str) -> reqsign_core::Result<Vec<u8>> {
        std::fs::read(path).map_err(|io_error| {
            let message = format!("cannot read {path}: {io_error}");
            let error = match io_error.kind() {
                io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => to_reqsign_error(message),
                _ => self.record_error(fatal!("{message}")),
            };
            error.with_source(io_error)
        })
    }
}

impl reqsign_core::Sleep for BlockingIo {
    async fn sleep(&self, duration: Duration) -> reqsign_core::Result<()> {
        std::thread::sleep(duration);
        Ok(())
    }
}

impl reqsign_core::CommandExecute for BlockingIo {
    async fn command_execute(&self, name: &str, arguments: &[&str]) -> reqsign_core::Result<CommandOutput> {
        let stdout =
            credential_command::capture_stdout(Command::new(name).args(arguments), self.connection_config.timeout)
                .map_err(|error| self.record_error(fatal!("the credential_process `{name}` {error}")))?;
        Ok(CommandOutput { status: 0, stdout, stderr: Vec::new() })
    }
}

impl reqsign_core::HttpSend for BlockingIo {
    async fn http_send(&self, request: Request<Bytes>) -> reqsign_core::Result<Response<Bytes>> {
        let (mut parts, body) = request.into_parts();
        let address = Url::parse(&parts.uri.to_string()).map_err(to_reqsign_error)?;
        let address = override_sts_endpoint(address, self.sts_endpoint.as_ref());
        let origin = address.origin().ascii_serialization();
        parts.uri = address.as_str().parse().map_err(to_reqsign_error)?;
        let connection_config = match address.scheme() {
            "http" => ConnectionConfig { timeout: METADATA_TIMEOUT, ca_certificates: None, proxy: None },
            _ => self.connection_config.clone(),
        };
        let body = (parts.method != "GET").then_some(&body[..]);
        let client = Client::new(&connection_config, &address);
        let response = client.send_request(Request::from_parts(parts, body)).map_err(|error| {
            let cause = match error {
                TransportError::Unreachable(cause)
                | TransportError::Permanent(cause)
                | TransportError::ConnectionLost(cause) => cause,
                TransportError::TimedOut => "timed out".to_owned(),
            };
            self.record_error(outage!("{origin}: {cause}")).set_retryable(true)
        })?;
        if matches!(response.status, 429 | 500..) {
            self.record_error(outage!("{origin} returned {}", response.status));
        }
        let mut converted =
            Response::builder().status(response.status).body(response.body.into()).map_err(to_reqsign_error)?;
        *converted.headers_mut() = response.headers;
        Ok(converted)
    }
}

/// reqsign assumes a profile's role at the public STS endpoint, even if the environment configures `sts_endpoint`.
fn override_sts_endpoint(address: Url, sts_endpoint: Option<&Url>) -> Url {
    match sts_endpoint {
        Some(sts_endpoint) if address.domain().is_some_and(|host| host.starts_with("sts.")) => {
            let mut overridden = sts_endpoint.clone();
            overridden.set_query(address.query());
            overridden
        }
        _ => address,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sts_endpoint_overrides_only_sts_addresses() {
        let sts_endpoint = Url::parse("http://127.0.0.1:9").unwrap();
        let rewrite_url = |url| String::from(override_sts_endpoint(Url::parse(url).unwrap(), Some(&sts_endpoint)));
        assert_eq!(
            rewrite_url("https://sts.region.invalid/?Action=AssumeRole"),
            "http://127.0.0.1:9/?Action=AssumeRole"
        );
        assert_eq!(rewrite_url("https://portal.sso.region.invalid/"), "https://portal.sso.region.invalid/");
    }
}
