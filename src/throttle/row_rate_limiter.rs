//! Limits the rows read from one source. The rate and the current time are parameters of each call, so the rate may
//! change at any time.

use std::time::{Duration, Instant};

use crate::token_bucket::TokenBucket;

/// Each query reads the rows for this many seconds, so that the load is even.
const SECONDS_PER_QUERY: f64 = 0.25;

/// The maximum scheduling delay that later queries may compensate for.
const MAX_CATCH_UP: Duration = Duration::from_millis(50);

/// The maximum row count of one query at `rate` rows a second.
pub fn get_max_rows_per_query(rate: f64) -> usize {
    ((rate * SECONDS_PER_QUERY) as usize).max(1)
}

pub struct RowRateLimiter {
    bucket: TokenBucket,
}

impl RowRateLimiter {
    /// The first query's rows are charged in advance, so that a run never exceeds `rate`, even at its start.
    pub fn new(now: Instant, rate: Option<f64>, row_count: usize) -> Self {
        let mut bucket = TokenBucket::new(MAX_CATCH_UP);
        bucket.refill(now, rate);
        bucket.charge((row_count as f64).min(rate.unwrap_or(0.0) * SECONDS_PER_QUERY));
        Self { bucket }
    }

    /// The earliest start of the next query. If `rate` is zero, it is always in the future.
    pub fn get_next_start(&mut self, now: Instant, rate: Option<f64>) -> Instant {
        self.bucket.refill(now, rate);
        now + self.bucket.get_delay(now, rate)
    }

    /// A query is charged when it starts, so that other readers wait, and again with its actual `row_count` when it
    /// ends.
    pub fn charge_rows(&mut self, row_count: usize, already_charged_count: usize) {
        self.bucket.charge(row_count as f64 - already_charged_count as f64);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn reads_reach_the_rate_and_never_exceed_it(rate in 4.0..1e6f64, delay_ms in 0..40u64) {
            let started_at = Instant::now();
            let row_count = get_max_rows_per_query(rate);
            let mut limiter = RowRateLimiter::new(started_at, Some(rate), row_count);
            let mut now = started_at;
            let mut rows_read = 0.0;
            for _ in 0..200 {
                now = limiter.get_next_start(now, Some(rate)) + Duration::from_millis(delay_ms);
                limiter.get_next_start(now, Some(rate));
                limiter.charge_rows(row_count, 0);
                rows_read += row_count as f64;
                prop_assert!(rows_read <= rate * (now - started_at).as_secs_f64() + 0.5);
            }
            prop_assert!(rows_read >= 0.99 * rate * (now - started_at).as_secs_f64());
        }
    }

    #[test]
    fn pause_does_not_allow_a_burst() {
        let now = Instant::now();
        let mut limiter = RowRateLimiter::new(now, Some(100.0), 25);
        let later = now + Duration::from_secs(600);
        assert!(limiter.get_next_start(later, Some(0.0)) > later);
        assert_eq!(limiter.get_next_start(later, Some(100.0)), later + Duration::from_millis(250));
    }
}
