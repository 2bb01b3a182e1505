//! The fast path for common input: no references, no duplicate keys and no corruption.
//!
//! It reports no errors. For any other input it returns `None`, and the caller falls back to `decode`; its output is
//! otherwise identical to that of `decode`. Both buffers are padded, so that text can be copied 8 bytes at a time.

use std::cell::RefCell;

use super::decode::MAX_DEPTH;
use crate::expr::filters::charset::Charset;

/// Each thread retains a buffer of up to three times this size.
const MAX_INPUT_BYTES: usize = 1 << 20;
const PADDING_BYTES: usize = 32;
/// Up to this many member names are checked for duplicates by linear search; more are sorted.
const MAX_LINEAR_SEARCH_COUNT: usize = 32;

struct Buffers {
    bytes: Vec<u8>,
    hashes: Vec<u64>,
}

thread_local! {
    static BUFFERS: RefCell<Buffers> = const { RefCell::new(Buffers { bytes: Vec::new(), hashes: Vec::new() }) };
}

#[inline]
pub fn decode_to_json(value: &[u8], charset: Charset) -> Option<Vec<u8>> {
    if value.len() > MAX_INPUT_BYTES {
        return None;
    }
    BUFFERS.with_borrow_mut(|Buffers { bytes, hashes }| {
        let padded_length = value.len() + PADDING_BYTES;
        if bytes.len() < 3 * padded_length {
            bytes.resize(3 * padded_length, 0);
        }
        hashes.clear();
        // Stale bytes in the padding may be read, but `input_offset` then exceeds the length of `value`.
        let (input, output) = bytes.split_at_mut(padded_length);
        input[..value.len()].copy_from_slice(value);
        let mut decoder = FastDecoder {
            input,
            input_offset: 0,
            output,
            output_offset: 0,
            hashes,
            remaining_reread_bytes: 2 * value.len(),
        };
        decoder.decode_value(0)?;
        if decoder.input_offset != value.len() {
            return None;
        }
        charset.json_to_utf8(&decoder.output[..decoder.output_offset])
    })
}

struct FastDecoder<'a> {
    input: &'a [u8],
    input_offset: usize,
    output: &'a mut [u8],
    output_offset: usize,
    /// The hashes of the member names of every unfinished map.
    hashes: &'a mut Vec<u64>,
    /// A list with a missing index is read again as a map. Without this limit, the work would double at each level.
    remaining_reread_bytes: usize,
}

