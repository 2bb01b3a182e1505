//! Runs the throttle against simulated servers for 60 simulated seconds.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::concurrency::MAX_ADAPTIVE_CONCURRENCY;
use super::*;

const DURATION_SECONDS: f64 = 60.0;

#[derive(Clone, Copy, Debug)]
enum Limit {
    Concurrent(usize),
    Bucket {
        rate: f64,
        burst: f64,
    },
    PerWindow(f64),
    /// Throttles this fraction of requests, regardless of load.
    Random(f64),
    /// Never throttles, and queues requests for this many worker threads.
    Workers(usize),
}

#[derive(Default)]
struct Server {
    /// When each accepted request ends, in seconds.
    end_times: Vec<f64>,
    used_tokens: f64,
    last_request_at: f64,
}

impl Server {
    /// Returns the request's end time, or `None` if it is throttled.
    fn accept_request(&mut self, limit: Limit, latency: f64, now: f64, random: &mut fastrand::Rng) -> Option<f64> {
        self.end_times.retain(|end| *end > now);
        let last_request_at = std::mem::replace(&mut self.last_request_at, now);
        let mut start_time = now;
        let is_accepted = match limit {
            Limit::Concurrent(max) => self.end_times.len() < max,
            Limit::Bucket { rate, burst } => {
                self.used_tokens = (self.used_tokens - (now - last_request_at) * rate).max(0.0);
                self.used_tokens + 1.0 <= burst
            }
            Limit::PerWindow(max) => {
                self.used_tokens *= f64::from(now.floor() == last_request_at.floor());
                self.used_tokens < max
            }
            Limit::Random(ratio) => random.f64() >= ratio,
            Limit::Workers(worker_count) => {
                self.end_times.sort_by(f64::total_cmp);
                start_time = self.end_times.len().checked_sub(worker_count).map_or(now, |index| self.end_times[index]);
                true
            }
        };
        let end = is_accepted.then(|| start_time + latency * (0.95 + random.f64() / 10.0))?;
        self.used_tokens += 1.0;
        self.end_times.push(end);
        Some(end)
    }
}

struct SimulationResult {
    accepted_per_second: f64,
    throttled_ratio: f64,
    final_concurrency: usize,
}

fn simulate(limit: Limit, latency: f64, retry_after: Option<Duration>) -> SimulationResult {
    let mut throttle = RequestThrottle::new(None, None);
    let mut server = Server::default();
    let mut random = fastrand::Rng::with_seed(1);
    let origin = Instant::now();
    let mut now = origin;
    let mut in_flight = BTreeMap::new();
    let mut accepted_count = 0.0;
    let mut throttled_count = 0.0;
    while (now - origin).as_secs_f64() < DURATION_SECONDS {
        let next_end = in_flight.first_key_value().map(|(end, _)| *end);
        match throttle.get_next_start(now, in_flight.len()).filter(|start| next_end.is_none_or(|end| *start < end)) {
            Some(start) => {
                now = now.max(start) + Duration::from_micros(20);
                let start_time = (now - origin).as_secs_f64();
                let end = server.accept_request(limit, latency, start_time, &mut random);
                let request_start = throttle.record_start(now, in_flight.len() + 1);
                in_flight.insert(
                    origin + Duration::from_secs_f64(end.unwrap_or(start_time + 0.0005)),
                    (request_start, end.is_some()),
                );
            }
            None => {
                let (end, (request_start, was_accepted)) =
                    in_flight.pop_first().expect("the throttle is blocked with no request in flight");
                now = now.max(end);
                if was_accepted {
                    accepted_count += 1.0;
                    throttle.record_success(request_start, now, Some(1));
                } else {
                    throttled_count += 1.0;
                    throttle.record_throttled(request_start, now, retry_after);
                }
            }
        }
    }
    SimulationResult {
        accepted_per_second: accepted_count / DURATION_SECONDS,
        throttled_ratio: throttled_count / (accepted_count + throttled_count),
        final_concurrency: throttle.get_concurrency_limit(now),
    }
}

#[test]
fn throughput_approaches_an_unknown_limit_with_few_throttled_responses() {
    let mut failures = Vec::new();
    for retry_after in [None, Some(Duration::from_secs(1))] {
        for latency in [0.002, 0.02, 0.05] {
            let limits = [
                (Limit::Concurrent(64), 64.0 / latency),
                (Limit::Concurrent(10), 10.0 / latency),
                (Limit::Bucket { rate: 2000.0, burst: 2000.0 }, 2000.0),
                (Limit::Bucket { rate: 2000.0, burst: 100.0 }, 2000.0),
                (Limit::Bucket { rate: 2000.0, burst: 200.0 }, 2000.0),
                (Limit::Bucket { rate: 100.0, burst: 100.0 }, 100.0),
                (Limit::PerWindow(2000.0), 2000.0),
            ];
            for (limit, capacity) in limits {
                let SimulationResult { accepted_per_second: rate, throttled_ratio, .. } =
                    simulate(limit, latency, retry_after);
                // Each retry delay of 1 s costs 1/60 of the run.
                let (min_utilization, max_throttled_ratio) =
                    if retry_after.is_some() { (0.8, 0.03) } else { (0.9, 0.02) };
                if rate < capacity * min_utilization || throttled_ratio > max_throttled_ratio {
                    let utilization = rate / capacity;
                    failures
                        .push(format!("{limit:?} {latency} {retry_after:?}: {utilization:.2}, {throttled_ratio:.3}"));
                }
            }
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

#[test]
fn random_throttling_does_not_collapse_throughput() {
    let rate = simulate(Limit::Random(0.03), 0.05, None).accepted_per_second;
    assert!(rate > 0.5 * MAX_ADAPTIVE_CONCURRENCY as f64 / 0.05, "{rate}");
}

#[test]
fn queueing_server_is_saturated_with_bounded_concurrency() {
    let SimulationResult { accepted_per_second: rate, final_concurrency, .. } =
        simulate(Limit::Workers(16), 0.05, None);
    assert!(rate > 0.9 * 16.0 / 0.05 && final_concurrency <= 48, "{rate} at {final_concurrency}");
}
