//! Profiles a pass, so that `plan` can estimate the job's duration. A short pass is mostly ramp-up, so each stage is
//! timed separately.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::{Bottleneck, StageMetrics, StageSettings, ThroughputHistory, ThroughputSample};
use crate::error::Result;
use crate::ledger::Ledger;

const METADATA_KEY: &str = "trial";

/// In a pass of at least this duration, the second half is assumed to be past the ramp-up.
const MIN_STEADY_SECONDS: f64 = 3.0;

/// The one-time CPU cost of a sender's thread, buffers and connection.
const SENDER_STARTUP_CPU_SECONDS: f64 = 0.001;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunProfile {
    pub total: ThroughputSample,
    /// For each stage, the total over all its threads.
    busy_seconds: Vec<(Bottleneck, f64)>,
    /// The concurrency limit at the end of the pass.
    concurrency: usize,
    steady_state: Option<SteadyState>,
}

/// Measured over the second half of a pass.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct SteadyState {
    records_per_second: f64,
    bottleneck: Bottleneck,
    /// The result of `describe_rate_settings` during the pass.
    rate_settings: String,
}

pub struct RunProfiler {
    started_at: Instant,
    initial_idle_time: Option<CpuIdleTime>,
    last_sampled_at: Instant,
    last_answered_count: u64,
    throughput: ThroughputHistory,
    bottleneck: Option<Bottleneck>,
    was_paused_or_overridden: bool,
}

#[derive(Clone, Copy)]
struct CpuIdleTime {
    /// The total over all cores since boot, including I/O wait.
    seconds: f64,
    core_count: f64,
}

impl RunProfiler {
    /// Returns `None` if an earlier pass of this run has sent records.
    pub fn start(metrics: &StageMetrics) -> Option<Self> {
        let started_at = Instant::now();
        (metrics.answered_count.load(Relaxed) == 0).then(|| Self {
            started_at,
            initial_idle_time: read_cpu_idle_time(),
            last_sampled_at: started_at,
            last_answered_count: 0,
            throughput: ThroughputHistory::default(),
            bottleneck: None,
            was_paused_or_overridden: false,
        })
    }

    pub fn record_sample(
        &mut self,
        metrics: &StageMetrics,
        bottleneck: Option<Bottleneck>,
        is_paused_or_overridden: bool,
    ) {
        let now = Instant::now();
        let answered_count = metrics.answered_count.load(Relaxed);
        let seconds = (now - self.last_sampled_at).as_secs_f64();
        self.throughput.add_sample(ThroughputSample { seconds, records: answered_count - self.last_answered_count });
        self.last_sampled_at = now;
        self.last_answered_count = answered_count;
        self.bottleneck = bottleneck.or(self.bottleneck);
        self.was_paused_or_overridden |= is_paused_or_overridden;
    }

    pub fn save_to_ledger(
        self,
        settings: &StageSettings<'_>,
        ledger: &Ledger,
        metrics: &StageMetrics,
        concurrency: usize,
    ) -> Result<()> {
        let total = ThroughputSample {
            seconds: self.started_at.elapsed().as_secs_f64(),
            records: metrics.answered_count.load(Relaxed),
        };
        if total.records == 0 {
            return Ok(());
        }
        let timers = [
            (Bottleneck::Source, &metrics.read_timer),
            (Bottleneck::Transform, &metrics.transform_timer),
            (Bottleneck::Target, &metrics.send_timer),
            (Bottleneck::Association, &metrics.association_timer),
        ];
        let mut busy_seconds = timers.map(|(stage, timer)| (stage, timer.get_busy_seconds())).to_vec();
        // Senders wait for commits only with such a target. With any other, slower commits just become larger.
        if !settings.capabilities.can_resolve_in_doubt() {
            busy_seconds.push((Bottleneck::Ledger, metrics.commit_timer.get_busy_seconds()));
        }
        // Host-wide CPU time includes local servers, as intended. In a long pass it would include unrelated work too.
        if total.seconds < MIN_STEADY_SECONDS
            && let Some(initial) = self.initial_idle_time
            && let Some(current) = read_cpu_idle_time()
        {
            let cpu_seconds = total.seconds - (current.seconds - initial.seconds) / initial.core_count;
            let startup_seconds =
                (concurrency as f64 * SENDER_STARTUP_CPU_SECONDS / initial.core_count).min(cpu_seconds / 2.0);
            busy_seconds.push((Bottleneck::Cpu, cpu_seconds - startup_seconds));
        }
        let samples = &self.throughput.samples;
        let second_half = ThroughputSample::sum(&samples[samples.len() / 2..samples.len().saturating_sub(1)]);
        let is_steady =
            total.seconds >= MIN_STEADY_SECONDS && second_half.records > 0 && !self.was_paused_or_overridden;
        let steady_state = self.bottleneck.filter(|_| is_steady).map(|bottleneck| SteadyState {
            records_per_second: second_half.get_rate(),
            bottleneck,
            rate_settings: settings.describe_rate_settings(),
        });
        ledger.set_metadata(METADATA_KEY, &RunProfile { total, busy_seconds, concurrency, steady_state })
    }
}

