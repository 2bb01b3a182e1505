//! Graceful shutdown on SIGINT and SIGTERM.

use std::thread::sleep;

use crate::support::*;

#[test]
fn signal_drains_in_flight_requests_and_leaves_no_unknown() {
    for signal in [Signal::INT, Signal::TERM] {
        let fixture = HttpFixture::batched(2000).with("target.concurrency = 4");
        let (mut run, latch) = fixture.start_and_block(10);
        run.send_signal(signal);
        run.wait_for_stderr("stopping");
        // A run that does not wait for its requests would exit in this time.
        sleep(millis(200));
        assert!(!run.has_exited(), "the run did not wait for its in-flight requests");
        latch.open();

        let totals = run.wait().assert_exit_code(130).parse_totals();
        assert_eq!((totals.unknown, totals.done), (0, fixture.api.user_count()));
        assert!(totals.done < 2000);
        fixture.assert_completes(2000);
    }
}

#[test]
fn signal_at_random_time_leaves_no_unknown() {
    let fixture = HttpFixture::with_config(
        Config { response_format: ResponseFormat::ByGuid, latency: millis(10), ..Config::default() },
        4000,
    );
    fixture.job.set("source.chunk_rows = 50\ntarget.concurrency = 4");
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..12 {
        let mut run = fixture.job.start();
        sleep(millis(random.u64(..150)));
        run.send_signal(Signal::INT);
        let output = run.wait();
        // A signal that comes before the handler is installed ends the process with no status.
        std::assert_matches!(output.status.code(), None | Some(0 | 130), "{output}");
    }
    fixture.assert_completes(4000);
}

#[test]
fn second_signal_exits_immediately() {
    let fixture = HttpFixture::new(50).with_lookup().with("target.timeout = '10m'");
    let (mut run, latch) = fixture.start_and_block(10);
    run.send_signal(Signal::INT);
    run.wait_for_stderr("stopping");
    run.send_signal(Signal::INT);
    run.wait_with_timeout(Duration::from_secs(20)).assert_exit_code(130);

    latch.open();
    fixture.assert_completes(50);
}

#[test]
fn signal_interrupts_retry_after_delay() {
    let fixture = HttpFixture::new(50);
    fixture.api.inject_faults(|call| {
        (call.number > 5).then(|| Fault::Before(Response::status(429).header("Retry-After", 90)))
    });
    let mut run = fixture.job.start();
    run.wait_for_stderr("retrying");
    run.send_signal(Signal::INT);
    run.wait_with_timeout(Duration::from_secs(20)).assert_exit_code(130);

    fixture.api.clear_faults();
    fixture.assert_completes(50);
}
