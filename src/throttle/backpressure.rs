//! Infers the target's concurrency limit or rate limit from throttled responses, and stays just below it.
//!
//! A throttled response pauses all requests until one probe succeeds. The first pause is attributed to concurrency. A
//! pause that occurs although concurrency was reduced is attributed to the rate, which is estimated from the requests
//! accepted between the two pauses. Reduced limits then grow at an increasing speed, in case the target's capacity has
//! risen.

use std::time::{Duration, Instant};

use super::RequestStart;

const SAFETY_FACTOR: f64 = 0.97;
const INITIAL_BACKOFF: Duration = Duration::from_millis(10);
const MAX_BACKOFF: Duration = Duration::from_secs(4);

/// Number of consecutive limit reductions after which, if the rate has halved, throttled responses are treated as
/// unrelated to load for `IGNORE_DURATION`.
const MAX_INEFFECTIVE_REDUCTIONS: u32 = 8;
const IGNORE_DURATION: Duration = Duration::from_secs(30);

/// A shorter window measures the target's burst size, not its sustained rate.
const MIN_RATE_WINDOW: Duration = Duration::from_millis(500);

/// The factor by which an uncertain rate estimate grows each second.
const UNCERTAIN_RATE_GROWTH: f64 = 1.4;

/// The minimum number of requests before a reduced rate returns to the value that was throttled.
const MIN_RECOVERY_REQUESTS: f64 = 200.0;

#[derive(Default)]
pub struct BackpressureEstimator {
    pause: Option<Pause>,
    limits: Option<ReducedLimits>,
    /// Requests accepted since the last pause.
    accepted_count: u64,
    /// Two recent times, at least `MIN_RATE_WINDOW` apart, each with the value of `accepted_count`.
    checkpoints: Option<[(Instant, u64); 2]>,
    /// Exponential moving average over about 20 requests.
    throttled_ratio: f64,
    ignore_until: Option<Instant>,
}

struct Pause {
    started_at: Instant,
    until: Instant,
    backoff: Duration,
    /// A response specified a retry delay.
    has_retry_after: bool,
    is_probe_in_flight: bool,
    /// The lowest concurrency at which a request was throttled.
    min_throttled_concurrency: usize,
    /// Accepted requests among those that were in flight when the pause started.
    accepted_in_flight_count: usize,
}

#[derive(Clone, Copy)]
struct ReducedLimits {
    in_flight: f64,
    rate: Option<f64>,
    throttled_at: Instant,
    resumed_at: Instant,
    has_retry_after: bool,
    is_rate_uncertain: bool,
    /// The time after which the limits have grown back to the values that were throttled.
    recovery_period: Duration,
    /// The number of consecutive reductions that each occurred within the previous `recovery_period`.
    consecutive_count: u32,
    /// The rate that the first of those reductions set.
    first_rate: f64,
}

impl ReducedLimits {
    fn get_growth_factor(&self, now: Instant) -> f64 {
        let elapsed = now - self.resumed_at;
        let uncertain_growth =
            if self.is_rate_uncertain { UNCERTAIN_RATE_GROWTH.powf(elapsed.as_secs_f64()) } else { 1.0 };
        (1.0 / SAFETY_FACTOR)
            .powf(elapsed.div_duration_f64(self.recovery_period).powi(3))
            .max(uncertain_growth)
            .min(1e6)
    }
}

impl BackpressureEstimator {
    pub fn get_max_in_flight(&self, now: Instant) -> usize {
        self.limits.map_or(usize::MAX, |limits| (limits.in_flight * limits.get_growth_factor(now)) as usize)
    }

    pub fn get_rate(&self, now: Instant) -> Option<f64> {
        self.limits.and_then(|limits| Some(limits.rate? * limits.get_growth_factor(now))).filter(|rate| *rate < 1e6)
    }

    pub fn get_next_start(&self, now: Instant) -> Option<Instant> {
        match &self.pause {
            None => Some(now),
            Some(pause) if pause.is_probe_in_flight => None,
            Some(pause) => Some(pause.until),
        }
    }

    pub fn record_start(&mut self) {
        if let Some(pause) = &mut self.pause {
            pause.is_probe_in_flight = true;
        }
    }

    pub fn record_end(&mut self, request_start: RequestStart) {
        if let Some(pause) = self.pause.as_mut().filter(|pause| request_start.started_at > pause.started_at) {
            pause.is_probe_in_flight = false;
        }
    }

    pub fn record_throttled(&mut self, request_start: RequestStart, now: Instant, retry_after: Option<Duration>) {
        self.throttled_ratio += (1.0 - self.throttled_ratio) / 20.0;
        let retry_after = retry_after.filter(|retry_after| !retry_after.is_zero());
        let is_stale = self.limits.is_some_and(|limits| request_start.started_at < limits.resumed_at);
        let is_noise = self.ignore_until.is_some_and(|until| now < until) && self.throttled_ratio < 0.3;
        if (is_stale || is_noise) && retry_after.is_none() && self.pause.is_none() {
            return;
        }
        if !is_noise {
            self.ignore_until = None;
        }
        let pause = self.pause.get_or_insert(Pause {
            started_at: now,
            until: now + INITIAL_BACKOFF,
            backoff: INITIAL_BACKOFF,
            has_retry_after: false,
            is_probe_in_flight: false,
            min_throttled_concurrency: usize::MAX,
            accepted_in_flight_count: 0,
        });
        if request_start.started_at > pause.started_at {
            pause.backoff = pause.backoff.mul_f64(1.5).min(MAX_BACKOFF);
            pause.until = now + pause.backoff;
            pause.is_probe_in_flight = false;
        } else {
            pause.min_throttled_concurrency = pause.min_throttled_concurrency.min(request_start.in_flight);
        }
        pause.until = pause.until.max(now + retry_after.unwrap_or_default());
        pause.has_retry_after |= retry_after.is_some();
    }

