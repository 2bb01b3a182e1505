//! The log thread: env_logger behind a queue, so that no stage waits for a terminal or a disk.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use crossbeam::channel::{self, Sender};
use indicatif::MultiProgress;
use log::{Level, Log, Metadata, Record};

use super::arguments::LogFormat;
use crate::engine::ledger_channel::RECORD_LOG_TARGET;
use crate::error::{Result, usage};
use crate::secret;

/// When the queue is full, callers block; no message is dropped.
const QUEUE_CAPACITY: usize = 1024;

enum Message {
    Line { level: Level, target: String, text: String },
    Flush(Sender<()>),
}

struct QueuedLogger {
    logger: Arc<env_logger::Logger>,
    sender: Sender<Message>,
}

/// Writes log lines to stderr, above any progress bars, and to the log file.
#[derive(Clone)]
pub struct LogWriter {
    pub progress_bars: MultiProgress,
    file: Option<Arc<File>>,
    format: LogFormat,
}

pub fn init_logger(log_file: Option<&Path>, format: LogFormat) -> Result<LogWriter> {
    let open_file = |path: &Path| {
        let file = OpenOptions::new().append(true).create(true).mode(0o600).open(path);
        file.map(Arc::new).map_err(|error| usage!("cannot open the log file {}: {error}", path.display()))
    };
    let writer = LogWriter { progress_bars: MultiProgress::new(), file: log_file.map(open_file).transpose()?, format };
    let logger = env_logger::Builder::from_env(env_logger::Env::new().default_filter_or("rowferry=info"))
        .target(env_logger::Target::Pipe(Box::new(writer.clone())))
        .format(move |out, record| {
            out.write_all(&format_lines(format, record.level(), record.target(), &record.args().to_string()))
        })
        .build();
    log::set_max_level(logger.filter());
    let logger = Arc::new(logger);
    let (sender, receiver) = channel::bounded(QUEUE_CAPACITY);
    let _ = log::set_boxed_logger(Box::new(QueuedLogger { logger: Arc::clone(&logger), sender }));
    std::thread::spawn(move || {
        for message in receiver {
            match message {
                Message::Line { level, target, text } => {
                    logger.log(&Record::builder().level(level).target(&target).args(format_args!("{text}")).build());
                }
                Message::Flush(completion_guard) => drop(completion_guard),
            }
        }
    });
    Ok(writer)
}

fn format_lines(format: LogFormat, level: Level, target: &str, text: &str) -> Vec<u8> {
    let text = secret::redact_secrets(text);
    let time = format!("{:.3}", jiff::Timestamp::now());
    let prefix = format!("{time} {level:<5} ");
    let mut out = Vec::with_capacity(2 * text.len());
    let mut append_line = |line: &str| {
        match format {
            LogFormat::Text => {
                out.extend_from_slice(prefix.as_bytes());
                out.extend_from_slice(line.as_bytes());
            }
            LogFormat::Json => {
                let entry = serde_json::json!({"time": time, "level": level.as_str(), "message": line});
                out.extend_from_slice(entry.to_string().as_bytes());
            }
        }
        out.push(b'\n');
    };
    if target == RECORD_LOG_TARGET {
        text.lines().for_each(append_line);
    } else {
        append_line(&text.replace(char::is_control, " "));
    }
    out
}

impl Log for QueuedLogger {
    /// Other crates are limited to warnings and errors, because their lower levels log credentials and rows.
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        (metadata.target().starts_with("rowferry") || metadata.level() <= Level::Warn) && self.logger.enabled(metadata)
    }

    fn log(&self, record: &Record<'_>) {
        if self.enabled(record.metadata()) {
            let _ = self.sender.send(Message::Line {
                level: record.level(),
                target: record.target().to_owned(),
                text: record.args().to_string(),
            });
        }
    }

    fn flush(&self) {
        let (completion_guard, completion) = channel::bounded(0);
        if self.sender.send(Message::Flush(completion_guard)).is_ok() {
            let _ = completion.recv();
        }
    }
}

impl LogWriter {
    /// Writes the error that ends the process, regardless of the log level.
    pub fn write_fatal_error(&mut self, message: &str) {
        log::logger().flush();
        let line = format_lines(self.format, Level::Error, "", message);
        if self.format == LogFormat::Json {
            let _ = self.write(&line);
        } else {
            let _ = writeln!(io::stderr(), "error: {}", secret::redact_secrets(message));
            self.append_to_file(&line);
        }
    }

    fn append_to_file(&self, bytes: &[u8]) {
        if let Some(mut file) = self.file.as_deref() {
            let _ = file.write_all(bytes);
        }
    }
}

impl Write for LogWriter {
    /// Ignores write errors, so that an unwritable log does not stop a migration.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let _ = self.progress_bars.suspend(|| io::stderr().write_all(bytes));
        self.append_to_file(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
