//! Reconciles the tables that can be counted: a MySQL target's, and the association tables.
//!
//! Others may write to them too, so a count is compared with the done records plus the surplus of the last check. Any
//! other count has every record looked for.

use std::collections::{BTreeMap, BTreeSet};

use super::boundary::Boundary;
use super::losses::Losses;
use super::overwrites::{check_overwrites, check_reused_ids};
use super::sample::{self, Ranks};
use super::search::{RecordSearch, Selection, count_slots};
use crate::config::OnConflict;
use crate::error::Result;
use crate::mysql::Connection;
use crate::record::ChunkId;
use crate::targets::{Addressing, RelationalStore, RowCount};

/// Looked for even if the count is as expected, since as many rows may have been added as were lost.
const SAMPLED_CHUNK_COUNT: usize = 16;
const SAMPLED_RECORDS_PER_CHUNK: u64 = 64;

/// Tables of the target, and all the bound tables that write to them.
struct TableGroup {
    name: String,
    table_indices: Vec<usize>,
    surplus: i64,
    /// `None` before the first check.
    expected_surplus: Option<i64>,
}

pub fn reconcile_target_counts(
    search: &mut RecordSearch<'_>,
    store: &dyn RelationalStore,
    boundary: Boundary,
    losses: &mut Losses,
) -> Result<()> {
    let context = search.context;
    let counts = context.retry_during_outage("target", || store.count_rows(context.ledger))?;
    let overwrites = context.capabilities.on_conflict == OnConflict::Update;
    let mut matching_tables = Vec::new();
    for RowCount { source_table_indices, row_count } in merge_by_source_table(counts) {
        let Some(group) = create_group(search, "target", source_table_indices, row_count)? else { continue };
        if let Some(&table_index) = group.table_indices.iter().find(|&&table_index| !search.has_key(table_index)) {
            if is_keyless_copy_incomplete(search, table_index, group.name, row_count, boundary)? {
                losses.keyless_tables.push(table_index);
            }
            continue;
        }
        let expected_surplus = get_expected_surplus(search, &group, boundary);
        if overwrites && expected_surplus > 0 && row_count as i64 == group.surplus {
            search
                .checkpoint
                .prefilled_tables
                .extend(group.table_indices.iter().map(|&table_index| context.table_ids[table_index]));
        }
        // An overwrite adds no row, so before the end only a table with fewer rows than records needs a search.
        let min_surplus = if overwrites { expected_surplus.min(0) } else { expected_surplus };
        let mut reopened_count = 0;
        if is_count_unexpected(group.surplus, expected_surplus, min_surplus, boundary) {
            reopened_count += search_group(search, &group, row_count, expected_surplus, losses)?;
        } else {
            matching_tables.extend(&group.table_indices);
        }
        if boundary == Boundary::Completion {
            if overwrites {
                reopened_count += check_overwrites(search, &group.table_indices, losses)?;
            }
            search.checkpoint.surpluses.insert(group.name, group.surplus + reopened_count as i64);
        }
    }
    if boundary == Boundary::Completion {
        let mut table_indices = Vec::new();
        for table_index in matching_tables {
            if search.get_addressing(table_index)? != Addressing::ByRow {
                table_indices.push(table_index);
            }
        }
        let mut ranks = Ranks::new();
        for chunk in sample_chunks(search, &table_indices)? {
            sample::add_spread(&mut ranks, &[chunk], SAMPLED_RECORDS_PER_CHUNK, 1);
            sample::add_last(&mut ranks, chunk, 1);
        }
        if !search.search_all(Selection::from_ranks(ranks))?.absent.is_empty() {
            losses.absent.extend(search.search_all(search.select_all(&table_indices)?)?.absent);
            check_reused_ids(search, &table_indices, losses)?;
        }
    }
    Ok(())
}

/// Looks for each record of the group. Returns how many are absent.
fn search_group(
    search: &RecordSearch<'_>,
    group: &TableGroup,
    row_count: u64,
    expected_surplus: i64,
    losses: &mut Losses,
) -> Result<usize> {
    log::info!("the row count of the {} is not as expected; looking for each record", group.name);
    let result = search.search_all(search.select_all(&group.table_indices)?)?;
    let absent_count = count_slots(&result.absent);
    // Any further row may be a record under values that its source row no longer has.
    let allowed_surplus =
        if search.context.capabilities.on_conflict == OnConflict::Fail { expected_surplus.max(0) } else { 0 };
    let is_every_row_explained = row_count as i64 - result.found_count as i64 <= allowed_surplus;
    for (chunk, slots) in result.absent {
        if is_every_row_explained || search.get_addressing(search.get_table_index(chunk))? != Addressing::ByRow {
            losses.absent.insert(chunk, slots);
        } else {
            losses.uncertain.insert(chunk, slots);
        }
    }
    check_reused_ids(search, &group.table_indices, losses)?;
    Ok(absent_count)
}

/// A table with no key can only be counted. Its source is counted too, since the application may change both.
fn is_keyless_copy_incomplete(
    search: &mut RecordSearch<'_>,
    table_index: usize,
    name: String,
    row_count: u64,
    boundary: Boundary,
) -> Result<bool> {
    let context = search.context;
    let bound_table = &search.context.bound_job.tables[table_index];
    let counts = context.load_counts(table_index)?;
    let endpoint = &context.bound_job.job.source.databases[bound_table.source_index].endpoint;
    let count_source_rows = || {
        let mut connection = Connection::read_only(endpoint).without_statement_timeout();
        context.retry_during_outage("source", || bound_table.source.count_rows(&mut connection))
    };
    let foreign_count = search.checkpoint.surpluses.get(&name).map_or(0, |surplus| *surplus.max(&0) as u64);
    let own_count = row_count.saturating_sub(foreign_count);
    if matches!(boundary, Boundary::Start { .. }) {
        // New source rows can only be copied by starting again.
        let is_read = context
            .ledger
            .load_tables()?
            .iter()
            .any(|(id, record)| *id == context.table_ids[table_index] && record.unread_ranges.is_empty());
        return Ok(is_read && own_count + (counts.read - counts.done) < count_source_rows()?);
    }
    if own_count == counts.done {
        return Ok(false);
    }
    let source_count = count_source_rows()?;
    let is_incomplete = own_count < counts.done.min(source_count);
    if boundary == Boundary::Completion && !is_incomplete {
        search.checkpoint.surpluses.insert(name, row_count.saturating_sub(counts.done.max(source_count)) as i64);
    }
    Ok(is_incomplete)
}

