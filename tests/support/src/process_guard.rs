//! Guards that kill a server and delete its files when the test process exits.
//!
//! Statics are never dropped and a killed process runs no destructors, so a shell does the cleanup. It blocks on a pipe
//! that closes when this process exits for any reason.

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

/// The shell gets its own process group, so that it survives a signal to the test's group.
fn build_shell_command(script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", script, "sh"]).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    command.process_group(0);
    command
}

pub struct Process(Child);

impl Process {
    pub fn spawn(program: &Path, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        let script = r#"exec 3<&0; (read -r _ <&3; kill -KILL 0) & exec "$@" </dev/null 3<&-"#;
        Self(build_shell_command(script).arg(program).args(arguments).spawn().expect("run sh"))
    }

    pub fn has_exited(&mut self) -> bool {
        self.0.try_wait().expect("poll the server").is_some()
    }

    pub fn terminate(&mut self) {
        kill_process(Pid::from_child(&self.0), Signal::TERM).expect("signal the server");
        crate::wait::wait_until("the server has shut down", || self.has_exited());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // `wait` closes stdin first, which triggers the kill.
        let _ = self.0.wait();
    }
}

pub struct Directory {
    path: PathBuf,
    cleanup_process: Child,
}

impl Directory {
    pub fn create() -> Self {
        let path = tempfile::Builder::new().prefix("rowferry-db-").tempdir().expect("create a directory").keep();
        // The first `rm` can fail if the server is still writing, so it is retried once.
        let script = r#"read -r _; rm -rf "$1" || { sleep 1; rm -rf "$1"; }"#;
        let cleanup_process = build_shell_command(script).arg(&path).spawn().expect("run sh");
        Self { path, cleanup_process }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        let _ = self.cleanup_process.wait();
    }
}
