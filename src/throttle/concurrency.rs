//! Adapts the concurrency limit: raises it while latency and the error rate stay low, and lowers it when they rise.

use std::time::{Duration, Instant};

use super::RequestStart;

/// The upper bound on concurrency when `concurrency` is not configured.
pub const MAX_ADAPTIVE_CONCURRENCY: usize = 256;

const INITIAL_LIMIT: usize = 4;

/// A window with fewer samples or a shorter duration is too noisy to act on.
const MIN_WINDOW_SAMPLES: usize = 8;
const MIN_WINDOW_DURATION: Duration = Duration::from_millis(20);

pub struct ConcurrencyLimiter {
    limit: usize,
    /// The limit doubles after each window until it is first lowered.
    is_slow_start: bool,
    /// The lowest latency of any window, in seconds.
    baseline_latency: f64,
    /// Only requests within a factor of two of this record count are compared.
    max_batch_size: usize,
    window: SampleWindow,
    pub error_count: usize,
}

#[derive(Default)]
struct SampleWindow {
    started_at: Option<Instant>,
    sample_count: usize,
    /// For the geometric mean, which is robust to a few very slow responses.
    log_latency_sum: f64,
    peak_in_flight: usize,
}

impl Default for ConcurrencyLimiter {
    fn default() -> Self {
        Self {
            limit: INITIAL_LIMIT,
            is_slow_start: true,
            baseline_latency: f64::MAX,
            max_batch_size: 0,
            window: SampleWindow::default(),
            error_count: 0,
        }
    }
}

impl ConcurrencyLimiter {
    pub fn get_limit(&self) -> usize {
        self.limit
    }

    pub fn record_latency(&mut self, request_start: RequestStart, now: Instant, record_count: usize) {
        if record_count > 2 * self.max_batch_size {
            self.max_batch_size = record_count;
            self.baseline_latency = f64::MAX;
        }
        let window_started_at = *self.window.started_at.get_or_insert(request_start.started_at);
        if 2 * record_count < self.max_batch_size || request_start.started_at < window_started_at {
            return;
        }
        self.window.sample_count += 1;
        self.window.log_latency_sum += (now - request_start.started_at).as_secs_f64().max(1e-6).ln();
        self.window.peak_in_flight = self.window.peak_in_flight.max(request_start.in_flight);
        if self.window.sample_count >= MIN_WINDOW_SAMPLES.max(self.limit / 2)
            && now - window_started_at >= MIN_WINDOW_DURATION
        {
            let window =
                std::mem::replace(&mut self.window, SampleWindow { started_at: Some(now), ..SampleWindow::default() });
            self.adjust_limit(&window);
        }
    }

    fn adjust_limit(&mut self, window: &SampleWindow) {
        let latency = (window.log_latency_sum / window.sample_count as f64).exp();
        // At a very low limit, latency is not caused by this run's load, so it becomes the new baseline.
        self.baseline_latency =
            if self.limit <= INITIAL_LIMIT / 2 { latency } else { self.baseline_latency.min(latency) };
        let has_many_errors = 4 * std::mem::take(&mut self.error_count) > window.sample_count;
        if has_many_errors || latency > 2.0 * self.baseline_latency + 0.001 {
            self.is_slow_start = false;
            self.limit = (self.limit * 4 / 5).max(1);
        } else if window.peak_in_flight >= self.limit {
            let increment = if self.is_slow_start { self.limit } else { self.limit.div_ceil(10) };
            self.limit = (self.limit + increment).min(MAX_ADAPTIVE_CONCURRENCY);
        }
    }
}
