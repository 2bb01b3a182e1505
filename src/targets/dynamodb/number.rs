//! DynamoDB's numbers: up to 38 significant digits, from 1E-130 to under 1E+126. Values are never rounded.

use std::ops::RangeInclusive;

use bigdecimal::BigDecimal;

use crate::record::{Cause, RecordError};

const MAX_SIGNIFICANT_DIGITS: i64 = 38;
const EXPONENT_RANGE: RangeInclusive<i64> = -130..=125;

/// The bytes that `number` adds to an item's size: one, plus one for a minus sign and one for each pair of digits.
pub fn compute_size(number: &[u8]) -> Result<usize, RecordError> {
    let (mantissa, exponent_suffix) = number.split_at(memchr::memchr2(b'e', b'E', number).unwrap_or(number.len()));
    let is_significant = |digit: &u8| (b'1'..=b'9').contains(digit);
    let (Some(first_index), Some(last_index)) =
        (mantissa.iter().position(is_significant), mantissa.iter().rposition(is_significant))
    else {
        return Ok(1);
    };
    let out_of_range = || RecordError::new(Cause::OutOfRange, "DynamoDB supports numbers from 1E-130 to under 1E+126");
    let exponent = match exponent_suffix {
        [_, digits @ ..] => String::from_utf8_lossy(digits).parse::<i32>().map_err(|_| out_of_range())?,
        [] => 0,
    };
    let point_index = memchr::memchr(b'.', mantissa).unwrap_or(mantissa.len());
    let get_digit_exponent =
        |index: usize| point_index as i64 - index as i64 - i64::from(index < point_index) + i64::from(exponent);
    let max_exponent = get_digit_exponent(first_index);
    let min_exponent = get_digit_exponent(last_index);
    let digit_count = max_exponent - min_exponent + 1;
    if digit_count > MAX_SIGNIFICANT_DIGITS {
        let message = format!(
            "the number has {digit_count} significant digits, over DynamoDB's limit of {MAX_SIGNIFICANT_DIGITS}; \
             send it as text"
        );
        return Err(RecordError::new(Cause::TooManyDigits, message));
    }
    if !EXPONENT_RANGE.contains(&max_exponent) {
        return Err(out_of_range());
    }
    let pair_count = (max_exponent.div_euclid(2) - min_exponent.div_euclid(2)) as usize + 1;
    Ok(1 + usize::from(number.starts_with(b"-")) + pair_count)
}

/// Returns the same text for all equal numbers, or `None` if DynamoDB cannot store `number`.
pub fn normalize_number(number: &str) -> Option<String> {
    if number.parse::<i64>().is_ok() && !number.starts_with(['0', '+', '-']) {
        return Some(number.to_owned());
    }
    compute_size(number.as_bytes()).ok()?;
    Some(number.parse::<BigDecimal>().ok()?.normalized().to_plain_string())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn equal_numbers_normalize_to_the_same_text() {
        for (input, expected) in [("1.50", "1.5"), ("-0.00", "0"), ("0e999999999", "0"), ("12E+2", "1200"), ("07", "7")]
        {
            assert_eq!(normalize_number(input).as_deref(), Some(expected));
        }
        assert_eq!(["1e99999999999", "seven", ""].map(normalize_number), [None, None, None]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn limits_match_exact_arithmetic(number in r"-?[0-9]{1,25}0{0,20}(\.[0-9]{1,25}0{0,20})?(e-?1[0-4][0-9])?") {
            let exact = number.parse::<BigDecimal>().unwrap().normalized().abs();
            let range = "1e-130".parse::<BigDecimal>().unwrap().."1e126".parse().unwrap();
            let is_within_limits = exact == 0 || (exact.digits() <= 38 && range.contains(&exact));
            prop_assert_eq!(compute_size(number.as_bytes()).is_ok(), is_within_limits);
        }
    }
}
