//! Queries the API for the record with a given GUID.
//!
//! An "absent" result allows a record to be sent again. It is therefore accepted only in a response form that the API
//! also returns for random GUIDs, and does not return for a record that is known to exist.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use parking_lot::Mutex;
use ureq::http::HeaderMap;

use super::api::{Api, RequestError};
use super::digest::LookupInputs;
use super::excerpt::decode_excerpt;
use super::request::RequestTemplate;
use super::variables::{ResponseVariables, create_record_scope, evaluate_remote_id, uses_response_body};
use super::{response_form, status};
use crate::config::http;
use crate::error::{Result, fatal};
use crate::expr::{ColumnResolver, Scope, Template, Variable, is_truthy};
use crate::http_client::{Client, TransportError};
use crate::record::{Batch, RecordError, ValueRef, ValueType};
use crate::targets::json_record::{RowRedactor, get_item};
use crate::targets::outcome::Outcome;
use crate::targets::random_guid::RandomGuidProbe;
use crate::targets::{BatchResponse, RecordOutcome, TargetStatus};
use crate::transform::Transformer;

/// The number of probes of each kind that confirm a form. A randomly failing gateway passes with probability < 4^-12.
const PROBE_COUNT: usize = 12;
/// The known record is replaced this often, since it may be deleted from the target.
const KNOWN_RECORD_LIFETIME: Duration = Duration::from_secs(1);

/// The job's lookup, bound to one source table's columns.
pub struct Lookup {
    pub inputs: LookupInputs,
    request_template: RequestTemplate,
    found_template: Template,
    remote_id_template: Option<Template>,
    uses_response_headers: bool,
    address: String,
    /// It has reported a random GUID as absent.
    has_passed_negative_test: AtomicBool,
    known_record: Mutex<Option<KnownRecord>>,
    /// The outstanding probes for each form of "absent" response. The list of a confirmed form is empty.
    remaining_probes: Mutex<HashMap<u64, Vec<Probe>>>,
}

/// A record that the lookup has found.
struct KnownRecord {
    single_record_batch: Batch,
    found_at: Instant,
}

#[derive(Clone, Copy)]
enum Probe {
    RandomGuid,
    KnownRecord,
}

pub struct LookupContext<'a> {
    pub api: &'a Api,
    pub redactor: &'a RowRedactor,
    pub client: &'a Client,
    pub transformer: &'a Transformer,
    pub batch: &'a Batch,
    pub body_buffer: &'a mut Vec<u8>,
}

enum LookupResult {
    Absent { form_hash: u64, status_code: u16 },
    Found { remote_id: Option<String> },
}

impl Lookup {
    pub fn new(
        config: &http::LookupConfig,
        inherited_headers: HeaderMap,
        needs_remote_id: bool,
        resolve_column: &mut ColumnResolver<'_>,
    ) -> Result<Self> {
        let request_template = RequestTemplate::new(&config.request, inherited_headers, resolve_column)?;
        let found_template = config.found.bind_columns(resolve_column)?;
        let remote_id_template = match &config.remote_id {
            Some(template) if needs_remote_id => Some(template.bind_columns(resolve_column)?),
            _ => None,
        };
        Ok(Self {
            inputs: LookupInputs::new(request_template.iter_templates().chain([&found_template])),
            request_template,
            found_template,
            remote_id_template,
            uses_response_headers: config.list_templates().any(|template| template.uses_variable(Variable::Headers)),
            address: config.request.address.to_string(),
            has_passed_negative_test: AtomicBool::new(false),
            known_record: Mutex::default(),
            remaining_probes: Mutex::default(),
        })
    }

    /// Sends one request for each record.
    pub fn look_up_batch(&self, context: &mut LookupContext<'_>) -> BatchResponse {
        let batch = context.batch;
        let mut batch_response = BatchResponse::default();
        for &row_index in &batch.row_indices {
            match self.look_up_record(row_index, context) {
                Ok(LookupResult::Absent { .. }) => batch_response.add_outcome(row_index, RecordOutcome::Absent, None),
                Ok(LookupResult::Found { remote_id }) => {
                    batch_response.add_outcome(row_index, RecordOutcome::Same, remote_id.as_deref())
                }
                Err(status) => return BatchResponse::with_uniform_outcome(batch, RecordOutcome::NotSent, status),
            }
        }
        batch_response
    }

