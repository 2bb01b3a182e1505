//! A token bucket that admits an operation first and charges it afterwards, so that an operation may cost any number of
//! tokens. The next operation may start when that debt has been repaid.
//!
//! The current time and the rate, in tokens a second, are parameters, so the bucket reads no clock and the rate may
//! change at any time. A rate of `None` is unlimited, and a rate of zero pauses.

use std::time::{Duration, Instant};

/// The upper bound of one delay. It is also the delay while the rate is zero.
const MAX_DELAY_SECONDS: f64 = 3600.0;

pub struct TokenBucket {
    /// The maximum unused time that later operations may consume. It compensates for late wake-ups.
    max_catch_up: Duration,
    /// The tokens owed at `debt_at`. Negative after a refund.
    debt: f64,
    /// `None` before the first refill. Unused time is stored by moving it into the past, so that it is independent of
    /// the rate.
    debt_at: Option<Instant>,
}

impl TokenBucket {
    /// The bucket is empty, and starts to fill at the first `refill`.
    pub fn new(max_catch_up: Duration) -> Self {
        Self { max_catch_up, debt: 0.0, debt_at: None }
    }

    /// The time from `now` until the next operation may start, if `rate` has applied since the last `refill`.
    pub fn get_delay(&self, now: Instant, rate: Option<f64>) -> Duration {
        let seconds = match rate {
            None => 0.0,
            Some(rate) if rate > 0.0 => self.get_debt(now, rate) / rate,
            Some(_) => MAX_DELAY_SECONDS,
        };
        Duration::try_from_secs_f64(seconds.clamp(0.0, MAX_DELAY_SECONDS)).unwrap_or_default()
    }

    /// Repays debt at `rate` for the time since the last call.
    pub fn refill(&mut self, now: Instant, rate: Option<f64>) {
        let debt = rate.map_or(0.0, |rate| self.get_debt(now, rate));
        let unused_time = match rate {
            Some(rate) if rate > 0.0 && debt < 0.0 => {
                Duration::try_from_secs_f64(-debt / rate).unwrap_or(Duration::MAX).min(self.max_catch_up)
            }
            _ => Duration::ZERO,
        };
        self.debt = debt.max(0.0);
        self.debt_at = Some(now.checked_sub(unused_time).unwrap_or(now));
    }

    /// Adds `token_count` to the debt as of the last `refill`. A negative `token_count` is a refund.
    pub fn charge(&mut self, token_count: f64) {
        self.debt += token_count;
    }

    fn get_debt(&self, now: Instant, rate: f64) -> f64 {
        self.debt - self.debt_at.map_or(0.0, |debt_at| rate * (now - debt_at).as_secs_f64())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const MAX_CATCH_UP: Duration = Duration::from_millis(20);
    const RATE: Option<f64> = Some(100.0);

    fn create_bucket(now: Instant, debt: f64) -> TokenBucket {
        let mut bucket = TokenBucket::new(MAX_CATCH_UP);
        bucket.refill(now, RATE);
        bucket.charge(debt);
        bucket
    }

    #[test]
    fn first_operation_has_no_delay() {
        assert_eq!(TokenBucket::new(MAX_CATCH_UP).get_delay(Instant::now(), RATE), Duration::ZERO);
    }

    #[test]
    fn delay_is_the_debt_at_the_current_rate() {
        let now = Instant::now();
        let bucket = create_bucket(now, 50.0);
        assert_eq!(bucket.get_delay(now, RATE), Duration::from_millis(500));
        assert_eq!(bucket.get_delay(now, Some(10.0)), Duration::from_secs(5));
        assert_eq!(bucket.get_delay(now, Some(f64::MIN_POSITIVE)), Duration::from_secs_f64(MAX_DELAY_SECONDS));
        assert_eq!(bucket.get_delay(now, Some(f64::INFINITY)), Duration::ZERO);
        assert_eq!(bucket.get_delay(now, None), Duration::ZERO);
    }

    #[test]
    fn idle_time_counts_only_up_to_max_catch_up_at_any_rate() {
        let now = Instant::now();
        let later = now + Duration::from_secs(600);
        let mut bucket = create_bucket(now, 0.0);
        bucket.refill(later, Some(1e6));
        bucket.charge(1.0);
        assert_eq!(bucket.get_delay(later, Some(1.0)), Duration::from_secs(1) - MAX_CATCH_UP);
    }

    #[test]
    fn zero_rate_keeps_the_debt_and_unlimited_rate_clears_it() {
        let now = Instant::now();
        let later = now + Duration::from_secs(600);
        let mut bucket = create_bucket(now, 25.0);
        bucket.refill(later, Some(0.0));
        assert_eq!(bucket.get_delay(later, RATE), Duration::from_millis(250));
        bucket.refill(later, None);
        assert_eq!(bucket.get_delay(later, RATE), Duration::ZERO);
    }

    #[test]
    fn refund_shortens_the_delay() {
        let now = Instant::now();
        let mut bucket = create_bucket(now, 50.0);
        bucket.charge(-40.0);
        assert_eq!(bucket.get_delay(now, RATE), Duration::from_millis(100));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        /// In the reference model, an operation's scheduled time is the end of the previous one's interval, but at most
        /// `MAX_CATCH_UP` in the past. This both limits the rate and reaches it.
        #[test]
        fn start_times_match_the_reference_schedule(
            rate in 1.0..1e6f64,
            operations in prop::collection::vec((1.0..500.0f64, 0..60u64), 1..200),
        ) {
            let mut now = Instant::now() + MAX_CATCH_UP;
            let mut bucket = create_bucket(now, 0.0);
            let mut scheduled_at = now;
            for (token_count, wake_up_delay_ms) in operations {
                let delay = bucket.get_delay(now, Some(rate));
                prop_assert!(delay.abs_diff(scheduled_at - now) < Duration::from_micros(1));
                now += delay + Duration::from_millis(wake_up_delay_ms);
                bucket.refill(now, Some(rate));
                bucket.charge(token_count);
                scheduled_at = scheduled_at.max(now - MAX_CATCH_UP) + Duration::from_secs_f64(token_count / rate);
            }
        }

        #[test]
        fn extra_refills_do_not_change_the_delay(debt in 0.0..100.0f64, steps_ms in prop::collection::vec(0..50u64, 0..30)) {
            let mut now = Instant::now();
            let mut buckets = [create_bucket(now, debt), create_bucket(now, debt)];
            for step_ms in steps_ms {
                now += Duration::from_millis(step_ms);
                buckets[0].refill(now, RATE);
            }
            let [actual, expected] = buckets.map(|mut bucket| {
                bucket.refill(now, RATE);
                bucket.charge(10.0);
                bucket.get_delay(now, RATE)
            });
            prop_assert!(actual.abs_diff(expected) < Duration::from_micros(1));
        }
    }
}
