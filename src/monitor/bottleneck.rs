//! Measures the utilization of each stage, and selects the bottleneck.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use serde::{Deserialize, Serialize};

/// What limits the throughput. The serialized names are public, and the variants' order is stored in ledgers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Bottleneck {
    Source,
    #[serde(rename = "shaping")]
    Transform,
    Ledger,
    Target,
    Association,
    #[serde(rename = "refusals")]
    Backpressure,
    MaxRowsPerSecond,
    MaxRequestsPerSecond,
    MaxWriteUnitsPerSecond,
    #[serde(rename = "processor")]
    Cpu,
    #[serde(rename = "finishing")]
    Finalization,
    Workers,
}

impl Bottleneck {
    /// The value of `limited_by` in JSON and in metrics.
    pub fn get_name(self) -> String {
        serde_json::json!(self).as_str().unwrap_or_default().to_owned()
    }

    pub fn is_configured_limit(self) -> bool {
        matches!(self, Self::MaxRowsPerSecond | Self::MaxRequestsPerSecond | Self::MaxWriteUnitsPerSecond)
    }

    /// Completes the sentence "It is limited by".
    pub fn get_description(self) -> &'static str {
        match self {
            Self::Source => "reading the source; more `readers` may help",
            Self::Transform => "transforming the records; simpler expressions or more cores would help",
            Self::Ledger => "the ledger's commits; a faster disk for `state` would help",
            Self::Target => "the target's response time; more `concurrency` or larger batches may help",
            Self::Association => "writing the association table",
            Self::Backpressure => "the target, which throttles requests at a higher rate",
            Self::MaxRowsPerSecond => "`max_rows_per_second`",
            Self::MaxRequestsPerSecond => "`max_requests_per_second`",
            Self::MaxWriteUnitsPerSecond => "`max_write_units_per_second`",
            Self::Cpu => "this host's CPU",
            Self::Finalization => "finalizing the target, which builds any deferred indexes",
            Self::Workers => "the workers; more of them, or more `concurrency`, may help",
        }
    }
}

/// Accumulates a stage's busy time. It measures whole chunks, requests or commits, so it adds no cost for each record.
#[derive(Default)]
pub struct BusyTimer {
    thread_count: AtomicUsize,
    busy_nanoseconds: AtomicU64,
}

impl BusyTimer {
    pub fn time_operation<T>(&self, operation: impl FnOnce() -> T) -> T {
        let started_at = Instant::now();
        self.thread_count.fetch_add(1, Relaxed);
        let result = operation();
        self.thread_count.fetch_sub(1, Relaxed);
        self.busy_nanoseconds.fetch_add(started_at.elapsed().as_nanos() as u64, Relaxed);
        result
    }

    /// The total over all threads.
    pub fn get_busy_seconds(&self) -> f64 {
        self.busy_nanoseconds.load(Relaxed) as f64 / 1e9
    }

    /// The fraction of `thread_count` threads that is busy now.
    pub fn get_utilization(&self, thread_count: usize) -> f64 {
        (self.thread_count.load(Relaxed) as f64 / thread_count as f64).min(1.0)
    }
}

/// Exponentially decayed utilization of each stage, so that the last few seconds dominate.
#[derive(Default)]
pub struct BottleneckScores(BTreeMap<Bottleneck, f64>);

impl BottleneckScores {
    const DECAY_FACTOR: f64 = 0.98;

    /// Returns the stage with the highest score.
    pub fn add_sample(&mut self, utilizations: &[(Bottleneck, f64)]) -> Option<Bottleneck> {
        for score in self.0.values_mut() {
            *score *= Self::DECAY_FACTOR;
        }
        for &(stage, utilization) in utilizations {
            *self.0.entry(stage).or_default() += utilization;
        }
        let active_stages = self.0.iter().filter(|(_, score)| **score > 0.0);
        active_stages.max_by(|(_, left), (_, right)| left.total_cmp(right)).map(|(stage, _)| *stage)
    }
}
