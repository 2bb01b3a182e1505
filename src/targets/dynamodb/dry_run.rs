//! Detects records whose item key equals that of another record or of an existing item, without writing.

use super::session::{DynamoDbSession, MAX_READ_BATCH_SIZE};
use super::write_limiter::compute_write_units;
use crate::error::{Result, fatal};
use crate::record::{Batch, Cause, RecordError, SentDigests};
use crate::targets::{DryRun, DryRunResults};
use crate::transform::Transformer;

/// Reads are billed, so a dry run looks up at most this many items.
const MAX_LOOKUP_COUNT: usize = 200;

pub struct DynamoDbDryRun<'a> {
    session: DynamoDbSession<'a>,
    lookup_count: usize,
    write_units: usize,
}

impl<'a> DynamoDbDryRun<'a> {
    pub(super) fn new(session: DynamoDbSession<'a>) -> Self {
        Self { session, lookup_count: 0, write_units: 0 }
    }
}

impl DryRun for DynamoDbDryRun<'_> {
    fn validate_batch(&mut self, _: &Transformer, batch: &Batch, results: &mut DryRunResults) -> Result<()> {
        let items = self.session.context.get_batch_items(batch);
        let mut lookup_indices = Vec::new();
        for &row_index in &batch.row_indices {
            self.write_units += items.encode_item(row_index, &mut Vec::new()).map_or(0, compute_write_units);
            if items.build_key(row_index).is_ok_and(|key| !results.insert_unique_value((&items.schema.name, key))) {
                let message = format!("another record has the same key in `{}`", items.schema.name);
                results.conflicts.push((row_index, RecordError::new(Cause::Conflict, message)));
            } else if self.lookup_count < MAX_LOOKUP_COUNT && lookup_indices.len() < MAX_READ_BATCH_SIZE {
                self.lookup_count += 1;
                lookup_indices.push(row_index);
            }
        }
        results.record_conflicts(
            self.session.compare_items(&batch.with_row_indices(lookup_indices), &SentDigests::default()),
        )
    }

    fn preview_record(&mut self, _: &Transformer, single_record_batch: &Batch) -> Result<(String, Vec<u8>)> {
        let items = self.session.context.get_batch_items(single_record_batch);
        let mut item_json = Vec::new();
        items
            .encode_item(single_record_batch.row_indices[0], &mut item_json)
            .map_err(|error| fatal!("{}", error.message))?;
        Ok((items.schema.name.clone(), item_json))
    }

    fn estimate_min_seconds(&self) -> Option<f64> {
        Some(self.write_units as f64 / self.session.context.config.max_write_units_per_second?)
    }
}
