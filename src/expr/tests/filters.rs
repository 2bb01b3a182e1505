//! Tests the custom filters other than `php`.

use std::io::Write;

use proptest::prelude::*;

use super::{NAMESPACE, assert_cases, evaluate_on_raw_column, evaluate_on_row, evaluate_on_value};
use crate::record::{GuidGenerator, StringList, ValueRef, ValueType};

fn quote_json(text: &str) -> String {
    serde_json::to_string(text).unwrap()
}

#[test]
fn routing_filters_are_consistent_across_integer_widths() {
    assert_cases(&[
        ("[-7 | modulo(4), 0 | modulo(4), 7 | modulo(4), none | modulo(4)]", "[1,0,3,null]"),
        ("'-9223372036854775808' | modulo(4)", "0"),
        ("18446744073709551615 | modulo(16)", "15"),
        ("'-100000000000000000000000000000000000000000000001' | modulo(10)", "9"),
        ("12.0 | modulo(5)", "2"),
        ("12.5 | modulo(5)", "!not an integer"),
        ("'abc' | modulo(5)", "!hash it first"),
        ("[123 | crc32, '' | crc32, true | crc32]", "[2286445522,0,2212294583]"),
        ("1.5 | float | crc32", "!cannot hash a float"),
        ("['' | java_hash, 'Aa' | java_hash, '𝄞' | java_hash]", "[0,2112,1772394]"),
        ("'polygenelubricants' | java_hash", "-2147483648"),
        ("4294967297 | java_hash('long')", "0"),
        ("['0000-00-00' | year, '1987-00-00' | month]", "[0,0]"),
        ("20200505 | year", "!not a date"),
    ]);
}

#[test]
fn crc32_hashes_the_raw_bytes_of_a_column() {
    let compute_crc = |expression| evaluate_on_raw_column(expression, "latin1", b"\xe9", "é").unwrap();
    assert_eq!(compute_crc("row.v | crc32"), crc32fast::hash(b"\xe9").to_string());
    assert_eq!(compute_crc("row.v | string | crc32"), crc32fast::hash("é".as_bytes()).to_string());
}