    fn look_up_record(&self, row_index: u32, context: &mut LookupContext<'_>) -> Result<LookupResult, TargetStatus> {
        let LookupContext { api, transformer, batch, .. } = *context;
        if !self.has_passed_negative_test.load(Ordering::Relaxed) {
            self.look_up_random_guid(row_index, context)?;
            self.has_passed_negative_test.store(true, Ordering::Relaxed);
        }
        let result = self.send_request(&create_record_scope(transformer, &batch.chunk, row_index), context)?;
        match result {
            LookupResult::Found { .. } => {
                self.update_known_record(batch, row_index);
                api.has_found_record.store(true, Ordering::SeqCst);
            }
            LookupResult::Absent { form_hash, status_code } if api.has_found_record.load(Ordering::SeqCst) => {
                if !self.confirm_absent_form(form_hash, row_index, context)? {
                    return Err(TargetStatus::ServerError(format!(
                        "the lookup {} returned a {status_code} response that does not distinguish existing records \
                         from absent ones; it may be a gateway error",
                        self.address
                    )));
                }
            }
            // The engine does not act on an "absent" result until the lookup has found a record.
            LookupResult::Absent { .. } => {}
        }
        Ok(result)
    }

    fn update_known_record(&self, batch: &Batch, row_index: u32) {
        let mut known_record = self.known_record.lock();
        if known_record.as_ref().is_none_or(|record| record.found_at.elapsed() > KNOWN_RECORD_LIFETIME) {
            let single_record_batch = batch.with_row_indices(vec![row_index]).detach_pinned();
            *known_record = Some(KnownRecord { single_record_batch, found_at: Instant::now() });
        }
    }

    /// Passed probes are kept after a throttled or lost request, and discarded after a probe with the wrong result.
    fn confirm_absent_form(
        &self,
        form_hash: u64,
        row_index: u32,
        context: &mut LookupContext<'_>,
    ) -> Result<bool, TargetStatus> {
        let mut remaining_probes = self.remaining_probes.lock();
        let probes = remaining_probes.entry(form_hash).or_insert_with(|| {
            let mut probes = [[Probe::RandomGuid; PROBE_COUNT], [Probe::KnownRecord; PROBE_COUNT]].concat();
            fastrand::shuffle(&mut probes);
            probes
        });
        let interval = context.api.config.max_requests_per_second.map(|rate| Duration::from_secs_f64(1.0 / rate));
        while let Some(&probe) = probes.last() {
            std::thread::sleep(interval.unwrap_or_default());
            let known_batch = self.known_record.lock().as_ref().map(|record| record.single_record_batch.clone());
            let has_passed = match (probe, &known_batch) {
                (Probe::RandomGuid, _) => self.look_up_random_guid(row_index, context)? == form_hash,
                (Probe::KnownRecord, Some(known_batch)) => {
                    let scope =
                        create_record_scope(context.transformer, &known_batch.chunk, known_batch.row_indices[0]);
                    matches!(self.send_request(&scope, context)?, LookupResult::Found { .. })
                }
                // Only records of other tables have been found.
                (Probe::KnownRecord, None) => true,
            };
            if !has_passed {
                remaining_probes.remove(&form_hash);
                return Ok(false);
            }
            probes.pop();
        }
        Ok(true)
    }

    /// Looks up the record at `row_index` with its GUID replaced, and returns the form hash of the "absent" response.
    fn look_up_random_guid(&self, row_index: u32, context: &mut LookupContext<'_>) -> Result<u64, TargetStatus> {
        let chunk = &context.batch.chunk;
        let probe = RandomGuidProbe::new(chunk, row_index);
        let item = get_item(chunk, row_index);
        let item_json = probe.replace_guid(item.bytes);
        let scope = create_record_scope(context.transformer, chunk, row_index)
            .with_variable(Variable::Guid, probe.random_guid.as_value_ref())
            .with_variable(Variable::Item, ValueRef::new(item.value_type, item_json.as_bytes()));
        match self.send_request(&scope, context)? {
            LookupResult::Absent { form_hash, .. } => Ok(form_hash),
            LookupResult::Found { .. } => Err(TargetStatus::Fatal(fatal!(
                "lookup validation failed at {}: `found` is true for the random GUID {}, expected false; \
                 check `url` and `found` in [target.lookup]",
                self.address,
                probe.random_guid.as_str()
            ))),
        }
    }

