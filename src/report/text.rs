//! Formats numbers, tables and untrusted text for a terminal.

use std::io::{self, Write};

use serde::Serialize;

use crate::error::{Error, fatal};
use crate::targets::ForeignKeyViolation;

/// One line of the output of [`write_table`].
pub struct TableRow {
    pub label: String,
    /// One for each heading.
    pub counts: Vec<u64>,
    pub comment: String,
}

/// Adds thousands separators: `1,234,567`.
pub fn format_count(count: u64) -> String {
    indicatif::HumanCount(count).to_string()
}

/// `1 record`, `1,000 records`. `noun` must have a regular plural.
pub fn format_quantity(count: u64, noun: &str) -> String {
    let suffix = if count == 1 { "" } else { "s" };
    format!("{} {noun}{suffix}", format_count(count))
}

/// Replaces control characters, so that a key or a message cannot send escape sequences to the terminal.
pub fn sanitize_text(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

pub fn write_json_line(value: &impl Serialize, out: &mut dyn Write) -> io::Result<()> {
    serde_json::to_writer(&mut *out, value)?;
    out.write_all(b"\n")
}

pub fn write_table(headings: &[&str], rows: &[TableRow], out: &mut dyn Write) -> io::Result<()> {
    const LABEL_HEADING: &str = "table";
    let label_width = rows.iter().map(|row| row.label.chars().count()).fold(LABEL_HEADING.len(), usize::max);
    let mut widths: Vec<usize> = headings.iter().map(|heading| heading.len()).collect();
    for row in rows {
        for (width, &count) in widths.iter_mut().zip(&row.counts) {
            *width = format_count(count).len().max(*width);
        }
    }
    let mut write_line = |label: &str, cells: Vec<String>, comment: &str| {
        let cells: String = cells.iter().zip(&widths).map(|(cell, width)| format!("  {cell:>width$}")).collect();
        let line = format!("{label:<label_width$}{cells}  {comment}");
        writeln!(out, "{}", sanitize_text(line.trim_end()))
    };
    write_line(LABEL_HEADING, headings.iter().map(|&heading| heading.to_owned()).collect(), "")?;
    for row in rows {
        write_line(&row.label, row.counts.iter().copied().map(format_count).collect(), &row.comment)?;
    }
    Ok(())
}

pub fn write_orphans(violations: &[ForeignKeyViolation], out: &mut dyn Write) -> io::Result<()> {
    for ForeignKeyViolation { child_table: child, parent_table: parent, orphan_count, samples } in violations {
        let verb = if *orphan_count == 1 { "has" } else { "have" };
        let heading =
            format!("Orphans: {} of {child} {verb} no {parent}, such as", format_quantity(*orphan_count, "row"));
        writeln!(out, "\n{}", sanitize_text(&heading))?;
        for sample in samples {
            writeln!(out, "  {}", sanitize_text(sample))?;
        }
    }
    Ok(())
}

pub fn output_error(error: impl Into<io::Error>) -> Error {
    fatal!("cannot write the output: {}", error.into())
}
