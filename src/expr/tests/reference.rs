//! Checks the examples and the filter list of `docs/expressions.md` against the code.

use std::collections::BTreeSet;

use super::{evaluate_on_row, parse_template};
use crate::expr::compile::list_filter_names;
use crate::record::{ValueRef, ValueType};

const DOCUMENT: &str = include_str!("../../../docs/expressions.md");

/// The rows of every Markdown table for whose header line `is_selected` is true.
fn parse_table_rows(is_selected: impl Fn(&str) -> bool) -> Vec<Vec<String>> {
    let split_cells = |line: &str| {
        let line = line.replace("\\|", "\0");
        line[1..line.len() - 1].split('|').map(|cell| cell.trim().replace('\0', "|")).collect()
    };
    let tables = DOCUMENT.split("\n\n").filter(|block| block.lines().next().is_some_and(&is_selected));
    tables.flat_map(|table| table.lines().skip(2)).map(split_cells).collect()
}

fn parse_column(cells: &[String]) -> (&str, ValueRef<'_>) {
    let kind = match (cells[1].as_str(), cells[2].as_str()) {
        (_, "NULL") => return (cells[0].trim_matches('`'), ValueRef::NULL),
        ("BIGINT", _) => ValueType::Integer,
        ("DECIMAL", _) => ValueType::Decimal,
        ("DATE", _) => ValueType::Date,
        ("DATETIME", _) => ValueType::DateTime,
        ("TIMESTAMP", _) => ValueType::Timestamp,
        ("JSON", _) => ValueType::Json,
        _ => ValueType::Text,
    };
    (cells[0].trim_matches('`'), ValueRef::new(kind, cells[2].trim_matches('`').as_bytes()))
}

#[test]
fn every_documented_example_returns_its_documented_result() {
    let columns = parse_table_rows(|header| header == "| Column | Type | Value |");
    let row: Vec<_> = columns.iter().map(|cells| parse_column(cells)).collect();
    let examples = parse_table_rows(|header| header.ends_with("| Example | Gives |"));
    assert!(examples.len() > 100, "only {} examples were found", examples.len());
    let mut mismatches = Vec::new();
    for cells in &examples {
        let [.., example, expected] = &cells[..] else { panic!("{cells:?} is not an example") };
        let example = example.trim_matches('`');
        // "fails" means an evaluation error, so the expression must compile.
        parse_template(&format!("{{{{ {example} }}}}")).unwrap();
        let actual = evaluate_on_row(example, &row);
        if actual.as_ref().map_or("fails".to_owned(), |json| format!("`{json}`")) != *expected {
            mismatches.push(format!("{example} returned {actual:?}, expected {expected}"));
        }
    }
    assert!(mismatches.is_empty(), "{mismatches:#?}");
}

#[test]
fn documented_filters_equal_implemented_filters() {
    let rows = parse_table_rows(|header| header.starts_with("| Filter |"));
    let signatures = rows.iter().flat_map(|cells| cells[0].split('`').skip(1).step_by(2));
    let documented: BTreeSet<_> = signatures.filter_map(|signature| signature.split('(').next()).collect();
    assert_eq!(documented, list_filter_names().collect());
}
