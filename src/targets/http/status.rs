//! The default interpretation of HTTP status codes and rate limit headers. The job's `outcome` can override it.

use std::time::Duration;

use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use ureq::http::HeaderMap;

use crate::targets::outcome::Outcome;

/// In order of precedence.
const RETRY_DELAY_HEADERS: [&str; 4] = ["retry-after", "ratelimit-reset", "x-ratelimit-reset", "x-rate-limit-reset"];

impl Outcome {
    /// For the status of one record's result.
    pub fn from_result_status(status_code: u16) -> Self {
        match status_code {
            200..=299 => Self::Done,
            // A gateway may return 408 for a request that it has forwarded.
            408 => Self::Doubt,
            425 | 429 => Self::Retry,
            409 => Self::Duplicate,
            400..=499 => Self::Reject,
            _ => Self::Doubt,
        }
    }

    pub fn from_response_status(status_code: u16, headers: &HeaderMap, is_per_record_url: bool) -> Self {
        match status_code {
            404 | 410 if is_per_record_url => Self::Reject,
            300..=399 | 401 | 403 | 404 | 405 | 407 | 410 | 415 | 501 | 505 => Self::Stop,
            413 => Self::TooLarge,
            // A 503 without Retry-After may come from a proxy that had already forwarded the request.
            503 if headers.contains_key("retry-after") => Self::Retry,
            _ => Self::from_result_status(status_code),
        }
    }
}

/// The operator's next step when `status_code` stops the run.
pub fn get_error_hint(status_code: u16) -> &'static str {
    match status_code {
        300..=399 => "redirects are not followed, so set `url` to the final address",
        401 | 403 | 407 => "check the credentials in `headers` or [target.auth], and their permissions",
        415 => "check the Content-Type in `headers`",
        404 | 405 | 410 | 501 | 505 => "check `url` and `method`",
        _ => "check the job file against the API's error message",
    }
}

/// The delay that the server requests before the next attempt.
pub fn parse_retry_delay(headers: &HeaderMap, local_time: Timestamp) -> Option<Duration> {
    let get_header = |name: &str| headers.get(name)?.to_str().ok().map(str::trim);
    let parse_date = |text: &str| DateTimeParser::new().parse_timestamp(text).or_else(|_| text.parse()).ok();
    // The Date header corrects for clock skew. Its resolution is one second, so a smaller difference is ignored.
    let is_skewed = |server_time: &Timestamp| server_time.duration_since(local_time).abs().as_secs() > 1;
    let now = get_header("date").and_then(parse_date).filter(is_skewed).unwrap_or(local_time);
    let to_delay = |reset_at: Timestamp| Duration::try_from(reset_at.duration_since(now)).unwrap_or_default();
    RETRY_DELAY_HEADERS.into_iter().find_map(|name| {
        let value = get_header(name)?;
        match value.parse::<f64>() {
            // Numbers this large are Unix timestamps, in milliseconds or seconds.
            Ok(millis @ 1e12..) => Timestamp::from_millisecond(millis as i64).ok().map(to_delay),
            Ok(seconds @ 1e9..) => Timestamp::from_millisecond((seconds * 1e3) as i64).ok().map(to_delay),
            Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
            Err(_) => parse_date(value).map(to_delay),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_delay_is_parsed_from_seconds_dates_and_unix_timestamps() {
        let now: Timestamp = "2030-01-01T00:00:00Z".parse().unwrap();
        let parse_millis = |pairs: &[(&'static str, &str)]| {
            let headers = pairs.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
            parse_retry_delay(&headers, now).map(|delay| delay.as_millis())
        };
        assert_eq!(parse_millis(&[("retry-after", "2")]), Some(2000));
        assert_eq!(parse_millis(&[("retry-after", "0.25")]), Some(250));
        assert_eq!(parse_millis(&[("retry-after", "Tue, 01 Jan 2030 00:00:07 GMT")]), Some(7000));
        assert_eq!(parse_millis(&[("x-rate-limit-reset", "1893456003")]), Some(3000));
        assert_eq!(parse_millis(&[("x-ratelimit-reset", "1893456000500")]), Some(500));
        let skewed_headers = [("x-ratelimit-reset", "1893459603"), ("date", "Tue, 01 Jan 2030 01:00:00 GMT")];
        assert_eq!(parse_millis(&skewed_headers), Some(3000));
        assert_eq!(parse_millis(&[("retry-after", "soon"), ("ratelimit-reset", "4")]), Some(4000));
        assert_eq!(parse_millis(&[("retry-after", "-1")]), None);
    }
}
