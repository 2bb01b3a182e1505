//! Builds the write requests for one source table.

use ureq::http;

use super::lookup::Lookup;
use super::request::{self, RequestTemplate};
use super::variables::create_record_scope;
use crate::expr::{Template, Variable};
use crate::record::{Batch, Cause, RecordError, ValueRef, ValueType, json};
use crate::targets::RecordOutcome;
use crate::targets::json_record::{RowRedactor, get_item};
use crate::transform::Transformer;

/// The target's templates, bound to one source table's columns.
pub struct Route {
    pub request_template: RequestTemplate,
    pub max_request_bytes: usize,
    pub lookup: Option<Lookup>,
    /// The value of a record by which its result is matched.
    pub match_value: Option<Template>,
    pub matches_by_guid: bool,
    pub uses_response_headers: bool,
    pub redactor: RowRedactor,
}

impl Route {
    /// The error is the outcome for every record of `batch`.
    pub fn build_request<'b>(
        &self,
        transformer: &Transformer,
        batch: &Batch,
        items_buffer: &mut Vec<u8>,
        body_buffer: &'b mut Vec<u8>,
    ) -> Result<http::Request<Option<&'b [u8]>>, RecordOutcome> {
        let chunk = &batch.chunk;
        let template = &self.request_template;
        let reject_batch = |message: String| RecordOutcome::Rejected(RecordError::new(Cause::Transform, message));
        let sum_bytes =
            |row_indices: &[u32]| row_indices.iter().map(|&row_index| get_item(chunk, row_index).bytes.len() + 1).sum();

        let item_indices = if template.uses_items() { &batch.row_indices[..] } else { &[] };
        request::reset_buffer(items_buffer, sum_bytes(item_indices));
        request::reset_buffer(body_buffer, sum_bytes(&batch.row_indices));
        json::write_sequence(b"[]", item_indices, items_buffer, |&row_index, output| {
            get_item(chunk, row_index).write_json(output)
        })
        .map_err(reject_batch)?;

        let scope = match batch.row_indices[..] {
            [row_index] => create_record_scope(transformer, chunk, row_index),
            _ => transformer.build_table_scope(),
        };
        let scope = scope.with_variable(Variable::Items, ValueRef::new(ValueType::Json, items_buffer));
        let request = template.build_request(&scope, body_buffer).map_err(reject_batch)?;
        let body_bytes = request.body().map_or(0, <[u8]>::len);
        let max_bytes = self.max_request_bytes;
        if body_bytes > max_bytes {
            let message = format!("the request body is {body_bytes} bytes, over `max_request_bytes` ({max_bytes})");
            return Err(RecordOutcome::TooLarge(RecordError::new(Cause::TooLarge, message)));
        }
        Ok(request)
    }
}
