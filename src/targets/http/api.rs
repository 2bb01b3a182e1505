//! The state of the API that all sessions share, and the sending of one request with the current token.

use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use ureq::http;

use super::token::TokenProvider;
use crate::config::http::HttpConfig;
use crate::error::fatal;
use crate::http_client::{Client, ConnectionConfig, Response, TransportError};
use crate::record::{Cause, RecordError};
use crate::targets::{RecordOutcome, TargetStatus};

/// Twice the time for which the job's advisory lock is assumed to be held without a renewal.
const MAX_PREPARATION_TIME: Duration = Duration::from_secs(4);

pub struct Api {
    pub config: HttpConfig,
    pub connection_config: ConnectionConfig,
    pub token_provider: Option<TokenProvider>,
    /// A lookup has found a record of any table in this run.
    pub has_found_record: AtomicBool,
    /// A record has been acknowledged with a JSON object or array in this run.
    pub has_json_success: AtomicBool,
}

pub enum RequestError {
    /// The request had no effect: it was not sent, or its token was rejected and can be renewed.
    NotProcessed(TargetStatus),
    Transport(TransportError),
}

impl Api {
    pub fn new(config: &HttpConfig) -> Self {
        let connection_config = ConnectionConfig {
            timeout: config.timeout,
            ca_certificates: config.ca_certificates.clone(),
            proxy: config.proxy.clone(),
        };
        Self {
            config: config.clone(),
            token_provider: config.auth.as_ref().map(|auth| TokenProvider::new(auth, &connection_config)),
            connection_config,
            has_found_record: AtomicBool::new(false),
            has_json_success: AtomicBool::new(false),
        }
    }

    /// Sends `request` with the current token. `permitted_at` is when the engine allowed a write; a lookup has none.
    pub fn send_request(
        &self,
        client: &Client,
        mut request: http::Request<Option<&[u8]>>,
        permitted_at: Option<Instant>,
    ) -> Result<Response, RequestError> {
        let token = match self.token_provider.as_ref().map(TokenProvider::get_token).transpose() {
            Ok(token) => token,
            Err(error) if error.is_outage() => {
                return Err(RequestError::NotProcessed(TargetStatus::Unreachable(error.message)));
            }
            Err(error) => return Err(RequestError::NotProcessed(TargetStatus::Fatal(error))),
        };
        // The process was suspended, or waited for a token, so the job's lock must be checked again.
        if permitted_at.is_some_and(|instant| instant.elapsed() > MAX_PREPARATION_TIME) {
            return Err(RequestError::NotProcessed(TargetStatus::NoRequest));
        }
        if let Some(token) = &token {
            request.headers_mut().insert(token.header_name.clone(), token.header_value.clone());
        }
        let response = client.send_request(request).map_err(RequestError::Transport)?;
        if let Some(token) = &token {
            if response.status != 401 {
                token.mark_accepted();
            } else if token.try_invalidate() {
                return Err(RequestError::NotProcessed(TargetStatus::NoRequest));
            }
        }
        Ok(response)
    }

    /// Returns the outcome for the records of a failed write, and the target's status.
    pub fn classify_write_error(&self, error: RequestError) -> (RecordOutcome, TargetStatus) {
        let address = &self.config.request.address;
        let in_doubt = |cause, message: String| {
            (RecordOutcome::InDoubt(RecordError::new(cause, &message)), TargetStatus::ServerError(message))
        };
        match error {
            RequestError::NotProcessed(status) => (RecordOutcome::NotSent, status),
            RequestError::Transport(TransportError::TimedOut) => {
                in_doubt(Cause::Timeout, format!("the API at {address} did not respond within `timeout`"))
            }
            RequestError::Transport(TransportError::ConnectionLost(cause)) => {
                in_doubt(Cause::ConnectionLost, format!("the API at {address} did not respond: {cause}"))
            }
            RequestError::Transport(TransportError::Unreachable(cause)) => (
                RecordOutcome::NotSent,
                TargetStatus::Unreachable(format!("the API at {address} cannot be reached: {cause}")),
            ),
            RequestError::Transport(TransportError::Permanent(cause)) => {
                (RecordOutcome::NotSent, TargetStatus::Fatal(fatal!("the API at {address}: {cause}")))
            }
        }
    }
}
