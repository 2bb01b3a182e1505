//! A per-thread session that writes and looks up batches, and reports one outcome per record.

use std::sync::Arc;

use super::column_mapping::{ChunkCells, ColumnMapping};
use super::{MysqlTarget, catalog, locate, versions};
use crate::error::{Error, Result, fatal};
use crate::ledger::Ledger;
use crate::mysql::{self, Comparison, Connection, RowError, WriteMode, Writer};
use crate::record::{Batch, Cause, RecordError, SentDigests};
use crate::targets::{BatchResponse, RecordDiff, RecordOutcome, Request, Session, TargetStatus};
use crate::transform::Transformer;

pub struct MysqlSession<'a> {
    target: &'a MysqlTarget,
    ledger: &'a Ledger,
    /// One writer per server.
    writers: Vec<Writer>,
}

impl<'a> MysqlSession<'a> {
    pub fn new(target: &'a MysqlTarget, ledger: &'a Ledger) -> Self {
        let writers = target.settings.servers.iter().map(|server| Writer::new(&server.endpoint)).collect();
        Self { target, ledger, writers }
    }

    /// The mapping is `None` if the batch's table does not exist and `may_create` is false.
    fn get_writer(&mut self, batch: &Batch, may_create: bool) -> Result<(&mut Writer, Option<Arc<ColumnMapping>>)> {
        let Self { target, ledger, .. } = *self;
        let writer = &mut self.writers[target.destinations.get_table_ref(batch.destination_index).server];
        let mapping = target.destinations.get_or_load_mapping(batch.destination_index, |route_index, table_ref| {
            if may_create {
                catalog::ensure_table(target, ledger, &mut writer.connection, route_index, table_ref).map(Some)
            } else {
                catalog::find_mapping(target, &mut writer.connection, route_index, table_ref)
            }
        })?;
        Ok((writer, mapping))
    }

    fn get_connections(&mut self) -> Vec<&mut Connection> {
        self.writers.iter_mut().map(|writer| &mut writer.connection).collect()
    }

    fn write_batch(&mut self, mode: WriteMode<'_>, batch: &Batch) -> BatchResponse {
        let Self { target, ledger, .. } = *self;
        let (writer, mapping) = match self.get_writer(batch, true) {
            Ok((writer, Some(mapping))) => (writer, mapping),
            Ok((_, None)) => {
                return BatchResponse::with_uniform_outcome(batch, RecordOutcome::NotSent, TargetStatus::NoRequest);
            }
            Err(error) => return build_not_sent_response(batch, error),
        };
        let is_keyless = mapping.destination.key.is_empty();
        let mut row_errors = match catalog::keyless::write_batch(target, ledger, writer, mode, &mapping, batch) {
            Ok(row_errors) if row_errors.is_empty() => {
                return BatchResponse::with_uniform_outcome(batch, RecordOutcome::Stored, TargetStatus::Healthy);
            }
            Ok(row_errors) => row_errors,
            Err(failure) if !failure.in_doubt => return build_not_sent_response(batch, failure.error),
            Err(failure) if is_keyless => {
                let error = fatal!(
                    "{}. The table has no key, so the write cannot be looked up; run again to copy it from its start",
                    failure.error
                );
                return build_in_doubt_response(batch, error);
            }
            Err(failure) => return build_in_doubt_response(batch, failure.error),
        };
        row_errors.sort_by_key(|(row_index, _)| *row_index);
        let mut response = BatchResponse::default();
        for &row_index in &batch.row_indices {
            let position = row_errors.binary_search_by_key(&row_index, |(row_index, _)| *row_index);
            let outcome = match position.ok().map(|position| &row_errors[position].1) {
                None => RecordOutcome::Stored,
                Some(RowError::Duplicate(message)) if is_keyless => {
                    RecordOutcome::Rejected(RecordError::new(Cause::Conflict, message))
                }
                Some(RowError::Duplicate(message)) => {
                    RecordOutcome::Duplicate(RecordError::new(Cause::Conflict, message))
                }
                Some(RowError::Rejected(reason)) => RecordOutcome::Rejected(reason.clone()),
            };
            response.add_outcome(row_index, outcome, None);
        }
        response
    }

