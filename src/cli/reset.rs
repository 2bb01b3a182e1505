//! The options and output of `reset`.

use std::path::{Path, PathBuf};

use super::console::Console;
use super::environment::get_env_var;
use super::exit_status::ExitStatus;
use super::{arguments, output};
use crate::commands::reset::{self, ResetOptions, ResetResult};
use crate::error::{Error, Result, usage};
use crate::report::{format_quantity, sanitize_text};
use crate::targets::TableSummary;

pub fn execute_reset(console: &Console, arguments: &arguments::Reset) -> Result<ExitStatus> {
    let options = ResetOptions { truncates_target: arguments.target, is_confirmed: arguments.yes };
    let ResetResult { state_directory, tables, archive_path } =
        reset::reset_job(&arguments.job, &get_env_var, &options)?;
    if !options.is_confirmed {
        return Err(confirmation_error(&state_directory, &tables));
    }
    let text = if console.json {
        format_json(archive_path, &tables)
    } else {
        format_text(archive_path, &tables, &state_directory)
    };
    output::write_line(&text)?;
    Ok(ExitStatus::Success)
}

fn confirmation_error(state_directory: &Path, tables: &[TableSummary]) -> Error {
    let table_action =
        if tables.is_empty() { String::new() } else { format!("empty these tables:\n{}and ", format_tables(tables)) };
    usage!(
        "this would {table_action}archive the ledger in {}, and the next run would send every record again; \
         add --yes to confirm",
        state_directory.display()
    )
}

fn format_tables(tables: &[TableSummary]) -> String {
    let format_line = |summary: &TableSummary| {
        let address = summary.mysql_table.as_ref().map_or_default(|table| table.endpoint.address());
        format!("  {} in {address}, with {}\n", sanitize_text(&summary.name), format_quantity(summary.row_count, "row"))
    };
    tables.iter().map(format_line).collect()
}

fn format_json(archive_path: Option<PathBuf>, emptied_tables: &[TableSummary]) -> String {
    let tables: Vec<_> = emptied_tables
        .iter()
        .map(|table| serde_json::json!({ "table": table.name, "rows": table.row_count }))
        .collect();
    serde_json::json!({ "ledger": archive_path.map(|path| path.display().to_string()), "emptied": tables }).to_string()
}

fn format_text(archive_path: Option<PathBuf>, emptied_tables: &[TableSummary], state_directory: &Path) -> String {
    let tables =
        if emptied_tables.is_empty() { String::new() } else { format!("Emptied:\n{}", format_tables(emptied_tables)) };
    match archive_path {
        Some(path) => {
            format!("{tables}Archived the ledger as {}. The next run starts from the first row.", path.display())
        }
        None => format!("{tables}There is no ledger in {}.", state_directory.display()),
    }
}
