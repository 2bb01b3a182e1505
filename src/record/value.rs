//! A value as a type tag and bytes.
//!
//! Every type except binary is stored as text in MySQL's format. All targets consume text, and avoiding conversions
//! means that no digit is lost. Lists and maps are JSON text.

use std::borrow::Cow;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::json_string::write_string;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ValueType {
    /// An undefined member. It is written as NULL.
    #[default]
    Missing,
    Null,
    /// `true` or `false`.
    Bool,
    Integer,
    Decimal,
    /// The shortest text that parses to the same `f32`.
    Float,
    Double,
    Text,
    Binary,
    Date,
    DateTime,
    /// A `DateTime` in UTC.
    Timestamp,
    Time,
    Json,
}

impl ValueType {
    pub fn is_null(self) -> bool {
        matches!(self, Self::Missing | Self::Null)
    }

    pub fn is_number(self) -> bool {
        matches!(self, Self::Integer | Self::Decimal | Self::Float | Self::Double)
    }

    pub fn is_temporal(self) -> bool {
        matches!(self, Self::Date | Self::DateTime | Self::Timestamp | Self::Time)
    }
}

/// A borrowed value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ValueRef<'a> {
    pub value_type: ValueType,
    pub bytes: &'a [u8],
}

/// A borrowed or owned value.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Value<'a> {
    pub value_type: ValueType,
    pub bytes: Cow<'a, [u8]>,
}

impl<'a> ValueRef<'a> {
    pub const NULL: Self = Self { value_type: ValueType::Null, bytes: b"" };

    pub fn new(value_type: ValueType, bytes: &'a [u8]) -> Self {
        Self { value_type, bytes }
    }

    pub fn from_text(text: &'a str) -> Self {
        Self::new(ValueType::Text, text.as_bytes())
    }

    pub fn as_str(self) -> Result<&'a str, String> {
        str::from_utf8(self.bytes).map_err(|error| format!("not valid UTF-8 at byte {}", error.valid_up_to()))
    }

    pub fn parse<T: std::str::FromStr>(self) -> Option<T> {
        self.as_str().ok()?.parse().ok()
    }

    /// The text for string interpolation: the JSON form without quotes, or an empty string for NULL.
    pub fn to_text(self) -> Result<Cow<'a, str>, String> {
        Ok(match self.value_type {
            ValueType::Binary => BASE64_STANDARD.encode(self.bytes).into(),
            ValueType::DateTime => self.as_str()?.replace(' ', "T").into(),
            ValueType::Timestamp => (self.as_str()?.replace(' ', "T") + "Z").into(),
            _ => self.as_str()?.into(),
        })
    }

    pub fn write_json(self, output: &mut Vec<u8>) -> Result<(), String> {
        match self.value_type {
            ValueType::Missing | ValueType::Null => output.extend_from_slice(b"null"),
            ValueType::Bool
            | ValueType::Integer
            | ValueType::Decimal
            | ValueType::Float
            | ValueType::Double
            | ValueType::Json => {
                output.extend_from_slice(self.bytes);
            }
            ValueType::Date | ValueType::DateTime | ValueType::Timestamp | ValueType::Time => {
                output.push(b'"');
                output.extend(self.bytes.iter().map(|&byte| if byte == b' ' { b'T' } else { byte }));
                output.extend_from_slice(if self.value_type == ValueType::Timestamp { b"Z\"" } else { b"\"" });
            }
            ValueType::Text => write_string(self.as_str()?, output),
            ValueType::Binary => write_string(&self.to_text()?, output),
        }
        Ok(())
    }
}

impl<'a> Value<'a> {
    pub const MISSING: Self = Self { value_type: ValueType::Missing, bytes: Cow::Borrowed(b"") };
    pub const NULL: Self = Self { value_type: ValueType::Null, bytes: Cow::Borrowed(b"") };

    pub fn new_owned(value_type: ValueType, bytes: impl Into<Vec<u8>>) -> Self {
        Self { value_type, bytes: Cow::Owned(bytes.into()) }
    }

    pub fn from_text(text: impl Into<String>) -> Self {
        Self::new_owned(ValueType::Text, text.into())
    }

    pub fn from_bool(value: bool) -> Self {
        ValueRef::new(ValueType::Bool, if value { b"true" } else { b"false" }).into()
    }

    pub fn from_integer(number: impl itoa::Integer) -> Self {
        Self::new_owned(ValueType::Integer, itoa::Buffer::new().format(number))
    }

    pub fn from_double(number: f64) -> Result<Self, String> {
        if !number.is_finite() {
            return Err(format!("{number} is not a finite number"));
        }
        Ok(Self::new_owned(ValueType::Double, zmij::Buffer::new().format_finite(number)))
    }

    pub fn as_value_ref(&self) -> ValueRef<'_> {
        ValueRef::new(self.value_type, &self.bytes)
    }

    pub fn into_owned(self) -> Value<'static> {
        Value::new_owned(self.value_type, self.bytes)
    }

    /// Applies `select`, which returns a part of its argument. The part is copied only if this value is owned.
    pub fn select_part(
        self,
        select: impl for<'b> FnOnce(ValueRef<'b>) -> Result<Value<'b>, String>,
    ) -> Result<Self, String> {
        match self.bytes {
            Cow::Borrowed(bytes) => select(ValueRef::new(self.value_type, bytes)),
            Cow::Owned(_) => select(self.as_value_ref()).map(Value::into_owned),
        }
    }
}

impl<'a> From<ValueRef<'a>> for Value<'a> {
    fn from(cell: ValueRef<'a>) -> Self {
        Self { value_type: cell.value_type, bytes: Cow::Borrowed(cell.bytes) }
    }
}
