//! Decodes a serialized value to JSON in one pass, without building a tree.
//!
//! An array is written on the assumption that its first key determines whether it is a list or a map, and that no key
//! is duplicated; otherwise it is rewritten at its end. A reference is resolved by decoding its target again.

use std::borrow::Cow;
use std::cell::RefCell;
use std::hash::BuildHasher;

use base64::prelude::{BASE64_STANDARD, Engine};
use hashbrown::DefaultHashBuilder;

use super::names;
use super::reader::{LengthMode, ParseError, Reader, Result, StringToken};
use crate::expr::filters::charset::Charset;
use crate::record::json;

pub const MAX_DEPTH: usize = 128;
/// Limits the input, and separately the bytes that references expand to. Every input and output offset fits a `u32`.
const MAX_INPUT_BYTES: usize = 64 << 20;
/// References can double the output at each level. They may expand to at most this multiple of the input size.
const MAX_EXPANSION_FACTOR: usize = 100;

pub const INVALID_ENCODING_ERROR: &str =
    "a string is invalid in its character set; see the options `charset` and `binary`";

pub struct Options {
    pub charset: Charset,
    pub binary: BinaryPolicy,
    /// The name of the JSON member that receives an object's class name.
    pub class_member: Option<String>,
}

/// How a string that is invalid in the character set is handled.
#[derive(Clone, Copy)]
pub enum BinaryPolicy {
    Fail,
    Base64,
    Latin1,
}

impl Options {
    pub fn decode_string<'a>(&self, bytes: &'a [u8]) -> Option<Cow<'a, str>> {
        self.charset.decode(bytes).or_else(|| match self.binary {
            BinaryPolicy::Fail => None,
            BinaryPolicy::Base64 => Some(BASE64_STANDARD.encode(bytes).into()),
            BinaryPolicy::Latin1 => Charset::LATIN1.decode(bytes),
        })
    }
}

/// Reused between values: for a small value, allocation would cost more than decoding.
#[derive(Default)]
struct Buffers {
    /// Every value that has been decoded, indexed by its reference number minus 1.
    targets: Vec<ReferenceTarget>,
    /// The members of every unfinished array and object.
    entries: Vec<MemberEntry>,
    hasher: DefaultHashBuilder,
}

#[derive(Clone, Copy)]
struct ReferenceTarget {
    start: u32,
    is_unfinished: bool,
}

#[derive(Clone, Copy)]
struct MemberEntry {
    /// The offset of the key in the input.
    key_offset: u32,
    /// The range of the value in the output.
    value_start: u32,
    value_end: u32,
    name_hash: u32,
}

thread_local! {
    static BUFFERS: RefCell<Buffers> = RefCell::default();
}

pub fn decode_to_json(input: &[u8], options: &Options, length_mode: LengthMode) -> Result<Vec<u8>> {
    if input.len() > MAX_INPUT_BYTES {
        return Err(ParseError { offset: MAX_INPUT_BYTES, message: "the value exceeds 64 MiB" });
    }
    BUFFERS.with_borrow_mut(|buffers| {
        let mut decoder = Decoder {
            reader: Reader { input, text: options.charset.as_str(input), offset: 0, length_mode },
            options,
            buffers,
            output: Vec::with_capacity(input.len() + 2),
            remaining_expansion_bytes: input.len().saturating_mul(MAX_EXPANSION_FACTOR).min(MAX_INPUT_BYTES),
            is_in_reference: false,
            max_reference_number: usize::MAX,
            first_reference_offset: None,
            has_duplicate_key: false,
        };
        let document = decoder.decode_document().map(|()| decoder.output);
        buffers.targets.clear();
        buffers.entries.clear();
        if input.len() > 1 << 20 {
            *buffers = Buffers::default();
        }
        document
    })
}

struct Decoder<'a> {
    reader: Reader<'a>,
    options: &'a Options,
    buffers: &'a mut Buffers,
    output: Vec<u8>,
    /// The number of input bytes that references may still decode again.
    remaining_expansion_bytes: usize,
    /// True inside the target of a reference, whose values are already numbered.
    is_in_reference: bool,
    /// The highest valid reference number. A `C` payload may contain numbered values, and only its class can count
    /// them.
    max_reference_number: usize,
    first_reference_offset: Option<usize>,
    has_duplicate_key: bool,
}

