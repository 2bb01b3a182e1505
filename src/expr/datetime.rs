//! Parses and formats a date or a date and time. Formatting preserves the number of fractional digits.

use jiff::SignedDuration;
use jiff::civil::DateTime;
use jiff::tz::Offset;

use crate::record::{Value, ValueRef, ValueType};

/// Unvalidated calendar fields, because MySQL also stores zero dates and dates such as February 30.
#[derive(Clone, Copy, Debug, Default)]
pub struct ParsedDateTime {
    pub year: i16,
    pub month: i8,
    pub day: i8,
    /// Hour, minute and second.
    pub time: Option<[i8; 3]>,
    pub nanoseconds: i32,
    /// The number of fractional digits of the seconds.
    pub precision: usize,
    /// Set for a TIMESTAMP, and for text that ends in `Z` or an offset.
    pub offset: Option<Offset>,
}

impl ParsedDateTime {
    pub fn from_value(value: ValueRef<'_>) -> Result<Self, String> {
        let parsed = match value.value_type {
            ValueType::Date | ValueType::DateTime | ValueType::Timestamp | ValueType::Text | ValueType::Binary => {
                Self::parse(value.bytes.trim_ascii())
            }
            _ => None,
        };
        let mut datetime =
            parsed.ok_or("the value is not a date like 2020-05-05 10:00:00; pass its format to `parse_date`")?;
        if value.value_type == ValueType::Timestamp {
            datetime.offset = Some(Offset::UTC);
        }
        Ok(datetime)
    }

    fn parse(text: &[u8]) -> Option<Self> {
        let [y1, y2, y3, y4, b'-', m1, m2, b'-', d1, d2, ref rest @ ..] = *text else { return None };
        let year = i16::from(parse_two_digits(y1, y2)?) * 100 + i16::from(parse_two_digits(y3, y4)?);
        let mut datetime =
            Self { year, month: parse_two_digits(m1, m2)?, day: parse_two_digits(d1, d2)?, ..Self::default() };
        if datetime.month > 12 || datetime.day > 31 {
            return None;
        }
        let [b' ' | b'T' | b't', h1, h2, b':', m1, m2, ref rest @ ..] = *rest else {
            return rest.is_empty().then_some(datetime);
        };
        let (second, mut rest) = match *rest {
            [b':', s1, s2, ref rest @ ..] => (parse_two_digits(s1, s2)?, rest),
            _ => (0, rest),
        };
        datetime.time = Some([parse_two_digits(h1, h2)?, parse_two_digits(m1, m2)?, second]);
        if let [b'.' | b',', fraction @ ..] = rest {
            datetime.precision = fraction.iter().take_while(|byte| byte.is_ascii_digit()).count();
            if !(1..=9).contains(&datetime.precision) {
                return None;
            }
            let number =
                fraction[..datetime.precision].iter().fold(0, |number, digit| number * 10 + i32::from(digit - b'0'));
            datetime.nanoseconds = number * 10i32.pow(9 - datetime.precision as u32);
            rest = &fraction[datetime.precision..];
        }
        if !rest.is_empty() {
            datetime.offset = Some(parse_offset(rest.trim_ascii_start())?);
        }
        Some(datetime)
    }

    /// The precision is the smallest of `min_precision`, 3, 6 and 9 that is at least `min_precision` and loses no
    /// digit.
    pub fn from_civil(civil: DateTime, min_precision: usize) -> Self {
        let nanoseconds = civil.subsec_nanosecond();
        let is_sufficient =
            |precision: &usize| *precision >= min_precision && nanoseconds % 10i32.pow(9 - *precision as u32) == 0;
        Self {
            year: civil.year(),
            month: civil.month(),
            day: civil.day(),
            time: Some([civil.hour(), civil.minute(), civil.second()]),
            nanoseconds,
            precision: [min_precision, 3, 6].into_iter().find(is_sufficient).unwrap_or(9),
            offset: None,
        }
    }

    /// `0000-00-00`, or a date such as `1987-00-00`.
    pub fn is_zero(&self) -> bool {
        self.month == 0 || self.day == 0
    }

    pub fn to_civil(self) -> Result<DateTime, String> {
        let [hour, minute, second] = self.time.unwrap_or_default();
        DateTime::new(self.year, self.month, self.day, hour, minute, second, self.nanoseconds)
            .map_err(|_| "the date or time does not exist in the calendar".to_owned())
    }

    /// A value without an offset is already in UTC.
    pub fn to_utc(self) -> Result<Self, String> {
        let Some(offset) = self.offset.filter(|offset| !offset.is_zero()) else { return Ok(self) };
        let utc = self.to_civil()?.checked_sub(SignedDuration::from_secs(offset.seconds().into()));
        Ok(Self::from_civil(utc.map_err(|_| OUT_OF_RANGE_ERROR)?, self.precision))
    }

    /// The offset is not written: a `Timestamp` must already be in UTC.
    pub fn to_value<'a>(self, value_type: ValueType) -> Result<Value<'a>, String> {
        if self.year < 0 {
            return Err(OUT_OF_RANGE_ERROR.to_owned());
        }
        let mut text = *b"0000-00-00 00:00:00.000000000";
        let [hour, minute, second] = self.time.unwrap_or_default();
        let century = (self.year / 100) as i8;
        let year = (self.year % 100) as i8;
        let fields = [(0, century), (2, year), (5, self.month), (8, self.day), (11, hour), (14, minute), (17, second)];
        for (offset, number) in fields {
            text[offset] += number as u8 / 10;
            text[offset + 1] += number as u8 % 10;
        }
        if self.nanoseconds > 0 {
            let mut buffer = itoa::Buffer::new();
            let digits = buffer.format(self.nanoseconds).as_bytes();
            text[29 - digits.len()..].copy_from_slice(digits);
        }
        let length = match (value_type, self.precision) {
            (ValueType::Date, _) => 10,
            (_, 0) => 19,
            (_, precision) => 20 + precision,
        };
        Ok(Value::new_owned(value_type, &text[..length]))
    }
}

pub const OUT_OF_RANGE_ERROR: &str = "the date is outside the years 0 to 9999";

/// Parses `Z`, `+02`, `+0200` or `+02:00`.
pub fn parse_offset(text: &[u8]) -> Option<Offset> {
    let (sign, hours, minutes) = match *text {
        [b'Z' | b'z'] => return Some(Offset::UTC),
        [sign @ (b'+' | b'-'), h1, h2] => (sign, parse_two_digits(h1, h2)?, 0),
        [sign @ (b'+' | b'-'), h1, h2, m1, m2] | [sign @ (b'+' | b'-'), h1, h2, b':', m1, m2] => {
            (sign, parse_two_digits(h1, h2)?, parse_two_digits(m1, m2).filter(|minutes| *minutes < 60)?)
        }
        _ => return None,
    };
    let seconds = i32::from(hours) * 3600 + i32::from(minutes) * 60;
    Offset::from_seconds(if sign == b'-' { -seconds } else { seconds }).ok()
}

fn parse_two_digits(tens: u8, ones: u8) -> Option<i8> {
    (tens.is_ascii_digit() && ones.is_ascii_digit()).then(|| ((tens - b'0') * 10 + ones - b'0') as i8)
}
