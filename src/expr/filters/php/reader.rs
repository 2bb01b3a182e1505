//! Tokenizes PHP's `serialize()` format. Every declared length and count is checked against the input before use.

use std::borrow::Cow;

use super::repair;

pub const LENGTH_MISMATCH_ERROR: &str = "a string does not end at its declared length";
const TRUNCATED_ERROR: &str = "the value is truncated";

#[derive(Debug)]
pub struct ParseError {
    pub offset: usize,
    pub message: &'static str,
}

pub type Result<T> = std::result::Result<T, ParseError>;

/// How the declared length of a string is used.
#[derive(Clone, Copy, PartialEq)]
pub enum LengthMode {
    Exact,
    /// The length is used only if a valid string terminator is at that offset.
    Verified,
    /// The terminator is always searched for, because an incorrect length may point to the end of a later string.
    Ignored,
}

/// A string or a key.
pub enum StringToken<'a> {
    Text(&'a str),
    /// In the character set of the input, and not yet validated.
    Bytes(Cow<'a, [u8]>),
}

impl StringToken<'_> {
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Text(text) => text.as_bytes(),
            Self::Bytes(bytes) => bytes,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Reader<'a> {
    pub input: &'a [u8],
    /// `input` as a string, if all of it is valid UTF-8, so that individual strings need no validation.
    pub text: Option<&'a str>,
    pub offset: usize,
    pub length_mode: LengthMode,
}

impl<'a> Reader<'a> {
    #[cold]
    pub fn create_error(&self, message: &'static str) -> ParseError {
        let offset = self.offset.min(self.input.len());
        ParseError { offset, message: if offset == self.input.len() { TRUNCATED_ERROR } else { message } }
    }

