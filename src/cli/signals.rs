//! Handles SIGINT and SIGTERM.

use std::sync::Arc;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::exit_status::ExitStatus;
use crate::cancellation::CancellationReason;
use crate::error::{Result, fatal};
use crate::monitor::RunHandle;

/// Returns a handle that the first SIGINT or SIGTERM cancels. A second signal exits the process.
pub fn install_signal_handlers() -> Result<Arc<RunHandle>> {
    let run_handle = Arc::new(RunHandle::default());
    let mut signals =
        Signals::new([SIGINT, SIGTERM]).map_err(|error| fatal!("cannot install signal handlers: {error}"))?;
    let cancellation = run_handle.cancellation.clone();
    std::thread::spawn(move || {
        let mut received = signals.forever();
        received.next();
        cancellation.cancel(CancellationReason::Interrupted);
        log::warn!("stopping after the requests in flight complete; signal again to exit immediately");
        received.next();
        std::process::exit(ExitStatus::Interrupted as i32);
    });
    Ok(run_handle)
}
