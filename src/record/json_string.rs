//! Writes text as a JSON string literal.

pub fn write_string(text: &str, output: &mut Vec<u8>) {
    // Most text needs no escaping, and a loop without an early exit is vectorized.
    let needs_escaping =
        text.bytes().fold(false, |found, byte| found | (byte < 0x20) | (byte == b'"') | (byte == b'\\'));
    if needs_escaping {
        // Writing to a `Vec` cannot fail.
        let _ = serde_json::to_writer(output, text);
    } else {
        output.push(b'"');
        output.extend_from_slice(text.as_bytes());
        output.push(b'"');
    }
}
