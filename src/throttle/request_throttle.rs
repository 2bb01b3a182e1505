//! Combines the configured concurrency and rate limits with those inferred from latency and from throttled responses.
//! The current time is a parameter, so that the throttle can be tested against simulated servers.

use std::time::{Duration, Instant};

use super::RequestStart;
use super::backpressure::BackpressureEstimator;
use super::concurrency::{ConcurrencyLimiter, MAX_ADAPTIVE_CONCURRENCY};
use crate::token_bucket::TokenBucket;

/// The maximum scheduling delay that later requests may compensate for.
const MAX_CATCH_UP: Duration = Duration::from_millis(10);

pub struct RequestThrottle {
    /// The configured or overridden limits. A `rate` of zero pauses requests.
    pub concurrency: Option<usize>,
    pub rate: Option<f64>,
    limiter: ConcurrencyLimiter,
    backpressure: BackpressureEstimator,
    bucket: TokenBucket,
}

impl RequestThrottle {
    pub fn new(concurrency: Option<usize>, rate: Option<f64>) -> Self {
        Self {
            concurrency,
            rate,
            limiter: ConcurrencyLimiter::default(),
            backpressure: BackpressureEstimator::default(),
            bucket: TokenBucket::new(MAX_CATCH_UP),
        }
    }

    /// The maximum number of in-flight requests.
    pub fn get_concurrency_limit(&self, now: Instant) -> usize {
        self.concurrency.unwrap_or(self.limiter.get_limit()).min(self.backpressure.get_max_in_flight(now))
    }

    /// The earliest start of the next request, or `None` if a request must finish or a limit must change first.
    pub fn get_next_start(&self, now: Instant, in_flight: usize) -> Option<Instant> {
        if in_flight >= self.get_concurrency_limit(now) || self.rate == Some(0.0) {
            return None;
        }
        let scheduled_at = now + self.bucket.get_delay(now, self.get_effective_rate(now));
        self.backpressure.get_next_start(now).map(|allowed_at| allowed_at.max(scheduled_at))
    }

    pub fn record_start(&mut self, now: Instant, in_flight: usize) -> RequestStart {
        self.bucket.refill(now, self.get_effective_rate(now));
        self.bucket.charge(1.0);
        self.backpressure.record_start();
        RequestStart { started_at: now, in_flight }
    }

    /// `record_count` is `None` if the request's latency is not comparable with that of other requests.
    pub fn record_success(&mut self, request_start: RequestStart, now: Instant, record_count: Option<usize>) {
        self.backpressure.record_success(request_start, now);
        if let Some(record_count) = record_count {
            self.limiter.record_latency(request_start, now, record_count);
        }
    }

    pub fn record_throttled(&mut self, request_start: RequestStart, now: Instant, retry_after: Option<Duration>) {
        self.backpressure.record_throttled(request_start, now, retry_after);
    }

    /// For a request that neither succeeded nor was throttled.
    pub fn record_end(&mut self, request_start: RequestStart, is_server_error: bool) {
        self.backpressure.record_end(request_start);
        self.limiter.error_count += usize::from(is_server_error);
    }

    /// Whether a limit inferred from throttled responses is in effect.
    pub fn has_backpressure(&self, now: Instant) -> bool {
        self.backpressure.get_max_in_flight(now) < MAX_ADAPTIVE_CONCURRENCY || self.backpressure.get_rate(now).is_some()
    }

    /// An inferred rate of zero means that no request was accepted in the measured window, and sets no limit.
    fn get_effective_rate(&self, now: Instant) -> Option<f64> {
        self.rate.into_iter().chain(self.backpressure.get_rate(now)).reduce(f64::min).filter(|rate| *rate > 0.0)
    }
}
