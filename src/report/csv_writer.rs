//! Writes records as CSV. Cells that a spreadsheet would evaluate as formulas are escaped, and the escape is
//! reversible.

use std::io::Write;

use super::text::output_error;
use crate::error::Result;
use crate::record::split_key;

pub struct CsvWriter<W: Write> {
    csv: csv::Writer<W>,
    key_column_count: usize,
    row: csv::ByteRecord,
}

impl<W: Write> CsvWriter<W> {
    /// Writes the header: `source`, `table`, the key columns, and then `columns`.
    pub fn new(out: W, key_column_count: usize, columns: &[&str]) -> Result<Self> {
        let mut csv = csv::WriterBuilder::new().buffer_capacity(64 << 10).from_writer(out);
        let key_columns: Vec<String> = (0..key_column_count).map(format_key_column_name).collect();
        let header = ["source", "table"]
            .into_iter()
            .chain(key_columns.iter().map(String::as_str))
            .chain(columns.iter().copied());
        csv.write_record(header).map_err(output_error)?;
        Ok(Self { csv, key_column_count, row: csv::ByteRecord::new() })
    }

    pub fn write_row(&mut self, source: &str, table: &str, key: &str, cells: &[&str]) -> Result<()> {
        self.row.clear();
        self.push_cell(source);
        self.push_cell(table);
        for key_part in split_key(key) {
            self.push_cell(&key_part);
        }
        while self.row.len() < 2 + self.key_column_count {
            self.push_cell("");
        }
        for cell in cells {
            self.push_cell(cell);
        }
        self.csv.write_byte_record(&self.row).map_err(output_error)
    }

    pub fn finish(mut self) -> Result<()> {
        self.csv.flush().map_err(output_error)
    }

    fn push_cell(&mut self, cell: &str) {
        if needs_escape(cell) {
            self.row.push_field(format!("'{cell}").as_bytes());
        } else {
            self.row.push_field(cell.as_bytes());
        }
    }
}

pub fn format_key_column_name(part_index: usize) -> String {
    if part_index == 0 { "key".to_owned() } else { format!("key_{}", part_index + 1) }
}

pub fn unescape_cell(cell: &str) -> &str {
    cell.strip_prefix('\'').filter(|rest| needs_escape(rest)).unwrap_or(cell)
}

/// Also true for a cell that already looks escaped, so that `unescape_cell` is unambiguous.
fn needs_escape(cell: &str) -> bool {
    let is_number = || {
        cell[1..].splitn(2, '.').all(|digits| !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit()))
    };
    match cell.bytes().next() {
        Some(b'+' | b'-') => !is_number(),
        _ => {
            matches!(cell.bytes().find(|byte| !b"' \n".contains(byte)), Some(b'=' | b'+' | b'-' | b'@' | b'\t' | b'\r'))
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn escaped_cell_round_trips_and_is_not_a_formula(cell in "['=+\\-@ 1.é\\t]{0,5}") {
            let escaped = if needs_escape(&cell) { format!("'{cell}") } else { cell.clone() };
            prop_assert_eq!(unescape_cell(&escaped), cell);
            prop_assert!(!escaped.trim_start_matches(' ').starts_with(['=', '@', '\t']));
        }
    }
}
