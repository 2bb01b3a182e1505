//! Differential tests: the `php` interpreter generates serialized values and their expected JSON.

use std::process::Command;

use super::apply_php;
use crate::record::{ValueRef, ValueType, json};

/// Serialized values, each with its JSON.
pub fn generate_cases(seed: u64, count: usize) -> Vec<(Vec<u8>, String)> {
    let script = include_str!("generate.php").trim_start_matches("<?php");
    let output = Command::new("php").args(["-n", "-r", script, &seed.to_string(), &count.to_string()]).output();
    let output = output.expect("`php` is not on the PATH; install php-cli, or run scripts/test");
    let lines = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "php failed: {:?}", lines.lines().last());
    let parse_case = |line: &str| {
        let (value, json) = line.split_once(' ').unwrap();
        (hex::decode(value).expect(line), json.to_owned())
    };
    let cases: Vec<_> = lines.lines().map(parse_case).collect();
    assert_eq!(cases.len(), count);
    cases
}

/// Normalizes the syntax of strings and floats, and preserves the order of members.
fn canonicalize_json(text: &str) -> String {
    let value = json::parse_scalar(json::validate(text.as_bytes()).expect(text)).unwrap();
    let value = value.as_value_ref();
    let canonicalize_child = |child: ValueRef<'_>| canonicalize_json(child.as_str().unwrap());
    match value.value_type {
        ValueType::Json if json::is_array(value) => {
            format!(
                "[{}]",
                json::parse_elements(value).unwrap().into_iter().map(canonicalize_child).collect::<Vec<_>>().join(",")
            )
        }
        ValueType::Json => {
            let members = json::parse_members(value).unwrap().into_iter();
            format!(
                "{{{}}}",
                String::from_iter(members.map(|(name, value)| format!("{name:?}:{},", canonicalize_child(value))))
            )
        }
        ValueType::Decimal => format!("{:?}", value.parse::<f64>().unwrap()),
        ValueType::Text => format!("{:?}", value.as_str().unwrap()),
        _ => text.to_owned(),
    }
}

#[test]
fn generated_values_decode_as_in_php() {
    for (value, expected) in generate_cases(20270102, 2000) {
        let printable = String::from_utf8_lossy(&value);
        let actual = apply_php("", &value).unwrap_or_else(|error| panic!("{printable:?}: {error}"));
        assert_eq!(canonicalize_json(&actual), canonicalize_json(&expected), "{printable:?}");
    }
}

#[test]
fn a_truncated_value_is_always_rejected() {
    for (value, _) in generate_cases(1, 100).into_iter().filter(|(value, _)| value.len() < 300) {
        for end in 0..value.len() {
            assert!(apply_php("", &value[..end]).is_err(), "{:?}", String::from_utf8_lossy(&value[..end]));
        }
    }
}

#[test]
fn a_value_after_search_and_replace_is_repaired_correctly_or_rejected() {
    let mut repaired_count = 0;
    for (value, expected) in generate_cases(2, 1000) {
        let value = String::from_utf8(value).unwrap();
        for replacement in ["k", "a longer one"] {
            if let Ok(actual) = apply_php("repair=true", value.replace("key", replacement)) {
                assert_eq!(
                    canonicalize_json(&actual),
                    canonicalize_json(&expected.replace("key", replacement)),
                    "{value:?}"
                );
                repaired_count += usize::from(value.contains("key"));
            }
        }
    }
    assert!(repaired_count > 200, "only {repaired_count} were repaired");
}
