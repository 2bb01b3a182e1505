//! Runs user-supplied programs as long-lived child processes. Each request and each response is one line of JSON.
//!
//! Invariants: a response is accepted only if it has the request's `id` and one result for each record. A process that
//! has failed is killed and never reused. A process receives no records before it has answered an empty request, so
//! that a startup failure is not attributed to a record.

use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::format_excerpt;
use super::process::{Process, ReadError};
use crate::config::ProgramConfig;
use crate::error::Result;
use crate::record::json;
use crate::retry::format_duration;

/// The processes of one program. The pool grows to the peak number of concurrent requests.
pub struct ProcessPool {
    pub program: ProgramConfig,
    /// The `op` of each process's initial empty request.
    operation: &'static str,
    idle_processes: Mutex<Vec<Process>>,
    next_request_id: AtomicU64,
}

pub struct ProcessRequest<'a> {
    pub operation: &'static str,
    pub source: &'a str,
    pub table: &'a str,
    /// A JSON array of `record_count` records.
    pub records: &'a [u8],
    pub record_count: usize,
    /// Redacts the records' secrets from the program's output.
    pub redact: &'a dyn Fn(String) -> String,
}

/// Why a request has no results. Each variant holds a complete error message.
pub enum ProcessError {
    /// No process could be started, so the records were not sent.
    Unavailable(String),
    Exited(String),
    TimedOut(String),
    InvalidResponse(String),
}

#[derive(Deserialize)]
struct Response {
    id: u64,
    results: Vec<Box<RawValue>>,
}

impl ProcessPool {
    /// Spawns the first process, so that a broken program is detected before anything is written.
    pub fn start(program: &ProgramConfig, operation: &'static str) -> Result<Self> {
        let pool = Self {
            program: program.clone(),
            operation,
            idle_processes: Mutex::default(),
            next_request_id: AtomicU64::new(1),
        };
        let first = pool.spawn_process().map_err(|error| program.location.error(error))?;
        pool.idle_processes.lock().push(first);
        Ok(pool)
    }

    /// Returns one result for each record, in request order.
    pub fn send_request(&self, request: &ProcessRequest<'_>) -> Result<Vec<Box<RawValue>>, ProcessError> {
        let mut process = self.acquire_process()?;
        let (id, line) = self.encode_request(request);
        let response = match process.send_request(&line, self.program.timeout, request.redact) {
            Ok(response) => response,
            Err(read_error) => return Err(self.describe_read_error(read_error, process, request.redact)),
        };
        let results = self.parse_response(&response, id, request)?;
        self.idle_processes.lock().push(process);
        Ok(results)
    }

    fn acquire_process(&self) -> Result<Process, ProcessError> {
        loop {
            let idle_process = self.idle_processes.lock().pop();
            let Some(mut process) = idle_process else {
                return self.spawn_process().map_err(ProcessError::Unavailable);
            };
            if process.is_ready() {
                return Ok(process);
            }
            let exit_description = process.terminate(&|text| text);
            log::warn!("`{}` wrote to stdout or exited while idle ({exit_description}); restarting it", self.program);
        }
    }

    fn spawn_process(&self) -> Result<Process, String> {
        let Self { program, operation, .. } = self;
        let mut process = Process::spawn(program).map_err(|error| {
            format!(
                "`{program}` cannot be started: {error}; try running it manually in {}",
                program.directory.display()
            )
        })?;
        let request =
            ProcessRequest { operation, source: "", table: "", records: b"[]", record_count: 0, redact: &|text| text };
        let (id, line) = self.encode_request(&request);
        let error = match process.send_request(&line, program.timeout, request.redact) {
            Ok(response) => match self.parse_response(&response, id, &request) {
                Ok(_) => return Ok(process),
                Err(error) => error,
            },
            Err(ReadError::TimedOut) if process.responds_after_eof() => {
                return Err(format!(
                    "`{program}` answered only when its input was closed: it must read one line at a time, and end \
                     each reply with a line break and flush it (in Python, `print(..., flush=True)`)"
                ));
            }
            Err(read_error) => self.describe_read_error(read_error, process, request.redact),
        };
        let line = String::from_utf8_lossy(line.trim_ascii());
        Err(format!("{}. This was its first request, which has no records: {line}", error.message()))
    }

    fn encode_request(&self, request: &ProcessRequest<'_>) -> (u64, Vec<u8>) {
        let id = self.next_request_id.fetch_add(1, Ordering::Relaxed);
        let mut line = format!(r#"{{"id":{id},"op":"{}","#, request.operation).into_bytes();
        for (label, name) in [(r#""source":"#, request.source), (r#","table":"#, request.table)] {
            line.extend_from_slice(label.as_bytes());
            if name.is_empty() { line.extend_from_slice(b"null") } else { json::write_string(name, &mut line) }
        }
        line.extend_from_slice(br#","records":"#);
        // A JSON column may span several lines. In valid JSON an unescaped line break is only whitespace.
        line.extend(request.records.iter().map(|&byte| if matches!(byte, b'\n' | b'\r') { b' ' } else { byte }));
        line.extend_from_slice(b"}\n");
        (id, line)
    }

    fn parse_response(
        &self,
        line: &[u8],
        id: u64,
        request: &ProcessRequest<'_>,
    ) -> Result<Vec<Box<RawValue>>, ProcessError> {
        let error = match serde_json::from_slice::<Response>(line) {
            Ok(response) if response.id != id => format!("answered request {id} with the `id` {}", response.id),
            Ok(Response { results, .. }) if results.len() == request.record_count => return Ok(results),
            Ok(response) => format!(
                "returned the wrong number of results: expected {}, got {}",
                request.record_count,
                response.results.len()
            ),
            Err(_) => format!(
                r#"printed a line that is not {{"id": ..., "results": [...]}}; write other output to stderr. It begins: {}"#,
                format_excerpt(line, request.redact)
            ),
        };
        Err(ProcessError::InvalidResponse(format!("`{}` {error}", self.program)))
    }

    fn describe_read_error(
        &self,
        read_error: ReadError,
        process: Process,
        redact: &dyn Fn(String) -> String,
    ) -> ProcessError {
        let program = &self.program;
        match read_error {
            ReadError::Closed => {
                ProcessError::Exited(format!("`{program}` exited without answering ({})", process.terminate(redact)))
            }
            ReadError::LineTooLong => ProcessError::InvalidResponse(format!(
                "`{program}` printed a line that exceeds the response size limit"
            )),
            ReadError::TimedOut => ProcessError::TimedOut(format!(
                "`{program}` did not answer within {}; it hangs, needs a longer timeout, or does not flush its reply",
                format_duration(program.timeout)
            )),
        }
    }
}

impl Drop for ProcessPool {
    /// Closes every stdin first, so that the processes exit concurrently.
    fn drop(&mut self) {
        let mut processes = std::mem::take(self.idle_processes.get_mut());
        processes.iter_mut().for_each(Process::close_input);
        processes.into_iter().for_each(Process::shut_down);
    }
}

impl ProcessError {
    pub fn message(&self) -> &str {
        let (Self::Unavailable(message)
        | Self::Exited(message)
        | Self::TimedOut(message)
        | Self::InvalidResponse(message)) = self;
        message
    }
}
