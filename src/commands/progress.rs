//! The interface through which a command's caller displays its progress.

use crate::monitor::RunHandle;

pub trait ProgressDisplay {
    /// Displays the progress of `run_handle` until `operation` returns.
    fn show_progress<T>(&self, run_handle: &RunHandle, operation: impl FnOnce() -> T) -> T;
}
