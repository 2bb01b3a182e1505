//! The throughput history of all of a job's runs. Its size is bounded: at `MAX_SAMPLES`, adjacent samples are merged.

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::ledger::Ledger;

const METADATA_KEY: &str = "throughput";
const MAX_SAMPLES: usize = 240;
const MIN_SAMPLE_SECONDS: f64 = 0.5;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ThroughputHistory {
    /// Consecutive intervals. The time between runs is omitted.
    #[serde(rename = "spans")]
    pub samples: Vec<ThroughputSample>,
    #[serde(rename = "halvings")]
    downsample_count: i32,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct ThroughputSample {
    pub seconds: f64,
    /// Records that reached a final state in the interval.
    pub records: u64,
}

impl ThroughputHistory {
    pub fn load_from_ledger(ledger: &Ledger) -> Result<Self> {
        Ok(ledger.get_metadata(METADATA_KEY)?.unwrap_or_default())
    }

    pub fn save_to_ledger(&self, ledger: &Ledger) -> Result<()> {
        ledger.set_metadata(METADATA_KEY, self)
    }

    pub fn add_sample(&mut self, sample: ThroughputSample) {
        match self.samples.last_mut() {
            Some(last) if last.seconds < MIN_SAMPLE_SECONDS * 2f64.powi(self.downsample_count) => {
                *last = ThroughputSample::sum(&[*last, sample])
            }
            _ => self.samples.push(sample),
        }
        if self.samples.len() > MAX_SAMPLES {
            self.samples = self.samples.chunks(2).map(ThroughputSample::sum).collect();
            self.downsample_count += 1;
        }
    }
}

impl ThroughputSample {
    pub fn sum(samples: &[Self]) -> Self {
        Self {
            seconds: samples.iter().map(|sample| sample.seconds).sum(),
            records: samples.iter().map(|sample| sample.records).sum(),
        }
    }

    pub fn get_rate(&self) -> f64 {
        if self.seconds > 0.0 { self.records as f64 / self.seconds } else { 0.0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_layout_is_unchanged() {
        let throughput =
            ThroughputHistory { samples: vec![ThroughputSample { seconds: 0.5, records: 2 }], downsample_count: 3 };
        crate::ledger::assert_layout(&throughput, &(vec![(0.5f64, 2u64)], 3i32));
    }

    #[test]
    fn week_of_samples_is_bounded_and_preserves_totals() {
        let mut throughput = ThroughputHistory::default();
        let seconds = 7 * 24 * 3600;
        for _ in 0..seconds {
            throughput.add_sample(ThroughputSample { seconds: 1.0, records: 3 });
        }
        let total = ThroughputSample::sum(&throughput.samples);
        assert!((MAX_SAMPLES / 2..=MAX_SAMPLES).contains(&throughput.samples.len()));
        assert_eq!((total.records, total.get_rate()), (3 * seconds, 3.0));
    }
}
