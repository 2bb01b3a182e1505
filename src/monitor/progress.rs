//! The state that a run shares with other threads: its progress, its setting overrides and its cancellation token.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::{Bottleneck, StalledRecords, ThroughputHistory, ThroughputSample};
use crate::cancellation::CancellationToken;
use crate::ledger::LedgerWriter;
use crate::record::Counts;
use crate::throttle::overrides::{OverrideValue, TunableSetting};
use crate::throttle::{SettingOverride, WaitReasons};

const REFRESH_INTERVAL: Duration = Duration::from_millis(200);

/// `Progress::rate` is averaged over this window.
const RATE_WINDOW: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct RunHandle {
    pub cancellation: CancellationToken,
    pub wait_reasons: WaitReasons,
    overrides: Mutex<BTreeMap<TunableSetting, OverrideValue>>,
    snapshot: Mutex<Snapshot>,
}

#[derive(Default)]
struct Snapshot {
    tables: Vec<TableProgress>,
    /// Sample times within `RATE_WINDOW`, each with the number of records in a final state.
    samples: VecDeque<(Instant, u64)>,
    throughput: ThroughputHistory,
    is_paused: bool,
    limited_by: Option<Bottleneck>,
    stuck: Option<StalledRecords>,
}

#[derive(Clone, Debug)]
pub struct TableProgress {
    pub label: String,
    pub counts: Counts,
    /// The estimated final record count.
    pub expected_count: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Progress {
    pub tables: Vec<TableProgress>,
    /// Records that reach a final state each second.
    pub rate: Option<f64>,
    pub wait_reason: Option<String>,
    pub is_paused: bool,
    pub limited_by: Option<Bottleneck>,
    pub stalled_records: Option<StalledRecords>,
    pub overrides: Vec<SettingOverride>,
}

impl Snapshot {
    fn compute_rate(&self) -> Option<f64> {
        let (first_sampled_at, first_count) = self.samples.front()?;
        let (_, last_count) = self.samples.back()?;
        let elapsed = first_sampled_at.elapsed();
        (elapsed >= REFRESH_INTERVAL).then(|| last_count.saturating_sub(*first_count) as f64 / elapsed.as_secs_f64())
    }
}

impl RunHandle {
    pub fn set_wait_reason(&self, component: &str, reason: Option<&str>) {
        self.wait_reasons.set(component, reason);
    }

    /// The override is not persisted.
    pub fn apply_override(&self, setting_override: SettingOverride) {
        let SettingOverride { setting, value } = setting_override;
        log::info!("setting changed: {setting_override}");
        match value {
            OverrideValue::Default => self.overrides.lock().remove(&setting),
            _ => self.overrides.lock().insert(setting, value),
        };
        let name = setting.name();
        if value == OverrideValue::Number(0.0) {
            let now = jiff::Timestamp::now();
            let reason = format!("paused since {now:.0}; resume with `rowferry tune JOB {name}=default`");
            self.wait_reasons.set(name, Some(&reason));
        } else {
            self.wait_reasons.set(name, None);
        }
    }

    /// Overrides a setting of a worker with the coordinator's value.
    pub fn apply_directive(&self, setting: TunableSetting, value: Option<f64>) {
        self.overrides.lock().insert(setting, value.map_or(OverrideValue::Unset, OverrideValue::Number));
    }

    pub fn get_progress(&self) -> Progress {
        let wait_reasons = self.wait_reasons.list_reasons();
        let overrides =
            self.overrides.lock().iter().map(|(&setting, &value)| SettingOverride { setting, value }).collect();
        let snapshot = self.snapshot.lock();
        Progress {
            tables: snapshot.tables.clone(),
            rate: snapshot.compute_rate(),
            wait_reason: (!wait_reasons.is_empty()).then(|| wait_reasons.join("; ")),
            is_paused: snapshot.is_paused,
            limited_by: snapshot.limited_by,
            stalled_records: snapshot.stuck.clone(),
            overrides,
        }
    }

