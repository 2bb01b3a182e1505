//! Runs a user-supplied command that prints a credential, with a timeout and an output limit.

use std::io::{self, ErrorKind, IsTerminal, Read};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use super::supervised_child::SupervisedChild;

const MAX_OUTPUT_BYTES: u64 = 1 << 20;
const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// Returns the command's stdout. The caller prefixes the error message with the program's name.
pub fn capture_stdout(command: &mut Command, timeout: Duration) -> Result<Vec<u8>, String> {
    // stderr may contain a secret that is not registered, and so cannot be redacted.
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    // In an interactive run, the program may prompt on `/dev/tty`, for an MFA code for example.
    let spawn = if io::stdin().is_terminal() { SupervisedChild::spawn_in_foreground } else { SupervisedChild::spawn };
    let mut child = spawn(command).map_err(|error| format!("cannot be started: {error}"))?;
    let mut output = Vec::new();
    let status = child
        .poll_with_timeout(timeout, |child| poll_output(child, &mut output).transpose())
        .ok_or("did not finish within the target's `timeout`")?
        .map_err(|error| format!("failed: {error}"))?;
    // The program may have started a daemon that caches the credential.
    child.detach_descendants();
    if status.success() { Ok(output) } else { Err(format!("failed ({status})")) }
}

/// Appends to `output`, and returns the exit status once `output` is complete.
///
/// Does not rely on EOF on stdout: the program may close it early, and a daemon that it starts may keep it open.
fn poll_output(child: &mut Child, output: &mut Vec<u8>) -> io::Result<Option<ExitStatus>> {
    // The status is polled first, so that the read returns the complete output of an exited program.
    let status = child.try_wait()?;
    let stdout = child.stdout.as_mut().ok_or(ErrorKind::BrokenPipe)?;
    rustix::io::ioctl_fionbio(&*stdout, true)?;
    let mut stdout = stdout.take(MAX_OUTPUT_BYTES - output.len() as u64);
    let is_closed = match stdout.read_to_end(output) {
        Ok(_) => true,
        Err(error) if error.kind() == ErrorKind::WouldBlock => false,
        Err(error) => return Err(error),
    };
    if stdout.limit() == 0 {
        return Err(io::Error::other("its output reached the limit of 1 MiB"));
    }
    let final_status = status.filter(|status| is_closed || !output.is_empty() || !status.success());
    if final_status.is_none() {
        std::thread::sleep(POLL_INTERVAL);
    }
    Ok(final_status)
}

/// The latest failure to fetch a credential. Threads that waited for that fetch share its error, so that each of
/// them does not wait for another timeout.
#[derive(Default)]
pub struct LastFailure(Option<(Instant, crate::error::Error)>);

impl LastFailure {
    /// Calls `fetch`, unless a call has failed since `requested_at`.
    pub fn fetch_unless_failed<T>(
        &mut self,
        requested_at: Instant,
        fetch: impl FnOnce() -> crate::error::Result<T>,
    ) -> crate::error::Result<T> {
        match &self.0 {
            Some((failed_at, error)) if *failed_at >= requested_at => Err(error.clone()),
            _ => fetch().inspect_err(|error| self.0 = Some((Instant::now(), error.clone()))),
        }
    }
}
