//! Tests the `php` filter on handwritten values.

mod against_php;
mod mutation;

use crate::expr::get_filter_counts;
use crate::expr::tests::{evaluate_on_raw_column, evaluate_on_value, matches_expected};
use crate::record::ValueType;

fn apply_php(options: &str, value: impl AsRef<[u8]>) -> Result<String, String> {
    evaluate_on_value(&format!("row.v | php({options})"), ValueType::Binary, value)
}

/// Each case is a value and its JSON, or `!` and a fragment of its error message. `~` stands for a NUL byte.
#[track_caller]
fn assert_cases(options: &str, cases: &[(&str, &str)]) {
    let results = cases.iter().map(|(value, expected)| (value, expected, apply_php(options, value.replace('~', "\0"))));
    let mismatches: Vec<_> = results.filter(|(_, expected, actual)| !matches_expected(actual, expected)).collect();
    assert!(mismatches.is_empty(), "{mismatches:#?}");
}

fn get_counter(name: &str) -> u64 {
    get_filter_counts().iter().find(|(counter_name, _)| *counter_name == name).map_or(0, |(_, count)| *count)
}

#[test]
fn lengths_count_bytes_in_the_original_charset() {
    let cafe = Ok("\"café\"".to_owned());
    assert_eq!(evaluate_on_raw_column("row.v | php", "latin1", b"s:4:\"caf\xe9\";", "s:4:\"café\";"), cafe);
    assert_eq!(
        evaluate_on_raw_column("row.v | php(charset='utf8')", "latin1", b"s:5:\"caf\xe9\";", "s:5:\"café\";"),
        cafe
    );
    assert_eq!(
        evaluate_on_raw_column("row.v | fix_utf8 | php", "latin1", "s:5:\"café\";".as_bytes(), "s:5:\"cafÃ©\";"),
        cafe
    );
    assert_eq!(evaluate_on_raw_column("row.v | php", "utf16", b"\0s\0:", "s:5:\"café\";"), cafe);
    assert_eq!(evaluate_on_raw_column("row.v | php", "latin1", b"s:2:\"\x80\x81\";", "").unwrap(), "\"€\u{81}\"");
    assert_eq!(evaluate_on_raw_column("row.v | php", "cp1251", b"a:1:{s:1:\"\xe4\";N;}", "").unwrap(), r#"{"д":null}"#);
    assert_eq!(evaluate_on_raw_column("row.v | php", "cp866", b"s:1:\"\xfd\";", "").unwrap(), "\"²\"");
    assert_eq!(evaluate_on_value("row.v | php(charset='cp866')", ValueType::Text, "s:1:\"²\";").unwrap(), "\"²\"");
    // The second byte of this character is a backslash.
    assert_eq!(evaluate_on_raw_column("row.v | php", "sjis", b"s:2:\"\x95\x5c\";", "").unwrap(), "\"表\"");
    assert_eq!(evaluate_on_raw_column("row.v | php(plain=true)", "latin1", b"caf\xe9", "café"), cafe);
    assert!(
        evaluate_on_value("row.v | php(charset='latin1')", ValueType::Text, "s:1:\"д\";")
            .unwrap_err()
            .contains("cannot encode")
    );
    assert_cases("", &[("s:5:\"café\";", "\"café\""), ("s:4:\"café\";", "!at byte 9,")]);
}

#[test]
fn corrupt_input_is_rejected_with_its_offset() {
    assert_cases(
        "",
        &[
            (r#"a:1:{i:0;s:6:"new.example";}"#, "!at byte 20,"),
            ("a:2:{i:0;i:1;", "!at byte 13, the value is truncated"),
            ("a:2:{i:0;i:1;}", "!at byte 13, found fewer"),
            ("a:0:{i:0;i:1;}", "!at byte 5, found more"),
            ("a:1:{N;N;}", "!at byte 5, a key"),
            ("a:99999999999999999999999:{}", "!fewer"),
            (r#"s:99999999999999999999999:"";"#, "!truncated"),
            (r#"S:99999999999999999999999:"";"#, "!truncated"),
            ("i:1;x", "!at byte 4, unexpected data"),
            ("i:1; \n", "1"),
            ("b:2;", "!at byte 2,"),
            ("d:inf;", "!a float"),
            ("i:1.5;", "!at byte 3,"),
            (r#"E:1:"A";"#, "!enum"),
            ("", "!not serialized"),
        ],
    );
}

#[test]
fn a_string_ends_at_its_declared_length() {
    assert_cases(
        "",
        &[
            (r#"a:1:{i:0;s:8:"x";i:1;y";}"#, r#"["x\";i:1;y"]"#),
            (r#"s:14:"a:1:{i:0;i:5;}";"#, r#""a:1:{i:0;i:5;}""#),
            (r#"S:3:"\41b\00";"#, r#""Ab\u0000""#),
        ],
    );
}

#[test]
fn scalars_become_valid_json() {
    assert_cases(
        "",
        &[
            ("b:0;", "false"),
            ("N;", "null"),
            ("a:4:{i:0;i:+05;i:1;i:-0;i:2;i:-007;i:3;i:-7;}", "[5,0,-7,-7]"),
            ("a:4:{i:0;d:.5;i:1;d:1;i:2;d:-0;i:3;d:0.1000000000000000055511;}", "[0.5,1.0,-0.0,0.1]"),
            ("a:4:{i:0;d:INF;i:1;d:-INF;i:2;d:NAN;i:3;d:1e999;}", r#"["INF","-INF","NAN","INF"]"#),
        ],
    );
}

#[test]
fn only_sequential_keys_produce_a_list() {
    assert_cases(
        "",
        &[
            (r#"a:2:{s:2:"0k";N;i:4;b:0;}"#, r#"{"0k":null,"4":false}"#),
            (r#"a:2:{s:1:"0";i:1;i:01;i:2;}"#, "[1,2]"),
            (r#"a:2:{i:0;i:1;s:2:"01";i:2;}"#, r#"{"0":1,"01":2}"#),
            (r#"a:3:{i:0;i:1;i:1;i:2;s:1:"0";i:3;}"#, "[3,2]"),
            (r#"a:3:{s:1:"a";i:1;i:5;i:2;s:1:"a";i:3;}"#, r#"{"a":3,"5":2}"#),
            (r#"O:1:"A":1:{i:0;i:1;}"#, r#"{"0":1}"#),
        ],
    );
}

#[test]
fn no_property_overwrites_another() {
    let object = r#"O:3:"Foo":3:{s:4:"~*~a";i:1;s:6:"~Foo~b";i:2;s:6:"~Bar~b";i:3;}"#;
    assert_cases(
        "",
        &[
            (object, r#"{"a":1,"Foo::b":2,"Bar::b":3}"#),
            (r#"O:1:"A":3:{s:4:"~A~b";N;s:1:"b";N;s:4:"A::b";N;}"#, "!the same name"),
            (r#"a:1:{s:4:"~*~a";i:1;}"#, r#"{"\u0000*\u0000a":1}"#),
        ],
    );
    assert_cases(
        "class='c'",
        &[(object, r#"{"c":"Foo","a":1,"Foo::b":2,"Bar::b":3}"#), (r#"O:1:"A":1:{s:1:"c";N;}"#, "!the same name")],
    );
}

#[test]
fn references_are_numbered_as_in_php() {
    assert_cases(
        "",
        &[
            (r#"a:2:{i:0;s:1:"w";i:1;R:2;}"#, r#"["w","w"]"#),
            (r#"a:5:{i:0;O:1:"A":0:{}i:1;r:2;i:2;R:2;i:3;i:7;i:4;R:4;}"#, "[{},{},{},7,7]"),
            (r#"O:1:"N":1:{s:1:"n";r:1;}"#, "!cycle"),
            ("a:1:{i:0;a:1:{i:0;R:1;}}", "!cycle"),
            ("a:1:{i:0;R:2;}", "!no earlier value"),
            ("a:1:{i:0;R:0;}", "!no earlier value"),
            ("a:2:{i:0;i:1;i:1;r:2;}", "!not an object"),
            ("a:3:{i:0;i:1;i:0;i:2;i:1;R:2;}", "!duplicate keys"),
            (r#"a:3:{i:0;C:1:"A":4:{i:1;}i:1;i:2;i:2;R:3;}"#, "!reference past"),
            (r#"a:2:{i:0;C:1:"A":2:{N;}i:1;r:2;}"#, r#"[{"class":"A","data":"N;"},{"class":"A","data":"N;"}]"#),
        ],
    );
}

#[test]
fn depth_and_reference_expansion_are_limited() {
    let build_nested = |depth| format!("{}N;{}", "a:1:{i:0;".repeat(depth), "}".repeat(depth));
    assert!(apply_php("", build_nested(128)).is_ok());
    assert!(apply_php("", build_nested(1_000_000)).unwrap_err().contains("128 levels deep"));
    assert!(apply_php("", format!("{}N;{}", "a:2:{i:0;".repeat(100), "i:2;N;}".repeat(100))).is_ok());
    let doubling: String = (1..60).map(|index| format!("i:{index};a:2:{{i:0;R:{0};i:1;R:{0};}}", index + 1)).collect();
    assert!(apply_php("", format!("a:60:{{i:0;N;{doubling}}}")).unwrap_err().contains("references expand"));
    assert!(apply_php("", [b"a:1:{", &vec![0; 64 << 20][..]].concat()).unwrap_err().contains("exceeds 64 MiB"));
}

#[test]
fn an_invalid_string_follows_the_binary_option() {
    let value = b"a:2:{i:0;s:1:\"\xe9\";i:1;s:2:\"\xc3\xa9\";}";
    assert!(apply_php("", value).unwrap_err().contains("at byte 9, a string is invalid"));
    assert_eq!(apply_php("binary='base64'", value).unwrap(), r#"["6Q==","é"]"#);
    assert_eq!(apply_php("binary='latin1'", value).unwrap(), r#"["é","é"]"#);
}

#[test]
fn plain_text_is_kept_and_counted_but_corrupt_input_is_rejected() {
    let initial_count = get_counter("php_plain");
    assert_cases(
        "plain=true",
        &[
            ("", r#""""#),
            ("12", r#""12""#),
            ("a:1 is my seat", r#""a:1 is my seat""#),
            (r"d:\temp", r#""d:\\temp""#),
            ("i:5", "!truncated"),
            ("a:12", "!truncated"),
            ("a:+1:{", "!truncated"),
            (r#"s:1:\"a\";"#, "!at byte 4"),
            (" a:0:{}", "!at byte 0"),
        ],
    );
    assert!(get_counter("php_plain") >= initial_count + 4);
    assert_eq!(evaluate_on_value("row.v | php | php(plain=true)", ValueType::Text, "a:1:{i:0;N;}").unwrap(), "[null]");
}

#[test]
fn incorrect_lengths_are_repaired_and_counted() {
    let initial_count = get_counter("php_repaired");
    assert_cases(
        "repair=true",
        &[
            ("s:4:\"café\";", "\"café\""),
            (r#"a:2:{s:9:"k";s:99:"a";b";i:0;s:8:"x";i:1;y";}"#, r#"{"k":"a\";b","0":"x\";i:1;y"}"#),
            // The incorrect length points to the end of the next key.
            (r#"a:2:{i:0;s:9:"x";s:1:"k";i:1;}"#, r#"{"0":"x","k":1}"#),
            (r#"a:1:{i:0;s:5:"a:2:{i:0;s:1:"url";i:1;N;}";}"#, r#"["a:2:{i:0;s:1:\"url\";i:1;N;}"]"#),
            (r#"O:1:"App\User":0:{}"#, "{}"),
            (r#"a:2:{i:0;s:1:"cut"#, "!at byte 15"),
            (r#"a:2:{i:0;s:1:"xx";}"#, "!at byte 15"),
        ],
    );
    assert!(get_counter("php_repaired") >= initial_count + 5);
}
