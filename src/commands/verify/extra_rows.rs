//! Finds target rows that have no source row. A target table has none if its row count and key checksum equal those of
//! the records that the scan found in it.
//!
//! Otherwise, if the table stores the source key, its keys are looked up in the source. If not, rows are only counted.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use hashbrown::{HashMap, HashSet};
use parking_lot::Mutex;

use super::mismatch::{KeySummary, Mismatch, MismatchKind};
use super::verifier::Verifier;
use crate::engine::read_scheduler::{ReadResult, ReaderConnections};
use crate::error::Result;
use crate::ledger::ChunkHeader;
use crate::mysql::{Connection, Keyset, TargetTable};
use crate::record::StringList;
use crate::source::Page;
use crate::targets::TableSummary;

/// The number of a target table's keys that are in memory at once.
const KEYS_PER_PAGE: usize = 200_000;

/// The keys of a target table for which no source row is routed to that table.
struct UnmatchedKeys {
    keys: StringList,
    /// The subset of `keys` whose source rows are routed to another table.
    misrouted: HashSet<String>,
}

/// A source row that was found by a key of a target table.
struct SourceMatch {
    key: String,
    is_routed_to_table: bool,
}

impl Verifier<'_> {
    pub(super) fn find_extra_rows(&self) -> Result<()> {
        let context = self.context;
        let mut keyed_tables = self.table_indices.to_vec();
        keyed_tables.retain(|&table_index| context.bound_job.tables[table_index].source.has_key());
        let load_summaries = || {
            context.retry_during_outage("target", || {
                let mut summaries = match context.bound_job.target.as_table_store() {
                    Some(store) => store.list_target_tables(context.ledger, &keyed_tables, context.cancellation)?,
                    None => Vec::new(),
                };
                summaries.extend(context.bound_job.summarize_association_tables(&keyed_tables)?);
                Ok(summaries)
            })
        };
        let mut uncountable_tables = keyed_tables.clone();
        let mut surplus_by_name = BTreeMap::new();
        for summary in load_summaries()? {
            // The summary of an association table has no destinations.
            if !summary.destinations.is_empty() {
                uncountable_tables.retain(|table_index| !summary.source_table_indices.contains(table_index));
            }
            if let Some(target_table) = summary.mysql_table.as_ref().filter(|table| table.has_key()) {
                let stored_keys = KeySummary { count: summary.row_count, checksum: summary.key_checksum };
                if stored_keys != self.sum_found_keys(&summary) {
                    self.report_extra_keys(&summary, target_table)?;
                }
            } else if let Some(surplus) = self.count_surplus(&summary)? {
                surplus_by_name.insert(summary.name, surplus);
            }
        }
        if !surplus_by_name.is_empty() && context.cancellation.sleep(self.options.recheck_delay) {
            for summary in load_summaries()? {
                let Some(&previous_surplus) = surplus_by_name.get(&summary.name) else { continue };
                let message =
                    format!("`{}` does not store the source key, so its extra rows cannot be identified", summary.name);
                let count = self.count_surplus(&summary)?.unwrap_or(0).min(previous_surplus);
                self.report_extra_count(summary.source_table_indices[0], count, message)?;
            }
        }
        for table_index in uncountable_tables {
            self.report_removed_rows(table_index)?;
        }
        self.client.check_cancelled()
    }

    /// Sums the keys of the records that the scan found in the table of `summary`.
    fn sum_found_keys(&self, summary: &TableSummary) -> KeySummary {
        let totals = self.totals.lock();
        let mut found_keys = KeySummary::default();
        if summary.destinations.is_empty() {
            for &table_index in &summary.source_table_indices {
                found_keys += totals.table_counts[table_index].associated;
            }
        }
        for destination in &summary.destinations {
            found_keys += totals.found_by_destination.get(destination).copied().unwrap_or_default();
        }
        found_keys
    }

    /// Counts the extra rows of a table that does not store the source key. The expected count is adjusted for source
    /// rows inserted or deleted since the scan, and for rows outside `where` that this job has not delivered.
    fn count_surplus(&self, summary: &TableSummary) -> Result<Option<u64>> {
        let actual_count = summary.row_count as i64;
        let mut expected_count = self.sum_found_keys(summary).count as i64;
        for &table_index in &summary.source_table_indices {
            let table = &self.context.bound_job.tables[table_index];
            let mut connection =
                Connection::read_only(&self.context.bound_job.job.source.databases[table.source_index].endpoint);
            let row_count = self.context.retry_during_outage("source", || table.source.count_rows(&mut connection))?;
            let count_change = row_count as i64 - self.totals.lock().table_counts[table_index].read as i64;
            // A deleted row may have been in any of several shards.
            expected_count += if summary.is_routed { count_change.max(0) } else { count_change };
            if table.config.condition.is_some() && actual_count > expected_count {
                let unfiltered_count = self
                    .context
                    .retry_during_outage("source", || table.source.count_ignoring_condition(&mut connection))?;
                let filtered_out_count = unfiltered_count.saturating_sub(row_count);
                let surplus = (actual_count - expected_count) as u64;
                let undelivered_surplus = surplus.saturating_sub(self.count_removed_rows(table_index)?);
                expected_count += filtered_out_count.min(undelivered_surplus) as i64;
            }
        }
        Ok(u64::try_from(actual_count - expected_count).ok().filter(|surplus| *surplus > 0))
    }

    /// Counts the `done` records that the scan did not read: their rows were deleted or no longer match `where`.
    fn count_removed_rows(&self, table_index: usize) -> Result<u64> {
        Ok(self
            .context
            .load_counts(table_index)?
            .done
            .saturating_sub(self.totals.lock().table_counts[table_index].done))
    }

    /// For a target that cannot be counted, only the ledger shows which delivered records have no source row.
    fn report_removed_rows(&self, table_index: usize) -> Result<()> {
        // The records that have association rows were already reported by key.
        let reported_count = self.totals.lock().table_counts[table_index].extra;
        let count = self.count_removed_rows(table_index)?.saturating_sub(reported_count);
        self.report_extra_count(table_index, count, "delivered, but no longer in the source".to_owned())
    }

    /// Removes the keys of source rows outside `where` that this job has not delivered. They may belong to another job.
    fn exclude_filtered_rows(&self, summary: &TableSummary, mut extra_keys: StringList) -> Result<StringList> {
        for &table_index in &summary.source_table_indices {
            let table = &self.context.bound_job.tables[table_index];
            if table.config.condition.is_none() || extra_keys.is_empty() {
                continue;
            }
            let excluded_keys = Mutex::new(HashSet::new());
            let list_length = self.context.get_chunk_rows().min(Keyset::MAX_IN_LIST_LENGTH);
            let valid_keys = Vec::from_iter(
                extra_keys.iter().filter(|key| table.source.format_in_condition([*key].into_iter()).is_ok()),
            );
            let tasks = valid_keys.chunks(list_length).map(|keys| (table_index, keys.iter().copied().collect()));
            self.run_tasks(tasks.collect(), |connections, _, keys: &StringList| {
                let existing_keys = table.source.fetch_keys_ignoring_condition(&mut connections.source, keys)?;
                let selected_keys = table.source.fetch_keys(&mut connections.source, keys)?;
                let selected_keys: HashSet<&str> = selected_keys.iter().collect();
                let filtered_out_keys = existing_keys.iter().filter(|key| !selected_keys.contains(key));
                excluded_keys.lock().extend(filtered_out_keys.map(str::to_owned));
                Ok(ReadResult { remaining: Vec::new(), row_count: keys.len() })
            })?;
            let mut excluded_keys = excluded_keys.into_inner();
            if self.count_removed_rows(table_index)? > 0 {
                self.remove_delivered_keys(table_index, &mut excluded_keys)?;
            }
            extra_keys = extra_keys.iter().filter(|key| !excluded_keys.contains(*key)).collect();
        }
        Ok(extra_keys)
    }

    /// Removes from `keys` those that this job may have delivered, according to the ledger.
    fn remove_delivered_keys(&self, table_index: usize, keys: &mut HashSet<String>) -> Result<()> {
        let (min_key, max_key) = ChunkHeader::compute_key_extent(keys.iter().map(String::as_str));
        let chunk_headers = self.context.ledger.load_headers(self.context.table_ids[table_index])?;
        for (chunk, _) in chunk_headers.into_iter().filter(|(_, header)| header.may_contain(&min_key, &max_key)) {
            let records = self.context.ledger.load_records(chunk)?;
            for (key, _) in records.keys.iter().zip(&records.states).filter(|(_, state)| state.may_exist_in_target()) {
                keys.remove(key);
            }
        }
        Ok(())
    }

    fn report_extra_count(&self, table_index: usize, count: u64, message: String) -> Result<()> {
        if count == 0 {
            return Ok(());
        }
        self.report_mismatch(Mismatch::without_key(table_index, MismatchKind::Extra, count, message))
    }

    fn report_extra_keys(&self, summary: &TableSummary, target_table: &TargetTable) -> Result<()> {
        let table_index = summary.source_table_indices[0];
        let name = &summary.name;
        let mut connection = Connection::read_only(&target_table.endpoint);
        let has_condition = summary
            .source_table_indices
            .iter()
            .any(|&index| self.context.bound_job.tables[index].config.condition.is_some());
        let no_source_cause = if has_condition {
            "its source row does not exist or no longer matches `where`"
        } else {
            "its source row does not exist"
        };
        let report_key = |key: &str, count, message| {
            let key = Some(key.to_owned());
            self.report_mismatch(Mismatch {
                key,
                ..Mismatch::without_key(table_index, MismatchKind::Extra, count, message)
            })
        };
        target_table.for_each_key_page(KEYS_PER_PAGE, |page| {
            self.report_extra_count(
                table_index,
                page.null_key_count,
                format!("in `{name}` without a valid source key"),
            )?;
            for &(key_index, row_count) in &page.duplicates {
                let message = format!("`{name}` has {row_count} rows with this key");
                report_key(page.keys.get(key_index), row_count - 1, message)?;
            }
            let candidates =
                self.exclude_filtered_rows(summary, self.find_unmatched_keys(summary, &page.keys)?.keys)?;
            if !candidates.is_empty() && self.context.cancellation.sleep(self.options.recheck_delay) {
                // The source is read first, because a concurrent delete reaches the source before the target.
                let unmatched = self.find_unmatched_keys(summary, &candidates)?;
                let extra_keys = self.context.retry_during_outage("target", || {
                    target_table.find_existing_keys(&mut connection, &unmatched.keys)
                })?;
                for key in extra_keys.iter() {
                    let is_misrouted = unmatched.misrouted.contains(key);
                    let cause =
                        if is_misrouted { "its source row is routed to another table" } else { no_source_cause };
                    report_key(key, 1, format!("the row is in `{name}`, but {cause}"))?;
                }
            }
            self.client.check_cancelled()
        })
    }

    fn find_unmatched_keys(&self, summary: &TableSummary, keys: &StringList) -> Result<UnmatchedKeys> {
        let is_matched = Vec::from_fn(keys.len(), |_| AtomicBool::new(false));
        let is_in_source = Vec::from_fn(keys.len(), |_| AtomicBool::new(false));
        let list_length = self.context.get_chunk_rows().min(Keyset::MAX_IN_LIST_LENGTH);
        let ranges = (0..keys.len()).step_by(list_length).map(|start| start..keys.len().min(start + list_length));
        let tasks =
            ranges.flat_map(|range| summary.source_table_indices.iter().map(move |&index| (index, range.clone())));
        self.run_tasks(tasks.collect(), |connections, table_index, range| {
            let requested_keys: StringList = range.clone().map(|key_index| keys.get(key_index)).collect();
            let index_by_key: HashMap<&str, usize> = requested_keys.iter().zip(range.clone()).collect();
            let is_requested = |row: &SourceMatch| index_by_key.contains_key(row.key.as_str());
            // The range is bisected to isolate a key that is invalid in the source, or is equal only by its collation.
            let remaining_ranges =
                match self.fetch_source_matches(connections, summary, table_index, &requested_keys)? {
                    Some(rows) if range.len() == 1 || rows.iter().all(is_requested) => {
                        for row in rows {
                            let key_index = index_by_key.get(row.key.as_str()).copied().unwrap_or(range.start);
                            is_in_source[key_index].store(true, Relaxed);
                            is_matched[key_index].fetch_or(row.is_routed_to_table, Relaxed);
                        }
                        Vec::new()
                    }
                    _ if range.len() == 1 => Vec::new(),
                    _ => {
                        let middle = range.start + range.len() / 2;
                        vec![range.start..middle, middle..range.end]
                    }
                };
            Ok(ReadResult { remaining: remaining_ranges, row_count: range.len() })
        })?;
        let mut unmatched = UnmatchedKeys { keys: StringList::default(), misrouted: HashSet::new() };
        for (key_index, key) in keys.iter().enumerate().filter(|(key_index, _)| !is_matched[*key_index].load(Relaxed)) {
            unmatched.keys.push(key);
            if is_in_source[key_index].load(Relaxed) {
                unmatched.misrouted.insert(key.to_owned());
            }
        }
        Ok(unmatched)
    }

    /// Returns `None` if one of `keys` is invalid for the source table, or if the rows do not fit in one page.
    fn fetch_source_matches(
        &self,
        connections: &mut ReaderConnections,
        summary: &TableSummary,
        table_index: usize,
        keys: &StringList,
    ) -> Result<Option<Vec<SourceMatch>>> {
        let source = &self.context.bound_job.tables[table_index].source;
        if source.format_in_condition(keys.iter()).is_err() {
            return Ok(None);
        }
        let create_match = |key: &str| SourceMatch { key: key.to_owned(), is_routed_to_table: true };
        if !summary.is_routed {
            return Ok(Some(source.fetch_keys(&mut connections.source, keys)?.iter().map(create_match).collect()));
        }
        let Page { keys, rows, is_last: true } = source.fetch_rows(&mut connections.source, keys)? else {
            return Ok(None);
        };
        let mut matches = Vec::from_iter(keys.iter().map(create_match));
        let reservation = self.context.memory_budget.reserve(0, self.context.cancellation);
        let prepared = self.transform_page(table_index, keys, rows, &[], reservation)?;
        for batch in prepared.batches.iter().filter(|batch| !summary.destinations.contains(&batch.destination_index)) {
            for &row_index in &batch.row_indices {
                matches[row_index as usize].is_routed_to_table = false;
            }
        }
        Ok(Some(matches))
    }
}
