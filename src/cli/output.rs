//! Writes command output to stdout or to a file.

use std::fs::OpenOptions;
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use crate::error::{Result, usage};
use crate::report::output_error;

/// Opens `path` at the first write, so that a command that fails earlier does not truncate an existing file.
struct LazyWriter<'a> {
    path: Option<&'a Path>,
    writer: Option<Box<dyn Write + Send>>,
    is_pipe_closed: bool,
}

/// Writes to `path`, or to stdout if it is `None`. A pipe closed by its reader, such as `head`, is not an error.
pub fn write(path: Option<&Path>, produce: impl FnOnce(&mut (dyn Write + Send)) -> Result<()>) -> Result<()> {
    log::logger().flush();
    let mut out = BufWriter::with_capacity(64 << 10, LazyWriter { path, writer: None, is_pipe_closed: false });
    let result = produce(&mut out).and_then(|()| out.flush().map_err(output_error));
    match (result, path) {
        _ if out.get_ref().is_pipe_closed => Ok(()),
        (Err(error), Some(path)) if out.get_ref().writer.is_none() => Err(usage!("{}: {error}", path.display())),
        (result, _) => result,
    }
}

pub fn write_line(text: &str) -> Result<()> {
    write(None, |out| writeln!(out, "{text}").map_err(output_error))
}

impl LazyWriter<'_> {
    fn with_writer<T>(&mut self, action: impl FnOnce(&mut dyn Write) -> io::Result<T>) -> io::Result<T> {
        let writer = match (&mut self.writer, self.path) {
            (Some(writer), _) => writer,
            (unopened, None) => unopened.insert(Box::new(io::stdout())),
            (unopened, Some(path)) => {
                // Mode 0600, because keys are often personal data.
                let file = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(path)?;
                unopened.insert(Box::new(file))
            }
        };
        action(writer).inspect_err(|error| self.is_pipe_closed = error.kind() == ErrorKind::BrokenPipe)
    }
}

impl Write for LazyWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.with_writer(|out| out.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.with_writer(|out| out.flush())
    }
}
