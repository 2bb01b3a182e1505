//! Read-only reports on a ledger: status, record queries, exports, metrics and the HTML page.

pub mod csv_reader;
pub mod csv_writer;
pub mod export;
mod html;
mod metrics;
pub mod records;
mod status;
mod text;

pub use export::{ExportKind, RecordSelector};
pub use html::StatusPage;
pub use html::get_page_title;
pub use metrics::format_metrics;
pub use records::{TableFilter, retain_by_name};
pub use status::{ORPHANS_HINT, Status};
pub use text::{
    TableRow, format_count, format_quantity, output_error, sanitize_text, write_json_line, write_orphans, write_table,
};
