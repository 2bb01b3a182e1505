//! Writes items, either one per conditional PutItem, or in batches with an unconditional BatchWriteItem.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;

use super::attribute::Item;
use super::chunk_items::ChunkItems;
use super::client::DynamoDbError;
use super::schema::ItemKey;
use super::session::{DynamoDbSession, MAX_WRITE_BATCH_SIZE};
use super::write_limiter::compute_write_units;
use crate::record::{Batch, json};
use crate::retry::compute_backoff;
use crate::targets::{BatchResponse, RecordOutcome, TargetStatus};

/// The number of BatchWriteItem requests after which the unprocessed items are returned to the engine.
const MAX_BATCH_WRITE_ATTEMPTS: u32 = 4;

#[derive(Deserialize)]
struct PutItemResponse {}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct BatchWriteItemResponse {
    unprocessed_items: Option<BTreeMap<String, Vec<WriteRequest>>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct WriteRequest {
    put_request: PutRequest,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct PutRequest {
    item: Item,
}

/// The delay is short, because it blocks the sender thread. It counts as latency, and so lowers the concurrency.
pub fn sleep_before_retry(attempt: u32) {
    std::thread::sleep(compute_backoff(attempt, Duration::from_secs(2)) / 8);
}

impl DynamoDbSession<'_> {
    /// After a request whose status is not `Healthy`, the remaining records are not sent.
    pub fn write_items(&self, batch: &Batch, overwrites: bool) -> BatchResponse {
        let items = self.context.get_batch_items(batch);
        let mut response = BatchResponse::default();
        for row_indices in batch.row_indices.chunks(if overwrites { MAX_WRITE_BATCH_SIZE } else { 1 }) {
            let mut remaining_indices = row_indices.to_vec();
            let result = match response.target_status {
                TargetStatus::Healthy if overwrites => self.put_items(&items, &mut remaining_indices, &mut response),
                TargetStatus::Healthy => self.put_if_absent(&items, row_indices[0]),
                _ => Ok((RecordOutcome::NotSent, std::mem::take(&mut response.target_status))),
            };
            let (outcome, status) = result.unwrap_or_else(DynamoDbError::into_write_outcome);
            for row_index in remaining_indices {
                response.add_outcome(row_index, outcome.clone(), None);
            }
            response.target_status = status;
        }
        response
    }

    fn put_if_absent(
        &self,
        items: &ChunkItems<'_>,
        row_index: u32,
    ) -> Result<(RecordOutcome, TargetStatus), DynamoDbError> {
        let mut condition =
            br##""ConditionExpression":"attribute_not_exists(#k)","ExpressionAttributeNames":{"#k":"##.to_vec();
        json::write_string(&items.schema.key_attributes[0].name, &mut condition);
        condition.push(b'}');
        self.put_with_condition(items, row_index, &condition)
    }

    /// `condition` is the JSON of the request's condition members, without enclosing braces.
    pub fn put_with_condition(
        &self,
        items: &ChunkItems<'_>,
        row_index: u32,
        condition: &[u8],
    ) -> Result<(RecordOutcome, TargetStatus), DynamoDbError> {
        let mut body = Vec::with_capacity(1024);
        body.extend_from_slice(br#"{"TableName":"#);
        json::write_string(&items.schema.name, &mut body);
        body.push(b',');
        body.extend_from_slice(condition);
        body.extend_from_slice(br#","Item":"#);
        let item_size = items.encode_item(row_index, &mut body).map_err(DynamoDbError::InvalidRequest)?;
        body.push(b'}');
        if !self.try_acquire_units(compute_write_units(item_size)) {
            return Ok((RecordOutcome::NotSent, TargetStatus::NoRequest));
        }
        let PutItemResponse {} = self.client.send_request("PutItem", &items.schema.name, &body)?;
        Ok((RecordOutcome::Stored, TargetStatus::Healthy))
    }

    /// Moves each stored record from `remaining_indices` to `batch_response`, and returns the outcome for the others.
    fn put_items(
        &self,
        items: &ChunkItems<'_>,
        remaining_indices: &mut Vec<u32>,
        batch_response: &mut BatchResponse,
    ) -> Result<(RecordOutcome, TargetStatus), DynamoDbError> {
        let schema = &items.schema;
        let mut has_stored_item = false;
        for attempt in 0..MAX_BATCH_WRITE_ATTEMPTS {
            let sent_records = deduplicate_by_key(items, remaining_indices)?;
            let (body, write_units) = build_batch_request(items, &sent_records)?;
            if !self.try_acquire_units(write_units) {
                return Ok((
                    RecordOutcome::NotSent,
                    if has_stored_item { TargetStatus::Healthy } else { TargetStatus::NoRequest },
                ));
            }
            let response: BatchWriteItemResponse = self.client.send_request("BatchWriteItem", &schema.name, &body)?;
            let unprocessed_requests = response.unprocessed_items.into_iter().flat_map(BTreeMap::into_values).flatten();
            let unprocessed_keys: Vec<ItemKey> =
                unprocessed_requests.map(|request| schema.extract_key(&request.put_request.item)).collect();
            if !unprocessed_keys.iter().all(|key| sent_records.iter().any(|(_, sent_key)| sent_key == key)) {
                return Err(self.client.create_invalid_response_error("BatchWriteItem"));
            }
            for (row_index, _) in sent_records.iter().filter(|(_, key)| !unprocessed_keys.contains(key)) {
                batch_response.add_outcome(*row_index, RecordOutcome::Stored, None);
                remaining_indices.retain(|other_index| other_index != row_index);
                has_stored_item = true;
            }
            if remaining_indices.is_empty() {
                break;
            }
            if !unprocessed_keys.is_empty() {
                sleep_before_retry(attempt);
            }
        }
        if !has_stored_item {
            let message = format!("DynamoDB returned every item for `{}` as unprocessed", schema.name);
            return Err(DynamoDbError::Throttled(message));
        }
        Ok((RecordOutcome::NotSent, TargetStatus::Healthy))
    }

    fn try_acquire_units(&self, write_units: usize) -> bool {
        self.context.write_limiter.as_ref().is_none_or(|limiter| limiter.try_acquire(write_units))
    }
}

/// Keeps the first record with each key: DynamoDB rejects a batch with duplicate keys.
fn deduplicate_by_key(items: &ChunkItems<'_>, row_indices: &[u32]) -> Result<Vec<(u32, ItemKey)>, DynamoDbError> {
    let mut records: Vec<(u32, ItemKey)> = Vec::with_capacity(row_indices.len());
    for &row_index in row_indices {
        let key = items.build_key(row_index).map_err(DynamoDbError::InvalidRequest)?;
        if records.iter().all(|(_, other_key)| *other_key != key) {
            records.push((row_index, key));
        }
    }
    Ok(records)
}

/// Returns the request body and its cost in write units.
fn build_batch_request(items: &ChunkItems<'_>, records: &[(u32, ItemKey)]) -> Result<(Vec<u8>, usize), DynamoDbError> {
    let mut body = Vec::with_capacity(512 * records.len());
    let mut write_units = 0;
    body.extend_from_slice(br#"{"RequestItems":{"#);
    json::write_string(&items.schema.name, &mut body);
    body.extend_from_slice(b":[");
    for (row_index, _) in records {
        body.extend_from_slice(br#"{"PutRequest":{"Item":"#);
        let item_size = items.encode_item(*row_index, &mut body).map_err(DynamoDbError::InvalidRequest)?;
        write_units += compute_write_units(item_size);
        body.extend_from_slice(b"}},");
    }
    body.pop();
    body.extend_from_slice(b"]}}");
    Ok((body, write_units))
}
