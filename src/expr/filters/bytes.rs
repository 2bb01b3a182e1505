//! Filters that encode and decode base64, hex and compressed data. Text input is read as UTF-8 bytes, and decoded
//! output is binary.

use std::io::{self, Read};

use base64::alphabet;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::bufread::{GzEncoder, MultiGzDecoder, ZlibDecoder, ZlibEncoder};

use super::definition::{Arguments, Filter, FilterResult};
use crate::record::{Value, ValueType};

pub const FILTERS: &[Filter] = &[
    Filter::new("base64", |value, _| Ok(Value::from_text(BASE64_STANDARD.encode(&value.bytes)))),
    Filter::new("from_base64", decode_base64),
    Filter::new("hex", |value, _| Ok(Value::from_text(hex::encode(&value.bytes)))),
    Filter::new("from_hex", decode_hex),
    Filter::new("gzip", |value, _| read_to_value(GzEncoder::new(&*value.bytes, Compression::default()), Vec::new())),
    Filter::new("gunzip", decompress_gzip),
    Filter::new("compress", compress_mysql),
    Filter::new("uncompress", decompress_mysql),
];

/// Limits decompression bombs: deflate can expand its input a thousandfold.
const MAX_DECOMPRESSED_BYTES: u64 = 64 << 20;

const BASE64_OPTIONAL_PADDING: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

fn decode_base64<'a>(text: Value<'a>, _: &Arguments<'a>) -> FilterResult<'a> {
    let normalize_input = || {
        let to_standard_alphabet = |byte: &u8| match byte {
            b'-' => b'+',
            b'_' => b'/',
            other => *other,
        };
        Vec::from_iter(text.bytes.iter().filter(|byte| !byte.is_ascii_whitespace()).map(to_standard_alphabet))
    };
    let bytes =
        BASE64_OPTIONAL_PADDING.decode(&text.bytes).or_else(|_| BASE64_OPTIONAL_PADDING.decode(normalize_input()));
    Ok(Value::new_owned(ValueType::Binary, bytes.map_err(|_| "the text is not base64")?))
}

fn decode_hex<'a>(text: Value<'a>, _: &Arguments<'a>) -> FilterResult<'a> {
    Ok(Value::new_owned(
        ValueType::Binary,
        hex::decode(&text.bytes).map_err(|_| "the text is not pairs of hex digits")?,
    ))
}

fn decompress_gzip<'a>(compressed: Value<'a>, _: &Arguments<'a>) -> FilterResult<'a> {
    if compressed.bytes.starts_with(b"\x1f\x8b") {
        return read_with_limit(MultiGzDecoder::new(&*compressed.bytes));
    }
    decompress_zlib(&compressed.bytes, b"")
}

/// The format of MySQL's `COMPRESS()`: a 4-byte length, then a zlib stream. Empty input produces empty output.
fn compress_mysql<'a>(value: Value<'a>, _: &Arguments<'a>) -> FilterResult<'a> {
    match u32::try_from(value.bytes.len()).map_err(|_| "the value exceeds 4 GiB")? {
        0 => Ok(Value::new_owned(ValueType::Binary, [])),
        length => read_to_value(ZlibEncoder::new(&*value.bytes, Compression::default()), length.to_le_bytes().to_vec()),
    }
}

fn decompress_mysql<'a>(compressed: Value<'a>, _: &Arguments<'a>) -> FilterResult<'a> {
    if compressed.bytes.is_empty() {
        return Ok(Value::new_owned(ValueType::Binary, []));
    }
    let (length, stream) =
        compressed.bytes.split_first_chunk().ok_or("the value is too short for the COMPRESS() format")?;
    // MySQL appends `.` if the last byte is a space, which a CHAR column would trim.
    let value = decompress_zlib(stream, b".")?;
    if value.bytes.len() as u64 != u64::from(u32::from_le_bytes(*length)) {
        return Err("the decompressed length differs from the length in the COMPRESS() header".to_owned());
    }
    Ok(value)
}

fn decompress_zlib<'a>(stream: &[u8], allowed_suffix: &[u8]) -> FilterResult<'a> {
    let mut decoder = ZlibDecoder::new(stream);
    let value = read_with_limit(&mut decoder)?;
    let rest = decoder.into_inner();
    if stream.is_empty() || !(rest.is_empty() || rest == allowed_suffix) {
        return Err("the value is not exactly one compressed stream".to_owned());
    }
    Ok(value)
}

fn read_with_limit<'a>(decoder: impl Read) -> FilterResult<'a> {
    let value = read_to_value(decoder.take(MAX_DECOMPRESSED_BYTES + 1), Vec::new())?;
    if value.bytes.len() as u64 > MAX_DECOMPRESSED_BYTES {
        return Err("the decompressed value exceeds 64 MiB".to_owned());
    }
    Ok(value)
}

fn read_to_value<'a>(mut reader: impl Read, mut output: Vec<u8>) -> FilterResult<'a> {
    reader.read_to_end(&mut output).map_err(|error: io::Error| format!("cannot decompress the value: {error}"))?;
    Ok(Value::new_owned(ValueType::Binary, output))
}
