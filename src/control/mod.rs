//! Control of a running job: the control socket and the HTTP status server. `handle_request` serves every control
//! request, either in this process or in the process that has the ledger open.

mod handler;
pub mod http_server;
mod request;
mod socket;

use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use handler::{handle_request, not_running_error, write_status};
pub use request::{ControlCommand, ControlRequest};
pub use socket::serve_requests;

use crate::error::{Error, Result, fatal};
use crate::ledger::{Access, Ledger, Lock, LockAttempt};
use crate::report::Status;

/// The lock holder does not listen on the control socket until it has recovered the ledger.
const LOCK_HOLDER_TIMEOUT: Duration = Duration::from_secs(60);
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Handles `request` in this process if the ledger is unlocked, and otherwise forwards it to the lock holder.
pub fn execute_request(state_directory: &Path, request: &ControlRequest, out: &mut dyn Write) -> Result<()> {
    let started_at = Instant::now();
    while state_directory.exists() {
        match Lock::try_acquire(state_directory, Access::Read)? {
            LockAttempt::Acquired(lock) => {
                let Some(ledger) = Ledger::open(lock)?.into_ledger() else { break };
                return serve_requests(&ledger, None, || handle_request(&ledger, None, request, out));
            }
            LockAttempt::Contended { .. } if socket::forward_request(state_directory, request, out)? => return Ok(()),
            LockAttempt::Contended { holder } if started_at.elapsed() > LOCK_HOLDER_TIMEOUT => {
                return Err(fatal!(
                    "another rowferry process ({holder}) has locked {} and does not answer; run this command on its host",
                    state_directory.display()
                ));
            }
            LockAttempt::Contended { .. } => std::thread::sleep(LOCK_POLL_INTERVAL),
        }
    }
    match request.command {
        ControlCommand::Status => write_status(&Status::default(), request, out),
        ControlCommand::Tune(_) => Err(not_running_error()),
        _ => Err(missing_ledger_error(state_directory)),
    }
}

pub fn missing_ledger_error(state_directory: &Path) -> Error {
    fatal!(
        "there is no ledger in {}: the job has not run yet, or `state` is wrong; start the job with `rowferry run`",
        state_directory.display()
    )
}
