//! The command target: a user-supplied subprocess delivers the records and reports an outcome for each.

mod results;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use results::ResultParser;
use serde_json::value::RawValue;

use super::json_record::{RowRedactor, build_json_output, get_item};
use super::random_guid::RandomGuidProbe;
use super::{
    Addressing, BatchResponse, Capabilities, DryRun, DryRunResults, RecordOutcome, RelationalStore, Request, Session,
    TableStore, Target, TargetIdentity, TargetLimits, TargetStatus,
};
use crate::config::command::CommandConfig;
use crate::config::{self, OnConflict};
use crate::error::{Result, fatal};
use crate::ledger::Ledger;
use crate::record::{Batch, Cause, Chunk, RecordError, json};
use crate::source::SourceTable;
use crate::subprocess::{ProcessError, ProcessPool, ProcessRequest};
use crate::transform::{Output, Transformer};

const SEND_OPERATION: &str = "send";
const LOOKUP_OPERATION: &str = "lookup";

pub struct CommandTarget {
    config: CommandConfig,
    process_pool: ProcessPool,
    /// Indexed by source table.
    redactors: Vec<RowRedactor>,
    /// After one valid response, an invalid one is more likely caused by a record than by the program.
    has_valid_response: AtomicBool,
    /// The lookup has reported a random GUID as absent.
    has_passed_negative_test: AtomicBool,
}

impl CommandTarget {
    pub fn start(config: &CommandConfig) -> Result<Self> {
        Ok(Self {
            process_pool: ProcessPool::start(&config.program, SEND_OPERATION)?,
            config: config.clone(),
            redactors: Vec::new(),
            has_valid_response: AtomicBool::new(false),
            has_passed_negative_test: AtomicBool::new(false),
        })
    }

    fn write_records(&self, transformer: &Transformer, batch: &Batch) -> BatchResponse {
        match self.send_request(SEND_OPERATION, transformer, batch, &encode_records(batch, true)) {
            Ok(results) => self.create_parser(batch).parse_send_results(&results),
            Err(error) => {
                log::warn!("{}", error.message());
                let (outcome, status) = self.classify_error(error);
                BatchResponse::with_uniform_outcome(batch, outcome, status)
            }
        }
    }

    fn look_up_records(&self, transformer: &Transformer, batch: &Batch) -> BatchResponse {
        let Some(lookup) = self.config.lookup else {
            let error = fatal!("cannot look up a record: the job has no [target.lookup]");
            return BatchResponse::with_uniform_outcome(batch, RecordOutcome::NotSent, TargetStatus::Fatal(error));
        };
        match self.run_negative_test(transformer, batch, lookup.includes_fields) {
            Ok(()) => self.send_lookup(transformer, batch, &encode_records(batch, lookup.includes_fields)),
            Err(status) => BatchResponse::with_uniform_outcome(batch, RecordOutcome::NotSent, status),
        }
    }

    fn create_parser<'a>(&'a self, batch: &'a Batch) -> ResultParser<'a> {
        ResultParser { config: &self.config, redactor: &self.redactors[batch.chunk.table_index], batch }
    }

    fn send_request(
        &self,
        operation: &'static str,
        transformer: &Transformer,
        batch: &Batch,
        records: &[u8],
    ) -> Result<Vec<Box<RawValue>>, ProcessError> {
        let redactor = &self.redactors[batch.chunk.table_index];
        let redact_secrets = |text: String| redactor.redact_secrets(&text, &batch.chunk, &batch.row_indices);
        let results = self.process_pool.send_request(&ProcessRequest {
            operation,
            source: &transformer.source,
            table: &transformer.table,
            records,
            record_count: batch.len(),
            redact: &redact_secrets,
        });
        self.has_valid_response.fetch_or(results.is_ok(), Relaxed);
        results
    }

