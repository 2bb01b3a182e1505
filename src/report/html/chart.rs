//! The throughput chart: an SVG polygon in a 100 by 100 view box.

use std::time::Duration;

use serde::Serialize;

use crate::monitor::ThroughputSample;
use crate::retry::format_duration;

/// Records finish in batches, so narrower buckets would show batch boundaries instead of the rate.
const MAX_BUCKETS: usize = 80;

#[derive(Serialize)]
pub struct Chart {
    points: String,
    /// The rate at the top of the y axis.
    max_rate: u64,
    /// The label at the middle of the x axis.
    midpoint_time: String,
}

/// Returns `None` until `samples` contain both elapsed time and records.
pub fn build_chart(samples: &[ThroughputSample]) -> Option<Chart> {
    let total = Some(ThroughputSample::sum(samples)).filter(|total| total.seconds > 0.0 && total.records > 0)?;
    let mut buckets: Vec<ThroughputSample> =
        samples.chunks(samples.len().div_ceil(MAX_BUCKETS)).map(ThroughputSample::sum).collect();
    // The last bucket is incomplete, so one batch in it could produce a spike that sets the scale.
    if let [.., previous, last] = &mut buckets[..] {
        *previous = ThroughputSample::sum(&[*previous, *last]);
        buckets.pop();
    }
    let max_rate = round_up_axis(buckets.iter().map(ThroughputSample::get_rate).fold(2.0, f64::max));
    let mut points = "0,100".to_owned();
    let mut start_x = 0.0;
    for bucket in buckets {
        let end_x = start_x + 100.0 * bucket.seconds / total.seconds;
        let y = 100.0 - 100.0 * bucket.get_rate() / max_rate;
        points += &format!(" {start_x:.2},{y:.1} {end_x:.2},{y:.1}");
        start_x = end_x;
    }
    let midpoint_time = format_duration(Duration::from_secs_f64(total.seconds / 2.0));
    Some(Chart { points: points + " 100,100", max_rate: max_rate as u64, midpoint_time })
}

/// Rounds `rate` up to an even multiple of a power of ten, so that the middle label is also a round number.
fn round_up_axis(rate: f64) -> f64 {
    let step = 2.0 * 10f64.powf(rate.log10().floor());
    (rate / step).ceil() * step
}