#[test]
fn a_skipped_or_repeated_local_time_follows_the_ambiguity_policy() {
    assert_cases(&[
        ("'2021-03-28 02:30:00' | tz('Europe/Paris', 'UTC')", r#""2021-03-28T01:30:00""#),
        ("'2021-03-28 02:30:00' | tz('Europe/Paris', 'UTC', skipped='backward')", r#""2021-03-28T00:30:00""#),
        ("'2021-03-28 02:30:00' | tz('Europe/Paris', 'UTC', skipped='fail')", "!skipped"),
        ("'2021-10-31 02:30:00' | tz('Europe/Paris', 'UTC', repeated='second')", r#""2021-10-31T01:30:00""#),
        ("'2021-10-31 02:30:00' | tz('Europe/Paris', 'UTC', repeated='fail')", "!repeated"),
        ("'2021-10-31 03:00:00' | tz('Europe/Paris', 'UTC', 'fail', 'fail')", r#""2021-10-31T02:00:00""#),
    ]);
}

#[test]
fn date_filters_support_years_0_to_9999() {
    assert_cases(&[
        ("'9999-12-31 23:59:59.999999' | tz('Europe/Paris', 'UTC')", r#""9999-12-31T22:59:59.999999""#),
        ("'9999-12-31 23:59:59' | tz('UTC', 'Europe/Paris')", "!outside the years"),
        ("'0000-01-01 00:00:00' | tz('+01:00', 'UTC')", "!outside the years"),
        ("'1987-00-00 10:00:00.50' | tz('+01:00', 'UTC')", r#""1987-00-00T10:00:00.50""#),
        ("'9999-12-31 23:59:59' | epoch | from_epoch", r#""9999-12-31T23:59:59Z""#),
        ("'9999-12-31 23:59:59' | format_date('%d.%m.%Y %T %z')", r#""31.12.9999 23:59:59 +0000""#),
        ("'1969-12-31 23:59:59.5' | epoch", "-1"),
        ("-1 | from_epoch('ms')", r#""1969-12-31T23:59:59.999Z""#),
        ("1588672800000 | from_epoch", "!outside the years"),
        ("'1970-01-01 01:00:00' | epoch(zone='Europe/Paris')", "0"),
        ("'0000-00-00' | epoch", "!zero date"),
    ]);
}

#[test]
fn parse_date_rejects_partial_matches_and_invalid_dates() {
    assert_cases(&[
        ("'5 May 2020 3:04 PM' | parse_date('%d %b %Y %I:%M %p')", r#""2020-05-05T15:04:00""#),
        ("'Tue, 05 May 2020 10:00:00 -0130' | parse_date('%a, %d %b %Y %T %z')", r#""2020-05-05T11:30:00Z""#),
        ("'2020-05-05 10:00 Asia/Tokyo' | parse_date('%F %R %Q')", r#""2020-05-05T01:00:00Z""#),
        ("20200505 | parse_date('%Y%m%d')", r#""2020-05-05""#),
        ("'2020-05-05 10:00:00.5' | parse_date('%F %T%.f')", r#""2020-05-05T10:00:00.500""#),
        ("'31/02/2020' | parse_date('%d/%m/%Y')", "!not a valid date"),
        ("'01/02/2020 10:00' | parse_date('%d/%m/%Y')", "!not a valid date"),
        ("'2020-05-05 24:00:00' | parse_date", "!does not exist"),
        ("'2020-05-05 10:00:00 CEST' | parse_date", "!not a date"),
        ("'' | parse_date", "!not a date"),
    ]);
}

#[test]
fn a_time_zone_argument_can_be_a_column() {
    let convert = |kind, zone| evaluate_on_value("'2020-05-05 10:00:00' | tz(row.v, 'UTC')", kind, zone);
    assert_eq!(convert(ValueType::Text, "Asia/Kolkata").unwrap(), r#""2020-05-05T04:30:00""#);
    assert!(convert(ValueType::Text, "Mars").is_err() && convert(ValueType::Null, "").is_err());
    assert!(evaluate_on_value("'2020-05-05' | epoch(zone=row.v.zone)", ValueType::Json, "{}").is_err());
}

#[test]
fn number_rejects_invalid_digit_groups() {
    assert_cases(&[
        ("' 1,234,567.80 ' | number", "1234567.80"),
        ("['12,34,567' | number, '-.5' | number, '+7.' | number, '1e3' | number]", "[1234567,-0.5,7,1000]"),
        ("['1 234,5' | number(','), \"1'000\" | number, '007' | number, 1.5 | number(',')]", "[1234.5,1000,7,1.5]"),
        ("'0,500' | number", "!not a number"),
        ("'1.5' | number(',')", "!not a number"),
        ("'1,234 567' | number", "!not a number"),
        ("'1.2.3' | number", "!not a number"),
        ("'12 €' | number", "!not a number"),
        ("'-' | number", "!not a number"),
        ("'' | number", "!not a number"),
    ]);
}

#[test]
fn corrupt_or_oversized_compressed_data_is_rejected() {
    assert_cases(&[
        ("'' | gunzip", "!"),
        ("'plain' | gunzip", "!"),
        ("(('abc' | gzip | hex)[:-2]) | from_hex | gunzip", "!"),
        ("(('abc' | gzip | hex) ~ '00') | from_hex | gunzip", "!"),
        ("'789C4B040000620062' | from_hex | gunzip | string", r#""a""#),
        ("'789C4B0400006200' | from_hex | gunzip", "!"),
        ("'789C4B04000062006200' | from_hex | gunzip", "!"),
        ("'02000000789C4B040000620062' | from_hex | uncompress", "!length"),
        ("'a*b' | from_base64", "!not base64"),
        ("'abc' | from_hex", "!hex digits"),
    ]);
    let mut megabyte = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    megabyte.write_all(&vec![0; 1 << 20]).unwrap();
    let bomb = megabyte.finish().unwrap().repeat(10_000);
    assert!(evaluate_on_value("row.v | gunzip", ValueType::Binary, bomb).unwrap_err().contains("64 MiB"));
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn modulo_is_the_euclidean_remainder(number: i128, shift in 0..127u32, count in 1..5000i128) {
        let number = number >> shift;
        let actual = evaluate_on_value(&format!("row.v | modulo({count})"), ValueType::Integer, number.to_string());
        prop_assert_eq!(actual, Ok(number.rem_euclid(count).to_string()));
    }

    #[test]
    fn bytes_round_trip_through_each_encoding(bytes: Vec<u8>) {
        for pair in ["base64 | from_base64", "hex | from_hex", "gzip | gunzip", "compress | uncompress"] {
            let actual = evaluate_on_value(&format!("row.v | {pair} | hex"), ValueType::Binary, &bytes);
            prop_assert_eq!(actual, Ok(quote_json(&hex::encode(&bytes))));
        }
    }

    #[test]
    fn fix_utf8_repairs_utf8_decoded_as_latin1(text in "\\PC{0,20}") {
        let double_encoded = encoding_rs::WINDOWS_1252.decode_without_bom_handling(text.as_bytes()).0;
        prop_assert_eq!(evaluate_on_value("row.v | fix_utf8", ValueType::Text, &*double_encoded), Ok(quote_json(&text)));
    }

    #[test]
    fn tz_agrees_with_zoned_arithmetic(
        second in -3_000_000_000..5_000_000_000i64,
        from in "Europe/Paris|America/New_York|Australia/Lord_Howe|Pacific/Apia|UTC",
        to in "Asia/Kathmandu|America/Sao_Paulo|UTC",
    ) {
        let zone = |name| jiff::tz::TimeZoneDatabase::bundled().get(name).unwrap();
        let civil = jiff::tz::Offset::UTC.to_datetime(jiff::Timestamp::from_second(second).unwrap());
        let expected = zone(&to).to_datetime(zone(&from).to_timestamp(civil).unwrap());
        let actual = evaluate_on_value(&format!("row.v | tz('{from}', '{to}')"), ValueType::DateTime, civil.strftime("%F %T").to_string());
        prop_assert_eq!(actual, Ok(quote_json(&expected.to_string())));
    }

    #[test]
    fn epoch_times_round_trip(micros in -62_000_000_000_000_000..253_000_000_000_000_000i64) {
        let actual = evaluate_on_value("row.v | from_epoch('us') | epoch('us')", ValueType::Integer, micros.to_string());
        prop_assert_eq!(actual, Ok(micros.to_string()));
    }

    #[test]
    fn guid_of_returns_the_guid_of_the_parent_row(id: i64, code in "[a/%\"é]{0,5}", bytes: Vec<u8>) {
        let id = id.to_string();
        let row = [
            ("a", ValueRef::new(ValueType::Integer, id.as_bytes())),
            ("b", ValueRef::from_text(&code)),
            ("c", ValueRef::new(ValueType::Binary, &bytes)),
            ("d", ValueRef::new(ValueType::DateTime, b"2020-05-05 10:00:00")),
        ];
        let mut keys = StringList::default();
        keys.push_key(row.map(|(_, cell)| cell)).unwrap();
        let expected = quote_json(GuidGenerator::new(NAMESPACE, "eu", "parent").generate_guid(keys.get(0)).as_str());
        for syntax in ["[KEY] | guid_of('parent')", "guid_of('parent', KEY)", "guid_of('parent', [KEY])"] {
            prop_assert_eq!(&evaluate_on_row(&syntax.replace("KEY", "row.a, row.b, row.c, row.d"), &row).unwrap(), &expected);
            prop_assert_eq!(evaluate_on_row(&syntax.replace("KEY", "row.a, none"), &row).unwrap(), "null");
        }
    }
}
