//! Estimates the remaining duration of a job. The stages run concurrently, so the slowest determines the rate.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

use super::table_sample::{Costs, TableSample};
use crate::binding::BoundJob;
use crate::commands::plan::preflight::PreflightResult;
use crate::monitor::{Bottleneck, ThroughputSample};
use crate::mysql::IndexBuild;
use crate::targets::DryRun;

const EMPTY_LEDGER_BYTES: f64 = (1 << 20) as f64;
/// The disk space that sled uses per byte stored.
const SPACE_AMPLIFICATION: f64 = 2.0;
/// The compressed size of a random id of typical length.
const REMOTE_ID_BYTES: f64 = 20.0;

/// A server seldom builds indexes more than this many times faster when it indexes several tables concurrently.
const MAX_INDEX_SPEEDUP: f64 = 2.0;

#[derive(Serialize)]
pub struct Estimate {
    #[serde(rename = "records")]
    pub record_count: u64,
    /// A lower bound if `last_run` is `None`.
    pub seconds: f64,
    pub index_seconds: f64,
    pub records_per_second: Option<f64>,
    #[serde(rename = "limited_by")]
    pub bottleneck: Option<Bottleneck>,
    /// The maximum records per second of each stage in isolation.
    pub capacities: BTreeMap<Bottleneck, f64>,
    /// The run that measured the target.
    #[serde(rename = "trial")]
    pub last_run: Option<ThroughputSample>,
    /// Whether `last_run` reached a stable rate, which the estimate then uses.
    pub is_steady: bool,
    pub ledger_bytes: u64,
}

pub fn estimate_job(
    bound_job: &BoundJob,
    preflight: &PreflightResult,
    samples: &[TableSample],
    dry_run: &dyn DryRun,
    startup_time: Duration,
) -> Estimate {
    let record_count: u64 = samples.iter().map(|sample| sample.remaining_rows).sum();
    let stage_settings = bound_job.get_stage_settings();
    let run_profile = preflight.run_profile.as_ref();
    let mut capacities =
        BTreeMap::from_iter(run_profile.iter().flat_map(|profile| profile.estimate_capacities(&stage_settings)));
    // These replace the profile's values: the samples cover every table, and the last run may have covered only one.
    for (stage, seconds) in estimate_stage_seconds(bound_job, samples, dry_run, record_count) {
        if seconds > 0.0 {
            capacities.insert(stage, record_count as f64 / seconds);
        }
    }
    let steady_rate = run_profile.and_then(|profile| profile.get_steady_rate(&stage_settings));
    let slowest_stage = capacities
        .iter()
        .map(|(stage, rate)| (*stage, *rate))
        .filter(|(stage, _)| steady_rate.is_none() || stage.is_configured_limit())
        .chain(steady_rate)
        .min_by(|(_, left), (_, right)| left.total_cmp(right));
    let (bottleneck, records_per_second) = slowest_stage.unzip();

    let delivery_seconds = records_per_second.map_or(0.0, |rate| record_count as f64 / rate);
    let index_seconds = estimate_index_seconds(bound_job, samples, dry_run);
    let mut stored_bytes = extrapolate_cost(samples, |costs| costs.ledger_bytes as f64);
    if bound_job.target.get_capabilities().assigns_remote_ids {
        stored_bytes += REMOTE_ID_BYTES * record_count as f64;
    }
    Estimate {
        record_count,
        seconds: startup_time.as_secs_f64() + delivery_seconds + index_seconds,
        index_seconds,
        records_per_second,
        bottleneck,
        capacities,
        last_run: run_profile.map(|profile| profile.total),
        is_steady: steady_rate.is_some(),
        ledger_bytes: (EMPTY_LEDGER_BYTES + SPACE_AMPLIFICATION * stored_bytes) as u64,
    }
}

/// Scales each table's cost from its examined rows to its remaining rows, and returns the sum.
fn extrapolate_cost(samples: &[TableSample], get_cost: impl Fn(&Costs) -> f64) -> f64 {
    let scale_cost = |sample: &TableSample| {
        get_cost(&sample.costs) * sample.remaining_rows as f64 / sample.examined_rows.max(1) as f64
    };
    samples.iter().map(scale_cost).sum()
}

/// Returns the seconds that each stage and each configured limit would need for `record_count` records.
fn estimate_stage_seconds(
    bound_job: &BoundJob,
    samples: &[TableSample],
    dry_run: &dyn DryRun,
    record_count: u64,
) -> Vec<(Bottleneck, f64)> {
    let read_seconds = extrapolate_cost(samples, |costs| costs.read_time.as_secs_f64());
    let transform_seconds = extrapolate_cost(samples, |costs| costs.transform_time.as_secs_f64());
    let mut durations = vec![
        (Bottleneck::Source, read_seconds / bound_job.get_stage_settings().get_thread_count(Bottleneck::Source) as f64),
        (
            Bottleneck::Transform,
            transform_seconds / bound_job.get_stage_settings().get_thread_count(Bottleneck::Transform) as f64,
        ),
    ];
    if let Some(rate) = bound_job.job.source.throttle_config.max_rows_per_second {
        // The limit applies to each source separately.
        let mut rows_by_source = vec![0; bound_job.job.source.databases.len()];
        for (table, sample) in bound_job.tables.iter().zip(samples) {
            rows_by_source[table.source_index] += sample.remaining_rows;
        }
        let max_rows = rows_by_source.into_iter().max().unwrap_or(0);
        durations.push((Bottleneck::MaxRowsPerSecond, max_rows as f64 / rate));
    }
    if let Some(rate) = bound_job.target.get_limits().requests_per_second {
        let request_count = extrapolate_cost(samples, |costs| costs.request_count as f64);
        durations.push((Bottleneck::MaxRequestsPerSecond, request_count / rate));
    }
    if let Some(sample_seconds) = dry_run.estimate_min_seconds() {
        let examined_rows = samples.iter().map(|sample| sample.examined_rows).sum::<u64>().max(1);
        durations
            .push((Bottleneck::MaxWriteUnitsPerSecond, sample_seconds * record_count as f64 / examined_rows as f64));
    }
    durations
}

/// Association tables are indexed sequentially, and then the target's tables concurrently.
fn estimate_index_seconds(bound_job: &BoundJob, samples: &[TableSample], dry_run: &dyn DryRun) -> f64 {
    let mut association_seconds = 0.0;
    for (table, sample) in bound_job.tables.iter().zip(samples) {
        if let Some(build) = table.association.as_ref().and_then(|association| association.get_pending_index_build()) {
            association_seconds += build.estimate_seconds(sample.row_count);
        }
    }
    let mut builds_by_table: BTreeMap<usize, Vec<IndexBuild>> = BTreeMap::new();
    for (table_index, build) in dry_run.list_index_builds() {
        builds_by_table.entry(table_index).or_default().push(build);
    }
    let mut max_seconds = 0f64;
    let mut total_seconds = 0.0;
    for (table_index, shard_builds) in builds_by_table {
        let shard_count = shard_builds.len();
        let shard_seconds = shard_builds[0].estimate_seconds(samples[table_index].row_count / shard_count as u64);
        max_seconds = max_seconds.max(shard_seconds);
        total_seconds += shard_seconds * shard_count as f64;
    }
    association_seconds + max_seconds.max(total_seconds / MAX_INDEX_SPEEDUP)
}
