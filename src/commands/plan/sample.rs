//! Reads and transforms a sample of each table as a run would, and validates it with a dry run of the target.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::redact;
use super::report::{Problem, Report, Severity};
use super::table_sample::{ExampleRecord, TableSample};
use crate::binding::BoundJob;
use crate::cancellation::CancellationToken;
use crate::config::OnConflict;
use crate::engine::prepare::PreparedChunk;
use crate::error::{Error, ErrorKind, Result};
use crate::ledger::{NewChunk, TableCheckpoint};
use crate::mysql::Connection;
use crate::record::{
    Batch, Chunk, ChunkId, Counts, KeyRange, MemoryBudget, RecordError, State, ValueType, format_key, split_key,
};
use crate::report::{format_count, format_quantity};
use crate::source::{Page, SourceTable};
use crate::targets::{DryRun, DryRunResults};
use crate::throttle::{LoadProbe, get_max_rows_per_query};
use crate::token_bucket::TokenBucket;
use crate::transform;

const MAX_ROWS_PER_TABLE: usize = 20_000;
const MAX_ROWS_PER_JOB: usize = 200_000;
const MAX_BYTES_PER_TABLE: usize = 64 << 20;
/// The number of key ranges over which the sample of a table with an integer key is distributed.
const RANGE_COUNT: i128 = 10;
const MAX_EXAMPLES: usize = 2;

/// The total time for counting the rows of all tables. After it, the server's statistics are used.
const COUNT_TIME_BUDGET: Duration = Duration::from_secs(10);

pub struct Sampler<'a> {
    bound_job: &'a BoundJob,
    examines_all: bool,
    pub dry_run: Box<dyn DryRun + 'a>,
    dry_run_results: DryRunResults,
    is_target_unavailable: bool,
    remaining_count_time: Duration,
}

/// The state of one table while it is sampled.
struct SamplingState {
    table_index: usize,
    connection: Connection,
    probe: LoadProbe,
    sample: TableSample,
    /// If true, target rows with the same keys were written by this job, and are not conflicts.
    was_fully_read: bool,
    can_dry_run: bool,
    /// Keyed by predicted outcome and cause.
    outcome_groups: BTreeMap<(&'static str, String), OutcomeGroup>,
}

/// The records that have the same predicted outcome and cause.
struct OutcomeGroup {
    record_count: u64,
    first_key: String,
    first_message: String,
}

impl<'a> Sampler<'a> {
    pub fn new(bound_job: &'a BoundJob, examines_all: bool) -> Self {
        Self {
            bound_job,
            examines_all,
            dry_run: bound_job.target.start_dry_run(),
            dry_run_results: DryRunResults::default(),
            is_target_unavailable: false,
            remaining_count_time: COUNT_TIME_BUDGET,
        }
    }

    pub fn sample_table(
        &mut self,
        table_index: usize,
        checkpoint: &TableCheckpoint,
        counts: Counts,
        report: &mut Report,
    ) -> TableSample {
        let table = &self.bound_job.tables[table_index];
        let job = &self.bound_job.job;
        let source = &table.source;
        let endpoint = &job.source.databases[table.source_index].endpoint;
        let mut state = SamplingState {
            table_index,
            connection: Connection::read_only(endpoint),
            probe: LoadProbe::new(&job.source.throttle_config, endpoint),
            sample: TableSample {
                source: Some(source.source.clone()).filter(|name| !name.is_empty()),
                table: source.name().to_owned(),
                label: source.format_label(),
                key: source.get_key_columns().iter().map(|column| column.name.clone()).collect(),
                row_count: source.schema.table_info.estimated_rows,
                ..TableSample::default()
            },
            was_fully_read: counts.read > 0 && checkpoint.unread_ranges.is_empty(),
            can_dry_run: true,
            outcome_groups: BTreeMap::new(),
        };
        let resume_key = checkpoint
            .unread_ranges
            .first()
            .and_then(|range| range.start_exclusive.clone())
            .filter(|_| source.has_key());
        if let Err(error) = self.read_sample(&mut state, resume_key, report) {
            report.add_error(error);
        }

        let SamplingState { mut sample, outcome_groups, .. } = state;
        sample.row_count = sample.row_count.max(sample.examined_rows);
        sample.remaining_rows = if checkpoint.is_complete && !sample.is_exact_count {
            0
        } else {
            sample.row_count.saturating_sub(counts.count_finalized())
        };
        for ((outcome, cause), group) in outcome_groups {
            report.add_problem(Problem {
                severity: if outcome == "fail" { Severity::Records } else { Severity::Warning },
                message: format!(
                    "{}: {} of {} would {outcome} with cause `{cause}`, such as {}: {}",
                    sample.label,
                    format_count(group.record_count),
                    format_quantity(sample.examined_rows, "record"),
                    format_key(&group.first_key),
                    group.first_message
                ),
                table: Some(sample.label.clone()),
                cause: Some(cause),
                record_count: Some(group.record_count),
                error_kind: None,
            });
        }
        sample
    }