    pub fn get_throughput(&self) -> ThroughputHistory {
        self.snapshot.lock().throughput.clone()
    }

    pub fn get_effective_value(&self, setting: TunableSetting, configured_value: Option<f64>) -> Option<f64> {
        match self.overrides.lock().get(&setting) {
            None | Some(OverrideValue::Default) => configured_value,
            Some(OverrideValue::Unset) => None,
            Some(OverrideValue::Number(value)) => Some(*value),
        }
    }

    pub fn has_overrides(&self) -> bool {
        !self.overrides.lock().is_empty()
    }

    pub fn get_totals(&self) -> TableProgress {
        sum_progress(&self.snapshot.lock().tables)
    }

    pub fn restore_throughput(&self, throughput: ThroughputHistory) {
        self.snapshot.lock().throughput = throughput;
    }

    pub fn set_paused(&self, is_paused: bool) {
        let limited_by = self.snapshot.lock().limited_by;
        self.set_throttle_status(is_paused, limited_by);
    }

    pub fn set_throttle_status(&self, is_paused: bool, limited_by: Option<Bottleneck>) {
        let mut snapshot = self.snapshot.lock();
        if snapshot.is_paused != is_paused {
            // Samples from before a pause or a resume would distort the rate.
            let stale_count = snapshot.samples.len().saturating_sub(1);
            snapshot.samples.drain(..stale_count);
        }
        snapshot.is_paused = is_paused;
        snapshot.limited_by = limited_by;
    }

    pub fn set_stalled_records(&self, stuck: Option<StalledRecords>) {
        let previous = std::mem::replace(&mut self.snapshot.lock().stuck, stuck.clone());
        if let (None, Some(stuck)) = (previous, stuck) {
            log::warn!("{stuck}");
        }
    }

    pub fn publish_ledger_progress(&self, ledger_writer: &LedgerWriter<'_>, force_refresh: bool) {
        let tables = ledger_writer.tables().filter(|(_, checkpoint)| !checkpoint.is_removed).map(|(id, checkpoint)| {
            let counts = ledger_writer.get_counts(id);
            TableProgress {
                label: checkpoint.format_label(),
                expected_count: checkpoint.estimate_record_count(counts.read),
                counts,
            }
        });
        self.publish_progress(force_refresh, || tables.collect());
    }

    pub fn publish_progress(&self, force_refresh: bool, tables: impl FnOnce() -> Vec<TableProgress>) {
        let mut snapshot = self.snapshot.lock();
        let now = Instant::now();
        if !force_refresh && snapshot.samples.back().is_some_and(|(last, _)| now - *last < REFRESH_INTERVAL) {
            return;
        }
        snapshot.tables = tables();
        let finalized_count: u64 = snapshot.tables.iter().map(|table| table.counts.count_finalized()).sum();
        if let Some(&(sampled_at, earlier_count)) = snapshot.samples.back() {
            snapshot.throughput.add_sample(ThroughputSample {
                seconds: (now - sampled_at).as_secs_f64(),
                records: finalized_count.saturating_sub(earlier_count),
            });
        }
        snapshot.samples.retain(|(sampled_at, earlier_count)| {
            now - *sampled_at <= RATE_WINDOW && *earlier_count <= finalized_count
        });
        snapshot.samples.push_back((now, finalized_count));
    }
}

impl Progress {
    pub fn get_total(&self) -> TableProgress {
        sum_progress(&self.tables)
    }

    pub fn estimate_remaining_time(&self) -> Option<Duration> {
        if self.is_paused {
            return None;
        }
        let rate = self.rate?;
        let total = self.get_total();
        Duration::try_from_secs_f64((total.expected_count - total.counts.count_finalized()) as f64 / rate).ok()
    }
}

fn sum_progress(tables: &[TableProgress]) -> TableProgress {
    let mut total = TableProgress { label: "total".to_owned(), counts: Counts::default(), expected_count: 0 };
    for table in tables {
        total.counts += table.counts;
        total.expected_count += table.expected_count;
    }
    total
}
