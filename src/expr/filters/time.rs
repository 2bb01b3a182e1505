//! Filters for time zones, date formats and epoch times. The time zone database is compiled in, so that every host
//! produces the same record.

use std::sync::LazyLock;

use jiff::civil::{DateTime, date};
use jiff::fmt::strtime::{self, BrokenDownTime};
use jiff::tz::{AmbiguousOffset, Offset, TimeZone, TimeZoneDatabase};
use jiff::{SignedDuration, Timestamp, ZonedDateTime};

use super::definition::{Arguments, Filter, FilterResult, PreparedFilter, parse_choice, wrap_closure};
use crate::error::suggest_name;
use crate::expr::datetime::{OUT_OF_RANGE_ERROR, ParsedDateTime, parse_offset};
use crate::expr::number;
use crate::record::{Value, ValueRef, ValueType, json};

pub const FILTERS: &[Filter] = &[
    Filter::new_prepared("tz", prepare_tz)
        .with_parameters(&["from", "to", "skipped", "repeated"], 2)
        .with_validator(validate_literal),
    Filter::new_prepared("parse_date", prepare_parse_date).with_parameters(&["format"], 0),
    Filter::new_prepared("format_date", prepare_format_date)
        .with_parameters(&["format", "zone"], 1)
        .with_validator(validate_literal),
    Filter::new_prepared("epoch", prepare_epoch).with_parameters(&["unit", "zone"], 0).with_validator(validate_literal),
    Filter::new_prepared("from_epoch", prepare_from_epoch).with_parameters(&["unit"], 0),
];

const EPOCH: DateTime = date(1970, 1, 1).at(0, 0, 0, 0);
/// Each unit, and its number of fractional digits of a second.
const UNITS: &[(&str, u32)] = &[("s", 0), ("ms", 3), ("us", 6), ("ns", 9)];
const SKIPPED_POLICIES: &[(&str, AmbiguityPolicy)] = &[
    ("forward", AmbiguityPolicy::OffsetBefore),
    ("backward", AmbiguityPolicy::OffsetAfter),
    ("fail", AmbiguityPolicy::Fail),
];
const REPEATED_POLICIES: &[(&str, AmbiguityPolicy)] = &[
    ("first", AmbiguityPolicy::OffsetBefore),
    ("second", AmbiguityPolicy::OffsetAfter),
    ("fail", AmbiguityPolicy::Fail),
];

static TIME_ZONE_DATABASE: LazyLock<TimeZoneDatabase> = LazyLock::new(TimeZoneDatabase::bundled);

/// Selects the offset for a local time that a daylight saving transition skips or repeats.
#[derive(Clone, Copy)]
enum AmbiguityPolicy {
    OffsetBefore,
    OffsetAfter,
    Fail,
}

/// Converts the local times of `zone` to UTC.
struct ZoneResolver {
    zone: TimeZone,
    skipped: AmbiguityPolicy,
    repeated: AmbiguityPolicy,
}

impl ZoneResolver {
    fn new(zone_name: ValueRef<'_>) -> Result<Self, String> {
        Ok(Self {
            zone: parse_zone(zone_name)?,
            skipped: AmbiguityPolicy::OffsetBefore,
            repeated: AmbiguityPolicy::OffsetBefore,
        })
    }

    /// Avoids `Timestamp`, whose range ends before `9999-12-31`, a common sentinel for "never".
    fn to_utc(&self, datetime: &ParsedDateTime) -> Result<DateTime, String> {
        if datetime.is_zero() {
            return Err(
                "cannot convert a zero date to an instant; map it to NULL with `null_if('0000-00-00')`".to_owned()
            );
        }
        let civil = datetime.to_civil()?;
        let select_offset = |policy, before, after, transition| match policy {
            AmbiguityPolicy::OffsetBefore => Ok(before),
            AmbiguityPolicy::OffsetAfter => Ok(after),
            AmbiguityPolicy::Fail => Err(format!("the local time is {transition} by a time zone transition")),
        };
        let offset = match datetime.offset {
            Some(offset) => offset,
            None => match self.zone.to_ambiguous_timestamp(civil).offset() {
                AmbiguousOffset::Unambiguous { offset } => offset,
                AmbiguousOffset::Gap { before, after } => select_offset(self.skipped, before, after, "skipped")?,
                AmbiguousOffset::Fold { before, after } => select_offset(self.repeated, before, after, "repeated")?,
            },
        };
        add_seconds(civil, -offset.seconds())
    }
}

