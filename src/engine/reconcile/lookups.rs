//! Reconciles a target that cannot be counted, by looking up a sample of records.

use std::collections::{BTreeMap, btree_map};
use std::time::{Duration, Instant};

use hashbrown::HashSet;

use super::boundary::Boundary;
use super::losses::Losses;
use super::sample::{self, Ranks};
use super::search::{RecordSearch, SearchResult, Selection, SlotsByChunk, count_slots};
use crate::engine::interruption::Interruptions;
use crate::error::{Result, fatal};
use crate::record::{Cause, ChunkId, State, format_key};
use crate::targets::Addressing;

/// Spread over all done records, and before the end over the unchecked ones too.
const BASE_SAMPLE_SIZE: u64 = 16;
/// At the end, one lookup for this many requests since the last check, within these limits.
const REQUESTS_PER_LOOKUP: u64 = 50;
const FINAL_SAMPLE_SIZES: (u64, u64) = (64, 1000);
const EDGE_RECORD_COUNT: u64 = 4;
const MAX_LATEST_TABLE_COUNT: usize = 16;
/// A lookup by the row's values also misses a row that changed. Changes are scattered, and losses are consecutive.
const RUN_LENGTH_BY_ROW: usize = 3;
const FIRST_POLL_INTERVAL: Duration = Duration::from_millis(30);

pub fn reconcile_by_sample(
    search: &mut RecordSearch<'_>,
    interruptions: &Interruptions,
    boundary: Boundary,
    losses: &mut Losses,
) -> Result<()> {
    let chunks = search.get_done_chunks(&search.table_indices)?;
    let mut tables_by_row = Vec::new();
    for &table_index in &search.table_indices {
        if search.get_addressing(table_index)? == Addressing::ByRow {
            tables_by_row.push(table_index);
        }
    }
    let run_length = if tables_by_row.is_empty() { 1 } else { RUN_LENGTH_BY_ROW };
    let result =
        find_absent_after_lag(search, choose_sample(search, interruptions, &chunks, boundary, run_length as u64)?)?;
    if result.found_count == 0 && result.unchecked_count > 0 {
        return Err(fatal!(
            "the target answered none of {} lookups, so the delivered records cannot be confirmed; check \
                 [target.lookup], and run again",
            result.unchecked_count
        ));
    }
    if result.found_count == 0 && !result.absent.is_empty() {
        return Err(fatal!(
            "the target holds none of the {} delivered records that were looked up, so nothing more is sent. If \
                 the credentials are those of another tenant or account, change them back, or give this job its own \
                 `state`. If the lookup is wrong, correct it. If the target was emptied, start over with \
                 `rowferry reset JOB --yes --target`",
            count_slots(&result.absent)
        ));
    }
    let is_loss = |(chunk, slots): (&ChunkId, &Vec<u32>)| {
        let is_run = |slots: &[u32]| slots[run_length - 1] - slots[0] < 2 * run_length as u32;
        !tables_by_row.contains(&search.get_table_index(*chunk)) || slots.windows(run_length).any(is_run)
    };
    let sampled_losses =
        SlotsByChunk::from_iter(result.absent.into_iter().filter(|(chunk, slots)| is_loss((chunk, slots))));
    let had_canaries = !search.checkpoint.canaries.is_empty();
    let Some(confirmed_tables) = check_canaries(search)? else { return Ok(()) };
    if sampled_losses.is_empty() && !had_canaries {
        return Ok(());
    }
    let needs_canary = |table_index: usize| {
        search.context.capabilities.needs_job_lock()
            && !tables_by_row.contains(&table_index)
            && !confirmed_tables.contains(&table_index)
    };
    let mut absent = sampled_losses;
    if had_canaries || !absent.keys().all(|&chunk| needs_canary(search.get_table_index(chunk))) {
        log::warn!("the target lacks delivered records that were looked up; looking up every record");
        search.executor.dispatcher.lock_state().adapts_to_lookups = true;
        let result = search.search_all(search.select_all(&search.table_indices)?);
        search.executor.dispatcher.lock_state().adapts_to_lookups = false;
        absent = result?.absent;
    }
    let mut canaries = BTreeMap::new();
    for (chunk, slots) in absent {
        let table_index = search.get_table_index(chunk);
        if tables_by_row.contains(&table_index) {
            losses.uncertain.insert(chunk, slots);
        } else if !needs_canary(table_index) {
            losses.absent.insert(chunk, slots);
        } else if let btree_map::Entry::Vacant(canary) = canaries.entry(chunk.table) {
            canary.insert((chunk.number, slots[0]));
            losses.absent.insert(chunk, vec![slots[0]]);
        }
    }
    search.checkpoint.canaries = canaries;
    Ok(())
}

