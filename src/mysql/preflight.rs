//! Read-only checks before a write: privileges, collation equality, and the duration of index builds.

use std::time::Instant;

use super::{
    Column, Connection, Endpoint, Type, code, format_grant, quote_name, quote_names, quote_string, quote_text,
};
use crate::error::{Error, Result, WarningSink, fatal};

/// `WEIGHT_STRING` processes the whole value, so longer values are compared by their bytes.
const MAX_WEIGHT_INPUT_BYTES: usize = 1024;

/// Checks the privileges to write `table`, and to create and index it unless it `exists`. Returns every error.
pub fn check_write_privileges(
    connection: &mut Connection,
    table: &str,
    columns: &[&str],
    exists: bool,
    warnings: &WarningSink,
) -> Vec<Error> {
    let name = quote_name(table);
    let names = quote_names(columns.iter().copied());
    // Preparing a statement checks the privileges that running it would.
    let format_prepare = |sql: String| format!("PREPARE privilege_check FROM {}", quote_string(&sql));
    let mut checks = vec![
        (
            "INSERT",
            format_prepare(format!("INSERT INTO {name} ({names}) VALUES ({})", vec!["?"; columns.len()].join(", "))),
        ),
        ("SELECT", format!("SELECT {names} FROM {name} LIMIT 0")),
    ];
    if !exists {
        // Preparing an ALTER checks no privilege, but an empty ALTER of a table that does not exist is harmless.
        checks.extend([
            ("CREATE", format_prepare(format!("CREATE TABLE {name} (a INT)"))),
            ("ALTER", format!("ALTER TABLE {name}")),
        ]);
    }
    let mut missing_privileges = Vec::new();
    let mut errors = Vec::new();
    for (privilege, sql) in checks {
        match connection.execute(sql) {
            Err(error) if error.sql_code.is_some_and(|code| code::DENIED.contains(&code)) => {
                missing_privileges.push(privilege)
            }
            Err(error) if error.is_outage() => return vec![error],
            Err(error) if error.sql_code != Some(code::NO_SUCH_TABLE) => errors.push(error),
            _ => {}
        }
    }
    let Endpoint { role, user, database, .. } = connection.endpoint.clone();
    let address = connection.endpoint.address();
    if connection.query_value("SELECT @@read_only").is_ok_and(|flag| flag != "0" && flag != "OFF") {
        warnings.add_warning(format_args!(
            "the {role} at {address} is read-only; if it is a replica, give the primary's URL"
        ));
    }
    if !missing_privileges.is_empty() {
        let privileges = missing_privileges.join(", ");
        let object = format!("{}.{name}", quote_name(&database));
        let grant = format_grant(connection, &privileges, Some(table))
            .unwrap_or_else(|_| format!("GRANT {privileges} ON {object} TO {}", quote_string(&user)));
        errors.push(fatal!("the {role} at {address}: user `{user}` lacks {privileges} on {object}; run: {grant}"));
    }
    errors
}

/// Replaces each text in `values` by its collation weight, so that two are equal exactly if a unique index on `column`
/// treats them as duplicates.
pub fn replace_with_collation_weights(
    connection: &mut Connection,
    column: &Column,
    values: &mut [Option<Vec<u8>>],
) -> Result<()> {
    let (Type::Text { .. }, Some(charset), Some(collation)) = (&column.ty, column.charset(), &column.collation) else {
        return Ok(());
    };
    let format_collated = |text: &str| format!("CONVERT({} USING {charset}) COLLATE {collation}", quote_text(text));
    let ignores_trailing_spaces =
        match connection.query_value(&format!("SELECT {} = {}", format_collated("a "), format_collated("a"))) {
            Err(error) if error.is_outage() => return Err(error),
            // The server lacks this collation, so the values are compared by their bytes.
            Err(_) => return Ok(()),
            Ok(result) => result == "1",
        };
    let mut texts: Vec<&mut Vec<u8>> =
        values.iter_mut().flatten().filter(|text| text.len() <= MAX_WEIGHT_INPUT_BYTES).collect();
    for texts in texts.chunks_mut(250) {
        let format_weight = |text: &&mut Vec<u8>| {
            let text = String::from_utf8_lossy(text);
            format!(
                "HEX(WEIGHT_STRING({})) w",
                format_collated(if ignores_trailing_spaces { text.trim_end_matches(' ') } else { &text })
            )
        };
        let weights =
            connection.query(&format!("SELECT {}", texts.iter().map(format_weight).collect::<Vec<_>>().join(",")))?;
        for (text, weight) in texts.iter_mut().zip(weights.concat()).filter(|(_, weight)| !weight.is_empty()) {
            **text = weight.into_bytes();
        }
    }
    Ok(())
}

/// Indexes that are added to a table once it is filled.
#[derive(Clone)]
pub struct IndexBuild {
    pub endpoint: Endpoint,
    pub table: String,
    /// The column names of each index.
    pub indexes: Vec<Vec<String>>,
}

impl IndexBuild {
    const MIN_SAMPLE_ROWS: u64 = 2_000;
    const MAX_SAMPLE_ROWS: u64 = 50_000;

    /// Estimates the build time for `row_count` rows. A build is mostly a sort, so a sort of the existing rows is timed
    /// and scaled by n log n.
    pub fn estimate_seconds(&self, row_count: u64) -> f64 {
        const BUILD_TO_SORT_RATIO: f64 = 1.4;
        /// Seconds per comparison, used if the table has too few rows to time.
        const DEFAULT_COMPARISON_SECONDS: f64 = 50e-9;
        let count_comparisons = |row_count: u64| row_count as f64 * (row_count.max(2) as f64).log2();
        let mut connection = Connection::read_only(&self.endpoint);
        let measure_comparison = |columns: &Vec<String>| {
            let (seconds, sorted_row_count) = self.time_sort(&mut connection, columns)?;
            Some(BUILD_TO_SORT_RATIO * seconds / count_comparisons(sorted_row_count))
        };
        let seconds_per_comparison = self.indexes.iter().map(measure_comparison);
        seconds_per_comparison
            .map(|seconds| seconds.unwrap_or(DEFAULT_COMPARISON_SECONDS) * count_comparisons(row_count))
            .sum()
    }

    /// Returns the seconds that a sort by `columns` takes, and the number of rows sorted.
    fn time_sort(&self, connection: &mut Connection, columns: &[String]) -> Option<(f64, u64)> {
        let names = quote_names(columns.iter().map(String::as_str));
        let subquery = format!("(SELECT {names} FROM {} LIMIT {}) s", quote_name(&self.table), Self::MAX_SAMPLE_ROWS);
        let row_count = connection.query_value(&format!("SELECT COUNT(*) FROM {subquery}")).ok()?.parse().ok();
        let row_count: u64 = row_count.filter(|row_count| *row_count >= Self::MIN_SAMPLE_ROWS)?;
        let mut time_query = |sql: &str| {
            let time_once = || {
                let started_at = Instant::now();
                connection.query(sql).ok()?;
                Some(started_at.elapsed().as_secs_f64())
            };
            std::iter::from_fn(time_once).take(5).reduce(f64::min)
        };
        let round_trip = time_query("DO 0")?;
        let sort =
            time_query(&format!("SELECT SQL_NO_CACHE 1 FROM {subquery} ORDER BY {names} LIMIT {}, 1", row_count - 1))?;
        Some(((sort - round_trip).max(0.0), row_count))
    }
}
