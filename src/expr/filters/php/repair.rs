//! Heuristics that use only delimiters to decide whether text is serialized, and where a string ends.
//!
//! A repair is accepted only if the whole value then decodes, with every count correct and no trailing byte.

/// If this is true and `input` does not decode, it is corrupt. Any other input is plain text.
pub fn looks_serialized(input: &[u8]) -> bool {
    match input.trim_ascii() {
        b"N;" | [b'b' | b'i' | b'd', b':', .., b';'] => true,
        [b'b' | b'i' | b'd', b':', rest @ ..] => {
            let number = rest.split(|byte| *byte == b';').next().unwrap_or_default();
            !number.is_empty() && number.iter().all(|byte| b"0123456789+-.E".contains(byte))
        }
        [b'a' | b's' | b'S' | b'O' | b'C' | b'E', b':', rest @ ..] => {
            let rest = rest.trim_prefix(b"+");
            let digit_count = rest.iter().take_while(|byte| byte.is_ascii_digit()).count();
            // The application may have escaped the quote before storing the value.
            digit_count > 0 && matches!(rest[digit_count..], [] | [b':'] | [b':', b'{' | b'"' | b'\\' | b'&', ..])
        }
        _ => false,
    }
}

/// Whether `rest` starts with `";`, followed by a token that is valid after a string.
pub fn is_end_of_string(rest: &[u8]) -> bool {
    let Some(rest) = rest.strip_prefix(b"\";") else { return false };
    let closing_brace_count = rest.iter().take_while(|byte| **byte == b'}').count();
    match rest[closing_brace_count..] {
        [b'i' | b's' | b'S', b':', b'0'..=b'9' | b'-', ..] => true,
        [b'N', b';', ..] | [b'd', b':', ..] => closing_brace_count == 0,
        [b'b' | b'a' | b'O' | b'C' | b'E' | b'r' | b'R', b':', b'0'..=b'9', ..] => closing_brace_count == 0,
        ref other => other.trim_ascii_start().is_empty(),
    }
}

/// The length of the string whose content starts at `rest[0]`. The content may contain serialized strings.
pub fn find_string_length(rest: &[u8]) -> Option<usize> {
    let mut nested_string_count = 0usize;
    for quote_offset in memchr::memchr_iter(b'"', rest) {
        if ends_with_string_header(&rest[..quote_offset]) {
            nested_string_count += 1;
        } else if nested_string_count > 0 {
            nested_string_count -= usize::from(rest[quote_offset..].starts_with(b"\";"));
        } else if is_end_of_string(&rest[quote_offset..]) {
            return Some(quote_offset);
        }
    }
    None
}

/// Whether `prefix` ends with a header such as `s:12:`.
fn ends_with_string_header(prefix: &[u8]) -> bool {
    let Some(prefix) = prefix.strip_suffix(b":") else { return false };
    let digit_count = prefix.iter().rev().take_while(|byte| byte.is_ascii_digit()).count();
    digit_count > 0 && matches!(prefix[..prefix.len() - digit_count], [.., b's' | b'E', b':'])
}