impl RunProfile {
    pub fn load_from_ledger(ledger: &Ledger) -> Result<Option<Self>> {
        ledger.get_metadata(METADATA_KEY)
    }

    /// The bottleneck and the records a second in steady state, unless the job's rate settings have changed since.
    pub fn get_steady_rate(&self, settings: &StageSettings<'_>) -> Option<(Bottleneck, f64)> {
        let steady_state = self.steady_state.as_ref()?;
        let is_current = steady_state.rate_settings == settings.describe_rate_settings();
        is_current.then_some((steady_state.bottleneck, steady_state.records_per_second))
    }

    /// The maximum records a second of each stage.
    pub fn estimate_capacities(&self, settings: &StageSettings<'_>) -> Vec<(Bottleneck, f64)> {
        let sender_count = settings.limits.concurrency.unwrap_or(self.concurrency);
        let capacity = |&(stage, seconds): &(Bottleneck, f64)| {
            let thread_count =
                if stage == Bottleneck::Target { sender_count } else { settings.get_thread_count(stage) };
            (stage, (self.total.records * thread_count as u64) as f64 / seconds)
        };
        self.busy_seconds.iter().filter(|(_, seconds)| *seconds > 0.0).map(capacity).collect()
    }
}

fn read_cpu_idle_time() -> Option<CpuIdleTime> {
    const TICKS_PER_SECOND: f64 = 100.0;
    let stat = std::fs::read_to_string("/proc/stat").ok()?;
    let mut lines = stat.lines().take_while(|line| line.starts_with("cpu"));
    let idle_and_iowait_ticks =
        lines.next()?.split_whitespace().skip(4).take(2).filter_map(|ticks| ticks.parse::<f64>().ok());
    let seconds = idle_and_iowait_ticks.sum::<f64>() / TICKS_PER_SECOND;
    let core_count = lines.count() as f64;
    (seconds > 0.0 && core_count > 0.0).then_some(CpuIdleTime { seconds, core_count })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ledger::assert_layout;

    #[test]
    fn stored_layout_is_unchanged() {
        let profile = RunProfile {
            total: ThroughputSample { seconds: 0.5, records: 2 },
            busy_seconds: vec![(Bottleneck::Target, 1.5)],
            concurrency: 7,
            steady_state: Some(SteadyState {
                records_per_second: 2.5,
                bottleneck: Bottleneck::Ledger,
                rate_settings: "settings".into(),
            }),
        };
        assert_layout(&profile, &((0.5f64, 2u64), vec![(3u32, 1.5f64)], 7u64, Some((2.5f64, 2u32, "settings"))));
    }

    #[test]
    fn limited_by_values_keep_their_names_and_stored_indexes() {
        let names = "source shaping ledger target association refusals max_rows_per_second max_requests_per_second \
                     max_write_units_per_second processor finishing workers";
        for (index, name) in (0u32..).zip(names.split(' ')) {
            let stage: Bottleneck = serde_json::from_value(name.into()).unwrap();
            assert_eq!(stage.get_name(), name);
            assert_layout(&stage, &index);
        }
    }
}