    /// Returns the outcome for the records of a failed send, and the target's status.
    fn classify_error(&self, error: ProcessError) -> (RecordOutcome, TargetStatus) {
        let message = error.message().to_owned();
        let in_doubt = |cause| RecordOutcome::InDoubt(RecordError::new(cause, &message));
        match error {
            ProcessError::Unavailable(_) => (RecordOutcome::NotSent, TargetStatus::Unreachable(message)),
            ProcessError::Exited(_) => (in_doubt(Cause::CommandExited), TargetStatus::ServerError(message)),
            ProcessError::TimedOut(_) => (in_doubt(Cause::Timeout), TargetStatus::ServerError(message)),
            ProcessError::InvalidResponse(_) if self.has_valid_response.load(Relaxed) => {
                (in_doubt(Cause::InvalidResponse), TargetStatus::ServerError(message))
            }
            ProcessError::InvalidResponse(_) => {
                (in_doubt(Cause::InvalidResponse), TargetStatus::InvalidResponse(message))
            }
        }
    }

    fn send_lookup(&self, transformer: &Transformer, batch: &Batch, records: &[u8]) -> BatchResponse {
        match self.send_request(LOOKUP_OPERATION, transformer, batch, records) {
            Ok(results) => self.create_parser(batch).parse_lookup_results(&results),
            Err(error) => {
                let (_, status) = self.classify_error(error);
                BatchResponse::with_uniform_outcome(batch, RecordOutcome::NotSent, status)
            }
        }
    }

    /// Verifies, once per run, that the lookup reports a random GUID as absent.
    fn run_negative_test(
        &self,
        transformer: &Transformer,
        batch: &Batch,
        includes_fields: bool,
    ) -> Result<(), TargetStatus> {
        if self.has_passed_negative_test.load(Relaxed) {
            return Ok(());
        }
        let row_index = batch.row_indices[0];
        let single_record_batch = batch.with_row_indices(vec![row_index]);
        let probe = RandomGuidProbe::new(&batch.chunk, row_index);
        let records = probe.replace_guid(&encode_records(&single_record_batch, includes_fields));
        let response = self.send_lookup(transformer, &single_record_batch, records.as_bytes());
        match response.groups.first().map(|group| &group.outcome) {
            Some(RecordOutcome::Absent) => {
                self.has_passed_negative_test.store(true, Relaxed);
                Ok(())
            }
            Some(RecordOutcome::Same) => Err(TargetStatus::Fatal(fatal!(
                "lookup validation failed: `{}` returned `found` true for the random GUID {}, expected false; \
                 it must search by `guid`",
                self.config.program,
                probe.random_guid.as_str()
            ))),
            _ => Err(response.target_status),
        }
    }
}

