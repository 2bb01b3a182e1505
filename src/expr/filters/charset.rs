//! Converts text to and from MySQL's character sets, which are identified by their MySQL names.

use std::borrow::Cow;

use encoding_rs::*;

use crate::error::suggest_name;

/// All are ASCII-compatible, so the delimiters of a serialized value can be parsed before its strings are decoded.
static ENCODINGS: &[(&[&str], &Encoding)] = &[
    (&["utf8mb4", "utf8mb3", "utf8", "utf-8", "ascii"], UTF_8),
    (&["latin1", "cp1252"], WINDOWS_1252),
    (&["latin2"], ISO_8859_2),
    (&["latin5"], WINDOWS_1254),
    (&["latin7"], ISO_8859_13),
    (&["greek"], ISO_8859_7),
    (&["hebrew"], ISO_8859_8),
    (&["tis620"], WINDOWS_874),
    (&["cp1250"], WINDOWS_1250),
    (&["cp1251"], WINDOWS_1251),
    (&["cp1256"], WINDOWS_1256),
    (&["cp1257"], WINDOWS_1257),
    (&["cp866"], IBM866),
    (&["koi8r"], KOI8_R),
    (&["koi8u"], KOI8_U),
    (&["macroman"], MACINTOSH),
    (&["sjis", "cp932"], SHIFT_JIS),
    (&["ujis", "eucjpms"], EUC_JP),
    (&["euckr"], EUC_KR),
    (&["gbk", "gb2312"], GBK),
    (&["gb18030"], GB18030),
    (&["big5"], BIG5),
];

/// The bytes that the WHATWG tables of encoding_rs and MySQL's tables map to different characters, as pairs that are
/// indexed by `WHATWG_INDEX` and `MYSQL_INDEX`.
static MAPPING_DIFFERENCES: &[(&Encoding, &[[char; 2]])] = &[
    (ISO_8859_7, &[['\u{2018}', '\u{2bd}'], ['\u{2019}', '\u{2bc}']]),
    (ISO_8859_8, &[['\u{af}', '\u{203e}']]),
    (IBM866, &[['\u{2116}', '\u{207f}'], ['\u{a4}', '\u{b2}']]),
    (KOI8_U, &[['\u{2219}', '\u{2022}'], ['\u{45e}', '\u{255d}'], ['\u{40e}', '\u{256c}']]),
];

const WHATWG_INDEX: usize = 0;
const MYSQL_INDEX: usize = 1;

#[derive(Clone, Copy, PartialEq)]
pub struct Charset(&'static Encoding);

impl Charset {
    pub const UTF8: Self = Self(UTF_8);
    pub const LATIN1: Self = Self(WINDOWS_1252);

    pub fn from_name(name: &str) -> Result<Self, String> {
        let entry =
            ENCODINGS.iter().find(|(names, _)| names.iter().any(|candidate| candidate.eq_ignore_ascii_case(name)));
        entry.map(|(_, encoding)| Self(encoding)).ok_or_else(|| {
            let names = ENCODINGS.iter().flat_map(|(names, _)| names.iter().copied());
            format!("unknown character set `{name}`{}", suggest_name(name, names))
        })
    }

    /// `bytes` as a string, if they need no conversion.
    pub fn as_str(self, bytes: &[u8]) -> Option<&str> {
        if self == Self::UTF8 || bytes.is_ascii() { str::from_utf8(bytes).ok() } else { None }
    }

    /// Converts a whole JSON document. `None` for a multi-byte character set other than UTF-8, because one byte of a
    /// character may have been escaped.
    #[inline]
    pub fn json_to_utf8(self, json: &[u8]) -> Option<Vec<u8>> {
        if json.is_ascii() {
            return Some(json.to_vec());
        }
        if self != Self::UTF8 && !self.0.is_single_byte() {
            return None;
        }
        Some(self.decode(json)?.into_owned().into_bytes())
    }

    pub fn decode(self, bytes: &[u8]) -> Option<Cow<'_, str>> {
        let text = self.0.decode_without_bom_handling_and_without_replacement(bytes)?;
        Some(self.remap_characters(&text, WHATWG_INDEX, MYSQL_INDEX).map_or(text, Cow::Owned))
    }

    pub fn encode(self, text: &str) -> Option<Vec<u8>> {
        let remapped = self.remap_characters(text, MYSQL_INDEX, WHATWG_INDEX);
        let (bytes, _, has_unmappable) = self.0.encode(remapped.as_deref().unwrap_or(text));
        (!has_unmappable).then(|| bytes.into_owned())
    }

    fn remap_characters(self, text: &str, from_index: usize, to_index: usize) -> Option<String> {
        let (_, pairs) = MAPPING_DIFFERENCES.iter().find(|(encoding, _)| *encoding == self.0)?;
        let remap = |character| {
            pairs.iter().find(|pair| pair[from_index] == character).map_or(character, |pair| pair[to_index])
        };
        Some(text.chars().map(remap).collect())
    }
}