    pub fn remaining(&self) -> &'a [u8] {
        self.input.get(self.offset..).unwrap_or_default()
    }

    #[inline]
    pub fn skip_literal<const N: usize>(&mut self, token: &[u8; N]) -> bool {
        let is_match = self.remaining().first_chunk() == Some(token);
        self.offset += if is_match { N } else { 0 };
        is_match
    }

    #[inline]
    pub fn expect_literal<const N: usize>(&mut self, token: &[u8; N], message: &'static str) -> Result<()> {
        if self.skip_literal(token) {
            return Ok(());
        }
        self.offset += self.remaining().iter().zip(token).take_while(|(actual, expected)| actual == expected).count();
        Err(self.create_error(message))
    }

    /// Reads a type letter and the `:` after it, or all of `N;`.
    #[inline]
    pub fn read_tag(&mut self) -> Result<u8> {
        match *self.remaining() {
            [tag @ b'N', b';', ..]
            | [tag @ (b'b' | b'i' | b'd' | b's' | b'S' | b'a' | b'O' | b'C' | b'E' | b'r' | b'R'), b':', ..] => {
                self.offset += 2;
                Ok(tag)
            }
            [b'}', ..] => Err(self.create_error("found fewer elements than the declared count")),
            [_] => Err(ParseError { offset: self.input.len(), message: TRUNCATED_ERROR }),
            _ => Err(self.create_error("expected a type tag such as `s:` or `i:`")),
        }
    }

    /// Reads a length, a count or a reference number, and then `terminator`.
    #[inline]
    pub fn read_size<const N: usize>(&mut self, terminator: &[u8; N]) -> Result<usize> {
        self.skip_literal(b"+");
        let start = self.offset;
        let mut size = 0usize;
        while let Some(digit @ b'0'..=b'9') = self.input.get(self.offset) {
            size = size.saturating_mul(10).saturating_add(usize::from(digit - b'0'));
            self.offset += 1;
        }
        if self.offset == start {
            return Err(self.create_error("expected a number"));
        }
        self.expect_literal(terminator, "unexpected character after a number")?;
        Ok(size)
    }

    /// Returns the integer in JSON syntax. Every digit is preserved, although PHP is limited to 64 bits.
    #[inline]
    pub fn read_integer(&mut self) -> Result<StringToken<'a>> {
        let sign_offset = self.offset;
        let is_negative = self.skip_literal(b"-");
        if !is_negative {
            self.skip_literal(b"+");
        }
        let mut start = self.offset;
        self.offset += self.remaining().iter().take_while(|byte| byte.is_ascii_digit()).count();
        let end = self.offset;
        if start == end {
            return Err(self.create_error("expected an integer"));
        }
        self.expect_literal(b";", "expected `;` after the integer")?;
        while start + 1 < end && self.input[start] == b'0' {
            start += 1;
        }
        Ok(match is_negative && self.input[start] != b'0' {
            false => self.slice_token(start, end),
            true if start == sign_offset + 1 => self.slice_token(sign_offset, end),
            true => StringToken::Bytes([b"-", &self.input[start..end]].concat().into()),
        })
    }

    pub fn read_float(&mut self) -> Result<f64> {
        let remaining = self.remaining();
        let digits = &remaining[..memchr::memchr(b';', remaining).unwrap_or(remaining.len())];
        // Rust also parses spellings such as `inf`, which PHP does not write.
        let has_php_syntax = matches!(digits, b"INF" | b"-INF" | b"NAN" | [.., b'0'..=b'9' | b'.']);
        let number = str::from_utf8(digits).ok().filter(|_| has_php_syntax).and_then(|digits| digits.parse().ok());
        let number = number.ok_or_else(|| self.create_error("expected a float"))?;
        self.offset += digits.len();
        self.expect_literal(b";", "expected `;` after the float")?;
        Ok(number)
    }

    /// Reads `3:"abc";`.
    #[inline]
    pub fn read_string(&mut self) -> Result<StringToken<'a>> {
        let length = self.read_size(b":\"")?;
        let start = self.offset;
        self.offset = start.saturating_add(length);
        if self.length_mode != LengthMode::Exact {
            self.seek_string_end(start);
        }
        let end = self.offset;
        self.expect_literal(b"\";", LENGTH_MISMATCH_ERROR)?;
        Ok(self.slice_token(start, end))
    }

    #[cold]
    fn seek_string_end(&mut self, start: usize) {
        if self.length_mode == LengthMode::Ignored || !repair::is_end_of_string(self.remaining()) {
            self.offset = repair::find_string_length(&self.input[start..]).map_or(usize::MAX, |length| start + length);
        }
    }

    /// Reads `2:"\41b";`, where the length counts decoded bytes.
    #[cold]
    pub fn read_escaped_string(&mut self) -> Result<StringToken<'a>> {
        let mut bytes = Vec::new();
        for _ in 0..self.read_size(b":\"")? {
            let mut byte = [0];
            match *self.remaining() {
                [b'\\', high, low, ..] if hex::decode_to_slice([high, low], &mut byte).is_ok() => self.offset += 3,
                [b'\\', ..] | [] => return Err(self.create_error("expected two hex digits after `\\`")),
                [unescaped, ..] => {
                    byte = [unescaped];
                    self.offset += 1;
                }
            }
            bytes.extend(byte);
        }
        self.expect_literal(b"\";", LENGTH_MISMATCH_ERROR)?;
        Ok(StringToken::Bytes(bytes.into()))
    }

    /// Reads `3:"Foo":`.
    pub fn read_class_name(&mut self) -> Result<StringToken<'a>> {
        let mut length = self.read_size(b":\"")?;
        if self.length_mode != LengthMode::Exact {
            length = memchr::memchr(b'"', self.remaining()).unwrap_or(length);
        }
        if length == 0 {
            return Err(self.create_error("expected a class name"));
        }
        self.read_bytes(length, b"\":")
    }

    /// Reads `3:{abc}`.
    pub fn read_payload(&mut self) -> Result<StringToken<'a>> {
        let length = self.read_size(b":{")?;
        self.read_bytes(length, b"}")
    }

    /// An integer and its decimal string are the same key, in PHP as in JSON.
    #[inline]
    pub fn read_key(&mut self) -> Result<StringToken<'a>> {
        match self.read_tag()? {
            b's' => self.read_string(),
            b'i' => self.read_integer(),
            b'S' => self.read_escaped_string(),
            _ => Err(ParseError { offset: self.offset - 2, message: "a key must be an integer or a string" }),
        }
    }

    fn read_bytes<const N: usize>(&mut self, length: usize, terminator: &[u8; N]) -> Result<StringToken<'a>> {
        let start = self.offset;
        let end = start.saturating_add(length);
        self.offset = end;
        self.expect_literal(terminator, LENGTH_MISMATCH_ERROR)?;
        Ok(self.slice_token(start, end))
    }

    #[inline]
    fn slice_token(&self, start: usize, end: usize) -> StringToken<'a> {
        match self.text.and_then(|text| text.get(start..end)) {
            Some(text) => StringToken::Text(text),
            None => StringToken::Bytes(self.input[start..end].into()),
        }
    }
}