fn parse_zone(name: ValueRef<'_>) -> Result<TimeZone, String> {
    if name.value_type == ValueType::Missing {
        return Ok(TimeZone::UTC);
    }
    let zone =
        parse_offset(name.bytes).map(TimeZone::fixed).or_else(|| TIME_ZONE_DATABASE.get(name.as_str().ok()?).ok());
    let zone = zone.filter(|zone| !zone.is_unknown());
    zone.ok_or_else(|| "a time zone must be a name such as 'Europe/Paris' or an offset such as '+02:00'".to_owned())
}

fn add_seconds(civil: DateTime, seconds: i32) -> Result<DateTime, String> {
    if seconds == 0 {
        return Ok(civil);
    }
    civil.checked_add(SignedDuration::from_secs(seconds.into())).map_err(|_| OUT_OF_RANGE_ERROR.to_owned())
}

fn get_offset_at(zone: &TimeZone, utc: DateTime) -> Offset {
    zone.to_fixed_offset().unwrap_or_else(|_| zone.to_offset(Offset::UTC.to_timestamp(utc).unwrap_or(Timestamp::MAX)))
}

fn validate_literal(parameter: &str, literal: ValueRef<'_>) -> Result<(), String> {
    match parameter {
        "skipped" => parse_choice(parameter, literal, SKIPPED_POLICIES).map(drop),
        "repeated" => parse_choice(parameter, literal, REPEATED_POLICIES).map(drop),
        "unit" => parse_choice(parameter, literal, UNITS).map(drop),
        "format" => format_sample_date(literal.as_str()?).map(drop),
        _ => parse_zone(literal).map(drop).map_err(|expected_form| {
            let name = String::from_utf8_lossy(literal.bytes);
            let zone_names = Vec::from_iter(TIME_ZONE_DATABASE.available());
            let hint = suggest_name(&name, zone_names.iter().map(|zone_name| zone_name.as_str()));
            format!("unknown time zone `{name}`: {expected_form}{hint}")
        }),
    }
}

/// Validates `format` by formatting a fixed date with it.
fn format_sample_date(format: &str) -> Result<String, String> {
    if !format.contains('%') {
        return Err(format!("`{format}` is not a format such as '%d/%m/%Y %H:%M:%S'"));
    }
    let sample = ZonedDateTime::new(Timestamp::constant(1_600_000_000, 0), TimeZone::UTC);
    strtime::format(format, &sample).map_err(|error| format!("`{format}` is not a valid format: {error}"))
}

fn prepare_tz([from, to, skipped, repeated, ..]: &Arguments<'_>) -> Result<PreparedFilter, String> {
    let skipped = parse_choice("skipped", skipped.as_value_ref(), SKIPPED_POLICIES)?;
    let repeated = parse_choice("repeated", repeated.as_value_ref(), REPEATED_POLICIES)?;
    let resolver = ZoneResolver { zone: parse_zone(from.as_value_ref())?, skipped, repeated };
    let output_zone = parse_zone(to.as_value_ref())?;
    wrap_closure(move |value, _| {
        let datetime = ParsedDateTime::from_value(value.as_value_ref())?;
        if datetime.is_zero() {
            return datetime.to_value(ValueType::DateTime);
        }
        let utc = resolver.to_utc(&datetime)?;
        let local = add_seconds(utc, get_offset_at(&output_zone, utc).seconds())?;
        ParsedDateTime::from_civil(local, datetime.precision).to_value(ValueType::DateTime)
    })
}

fn prepare_parse_date([format, ..]: &Arguments<'_>) -> Result<PreparedFilter, String> {
    let formats = match format.value_type {
        ValueType::Missing => {
            return wrap_closure(|text, _| to_typed_value(ParsedDateTime::from_value(text.as_value_ref())?));
        }
        ValueType::Json => json::parse_elements(format.as_value_ref())?,
        _ => vec![format.as_value_ref()],
    };
    let validate_format = |format| {
        let format = json::parse_scalar(format)?.as_value_ref().as_str()?.to_owned();
        let round_trip = parse_with_format(&format, format_sample_date(&format)?.as_bytes());
        round_trip.map_err(|error| format!("`{format}` cannot parse a complete date: {error}")).map(|_| format)
    };
    let formats = formats.into_iter().map(validate_format).collect::<Result<Vec<_>, _>>()?;
    if formats.is_empty() {
        return Err("the list of formats is empty".to_owned());
    }
    wrap_closure(move |text, _| {
        let datetime = formats.iter().find_map(|format| parse_with_format(format, text.bytes.trim_ascii()).ok());
        to_typed_value(datetime.ok_or("the text is not a valid date in the specified format")?)
    })
}

