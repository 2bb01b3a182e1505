//! Fetches items with strongly consistent reads, and compares them with the records by DynamoDB's equality rules.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use serde::Deserialize;
use serde_json::json;

use super::attribute::{Item, compute_digest, compute_version, list_differing_attributes};
use super::chunk_items::ChunkItems;
use super::client::DynamoDbError;
use super::schema::{ItemKey, Schema};
use super::session::{DynamoDbSession, MAX_READ_BATCH_SIZE};
use super::write;
use crate::record::{Batch, Cause, RecordError, SentDigests};
use crate::targets::{BatchResponse, RecordDiff, RecordOutcome};

/// This many consecutive responses with only unprocessed keys are treated as throttling.
const MAX_ATTEMPTS_WITHOUT_PROGRESS: u32 = 3;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct BatchGetItemResponse {
    responses: BTreeMap<String, Vec<Item>>,
    unprocessed_keys: Option<BTreeMap<String, KeysAndAttributes>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct KeysAndAttributes {
    keys: Vec<Item>,
}

/// The row indices that await a response, grouped by key: DynamoDB rejects a request with duplicate keys.
pub type PendingKeys = HashMap<ItemKey, Vec<u32>>;

impl DynamoDbSession<'_> {
    /// A different item whose digest is in `sent_digests` is reported as `Outdated`.
    pub fn compare_items(&self, batch: &Batch, sent_digests: &SentDigests) -> BatchResponse {
        let items = self.context.get_batch_items(batch);
        let mut response = BatchResponse::default();
        let mut pending_keys = PendingKeys::new();
        for &row_index in &batch.row_indices {
            match items.build_key(row_index) {
                Ok(key) => pending_keys.entry(key).or_default().push(row_index),
                Err(_) => response.add_outcome(row_index, RecordOutcome::Absent, None),
            }
        }
        let are_items_unique = items.route.has_unique_values(|_| true, self.context.get_table_sharing(items.route));
        let result = self.fetch_items(&items, &mut pending_keys, |row_index, stored_item| {
            let Some(stored_item) = stored_item else {
                return response.add_outcome(row_index, RecordOutcome::Absent, None);
            };
            response.row_ids.push((row_index, hash_key(&items.schema, stored_item)));
            let mut outcome = compare_item(&items, row_index, stored_item, are_items_unique, &mut response.diffs);
            if matches!(outcome, RecordOutcome::Different(_))
                && sent_digests.contains(batch.chunk.slots[row_index as usize], compute_digest(stored_item))
            {
                outcome = RecordOutcome::Outdated;
            }
            response.add_outcome(row_index, outcome, None);
        });
        if let Err(error) = result {
            response.target_status = error.into_read_status();
            for row_index in pending_keys.into_values().flatten() {
                response.add_outcome(row_index, RecordOutcome::NotSent, None);
            }
        }
        for group in &mut response.groups {
            group.row_indices.sort_unstable();
        }
        response
    }

    /// Removes each resolved key from `pending_keys`, and calls `on_result` for its records. An item is absent only if
    /// a response neither contains it nor lists its key as unprocessed.
    pub fn fetch_items(
        &self,
        items: &ChunkItems<'_>,
        pending_keys: &mut PendingKeys,
        mut on_result: impl FnMut(u32, Option<&Item>),
    ) -> Result<(), DynamoDbError> {
        let schema = &items.schema;
        let mut attempts_without_progress = 0;
        while !pending_keys.is_empty() {
            let requested_keys: Vec<ItemKey> = pending_keys.keys().take(MAX_READ_BATCH_SIZE).cloned().collect();
            let key_maps: Vec<Item> = requested_keys.iter().map(|key| schema.build_key_map(key)).collect();
            let body = json!({"RequestItems": {&schema.name: {"Keys": key_maps, "ConsistentRead": true}}}).to_string();
            let response: BatchGetItemResponse =
                self.client.send_request("BatchGetItem", &schema.name, body.as_bytes())?;

            let stored_items: HashMap<ItemKey, Item> =
                response.responses.into_values().flatten().map(|item| (schema.extract_key(&item), item)).collect();
            let unprocessed_keys: Vec<ItemKey> = response
                .unprocessed_keys
                .iter()
                .flat_map(BTreeMap::values)
                .flat_map(|unprocessed| &unprocessed.keys)
                .map(|key_map| schema.extract_key(key_map))
                .collect();
            if !stored_items.keys().chain(&unprocessed_keys).all(|key| pending_keys.contains_key(key)) {
                return Err(self.client.create_invalid_response_error("BatchGetItem"));
            }
            for key in requested_keys.iter().filter(|key| !unprocessed_keys.contains(key)) {
                for row_index in pending_keys.remove(key).unwrap_or_default() {
                    on_result(row_index, stored_items.get(key));
                }
            }
            let has_progress = unprocessed_keys.len() < requested_keys.len();
            attempts_without_progress = if has_progress { 0 } else { attempts_without_progress + 1 };
            if attempts_without_progress == MAX_ATTEMPTS_WITHOUT_PROGRESS {
                let message = format!("DynamoDB returned every key of `{}` as unprocessed", schema.name);
                return Err(DynamoDbError::Throttled(message));
            }
            if !unprocessed_keys.is_empty() {
                write::sleep_before_retry(attempts_without_progress);
            }
        }
        Ok(())
    }
}

fn hash_key(schema: &Schema, item: &Item) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one((&schema.name, schema.extract_key(item)))
}

/// Appends to `diffs` if `stored_item` differs from the record's item.
fn compare_item(
    items: &ChunkItems<'_>,
    row_index: u32,
    stored_item: &Item,
    are_items_unique: bool,
    diffs: &mut Vec<RecordDiff>,
) -> RecordOutcome {
    let table_name = &items.schema.name;
    let expected_item = items.build_item(row_index);
    match &list_differing_attributes(&expected_item, stored_item)[..] {
        [] if are_items_unique => RecordOutcome::Same,
        [] => RecordOutcome::EqualAmbiguousOwner(RecordError::new(
            Cause::Conflict,
            format!("`{table_name}` has an equal item with this key, from another row or a run with another ledger"),
        )),
        names => {
            let columns = names.iter().map(|name| name.to_string()).collect();
            diffs.push(RecordDiff { row_index, columns, stored_version: compute_version(stored_item) });
            let message = format!("the item with this key in `{table_name}` differs in {}", names.join(", "));
            RecordOutcome::Different(RecordError::new(Cause::Conflict, message))
        }
    }
}
