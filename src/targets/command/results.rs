//! Maps the results that a command returns to record outcomes and a target status.

use std::time::Duration;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::config::command::CommandConfig;
use crate::error::fatal;
use crate::record::{Batch, Cause, RecordError, ValueRef, ValueType, json};
use crate::subprocess;
use crate::targets::json_record::{RowRedactor, is_valid_remote_id};
use crate::targets::outcome::Outcome;
use crate::targets::{BatchResponse, RecordOutcome, TargetStatus};

pub struct ResultParser<'a> {
    pub config: &'a CommandConfig,
    pub redactor: &'a RowRedactor,
    pub batch: &'a Batch,
}

/// The field names are part of the subprocess protocol.
#[derive(Deserialize)]
struct CommandResult<'a> {
    outcome: Option<Outcome>,
    found: Option<bool>,
    #[serde(borrow)]
    remote_id: Option<&'a RawValue>,
    message: Option<String>,
    /// In seconds. Indicates that the service is overloaded or unavailable, regardless of the record.
    retry_after: Option<f64>,
}

impl ResultParser<'_> {
    pub fn parse_send_results(&self, results: &[Box<RawValue>]) -> BatchResponse {
        let on_invalid_result = |message| RecordOutcome::InDoubt(RecordError::new(Cause::InvalidResponse, message));
        let mut response = self.parse_results(results, on_invalid_result, |result, row_index| {
            let create_error = |cause| self.create_record_error(cause, result, row_index);
            let record_outcome = match result.outcome.ok_or("has no `outcome`")? {
                Outcome::Done => RecordOutcome::Stored,
                Outcome::Duplicate => RecordOutcome::Duplicate(create_error(Cause::Conflict)),
                Outcome::Reject | Outcome::TooLarge => RecordOutcome::Rejected(create_error(Cause::Rejected)),
                Outcome::Retry if result.retry_after.is_none() => {
                    RecordOutcome::RetryRequested(create_error(Cause::Rejected))
                }
                Outcome::Doubt => RecordOutcome::InDoubt(create_error(Cause::InDoubt)),
                Outcome::Retry | Outcome::Stop => {
                    return Ok((RecordOutcome::NotSent, self.classify_service_error(result, row_index)));
                }
            };
            Ok((record_outcome, TargetStatus::Healthy))
        });
        // An error that affects every record of a request is more likely caused by the service than by the records.
        let affects_all_records = response.all_outcomes_match(|outcome| matches!(outcome, RecordOutcome::InDoubt(_)))
            || response.all_outcomes_match(|outcome| matches!(outcome, RecordOutcome::RetryRequested(_)));
        if affects_all_records
            && matches!(response.target_status, TargetStatus::Healthy)
            && let Some(group) = response.groups.first()
            && let RecordOutcome::InDoubt(error) | RecordOutcome::RetryRequested(error) = &group.outcome
        {
            response.target_status = TargetStatus::ServerError(self.format_error(error));
        }
        response
    }

    pub fn parse_lookup_results(&self, results: &[Box<RawValue>]) -> BatchResponse {
        let on_invalid_result = |_| RecordOutcome::NotSent;
        self.parse_results(results, on_invalid_result, |result, row_index| match (result.found, result.outcome) {
            (_, Some(Outcome::Retry | Outcome::Doubt | Outcome::Stop)) => {
                Ok((RecordOutcome::NotSent, self.classify_service_error(result, row_index)))
            }
            (Some(true), _) => Ok((RecordOutcome::Same, TargetStatus::Healthy)),
            (Some(false), _) => Ok((RecordOutcome::Absent, TargetStatus::Healthy)),
            (None, _) => Err("has no `found`, which a lookup result requires"),
        })
    }

    fn parse_results(
        &self,
        raw_results: &[Box<RawValue>],
        on_invalid_result: impl Fn(String) -> RecordOutcome,
        classify_result: impl Fn(&CommandResult<'_>, u32) -> Result<(RecordOutcome, TargetStatus), &'static str>,
    ) -> BatchResponse {
        let mut response = BatchResponse::default();
        for (raw_result, &row_index) in raw_results.iter().zip(&self.batch.row_indices) {
            let parsed = deserialize_result(raw_result).and_then(|result| {
                let (outcome, status) = classify_result(&result, row_index)?;
                let needs_id = self.config.remote_ids && matches!(outcome, RecordOutcome::Stored | RecordOutcome::Same);
                let remote_id = if needs_id { Some(parse_remote_id(&result)?) } else { None };
                Ok((outcome, status, remote_id))
            });
            match parsed {
                Ok((outcome, status, remote_id)) => {
                    response.add_outcome(row_index, outcome, remote_id.as_deref());
                    response.escalate_status(status);
                }
                Err(error) => {
                    let redact_secrets = |text: String| self.redact_secrets(&text, row_index);
                    let excerpt = subprocess::format_excerpt(raw_result.get().as_bytes(), &redact_secrets);
                    let message = format!("a result of `{}` {error}: {excerpt}", self.config.program);
                    response.add_outcome(row_index, on_invalid_result(message.clone()), None);
                    response.escalate_status(TargetStatus::InvalidResponse(message));
                }
            }
        }
        response
    }

    /// For a result that describes the service and not the record.
    fn classify_service_error(&self, result: &CommandResult<'_>, row_index: u32) -> TargetStatus {
        let message = self.format_error(&self.create_record_error(Cause::ServerError, result, row_index));
        if result.outcome == Some(Outcome::Stop) {
            return TargetStatus::Fatal(fatal!("{message}; its `outcome` is `stop`, so fix the cause and run again"));
        }
        match result.retry_after {
            Some(seconds) => {
                let retry_delay = Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX);
                TargetStatus::Throttled(message, Some(retry_delay))
            }
            None => TargetStatus::ServerError(message),
        }
    }

    fn create_record_error(&self, cause: Cause, result: &CommandResult<'_>, row_index: u32) -> RecordError {
        let message = result.message.as_deref().unwrap_or("no message");
        RecordError::new(cause, self.redact_secrets(message, row_index))
    }

    fn format_error(&self, error: &RecordError) -> String {
        format!("`{}` reported: {}", self.config.program, error.message)
    }

    fn redact_secrets(&self, text: &str, row_index: u32) -> String {
        self.redactor.redact_secrets(text, &self.batch.chunk, &[row_index])
    }
}

fn deserialize_result(raw_result: &RawValue) -> Result<CommandResult<'_>, &'static str> {
    match serde_json::from_str(raw_result.get()) {
        // serde also deserializes a struct from an array.
        Ok(result) if raw_result.get().starts_with('{') => Ok(result),
        _ => Err("has an unknown `outcome`, or a member of the wrong type"),
    }
}

fn parse_remote_id(result: &CommandResult<'_>) -> Result<String, &'static str> {
    let id =
        result.remote_id.and_then(|id| json::parse_scalar(ValueRef::new(ValueType::Json, id.get().as_bytes())).ok());
    let id = id
        .filter(|id| matches!(id.value_type, ValueType::Text | ValueType::Integer))
        .and_then(|id| id.as_value_ref().parse::<String>());
    id.filter(|id| is_valid_remote_id(id)).ok_or("has no `remote_id` of 1 to 255 characters")
}
