//! Reads the state of a page of records from the target and from the association table.

use super::ledger_state::{LedgerRecord, LedgerStatus};
use super::snapshot::{AssociationStatus, ComparisonSnapshot};
use super::verifier::Verifier;
use crate::engine::prepare::PreparedChunk;
use crate::engine::requests::LookupResult;
use crate::error::Result;
use crate::mysql::Connection;
use crate::record::{Chunk, KeyRange, MemoryReservation, Rows, StringList};
use crate::targets::RecordOutcome;
use crate::targets::association::TableOwnership;

impl Verifier<'_> {
    /// Records whose status in `ledger_records` is `Excluded` are put in no batch.
    pub(super) fn transform_page(
        &self,
        table_index: usize,
        keys: StringList,
        rows: Rows,
        ledger_records: &[LedgerRecord],
        reservation: MemoryReservation,
    ) -> Result<PreparedChunk> {
        let transformer = &self.context.bound_job.tables[table_index].transformer;
        let mut chunk = self.client.create_chunk(table_index, keys, rows, reservation);
        if let Some(generator) = &transformer.guid_generator
            && ledger_records.iter().any(|record| !record.adopted_guid.is_empty())
        {
            let get_guid =
                |(key, record): (&str, &LedgerRecord)| generator.parse_or_generate_guid(&record.adopted_guid, key);
            chunk.guids = chunk.keys.iter().zip(ledger_records).map(get_guid).collect();
        }
        self.client.prepare_chunk(chunk, |row_index| {
            ledger_records.get(row_index).is_some_and(|record| matches!(record.status, LedgerStatus::Excluded(_)))
        })
    }

    /// If `key_range` is given, it must contain all keys of the chunk, and they must be in key order.
    pub(super) fn read_snapshot(
        &self,
        association_connection: &mut Connection,
        PreparedChunk { chunk, batches, failures, .. }: PreparedChunk,
        ledger_records: Vec<LedgerRecord>,
        key_range: Option<&KeyRange>,
    ) -> Result<ComparisonSnapshot> {
        let association_statuses =
            self.compare_associations(association_connection, &chunk, &ledger_records, key_range)?;
        let mut lookup_results = self
            .client
            .compare_records(chunk.len(), if self.context.capabilities.supports_lookup { &batches } else { &[] })?;
        for (row_index, error) in failures {
            lookup_results[row_index as usize].outcome = RecordOutcome::Rejected(error);
        }
        // The lookup cannot use an adopted GUID that is not a UUID, so its result is not about this record.
        for (record, lookup_result) in ledger_records.iter().zip(&mut lookup_results) {
            if !record.has_valid_guid() {
                *lookup_result = LookupResult::default();
            }
        }
        Ok(ComparisonSnapshot { chunk, batches, ledger_records, lookup_results, association_statuses })
    }

    fn compare_associations(
        &self,
        connection: &mut Connection,
        chunk: &Chunk,
        ledger_records: &[LedgerRecord],
        key_range: Option<&KeyRange>,
    ) -> Result<Vec<AssociationStatus>> {
        let Some(association) = &self.context.bound_job.tables[chunk.table_index].association else {
            return Ok(vec![AssociationStatus::NotConfigured; chunk.len()]);
        };
        let mut statuses = vec![AssociationStatus::Absent; chunk.len()];
        if association.ownership == TableOwnership::Absent {
            return Ok(statuses);
        }
        let existing = association.find_existing(connection, &chunk.keys, key_range)?;
        for ((&row_index, guid), remote_id) in
            existing.row_indices.iter().zip(existing.guids.iter()).zip(existing.remote_ids.iter())
        {
            let row_index = row_index as usize;
            let record = &ledger_records[row_index];
            let expected_guid =
                if record.adopted_guid.is_empty() { chunk.guids[row_index].as_str() } else { &record.adopted_guid };
            statuses[row_index] = if !expected_guid.eq_ignore_ascii_case(guid) {
                AssociationStatus::Different { column: "guid", stored_value: guid.to_owned() }
            } else if record.status == LedgerStatus::Done && record.remote_id != remote_id {
                AssociationStatus::Different { column: "remote_id", stored_value: remote_id.to_owned() }
            } else {
                AssociationStatus::Equal
            };
        }
        Ok(statuses)
    }
}
