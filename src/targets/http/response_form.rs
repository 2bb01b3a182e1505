//! Classifies a response by its form: its status code, its content type and its top-level JSON structure.
//!
//! The response of a gateway, a login page or an error handler differs in form from the API's, even with status 200.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use ureq::http::header::CONTENT_TYPE;

use super::variables::ResponseVariables;
use crate::http_client::Response;
use crate::record::{ValueRef, json};

/// Members whose values distinguish success from failure in many APIs.
const STATUS_MEMBERS: [&str; 10] =
    ["code", "errcode", "errno", "error", "error_code", "outcome", "result", "state", "status", "success"];
/// JSON values of `status` or `result` that report an error.
const ERROR_STATUSES: [&str; 4] = [r#""error""#, r#""fail""#, r#""failed""#, r#""failure""#];
/// Longer values are messages or data, which differ between successes.
const MAX_STATUS_VALUE_LENGTH: usize = 24;

/// Includes the type of each member, and the values that may state an outcome.
pub fn hash_acknowledgement(response: &Response, variables: &ResponseVariables<'_>) -> u64 {
    let hash_member = |(name, value): &json::Member<'_>| {
        let is_status_member = STATUS_MEMBERS.iter().any(|status| status.eq_ignore_ascii_case(name));
        let status_value = (is_status_member && value.bytes.len() <= MAX_STATUS_VALUE_LENGTH).then_some(value.bytes);
        hash_value((name, classify_json(value.bytes), status_value))
    };
    let body = response.body.trim_ascii();
    let structure = match variables.get_members() {
        Some(members) => members.iter().map(hash_member).fold(0, u64::wrapping_add),
        None if variables.is_json() => classify_json(body).into(),
        // A short keyword such as `OK` or `ERROR` is part of the form. An id is not.
        None => hash_value(
            (body.len() <= MAX_STATUS_VALUE_LENGTH && body.iter().all(u8::is_ascii_alphabetic)).then_some(body),
        ),
    };
    hash_value((response.status, get_media_type(response), structure))
}

/// Includes only the names of the members, since a search's results differ from record to record.
pub fn hash_absence(response: &Response, variables: &ResponseVariables<'_>) -> u64 {
    let structure = match variables.get_members() {
        Some(members) => members.iter().map(|(name, _)| hash_value(name)).fold(0, u64::wrapping_add),
        None => hash_value((variables.is_json(), is_html(response), response.body.is_empty())),
    };
    hash_value((response.status, get_media_type(response), structure))
}

/// Inspects the body, since some servers send `Content-Type: text/html` with every response.
pub fn is_html(response: &Response) -> bool {
    let body = response.body.trim_prefix("\u{feff}".as_bytes()).trim_ascii_start();
    let starts_with = |prefix: &[u8]| body.get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix));
    let is_declared_html =
        starts_with(b"<") && get_media_type(response).to_ascii_lowercase().windows(4).any(|window| window == b"html");
    is_declared_html || [&b"<!doctype html"[..], b"<html", b"<head", b"<body"].into_iter().any(starts_with)
}

/// Whether a top-level member reports an error, as in `{"ok": false}`. `sent_record` is the request's only record.
pub fn has_error_member(variables: &ResponseVariables<'_>, sent_record: Option<ValueRef<'_>>) -> bool {
    let members = variables.get_members().unwrap_or_default();
    if !members.iter().any(is_error_member) {
        return false;
    }
    // An API may return the stored record, whose own `status` may be "failed". One equal member may be a coincidence.
    let sent_members = sent_record.and_then(|record| json::parse_members(record).ok()).unwrap_or_default();
    let is_echoed = |(name, value): &json::Member<'_>| {
        sent_members.iter().any(|(sent_name, sent_value)| sent_name == name && json::is_equal(*sent_value, *value))
    };
    let echoes_record = members.iter().filter(|member| is_echoed(member)).count() > 1;
    members.iter().any(|member| is_error_member(member) && !(echoes_record && is_echoed(member)))
}

fn is_error_member((name, value): &json::Member<'_>) -> bool {
    let is_named = |names: [&str; 2]| names.iter().any(|candidate| candidate.eq_ignore_ascii_case(name));
    if is_named(["ok", "success"]) {
        value.bytes == b"false"
    } else if is_named(["error", "errors"]) {
        !is_falsy(value.bytes)
    } else if is_named(["status", "result"]) {
        ERROR_STATUSES.iter().any(|status| status.as_bytes().eq_ignore_ascii_case(value.bytes))
    } else {
        false
    }
}

/// Whether a JSON value is null, false, zero or empty.
fn is_falsy(value: &[u8]) -> bool {
    match value {
        b"null" | b"false" | br#""""# | br#""0""# => true,
        [b'[' | b'{', contents @ .., _] => contents.trim_ascii_start().is_empty(),
        _ => str::from_utf8(value).is_ok_and(|number| number.parse() == Ok(0.0)),
    }
}

fn get_media_type(response: &Response) -> &[u8] {
    let value = response.headers.get(CONTENT_TYPE).map_or(&[][..], |value| value.as_bytes());
    value.split(|byte| *byte == b';').next().unwrap_or_default().trim_ascii()
}

/// Returns a tag for the JSON type. `true`, `false` and the empty array each have their own tag.
fn classify_json(value: &[u8]) -> u8 {
    match value {
        [b'[', inner @ .., b']'] if inner.trim_ascii_start().is_empty() => b']',
        [b'-' | b'0'..=b'9', ..] => b'0',
        _ => value.first().copied().unwrap_or_default(),
    }
}

fn hash_value(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}
