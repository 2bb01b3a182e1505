//! Replaces an item only if it is unchanged since its lookup, so that no newer write is lost.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use super::attribute::{Item, compute_version, list_differing_attributes};
use super::chunk_items::ChunkItems;
use super::client::DynamoDbError;
use super::lookup::PendingKeys;
use super::session::DynamoDbSession;
use crate::record::{Batch, Cause, RecordError};
use crate::targets::{BatchResponse, RecordOutcome, TargetStatus};

/// DynamoDB limits an expression to 4 KB and 300 operators.
const MAX_CONDITION_ATTRIBUTES: usize = 100;

impl DynamoDbSession<'_> {
    /// After a request whose status is not `Healthy`, the remaining records are not sent.
    pub fn repair_items(&self, batch: &Batch, get_expected_version: &dyn Fn(u32) -> u64) -> BatchResponse {
        let items = self.context.get_batch_items(batch);
        let mut response = BatchResponse::default();
        for &row_index in &batch.row_indices {
            let (outcome, status) = match std::mem::take(&mut response.target_status) {
                TargetStatus::Healthy => self
                    .put_if_unchanged(&items, row_index, get_expected_version(row_index))
                    .unwrap_or_else(DynamoDbError::into_write_outcome),
                status => (RecordOutcome::NotSent, status),
            };
            response.add_outcome(row_index, outcome, None);
            response.target_status = status;
        }
        response
    }

    fn put_if_unchanged(
        &self,
        items: &ChunkItems<'_>,
        row_index: u32,
        expected_version: u64,
    ) -> Result<(RecordOutcome, TargetStatus), DynamoDbError> {
        let key = items.build_key(row_index).map_err(DynamoDbError::InvalidRequest)?;
        let new_item = items.build_item(row_index);
        let mut stored_item = None;
        let mut pending_keys = PendingKeys::from([(key, vec![row_index])]);
        self.fetch_items(items, &mut pending_keys, |_, item| stored_item = item.cloned())?;
        if let Some(stored_item) = stored_item.filter(|item| compute_version(item) == expected_version) {
            let condition = build_unchanged_condition(&new_item, &stored_item).to_string();
            let condition_members = &condition.as_bytes()[1..condition.len() - 1];
            let result = self.put_with_condition(items, row_index, condition_members);
            if !matches!(result, Err(DynamoDbError::ConditionFailed)) {
                return result;
            }
        }
        Ok((
            RecordOutcome::Duplicate(RecordError::new(Cause::Conflict, "the item has changed since its lookup")),
            TargetStatus::Healthy,
        ))
    }
}

/// Returns the request members that require the item to equal `stored_item`, in the attributes that either item has.
fn build_unchanged_condition(new_item: &Item, stored_item: &Item) -> Value {
    let differing_names = list_differing_attributes(new_item, stored_item);
    let mut attribute_names = Vec::from_iter(BTreeSet::from_iter(new_item.keys().chain(stored_item.keys())));
    // The attributes that the write changes come first, in case the list is truncated.
    attribute_names.sort_by_key(|name| differing_names.binary_search(&name.as_str()).is_err());
    let mut predicates = Vec::new();
    let mut expression_names = Map::new();
    let mut expression_values = Map::new();
    for (index, name) in attribute_names.into_iter().take(MAX_CONDITION_ATTRIBUTES).enumerate() {
        expression_names.insert(format!("#{index}"), json!(name));
        predicates.push(match stored_item.get(name) {
            None => format!("attribute_not_exists(#{index})"),
            Some(value) => {
                expression_values.insert(format!(":{index}"), json!(value));
                format!("#{index} = :{index}")
            }
        });
    }
    let mut members =
        json!({"ConditionExpression": predicates.join(" AND "), "ExpressionAttributeNames": expression_names});
    // DynamoDB rejects an empty `ExpressionAttributeValues`.
    if !expression_values.is_empty() {
        members["ExpressionAttributeValues"] = expression_values.into();
    }
    members
}
