//! Concurrency and rate limits for HTTP targets. The assertions hold on slow machines; the benchmarks measure speed.

use std::sync::mpsc;
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use crate::support::*;

#[test]
fn concurrency_limit_is_reached_and_not_exceeded() {
    let fixture = HttpFixture::with_config(Config { latency: millis(30), ..Config::default() }, 150)
        .with("target.concurrency = 5");
    fixture.assert_completes(150);
    assert_eq!(fixture.api.stats().peak_concurrency, 5);
}

#[test]
fn rate_limit_covers_writes_and_lookups() {
    let fixture = HttpFixture::batched(200).with_lookup().with("target.max_requests_per_second = 25");
    fixture.api.inject_faults(|call| (call.number % 7 == 0).then_some(Fault::After(Response::Drop)));
    let start = Instant::now();
    fixture.assert_completes(200);
    let stats = fixture.api.stats();
    let allowed = start.elapsed().as_secs_f64() * 25.0 + 5.0;
    assert!(stats.lookups >= 20 && (stats.registrations + stats.lookups) as f64 <= allowed, "{stats:?}");
}

/// Returns the delay before the next request after a 429 with `header`.
fn measure_retry_delay(header: &'static str, value: fn() -> u64) -> Duration {
    let fixture = HttpFixture::new(5).with("target.concurrency = 1");
    let (sender, arrivals) = mpsc::channel();
    fixture.api.inject_faults(move |call| {
        sender.send(Instant::now()).unwrap();
        (call.number == 2).then(|| Fault::Before(Response::status(429).header(header, value())))
    });
    fixture.assert_completes(5);
    let arrivals = Vec::from_iter(arrivals.try_iter());
    arrivals[2] - arrivals[1]
}

#[test]
fn retry_after_delays_all_requests() {
    assert!(measure_retry_delay("Retry-After", || 2) >= millis(2000));
}

#[test]
fn rate_limit_reset_header_is_accepted_as_seconds_or_timestamp() {
    let in_two_seconds = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() + 2;
    assert!(measure_retry_delay("RateLimit-Reset", || 1) >= millis(1000));
    assert!(measure_retry_delay("X-RateLimit-Reset", in_two_seconds) >= millis(900));
    assert!(measure_retry_delay("X-Rate-Limit-Reset", in_two_seconds) >= millis(900));
}

#[test]
fn undocumented_concurrency_limit_is_discovered_and_rarely_exceeded() {
    let fixture =
        HttpFixture::with_config(Config { latency: millis(50), max_concurrent: Some(24), ..Config::default() }, 2500);
    fixture.assert_completes(2500);
    let stats = fixture.api.stats();
    assert!(stats.peak_concurrency >= 12 && stats.throttled < 125, "{stats:?}");
}

#[test]
fn undocumented_rate_limit_is_rarely_exceeded() {
    let fixture =
        HttpFixture::with_config(Config { latency: millis(5), max_per_second: Some(400), ..Config::default() }, 2000);
    fixture.assert_completes(2000);
    assert!(fixture.api.stats().throttled < 100, "{:?}", fixture.api.stats());
}