/// Returns the tables whose canary is found, or `None` while one is still to be sent.
fn check_canaries(search: &RecordSearch<'_>) -> Result<Option<Vec<usize>>> {
    let mut confirmed_tables = Vec::new();
    for (&table_id, &(number, slot)) in &search.checkpoint.canaries {
        let Some(&table_index) =
            search.indices_by_table_id.get(&table_id).filter(|table_index| search.table_indices.contains(table_index))
        else {
            continue;
        };
        let chunk = ChunkId { table: table_id, number };
        let records = search.context.ledger.load_records(chunk)?;
        let is_invisible = match records.states[slot as usize] {
            state if state.is_pending() => return Ok(None),
            // After a loss, a record becomes done only when the lookup has found it.
            State::Done if !search.checkpoint.is_resolved(chunk, slot) => {
                confirmed_tables.push(table_index);
                false
            }
            // The target acknowledged each send, and the lookup never found it.
            State::Failed => {
                matches!(
                    records.metadata_log.resolve_by_slot(&records.states)[slot as usize].get_cause(),
                    Some(Cause::InvalidResponse | Cause::Http(202))
                )
            }
            _ => false,
        };
        if is_invisible {
            return Err(fatal!(
                "the lookup does not find the record {} of `{}`, although it was delivered again, so no other \
                     record is sent again. Correct [target.lookup] so that it finds every record of this table, delete \
                     any extra copies of that record, and mark it with `rowferry resolve JOB --as done --key KEY`",
                format_key(records.keys.get(slot as usize)),
                search.context.bound_job.tables[table_index].source.format_label()
            ));
        }
    }
    Ok(Some(confirmed_tables))
}

fn choose_sample(
    search: &RecordSearch<'_>,
    interruptions: &Interruptions,
    chunks: &[(ChunkId, u64)],
    boundary: Boundary,
    run_length: u64,
) -> Result<Vec<(ChunkId, Selection)>> {
    let unchecked = Vec::from_iter(chunks.iter().copied().filter(|(chunk, _)| search.checkpoint.has_unchecked(*chunk)));
    let request_count =
        unchecked.iter().map(|(_, count)| count).sum::<u64>() / search.context.limits.max_write_batch_size as u64;
    let size = match boundary {
        Boundary::Completion => (request_count / REQUESTS_PER_LOOKUP).clamp(FINAL_SAMPLE_SIZES.0, FINAL_SAMPLE_SIZES.1),
        Boundary::Start { .. } | Boundary::Reconnect => BASE_SAMPLE_SIZE,
    };
    let mut ranks = Ranks::new();
    sample::add_spread(&mut ranks, &unchecked, size, run_length);
    if unchecked.len() < chunks.len() {
        // A run that delivers nothing has no check at its end.
        let size =
            if boundary == (Boundary::Start { has_work: false }) { FINAL_SAMPLE_SIZES.0 } else { BASE_SAMPLE_SIZE };
        sample::add_spread(&mut ranks, chunks, size, run_length);
    }
    // An old backup may hold only these, which tells a restored target from another tenant's.
    if let Some(&earliest) = chunks.first() {
        sample::add_first(&mut ranks, earliest, EDGE_RECORD_COUNT);
    }
    let latest_chunks = chunks.chunk_by(|a, b| a.0.table == b.0.table).filter_map(<[_]>::last);
    for &latest in latest_chunks.rev().take(MAX_LATEST_TABLE_COUNT) {
        sample::add_last(&mut ranks, latest, EDGE_RECORD_COUNT);
    }
    let mut selections: BTreeMap<_, _> = ranks.into_iter().map(|(chunk, ranks)| (chunk, (ranks, Vec::new()))).collect();
    let mut records_at_risk = interruptions.take_records_at_risk(search.context.ledger)?;
    let done_chunks = HashSet::<ChunkId>::from_iter(chunks.iter().map(|(chunk, _)| *chunk));
    records_at_risk.retain(|(chunk, _)| done_chunks.contains(chunk));
    for (chunk, slot) in records_at_risk {
        selections.entry(chunk).or_default().1.extend(slot.saturating_sub(run_length as u32 - 1)..=slot);
    }
    Ok(selections.into_iter().map(|(chunk, (ranks, slots))| (chunk, Selection::Sample { ranks, slots })).collect())
}

/// Looks again for absent records that were delivered lately, until the lookup's `wait` has passed.
fn find_absent_after_lag(search: &RecordSearch<'_>, selections: Vec<(ChunkId, Selection)>) -> Result<SearchResult> {
    let visibility_delay = if search.context.capabilities.has_user_defined_lookup() {
        search.context.capabilities.visibility_delay
    } else {
        Duration::ZERO
    };
    let (deadline, mut interval) = (Instant::now() + visibility_delay, FIRST_POLL_INTERVAL);
    let mut started_at = Instant::now();
    let mut result = search.find_absent(selections)?;
    while started_at < deadline && result.absent.keys().any(|&chunk| search.checkpoint.has_unchecked(chunk)) {
        search.context.cancellation.sleep(interval.min(deadline.saturating_duration_since(Instant::now())));
        (started_at, interval) = (Instant::now(), 3 * interval);
        let retried = search
            .find_absent(result.absent.into_iter().map(|(chunk, slots)| (chunk, Selection::Slots(slots))).collect())?;
        result = SearchResult { found_count: result.found_count + retried.found_count, ..retried };
    }
    Ok(result)
}
