//! Suggestions that are appended to job file errors. A suggestion never quotes a value, which may be a secret.

use std::path::Path;

use super::Environment;
use crate::error::{NON_ASCII_SPACE_HINT, is_non_ascii_space};

pub fn suggest_for_missing_file(path: &Path) -> String {
    let path_with_extension = path.with_extension("toml");
    if path_with_extension.is_file() {
        format!("; did you mean {}?", path_with_extension.display())
    } else {
        "; check the path, or create one with `rowferry init`".to_owned()
    }
}

/// For a `line` that is not valid TOML.
pub fn suggest_syntax_fix(line: &str) -> &'static str {
    let value = line.split_once('=').map(|(_, value)| value.trim());
    match value {
        _ if line.contains('\r') => "; save the file with Unix or Windows line endings",
        _ if line.contains(is_non_ascii_space) => NON_ASCII_SPACE_HINT,
        _ if line.contains(['“', '”', '‘', '’']) => "; use straight quotes, not curly ones",
        None if line.contains(':') => "; write NAME = VALUE",
        Some(value) if value.starts_with("{{") || !value.starts_with(['"', '\'', '[', '{']) => "; put text in quotes",
        Some(value) if value.contains('\\') => "; double each backslash, or use 'single quotes'",
        _ => "",
    }
}

/// For a `name` that is valid in a section other than `section`.
pub fn suggest_correct_section(name: &str, section: &str) -> Option<String> {
    const SECTIONS: [(&str, &str, &[&str]); 4] = [
        (
            "",
            "at the top, above any section",
            &["guid_namespace", "state", "max_outage", "max_failure_share", "stuck_after"],
        ),
        (
            "source",
            "under [source]",
            &["chunk_rows", "readers", "max_rows_per_second", "max_threads_running", "pause_when"],
        ),
        (
            "target",
            "under [target]",
            &["batch", "concurrency", "headers", "max_requests_per_second", "on_conflict", "idempotent", "atomic"],
        ),
        ("table", "under [[table]], above [table.fields]", &["where", "key", "association", "omit_null", "fields"]),
    ];
    let (_, location, _) = SECTIONS
        .iter()
        .find(|(section_name, _, names)| names.contains(&name) && !section_name.eq_ignore_ascii_case(section))?;
    Some(format!("; it belongs {location}"))
}

/// Lists `first_name`, then every other unset variable that `file_text` references.
pub fn describe_unset_variables(first_name: &str, file_text: &str, environment: &Environment<'_>) -> String {
    let lines = file_text.lines().filter(|line| !line.contains("$${")).filter_map(|line| line.split('#').next());
    let referenced_names =
        lines.flat_map(|line| line.split("${").skip(1)).filter_map(|rest| Some(rest.split_once('}')?.0));
    let mut other_names: Vec<&str> = referenced_names
        .filter(|name| *name != first_name && is_identifier(name) && environment(name).is_none())
        .collect();
    other_names.sort_unstable();
    other_names.dedup();
    match other_names.join(", ").as_str() {
        "" => format!("the environment variable {first_name} is not set; export it and run again"),
        other_names => {
            format!("the environment variable {first_name} is not set, nor is {other_names}; export them and run again")
        }
    }
}

/// Detects `$NAME` when a variable of that name is set.
pub fn detect_missing_braces(text: &str, environment: &Environment<'_>) -> Option<String> {
    let is_delimiter = |c: char| !(c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_');
    let mut names = text.split('$').skip(1).filter_map(|rest| rest.split(is_delimiter).next());
    let name = names.find(|name| name.len() > 2 && environment(name).is_some())?;
    Some(format!("a variable needs braces: `${{{name}}}`"))
}

/// Detects `row.email` or `{row.email}`, which would be sent as literal text.
pub fn detect_bare_column(text: &str) -> Option<String> {
    let column = text.trim_matches(['{', '}', ' ']).strip_prefix("row.").filter(|name| is_identifier(name))?;
    (!text.contains("{{")).then(|| format!("would be the same text for every record; write \"{{{{ row.{column} }}}}\""))
}

pub fn is_identifier(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}
