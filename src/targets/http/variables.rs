//! Exposes an HTTP response to the job's expressions as `reply`, `result`, `status` and `headers`.

use crate::expr::{Scope, Template, Variable};
use crate::http_client::Response;
use crate::record::{Chunk, ValueRef, ValueType, json};
use crate::targets::json_record::{MAX_REMOTE_ID_LENGTH, get_item, is_valid_remote_id};
use crate::transform::Transformer;

pub struct ResponseVariables<'a> {
    /// Undefined if the body is not JSON.
    body: ValueRef<'a>,
    members: Option<Vec<json::Member<'a>>>,
    status_text: String,
    headers_json: Vec<u8>,
}

impl<'a> ResponseVariables<'a> {
    pub fn new(response: &'a Response, includes_headers: bool) -> Self {
        let mut headers_json = Vec::new();
        if includes_headers {
            let headers = response
                .headers
                .iter()
                .map(|(name, value)| (name.to_string(), String::from_utf8_lossy(value.as_bytes()).into()));
            headers_json = serde_json::Value::Object(headers.collect()).to_string().into_bytes();
        }
        let bytes = response.body.trim_prefix("\u{feff}".as_bytes());
        let object = ValueRef::new(ValueType::Json, bytes.trim_ascii());
        let members = json::parse_members(object).ok();
        let body = if members.is_some() { object } else { json::validate(bytes).unwrap_or_default() };
        Self { body, members, status_text: response.status.to_string(), headers_json }
    }

    pub fn is_json(&self) -> bool {
        self.body.value_type == ValueType::Json
    }

    pub fn is_object_or_array(&self) -> bool {
        json::is_object(self.body) || json::is_array(self.body)
    }

    /// `None` unless the body is a JSON object.
    pub fn get_members(&self) -> Option<&[json::Member<'a>]> {
        self.members.as_deref()
    }

    pub fn extend_scope<'s>(&'s self, mut scope: Scope<'s>) -> Scope<'s> {
        scope.reply_members = self.members.as_deref();
        scope.result_members = self.members.as_deref();
        scope
            .with_variable(Variable::Reply, self.body)
            .with_variable(Variable::Result, self.body)
            .with_variable(Variable::Status, ValueRef::new(ValueType::Integer, self.status_text.as_bytes()))
            .with_variable(Variable::Headers, ValueRef::new(ValueType::Json, &self.headers_json))
    }
}

pub fn uses_response_body(template: &Template) -> bool {
    template.uses_variable(Variable::Reply) || template.uses_variable(Variable::Result)
}

pub fn evaluate_remote_id(template: &Template, scope: &Scope<'_>) -> Result<String, String> {
    let id = template.evaluate_text(scope).map_err(|error| format!("`remote_id`: {error}"))?;
    id.filter(|id| is_valid_remote_id(id))
        .ok_or_else(|| format!("`remote_id` does not evaluate to an id of 1 to {MAX_REMOTE_ID_LENGTH} characters"))
}

/// Binds `row`, `guid` and `item` for one record.
pub fn create_record_scope<'a>(transformer: &'a Transformer, chunk: &'a Chunk, row_index: u32) -> Scope<'a> {
    transformer.build_record_scope(chunk, row_index).with_variable(Variable::Item, get_item(chunk, row_index))
}
