//! Sends signed requests to DynamoDB. All of its error responses are classified here.

use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::http::{HeaderValue, Method, Request, Uri, header, request};
use url::Url;

use super::credentials::Signer;
use crate::cancellation::CancellationToken;
use crate::config::dynamodb::DynamoDbConfig;
use crate::error::{Error, Result, fatal, outage};
use crate::http_client::{Client, ConnectionConfig, Response, TransportError};
use crate::record::{Cause, RecordError};
use crate::retry::OutageTracker;
use crate::targets::{RecordOutcome, TargetStatus};

/// Shared by all clients.
pub struct ClientConfig {
    pub endpoint: Url,
    uri: Uri,
    connection_config: ConnectionConfig,
    signer: Signer,
}

/// Owns one keep-alive connection.
pub struct DynamoDbClient<'a> {
    config: &'a ClientConfig,
    http_client: Client,
}

pub enum DynamoDbError {
    ConditionFailed,
    /// The request's content was rejected, and nothing was written.
    InvalidRequest(RecordError),
    Throttled(String),
    Unreachable(String),
    /// The request may have taken effect.
    InDoubt(RecordError),
    /// The request may have taken effect, and the response is not in DynamoDB's format.
    InvalidResponse(String),
    Fatal(Error),
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ErrorResponse {
    #[serde(rename = "__type")]
    error_type: String,
    #[serde(alias = "Message")]
    message: Option<String>,
}

impl ClientConfig {
    pub fn new(config: &DynamoDbConfig) -> Self {
        let connection_config = ConnectionConfig {
            timeout: config.timeout,
            ca_certificates: config.ca_certificates.clone(),
            proxy: config.proxy.clone(),
        };
        Self {
            endpoint: config.endpoint.clone(),
            uri: config.endpoint.as_str().parse().unwrap_or_default(),
            signer: Signer::new(config, &connection_config),
            connection_config,
        }
    }

    pub fn create_client(&self) -> DynamoDbClient<'_> {
        DynamoDbClient { config: self, http_client: Client::new(&self.connection_config, &self.endpoint) }
    }

    fn format_service_name(&self) -> String {
        format!("DynamoDB at {}", self.endpoint.origin().ascii_serialization())
    }
}