impl FastDecoder<'_> {
    #[inline(always)]
    fn peek<const N: usize>(&self) -> Option<[u8; N]> {
        self.input.get(self.input_offset..self.input_offset + N)?.try_into().ok()
    }

    #[inline(always)]
    fn skip_literal<const N: usize>(&mut self, token: &[u8; N]) -> Option<()> {
        (self.peek()? == *token).then(|| self.input_offset += N)
    }

    #[inline(always)]
    fn write_bytes(&mut self, bytes: &[u8]) -> Option<()> {
        self.output.get_mut(self.output_offset..self.output_offset + bytes.len())?.copy_from_slice(bytes);
        self.output_offset += bytes.len();
        Some(())
    }

    /// Reads `s:12:"` or `a:12:{`, whose first two bytes the caller has checked.
    #[inline(always)]
    fn read_size(&mut self, delimiter: u8) -> Option<usize> {
        self.input_offset += 2;
        let bytes = self.peek::<8>()?;
        let mut size = 0;
        for count in 0..6 {
            let digit = bytes[count].wrapping_sub(b'0');
            if digit > 9 {
                return None;
            }
            size = size * 10 + usize::from(digit);
            if [bytes[count + 1], bytes[count + 2]] == [b':', delimiter] {
                self.input_offset += count + 3;
                return Some(size);
            }
        }
        None
    }

    #[inline(always)]
    fn decode_value(&mut self, depth: usize) -> Option<()> {
        match &self.peek()? {
            b"s:" => {
                let length = self.read_size(b'"')?;
                self.copy_string(length)?;
                self.skip_literal(b"\";")
            }
            b"i:" => self.decode_integer(),
            b"a:" => self.decode_container(false, depth + 1),
            b"O:" => self.decode_container(true, depth + 1),
            b"b:" if self.skip_literal(b"b:1;").is_some() => self.write_bytes(b"true"),
            b"b:" => self.skip_literal(b"b:0;").and_then(|()| self.write_bytes(b"false")),
            b"d:" => self.decode_float(),
            _ => self.skip_literal(b"N;").and_then(|()| self.write_bytes(b"null")),
        }
    }

    /// Skips `i:` and returns the length of the number after it, if that is valid JSON syntax.
    #[inline(always)]
    fn read_integer_length(&mut self) -> Option<usize> {
        self.input_offset += 2;
        let bytes = self.peek::<24>()?;
        let sign_length = usize::from(bytes[0] == b'-');
        let end = sign_length + bytes[sign_length..].iter().position(|byte| !byte.is_ascii_digit())?;
        (bytes[end] == b';' && end > sign_length && (bytes[sign_length] != b'0' || end == 1)).then_some(end)
    }

    #[inline(always)]
    fn decode_integer(&mut self) -> Option<()> {
        let length = self.read_integer_length()?;
        self.write_bytes(&self.peek::<24>()?)?;
        self.output_offset -= 24 - length;
        self.input_offset += length + 1;
        Some(())
    }

    fn decode_float(&mut self) -> Option<()> {
        let rest = self.input.get(self.input_offset + 2..)?;
        let digits = &rest[..rest.iter().position(|byte| *byte == b';')?];
        let number = str::from_utf8(digits).ok()?.parse().ok().filter(|number: &f64| number.is_finite())?;
        self.input_offset += digits.len() + 3;
        self.write_bytes(zmij::Buffer::new().format_finite(number).as_bytes())
    }

    /// Writes the next `length` bytes as a JSON string, and returns their hash.
    #[inline(always)]
    fn copy_string(&mut self, length: usize) -> Option<u64> {
        const LOW_BITS: u64 = u64::MAX / 255;
        let end = self.input_offset + length;
        let mut hash = length as u64;
        self.write_bytes(b"\"")?;
        loop {
            let bytes = self.peek::<8>()?;
            self.output.get_mut(self.output_offset..self.output_offset + 8)?.copy_from_slice(&bytes);
            // The lowest set bit of `escape_mask` is in the first control character, quote or backslash.
            let word = u64::from_le_bytes(bytes);
            let control_or_quote = (word ^ (LOW_BITS * 2)).wrapping_sub(LOW_BITS * 0x21);
            let escape_mask =
                (control_or_quote | (word ^ (LOW_BITS * 0x5c)).wrapping_sub(LOW_BITS)) & !word & (LOW_BITS * 0x80);
            if escape_mask == 0 && self.input_offset + 8 <= end {
                self.input_offset += 8;
                self.output_offset += 8;
                hash = mix_hash(hash, word);
                continue;
            }
            let unescaped_length = (escape_mask.trailing_zeros() as usize / 8).min(end - self.input_offset).min(7);
            self.input_offset += unescaped_length;
            self.output_offset += unescaped_length;
            hash = mix_hash(hash, word & !(u64::MAX << (8 * unescaped_length)));
            if self.input_offset == end {
                return self.write_bytes(b"\"").map(|()| hash);
            }
            self.write_escape(bytes[unescaped_length])?;
            self.input_offset += 1;
        }
    }

    #[inline(always)]
    fn write_escape(&mut self, byte: u8) -> Option<()> {
        let escape_letter = match byte {
            b'"' | b'\\' => byte,
            b'\n' => b'n',
            b'\r' => b'r',
            b'\t' => b't',
            _ => return None,
        };
        self.write_bytes(&[b'\\', escape_letter])
    }

    /// Skips the next key if it equals `index`.
    #[inline(always)]
    fn skip_index(&mut self, index: usize) -> Option<()> {
        if index < 10 {
            return self.skip_literal(&[b'i', b':', b'0' + index as u8, b';']);
        }
        self.skip_literal(b"i:")?;
        itoa::Buffer::new().format(index).bytes().try_for_each(|digit| self.skip_literal(&[digit]))?;
        self.skip_literal(b";")
    }

    #[inline(always)]
    fn decode_member_name(&mut self, is_property: bool) -> Option<u64> {
        match &self.peek()? {
            b"s:" => {
                let mut length = self.read_size(b'"')?;
                if is_property && self.peek()? == [0] {
                    let key = self.input.get(self.input_offset..self.input_offset + length)?;
                    let prefix_length = key.iter().skip(1).position(|byte| *byte == 0)? + 2;
                    if !key[..prefix_length].is_ascii() {
                        return None;
                    }
                    self.input_offset += prefix_length;
                    length -= prefix_length;
                }
                let hash = self.copy_string(length)?;
                self.skip_literal(b"\";").map(|()| hash)
            }
            b"i:" => {
                let length = self.read_integer_length()?;
                let hash = self.copy_string(length)?;
                self.input_offset += 1;
                Some(hash)
            }
            _ => None,
        }
    }

    fn decode_container(&mut self, is_object: bool, depth: usize) -> Option<()> {
        if is_object {
            // Stops before the last two bytes of `O:3:"Foo":`, which `read_size` skips as it does `a:`.
            let length = self.read_size(b'"').filter(|length| *length > 0)?;
            self.input_offset += length;
            if self.peek()? != *b"\":" {
                return None;
            }
        }
        let count = self.read_size(b'{').filter(|_| depth <= MAX_DEPTH)?;
        let input_start = self.input_offset;
        let output_start = self.output_offset;
        let starts_as_list = !is_object && (count == 0 || self.peek()? == *b"i:0;");
        if starts_as_list {
            if self.decode_list(count, depth)? {
                return self.close_container(count, b']');
            }
            self.remaining_reread_bytes = self.remaining_reread_bytes.checked_sub(self.input_offset - input_start)?;
            self.input_offset = input_start;
            self.output_offset = output_start;
        }
        let first_hash_index = self.hashes.len();
        let mut bloom_filter = 0u64;
        self.write_bytes(b"{")?;
        for _ in 0..count {
            let hash = self.decode_member_name(is_object)?;
            let bit = 1 << (hash >> 58);
            if bloom_filter & bit != 0
                && count <= MAX_LINEAR_SEARCH_COUNT
                && self.hashes[first_hash_index..].contains(&hash)
            {
                return None;
            }
            bloom_filter |= bit;
            self.hashes.push(hash);
            self.write_bytes(b":")?;
            self.decode_value(depth)?;
            self.write_bytes(b",")?;
        }
        // A key that is the string "0" can start a list too.
        let may_be_list = !starts_as_list && self.output[output_start..].starts_with(b"{\"0\"");
        if may_be_list || (count > MAX_LINEAR_SEARCH_COUNT && has_duplicates(&mut self.hashes[first_hash_index..])) {
            return None;
        }
        self.hashes.truncate(first_hash_index);
        self.close_container(count, b'}')
    }

    /// Returns false at an integer key that differs from the element's index.
    #[inline(always)]
    fn decode_list(&mut self, count: usize, depth: usize) -> Option<bool> {
        self.write_bytes(b"[")?;
        for index in 0..count {
            if self.peek()? != *b"i:" {
                return None;
            }
            if self.skip_index(index).is_none() {
                return Some(false);
            }
            self.decode_value(depth)?;
            self.write_bytes(b",")?;
        }
        Some(true)
    }

    #[inline(always)]
    fn close_container(&mut self, count: usize, bracket: u8) -> Option<()> {
        // Overwrites the trailing comma.
        self.output_offset -= usize::from(count > 0);
        self.write_bytes(&[bracket])?;
        self.skip_literal(b"}")
    }
}

#[inline(always)]
fn mix_hash(hash: u64, word: u64) -> u64 {
    (hash.rotate_left(23) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

fn has_duplicates(hashes: &mut [u64]) -> bool {
    hashes.sort_unstable();
    hashes.windows(2).any(|pair| pair[0] == pair[1])
}
