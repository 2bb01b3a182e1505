//! The formats in which APIs report per-record results, and the job settings that parse each format.

use std::collections::HashMap;

use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::store::{RegistrationResult, User};
use crate::http::Response;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ResponseFormat {
    /// One user per request. The HTTP status is the result.
    #[default]
    Single,
    /// One result per user, in request order.
    Positional,
    /// Results in reverse order that echo the GUID, with the status as a string.
    ByGuid,
    /// Results in reverse order that contain the user's index in the request.
    ByIndex,
    /// Results in reverse order that echo the email address.
    ByEmail,
    /// Results in request order, with an API-specific code instead of a status.
    Coded,
    /// Only failures are listed, by index.
    FailuresOnly,
    /// No per-user results. One invalid user fails the request, and no user is stored.
    Atomic,
}

impl ResponseFormat {
    pub(super) fn reports_ids(self) -> bool {
        !matches!(self, Self::FailuresOnly | Self::Atomic)
    }

    pub(super) fn settings(self) -> String {
        const RESULTS: &str = "results = '{{ reply.results }}'";
        const STATUS: &str = "status = '{{ result.status }}'";
        let mut lines = match self {
            Self::Single => vec![],
            Self::Positional => vec![RESULTS, STATUS],
            Self::ByGuid => vec![RESULTS, STATUS, "guid = '{{ result.guid }}'"],
            Self::ByIndex => vec![RESULTS, STATUS, "index = '{{ result.index }}'"],
            Self::ByEmail => {
                vec![RESULTS, STATUS, "match = { result = '{{ result.login }}', item = '{{ item.email }}' }"]
            }
            Self::Coded => vec![
                RESULTS,
                r#"outcome = "{{ 'done' if result.code == 'OK' else 'duplicate' if result.code == 'E409' else 'reject' }}""#,
            ],
            Self::FailuresOnly => vec![RESULTS, "index = '{{ result.index }}'", "unlisted = 'done'"],
            Self::Atomic => return format!("{BATCH_SETTINGS}target.atomic = true\n"),
        };
        lines.push("message = '{{ result.error }}'");
        if self.reports_ids() {
            lines.push("remote_id = '{{ result.id }}'");
        }
        let batch = if self == Self::Single { "" } else { BATCH_SETTINGS };
        lines.iter().fold(batch.to_owned(), |settings, line| settings + "target.reply." + line + "\n")
    }

    pub(super) fn parse_users(self, body: &str) -> Vec<User> {
        if self == Self::Single {
            return vec![User::parse(body)];
        }
        let lists: HashMap<&str, Vec<&RawValue>> = serde_json::from_str(body).expect("the body is {users: [...]}");
        lists["users"].iter().map(|user| User::parse(user.get())).collect()
    }

    pub(super) fn build_response(self, users: &[User], results: &[RegistrationResult]) -> Response {
        let format_result = |&RegistrationResult { index, status, ref id, ref error }: &RegistrationResult| match self {
            Self::Single => json!({"id": id, "error": error}),
            Self::Positional => json!({"status": status, "id": id, "error": error}),
            Self::ByGuid => json!({"guid": users[index].guid, "status": status.to_string(), "id": id, "error": error}),
            Self::ByIndex => json!({"index": index, "status": status, "id": id, "error": error}),
            Self::ByEmail => json!({"login": users[index].email, "status": status, "id": id, "error": error}),
            Self::Coded if status == 201 => json!({"code": "OK", "id": id}),
            Self::Coded => json!({"code": format!("E{status}"), "error": error}),
            Self::FailuresOnly => json!({"index": index, "error": error}),
            Self::Atomic => json!({"error": error}),
        };
        let build_list_response = |results: Vec<Value>| Response::json(200, &json!({"results": results}));
        match self {
            Self::Single | Self::Atomic => {
                results.first().map_or(Response::Drop, |result| Response::json(result.status, &format_result(result)))
            }
            Self::Positional | Self::Coded => build_list_response(results.iter().map(format_result).collect()),
            Self::ByGuid | Self::ByIndex | Self::ByEmail => {
                build_list_response(results.iter().rev().map(format_result).collect())
            }
            Self::FailuresOnly => {
                build_list_response(results.iter().filter(|result| result.status != 201).map(format_result).collect())
            }
        }
    }
}

const BATCH_SETTINGS: &str = "target.batch = 10\ntarget.body.users = '{{ items }}'\n";
