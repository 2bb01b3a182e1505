//! Spawns, times out and kills a user-supplied program. Every such program is started here, in a watchdog's process
//! group, so that its descendants are killed with it.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use super::watchdog::Watchdog;

/// The child and its descendants are killed on drop.
pub struct SupervisedChild {
    child: Child,
    watchdog: Option<Watchdog>,
}

impl SupervisedChild {
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        let watchdog = Watchdog::start()?;
        let child = command.process_group(watchdog.get_process_group()).spawn()?;
        Ok(Self { child, watchdog: Some(watchdog) })
    }

    /// Only the terminal's foreground process group may read from it, so this child stays in rowferry's group. Ctrl-C
    /// reaches its descendants, and a timeout does not.
    pub fn spawn_in_foreground(command: &mut Command) -> io::Result<Self> {
        Ok(Self { child: command.spawn()?, watchdog: None })
    }

    /// Calls `poll` until it returns a value. Returns `None` after `timeout`. Each call of `poll` should block briefly.
    pub fn poll_with_timeout<T>(
        &mut self,
        timeout: Duration,
        mut poll: impl FnMut(&mut Child) -> Option<T>,
    ) -> Option<T> {
        let deadline = Instant::now() + timeout;
        loop {
            let result = poll(&mut self.child);
            if result.is_some() || Instant::now() > deadline {
                return result;
            }
        }
    }

    /// Kills only the child, and leaves its descendants running.
    pub fn detach_descendants(mut self) {
        if let Some(watchdog) = &mut self.watchdog {
            watchdog.disarm();
        }
    }
}

impl Drop for SupervisedChild {
    fn drop(&mut self) {
        // Dropping the watchdog kills the descendants.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
