//! Prepares a chunk for the target: transforms its rows, sets the failed records aside, and batches the others.
//!
//! `run`, `verify` and `plan` all prepare chunks here, so they agree on what a record is.

use std::sync::Arc;

use crate::binding::BoundJob;
use crate::cancellation::CancellationToken;
use crate::error::Result;
use crate::record::{Batch, Chunk, RecordError};

pub struct PreparedChunk {
    pub chunk: Arc<Chunk>,
    pub batches: Vec<Batch>,
    /// The records that could not be transformed or routed, by row index.
    pub failures: Vec<(u32, RecordError)>,
    is_transformed: Vec<bool>,
}

impl PreparedChunk {
    /// Transforms and batches the rows for which `is_selected` holds. Without `cancellation`, an outage is not retried.
    pub fn new(
        bound_job: &BoundJob,
        chunk: Chunk,
        cancellation: Option<&CancellationToken>,
        is_selected: impl Fn(usize) -> bool,
    ) -> Result<Self> {
        let mut prepared = Self::transform(bound_job, chunk, cancellation)?;
        let row_indices = prepared.select_rows(is_selected);
        prepared.batches = prepared.build_batches(bound_job, &row_indices)?;
        Ok(prepared)
    }

    /// Leaves `batches` empty, for a caller that batches groups of rows separately.
    pub fn transform(bound_job: &BoundJob, mut chunk: Chunk, cancellation: Option<&CancellationToken>) -> Result<Self> {
        let failures = bound_job.tables[chunk.table_index].transformer.transform_chunk(&mut chunk, cancellation)?;
        let mut is_transformed = vec![true; chunk.len()];
        failures.iter().for_each(|(row_index, _)| is_transformed[*row_index as usize] = false);
        Ok(Self { chunk: Arc::new(chunk), batches: Vec::new(), failures, is_transformed })
    }

    /// The indices of the transformed rows for which `is_selected` holds.
    pub fn select_rows(&self, is_selected: impl Fn(usize) -> bool) -> Vec<u32> {
        let indices = (0..self.chunk.len()).filter(|&index| self.is_transformed[index] && is_selected(index));
        indices.map(|index| index as u32).collect()
    }

    /// Adds the records that cannot be routed to `failures`.
    pub fn build_batches(&mut self, bound_job: &BoundJob, row_indices: &[u32]) -> Result<Vec<Batch>> {
        if row_indices.is_empty() {
            return Ok(Vec::new());
        }
        let transformer = &bound_job.tables[self.chunk.table_index].transformer;
        bound_job.target.build_batches(transformer, &self.chunk, row_indices, &mut self.failures)
    }
}
