//! Lists the encodings of a secret: in other character sets, in base64 and in hex.
//!
//! Escape sequences have too many variants to list, so the `unescape` module removes them from the text instead.

use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine};
use encoding_rs::WINDOWS_1252;

/// A shorter part of a base64 text occurs in ordinary words.
const MIN_BASE64_LENGTH: usize = 5;

pub fn list_patterns(secret: &[u8]) -> Vec<Vec<u8>> {
    let mut patterns = vec![secret.to_vec()];
    let mut encoder_inputs = vec![secret.to_vec()];
    if let Ok(text) = str::from_utf8(secret) {
        let mut variants = vec![text.to_owned()];
        if !text.is_ascii() {
            variants.extend(list_misdecodings(text));
            if let (latin1, _, false) = WINDOWS_1252.encode(text) {
                variants.push(String::from_utf8_lossy(&latin1).into_owned());
                patterns.push(latin1.to_vec());
                encoder_inputs.push(latin1.into_owned());
            }
        }
        // A stored message has spaces for its control characters.
        patterns.extend(variants.iter().map(|variant| variant.replace(char::is_control, " ").into_bytes()));
        patterns.extend(variants.into_iter().map(String::into_bytes));
        let form_value = text.replace(' ', "+");
        let sql_literal = text.replace('\'', "''");
        patterns.extend([form_value, sql_literal].map(String::into_bytes));
        // A whole JSON document may be echoed in base64.
        let json_string = serde_json::Value::from(text).to_string();
        let json_content = &json_string[1..json_string.len() - 1];
        encoder_inputs.extend([json_content.into(), escape_non_ascii(json_content).into_bytes()]);
    }
    encoder_inputs.sort();
    encoder_inputs.dedup();
    for input in &encoder_inputs {
        for encoded in list_base64_encodings(input) {
            patterns.push(encoded.replace('+', "-").replace('/', "_").into_bytes());
            patterns.push(encoded.into_bytes());
        }
        patterns.extend([hex::encode(input), hex::encode_upper(input)].map(String::into_bytes));
    }
    patterns.sort();
    patterns.dedup();
    patterns
}

pub fn count_common_prefix(left: &[u8], right: &[u8]) -> usize {
    left.iter().zip(right).take_while(|(left, right)| left == right).count()
}

/// What `text` becomes when it is read in the wrong character set, or written in one that lacks its characters.
fn list_misdecodings(text: &str) -> Vec<String> {
    let replace_above = |limit: char| text.replace(|character| character > limit, "?");
    let mut misdecodings = vec![
        encoding_rs::mem::decode_latin1(text.as_bytes()).into_owned(),
        WINDOWS_1252.decode_without_bom_handling(text.as_bytes()).0.into_owned(),
        replace_above('\u{7f}'),
        replace_above('\u{ff}'),
        replace_above('\u{ffff}'),
    ];
    // A string of only `?` reveals nothing of the secret, and would match unrelated text.
    misdecodings.retain(|misdecoding| misdecoding.contains(|character| character != '?'));
    misdecodings
}

fn escape_non_ascii(text: &str) -> String {
    let escape_unit = |unit: u16| match u8::try_from(unit) {
        Ok(byte) if byte.is_ascii() => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    text.encode_utf16().map(escape_unit).collect()
}

/// `input` alone, and at each of the three offsets that it can have within a longer input.
fn list_base64_encodings(input: &[u8]) -> Vec<String> {
    let encode_at_offset = |offset: usize| {
        let encoded = BASE64_STANDARD_NO_PAD.encode([&[0; 2][..offset], input].concat());
        // The characters at both ends also depend on the adjacent bytes.
        let range = (offset * 8).div_ceil(6)..(offset + input.len()) * 8 / 6;
        encoded.get(range).filter(|part| part.len() >= MIN_BASE64_LENGTH).map(str::to_owned)
    };
    (0..3).filter_map(encode_at_offset).chain([BASE64_STANDARD.encode(input)]).collect()
}
