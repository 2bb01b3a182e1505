//! Decodes the values of the binary protocol. The text protocol would keep only six digits of a FLOAT.

use mysql_async::consts::{ColumnFlags, ColumnType::*};
use mysql_async::{Column, Row, Value};

use crate::record::{Rows, ValueRef, ValueType};

pub fn push_row(row: &Row, kinds: &[ValueType], rows: &mut Rows) {
    for (index, (&kind, column)) in kinds.iter().zip(row.columns_ref()).enumerate() {
        match row.as_ref(index).unwrap_or(&Value::NULL) {
            Value::NULL => rows.push_value(ValueRef::NULL),
            value => rows.push_value_with(kind, |output| write_value(value, kind, column.decimals(), output)),
        }
    }
    rows.end_row();
}

/// Whether `push_row` can read the values of a result's column as `kind`.
pub fn is_of_kind(column: &Column, kind: ValueType) -> bool {
    match column.column_type() {
        MYSQL_TYPE_NULL => true,
        MYSQL_TYPE_TINY | MYSQL_TYPE_SHORT | MYSQL_TYPE_INT24 | MYSQL_TYPE_LONG | MYSQL_TYPE_LONGLONG
        | MYSQL_TYPE_YEAR | MYSQL_TYPE_BIT => kind == ValueType::Integer,
        MYSQL_TYPE_DECIMAL | MYSQL_TYPE_NEWDECIMAL => kind == ValueType::Decimal,
        MYSQL_TYPE_FLOAT => kind == ValueType::Float,
        MYSQL_TYPE_DOUBLE => kind == ValueType::Double,
        MYSQL_TYPE_DATE | MYSQL_TYPE_NEWDATE => kind == ValueType::Date,
        MYSQL_TYPE_DATETIME | MYSQL_TYPE_DATETIME2 | MYSQL_TYPE_TIMESTAMP | MYSQL_TYPE_TIMESTAMP2 => {
            matches!(kind, ValueType::DateTime | ValueType::Timestamp)
        }
        MYSQL_TYPE_TIME | MYSQL_TYPE_TIME2 => kind == ValueType::Time,
        _ => matches!(kind, ValueType::Text | ValueType::Binary | ValueType::Json),
    }
}

pub fn estimate_row_bytes(row: &Row) -> usize {
    (0..row.len())
        .map(|index| if let Some(Value::Bytes(bytes)) = row.as_ref(index) { bytes.len() + 8 } else { 8 })
        .sum()
}

/// An SQL type that can hold every value of a result column.
pub fn to_sql_type(column: &Column) -> String {
    const BINARY_CHARSET_ID: u16 = 63;
    let scale = column.decimals().min(30);
    let precision = column.decimals().min(6);
    match column.column_type() {
        MYSQL_TYPE_LONGLONG if column.flags().contains(ColumnFlags::UNSIGNED_FLAG) => "bigint unsigned".into(),
        MYSQL_TYPE_TINY | MYSQL_TYPE_SHORT | MYSQL_TYPE_INT24 | MYSQL_TYPE_LONG | MYSQL_TYPE_LONGLONG
        | MYSQL_TYPE_YEAR => "bigint".into(),
        MYSQL_TYPE_BIT => "bit(64)".into(),
        MYSQL_TYPE_DECIMAL | MYSQL_TYPE_NEWDECIMAL => format!("decimal(65,{scale})"),
        MYSQL_TYPE_FLOAT => "float".into(),
        MYSQL_TYPE_DOUBLE => "double".into(),
        MYSQL_TYPE_DATE | MYSQL_TYPE_NEWDATE => "date".into(),
        MYSQL_TYPE_DATETIME | MYSQL_TYPE_DATETIME2 => format!("datetime({precision})"),
        MYSQL_TYPE_TIMESTAMP | MYSQL_TYPE_TIMESTAMP2 => format!("timestamp({precision})"),
        MYSQL_TYPE_TIME | MYSQL_TYPE_TIME2 => format!("time({precision})"),
        MYSQL_TYPE_JSON => "json".into(),
        other if other != MYSQL_TYPE_NULL && column.character_set() == BINARY_CHARSET_ID => "longblob".into(),
        _ => "longtext".into(),
    }
}

pub fn to_text(value: Option<Value>) -> String {
    match value {
        Some(Value::Bytes(bytes)) => String::from_utf8_lossy_owned(bytes),
        _ => String::new(),
    }
}

fn write_value(value: &Value, kind: ValueType, precision: u8, output: &mut Vec<u8>) {
    let mut append = |text: &str| output.extend_from_slice(text.as_bytes());
    match *value {
        Value::NULL => {}
        Value::Int(number) => append(itoa::Buffer::new().format(number)),
        Value::UInt(number) => append(itoa::Buffer::new().format(number)),
        Value::Float(number) => append(zmij::Buffer::new().format(number)),
        Value::Double(number) => append(zmij::Buffer::new().format(number)),
        // BIT, which is big-endian.
        Value::Bytes(ref bits) if kind == ValueType::Integer => {
            append(itoa::Buffer::new().format(bits.iter().fold(0u64, |number, &byte| number << 8 | u64::from(byte))));
        }
        Value::Bytes(ref digits) if kind == ValueType::Decimal => output.extend_from_slice(strip_zerofill(digits)),
        Value::Bytes(ref bytes) => output.extend_from_slice(bytes),
        Value::Date(year, month, day, hour, minute, second, micros) => {
            output.extend_from_slice(&format_digits::<4>(year.into()));
            write_pairs([(b'-', month), (b'-', day)], output);
            if kind != ValueType::Date {
                write_pairs([(b' ', hour), (b':', minute), (b':', second)], output);
                write_fraction(micros, precision, output);
            }
        }
        Value::Time(negative, days, hours, minutes, seconds, micros) => {
            let hours = u64::from(days) * 24 + u64::from(hours);
            append(&format!("{}{hours:02}", if negative { "-" } else { "" }));
            write_pairs([(b':', minutes), (b':', seconds)], output);
            write_fraction(micros, precision, output);
        }
    }
}

fn strip_zerofill(mut digits: &[u8]) -> &[u8] {
    while let [b'0', b'0'..=b'9', ..] = digits {
        digits = &digits[1..];
    }
    digits
}

fn write_pairs<const N: usize>(pairs: [(u8, u8); N], output: &mut Vec<u8>) {
    for (separator, number) in pairs {
        let [tens, ones] = format_digits(number.into());
        output.extend_from_slice(&[separator, tens, ones]);
    }
}

fn write_fraction(micros: u32, precision: u8, output: &mut Vec<u8>) {
    // An expression of no fixed precision reports more than six digits.
    if precision > 0 && (precision <= 6 || micros > 0) {
        output.push(b'.');
        output.extend_from_slice(&format_digits::<6>(micros)[..precision.min(6).into()]);
    }
}

fn format_digits<const N: usize>(mut number: u32) -> [u8; N] {
    let mut digits = [b'0'; N];
    for digit in digits.iter_mut().rev() {
        *digit += (number % 10) as u8;
        number /= 10;
    }
    digits
}
