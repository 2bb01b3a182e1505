//! `retry` and `resolve`: converts a selection of records into ledger mutations. The caller applies them.

mod key_list;

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;

use hashbrown::HashMap;
use key_list::{KeyList, ListedKey};

use crate::error::{Error, Result, fatal, suggest_name, usage};
use crate::ledger::{ChunkHeader, Ledger, Mutation, TransitionData};
use crate::record::{Cause, ChunkId, RecordError, State, StringList, encode_key, format_key};
use crate::report::csv_reader::{self, RecordReference};
use crate::report::records::{LedgerTable, RecordView};
use crate::report::{TableFilter, format_quantity};

pub enum RecordSelection {
    All,
    File(PathBuf),
    Single { key_parts: Vec<String>, remote_id: Option<String> },
}

pub fn build_retry_mutations(
    ledger: &Ledger,
    filter: &TableFilter,
    selection: &RecordSelection,
    cause: Option<&str>,
    includes_unknown: bool,
) -> Result<Vec<Mutation>> {
    let mut slots_by_group = BTreeMap::<(ChunkId, bool), Vec<u32>>::new();
    let mut excluded_unknown_count = 0;
    let mut seen_causes = Vec::new();
    let selected_cause = cause.map(|code| Cause::from_code(&code.to_ascii_lowercase()));
    let includes_pipe_skips = selected_cause == Some(Cause::PipeSkipped);
    visit_selected(ledger, filter, selection, includes_pipe_skips, |record, _| {
        if record.state.has_error() && !seen_causes.iter().any(|seen| seen == record.metadata.cause) {
            seen_causes.push(record.metadata.cause.to_owned());
        }
        match record.state {
            _ if selected_cause.is_some() && selected_cause != record.metadata.get_cause() => {}
            State::Unknown if !includes_unknown => excluded_unknown_count += 1,
            State::Skipped if !includes_pipe_skips => {}
            State::Failed | State::Unknown | State::Skipped => {
                let is_unknown = record.state == State::Unknown;
                slots_by_group.entry((record.chunk, is_unknown)).or_default().push(record.slot);
            }
            _ => {}
        }
        Ok(())
    })?;
    if excluded_unknown_count > 0 {
        let excluded = format_quantity(excluded_unknown_count, "unknown record");
        log::warn!("{excluded} will not be retried; add --unknown to include unknown records");
    } else if slots_by_group.is_empty() {
        let hint = cause.map_or_default(|cause| {
            format!(" with cause `{cause}`{}", suggest_name(cause, seen_causes.iter().map(String::as_str)))
        });
        log::warn!("none of the selected records has failed{hint}");
    }
    let build_mutation = |((chunk, is_unknown), slots)| Mutation::SetState {
        chunk,
        slots,
        state: if is_unknown { State::Sending } else { State::Unsent },
        detail: TransitionData::None,
    };
    Ok(slots_by_group.into_iter().map(build_mutation).collect())
}

/// The selected records of one chunk.
#[derive(Default)]
struct ResolvedRecords {
    slots: Vec<u32>,
    /// One for each slot, or empty if the job stores no remote ids.
    remote_ids: StringList,
}