impl DynamoDbClient<'_> {
    /// Retries once if the credentials have expired and new ones are available.
    pub fn send_request<T: DeserializeOwned>(
        &self,
        operation: &str,
        table_name: &str,
        body: &[u8],
    ) -> Result<T, DynamoDbError> {
        let signer = &self.config.signer;
        let mut is_retry = false;
        loop {
            let mut parts = self.build_request_parts(operation);
            let credentials = signer.sign_request(&mut parts, body)?;
            // `x-amz-crc32` covers the compressed bytes, which the HTTP client discards when it decompresses them.
            parts.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
            let response = self
                .http_client
                .send_request(Request::from_parts(parts, Some(body)))
                .map_err(|error| self.classify_transport_error(error))?;
            if response.status == 200 {
                return self.parse_response(operation, &response);
            }
            let error: ErrorResponse = serde_json::from_slice(&response.body).unwrap_or_default();
            // Credentials in a file have no expiry time, and the file may have been updated.
            if is_retry || !error.error_type.contains("ExpiredToken") || !signer.replace_expired(&credentials)? {
                return Err(self.classify_error_response(operation, table_name, response.status, &error));
            }
            is_retry = true;
        }
    }

    /// Repeats a read-only request for up to `max_outage`, while it or `convert_response` fails with a transient error.
    pub fn read_with_retries<T: DeserializeOwned, U>(
        &self,
        operation: &str,
        table_name: &str,
        body: &serde_json::Value,
        max_outage: Duration,
        cancellation: &CancellationToken,
        convert_response: impl Fn(T) -> Result<U>,
    ) -> Result<U> {
        let body = body.to_string();
        OutageTracker::new(max_outage).retry_during_outage(cancellation, || {
            match self.send_request(operation, table_name, body.as_bytes()) {
                Ok(response) => convert_response(response),
                Err(DynamoDbError::Throttled(message) | DynamoDbError::Unreachable(message)) => {
                    Err(outage!("{message}"))
                }
                Err(DynamoDbError::InDoubt(error)) => Err(outage!("{}", error.message)),
                Err(DynamoDbError::InvalidRequest(error)) => {
                    Err(fatal!("{operation} on `{table_name}` was rejected: {}", error.message))
                }
                Err(DynamoDbError::InvalidResponse(message)) => Err(fatal!("{message}; check `endpoint`")),
                Err(DynamoDbError::ConditionFailed) => {
                    Err(fatal!("{operation} on `{table_name}` returned an unexpected ConditionalCheckFailedException"))
                }
                Err(DynamoDbError::Fatal(error)) => Err(error),
            }
        })
    }

    fn build_request_parts(&self, operation: &str) -> request::Parts {
        let (mut parts, ()) = Request::new(()).into_parts();
        parts.method = Method::POST;
        parts.uri = self.config.uri.clone();
        parts.headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/x-amz-json-1.0"));
        if let Ok(value) = HeaderValue::try_from(["DynamoDB_20120810.", operation].concat()) {
            parts.headers.insert(header::HeaderName::from_static("x-amz-target"), value);
        }
        parts
    }

    fn parse_response<T: DeserializeOwned>(&self, operation: &str, response: &Response) -> Result<T, DynamoDbError> {
        let expected_checksum =
            response.headers.get("x-amz-crc32").and_then(|value| value.to_str().ok()?.parse::<u32>().ok());
        if expected_checksum.is_some_and(|checksum| checksum != crc32fast::hash(&response.body)) {
            let message = format!("the response from {} failed its CRC32 check", self.config.format_service_name());
            return Err(DynamoDbError::InDoubt(RecordError::new(Cause::InvalidResponse, message)));
        }
        // serde's error message is discarded, since it may quote an item.
        serde_json::from_slice(&response.body).map_err(|_| self.create_invalid_response_error(operation))
    }

    pub fn create_invalid_response_error(&self, operation: &str) -> DynamoDbError {
        let service_name = self.config.format_service_name();
        DynamoDbError::InvalidResponse(format!("{service_name} returned an invalid response to {operation}"))
    }

    fn classify_transport_error(&self, error: TransportError) -> DynamoDbError {
        let service_name = self.config.format_service_name();
        match error {
            TransportError::Unreachable(cause) => {
                DynamoDbError::Unreachable(format!("{service_name} cannot be reached: {cause}"))
            }
            TransportError::Permanent(cause) => DynamoDbError::Fatal(fatal!("{service_name}: {cause}")),
            TransportError::TimedOut => DynamoDbError::InDoubt(RecordError::new(
                Cause::Timeout,
                format!("{service_name} did not respond within `timeout`"),
            )),
            TransportError::ConnectionLost(cause) => DynamoDbError::InDoubt(RecordError::new(
                Cause::ConnectionLost,
                format!("{service_name} did not respond: {cause}"),
            )),
        }
    }

    fn classify_error_response(
        &self,
        operation: &str,
        table_name: &str,
        status_code: u16,
        response: &ErrorResponse,
    ) -> DynamoDbError {
        let error_type = response.error_type.rsplit('#').next().unwrap_or_default();
        let message = response.message.as_deref().unwrap_or_default();
        let create_error = || {
            let service_name = self.config.format_service_name();
            let description =
                format!("{operation} on `{table_name}`: {service_name} returned {status_code} {error_type} {message}");
            RecordError::new(Cause::ServerError, description.trim_end())
        };
        let create_fatal_error = |hint: &str| DynamoDbError::Fatal(fatal!("{}; {hint}", create_error().message));
        match (error_type, status_code) {
            ("ConditionalCheckFailedException", _) => DynamoDbError::ConditionFailed,
            ("ValidationException" | "SerializationException", _) | (_, 413) => {
                let cause = if status_code == 413 || message.contains("Item size") {
                    Cause::TooLarge
                } else if message.contains("Nesting") {
                    Cause::TooDeep
                } else {
                    Cause::Rejected
                };
                let message = if message.is_empty() { create_error().message } else { message.to_owned() };
                DynamoDbError::InvalidRequest(RecordError::new(cause, message))
            }
            ("ItemCollectionSizeLimitExceededException", _) => {
                DynamoDbError::InvalidRequest(RecordError::new(Cause::CollectionFull, message))
            }
            (
                "ProvisionedThroughputExceededException"
                | "ThrottlingException"
                | "RequestLimitExceeded"
                | "LimitExceededException"
                | "TransactionConflictException"
                | "ReplicatedWriteConflictException",
                _,
            )
            | (_, 429) => DynamoDbError::Throttled(create_error().message),
            (_, 408 | 500..) => DynamoDbError::InDoubt(create_error()),
            ("ResourceNotFoundException", _) => create_fatal_error("create the table, or check `to` and `region`"),
            ("AccessDeniedException", _) => {
                create_fatal_error(&format!("allow dynamodb:{operation} on the table, and run again"))
            }
            ("InvalidSignatureException", _) => {
                create_fatal_error("check the secret key, `region` and this machine's clock")
            }
            ("", _) => create_fatal_error("check `endpoint`"),
            _ => create_fatal_error("check the AWS credentials, and run again"),
        }
    }
}

impl From<Error> for DynamoDbError {
    fn from(error: Error) -> Self {
        if error.is_outage() { Self::Unreachable(error.message) } else { Self::Fatal(error) }
    }
}

impl DynamoDbError {
    /// Returns the outcome for the records of a failed write, and the target's status.
    pub fn into_write_outcome(self) -> (RecordOutcome, TargetStatus) {
        match self {
            Self::ConditionFailed => (
                RecordOutcome::Duplicate(RecordError::new(Cause::Conflict, "an item with this key already exists")),
                TargetStatus::Healthy,
            ),
            Self::InvalidRequest(error) => (RecordOutcome::BatchRejected(error), TargetStatus::Healthy),
            Self::Throttled(message) => (RecordOutcome::NotSent, TargetStatus::Throttled(message, None)),
            Self::Unreachable(message) => (RecordOutcome::NotSent, TargetStatus::Unreachable(message)),
            Self::InDoubt(error) => (RecordOutcome::InDoubt(error.clone()), TargetStatus::ServerError(error.message)),
            Self::InvalidResponse(message) => (
                RecordOutcome::InDoubt(RecordError::new(Cause::InvalidResponse, &message)),
                TargetStatus::InvalidResponse(message),
            ),
            Self::Fatal(error) => (RecordOutcome::NotSent, TargetStatus::Fatal(error)),
        }
    }

    /// A failed read affects only the target's status, not the state of a record.
    pub fn into_read_status(self) -> TargetStatus {
        if let Self::InvalidRequest(error) = self {
            return TargetStatus::Fatal(fatal!("a read was rejected: {}; check the table's key schema", error.message));
        }
        let (_, status) = self.into_write_outcome();
        status
    }
}
