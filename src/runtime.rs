//! Runs asynchronous client libraries from blocking threads. Each connection has its own runtime.

use std::time::Duration;

use crate::error::{Result, fatal};

/// A current-thread runtime: its tasks make progress only during a call.
pub struct Runtime(tokio::runtime::Runtime);

impl Runtime {
    pub fn new() -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        runtime
            .map(Self)
            .map_err(|error| fatal!("cannot open a connection: {error}; increase the open file limit (`ulimit -n`)"))
    }

    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        self.0.block_on(future)
    }

    /// Returns `None` if `timeout` elapses first.
    pub fn block_on_with_timeout<T>(&self, timeout: Duration, future: impl Future<Output = T>) -> Option<T> {
        self.block_on(async { tokio::time::timeout(timeout, future).await.ok() })
    }
}
