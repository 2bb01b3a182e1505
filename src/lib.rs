//! The implementation of the `rowferry` command. It is a library only so that benchmarks can link it; the API is unstable.

mod binding;
mod cancellation;
mod cli;
mod commands;
mod config;
mod control;
mod distributed;
mod engine;
mod error;
mod expr;
mod failpoint;
mod http_client;
mod ledger;
mod monitor;
mod mysql;
mod record;
mod report;
mod retry;
mod runtime;
mod secret;
mod source;
mod subprocess;
mod targets;
mod threads;
mod throttle;
mod token_bucket;
mod transform;

pub use cli::main;
// Used by `benches/php_decode.rs`.
pub use expr::{AllowedVariables, ResolvedColumn, Scope, Template};
pub use record::{Rows, ValueRef, ValueType};

/// A proptest configuration with a fixed seed, so that property tests are deterministic.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(20270102), failure_persistence: None, ..Config::default() }
}