    fn send_request(&self, scope: &Scope<'_>, context: &mut LookupContext<'_>) -> Result<LookupResult, TargetStatus> {
        let LookupContext { api, redactor, client, batch, .. } = *context;
        let address = &self.address;
        let request = self
            .request_template
            .build_request(scope, context.body_buffer)
            .map_err(|error| TargetStatus::Fatal(fatal!("the lookup {address} cannot be built: {error}")))?;
        let response = api.send_request(client, request, None).map_err(|error| self.classify_error(error))?;

        let status_code = response.status;
        let format_excerpt = || {
            let excerpt = redactor.redact_secrets(&decode_excerpt(&response.body), &batch.chunk, &batch.row_indices);
            RecordError::sanitize_message(&excerpt)
        };
        let format_error = || format!("the lookup {address} returned {status_code}: {}", format_excerpt());
        let variables = ResponseVariables::new(&response, self.uses_response_headers);
        let create_absent_result =
            || LookupResult::Absent { form_hash: response_form::hash_absence(&response, &variables), status_code };
        match Outcome::from_response_status(status_code, &response.headers, false) {
            _ if status_code == 404 => return Ok(create_absent_result()),
            Outcome::Done => {}
            Outcome::Retry => {
                let retry_delay = status::parse_retry_delay(&response.headers, jiff::Timestamp::now());
                return Err(TargetStatus::Throttled(format_error(), retry_delay));
            }
            Outcome::Doubt => return Err(TargetStatus::ServerError(format_error())),
            _ => {
                let hint = status::get_error_hint(status_code);
                return Err(TargetStatus::Fatal(fatal!("{}; in [target.lookup], {hint}", format_error())));
            }
        }

        let invalid_response = |error: &str| {
            let excerpt = format_excerpt();
            TargetStatus::InvalidResponse(format!(
                "invalid response from the lookup {address}: {error}; body: {excerpt}"
            ))
        };
        // A maintenance page has none of the members that `found` uses, and must not be treated as "absent".
        if !variables.is_json() && uses_response_body(&self.found_template) && status_code != 204 {
            return Err(invalid_response("it is not JSON"));
        }
        if response_form::is_html(&response) {
            return Err(invalid_response("it is an HTML page"));
        }
        let scope = variables.extend_scope(*scope);
        let found =
            self.found_template.evaluate(&scope).map_err(|error| invalid_response(&format!("`found`: {error}")))?;
        if !is_truthy(found.as_value_ref()) || (found.value_type == ValueType::Text && *found.bytes == *b"false") {
            return Ok(create_absent_result());
        }
        let remote_id = self.remote_id_template.as_ref().map(|template| evaluate_remote_id(template, &scope));
        Ok(LookupResult::Found { remote_id: remote_id.transpose().map_err(|error| invalid_response(&error))? })
    }

    fn classify_error(&self, error: RequestError) -> TargetStatus {
        let address = &self.address;
        match error {
            RequestError::NotProcessed(status) => status,
            RequestError::Transport(TransportError::Unreachable(cause)) => {
                TargetStatus::Unreachable(format!("the lookup {address} cannot be reached: {cause}"))
            }
            RequestError::Transport(TransportError::Permanent(cause)) => {
                TargetStatus::Fatal(fatal!("the lookup {address} cannot be used: {cause}"))
            }
            RequestError::Transport(TransportError::TimedOut) => {
                TargetStatus::ServerError(format!("the lookup {address} timed out"))
            }
            RequestError::Transport(TransportError::ConnectionLost(cause)) => {
                TargetStatus::ServerError(format!("the lookup {address} lost its connection: {cause}"))
            }
        }
    }
}
