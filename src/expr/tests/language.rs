//! Tests compile-time validation, literals, arithmetic and minijinja's filters.

use super::{assert_cases, evaluate, evaluate_on_value, parse_template};
use crate::expr::compile::list_filter_names;
use crate::expr::{AllowedVariables, Scope, Template, Variable};
use crate::record::ValueType;

#[test]
fn an_invalid_literal_argument_is_a_compile_error() {
    for (filter, fragment) in [
        ("tz('Europe/Pariss', 'UTC')", "did you mean `Europe/Paris`"),
        ("tz(row.zone, 'Mars')", "unknown time zone `Mars`"),
        ("tz('UTC', 'Etc/Unknown')", "unknown time zone"),
        ("tz('UTC')", "requires the argument `to`"),
        ("tz(row.zone, 'UTC', repeated='last')", "one of 'first'"),
        ("tz('UTC', 'UTC', from='UTC')", "twice"),
        ("parse_date('%H:%M')", "cannot parse a complete date"),
        ("parse_date('yyyy-MM-dd')", "is not a format"),
        ("parse_date([])", "is empty"),
        ("format_date('%Y %i')", "is not a valid format"),
        ("epoch('days')", "one of 's'"),
        ("modulo(0)", "greater than 0"),
        ("modulo(-4)", "greater than 0"),
        ("number(';')", "one of '.'"),
        ("lookup(['a'])", "must be a map"),
        ("lookup({1: 'a', '1': 'b'})", "twice"),
        ("php(charset='latin11')", "did you mean `latin1`"),
        ("php(plain='yes')", "true or false"),
        ("php(repiar=true)", "did you mean `repair`"),
        ("php(plain=row.flag)", "must be constants"),
        ("guid_of(row.table)", "in quotes"),
        ("lower(1)", "takes no arguments"),
        ("lowr", "did you mean `lower`"),
    ] {
        let error = parse_template(&format!("{{{{ row.v | {filter} }}}}")).expect_err(filter);
        assert!(error.contains(fragment), "{filter}: {error}");
    }
}

#[test]
fn no_filter_panics_on_any_value_type() {
    let values: &[(ValueType, &[u8])] = &[
        (ValueType::Text, b""),
        (ValueType::Text, "é€𝄞".as_bytes()),
        (ValueType::Text, b"\xff"),
        (ValueType::Text, b"1e999999999999"),
        (ValueType::Text, b"1e-9223372036854775808"),
        (ValueType::Binary, b"\x1f\x8b\xff"),
        (ValueType::Integer, b"-9223372036854775808"),
        (ValueType::Integer, b"0"),
        (ValueType::Decimal, b"99999999999999999999999999999999999999999999.5"),
        (ValueType::Double, b"1e308"),
        (ValueType::Bool, b"true"),
        (ValueType::Date, b"0000-00-00"),
        (ValueType::DateTime, b"9999-12-31 23:59:59.999999"),
        (ValueType::DateTime, b"0000-01-01 00:00:00"),
        (ValueType::DateTime, b"2020-00-31 99:99:99"),
        (ValueType::Time, b"-838:59:59"),
        (ValueType::Json, b"[1,\"a\",null,{},1e400]"),
        (ValueType::Json, b"{\"a\":"),
        (ValueType::Json, b""),
    ];
    for name in list_filter_names() {
        for arguments in ["", "(2)", "('%c %z')", "('Asia/Tokyo', '-12:00')", "('-12:00', 'Asia/Tokyo')"] {
            for (kind, bytes) in values {
                let _ = evaluate_on_value(&format!("row.v | {name}{arguments}"), *kind, bytes);
            }
        }
    }
}

