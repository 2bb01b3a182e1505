//! Checks the losses that leave a row in place: one record has overwritten another, a restore has undone an overwrite,
//! or the application has reused a lost record's id.
//!
//! The ledger has no digest of a done record, so a row that differs from the source may merely have changed since. A
//! difference counts as a loss only with further evidence.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use super::losses::Losses;
use super::mismatch_runs::{MismatchRun, MismatchRuns};
use super::sample::{self, Ranks};
use super::search::{RecordSearch, Selection, SlotsByChunk};
use crate::engine::hash_spill::HashSpill;
use crate::error::Result;
use crate::record::ChunkId;
use crate::targets::RecordOutcome;

/// In a payload, above the chunk's index and the slot, so that a record whose values are stored sorts first.
const IS_DIFFERENT: u64 = 1 << 63;
/// This many consecutive deliveries that all differ are evidence of a restore.
const MIN_RESTORED_RUN_LENGTH: usize = 32;

/// Reopens every different record of a table whose latest overwrites all differ.
pub fn check_latest_overwrites(search: &RecordSearch<'_>, losses: &mut Losses) -> Result<()> {
    for &table_index in search.table_indices.iter().filter(|&&table_index| is_prefilled(search, table_index)) {
        let chunks = search.get_done_chunks(&[table_index])?;
        let mut ranks = Ranks::new();
        let mut sampled_count = 0;
        for &chunk in chunks.iter().rev() {
            let record_count = chunk.1.min(MIN_RESTORED_RUN_LENGTH as u64 - sampled_count);
            sample::add_last(&mut ranks, chunk, record_count);
            sampled_count += record_count;
        }
        ranks.retain(|_, ranks| !ranks.is_empty());
        let runs = find_mismatch_runs(search, Selection::from_ranks(ranks))?;
        if runs.iter().any(|run| run.different.len() as u64 == sampled_count) {
            let runs = find_mismatch_runs(search, search.select_all(&[table_index])?)?;
            add_records(&mut losses.outdated, runs.into_iter().flat_map(|run| run.different));
        }
    }
    Ok(())
}

/// After a loss, an `AUTO_INCREMENT` key gives the first lost ids to the application's next rows.
pub fn check_reused_ids(search: &RecordSearch<'_>, table_indices: &[usize], losses: &mut Losses) -> Result<()> {
    for &table_index in table_indices {
        let has_counter =
            search.context.bound_job.tables[table_index].source.get_key_columns().iter().any(|key| key.auto_increment);
        if has_counter && losses.absent.keys().any(|&chunk| search.get_table_index(chunk) == table_index) {
            let runs = find_mismatch_runs(search, search.select_all(&[table_index])?)?;
            add_records(
                &mut losses.displaced,
                runs.into_iter().filter(|run| run.has_absent).flat_map(|run| run.different),
            );
        }
    }
    Ok(())
}