impl Decoder<'_> {
    fn decode_document(&mut self) -> Result<()> {
        self.decode_value(0)?;
        if !self.reader.remaining().trim_ascii_start().is_empty() {
            return Err(self.reader.create_error("unexpected data after the end of the value"));
        }
        match self.first_reference_offset {
            // PHP never writes this combination, and its result in PHP depends on the array implementation.
            Some(offset) if self.has_duplicate_key => {
                Err(ParseError { offset, message: "references cannot be combined with duplicate keys" })
            }
            _ => Ok(()),
        }
    }

    fn decode_value(&mut self, depth: usize) -> Result<()> {
        let start = self.reader.offset;
        let tag = self.reader.read_tag()?;
        if !self.is_in_reference && !matches!(tag, b'r' | b'R') {
            self.buffers
                .targets
                .push(ReferenceTarget { start: start as u32, is_unfinished: matches!(tag, b'a' | b'O') });
        }
        match tag {
            b's' => self.reader.read_string().and_then(|string| self.write_token(&string, start))?,
            b'i' => self.output.extend_from_slice(self.reader.read_integer()?.bytes()),
            b'a' | b'O' => self.decode_container(tag, start, depth + 1)?,
            b'b' if self.reader.skip_literal(b"1;") => self.output.extend_from_slice(b"true"),
            b'b' if self.reader.skip_literal(b"0;") => self.output.extend_from_slice(b"false"),
            b'b' => return Err(self.reader.create_error("a boolean must be `0;` or `1;`")),
            b'N' => self.output.extend_from_slice(b"null"),
            b'd' => self.decode_float()?,
            b'S' => self.reader.read_escaped_string().and_then(|string| self.write_token(&string, start))?,
            b'E' => self.decode_enum_case(start)?,
            b'C' => self.decode_custom_object(start)?,
            _ => self.decode_reference(tag, start, depth)?,
        }
        Ok(())
    }

    #[inline]
    fn decode_token<'p>(&self, token: &'p StringToken<'_>, offset: usize) -> Result<Cow<'p, str>> {
        match token {
            StringToken::Text(text) => Ok(Cow::Borrowed(text)),
            StringToken::Bytes(bytes) => {
                self.options.decode_string(bytes).ok_or(ParseError { offset, message: INVALID_ENCODING_ERROR })
            }
        }
    }

    #[inline]
    fn write_token(&mut self, token: &StringToken<'_>, offset: usize) -> Result<()> {
        json::write_string(&self.decode_token(token, offset)?, &mut self.output);
        Ok(())
    }

    fn decode_float(&mut self) -> Result<()> {
        let mut buffer = zmij::Buffer::new();
        let text = match self.reader.read_float()? {
            f64::INFINITY => "\"INF\"",
            f64::NEG_INFINITY => "\"-INF\"",
            number if number.is_nan() => "\"NAN\"",
            number => buffer.format_finite(number),
        };
        self.output.extend_from_slice(text.as_bytes());
        Ok(())
    }

    fn decode_enum_case(&mut self, offset: usize) -> Result<()> {
        let name = self.reader.read_string()?;
        let name = self.decode_token(&name, offset)?;
        let (_, case) =
            name.split_once(':').ok_or(ParseError { offset, message: "an enum must have the form `Class:Case`" })?;
        json::write_string(case, &mut self.output);
        Ok(())
    }

    fn decode_custom_object(&mut self, offset: usize) -> Result<()> {
        let class = self.reader.read_class_name()?;
        let payload = self.reader.read_payload()?;
        // Every numbered value ends in one of these bytes.
        if memchr::memchr2(b';', b'}', payload.bytes()).is_some() {
            self.max_reference_number = self.max_reference_number.min(self.buffers.targets.len());
        }
        self.output.extend_from_slice(b"{\"class\":");
        self.write_token(&class, offset)?;
        self.output.extend_from_slice(b",\"data\":");
        self.write_token(&payload, offset)?;
        self.output.push(b'}');
        Ok(())
    }

    fn decode_reference(&mut self, tag: u8, offset: usize, depth: usize) -> Result<()> {
        let create_error = |message| ParseError { offset, message };
        let number = self.reader.read_size(b";")?;
        if number > self.max_reference_number {
            return Err(create_error("cannot resolve a reference past a `C` object, whose value count is unknown"));
        }
        let target = number.checked_sub(1).and_then(|index| self.buffers.targets.get(index).copied());
        let target = target.ok_or(create_error("a reference points to no earlier value"))?;
        let start = target.start as usize;
        if target.is_unfinished {
            return Err(create_error("a reference forms a cycle"));
        }
        if tag == b'r' && !matches!(self.reader.input[start], b'O' | b'C' | b'E') {
            return Err(create_error("the target of an `r` reference is not an object"));
        }
        if tag == b'r' && !self.is_in_reference {
            self.buffers.targets.push(target);
        }
        self.first_reference_offset.get_or_insert(offset);

        let resume_offset = self.reader.offset;
        let was_in_reference = self.is_in_reference;
        self.reader.offset = start;
        self.is_in_reference = true;
        self.decode_value(depth)?;
        let remaining_bytes = self.remaining_expansion_bytes.checked_sub(self.reader.offset - start);
        self.remaining_expansion_bytes =
            remaining_bytes.ok_or(create_error("references expand to more than 100 times the input size or 64 MiB"))?;
        self.reader.offset = resume_offset;
        self.is_in_reference = was_in_reference;
        Ok(())
    }

    fn decode_container(&mut self, tag: u8, offset: usize, depth: usize) -> Result<()> {
        if depth > MAX_DEPTH {
            return Err(ParseError { offset, message: "the value is nested more than 128 levels deep" });
        }
        let target_index = self.buffers.targets.len() - 1;
        let first_entry = self.buffers.entries.len();
        let bracket_offset = self.output.len();
        let is_object = tag == b'O';
        let class_member = self.options.class_member.as_deref().filter(|_| is_object);
        self.output.push(b'{');
        if is_object {
            let class = self.reader.read_class_name()?;
            if let Some(member) = class_member {
                self.write_member_name(member);
                self.write_token(&class, offset)?;
                self.output.push(b',');
            }
        }
        let body_start = self.output.len();
        let mut is_list = !is_object;
        let mut needs_rewriting = false;
        for index in 0..self.reader.read_size(b":{")? {
            let key_offset = self.reader.offset;
            let key = self.reader.read_key()?;
            if is_list && !names::is_index(key.bytes(), index) {
                is_list = false;
                needs_rewriting = index > 0;
            }
            let mut name_hash = 0;
            if !is_list {
                let key = self.decode_token(&key, key_offset)?;
                let name = if is_object { names::unmangle_property(&key).1 } else { &key };
                needs_rewriting |= class_member == Some(name);
                name_hash = self.buffers.hasher.hash_one(name) as u32;
                self.write_member_name(name);
            }
            let value_start = self.output.len() as u32;
            self.decode_value(depth)?;
            self.buffers.entries.push(MemberEntry {
                key_offset: key_offset as u32,
                value_start,
                value_end: self.output.len() as u32,
                name_hash,
            });
            self.output.push(b',');
        }
        self.reader.expect_literal(b"}", "found more elements than the declared count")?;

        if needs_rewriting || (!is_list && may_have_duplicates(&self.buffers.entries[first_entry..])) {
            is_list = self.rewrite_members(is_object, first_entry, body_start, offset)?;
        }
        self.output.pop_if(|last| *last == b',');
        self.output.push(if is_list { b']' } else { b'}' });
        if is_list {
            self.output[bracket_offset] = b'[';
        }
        self.buffers.entries.truncate(first_entry);
        if !self.is_in_reference {
            self.buffers.targets[target_index].is_unfinished = false;
        }
        Ok(())
    }

    #[inline]
    fn write_member_name(&mut self, name: &str) {
        json::write_string(name, &mut self.output);
        self.output.push(b':');
    }

    /// Rewrites the members from `first_entry` on, starting at the output offset `body_start`. Returns whether they
    /// form a list.
    #[cold]
    fn rewrite_members(
        &mut self,
        is_object: bool,
        first_entry: usize,
        body_start: usize,
        offset: usize,
    ) -> Result<bool> {
        let read_member = |entry: &MemberEntry| {
            let key = Reader { offset: entry.key_offset as usize, ..self.reader }.read_key()?;
            Ok((key, entry.value_start as usize - body_start..entry.value_end as usize - body_start))
        };
        let all_members = self.buffers.entries[first_entry..].iter().map(read_member).collect::<Result<Vec<_>>>()?;
        let members = names::deduplicate_members(&all_members, StringToken::bytes);
        self.has_duplicate_key |= members.len() < all_members.len();
        let is_list = !is_object && (0..).zip(&members).all(|(index, (key, _))| names::is_index(key.bytes(), index));

        let keys = members
            .iter()
            .map(|(key, _)| self.decode_token(key, offset).map(Cow::into_owned))
            .collect::<Result<Vec<_>>>()?;
        let names = if is_object { names::resolve_property_names(&keys) } else { keys };
        if !names::are_distinct(names.iter().chain(self.options.class_member.iter().filter(|_| is_object))) {
            return Err(ParseError { offset, message: "two members would have the same name" });
        }
        let values = self.output.split_off(body_start);
        for (name, (_, value)) in names.iter().zip(members) {
            if !is_list {
                self.write_member_name(name);
            }
            self.output.extend_from_slice(&values[value]);
            self.output.push(b',');
        }
        Ok(is_list)
    }
}

/// Compares hashes only, so false positives are possible and false negatives are not.
fn may_have_duplicates(entries: &[MemberEntry]) -> bool {
    if entries.len() <= 24 {
        return (1..entries.len())
            .any(|index| entries[..index].iter().any(|other| other.name_hash == entries[index].name_hash));
    }
    let mut hashes: Vec<u32> = entries.iter().map(|entry| entry.name_hash).collect();
    hashes.sort_unstable();
    hashes.windows(2).any(|pair| pair[0] == pair[1])
}
