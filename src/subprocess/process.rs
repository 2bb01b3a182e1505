//! One child process. A single poll loop serves stdin, stdout and stderr, so that a full pipe cannot cause a deadlock.

use std::io::{self, ErrorKind, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::process::Command;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::ioctl_fionbio;

use super::format_excerpt;
use super::supervised_child::SupervisedChild;
use crate::cancellation::POLL_INTERVAL;
use crate::config::ProgramConfig;

/// The time that a child has to exit at the end of a run, and after a failure.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);
const FAILURE_EXIT_TIMEOUT: Duration = Duration::from_secs(1);

/// A response may exceed eight times the request's length by this many bytes.
const RESPONSE_SIZE_MARGIN: usize = 64 << 20;
const MAX_LOG_LINE_BYTES: usize = 16 << 10;
/// The maximum read from one pipe between two checks of the deadline.
const MAX_READ_BYTES: u64 = 1 << 20;

type Redact<'a> = &'a dyn Fn(String) -> String;

/// The process is killed on drop.
pub struct Process {
    child: SupervisedChild,
    pipes: Pipes,
}

/// The parent's ends of stdin, stdout and stderr.
struct Pipes {
    program_name: String,
    input: Option<PipeWriter>,
    output: PipeBuffer,
    errors: PipeBuffer,
    /// Since the latest request. It usually explains why the process exited.
    last_stderr_line: String,
    /// The current stderr line is too long to log, and its remainder is being discarded.
    is_skipping_long_line: bool,
}

pub enum ReadError {
    Closed,
    TimedOut,
    LineTooLong,
}

struct PipeBuffer {
    /// `None` after end of file.
    pipe: Option<PipeReader>,
    buffer: Vec<u8>,
}

impl Process {
    pub fn spawn(program: &ProgramConfig) -> io::Result<Self> {
        let (stdin, input) = io::pipe()?;
        let (output, stdout) = io::pipe()?;
        let (errors, stderr) = io::pipe()?;
        for parent_end in [input.as_fd(), output.as_fd(), errors.as_fd()] {
            ioctl_fionbio(parent_end, true)?;
        }
        let mut command = Command::new(&program.path);
        command.args(&program.arguments).current_dir(&program.directory);
        let child = SupervisedChild::spawn(command.stdin(stdin).stdout(stdout).stderr(stderr))?;
        let [output, errors] = [output, errors].map(|pipe| PipeBuffer { pipe: Some(pipe), buffer: Vec::new() });
        let pipes = Pipes {
            program_name: program.to_string(),
            input: Some(input),
            output,
            errors,
            last_stderr_line: String::new(),
            is_skipping_long_line: false,
        };
        Ok(Self { child, pipes })
    }

    /// Whether stdout is open and has had no output since the last response.
    pub fn is_ready(&mut self) -> bool {
        self.pipes.output.read_available();
        self.pipes.output.pipe.is_some() && self.pipes.output.buffer.trim_ascii().is_empty()
    }

    /// Writes `line` to stdin, and returns the next non-blank line of stdout.
    pub fn send_request(&mut self, line: &[u8], timeout: Duration, redact: Redact<'_>) -> Result<Vec<u8>, ReadError> {
        let pipes = &mut self.pipes;
        let mut unwritten = line;
        let mut searched_length = 0;
        pipes.last_stderr_line.clear();
        let result = self.child.poll_with_timeout(timeout, |child| {
            if let Some(input) = pipes.input.as_mut().filter(|_| !unwritten.is_empty()) {
                match input.write(unwritten) {
                    Ok(written) => unwritten = &unwritten[written..],
                    Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                    Err(_) => return Some(Err(ReadError::Closed)),
                }
            }
            let is_idle = pipes.poll_pipes(!unwritten.is_empty());
            // A grandchild may keep the pipes open after the child has exited.
            let has_exited = is_idle && !matches!(child.try_wait(), Ok(None));
            pipes.read_pipes(redact);
            while let Some(end) = memchr::memchr(b'\n', &pipes.output.buffer[searched_length..]) {
                let rest = pipes.output.buffer.split_off(searched_length + end + 1);
                let response = std::mem::replace(&mut pipes.output.buffer, rest);
                searched_length = 0;
                if !response.trim_ascii().is_empty() {
                    // The process responded before reading the whole request, so it cannot be reused.
                    if !unwritten.is_empty() {
                        pipes.output.pipe = None;
                    }
                    return Some(Ok(response));
                }
            }
            searched_length = pipes.output.buffer.len();
            if has_exited || pipes.output.pipe.is_none() {
                return Some(Err(ReadError::Closed));
            }
            (searched_length > RESPONSE_SIZE_MARGIN + 8 * line.len()).then_some(Err(ReadError::LineTooLong))
        });
        result.unwrap_or(Err(ReadError::TimedOut))
    }

    pub fn close_input(&mut self) {
        self.pipes.input = None;
    }

    /// Closes stdin, and detects a program that had buffered its response.
    pub fn responds_after_eof(&mut self) -> bool {
        self.wait_for_exit(FAILURE_EXIT_TIMEOUT, &|text| text);
        !self.pipes.output.buffer.trim_ascii().is_empty()
    }

    pub fn shut_down(mut self) {
        match self.wait_for_exit(SHUTDOWN_TIMEOUT, &|text| text) {
            Some(status) if status.success() => {}
            Some(status) => log::warn!("`{}` exited with {status} after its stdin was closed", self.pipes.program_name),
            None => log::warn!("`{}` did not exit after its stdin was closed; killing it", self.pipes.program_name),
        }
    }

    /// Closes stdin and waits up to `FAILURE_EXIT_TIMEOUT`. Returns the exit status and the last stderr line.
    pub fn terminate(mut self, redact: Redact<'_>) -> String {
        let status =
            self.wait_for_exit(FAILURE_EXIT_TIMEOUT, redact).map_or("killed".to_owned(), |status| status.to_string());
        if self.pipes.last_stderr_line.is_empty() {
            status
        } else {
            format!("{status}; last line on stderr: {}", self.pipes.last_stderr_line)
        }
    }

    fn wait_for_exit(&mut self, timeout: Duration, redact: Redact<'_>) -> Option<std::process::ExitStatus> {
        self.close_input();
        let pipes = &mut self.pipes;
        self.child.poll_with_timeout(timeout, |child| {
            let status = child.try_wait().ok().flatten();
            pipes.read_pipes(redact);
            pipes.output.buffer.truncate(MAX_LOG_LINE_BYTES);
            if status.is_none() {
                pipes.poll_pipes(false);
            }
            status
        })
    }
}

impl Pipes {
    /// Blocks until a pipe is ready or a short timeout elapses. Returns true on timeout.
    fn poll_pipes(&self, has_pending_input: bool) -> bool {
        let input = self.input.as_ref().filter(|_| has_pending_input).map(|input| (input.as_fd(), PollFlags::OUT));
        let pipes =
            [&self.output, &self.errors].into_iter().filter_map(|stream| Some((stream.get_fd()?, PollFlags::IN)));
        let mut pipes: Vec<_> = pipes.chain(input).map(|(fd, events)| PollFd::from_borrowed_fd(fd, events)).collect();
        let timeout = if pipes.is_empty() { Duration::from_millis(1) } else { POLL_INTERVAL };
        poll(&mut pipes, Timespec::try_from(timeout).ok().as_ref()) == Ok(0)
    }

    /// Reads stdout before stderr, so that the lines logged before a response are redacted with that request's
    /// `redact`.
    fn read_pipes(&mut self, redact: Redact<'_>) {
        self.output.read_available();
        self.errors.read_available();
        let buffer = &mut self.errors.buffer;
        if self.is_skipping_long_line {
            let end = memchr::memchr(b'\n', buffer);
            self.is_skipping_long_line = end.is_none();
            buffer.drain(..end.unwrap_or(buffer.len()));
        }
        let mut complete_length = memchr::memrchr(b'\n', buffer).map_or(0, |end| end + 1);
        self.is_skipping_long_line |= buffer.len() - complete_length > 2 * MAX_LOG_LINE_BYTES;
        if self.is_skipping_long_line || self.errors.pipe.is_none() {
            complete_length = buffer.len();
        }
        if complete_length == 0 {
            return;
        }
        let text = redact(String::from_utf8_lossy(buffer.drain(..complete_length).as_slice()).into_owned());
        for line in crate::secret::redact_secrets(&text).lines().filter(|line| !line.trim().is_empty()) {
            log::info!("{}: {}", self.program_name, &line[..line.floor_char_boundary(MAX_LOG_LINE_BYTES)]);
            self.last_stderr_line = format_excerpt(line.as_bytes(), &|text| text);
        }
    }
}

impl PipeBuffer {
    fn get_fd(&self) -> Option<BorrowedFd<'_>> {
        self.pipe.as_ref().map(AsFd::as_fd)
    }

    /// Does not block.
    fn read_available(&mut self) {
        let Some(pipe) = &self.pipe else { return };
        match pipe.take(MAX_READ_BYTES).read_to_end(&mut self.buffer) {
            Ok(byte_count) if byte_count as u64 == MAX_READ_BYTES => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            _ => self.pipe = None,
        }
    }
}
