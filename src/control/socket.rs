//! The control socket. Only one process can open a sled database, so the process that holds the ledger serves requests
//! for it on a Unix socket with mode 0600.
//!
//! A request is one line of JSON. The response is a sequence of length-prefixed output frames, an empty frame, and the
//! result as JSON. A client can therefore detect a truncated response.
//!
//! A query may produce no output for minutes, so the server sends heartbeats between frames. A client that receives
//! neither within `RESPONSE_TIMEOUT` reports that the server is suspended.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::panic::AssertUnwindSafe;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crossbeam::channel::{self, RecvTimeoutError};
use parking_lot::Mutex;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};

use super::handler::handle_request;
use super::request::ControlRequest;
use crate::error::{Error, Result, fatal, usage};
use crate::ledger::Ledger;
use crate::monitor::RunHandle;
use crate::report::output_error;

const SOCKET_NAME: &str = "socket";
const MAX_PATH_BYTES: usize = 100;
const MAX_REQUEST_BYTES: u64 = 1 << 20;

/// The maximum time for which a client that neither reads nor writes can delay the exit of a finished run.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);

/// Sent instead of a frame's length prefix.
const HEARTBEAT: [u8; 4] = [0xFF; 4];
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// How long a client waits for any byte.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
struct Envelope<R> {
    #[serde(flatten)]
    request: R,
    /// Absent in requests from earlier releases, which cannot parse heartbeats.
    #[serde(default)]
    accepts_heartbeats: bool,
}

/// Serves control requests on background threads until `operation` returns.
pub fn serve_requests<T>(ledger: &Ledger, run_handle: Option<&RunHandle>, operation: impl FnOnce() -> T) -> T {
    let state_directory = ledger.directory();
    let is_closing = AtomicBool::new(false);
    let _ = fs::remove_file(state_directory.join(SOCKET_NAME));
    let bind_result = with_socket_path(state_directory, |socket_path| {
        let listener = UnixListener::bind(socket_path)?;
        fs::set_permissions(socket_path, Permissions::from_mode(0o600))?;
        Ok(listener)
    });
    let listener = match bind_result {
        Ok(listener) => listener,
        Err(error) => {
            if run_handle.is_some() {
                log::warn!(
                    "cannot create the control socket in {}: {error}; `status` will not work during this run",
                    state_directory.display()
                );
            }
            return operation();
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for stream in listener.incoming().take_while(|_| !is_closing.load(SeqCst)).flatten() {
                let is_closing = &is_closing;
                let _ = std::thread::Builder::new()
                    .spawn_scoped(scope, move || handle_connection(ledger, run_handle, &stream, is_closing));
            }
        });
        // The scope joins the accept thread, so the listener must also be closed after a panic.
        let result = std::panic::catch_unwind(AssertUnwindSafe(operation));
        is_closing.store(true, SeqCst);
        let _ = rustix::net::shutdown(&listener, rustix::net::Shutdown::Both);
        let _ = with_socket_path(state_directory, connect);
        let _ = fs::remove_file(state_directory.join(SOCKET_NAME));
        result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Sends `request` to the process that holds the ledger. Returns `false` if no process is listening.
pub fn forward_request(state_directory: &Path, request: &ControlRequest, out: &mut dyn Write) -> Result<bool> {
    let first_frame = with_socket_path(state_directory, connect).and_then(|mut stream| {
        let envelope = serde_json::to_string(&Envelope { request, accepts_heartbeats: true })?;
        stream.write_all(format!("{envelope}\n").as_bytes())?;
        let mut reader = BufReader::new(stream);
        Ok((read_frame(&mut reader)?, reader))
    });
    let (mut frame, mut reader) = match first_frame {
        Ok(first_frame) => first_frame,
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            return Err(describe_read_error(state_directory, &error));
        }
        Err(_) => return Ok(false),
    };
    while !frame.is_empty() {
        out.write_all(&frame).map_err(output_error)?;
        frame = read_frame(&mut reader).map_err(|error| describe_read_error(state_directory, &error))?;
    }
    let result: Result<()> =
        serde_json::from_reader(reader).map_err(|error| describe_read_error(state_directory, &error.into()))?;
    result.map(|()| true)
}

/// The timeouts are set first, because `connect` itself blocks once a stopped server's backlog is full.
fn connect(socket_path: &Path) -> io::Result<UnixStream> {
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    for direction in [Timeout::Send, Timeout::Recv] {
        set_socket_timeout(&socket, direction, Some(RESPONSE_TIMEOUT))?;
    }
    rustix::net::connect(&socket, &SocketAddrUnix::new(socket_path)?)?;
    Ok(socket.into())
}

