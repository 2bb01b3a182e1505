//! The mock DynamoDB for the benchmarks. It prints its URL and serves until killed.

use std::process::ExitCode;
use std::time::Duration;
use std::{env, thread};

use rowferry_test_support::dynamodb::Sink;

fn main() -> ExitCode {
    let Some(latency) = env::args().nth(1).and_then(|milliseconds| milliseconds.parse().ok()) else {
        eprintln!("usage: demo-dynamodb LATENCY_MS");
        return ExitCode::from(2);
    };
    let sink = Sink::start(Duration::from_millis(latency));
    println!("{}", sink.url());
    loop {
        thread::park();
    }
}
