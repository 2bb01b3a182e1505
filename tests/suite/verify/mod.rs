//! `verify`, repairs, orphan checks and `reset --target`.

mod api;
mod concurrent_writes;
mod corruption;
mod dynamodb;
mod orphans;
mod reset;
mod runbooks;
mod tables;

use crate::support::*;

/// Runs `verify --wait=0` with `options`, asserts `exit_code`, and returns the JSON report.
#[track_caller]
pub fn run_verify(job: &Job, options: &[&str], exit_code: i32) -> Value {
    job.run_command(&[&["verify", "--json", "--wait=0"], options].concat()).assert_exit_code(exit_code).parse_json()
}

/// Returns `[checked, missing, extra, different]`.
pub fn get_counts(report: &Value) -> [u64; 4] {
    ["checked", "missing", "extra", "different"].map(|name| report[name].as_u64().unwrap())
}

/// Returns each difference as `DIFFERENCE KEY COLUMNS`, sorted.
pub fn list_differences(report: &Value) -> Vec<String> {
    let parse_strings = |list: &Value| {
        list.as_array().into_iter().flatten().map(|text| text.as_str().unwrap().to_owned()).collect::<Vec<_>>()
    };
    let format_difference = |difference: &Value| {
        let key = parse_strings(&difference["key"]).join("/");
        let columns = parse_strings(&difference["columns"]).join(",");
        format!("{} {key} {columns}", difference["difference"].as_str().unwrap()).trim_end().to_owned()
    };
    sorted(report["differences"].as_array().unwrap().iter().map(format_difference))
}
