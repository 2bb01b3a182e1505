//! Looks up records that the ledger has never sent. If the target holds one, another ledger has delivered it, and a
//! second send would double it.

use super::search::RecordSearch;
use crate::engine::read_scheduler::{ReadResult, ReaderConnections};
use crate::engine::read_task::ReadTask;
use crate::error::{Result, fatal};
use crate::mysql::Connection;
use crate::record::{KeyRange, State, StringList, ValueType, format_key};
use crate::source::SourceTable;
use crate::targets::Addressing;

/// How far into each range the keys are read.
const SCANNED_KEY_COUNT: usize = 4096;
/// Evenly spaced probes among those keys, and again over the rest of an integer range.
const SPREAD_PROBE_COUNT: usize = 16;
const PROBED_CHUNK_COUNT: usize = 4;

pub fn check_not_delivered(search: &RecordSearch<'_>, tasks: &[(usize, ReadTask)]) -> Result<()> {
    let mut probes = Vec::new();
    let mut probed_chunk_count = 0;
    for (table_index, task) in tasks {
        if matches!(task, ReadTask::Pending(_)) {
            if probed_chunk_count == PROBED_CHUNK_COUNT || get_unsent_keys(search, task)?.is_empty() {
                continue;
            }
            probed_chunk_count += 1;
        }
        probes.push((*table_index, task));
    }
    search.client.run_tasks(
        probes,
        |connections, table_index, task| probe_records(search, connections, table_index, task),
        || {},
    )
}

fn get_unsent_keys(search: &RecordSearch<'_>, task: &ReadTask) -> Result<StringList> {
    let ReadTask::Pending(chunk) = task else { return Ok(StringList::default()) };
    let records = search.context.ledger.load_records(*chunk)?;
    let unsent = records.keys.iter().zip(&records.states).filter(|(_, state)| **state == State::Unsent);
    Ok(unsent.map(|(key, _)| key).collect())
}

fn probe_records<W>(
    search: &RecordSearch<'_>,
    connections: &mut ReaderConnections,
    table_index: usize,
    task: &ReadTask,
) -> Result<ReadResult<W>> {
    let source = &search.context.bound_job.tables[table_index].source;
    let probed_keys = match task {
        ReadTask::Range(bounds) | ReadTask::Split { bounds, .. } => {
            let page = source.scan_keys(
                &mut connections.source,
                bounds,
                search.context.limit_by_row_rate(SCANNED_KEY_COUNT),
            )?;
            let mut keys = sample_keys(&page.keys);
            if let Some(last_key) = page.keys.last().filter(|_| !page.is_last) {
                let remaining = KeyRange {
                    start_exclusive: Some(last_key.to_owned()),
                    end_inclusive: bounds.end_inclusive.clone(),
                };
                add_distant_keys(source, &mut connections.source, &remaining, &mut keys)?;
            }
            keys
        }
        pending => sample_keys(&get_unsent_keys(search, pending)?),
    };
    if probed_keys.is_empty() {
        return Ok(ReadResult::default());
    }
    let needs_rows = search.get_addressing(table_index)? != Addressing::ByKey;
    let (keys, batches) = search.create_batches(connections, table_index, probed_keys.iter(), needs_rows)?;
    let results = search.client.locate_records(keys.len(), &batches)?;
    match results.iter().position(|result| result.outcome.is_found()) {
        None => Ok(ReadResult::default()),
        Some(index) => Err(fatal!(
            "the target already holds the record {} of `{}`, which the ledger in {} has never sent, so nothing \
                 more is sent. If this job was renamed or moved, set `state` to its ledger. If the ledger was lost or \
                 is an old copy, `rowferry run JOB --adopt` looks each record up before it sends it",
            format_key(keys.get(index)),
            source.format_label(),
            search.context.ledger.directory().display()
        )),
    }
}

/// Dense at the start, since the other run may have been a short trial.
fn sample_keys(keys: &StringList) -> StringList {
    let spacing = keys.len().div_ceil(SPREAD_PROBE_COUNT).max(SPREAD_PROBE_COUNT);
    let is_probed =
        |position: usize| position.is_power_of_two() || position.is_multiple_of(spacing) || position == keys.len();
    keys.iter().zip(1..).filter(|(_, position)| is_probed(*position)).map(|(key, _)| key).collect()
}

/// The other run may have had another `where`, or may have failed on the first rows.
fn add_distant_keys(
    source: &SourceTable,
    connection: &mut Connection,
    range: &KeyRange,
    keys: &mut StringList,
) -> Result<()> {
    let first_value = range.start_exclusive.as_deref().and_then(|key| key.parse::<i128>().ok());
    let is_integer = source.get_key_types() == [ValueType::Integer];
    if let (true, Some(first_value), Ok(last_value)) = (is_integer, first_value, range.end_inclusive.parse::<i128>()) {
        let get_boundary = |part: usize| {
            (first_value + (last_value - first_value) * part as i128 / SPREAD_PROBE_COUNT as i128).to_string()
        };
        for part in 0..SPREAD_PROBE_COUNT {
            let part_range =
                KeyRange { start_exclusive: Some(get_boundary(part)), end_inclusive: get_boundary(part + 1) };
            source.scan_keys(connection, &part_range, 1)?.keys.iter().for_each(|key| keys.push(key));
        }
    }
    if keys.last() != Some(&range.end_inclusive) {
        let last_keys = source.fetch_keys(connection, &StringList::from_iter([range.end_inclusive.as_str()]))?;
        last_keys.iter().for_each(|key| keys.push(key));
    }
    Ok(())
}