    fn read_sample(
        &mut self,
        state: &mut SamplingState,
        resume_key: Option<String>,
        report: &mut Report,
    ) -> Result<()> {
        let source = &self.bound_job.tables[state.table_index].source;
        let Some(last_key) = source.read_max_key(&mut state.connection, resume_key.as_deref())? else {
            if resume_key.is_none() {
                state.sample.is_exact_count = true;
                state.sample.row_count = 0;
            }
            return Ok(());
        };
        let full_range = KeyRange { start_exclusive: resume_key, end_inclusive: last_key };
        state.sample.index = source.explain_index(&mut state.connection, &full_range);
        let rate = self.bound_job.job.source.throttle_config.max_rows_per_second;
        let table_limit = (MAX_ROWS_PER_JOB / self.bound_job.tables.len()).clamp(100, MAX_ROWS_PER_TABLE);
        let sample_size = table_limit.min(rate.map_or(usize::MAX, |rate| (2.0 * rate) as usize + 1));
        let is_small = state.sample.row_count < sample_size as u64;
        let ranges = if self.examines_all || is_small {
            vec![full_range.clone()]
        } else {
            split_key_range(source, state, &full_range)?
        };
        let row_limit = if self.examines_all { usize::MAX } else { sample_size.div_ceil(ranges.len()) };

        let mut has_read_all = full_range.start_exclusive.is_none();
        for range in ranges {
            has_read_all &= self.read_range(state, range, row_limit, report)?;
        }
        // `COUNT(*)` scans the table, and `max_rows_per_second` cannot throttle it.
        let may_count = !has_read_all
            && rate.is_none()
            && !self.remaining_count_time.is_zero()
            && matches!(state.probe.get_throttle_reason(), Ok(None));
        let started_at = Instant::now();
        let queried_count = may_count
            .then(|| source.count_rows_with_timeout(&state.connection.endpoint, self.remaining_count_time))
            .flatten();
        self.remaining_count_time = self.remaining_count_time.saturating_sub(started_at.elapsed());
        if let Some(row_count) = queried_count.or(has_read_all.then_some(state.sample.examined_rows)) {
            state.sample.row_count = row_count;
            state.sample.is_exact_count = true;
        }
        Ok(())
    }

    /// Examines up to `row_limit` rows, and returns whether the end of `range` was reached.
    fn read_range(
        &mut self,
        state: &mut SamplingState,
        mut range: KeyRange,
        mut row_limit: usize,
        report: &mut Report,
    ) -> Result<bool> {
        let source = &self.bound_job.tables[state.table_index].source;
        let settings = &self.bound_job.job.source;
        let rate = settings.throttle_config.max_rows_per_second;
        let chunk_rows = settings.chunk_rows.unwrap_or(10_000).min(rate.map_or(usize::MAX, get_max_rows_per_query));
        let mut bucket = TokenBucket::new(Duration::ZERO);
        while row_limit > 0 && (self.examines_all || state.sample.costs.row_bytes < MAX_BYTES_PER_TABLE) {
            // An invalid probe has been reported already, and a sample is small enough to read without one.
            let is_ignorable = |error: &Error| error.kind == ErrorKind::Usage && !self.examines_all;
            if let Some(reason) = state
                .probe
                .get_throttle_reason()
                .or_else(|error| if is_ignorable(&error) { Ok(None) } else { Err(error) })?
            {
                report.add_warning(&format!(
                    "sampling of `{}` stopped because a run would pause now: {reason}",
                    source.format_label()
                ));
                break;
            }
            let started_at = Instant::now();
            let Page { keys, rows, is_last } = source.scan_rows(
                &mut state.connection,
                &range,
                chunk_rows.min(source.estimate_rows_per_chunk()).min(row_limit),
            )?;
            state.sample.costs.read_time += started_at.elapsed();
            range.start_exclusive = keys.last().map(str::to_owned);
            row_limit = row_limit.saturating_sub(keys.len());
            bucket.refill(started_at, rate);
            // The first row is free, so that single-row queries at a very low rate do not delay the plan.
            bucket.charge(keys.len().saturating_sub(1) as f64);
            let id = ChunkId { table: 0, number: 0 };
            let reservation = MemoryBudget::new(0).reserve(0, &CancellationToken::default());
            self.examine_chunk(
                state,
                Chunk::new(id, state.table_index, (0..keys.len() as u32).collect(), keys, rows, reservation),
                report,
            )?;
            if is_last || range.start_exclusive.as_ref() == Some(&range.end_inclusive) {
                return Ok(true);
            }
            std::thread::sleep(bucket.get_delay(Instant::now(), rate));
        }
        Ok(false)
    }

