//! Reads record keys from a CSV file. Accepts the encodings, delimiters and title rows that spreadsheets produce.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use csv::StringRecord;
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::csv_writer::{format_key_column_name, unescape_cell};
use crate::error::{Result, usage};

/// The prefix that is buffered to detect the header and the delimiter, because the file may be a pipe.
const HEADER_SEARCH_BYTES: u64 = 4 << 20;
const HEADER_SEARCH_ROWS: usize = 100;

/// A record as the operator identifies it. Fields that were not given are empty.
#[derive(Default)]
pub struct RecordReference {
    /// The line number in the CSV file; `None` for a key from the command line.
    pub line: Option<u64>,
    pub source: String,
    pub table: String,
    pub key_parts: Vec<String>,
    pub guid: String,
    pub remote_id: String,
}

struct Header {
    delimiter: u8,
    row_index: usize,
    names: StringRecord,
}

pub fn read_references(path: &Path, mut visit: impl FnMut(RecordReference) -> Result<()>) -> Result<()> {
    let file_name = path.display();
    let read_error = |error| usage!("cannot read {file_name}: {error}");
    let file = File::open(path).map_err(read_error)?;
    let mut decoder = DecodeReaderBytesBuilder::new()
        .encoding(Some(encoding_rs::UTF_8))
        .bom_override(true)
        .strip_bom(true)
        .build(file);
    let mut prefix = Vec::new();
    decoder.by_ref().take(HEADER_SEARCH_BYTES).read_to_end(&mut prefix).map_err(read_error)?;
    let Some(header) = detect_header(&prefix) else {
        return Err(usage!(
            "{file_name} has no header with a `key` column; use the format that `rowferry export JOB failures` writes"
        ));
    };
    if header.names.iter().filter(|name| name.trim().eq_ignore_ascii_case("key")).count() > 1 {
        return Err(usage!("{file_name} has two `key` columns; remove one"));
    }
    let key_columns: Vec<usize> =
        (0..).map_while(|part_index| find_column(&header.names, &format_key_column_name(part_index))).collect();
    let [source_column, table_column, guid_column, remote_id_column] =
        ["source", "table", "guid", "remote_id"].map(|name| find_column(&header.names, name));
    for row in read_rows(prefix.as_slice().chain(decoder), header.delimiter).skip(header.row_index + 1) {
        let row = row.map_err(|error| usage!("cannot read {file_name}: {error}"))?;
        let line = row.position().map(csv::Position::line);
        if row.iter().skip(header.names.len()).any(|cell| !cell.trim().is_empty()) {
            return Err(usage!(
                "{file_name}, line {}: more cells than the header has; quote any key that contains the delimiter",
                line.unwrap_or(0)
            ));
        }
        if row.iter().all(|cell| cell.trim().is_empty()) {
            continue;
        }
        let get_cell = |column: Option<usize>| {
            let Some(index) = column else { return "" };
            let cell = row.get(index).unwrap_or_default();
            // A space after the delimiter in the header is the file's style. Otherwise it may be part of a key.
            let is_padded = header.names[index].starts_with(' ');
            unescape_cell(if is_padded { cell.trim_prefix(' ') } else { cell })
        };
        let get_trimmed_cell = |column| get_cell(column).trim().to_owned();
        visit(RecordReference {
            line,
            key_parts: key_columns.iter().map(|&index| get_cell(Some(index)).to_owned()).collect(),
            source: get_trimmed_cell(source_column),
            table: get_trimmed_cell(table_column),
            guid: get_trimmed_cell(guid_column),
            remote_id: get_trimmed_cell(remote_id_column),
        })?;
    }
    Ok(())
}

/// Finds the first row with a `key` column, using the delimiter that gives that row the most columns.
fn detect_header(prefix: &[u8]) -> Option<Header> {
    let candidates = b"\t;,".iter().filter_map(|&delimiter| {
        let rows = read_rows(prefix, delimiter).take(HEADER_SEARCH_ROWS).flatten();
        let (row_index, names) = rows.enumerate().find(|(_, row)| find_column(row, "key").is_some())?;
        Some(Header { delimiter, row_index, names })
    });
    candidates.max_by_key(|header| header.names.len())
}

fn read_rows<R: Read>(reader: R, delimiter: u8) -> csv::StringRecordsIntoIter<R> {
    csv::ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(reader).into_records()
}

fn find_column(header: &StringRecord, name: &str) -> Option<usize> {
    header.iter().position(|cell| cell.trim().replace([' ', '-'], "_").eq_ignore_ascii_case(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn space_after_delimiter_is_part_of_a_key_unless_the_header_has_one_too() {
        for (text, expected) in [("table, key\nt, 5\n", "5"), ("table,key\nt, 5\n", " 5")] {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, text).unwrap();
            let mut keys = Vec::new();
            let collect_key = |reference: RecordReference| {
                keys.extend(reference.key_parts);
                Ok(())
            };
            read_references(file.path(), collect_key).unwrap();
            assert_eq!(keys, [expected]);
        }
    }
}
