//! Test support for rowferry: temporary servers on loopback, and a runner for the real binary.
//!
//! A setup failure panics, so a missing dependency fails the test instead of skipping it.

pub mod api;
pub mod dynamodb;
pub mod http;
pub mod job;
pub mod mysql;
pub mod net;
mod process_guard;
pub mod proxy;
pub mod redis;
pub mod tls;
pub mod wait;
