//! Confirms mismatches. On a live source a mismatch may be a write in flight, so it is compared again after a delay.
//!
//! A mismatch is reported once its fingerprint is equal in two consecutive comparisons, or after `MAX_COMPARISONS`.

use std::time::Instant;

use hashbrown::HashMap;

use super::classify::{ClassifiedMismatch, classify_record};
use super::ledger_state::LedgerStatus;
use super::mismatch::{KeySummary, Mismatch, VerifyCounts};
use super::recheck_queue::{RecheckBatch, RecheckCandidate};
use super::snapshot::{AssociationStatus, ComparisonSnapshot};
use super::verifier::Verifier;
use crate::engine::large_rows::read_page;
use crate::engine::read_scheduler::ReaderConnections;
use crate::error::Result;
use crate::mysql::Keyset;
use crate::record::{Batch, Rows, State, StringList};
use crate::targets::RecordOutcome;
use crate::transform;

const MAX_COMPARISONS: u32 = 6;

impl Verifier<'_> {
    /// Waits until `batch` is due, and returns the number of candidates rechecked. The others are queued again, also
    /// after an error.
    pub(super) fn recheck_batch(&self, connections: &mut ReaderConnections, mut batch: RecheckBatch) -> Result<usize> {
        self.context.cancellation.sleep(batch.due_at.saturating_duration_since(Instant::now()));
        let result = self.recheck_first_page(connections, batch.table_index, &batch.candidates);
        if let Ok(rechecked_count) = result {
            batch.candidates.drain(..rechecked_count);
        }
        if !batch.candidates.is_empty() {
            self.recheck_queue.push_batch(self.context.bound_job.tables[batch.table_index].source_index, batch);
        }
        result
    }

    /// Rechecks as many `candidates` as fit in a chunk. A candidate whose source row was deleted is dropped.
    fn recheck_first_page(
        &self,
        connections: &mut ReaderConnections,
        table_index: usize,
        candidates: &[RecheckCandidate],
    ) -> Result<usize> {
        let source = &self.context.bound_job.tables[table_index].source;
        let candidate_keys =
            candidates.iter().map(|candidate| candidate.key.as_str()).take(self.context.get_chunk_rows());
        let (requested_keys, page, reservation) =
            read_page(self.context, table_index, &mut connections.source, |connection| {
                source.fetch_first_rows(connection, candidate_keys.clone())
            })?;
        let index_by_key: HashMap<&str, usize> = page.keys.iter().zip(0..).collect();
        let mut keys = StringList::default();
        let mut rows = Rows::new(source.get_value_types().len());
        let mut previous = Vec::new();
        for candidate in &candidates[..requested_keys.len()] {
            if let Some(&row_index) = index_by_key.get(candidate.key.as_str()) {
                keys.push(&candidate.key);
                rows.push_row(page.rows.get_row(row_index));
                previous.push(candidate.clone());
            }
        }
        drop(page.rows);
        let ledger_records = Vec::from_iter(previous.iter().map(|candidate| candidate.ledger_record.clone()));
        let prepared = self.transform_page(table_index, keys, rows, &ledger_records, reservation)?;
        let snapshot = self.read_snapshot(&mut connections.association, prepared, ledger_records, None)?;
        self.evaluate_snapshot(&snapshot, &previous)?;
        Ok(requested_keys.len())
    }

    /// Counts the records whose result is final, reports and repairs the confirmed mismatches, and queues the others.
    /// `previous` is empty for a first comparison, and otherwise indexed like the rows of `snapshot`.
    pub(super) fn evaluate_snapshot(&self, snapshot: &ComparisonSnapshot, previous: &[RecheckCandidate]) -> Result<()> {
        let table_index = snapshot.chunk.table_index;
        let mut counts = VerifyCounts::default();
        let mut candidates = Vec::new();
        let mut mismatches = Vec::new();
        let mut is_found = vec![false; snapshot.chunk.len()];
        for (row_index, record) in snapshot.ledger_records.iter().enumerate() {
            let key = snapshot.chunk.keys.get(row_index);
            let lookup_result = &snapshot.lookup_results[row_index];
            let association_status = &snapshot.association_statuses[row_index];
            let is_skipped_by_transform = record.status != LedgerStatus::Done
                && matches!(&lookup_result.outcome, RecordOutcome::Rejected(error) if transform::get_failure_state(error) == State::Skipped);
            if !is_skipped_by_transform
                && let Some(mismatch) =
                    classify_record(record, lookup_result, association_status, self.options.includes_kept)
            {
                let fingerprint = snapshot.compute_fingerprint(row_index);
                let previous = previous.get(row_index);
                let comparison_count = previous.map_or(1, |previous| previous.comparison_count + 1);
                let is_stable = previous.is_some_and(|previous| previous.fingerprint == fingerprint);
                if !is_stable && comparison_count < MAX_COMPARISONS {
                    candidates.push(RecheckCandidate {
                        key: key.to_owned(),
                        ledger_record: record.clone(),
                        comparison_count,
                        fingerprint,
                        target_version: lookup_result.diff.stored_version,
                    });
                    continue;
                }
                mismatches.push((row_index, mismatch));
            }
            is_found[row_index] = lookup_result.outcome.is_found();
            if matches!(association_status, AssociationStatus::Equal | AssociationStatus::Different { .. }) {
                counts.associated.add_key(key);
            }
            counts.done += u64::from(record.status == LedgerStatus::Done);
            match record.status {
                LedgerStatus::Excluded(State::Failed) => counts.failed += 1,
                LedgerStatus::Excluded(State::Unknown) => counts.unknown += 1,
                LedgerStatus::Excluded(_) => counts.skipped += 1,
                LedgerStatus::Kept if is_found[row_index] && !self.options.includes_kept => counts.skipped += 1,
                _ if is_skipped_by_transform => counts.skipped += 1,
                _ if lookup_result.outcome == RecordOutcome::NotSent => counts.unchecked += 1,
                _ => counts.checked += 1,
            }
        }
        if self.options.should_repair {
            let expected_versions = previous.iter().map(|candidate| candidate.target_version).collect();
            self.repair_mismatches(snapshot, &mismatches, expected_versions)?;
        }
        self.add_to_totals(table_index, counts, &snapshot.batches, &is_found);
        for candidates in candidates.chunks(Keyset::MAX_IN_LIST_LENGTH) {
            let due_at = Instant::now() + self.options.recheck_delay;
            let batch = RecheckBatch { table_index, due_at, candidates: candidates.to_vec() };
            self.recheck_queue.push_batch(self.context.bound_job.tables[table_index].source_index, batch);
        }
        for (row_index, ClassifiedMismatch { kind, columns, message, .. }) in mismatches {
            let key = Some(snapshot.chunk.keys.get(row_index).to_owned());
            self.report_mismatch(Mismatch { table_index, key, count: 1, kind, columns, message })?;
        }
        Ok(())
    }

    fn add_to_totals(&self, table_index: usize, counts: VerifyCounts, batches: &[Batch], is_found: &[bool]) {
        let mut totals = self.totals.lock();
        totals.table_counts[table_index] += counts;
        for batch in batches {
            let mut found_keys = KeySummary::default();
            for (key, &row_index) in batch.iter_keys().zip(&batch.row_indices) {
                if is_found[row_index as usize] {
                    found_keys.add_key(key);
                }
            }
            if found_keys.count > 0 {
                *totals.found_by_destination.entry(batch.destination_index).or_default() += found_keys;
            }
        }
    }
}
