//! Tests the comparison of dates and times.

use proptest::prelude::*;

use super::{evaluate_on_value, matches_expected};
use crate::record::ValueType;

#[track_caller]
fn assert_results(kind: ValueType, value: &str, cases: &[(&str, &str)]) {
    for (expression, expected) in cases {
        let result = evaluate_on_value(expression, kind, value);
        assert!(matches_expected(&result, expected), "{expression}: {result:?}");
    }
}

#[test]
fn comparisons_apply_offsets_and_reject_text_that_is_not_a_date() {
    for kind in [ValueType::DateTime, ValueType::Timestamp] {
        let cases = [
            ("row.v > '2020-05-05T11:00:00+02:00'", "true"),
            ("row.v == '2020-05-05T12:00:00.000+02:00'", "true"),
            ("row.v != '2020-05-05 10:00:00-0130'", "true"),
            ("row.v in ['2020-01-01', '2020-05-05T05:00:00-05:00']", "true"),
            ("'2020-05-05T12:00+02:00' in [row.v]", "true"),
            ("row.v in {'2020-05-05T12:00+02:00': 1}", "true"),
            ("row.v is gt('2020-05-05T11:00:00+02:00')", "true"),
            ("row.v is in(['2020-05-05T12:00:00+02:00'])", "true"),
            ("row.v | null_if('2020-05-05T12:00:00+02:00')", "null"),
            ("row.v | null_if('') is none", "false"),
            ("[row.v > '0000-00-00', row.v == none, row.v < none]", "[true,false,null]"),
            ("row.v < '31/12/2021'", "!not a date"),
            ("row.v == ''", "!not a date"),
            ("row.v != '2021-02-30'", "!not a date"),
            ("row.v not in ['soon']", "!not a date"),
            ("row.v is lt('2021-01-01 25:00')", "!not a date"),
        ];
        assert_results(kind, "2020-05-05 10:00:00", &cases);
    }
}

#[test]
fn a_date_read_from_a_list_or_map_is_compared_as_an_instant() {
    for expression in [
        "[row.v][0]",
        "[[row.v]][0][-1]",
        "{'a': row.v}.a",
        "{'a': [row.v]} | attr('a') | last",
        "([none] + [row.v])[1:] | first",
        "[none, row.v] | select | reverse | first",
        "[{'a': row.v}] | map(attribute='a') | first",
        "none | default(row.v)",
        "none | default([row.v]) | first",
        "none | default([row.v | string | parse_date]) | first",
        "none | default(['2020-05-05 10:00:00' | parse_date]) | first",
        "'a' | lookup({'a': row.v})",
        "(row.v if true)",
        "([row.v] if true else [])[0]",
    ] {
        let comparison = format!("{expression} > '2020-05-05T11:00:00+02:00'");
        assert_results(ValueType::DateTime, "2020-05-05 10:00:00", &[(&comparison, "true")]);
    }
    let cases = [
        ("'2020-05-05T12:00+02:00' in [row.v] + []", "true"),
        ("'2020-05-05T12:00+02:00' in {row.v: 1}", "true"),
        ("'2020-05-05T12:00+02:00' is in([row.v])", "true"),
        ("[row.v] == [row.v] and [row.v] != []", "true"),
        ("[row.v] | join > '2020-05-05T11:00:00+02:00'", "false"),
        ("[row.v] == ['2020-05-05T12:00+02:00']", "!cannot compare dates"),
        ("[row.v] | select('gt', '2020-05-05T11:00:00+02:00')", "!cannot compare dates"),
        ("['2020-05-05T11:00:00+02:00'] | select('lt', row.v)", "!cannot compare dates"),
        ("[[row.v]] | map('max')", "!cannot compare dates"),
    ];
    assert_results(ValueType::DateTime, "2020-05-05 10:00:00", &cases);
}

#[test]
fn min_max_sort_and_unique_compare_dates_as_instants() {
    let cases = [
        ("[row.v, '2020-05-05T11:00+02:00'] | min", r#""2020-05-05T11:00+02:00""#),
        ("[row.v, '2020-05-05T11:00+02:00', none] | max | epoch", "1588672800"),
        ("[row.v, '2020-05-05T11:00+02:00'] | sort | last == row.v", "true"),
        ("[row.v, '2020-05-05T11:00+02:00'] | sort(reverse=true) | first == row.v", "true"),
        ("([{'d': row.v, 'n': 1}, {'d': '2020-05-05T11:00+02:00', 'n': 2}] | min(attribute='d')).n", "2"),
        ("([{'d': row.v, 'n': 1}, {'d': row.v, 'n': 2}] | max(attribute='n')).n", "2"),
        ("[row.v, '2020-05-05T12:00+02:00'] | unique | length", "1"),
        ("[row.v, 'soon'] | max", "!not a date"),
    ];
    assert_results(ValueType::DateTime, "2020-05-05 10:00:00", &cases);
    assert_results(ValueType::Time, "100:00:00", &[("[row.v, '20:00:00'] | max", r#""100:00:00""#)]);
}

#[test]
fn a_date_is_midnight_utc_and_an_invalid_date_is_ordered_by_its_fields() {
    assert_results(ValueType::Date, "2020-05-05", &[("row.v == '2020-05-04T19:00:00-05:00'", "true")]);
    assert_results(ValueType::Date, "2021-02-30", &[("'2021-02-28' < row.v < '2021-03-01'", "true")]);
    assert_results(ValueType::Timestamp, "0000-00-00 00:00:00", &[("row.v == '0000-00-00'", "true")]);
}

#[test]
fn a_time_is_compared_as_a_duration() {
    let cases = [
        ("row.v == '-100:30:00.50'", "true"),
        ("'-101:00' < row.v < '-9:00:00'", "true"),
        ("row.v < '10:00:00+02:00'", "!a time like"),
        ("row.v == '2020-05-05' | parse_date", "!a time like"),
        ("row.v < '10:60'", "!a time like"),
    ];
    assert_results(ValueType::Time, "-100:30:00.5", &cases);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn text_with_any_offset_is_ordered_by_its_instant(second in 0..4_000_000_000i64, delta in -2..=2i64, minutes in -840..=840) {
        let column = jiff::Timestamp::from_second(second).unwrap().strftime("%F %T").to_string();
        let offset = jiff::tz::Offset::from_seconds(minutes * 60).unwrap();
        let text = jiff::Timestamp::from_second(second + delta).unwrap().display_with_offset(offset);
        let result = evaluate_on_value(&format!("[row.v < '{text}', row.v == '{text}']"), ValueType::Timestamp, column);
        prop_assert_eq!(result, Ok(format!("[{},{}]", delta > 0, delta == 0)));
    }
}
