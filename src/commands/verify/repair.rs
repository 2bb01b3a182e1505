//! Repairs confirmed mismatches. Different records are overwritten here; for the others, ledger mutations are
//! collected for the repair run.

use std::collections::BTreeMap;

use super::classify::{ClassifiedMismatch, RepairAction};
use super::ledger_state::LedgerStatus;
use super::snapshot::ComparisonSnapshot;
use super::verifier::Verifier;
use crate::error::Result;
use crate::ledger::{Mutation, TransitionData};
use crate::record::{Batch, State};
use crate::targets::RecordOutcome;

pub fn is_resend(mutation: &Mutation) -> bool {
    matches!(mutation, Mutation::SetState { state: State::Sending, .. })
}

impl Verifier<'_> {
    /// Each of `mismatches` has its row index. `expected_versions` are the target's versions at the previous comparison.
    pub(super) fn repair_mismatches(
        &self,
        snapshot: &ComparisonSnapshot,
        mismatches: &[(usize, ClassifiedMismatch)],
        expected_versions: Vec<u64>,
    ) -> Result<()> {
        let is_overwritten = self.overwrite_records(snapshot, mismatches, expected_versions)?;
        let mut slots_by_change = BTreeMap::<_, Vec<u32>>::new();
        let mut totals = self.totals.lock();
        for (row_index, mismatch) in mismatches {
            let action = mismatch.repair_action;
            if action == RepairAction::None || (action == RepairAction::Overwrite && !is_overwritten[*row_index]) {
                continue;
            }
            totals.has_repairs = true;
            let record = &snapshot.ledger_records[*row_index];
            match (record.status, record.location) {
                (LedgerStatus::Done, _) if action == RepairAction::Overwrite => {}
                (LedgerStatus::Done | LedgerStatus::Kept, Some((chunk, slot))) => {
                    let state = if action == RepairAction::Resend { State::Sending } else { State::Delivered };
                    slots_by_change.entry((chunk, state)).or_default().push(slot);
                }
                (LedgerStatus::PipeSkipped, Some((chunk, slot))) => {
                    slots_by_change.entry((chunk, State::Unsent)).or_default().push(slot);
                }
                (LedgerStatus::Unrecorded, _) => totals.has_unrecorded_keys = true,
                _ => {}
            }
        }
        for ((chunk, state), slots) in slots_by_change {
            totals.mutations.push(Mutation::SetState { chunk, slots, state, detail: TransitionData::None });
        }
        Ok(())
    }

    /// Returns, for each row, whether it was overwritten.
    ///
    /// The write is conditional on `expected_versions`. They were read before the source rows, so a target record is
    /// never replaced by older data.
    fn overwrite_records(
        &self,
        snapshot: &ComparisonSnapshot,
        mismatches: &[(usize, ClassifiedMismatch)],
        expected_versions: Vec<u64>,
    ) -> Result<Vec<bool>> {
        let ComparisonSnapshot { chunk, ledger_records, .. } = snapshot;
        let target = &self.context.bound_job.target;
        let transformer = &self.context.bound_job.tables[chunk.table_index].transformer;
        let mut is_selected = vec![false; chunk.len()];
        for &(row_index, _) in
            mismatches.iter().filter(|(_, mismatch)| mismatch.repair_action == RepairAction::Overwrite)
        {
            // If target keys can collide, the row found for an undelivered record belongs to another record.
            is_selected[row_index] =
                matches!(ledger_records[row_index].status, LedgerStatus::Done | LedgerStatus::Kept)
                    || (!target.can_collide(chunk.table_index)
                        && target.find_destination_by_key(transformer, chunk, row_index as u32).is_some());
        }
        if !is_selected.contains(&true) {
            return Ok(is_selected);
        }
        let filter_batch = |batch: &Batch| {
            batch.with_row_indices(
                batch.row_indices.iter().copied().filter(|&row_index| is_selected[row_index as usize]).collect(),
            )
        };
        let batches = Vec::from_iter(snapshot.batches.iter().map(filter_batch));
        let results = self.client.replace_records(&batches, expected_versions)?;
        Ok(results.iter().map(|result| result.outcome == RecordOutcome::Stored).collect())
    }
}
