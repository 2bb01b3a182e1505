//! Maps the HTTP response to a write to one outcome for each record.
//!
//! A 2xx status alone is not proof of delivery: a record whose result cannot be matched or parsed is in doubt.

use std::sync::atomic::Ordering;

use super::api::Api;
use super::excerpt::decode_excerpt;
use super::matcher::ResultMatcher;
use super::route::Route;
use super::variables::{ResponseVariables, evaluate_remote_id, uses_response_body};
use super::{response_form, status};
use crate::config::http::{HttpConfig, MatchStrategy};
use crate::error::fatal;
use crate::expr::{Scope, Template, Variable};
use crate::http_client::Response;
use crate::record::{Batch, Cause, RecordError, ValueRef, ValueType, json};
use crate::targets::json_record::get_item;
use crate::targets::outcome::Outcome;
use crate::targets::{BatchResponse, RecordOutcome, TargetStatus};
use crate::transform::Transformer;

pub struct ResponseParser<'a> {
    api: &'a Api,
    config: &'a HttpConfig,
    route: &'a Route,
    transformer: &'a Transformer,
    batch: &'a Batch,
    response: &'a Response,
    /// The `outcome` setting has evaluated to `done` for a result of this response.
    has_explicit_done: std::cell::Cell<bool>,
}

#[derive(Clone, Copy)]
struct Classification {
    outcome: Outcome,
    /// The status of the response or of the result. It determines the cause code of an error.
    status_code: Option<u16>,
}

impl<'a> ResponseParser<'a> {
    pub fn new(
        api: &'a Api,
        route: &'a Route,
        transformer: &'a Transformer,
        batch: &'a Batch,
        response: &'a Response,
    ) -> Self {
        Self { api, config: &api.config, route, transformer, batch, response, has_explicit_done: false.into() }
    }

    pub fn parse_response(&self) -> BatchResponse {
        let variables = ResponseVariables::new(self.response, self.route.uses_response_headers);
        let scope = variables.extend_scope(Scope::default());
        let mut batch_response = match self.detect_error_body(&variables, &scope) {
            Some(error) if self.has_lookup() => {
                let error = RecordError::new(Cause::InvalidResponse, self.format_invalid_response(error));
                BatchResponse::with_uniform_outcome(self.batch, RecordOutcome::Accepted(error), TargetStatus::Healthy)
            }
            Some(error) => self.mark_all_in_doubt(error),
            None => self.parse_body(&variables, &scope).unwrap_or_else(|error| self.mark_all_in_doubt(&error)),
        };
        // A plain-text id may happen to be a JSON number, so only objects and arrays count.
        if !self.api.has_json_success.load(Ordering::Relaxed)
            && variables.is_object_or_array()
            && batch_response.any_outcome_matches(|outcome| *outcome == RecordOutcome::Stored)
        {
            self.api.has_json_success.store(true, Ordering::Relaxed);
        }
        if self.response.status == 202 {
            self.require_confirmation(&mut batch_response, self.evaluate_outcome(&scope) == Some(Outcome::Done));
        }
        if self.has_lookup() {
            batch_response.form_hash = response_form::hash_acknowledgement(self.response, &variables);
        }
        batch_response
    }

    fn has_lookup(&self) -> bool {
        self.config.lookup.is_some()
    }

