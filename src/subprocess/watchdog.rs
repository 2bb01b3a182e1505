//! Kills a child process and its descendants when rowferry exits for any reason, including SIGKILL.
//!
//! The watchdog is a second instance of this binary. It leads the process group that the child joins, and kills that
//! group when its stdin closes. The separate group also shields the child from a terminal's Ctrl-C, so that the current
//! batch can finish.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, getpid, kill_process_group};

/// When this is the only argument, the binary runs as a watchdog.
pub const ARGUMENT: &str = "--be-warden";

pub struct Watchdog {
    process: Child,
    is_armed: bool,
}

impl Watchdog {
    pub fn start() -> io::Result<Self> {
        // This link still works after an upgrade has replaced the binary.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("watchdog").arg(ARGUMENT).process_group(0);
        let process = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        Ok(Self { process, is_armed: true })
    }

    /// Makes drop kill only the watchdog, and not its process group.
    pub fn disarm(&mut self) {
        self.is_armed = false;
    }

    pub fn get_process_group(&self) -> i32 {
        Pid::from_child(&self.process).as_raw_pid()
    }
}

impl Drop for Watchdog {
    /// The process group id cannot be reused before the watchdog is reaped.
    fn drop(&mut self) {
        if self.is_armed {
            let _ = kill_process_group(Pid::from_child(&self.process), Signal::KILL);
        }
        // Must precede `wait`, which closes stdin and would make a live watchdog kill the group.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// The watchdog's entry point.
pub fn run_watchdog() {
    let _ = io::copy(&mut io::stdin(), &mut io::sink());
    let _ = kill_process_group(getpid(), Signal::KILL);
}
