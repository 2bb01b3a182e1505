//! Runs user-supplied programs: pools of long-lived processes, and commands that print a credential.

pub mod credential_command;
mod excerpt;
mod pool;
mod process;
mod supervised_child;
pub mod watchdog;

pub use excerpt::format_excerpt;
pub use pool::{ProcessError, ProcessPool, ProcessRequest};
