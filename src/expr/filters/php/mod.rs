//! The `php` filter: converts PHP's `serialize()` format to JSON. Invalid input is an error, never a partial result or
//! null.

mod decode;
mod fast_path;
mod names;
mod reader;
mod repair;
#[cfg(test)]
mod tests;

use decode::{BinaryPolicy, Options};
use reader::LengthMode;

use super::charset::Charset;
use super::definition::{Arguments, Filter, FilterResult, PreparedFilter, parse_bool, parse_choice, wrap_closure};
use crate::expr::counters::FilterCounter;
use crate::record::{Value, ValueRef, ValueType, json};

pub const FILTERS: &[Filter] = &[Filter::new_prepared("php", |arguments| prepare_php(arguments, None))
    .with_parameters(&["charset", "plain", "repair", "binary", "class"], 0)
    .with_raw_input(prepare_for_raw_column)];

/// `None` if `charset` is not supported; the column is then read as UTF-8.
fn prepare_for_raw_column(arguments: &Arguments<'_>, charset: &str) -> Option<PreparedFilter> {
    prepare_php(arguments, Some(Charset::from_name(charset).ok()?)).ok()
}

struct PhpFilter {
    options: Options,
    /// The input is the column's raw bytes, as PHP wrote them, even if its type is `Text`.
    is_raw_input: bool,
    keeps_plain_text: bool,
    repairs_lengths: bool,
}

fn prepare_php(
    [charset, plain, repair, binary, class]: &Arguments<'_>,
    column_charset: Option<Charset>,
) -> Result<PreparedFilter, String> {
    let binary_policies =
        [("fail", BinaryPolicy::Fail), ("base64", BinaryPolicy::Base64), ("latin1", BinaryPolicy::Latin1)];
    let options = Options {
        charset: match charset.value_type {
            ValueType::Missing => column_charset.unwrap_or(Charset::UTF8),
            _ => Charset::from_name(charset.as_value_ref().as_str()?)?,
        },
        binary: parse_choice("binary", binary.as_value_ref(), &binary_policies)?,
        class_member: match class.value_type {
            ValueType::Missing => None,
            ValueType::Text if class.bytes.len() <= 64 => Some(class.as_value_ref().as_str()?.to_owned()),
            _ => return Err("`class` must be a member name of at most 64 bytes, as in `class='__class'`".to_owned()),
        },
    };
    let keeps_plain_text = parse_bool("plain", plain.as_value_ref())?;
    let repairs_lengths = parse_bool("repair", repair.as_value_ref())?;
    let filter = PhpFilter { options, is_raw_input: column_charset.is_some(), keeps_plain_text, repairs_lengths };
    wrap_closure(move |value, _| filter.apply(value))
}

impl PhpFilter {
    fn apply<'a>(&self, value: Value<'a>) -> FilterResult<'a> {
        let charset = self.options.charset;
        match value.value_type {
            ValueType::Text if !self.is_raw_input && charset != Charset::UTF8 => {
                let original_bytes = charset.encode(value.as_value_ref().as_str()?);
                self.decode(&original_bytes.ok_or("the text contains a character that `charset` cannot encode")?)
            }
            ValueType::Text | ValueType::Binary => self.decode(&value.bytes),
            // The second `php` in `php | php(plain=true)`, for a column in which only some rows are serialized twice.
            _ if self.keeps_plain_text => json::build_value(|output| value.as_value_ref().write_json(output)),
            _ => Err("the value is not text".to_owned()),
        }
    }

    #[inline]
    fn decode<'a>(&self, input: &[u8]) -> FilterResult<'a> {
        if self.options.class_member.is_none()
            && let Some(document) = fast_path::decode_to_json(input, self.options.charset)
        {
            return Ok(Value::new_owned(ValueType::Json, document));
        }
        self.decode_slow_path(input)
    }

    #[inline(never)]
    fn decode_slow_path<'a>(&self, input: &[u8]) -> FilterResult<'a> {
        let try_decode = |length_mode| decode::decode_to_json(input, &self.options, length_mode);
        let error = match try_decode(LengthMode::Exact) {
            Ok(document) => return Ok(Value::new_owned(ValueType::Json, document)),
            Err(error) => error,
        };
        if !repair::looks_serialized(input) {
            if !self.keeps_plain_text {
                return Err(format!(
                    "the value is not serialized (error at byte {}); set `plain=true` to keep plain text",
                    error.offset
                ));
            }
            let text = self.options.decode_string(input).ok_or(decode::INVALID_ENCODING_ERROR)?;
            FilterCounter::PhpPlain.increment();
            return json::build_value(|output| ValueRef::from_text(&text).write_json(output));
        }
        if self.repairs_lengths
            && let Ok(document) = try_decode(LengthMode::Verified).or_else(|_| try_decode(LengthMode::Ignored))
        {
            FilterCounter::PhpRepaired.increment();
            return Ok(Value::new_owned(ValueType::Json, document));
        }
        let suggests_options = error.message == reader::LENGTH_MISMATCH_ERROR && !self.repairs_lengths;
        let hint = if suggests_options { "; see the options `charset` and `repair`" } else { "" };
        Err(format!("at byte {}, {}{hint}", error.offset, error.message))
    }
}
