//! Starts the engine's threads. An error cancels the run, and a panic ends the process.

use std::num::NonZero;
use std::thread::{self, Scope};

use crate::cancellation::CancellationToken;
use crate::error::{Result, fatal};

const MAX_TRANSFORMER_COUNT: usize = 4;
pub const ASSOCIATION_WRITER_COUNT: usize = 2;

pub fn get_transformer_count() -> usize {
    thread::available_parallelism().map_or(1, NonZero::get).min(MAX_TRANSFORMER_COUNT)
}

pub fn spawn_thread<'s>(
    scope: &'s Scope<'s, '_>,
    cancellation: &'s CancellationToken,
    name: &str,
    body: impl FnOnce() -> Result<()> + Send + 's,
) {
    let spawned = thread::Builder::new().name(name.to_owned()).spawn_scoped(scope, move || {
        abort_on_panic(body).unwrap_or_else(|error| cancellation.cancel_with_error(error));
    });
    if let Err(error) = spawned {
        cancellation.cancel_with_error(fatal!(
            "cannot start a {name} thread: {error}; lower `concurrency`, or raise the system's limits"
        ));
    }
}

/// The other threads of a scope would wait forever for one that panicked. The ledger survives a kill at any moment.
pub fn abort_on_panic<T>(body: impl FnOnce() -> T) -> T {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)).unwrap_or_else(|_| std::process::abort())
}
