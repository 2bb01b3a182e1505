//! The output settings that every command shares.

use super::logging::LogWriter;
use super::output;
use crate::error::Result;

pub struct Console {
    pub json: bool,
    pub log_writer: LogWriter,
}

impl Console {
    /// Prints `text` to stdout. With `--json` it is logged instead, so that stdout contains only JSON.
    pub fn print_summary(&self, text: &str) -> Result<()> {
        if self.json {
            log::info!("{text}");
            return Ok(());
        }
        output::write_line(&format!("\n{text}"))
    }
}