pub fn reconcile_association_counts(
    search: &mut RecordSearch<'_>,
    is_adopting: bool,
    boundary: Boundary,
    losses: &mut Losses,
) -> Result<()> {
    let context = search.context;
    let mut connections = BTreeMap::new();
    let mut matching_tables = Vec::new();
    for table_index in search.table_indices.clone() {
        let Some(association) = &context.bound_job.tables[table_index].association else { continue };
        let connect = || Connection::read_only(&association.endpoint).without_statement_timeout();
        let connection = connections.entry(association.endpoint.address()).or_insert_with(connect);
        let row_count = context
            .retry_during_outage("association", || association.to_target_table().count_rows(connection))?
            .unwrap_or(0);
        let Some(group) = create_group(search, "association table", vec![table_index], row_count)? else { continue };
        let expected_surplus = get_expected_surplus(search, &group, boundary);
        // Adopted rows turn from surplus into records.
        let min_surplus = if is_adopting { 0 } else { expected_surplus };
        if !is_count_unexpected(group.surplus, expected_surplus, min_surplus, boundary) {
            matching_tables.push(table_index);
            continue;
        }
        let unlinked = search.find_unlinked(&search.get_done_chunks(&[table_index])?, None)?;
        if boundary == Boundary::Completion {
            search.checkpoint.surpluses.insert(group.name, group.surplus + count_slots(&unlinked) as i64);
        }
        losses.unlinked.extend(unlinked);
    }
    if boundary != Boundary::Completion {
        return Ok(());
    }
    let sample = sample_chunks(search, &matching_tables)?;
    if !search.find_unlinked(&sample, Some(SAMPLED_RECORDS_PER_CHUNK))?.is_empty() {
        losses.unlinked.extend(search.find_unlinked(&search.get_done_chunks(&matching_tables)?, None)?);
    }
    Ok(())
}

/// `None` if this run processes none of the tables.
fn create_group(
    search: &RecordSearch<'_>,
    kind: &str,
    table_indices: Vec<usize>,
    row_count: u64,
) -> Result<Option<TableGroup>> {
    if !table_indices.iter().any(|table_index| search.table_indices.contains(table_index)) {
        return Ok(None);
    }
    let done_count: u64 = search.get_done_chunks(&table_indices)?.iter().map(|(_, done_count)| done_count).sum();
    let labels = BTreeSet::from_iter(
        table_indices.iter().map(|&table_index| search.context.bound_job.tables[table_index].source.format_label()),
    );
    let name = format!("{kind} of `{}`", Vec::from_iter(labels).join("`, `"));
    let surplus = row_count as i64 - done_count as i64;
    let expected_surplus = search.checkpoint.surpluses.get(&name).copied().or((done_count == 0).then_some(surplus));
    Ok(Some(TableGroup { name, table_indices, surplus, expected_surplus }))
}

/// Records the rows that were there before the job. A ledger with deliveries and no checkpoint expects none.
fn get_expected_surplus(search: &mut RecordSearch<'_>, group: &TableGroup, boundary: Boundary) -> i64 {
    let expected_surplus = group.expected_surplus.unwrap_or(0);
    if matches!(boundary, Boundary::Start { .. }) {
        search.checkpoint.surpluses.insert(group.name.clone(), expected_surplus);
    }
    expected_surplus
}

/// The latest chunk, and others at random.
fn sample_chunks(search: &RecordSearch<'_>, table_indices: &[usize]) -> Result<Vec<(ChunkId, u64)>> {
    let mut chunks = search.get_done_chunks(table_indices)?;
    let latest = chunks.pop();
    Ok(fastrand::choose_multiple(chunks, SAMPLED_CHUNK_COUNT - 1).into_iter().chain(latest).collect())
}

/// Before the end, records in doubt may add to the surplus, and the check at the end covers what that hides.
fn is_count_unexpected(surplus: i64, expected_surplus: i64, min_surplus: i64, boundary: Boundary) -> bool {
    if boundary == Boundary::Completion { surplus != expected_surplus } else { surplus < min_surplus }
}

/// Adds up the tables that share a source table, since the ledger does not say which of them has a record.
fn merge_by_source_table(counts: Vec<RowCount>) -> Vec<RowCount> {
    let mut groups: Vec<RowCount> = Vec::new();
    let mut seen_indices = BTreeSet::new();
    for mut count in counts {
        if count.source_table_indices.iter().any(|table_index| seen_indices.contains(table_index)) {
            let table_indices = count.source_table_indices.clone();
            for group in groups.extract_if(.., |group| {
                group.source_table_indices.iter().any(|table_index| table_indices.contains(table_index))
            }) {
                count.row_count += group.row_count;
                count.source_table_indices.extend(group.source_table_indices);
            }
            count.source_table_indices.sort_unstable();
            count.source_table_indices.dedup();
        }
        seen_indices.extend(count.source_table_indices.iter().copied());
        groups.push(count);
    }
    groups
}