    pub fn record_success(&mut self, request_start: RequestStart, now: Instant) {
        self.accepted_count += 1;
        self.throttled_ratio -= self.throttled_ratio / 20.0;
        self.record_end(request_start);
        let Some(pause) = &mut self.pause else {
            let checkpoints = self.checkpoints.get_or_insert([(now, self.accepted_count); 2]);
            if now - checkpoints[1].0 >= MIN_RATE_WINDOW {
                *checkpoints = [checkpoints[1], (now, self.accepted_count)];
            }
            return;
        };
        pause.accepted_in_flight_count += usize::from(request_start.started_at <= pause.started_at);
        if let Some(pause) =
            self.pause.take_if(|pause| request_start.started_at > pause.started_at && now >= pause.until)
        {
            let limits = self.reduce_limits(&pause, now);
            self.accepted_count = 0;
            self.checkpoints = None;
            if limits.consecutive_count >= MAX_INEFFECTIVE_REDUCTIONS && limits.rate < Some(limits.first_rate / 2.0) {
                self.ignore_until = Some(now + IGNORE_DURATION);
            }
            let is_ignoring = self.ignore_until.is_some_and(|until| now < until);
            self.limits = if is_ignoring { None } else { Some(limits) };
        }
    }

    fn reduce_limits(&self, pause: &Pause, now: Instant) -> ReducedLimits {
        let allowed_concurrency =
            pause.min_throttled_concurrency.saturating_sub(1).max(pause.accepted_in_flight_count).max(1) as f64;
        // The longer a pause lasts, the less often it is worth risking another.
        let recovery_period = ((now - pause.started_at) * 30).clamp(Duration::from_secs(3), Duration::from_secs(30));
        let concurrency_reduction = ReducedLimits {
            in_flight: (allowed_concurrency * SAFETY_FACTOR).max(1.0),
            rate: self.get_rate(pause.started_at),
            throttled_at: pause.started_at,
            resumed_at: now,
            has_retry_after: pause.has_retry_after,
            // A long period in which every request was throttled does not show the capacity after it.
            is_rate_uncertain: pause.backoff > Duration::from_secs(1),
            recovery_period,
            consecutive_count: 0,
            first_rate: 0.0,
        };
        let Some(previous) = self.limits else { return concurrency_reduction };
        if pause.min_throttled_concurrency as f64 > previous.in_flight + 1.0 && previous.rate.is_none() {
            return concurrency_reduction;
        }
        let consecutive_count = if pause.started_at - previous.resumed_at < previous.recovery_period {
            previous.consecutive_count + 1
        } else {
            0
        };
        let (rate, is_rate_uncertain) = self.estimate_rate(&previous, pause.started_at, consecutive_count);
        ReducedLimits {
            in_flight: previous.in_flight.max(concurrency_reduction.in_flight) + 1.0,
            rate: Some(rate * SAFETY_FACTOR),
            is_rate_uncertain: is_rate_uncertain || concurrency_reduction.is_rate_uncertain,
            recovery_period: recovery_period.max(Duration::from_secs_f64((MIN_RECOVERY_REQUESTS / rate).min(60.0))),
            consecutive_count,
            first_rate: if consecutive_count > 1 { previous.first_rate } else { rate },
            ..concurrency_reduction
        }
    }

    /// Returns the target's rate limit, and whether that estimate is uncertain.
    fn estimate_rate(&self, previous: &ReducedLimits, throttled_at: Instant, consecutive_count: u32) -> (f64, bool) {
        let get_rate_since = |(started_at, earlier_count): (Instant, u64)| {
            (self.accepted_count - earlier_count) as f64 / (throttled_at - started_at).as_secs_f64().max(1e-3)
        };
        // The target's quota was exhausted at both pauses, so the average rate between them is a lower bound.
        let min_rate = get_rate_since((previous.throttled_at, 0));
        let (rate, is_rate_uncertain) = match self
            .checkpoints
            .filter(|_| throttled_at - previous.resumed_at >= MIN_RATE_WINDOW)
        {
            // Unused quota inflates the recent rate, so each consecutive reduction lowers it further.
            Some([checkpoint, _]) => {
                (get_rate_since(checkpoint) * 0.96f64.powi(consecutive_count.saturating_sub(1) as i32), false)
            }
            // The target's retry delay may have been longer than necessary.
            None if previous.has_retry_after => ((min_rate * get_rate_since((previous.resumed_at, 0))).sqrt(), true),
            None => (min_rate, previous.rate.is_none()),
        };
        (rate.max(min_rate).min(self.get_rate(throttled_at).unwrap_or(f64::MAX)), is_rate_uncertain)
    }
}