pub fn build_resolve_mutations(
    ledger: &Ledger,
    filter: &TableFilter,
    selection: &RecordSelection,
    as_done: bool,
) -> Result<Vec<Mutation>> {
    let requires_remote_id = as_done && ledger.get_job_metadata()?.has_remote_ids;
    let mut records_by_chunk = BTreeMap::<ChunkId, ResolvedRecords>::new();
    let mut already_done_count = 0;
    visit_selected(ledger, filter, selection, false, |record, remote_id| {
        if matches!(record.state, State::Done | State::Delivered) {
            already_done_count += 1;
            return Ok(());
        }
        if requires_remote_id && !(1..=255).contains(&remote_id.chars().count()) {
            return Err(usage!(
                "the record {} needs the remote id that the target assigned to it (1 to 255 characters); \
                 specify --remote-id, or add a `remote_id` column",
                format_key(record.key)
            ));
        }
        let resolved = records_by_chunk.entry(record.chunk).or_default();
        resolved.slots.push(record.slot);
        if requires_remote_id {
            resolved.remote_ids.push(remote_id);
        }
        Ok(())
    })?;
    if already_done_count > 0 {
        log::warn!("{} already done and not changed", format_quantity(already_done_count, "selected record"));
    }
    let build_mutation = |(chunk, ResolvedRecords { slots, remote_ids })| {
        if as_done {
            return Mutation::SetState {
                chunk,
                slots,
                state: State::Delivered,
                detail: TransitionData::RemoteIds(remote_ids),
            };
        }
        let reason = RecordError::new(Cause::Operator, "resolved as skipped");
        Mutation::SetState { chunk, slots, state: State::Skipped, detail: TransitionData::Error(reason) }
    };
    Ok(records_by_chunk.into_iter().map(build_mutation).collect())
}

