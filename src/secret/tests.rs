//! Tests redaction under escaping, re-encoding and truncation.

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use proptest::prelude::*;

use super::*;

/// Each of these encodes a text character by character.
const ENCODERS: [fn(&str) -> String; 8] = [
    |text| serde_json::Value::from(text).to_string().strip_circumfix('"', '"').unwrap().replace('/', "\\/"),
    |text| text.encode_utf16().map(|unit| format!("\\u{unit:04x}")).collect(),
    |text| text.encode_utf16().map(|unit| format!("\\u{unit:04X}")).collect(),
    |text| utf8_percent_encode(text, NON_ALPHANUMERIC).to_string(),
    |text| text.bytes().map(|byte| format!("%{byte:02x}")).collect(),
    |text| text.replace('&', "&amp;").replace('é', "&eacute;").replace('"', "&quot;").replace('🙂', "&#x1F642;"),
    |text| text.chars().map(|character| format!("&#{};", u32::from(character))).collect(),
    |text| text.as_bytes().escape_ascii().to_string(),
];

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_secret_is_redacted_under_any_nesting_of_escapes(
        secret in "Q([aé€🙂 \"\\\\/%&;+\n]|%41|&lt;|\\\\n){3,8}",
        encoders in prop::collection::vec(0..ENCODERS.len(), 0..=3),
    ) {
        let encoded = encoders.iter().fold(secret.clone(), |text, &index| ENCODERS[index](&text));
        prop_assert_eq!(redact_record_secret(format!("bad [{encoded}] here"), &secret), "bad [***] here");
    }

    #[test]
    fn a_secret_is_redacted_at_any_offset_in_base64(secret in "[a-zé?>~]{8,20}", prefix in "[A-Z]{0,5}") {
        for engine in [BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD] {
            let redacted = redact_record_secret(engine.encode(format!("{prefix}{secret}:")), &secret);
            prop_assert!(redacted.contains(MASK) && redacted.len() <= prefix.len() * 4 / 3 + 10, "{redacted}");
        }
    }

    #[test]
    fn text_without_the_secret_is_unchanged(text in "([\\\\%&#;'é🙂{}ux0-9dD.-]|Duplicate entry '|string value: '){0,30}") {
        prop_assert_eq!(redact_record_secret(text.clone(), "ZZZZ"), text);
    }
}

#[test]
fn a_secret_is_redacted_in_other_character_sets_and_in_forms() {
    for echo in ["Corrèct HorsÃ©9".replace('è', "Ã¨"), "Corr\u{fffd}ct Hors\u{fffd}9".into(), "Corr?ct Hors?9".into()]
        .into_iter()
        .chain(["Corr%E8ct%20Hors%E99", "Corr%C3%A8ct+Hors%C3%A99", "Corr\\xe8ct Hors\\xe99"].map(String::from))
    {
        assert_eq!(redact_record_secret(format!("[{echo}]"), "Corrèct Horsé9"), "[***]", "{echo}");
    }
}

#[test]
fn the_values_that_mysql_truncates_are_redacted() {
    for (message, expected) in [
        ("Duplicate entry 'Corr' for key 'prefix'", "Duplicate entry '***' for key 'prefix'"),
        ("Duplicate entry 'a@b.test-Co...' for key 'both'", "Duplicate entry 'a@b.test-***...' for key 'both'"),
        ("Duplicate entry 'Correct-17' for key 'both'", "Duplicate entry '***-17' for key 'both'"),
        ("Duplicate entry 'a@b.test' for key 'email'", "Duplicate entry 'a@b.test' for key 'email'"),
        ("Incorrect string value: '\\xC3\\xA99' for column 'p'", "Incorrect string value: '***' for column 'p'"),
        ("Incorrect string value: '\\xC3\\xAB' for column 'n'", "Incorrect string value: '\\xC3\\xAB' for column 'n'"),
        ("Invalid utf8mb3 character string: 'C3A939'", "Invalid utf8mb3 character string: '***'"),
    ] {
        assert_eq!(redact_record_secret(message.to_owned(), "CorrectHorsé9"), expected);
    }
}

#[test]
fn a_secret_is_redacted_in_a_message_truncated_within_it() {
    assert_eq!(redact_record_secret("got Correct... instead".to_owned(), "CorrectHorsé9"), "got ***... instead");
    let padding = " ".repeat(500);
    assert_eq!(redact_record_secret(format!("{padding}CorrectHors\\u00"), "CorrectHorsé9"), format!("{padding}***"));
    assert_eq!(redact_record_secret("invalid password".to_owned(), "password123"), "invalid password");
}

#[test]
fn renewed_secrets_are_bounded_and_one_in_use_stays_registered() {
    let mut registry = Registry::new();
    let in_use = registry.add_renewable("token-in-use");
    for number in 0..10 * RETIRED_SECRET_COUNT {
        registry.add_renewable(&format!("token-{number:04}"));
    }
    assert!(registry.renewable.len() <= RETIRED_SECRET_COUNT + 2);
    let is_registered = |token: &str| registry.renewable.iter().any(|secret| secret.value == token.as_bytes());
    assert!(is_registered("token-in-use") && is_registered("token-0600") && !is_registered("token-0000"));
    drop(in_use);
}