    /// Returns why the body of a 2xx response suggests a failure, unless the job file classifies the response.
    fn detect_error_body(&self, variables: &ResponseVariables<'_>, scope: &Scope<'_>) -> Option<&'static str> {
        if !(200..300).contains(&self.response.status) {
            return None;
        }
        if !response_form::is_html(self.response) {
            return self.find_error_indicator(variables).filter(|_| self.is_success_implicit(scope));
        }
        let is_classified = match self.evaluate_outcome(scope) {
            // An expression over the body's members finds none in HTML, and may treat that as success.
            Some(Outcome::Done) => {
                !self.has_lookup() && !self.config.response.outcome.as_ref().is_some_and(uses_response_body)
            }
            outcome => outcome.is_some(),
        };
        (!is_classified).then_some("it is an HTML page")
    }

    fn find_error_indicator(&self, variables: &ResponseVariables<'_>) -> Option<&'static str> {
        if !variables.is_json() {
            let is_unexpected =
                self.api.has_json_success.load(Ordering::Relaxed) && !self.response.body.trim_ascii().is_empty();
            return is_unexpected.then_some("it is not JSON, unlike earlier successes; set `outcome` to interpret it");
        }
        let sent_record = match self.batch.row_indices[..] {
            [row_index] => Some(get_item(&self.batch.chunk, row_index)),
            _ => None,
        };
        response_form::has_error_member(variables, sent_record)
            .then_some("it reports an error; set `outcome` to interpret it")
    }

    /// Whether the records of a 2xx response would be done by default, with no result, `outcome` or `status` deciding.
    fn is_success_implicit(&self, scope: &Scope<'_>) -> bool {
        let response_config = &self.config.response;
        let outcome = self.evaluate_outcome(scope);
        let Some(results) = &response_config.results else {
            return outcome.is_none() && response_config.status.is_none();
        };
        // An `outcome` that uses `result` describes one result, not the whole response.
        let describes_response =
            response_config.outcome.as_ref().is_some_and(|template| !template.uses_variable(Variable::Result));
        if !response_config.lists_only_failures || (describes_response && outcome == Some(Outcome::Done)) {
            return false;
        }
        match results.evaluate(scope) {
            Ok(list) if list.value_type == ValueType::Null => !matches!(outcome, Some(Outcome::Retry | Outcome::Stop)),
            Ok(list) => {
                json::is_array(list.as_value_ref())
                    && json::parse_elements(list.as_value_ref()).is_ok_and(|list| list.is_empty())
            }
            Err(_) => false,
        }
    }

    /// Ignores evaluation errors.
    fn evaluate_outcome(&self, scope: &Scope<'_>) -> Option<Outcome> {
        try_evaluate_outcome(self.config.response.outcome.as_ref()?, scope).ok().flatten()
    }

    /// A 202 does not guarantee storage, so its successes need the lookup, or an `outcome` of `done`.
    fn require_confirmation(&self, batch_response: &mut BatchResponse, is_accepted_by_outcome: bool) {
        let has_lookup = self.has_lookup();
        if has_lookup && matches!(batch_response.target_status, TargetStatus::InvalidResponse(_)) {
            // A 202 response may legitimately lack the results and the remote ids.
            batch_response.target_status = TargetStatus::Healthy;
        } else if !has_lookup && (is_accepted_by_outcome || self.has_explicit_done.get()) {
            return;
        }
        let mut target_status = TargetStatus::Healthy;
        for group in &mut batch_response.groups {
            if group.outcome == RecordOutcome::Stored
                || (has_lookup && matches!(group.outcome, RecordOutcome::InDoubt(_)))
            {
                (group.outcome, target_status) = self.classify_unconfirmed_202();
            }
        }
        batch_response.escalate_status(target_status);
    }

    fn is_unconfirmed_202(&self, classification: Classification) -> bool {
        classification.status_code == Some(202) && (self.has_lookup() || !self.has_explicit_done.get())
    }

    fn classify_unconfirmed_202(&self) -> (RecordOutcome, TargetStatus) {
        let record_error =
            RecordError::new(Cause::Http(202), "the API returned 202 Accepted, which does not confirm storage");
        if self.has_lookup() {
            return (RecordOutcome::Accepted(record_error), TargetStatus::Healthy);
        }
        let error = fatal!(
            "the API at {} returned 202 Accepted, so it may still fail to store the records. Add a [target.lookup] to \
             confirm them; or, if a 202 from this API guarantees storage, set \
             `outcome = \"{{{{ 'done' if status == 202 }}}}\"` under [target.reply]",
            self.config.request.address
        );
        (RecordOutcome::InDoubt(record_error), TargetStatus::Fatal(error))
    }

    /// The error describes why the response is invalid.
    fn parse_body(&self, variables: &ResponseVariables<'_>, scope: &Scope<'_>) -> Result<BatchResponse, String> {
        let response_config = &self.config.response;
        let is_per_record_url = self.route.request_template.has_variable_url();
        let status_outcome =
            Outcome::from_response_status(self.response.status, &self.response.headers, is_per_record_url);
        let is_success = status_outcome == Outcome::Done;
        let may_have_results = matches!(status_outcome, Outcome::Done | Outcome::Reject | Outcome::Duplicate);
        let results = response_config.results.as_ref().filter(|_| may_have_results).map(|list| list.evaluate(scope));
        match results {
            Some(Ok(results)) if json::is_array(results.as_value_ref()) => {
                let results = json::parse_elements(results.as_value_ref())?;
                self.parse_record_results(&results, scope, status_outcome).or_else(|error| {
                    let mut batch_response = self.mark_all_in_doubt(&error);
                    batch_response.escalate_status(self.find_stop_result(&results, *scope));
                    Ok(batch_response)
                })
            }
            // Only an explicit null is an empty list. A missing member may be a misspelled one.
            Some(Ok(results))
                if results.value_type == ValueType::Null
                    && response_config.lists_only_failures
                    && is_success
                    && variables.is_json() =>
            {
                self.parse_batch_result(scope, status_outcome, true)
            }
            Some(_) if is_success => {
                let batch_response = self.parse_batch_result(scope, Outcome::Doubt, variables.is_json())?;
                match batch_response.target_status {
                    TargetStatus::ServerError(_) if response_config.lists_only_failures => {
                        Err("`results` is not a list (if the API omits an empty list, add `| default([])`)".into())
                    }
                    TargetStatus::ServerError(_) => Err("`results` is not a list".into()),
                    _ => Ok(batch_response),
                }
            }
            _ => self.parse_batch_result(scope, status_outcome, variables.is_json()),
        }
    }

    /// A result whose `outcome` is `stop` stops the run even if it matches no record.
    fn find_stop_result<'s>(&self, results: &[ValueRef<'s>], mut scope: Scope<'s>) -> TargetStatus {
        scope.result_members = None;
        let classification = Classification { outcome: Outcome::Stop, status_code: None };
        for &result in results {
            let scope = scope.with_variable(Variable::Result, result);
            if self.evaluate_outcome(&scope) == Some(Outcome::Stop) {
                let error = self.create_record_error(classification, &scope, &self.batch.row_indices, result.bytes);
                return create_stop_status(&error);
            }
        }
        TargetStatus::Healthy
    }

    /// Assigns the same outcome to all records. `status_outcome` is the default for the HTTP status.
    fn parse_batch_result(
        &self,
        scope: &Scope<'_>,
        status_outcome: Outcome,
        is_json: bool,
    ) -> Result<BatchResponse, String> {
        let status_code = self.response.status;
        let is_single_record = self.batch.len() == 1;
        let classification = self.classify_response(scope, status_outcome, is_json)?;
        let create_error =
            || self.create_record_error(classification, scope, &self.batch.row_indices, &self.response.body);
        let format_error =
            || format!("the API at {} returned {status_code}: {}", self.config.request.address, create_error().message);
        let (record_outcome, target_status) = match classification.outcome {
            Outcome::Done if self.is_unconfirmed_202(classification) => self.classify_unconfirmed_202(),
            Outcome::Done => {
                let remote_id = self.evaluate_remote_id(scope)?;
                let mut batch_response = BatchResponse::default();
                for &row_index in &self.batch.row_indices {
                    batch_response.add_outcome(row_index, RecordOutcome::Stored, remote_id.as_deref());
                }
                return Ok(batch_response);
            }
            Outcome::Duplicate if is_single_record => (RecordOutcome::Duplicate(create_error()), TargetStatus::Healthy),
            Outcome::Reject if is_single_record => (RecordOutcome::Rejected(create_error()), TargetStatus::Healthy),
            Outcome::Duplicate | Outcome::Reject => {
                (RecordOutcome::BatchRejected(create_error()), TargetStatus::Healthy)
            }
            Outcome::TooLarge => (RecordOutcome::TooLarge(create_error()), TargetStatus::Healthy),
            Outcome::Retry => (RecordOutcome::NotSent, self.create_throttled_status(format_error())),
            Outcome::Doubt if matches!(status_code, 429 | 503) => {
                (RecordOutcome::InDoubt(create_error()), self.create_throttled_status(format_error()))
            }
            Outcome::Doubt => (RecordOutcome::InDoubt(create_error()), TargetStatus::ServerError(format_error())),
            // A 303 follows a POST that created a resource, but a gateway also uses it to redirect to a login page.
            Outcome::Stop if status_code == 303 && self.has_lookup() => {
                (RecordOutcome::Accepted(create_error()), TargetStatus::Healthy)
            }
            Outcome::Stop => {
                let record_outcome = if self.may_be_stored(status_outcome) {
                    RecordOutcome::InDoubt(create_error())
                } else {
                    RecordOutcome::NotSent
                };
                (
                    record_outcome,
                    TargetStatus::Fatal(fatal!("{}; {}", format_error(), status::get_error_hint(status_code))),
                )
            }
        };
        Ok(BatchResponse::with_uniform_outcome(self.batch, record_outcome, target_status))
    }

    fn classify_response(
        &self,
        scope: &Scope<'_>,
        status_outcome: Outcome,
        is_json: bool,
    ) -> Result<Classification, String> {
        let expects_results = self.config.response.results.is_some();
        if status_outcome == Outcome::Done && !expects_results {
            return self.classify_result(scope, Outcome::Done);
        }
        // The `outcome` expression is written for results, and may misclassify an error page.
        let status_code = self.response.status;
        let is_record_error = (400..500).contains(&status_code) && !matches!(status_code, 401 | 408 | 429);
        let is_body_a_result =
            !expects_results || (self.batch.len() == 1 && !matches!(status_outcome, Outcome::Doubt | Outcome::Done));
        let is_applicable = |outcome: &Outcome| match outcome {
            Outcome::Done => is_record_error && is_body_a_result,
            Outcome::Reject | Outcome::Duplicate => {
                (is_record_error || (status_code == 500 && is_body_a_result)) && is_json
            }
            _ => true,
        };
        let outcome = self.evaluate_outcome(scope).filter(is_applicable).unwrap_or(status_outcome);
        Ok(Classification { outcome, status_code: Some(status_code) })
    }

    /// Whether the API may have stored the records of a response that stops the run.
    fn may_be_stored(&self, status_outcome: Outcome) -> bool {
        match self.response.status {
            200..=299 | 302 | 303 => true,
            // Other redirects mean that the request was not processed, but a lookup can cheaply confirm that.
            300..=399 => self.has_lookup(),
            status_code => {
                Outcome::from_result_status(status_code) == Outcome::Doubt
                    && !matches!(status_outcome, Outcome::Stop | Outcome::Retry)
            }
        }
    }

    /// Derives each record's outcome from its own element of `results`.
    fn parse_record_results<'s>(
        &self,
        results: &[ValueRef<'s>],
        scope: &Scope<'s>,
        status_outcome: Outcome,
    ) -> Result<BatchResponse, String> {
        let response_config = &self.config.response;
        let record_count = self.batch.len();
        let is_success = status_outcome == Outcome::Done;
        let has_wrong_count =
            matches!(response_config.match_strategy, MatchStrategy::Position) && results.len() != record_count;
        if !is_success && (results.is_empty() || has_wrong_count) {
            return self.parse_batch_result(scope, status_outcome, true);
        }
        if has_wrong_count && !(response_config.lists_only_failures && results.is_empty()) {
            return Err(format!("the length of `results` is {}, expected {record_count}", results.len()));
        }

        let mut batch_response = BatchResponse::default();
        let mut matcher = ResultMatcher::new(response_config, self.route, self.transformer, self.batch);
        let mut members = Vec::new();
        for (result_index, &result) in results.iter().enumerate() {
            members.clear();
            if json::is_object(result) {
                json::for_each_member(result, |name, value| members.push((name, value)))?;
            }
            let mut scope = scope.with_variable(Variable::Result, result);
            scope.result_members = Some(&members);
            if let Some(row_index) = matcher.match_result(result_index, &scope)? {
                self.add_record_result(row_index, result, &scope, is_success, &mut batch_response);
            }
        }
        self.add_unlisted_records(&matcher.list_unmatched_records(), is_success, &mut batch_response);

        let is_fatal = matches!(batch_response.target_status, TargetStatus::Fatal(_));
        if !is_fatal && batch_response.all_outcomes_match(|outcome| *outcome == RecordOutcome::NotSent) {
            return self.parse_batch_result(scope, status_outcome, true);
        }
        if record_count > 1
            && batch_response.all_outcomes_match(|outcome| matches!(outcome, RecordOutcome::RetryRequested(_)))
        {
            let target_status = self.create_throttled_status("the API requested a retry of every record".to_owned());
            return Ok(BatchResponse::with_uniform_outcome(self.batch, RecordOutcome::NotSent, target_status));
        }
        Ok(batch_response)
    }

    /// `is_success` refers to the HTTP status of the whole response.
    fn add_record_result(
        &self,
        row_index: u32,
        result: ValueRef<'_>,
        scope: &Scope<'_>,
        is_success: bool,
        batch_response: &mut BatchResponse,
    ) {
        let default_outcome =
            if self.config.response.lists_only_failures || !is_success { Outcome::Reject } else { Outcome::Done };
        let parsed = self.classify_result(scope, default_outcome).and_then(|classification| {
            let remote_id =
                if classification.outcome == Outcome::Done { self.evaluate_remote_id(scope)? } else { None };
            Ok((classification, remote_id))
        });
        let (classification, remote_id) = parsed.unwrap_or_else(|error| {
            batch_response.escalate_status(TargetStatus::InvalidResponse(self.format_invalid_response(&error)));
            (Classification { outcome: Outcome::Doubt, status_code: None }, None)
        });
        let create_error = || self.create_record_error(classification, scope, &[row_index], result.bytes);
        let record_outcome = match classification.outcome {
            Outcome::Done if !is_success && self.config.atomic => RecordOutcome::NotSent,
            Outcome::Done if self.is_unconfirmed_202(classification) => {
                let (record_outcome, target_status) = self.classify_unconfirmed_202();
                batch_response.escalate_status(target_status);
                record_outcome
            }
            Outcome::Done => RecordOutcome::Stored,
            Outcome::Duplicate => RecordOutcome::Duplicate(create_error()),
            Outcome::Reject | Outcome::TooLarge => RecordOutcome::Rejected(create_error()),
            Outcome::Retry => RecordOutcome::RetryRequested(create_error()),
            Outcome::Doubt => RecordOutcome::InDoubt(create_error()),
            Outcome::Stop => {
                batch_response.escalate_status(create_stop_status(&create_error()));
                RecordOutcome::NotSent
            }
        };
        let remote_id = remote_id.filter(|_| record_outcome == RecordOutcome::Stored);
        batch_response.add_outcome(row_index, record_outcome, remote_id.as_deref());
    }

    /// Adds an outcome for `row_indices`, the records that no result matches.
    fn add_unlisted_records(&self, row_indices: &[u32], is_success: bool, batch_response: &mut BatchResponse) {
        if row_indices.is_empty() {
            return;
        }
        let has_failed_record = batch_response
            .any_outcome_matches(|outcome| !matches!(outcome, RecordOutcome::Stored | RecordOutcome::InDoubt(_)));
        let has_stored_record = batch_response.any_outcome_matches(|outcome| *outcome == RecordOutcome::Stored);
        let record_outcome = if self.config.atomic && has_failed_record && !has_stored_record {
            RecordOutcome::NotSent
        } else if is_success && self.config.response.lists_only_failures {
            RecordOutcome::Stored
        } else if is_success {
            let error = format!("it has no result for {} of {} records", row_indices.len(), self.batch.len());
            batch_response.escalate_status(TargetStatus::InvalidResponse(self.format_invalid_response(&error)));
            RecordOutcome::InDoubt(RecordError::new(
                Cause::InvalidResponse,
                "the response has no result for this record",
            ))
        } else {
            let cause = Cause::Http(self.response.status);
            RecordOutcome::BatchRejected(RecordError::new(cause, "the batch was rejected because of other records"))
        };
        for &row_index in row_indices {
            batch_response.add_outcome(row_index, record_outcome.clone(), None);
        }
    }

    /// In order of precedence: the `outcome` setting, the `status` setting, `default_outcome`.
    fn classify_result(&self, scope: &Scope<'_>, default_outcome: Outcome) -> Result<Classification, String> {
        let response_config = &self.config.response;
        let explicit_outcome = match &response_config.outcome {
            Some(template) => try_evaluate_outcome(template, scope)?,
            None => None,
        };
        if explicit_outcome == Some(Outcome::Done) {
            self.has_explicit_done.set(true);
        }
        let status_value = response_config.status.as_ref().map(|template| template.evaluate(scope));
        let status_code = match &status_value {
            Some(Ok(value)) => value.as_value_ref().parse::<u16>().filter(|code| (100..600).contains(code)),
            _ => None,
        };
        if let Some(outcome) = explicit_outcome.or(status_code.map(Outcome::from_result_status)) {
            return Ok(Classification { outcome, status_code });
        }
        match status_value {
            Some(Err(error)) => Err(format!("`status`: {error}")),
            Some(Ok(_)) if default_outcome != Outcome::Reject => {
                Err("`status` is not an HTTP status code; use `outcome` for a textual status".into())
            }
            _ => Ok(Classification { outcome: default_outcome, status_code: None }),
        }
    }

    fn evaluate_remote_id(&self, scope: &Scope<'_>) -> Result<Option<String>, String> {
        self.config.response.remote_id.as_ref().map(|template| evaluate_remote_id(template, scope)).transpose()
    }

    /// The message is the value of the `message` setting, or else `raw_result`.
    fn create_record_error(
        &self,
        classification: Classification,
        scope: &Scope<'_>,
        row_indices: &[u32],
        raw_result: &[u8],
    ) -> RecordError {
        let cause = match (classification.outcome, classification.status_code.filter(|code| *code >= 300)) {
            (Outcome::Duplicate, _) => Cause::Conflict,
            (Outcome::TooLarge, _) | (Outcome::Reject, Some(413)) => Cause::TooLarge,
            (_, Some(status_code)) => Cause::Http(status_code),
            (Outcome::Doubt, None) => Cause::InvalidResponse,
            (_, None) => Cause::Rejected,
        };
        let message =
            self.config.response.message.as_ref().and_then(|template| template.evaluate_text(scope).ok().flatten());
        let message = message.unwrap_or_else(|| decode_excerpt(raw_result));
        RecordError::new(cause, self.redact_secrets(&message, row_indices))
    }

    fn create_throttled_status(&self, message: String) -> TargetStatus {
        TargetStatus::Throttled(message, status::parse_retry_delay(&self.response.headers, jiff::Timestamp::now()))
    }

    fn mark_all_in_doubt(&self, error: &str) -> BatchResponse {
        let record_error = RecordError::new(Cause::InvalidResponse, self.format_invalid_response(error));
        BatchResponse::with_uniform_outcome(
            self.batch,
            RecordOutcome::InDoubt(record_error.clone()),
            TargetStatus::InvalidResponse(record_error.message),
        )
    }

    fn format_invalid_response(&self, error: &str) -> String {
        let excerpt = self.redact_secrets(&decode_excerpt(&self.response.body), &self.batch.row_indices);
        let excerpt = RecordError::sanitize_message(&excerpt);
        let excerpt = &excerpt[..excerpt.floor_char_boundary(200)];
        format!("invalid {} response from the API: {error}; body: {excerpt}", self.response.status)
    }

    fn redact_secrets(&self, text: &str, row_indices: &[u32]) -> String {
        self.route.redactor.redact_secrets(text, &self.batch.chunk, row_indices)
    }
}

fn create_stop_status(error: &RecordError) -> TargetStatus {
    TargetStatus::Fatal(fatal!("`outcome` evaluated to `stop` for this result: {}", error.message))
}

/// Returns `None` if `template` evaluates to NULL, false or an empty string.
fn try_evaluate_outcome(template: &Template, scope: &Scope<'_>) -> Result<Option<Outcome>, String> {
    match template.evaluate_text(scope).map_err(|error| format!("`outcome`: {error}"))?.as_deref() {
        None | Some("" | "false") => Ok(None),
        Some(keyword) => Outcome::from_keyword(keyword).map(Some),
    }
}