/// Returns `[{"guid": ..., "fields": ...}]`.
fn encode_records(batch: &Batch, includes_fields: bool) -> Vec<u8> {
    let mut records = Vec::new();
    // Cannot fail: a transformed record is already JSON.
    let _ = json::write_sequence(b"[]", &batch.row_indices, &mut records, |&row_index, output| {
        output.extend_from_slice(br#"{"guid":"#);
        json::write_string(batch.chunk.guids[row_index as usize].as_str(), output);
        if includes_fields {
            output.extend_from_slice(br#","fields":"#);
            output.extend_from_slice(get_item(&batch.chunk, row_index).bytes);
        }
        output.push(b'}');
        Ok(())
    });
    records
}

impl Target for CommandTarget {
    fn get_capabilities(&self) -> Capabilities {
        let config = &self.config;
        Capabilities {
            is_idempotent: config.idempotent,
            supports_lookup: config.lookup.is_some(),
            on_conflict: OnConflict::Fail,
            is_external_service: true,
            visibility_delay: config.lookup.map_or(Duration::ZERO, |lookup| lookup.wait),
            assigns_remote_ids: config.remote_ids,
            ..Capabilities::default()
        }
    }

    fn get_limits(&self) -> TargetLimits {
        TargetLimits {
            max_write_batch_size: self.config.program.batch_size,
            max_lookup_batch_size: self.config.program.batch_size,
            concurrency: Some(self.config.concurrency),
            requests_per_second: self.config.max_requests_per_second,
            reader_count: 1,
        }
    }

    fn get_address(&self) -> String {
        self.config.program.get_address()
    }

    fn get_identity(&self) -> Result<TargetIdentity> {
        Ok(TargetIdentity::default())
    }

    fn add_table(&mut self, table_config: &config::TableConfig, source_table: &mut SourceTable) -> Result<Vec<Output>> {
        let output = build_json_output(table_config, source_table)?;
        self.redactors.push(RowRedactor::new(source_table));
        Ok(vec![output])
    }

    fn get_addressing(&self, _: usize) -> Result<Addressing> {
        let needs_fields = self.config.lookup.is_some_and(|lookup| lookup.includes_fields);
        Ok(if needs_fields { Addressing::ByRow } else { Addressing::ByKey })
    }

    fn compute_digests(&self, _: &Ledger, batch: &Batch) -> Result<Vec<u32>> {
        if self.get_addressing(batch.chunk.table_index)? != Addressing::ByRow {
            return Ok(Vec::new());
        }
        Ok(batch
            .row_indices
            .iter()
            .map(|&row_index| crc32fast::hash(get_item(&batch.chunk, row_index).bytes))
            .collect())
    }

    fn build_batches(
        &self,
        _: &Transformer,
        chunk: &Arc<Chunk>,
        row_indices: &[u32],
        _: &mut Vec<(u32, RecordError)>,
    ) -> Result<Vec<Batch>> {
        let create_batch = |row_indices: &[u32]| Batch {
            chunk: Arc::clone(chunk),
            destination_index: 0,
            row_indices: row_indices.to_vec(),
        };
        Ok(row_indices.chunks(self.config.program.batch_size).map(create_batch).collect())
    }

    fn find_destination_by_key(&self, _: &Transformer, _: &Chunk, _: u32) -> Option<u32> {
        self.config.lookup.is_some_and(|lookup| !lookup.includes_fields).then_some(0)
    }

    fn as_table_store(&self) -> Option<&dyn TableStore> {
        None
    }

    fn as_relational_store(&self) -> Option<&dyn RelationalStore> {
        None
    }

    fn as_relational_store_mut(&mut self) -> Option<&mut dyn RelationalStore> {
        None
    }

    fn start_dry_run(&self) -> Box<dyn DryRun + '_> {
        Box::new(self)
    }

    fn open_session<'a>(&'a self, _: &'a Ledger) -> Box<dyn Session + 'a> {
        Box::new(self)
    }
}

/// A dry run looks up one record and sends none.
impl DryRun for &CommandTarget {
    fn validate_batch(&mut self, transformer: &Transformer, batch: &Batch, results: &mut DryRunResults) -> Result<()> {
        if self.config.lookup.is_none() || self.has_passed_negative_test.load(Relaxed) {
            return Ok(());
        }
        let single_record_batch = batch.with_row_indices(batch.row_indices[..1].to_vec());
        results.record_conflicts(self.look_up_records(transformer, &single_record_batch))
    }

    fn preview_record(&mut self, _: &Transformer, single_record_batch: &Batch) -> Result<(String, Vec<u8>)> {
        Ok((self.config.program.to_string(), encode_records(single_record_batch, true)))
    }
}

/// A session has no state of its own: the pool provides a process for each request.
impl Session for &CommandTarget {
    fn execute(&mut self, request: Request<'_>, transformer: &Transformer, batch: &Batch) -> BatchResponse {
        match request {
            // A command has one write operation and one lookup, and stores no versions that could be compared.
            Request::Create | Request::Overwrite | Request::Replace(_) => self.write_records(transformer, batch),
            Request::Compare(_) | Request::Locate(_) => self.look_up_records(transformer, batch),
        }
    }

    fn release_buffers(&mut self) {
        // No buffer outlives a request.
    }
}
