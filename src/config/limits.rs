//! The settings that limit the load on the source, and the threshold for failed records.

use std::time::Duration;

use super::database;
use super::setting::{Located, Section, Setting};
use crate::error::Result;
use crate::mysql::Endpoint;

/// Under `[source]`.
pub const SETTINGS: &[&str] =
    &["max_rows_per_second", "max_threads_running", "max_replica_lag", "replicas", "pause_when"];

/// Each limit applies to every source separately.
#[derive(Clone)]
pub struct SourceThrottleConfig {
    pub max_rows_per_second: Option<f64>,
    pub max_threads_running: Option<usize>,
    pub max_replica_lag: Option<Located<Duration>>,
    /// The servers whose lag is checked. If empty, the source itself is checked.
    pub replicas: Vec<Endpoint>,
    pub pause_when: Vec<Located<String>>,
}

impl SourceThrottleConfig {
    pub(super) fn parse(source: &Section<'_>) -> Result<Self> {
        let replicas = source.get("replicas").map_or_default(Setting::list_elements);
        if !replicas.is_empty() {
            source.get_required("max_replica_lag", "`max_replica_lag = \"10s\"`, or remove `replicas`")?;
        }
        Ok(Self {
            max_rows_per_second: source.parse_optional("max_rows_per_second", Setting::parse_rate)?,
            max_threads_running: source
                .parse_optional("max_threads_running", |threads| threads.parse_count(1..=1_000_000))?,
            max_replica_lag: source
                .parse_optional("max_replica_lag", |lag| Ok(lag.with_location(lag.parse_duration()?)))?,
            replicas: replicas.iter().map(|url| database::parse(url, source, "replica")).collect::<Result<_>>()?,
            pause_when: source.parse_optional("pause_when", Setting::parse_strings)?.unwrap_or_default(),
        })
    }

    pub fn has_probes(&self) -> bool {
        self.max_threads_running.is_some() || self.max_replica_lag.is_some() || !self.pause_when.is_empty()
    }
}

/// The maximum ratio of one run's records that may end as failed or unknown.
#[derive(Clone, Copy, Debug)]
pub struct FailureThreshold {
    pub max_ratio: f64,
    /// Fewer failures never exceed the threshold, because invalid rows are often adjacent.
    min_failure_count: u64,
}

impl Default for FailureThreshold {
    fn default() -> Self {
        Self { max_ratio: 0.5, min_failure_count: 10_000 }
    }
}

impl FailureThreshold {
    pub(super) fn parse(setting: &Setting<'_>) -> Result<Self> {
        Ok(Self { max_ratio: setting.parse_ratio()?, min_failure_count: 100 })
    }

    pub fn is_exceeded(self, failure_count: u64, finalized_count: u64) -> bool {
        failure_count >= self.min_failure_count && failure_count as f64 > self.max_ratio * finalized_count as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn default_threshold_ignores_small_jobs_and_low_failure_ratios() {
        let threshold = FailureThreshold::default();
        assert!(!threshold.is_exceeded(2_000, 2_010) && !threshold.is_exceeded(2_000_000, 20_000_000));
        assert!(threshold.is_exceeded(10_000, 12_000));
    }
}