#[test]
fn builtin_text_filters_accept_any_scalar() {
    assert_cases(&[
        ("12.5 | replace('.', ',')", r#""12,5""#),
        ("1234 | replace('2', '')", r#""134""#),
        ("'xxaxx' | trim('x')", r#""a""#),
        ("'a b  c' | split | last", r#""c""#),
        ("'a,b,c' | split(',', 1)", r#"["a","b,c"]"#),
        ("'a\\nb' | lines", r#"["a","b"]"#),
        ("'abc' | reverse", r#""cba""#),
        ("'élan vital' | title", r#""Élan Vital""#),
        ("'%s-%.2f' | format('a', 1.5)", r#""a-1.50""#),
        ("[' a', 'b '] | map('trim') | join", r#""ab""#),
        ("['b', 'a'] | sort(reverse=true) | first", r#""b""#),
        ("'20612061' | from_hex | trim", r#""a a""#),
        ("'c3a9' | from_hex | replace('é', 'e')", r#""e""#),
        ("'c3a9' | from_hex | length", "2"),
        ("'ÀB' | lower ~ 'straße' | upper", r#""àbSTRASSE""#),
        ("'[1.10, 12345678901234567890.123]' | json | join(' ')", r#""1.1 12345678901234567890.123""#),
        ("'[10.50, 9.10, 2]' | json | sort", "[2,9.1,10.5]"),
        ("[0.12345678901234567890123, 1] | max", "!too many digits"),
        ("'ff' | from_hex | trim", "!not valid UTF-8"),
        ("[] | first", "null"),
    ]);
}

#[test]
fn decimal_arithmetic_is_exact() {
    assert_cases(&[
        ("0.1 + 0.2", "0.3"),
        ("1 / 3", "0.333333333333333333333333333333"),
        ("100 / 10", "10"),
        ("18446744073709551615 * 18446744073709551615", "340282366920938463426481119284349108225"),
        ("-7.5 % 2", "0.5"),
        ("1 // 0", "!division by zero"),
        ("-2.5 | round", "-3"),
        ("1250 | round(-2)", "1300"),
        ("'1_0' | int", "!not a number"),
        ("'1' + 1", "!arithmetic is not supported"),
        ("['é', (1.10), -2.50, 1_0.0, 1e3]", r#"["é",1.10,-2.50,10.0,1000]"#),
        ("1 < 2 < 2", "false"),
        ("0.12345678901234567890123", "0.12345678901234567890123"),
    ]);
}

#[test]
fn an_environment_variable_is_never_parsed_as_code() {
    assert_cases(&[("${NAME}", r#""it's""#), ("'<${NAME}>'", r#""<it's>""#), ("'$${NAME}'", r#""${NAME}""#)]);
}

#[test]
fn a_large_map_compiles_and_a_long_operator_chain_is_rejected() {
    let map: String = (0..10_000).map(|code| format!("'en-{code}': {code},")).collect();
    assert_eq!(evaluate(&format!("'en-9999' | lookup({{{map}}})")).unwrap(), "9999");
    for operation in [" + 1", " and 1", "[0]", " | abs"] {
        assert!(evaluate(&format!("1{}", operation.repeat(100_000))).is_err());
        assert!(evaluate(&format!("1{}", operation.repeat(900))).is_err());
    }
}

#[test]
fn guid_of_uses_the_guid_variable_and_lists_its_parent_tables() {
    let template = parse_template("{{ 1 | guid_of('a') }}{{ guid_of('b', 1) | upper }}{{ 2 | guid_of('a') }}").unwrap();
    assert!(template.uses_variable(Variable::Guid) && !template.is_constant());
    assert_eq!(
        Vec::from_iter(template.list_parent_references().into_iter().map(|(parent, _)| parent)),
        ["a", "b", "a"]
    );
    assert!(template.evaluate(&Scope::default()).unwrap_err().contains("guid_namespace"));
    let no_variables = AllowedVariables { allows_row: false, variables: &[] };
    assert!(Template::parse("{{ 1 | guid_of('a') }}", no_variables, &|text| Ok(text.to_owned())).is_err());
}

#[test]
fn template_debug_output_contains_no_memory_address() {
    assert!(!format!("{:?}", parse_template("{{ row.v | tz('UTC', 'UTC') | lower }}").unwrap()).contains("0x"));
}