/// Visits each selected record with the remote id that was given for it. A key that is not in the ledger is an error.
fn visit_selected(
    ledger: &Ledger,
    filter: &TableFilter,
    selection: &RecordSelection,
    includes_pipe_skips: bool,
    mut visit: impl FnMut(RecordView<'_>, &str) -> Result<()>,
) -> Result<()> {
    let tables = filter.load_tables(ledger)?;
    let has_retryable_records = |header: &ChunkHeader| {
        header.counts.failed + header.counts.unknown > 0
            || (includes_pipe_skips && header.has_cause(&Cause::PipeSkipped))
    };
    if let RecordSelection::All = selection {
        for table in &tables {
            table.visit_records(ledger, has_retryable_records, |record| visit(record, ""))?;
        }
        return Ok(());
    }
    let input_error = |line: Option<u64>, message: String| match (selection, line) {
        (RecordSelection::File(path), Some(line)) => {
            usage!("{}, line {line}: {message}. Nothing was changed", path.display())
        }
        _ => usage!("{message}"),
    };
    let directory = ledger.directory();
    let temp_file_error = |error: io::Error| {
        fatal!("cannot use a temporary file in {}: {error}; free some space. Nothing was changed", directory.display())
    };
    let mut listed_keys = KeyList::create(directory, tables.len()).map_err(temp_file_error)?;
    // The minimum and maximum listed key of each table.
    let mut key_ranges: Vec<Option<(String, String)>> = vec![None; tables.len()];
    let mut table_indices = HashMap::new();
    let mut add_key = |RecordReference { line, source, table, key_parts, guid, remote_id }: RecordReference| {
        let table_index = table_indices
            .entry((source, table))
            .or_insert_with_key(|(source, table)| find_table(&tables, filter, source, table));
        let Some(table_index) = table_index.clone().map_err(|message| input_error(line, message))? else {
            return Ok(());
        };
        let key = build_key(&tables[table_index], &key_parts).map_err(|message| input_error(line, message))?;
        let (min_key, max_key) = key_ranges[table_index].get_or_insert_with(|| (key.clone(), key.clone()));
        (*min_key, *max_key) = ChunkHeader::compute_key_extent([min_key.as_str(), max_key, &key].into_iter());
        let listed_key = ListedKey { table_index, key, line, guid, remote_id };
        match listed_keys.insert(&listed_key).map_err(temp_file_error)? {
            Some(previous) if previous.remote_id != listed_key.remote_id => {
                Err(input_error(line, "this key is listed on an earlier line with another remote id".into()))
            }
            _ => Ok(()),
        }
    };
    if let RecordSelection::File(path) = selection {
        csv_reader::read_references(path, add_key)?;
    } else if let RecordSelection::Single { key_parts, remote_id } = selection {
        let remote_id = remote_id.clone().unwrap_or_default();
        add_key(RecordReference { key_parts: key_parts.clone(), remote_id, ..RecordReference::default() })?;
    }
    for (table_index, (table, key_range)) in tables.iter().zip(key_ranges).enumerate() {
        let Some((min_key, max_key)) = key_range else { continue };
        let mut chunk_headers = ledger.load_headers(table.id)?;
        // Listed keys are usually in the chunks that have failures, so those are searched first.
        chunk_headers.sort_by_key(|(_, header)| !has_retryable_records(header));
        for (chunk, _) in chunk_headers.into_iter().filter(|(_, header)| header.may_contain(&min_key, &max_key)) {
            if listed_keys.is_empty(table_index) {
                break;
            }
            table.visit_chunk(ledger, chunk, |record| {
                let Some(listed_key) = listed_keys.remove(table_index, record.key).map_err(temp_file_error)? else {
                    return Ok(());
                };
                let ListedKey { line, guid: listed_guid, remote_id, .. } = listed_key;
                if !listed_guid.is_empty() && !record.with_guid(|guid| guid.eq_ignore_ascii_case(&listed_guid)) {
                    let message = format!("the GUID does not belong to the key {}", format_key(record.key));
                    return Err(add_spreadsheet_hint(input_error(line, message), line));
                }
                visit(record, &remote_id)
            })?;
        }
        if let Some(ListedKey { key, line, .. }) = listed_keys.find_first(table_index).map_err(temp_file_error)? {
            let message =
                format!("the ledger has no key {} in `{}`", format_key(&key), table.checkpoint.format_label());
            return Err(add_spreadsheet_hint(input_error(line, message), line));
        }
    }
    Ok(())
}

/// The hint applies only to a key from a file, which has a `line`.
fn add_spreadsheet_hint(error: Error, line: Option<u64>) -> Error {
    const HINT: &str = ". A spreadsheet drops `+` and leading zeros, rounds long numbers and rewrites dates; import the key columns as text";
    usage!("{error}{}", if line.is_some() { HINT } else { "" })
}

/// Returns the index in `tables`, or `None` if `filter` excludes the table. An empty `source` or `name` matches any.
fn find_table(tables: &[LedgerTable], filter: &TableFilter, source: &str, name: &str) -> Result<Option<usize>, String> {
    let is_match = |requested: &str, actual: &str| requested.is_empty() || requested == actual;
    let is_source_excluded = filter.source.as_ref().is_some_and(|selected| !is_match(source, selected));
    let is_table_excluded = filter.table.as_ref().is_some_and(|selected| !is_match(name, selected));
    if is_source_excluded || is_table_excluded {
        return Ok(None);
    }
    let mut candidates = (0..tables.len()).filter(|&index| {
        let checkpoint = &tables[index].checkpoint;
        is_match(source, &checkpoint.source) && is_match(name, &checkpoint.name)
    });
    match (candidates.next(), candidates.next()) {
        (Some(index), None) => Ok(Some(index)),
        (None, _) => {
            let label = [source, name].join("/");
            let label = label.trim_matches('/');
            let labels = Vec::from_iter(tables.iter().map(|table| table.checkpoint.format_label()));
            Err(format!("the job has no table `{label}`{}", suggest_name(label, labels.iter().map(String::as_str))))
        }
        _ => {
            Err("the job has several tables; select one with --table and --source, or with CSV columns of those names"
                .into())
        }
    }
}

fn build_key(table: &LedgerTable, key_parts: &[String]) -> Result<String, String> {
    match key_parts.split_at_checked(table.checkpoint.key.len().max(1)) {
        Some((key_parts, extra_parts)) if extra_parts.iter().all(String::is_empty) => Ok(encode_key(key_parts)),
        _ => Err(format!(
            "the key of `{}` is ({}); specify one value for each part",
            table.checkpoint.format_label(),
            table.checkpoint.key.join(", ")
        )),
    }
}