    /// Deletes the job's earlier versions of the records from other shards, and reports those in the batch's own table
    /// as `Outdated`.
    fn compare_versions(&mut self, batch: &Batch, sent_digests: &SentDigests) -> Result<BatchResponse> {
        let target = self.target;
        versions::visit_other_destinations(
            target,
            &mut self.get_connections(),
            batch,
            sent_digests,
            |connection, mapping, own_rows| versions::delete_rows(connection, mapping, &own_rows.keys),
        )?;
        let mut response = self.compare_batch(batch)?;
        let different_rows = Vec::from_iter(response.diffs.iter().map(|diff| diff.row_index));
        if let (writer, Some(mapping)) = self.get_writer(batch, false)? {
            let outdated =
                versions::find_own_rows(&mut writer.connection, &mapping, batch, &different_rows, sent_digests)?;
            response.replace_outcome(&outdated.row_indices, &RecordOutcome::Outdated);
        }
        Ok(response)
    }

    fn compare_batch(&mut self, batch: &Batch) -> Result<BatchResponse> {
        let (writer, Some(mapping)) = self.get_writer(batch, false)? else {
            return Ok(BatchResponse::with_uniform_outcome(batch, RecordOutcome::Absent, TargetStatus::Healthy));
        };
        let destination = &mapping.destination;
        if destination.key.is_empty() {
            return Ok(BatchResponse::with_uniform_outcome(batch, RecordOutcome::Absent, TargetStatus::Healthy));
        }
        let cells = ChunkCells { mapping: &mapping, chunk: &batch.chunk };
        let comparisons = mysql::compare_rows(&mut writer.connection, destination, &cells, &batch.row_indices)?;
        let build_conflict = |detail: &str| {
            RecordError::new(Cause::Conflict, format!("`{}` has a row with this key {detail}", destination.table))
        };
        let equal_outcome = if mapping.can_collide {
            RecordOutcome::EqualAmbiguousOwner(build_conflict("and these values, from another record"))
        } else {
            RecordOutcome::Same
        };
        let mut response = BatchResponse::default();
        for (&row_index, comparison) in batch.row_indices.iter().zip(comparisons) {
            let outcome = match comparison {
                Comparison::Absent => RecordOutcome::Absent,
                Comparison::Same => equal_outcome.clone(),
                Comparison::Different { fields, version: stored_version } => {
                    let columns: Vec<String> =
                        fields.iter().map(|&index| destination.fields[index].column.name.clone()).collect();
                    let reason = build_conflict(&format!("that differs in {}", columns.join(", ")));
                    response.diffs.push(RecordDiff { row_index, columns, stored_version });
                    RecordOutcome::Different(reason)
                }
            };
            response.add_outcome(row_index, outcome, None);
        }
        Ok(response)
    }

    fn locate_versions(&mut self, batch: &Batch, sent_digests: &SentDigests) -> Result<BatchResponse> {
        let target = self.target;
        let mut response = BatchResponse::with_uniform_outcome(batch, RecordOutcome::Absent, TargetStatus::Healthy);
        let mut connections = self.get_connections();
        versions::visit_other_destinations(target, &mut connections, batch, sent_digests, |_, _, own_rows| {
            response.replace_outcome(&own_rows.row_indices, &RecordOutcome::Same);
            Ok(())
        })?;
        Ok(response)
    }
}

impl Session for MysqlSession<'_> {
    fn execute(&mut self, request: Request<'_>, _: &Transformer, batch: &Batch) -> BatchResponse {
        let result = match request {
            Request::Create => Ok(self.write_batch(WriteMode::Insert, batch)),
            Request::Overwrite => Ok(self.write_batch(WriteMode::Update, batch)),
            Request::Replace(versions) => {
                let get_version = |row_index: u32| versions[batch.chunk.slots[row_index as usize] as usize];
                Ok(self.write_batch(WriteMode::Replace(&get_version), batch))
            }
            Request::Compare(None) => self.compare_batch(batch),
            Request::Compare(Some(sent_digests)) => self.compare_versions(batch, sent_digests),
            Request::Locate(None) => locate::locate_records(self.target, &mut self.get_connections(), batch),
            Request::Locate(Some(sent_digests)) => self.locate_versions(batch, sent_digests),
        };
        result.unwrap_or_else(|error| build_not_sent_response(batch, error))
    }

    fn release_buffers(&mut self) {
        for writer in &mut self.writers {
            writer.connection.release_buffers();
        }
    }
}

fn build_not_sent_response(batch: &Batch, error: Error) -> BatchResponse {
    BatchResponse::with_uniform_outcome(batch, RecordOutcome::NotSent, classify_error(error))
}

fn build_in_doubt_response(batch: &Batch, error: Error) -> BatchResponse {
    let outcome = RecordOutcome::InDoubt(RecordError::new(Cause::ConnectionLost, &error.message));
    BatchResponse::with_uniform_outcome(batch, outcome, classify_error(error))
}

fn classify_error(error: Error) -> TargetStatus {
    if error.is_outage() { TargetStatus::Unreachable(error.message) } else { TargetStatus::Fatal(error) }
}