    fn examine_chunk(&mut self, state: &mut SamplingState, chunk: Chunk, report: &mut Report) -> Result<()> {
        let table = &self.bound_job.tables[state.table_index];
        let target = &self.bound_job.target;
        let started_at = Instant::now();
        let PreparedChunk { chunk, batches, mut failures, .. } =
            PreparedChunk::new(self.bound_job, chunk, None, |_| true)?;
        let costs = &mut state.sample.costs;
        costs.transform_time += started_at.elapsed();
        costs.row_bytes += chunk.rows.size_bytes();
        costs.request_count += batches.len() as u64;
        costs.ledger_bytes += NewChunk::estimate_bytes(&chunk.keys)?;
        state.sample.examined_rows += chunk.len() as u64;

        for batch in batches.iter().filter(|batch| !batch.row_indices.is_empty()) {
            if state.can_dry_run
                && !self.is_target_unavailable
                && let Err(error) = self.dry_run.validate_batch(&table.transformer, batch, &mut self.dry_run_results)
            {
                state.can_dry_run = false;
                self.is_target_unavailable = error.is_outage();
                report.add_error(error);
            }
            self.add_examples(state, batch);
        }
        let skips =
            failures.extract_if(.., |(_, reason)| transform::get_failure_state(reason) == State::Skipped).collect();
        failures.append(&mut self.dry_run_results.rejected);
        let conflicts = self.dry_run_results.conflicts.drain(..).filter(|_| !state.was_fully_read).collect();
        let conflict_outcome = match target.get_capabilities().on_conflict {
            OnConflict::Fail => "fail",
            OnConflict::Keep => "be skipped",
            OnConflict::Update => "overwrite a row",
        };
        let outcomes: [(_, Vec<(u32, RecordError)>); 3] =
            [("fail", failures), ("be skipped", skips), (conflict_outcome, conflicts)];
        for (outcome, records) in outcomes {
            for (row_index, RecordError { cause, message }) in records {
                let group = state.outcome_groups.entry((outcome, cause.to_string())).or_insert_with(|| OutcomeGroup {
                    record_count: 0,
                    first_key: chunk.keys.get(row_index as usize).to_owned(),
                    first_message: redact::redact_text(message, &table.source, &chunk, row_index),
                });
                group.record_count += 1;
            }
        }
        Ok(())
    }

    fn add_examples(&mut self, state: &mut SamplingState, batch: &Batch) {
        let table = &self.bound_job.tables[state.table_index];
        let examples = &mut state.sample.examples;
        for &row_index in batch.row_indices.iter().take(MAX_EXAMPLES - examples.len()) {
            let Ok((destination, json)) =
                self.dry_run.preview_record(&table.transformer, &batch.with_row_indices(vec![row_index]))
            else {
                continue;
            };
            let Some(record) = redact::redact_json(&json, &table.source, &batch.chunk, row_index) else { continue };
            let key = split_key(batch.chunk.keys.get(row_index as usize)).map(Into::into).collect();
            let destination = table.transformer.redactor.redact_records(&destination, &batch.chunk, &[row_index]);
            let destination = crate::secret::redact_secrets(&destination).into_owned();
            examples.push(ExampleRecord { key, destination, record });
        }
    }
}

/// Splits an integer key range into `RANGE_COUNT` parts, because old rows differ from new ones. Any other key could be
/// split only by a scan, so `full_range` is returned unchanged.
fn split_key_range(source: &SourceTable, state: &mut SamplingState, full_range: &KeyRange) -> Result<Vec<KeyRange>> {
    if source.get_key_types() != [ValueType::Integer] {
        return Ok(vec![full_range.clone()]);
    }
    let first_page = source.scan_keys(&mut state.connection, full_range, 1)?;
    let min_key = first_page.keys.last().and_then(|key| key.parse::<i128>().ok());
    let max_key = full_range.end_inclusive.parse::<i128>().ok();
    let Some((min_key, max_key)) = min_key.zip(max_key).filter(|(min, max)| max - min >= RANGE_COUNT) else {
        return Ok(vec![full_range.clone()]);
    };
    let get_boundary = |index: i128| (min_key + (max_key - min_key) * index / RANGE_COUNT).to_string();
    let build_range = |index| KeyRange {
        start_exclusive: if index == 0 { full_range.start_exclusive.clone() } else { Some(get_boundary(index)) },
        end_inclusive: get_boundary(index + 1),
    };
    Ok((0..RANGE_COUNT).map(build_range).collect())
}