fn parse_with_format(format: &str, text: &[u8]) -> Result<ParsedDateTime, jiff::Error> {
    let fields = BrokenDownTime::parse(format, text)?;
    let instant = match (fields.timestamp(), fields.offset(), fields.iana_time_zone()) {
        (Some(instant), ..) => Some(instant),
        (None, None, Some(_)) => Some(fields.to_zoned_datetime_with(&TIME_ZONE_DATABASE)?.timestamp()),
        _ => None,
    };
    if let Some(instant) = instant {
        return Ok(ParsedDateTime {
            offset: Some(Offset::UTC),
            ..ParsedDateTime::from_civil(Offset::UTC.to_datetime(instant), 0)
        });
    }
    let datetime = ParsedDateTime::from_civil(fields.to_datetime()?, 0);
    Ok(ParsedDateTime { offset: fields.offset(), time: fields.hour().and(datetime.time), ..datetime })
}

/// Returns a DATE, a DATETIME, or a TIMESTAMP if `datetime` has an offset.
fn to_typed_value<'a>(datetime: ParsedDateTime) -> FilterResult<'a> {
    let kind = if datetime.time.is_some() { ValueType::DateTime } else { ValueType::Date };
    if datetime.is_zero() {
        return datetime.to_value(kind);
    }
    let civil = datetime.to_civil()?;
    match datetime.offset {
        Some(offset) => ParsedDateTime::from_civil(add_seconds(civil, -offset.seconds())?, datetime.precision)
            .to_value(ValueType::Timestamp),
        None => datetime.to_value(kind),
    }
}

fn prepare_format_date([format, zone, ..]: &Arguments<'_>) -> Result<PreparedFilter, String> {
    let format = format.as_value_ref().as_str()?.to_owned();
    let resolver = ZoneResolver::new(zone.as_value_ref())?;
    wrap_closure(move |value, _| {
        let utc = resolver.to_utc(&ParsedDateTime::from_value(value.as_value_ref())?)?;
        let fields = match Offset::UTC.to_timestamp(utc) {
            Ok(instant) => BrokenDownTime::from(&ZonedDateTime::new(instant, resolver.zone.clone())),
            Err(_) => {
                let offset = get_offset_at(&resolver.zone, utc);
                let mut fields = BrokenDownTime::from(add_seconds(utc, offset.seconds())?);
                fields.set_offset(Some(offset));
                fields
            }
        };
        fields.to_string(&format).map(Value::from_text).map_err(|error| error.to_string())
    })
}

fn prepare_epoch([unit, zone, ..]: &Arguments<'_>) -> Result<PreparedFilter, String> {
    let precision = parse_choice("unit", unit.as_value_ref(), UNITS)?;
    let resolver = ZoneResolver::new(zone.as_value_ref())?;
    wrap_closure(move |value, _| {
        let duration = resolver.to_utc(&ParsedDateTime::from_value(value.as_value_ref())?)?.duration_since(EPOCH);
        Ok(Value::from_integer(duration.as_nanos().div_euclid(10i128.pow(9 - precision))))
    })
}

fn prepare_from_epoch([unit, ..]: &Arguments<'_>) -> Result<PreparedFilter, String> {
    let precision = parse_choice("unit", unit.as_value_ref(), UNITS)?;
    wrap_closure(move |value, _| {
        let unit_nanoseconds = 10i64.pow(9 - precision);
        let nanoseconds = match value.as_value_ref().parse::<i64>() {
            Some(count) => Some(i128::from(count) * i128::from(unit_nanoseconds)),
            None => {
                let product = number::parse_decimal(value.as_value_ref())? * unit_nanoseconds;
                number::to_decimal_value(&product.with_scale(0)).as_value_ref().parse()
            }
        };
        let utc = nanoseconds.and_then(|total| {
            let seconds = total.div_euclid(1_000_000_000).try_into().ok()?;
            EPOCH.checked_add(SignedDuration::new(seconds, total.rem_euclid(1_000_000_000) as i32)).ok()
        });
        ParsedDateTime::from_civil(utc.ok_or(OUT_OF_RANGE_ERROR)?, precision as usize).to_value(ValueType::Timestamp)
    })
}