fn read_frame(reader: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut length = HEARTBEAT;
    while length == HEARTBEAT {
        reader.read_exact(&mut length)?;
    }
    let mut frame = vec![0; u32::from_be_bytes(length) as usize];
    reader.read_exact(&mut frame).map(|()| frame)
}

fn describe_read_error(state_directory: &Path, error: &io::Error) -> Error {
    if error.kind() != ErrorKind::WouldBlock {
        return fatal!("the run ended during this request, so the output is incomplete; repeat the command");
    }
    fatal!(
        "the rowferry process that holds {} did not answer within {} s, so any output is incomplete. It may be \
         suspended: resume it with `kill -CONT` or terminate it, and repeat the command. Its pid is in the file `lock` \
         in that directory",
        state_directory.display(),
        RESPONSE_TIMEOUT.as_secs()
    )
}

fn handle_connection(
    ledger: &Ledger,
    run_handle: Option<&RunHandle>,
    stream: &UnixStream,
    is_closing: &AtomicBool,
) -> io::Result<()> {
    stream.set_read_timeout(Some(CLIENT_TIMEOUT))?;
    stream.set_write_timeout(Some(CLIENT_TIMEOUT))?;
    let mut line = String::new();
    BufReader::new(stream).take(MAX_REQUEST_BYTES).read_line(&mut line)?;
    let envelope: Result<Envelope<ControlRequest>> = serde_json::from_str(&line)
        .map_err(|_| usage!("the job is running under another version of rowferry; use that version for this command"));
    let stream = &Mutex::new(RetryingWriter { stream, is_closing });
    let mut out = BufWriter::with_capacity(64 << 10, FrameWriter(stream));
    let result = std::thread::scope(|scope| {
        let (_completion_guard, completion) = channel::bounded::<()>(0);
        if envelope.as_ref().is_ok_and(|envelope| envelope.accepts_heartbeats) {
            // This fails if the client has timed out, and its `tune` is then not applied.
            stream.lock().write_all(&HEARTBEAT)?;
            std::thread::Builder::new().spawn_scoped(scope, move || {
                while completion.recv_timeout(HEARTBEAT_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                    let _ = stream.lock().write_all(&HEARTBEAT);
                }
            })?;
        }
        io::Result::Ok(envelope.and_then(|envelope| handle_request(ledger, run_handle, &envelope.request, &mut out)))
    })?;
    out.flush()?;
    let mut stream = stream.lock();
    stream.write_all(&[0; 4])?;
    stream.write_all(&serde_json::to_vec(&result)?)
}

/// A Unix socket path is limited to 107 bytes, so a longer one is replaced by a path through the directory's
/// descriptor.
fn with_socket_path<T>(state_directory: &Path, action: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    if state_directory.as_os_str().len() + SOCKET_NAME.len() < MAX_PATH_BYTES {
        return action(&state_directory.join(SOCKET_NAME));
    }
    let directory = File::open(state_directory)?;
    action(&PathBuf::from(format!("/proc/self/fd/{}/{SOCKET_NAME}", directory.as_raw_fd())))
}

/// Writes each buffer as one frame. The mutex prevents a heartbeat from being written inside a frame.
struct FrameWriter<'a, W>(&'a Mutex<W>);

impl<W: Write> Write for FrameWriter<'_, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if !bytes.is_empty() {
            let mut stream = self.0.lock();
            stream.write_all(&(bytes.len() as u32).to_be_bytes())?;
            stream.write_all(bytes)?;
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Retries timed-out writes to a slow client until `is_closing` is set.
struct RetryingWriter<'a> {
    stream: &'a UnixStream,
    is_closing: &'a AtomicBool,
}

impl Write for RetryingWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            match self.stream.write(bytes) {
                Err(error) if error.kind() == ErrorKind::WouldBlock && !self.is_closing.load(SeqCst) => {}
                result => return result,
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn panic_in_operation_closes_listener_and_propagates() {
        let directory = tempfile::tempdir().unwrap();
        let ledger = Ledger::create(crate::ledger::Lock::acquire_for_writing(directory.path()).unwrap()).unwrap();
        let (sender, receiver) = channel::bounded(1);
        std::thread::spawn(move || {
            let result =
                std::panic::catch_unwind(AssertUnwindSafe(|| serve_requests(&ledger, None, || panic!("expected"))));
            sender.send(result.is_err()).unwrap();
        });
        assert_eq!(receiver.recv_timeout(Duration::from_secs(60)), Ok(true));
    }

    #[test]
    fn heartbeats_between_frames_are_skipped() {
        let bytes = [&HEARTBEAT[..], &HEARTBEAT, &[0, 0, 0, 2], b"ok", &HEARTBEAT, &[0; 4]].concat();
        let mut reader = bytes.as_slice();
        assert_eq!(read_frame(&mut reader).unwrap(), b"ok");
        assert_eq!(read_frame(&mut reader).unwrap(), b"");
    }
}