/// Compares the records that were delivered since the last check. Returns how many were overwritten by others.
pub fn check_overwrites(search: &RecordSearch<'_>, table_indices: &[usize], losses: &mut Losses) -> Result<usize> {
    let chunks = Vec::from_iter(search.get_done_chunks(table_indices)?.into_iter().map(|(chunk, _)| chunk));
    let can_collide = table_indices.iter().any(|&table_index| search.context.bound_job.target.can_collide(table_index));
    let is_prefilled = table_indices.iter().any(|&table_index| is_prefilled(search, table_index));
    if !(can_collide || is_prefilled) || !chunks.iter().any(|&chunk| search.checkpoint.has_unchecked(chunk)) {
        return Ok(0);
    }
    // A new record may have overwritten an old one.
    let selection = if can_collide { Selection::All } else { Selection::Unchecked };
    let chunk_indices: BTreeMap<ChunkId, u64> = chunks.iter().copied().zip(0..).collect();
    let collected = Mutex::new((HashSpill::new(search.context.ledger.directory()), MismatchRuns::default()));
    let selections = chunks.iter().map(|&chunk| (chunk, selection.clone())).collect();
    search.visit_pages(selections, true, |_, page| {
        let results = search.client.compare_records(page.slots.len(), page.batches)?;
        let lacks_row_ids = can_collide && results.iter().all(|result| result.row_id.is_none());
        let located =
            if lacks_row_ids { Some(search.client.locate_records(page.slots.len(), page.batches)?) } else { None };
        let (spill, runs) = &mut *collected.lock();
        runs.add_page(page.chunk, page.slots.iter().copied().zip(results.iter().map(|result| &result.outcome)));
        for ((&slot, result), located) in page.slots.iter().zip(&results).zip(located.as_ref().unwrap_or(&results)) {
            if let Some(row_id) = located.row_id.filter(|_| can_collide) {
                let payload = chunk_indices[&page.chunk] << u32::BITS | u64::from(slot);
                let is_different = matches!(result.outcome, RecordOutcome::Different(_));
                spill.push((row_id, payload | if is_different { IS_DIFFERENT } else { 0 }))?;
            }
        }
        Ok(())
    })?;

    let (spill, runs) = collected.into_inner();
    let decode = |payload: u64| (chunks[((payload & !IS_DIFFERENT) >> u32::BITS) as usize], payload as u32);
    let mut collided = Vec::new();
    spill.visit_sorted(|entries| {
        for same_row in entries.chunk_by(|a, b| a.0 == b.0) {
            let owner = search.get_table_index(decode(same_row[0].1).0);
            for (chunk, slot) in same_row[1..].iter().map(|(_, payload)| decode(*payload)) {
                losses.collisions.entry((chunk, owner)).or_default().push(slot);
                collided.push((chunk, slot));
            }
        }
        Ok(())
    })?;
    collided.sort_unstable();
    if is_prefilled {
        let outdated = runs.into_runs().into_iter().flat_map(|run| get_outdated_records(search, run));
        add_records(&mut losses.outdated, outdated.filter(|record| collided.binary_search(record).is_err()));
    }
    Ok(collided.len())
}

fn get_outdated_records(
    search: &RecordSearch<'_>,
    MismatchRun { mut different, .. }: MismatchRun,
) -> Vec<(ChunkId, u32)> {
    if search.checkpoint.was_disconnected {
        different.retain(|&(chunk, slot)| search.checkpoint.is_unchecked(chunk, slot));
    } else {
        // A record that was sent again and still differs has a source row that keeps changing.
        different.retain(|&(chunk, _)| search.checkpoint.is_new_chunk(chunk));
        if different.len() < MIN_RESTORED_RUN_LENGTH {
            different.clear();
        }
    }
    different
}

fn find_mismatch_runs(search: &RecordSearch<'_>, selections: Vec<(ChunkId, Selection)>) -> Result<Vec<MismatchRun>> {
    let runs = Mutex::new(MismatchRuns::default());
    let selections = selections.into_iter().map(|(chunk, selection)| (chunk, selection.without_kept()));
    search.visit_pages(selections.collect(), true, |_, page| {
        let results = search.client.compare_records(page.slots.len(), page.batches)?;
        runs.lock().add_page(page.chunk, page.slots.iter().copied().zip(results.iter().map(|result| &result.outcome)));
        Ok(())
    })?;
    Ok(runs.into_inner().into_runs())
}

/// In a table that was empty before the job, a restore shows as missing rows.
fn is_prefilled(search: &RecordSearch<'_>, table_index: usize) -> bool {
    search.checkpoint.prefilled_tables.contains(&search.context.table_ids[table_index])
}

fn add_records(slots: &mut SlotsByChunk, records: impl Iterator<Item = (ChunkId, u32)>) {
    records.for_each(|(chunk, slot)| slots.entry(chunk).or_default().push(slot));
}
