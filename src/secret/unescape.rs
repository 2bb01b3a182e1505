//! Removes escape sequences from a text, and maps each resulting byte back to its source.
//!
//! A secret may itself contain `%41` or `\n`, so the schemes are removed one at a time, in every order.

use std::ops::Range;

/// JSON in JSON in a URL in HTML.
const MAX_DEPTH: usize = 4;
const MAX_ENTITY_LENGTH: usize = 34;

/// Decodes the sequence at the start of the input into the buffer, and returns the length of the sequence.
type Decoder = fn(&[u8], &mut Vec<u8>) -> Option<usize>;

const SCHEMES: [(u8, Decoder); 3] = [(b'\\', decode_backslash), (b'%', decode_percent), (b'&', decode_entity)];

pub struct View<'a> {
    pub bytes: &'a [u8],
    /// The offset in the original text of each byte, and of the end. `None` for the original text itself.
    offsets: Option<&'a [usize]>,
}

impl View<'_> {
    pub fn to_source_range(&self, range: Range<usize>) -> Range<usize> {
        self.get_source_offset(range.start)..self.get_source_offset(range.end)
    }

    fn get_source_offset(&self, index: usize) -> usize {
        self.offsets.map_or(index, |offsets| offsets[index])
    }
}

/// Visits `text`, and then each of its decodings.
pub fn visit_views(text: &str, visit: &mut impl FnMut(&View<'_>)) {
    visit_recursively(&View { bytes: text.as_bytes(), offsets: None }, MAX_DEPTH, visit);
}

fn visit_recursively(view: &View<'_>, remaining_depth: usize, visit: &mut impl FnMut(&View<'_>)) {
    visit(view);
    if remaining_depth == 0 {
        return;
    }
    for (introducer, decode) in SCHEMES {
        if memchr::memchr(introducer, view.bytes).is_none() {
            continue;
        }
        let mut bytes = Vec::with_capacity(view.bytes.len());
        let mut offsets = Vec::with_capacity(view.bytes.len() + 1);
        let mut index = 0;
        while let Some(&byte) = view.bytes.get(index) {
            let sequence_length = if byte == introducer { decode(&view.bytes[index..], &mut bytes) } else { None };
            if sequence_length.is_none() {
                bytes.push(byte);
            }
            offsets.resize(bytes.len(), view.get_source_offset(index));
            index += sequence_length.unwrap_or(1);
        }
        offsets.push(view.get_source_offset(index));
        if bytes != view.bytes {
            visit_recursively(&View { bytes: &bytes, offsets: Some(&offsets) }, remaining_depth - 1, visit);
        }
    }
}

fn parse_digits(digits: &[u8], radix: u32) -> Option<u32> {
    u32::from_str_radix(str::from_utf8(digits).ok()?, radix).ok()
}

fn push_code_point(code_point: u32, output: &mut Vec<u8>) -> Option<()> {
    output.extend_from_slice(char::from_u32(code_point)?.encode_utf8(&mut [0; 4]).as_bytes());
    Some(())
}

/// The escapes of JSON, MySQL, Python, Rust and C.
fn decode_backslash(input: &[u8], output: &mut Vec<u8>) -> Option<usize> {
    let parse_hex = |range: Range<usize>| parse_digits(input.get(range)?, 16);
    let (byte, length) = match *input.get(1)? {
        b'u' if input.get(2) == Some(&b'{') => {
            let end = input.iter().take(10).position(|&byte| byte == b'}')?;
            return push_code_point(parse_hex(3..end)?, output).map(|()| end + 1);
        }
        b'u' => {
            let unit = parse_hex(2..6)?;
            if !(0xD800..0xDC00).contains(&unit) {
                return push_code_point(unit, output).map(|()| 6);
            }
            let low = parse_hex(8..12).filter(|low| input[6..8] == *b"\\u" && (0xDC00..0xE000).contains(low))?;
            return push_code_point(0x10000 + ((unit - 0xD800) << 10) + (low - 0xDC00), output).map(|()| 12);
        }
        b'U' => return push_code_point(parse_hex(2..10)?, output).map(|()| 10),
        b'x' => (u8::try_from(parse_hex(2..4)?).ok()?, 4),
        b'0'..=b'3' => (u8::try_from(parse_digits(input.get(1..4)?, 8)?).ok()?, 4),
        b'b' => (0x08, 2),
        b'f' => (0x0C, 2),
        b'n' => (b'\n', 2),
        b'r' => (b'\r', 2),
        b't' => (b'\t', 2),
        punctuation if punctuation.is_ascii_punctuation() => (punctuation, 2),
        _ => return None,
    };
    output.push(byte);
    Some(length)
}

fn decode_percent(input: &[u8], output: &mut Vec<u8>) -> Option<usize> {
    output.push(u8::try_from(parse_digits(input.get(1..3)?, 16)?).ok()?);
    Some(3)
}

fn decode_entity(input: &[u8], output: &mut Vec<u8>) -> Option<usize> {
    let length = input.iter().take(MAX_ENTITY_LENGTH).position(|&byte| byte == b';')? + 1;
    match &input[1..length - 1] {
        [b'#', b'x' | b'X', digits @ ..] => push_code_point(parse_digits(digits, 16)?, output)?,
        [b'#', digits @ ..] => push_code_point(parse_digits(digits, 10)?, output)?,
        name => {
            let index = html_escape::NAMED_ENTITIES.binary_search_by(|(known, _)| (*known).cmp(name)).ok()?;
            output.extend_from_slice(html_escape::NAMED_ENTITIES[index].1.as_bytes());
        }
    }
    Some(length)
}
