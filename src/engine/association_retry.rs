//! Defers the association rows of a source that is down, so that they delay no other source's.

use std::collections::BTreeMap;
use std::time::Instant;

use super::context::JobContext;
use super::ledger_channel::DeliveredBatch;
use crate::config::Job;
use crate::error::{Error, Result};
use crate::retry::OutageTracker;

pub struct AssociationRetryQueue<'a> {
    context: &'a JobContext<'a>,
    outages_by_source: BTreeMap<usize, Outage>,
    /// Why a source was given up. Its records stay delivered in the ledger, for the next run.
    failure: Option<Error>,
}

struct Outage {
    deliveries: Vec<DeliveredBatch>,
    tracker: OutageTracker,
    retry_at: Instant,
}

/// With one database for all association tables, an outage leaves no other rows to write.
pub fn defers_associations(job: &Job) -> bool {
    job.association.is_none() && job.source.databases.len() > 1
}

impl<'a> AssociationRetryQueue<'a> {
    pub fn new(context: &'a JobContext<'a>) -> Self {
        Self { context, outages_by_source: BTreeMap::new(), failure: None }
    }

    pub fn has_deliveries(&self) -> bool {
        let has_deliveries = |outage: &Outage| !outage.deliveries.is_empty();
        !self.context.cancellation.is_cancelled() && self.outages_by_source.values().any(has_deliveries)
    }

    /// Removes the `deliveries` whose source must still wait, and adds those whose retry is due.
    pub fn exchange_due_deliveries(&mut self, deliveries: &mut Vec<DeliveredBatch>) {
        let tables = &self.context.bound_job.tables;
        let now = Instant::now();
        for (&source_index, outage) in &mut self.outages_by_source {
            if outage.retry_at <= now {
                deliveries.append(&mut outage.deliveries);
            } else {
                let is_affected = |delivery: &mut DeliveredBatch| {
                    tables[delivery.batch.chunk.table_index].source_index == source_index
                };
                outage.deliveries.extend(deliveries.extract_if(.., is_affected));
            }
        }
    }

    /// `deliveries` are of one table.
    pub fn observe_success(&mut self, deliveries: &[DeliveredBatch]) {
        let source_index = self.get_source_index(deliveries);
        let Some(outage) = self.outages_by_source.get_mut(&source_index) else { return };
        let was_waiting = outage.tracker.is_in_outage();
        if was_waiting {
            outage.tracker.record_success();
        }
        if outage.deliveries.is_empty() {
            self.outages_by_source.remove(&source_index);
        }
        if was_waiting {
            self.set_wait_reason(source_index, None);
        }
    }

    /// `deliveries` are of one table. Returns `error` unless it is an outage that this queue handles.
    pub fn defer_deliveries(&mut self, deliveries: &[DeliveredBatch], error: Error) -> Result<()> {
        let job = &self.context.bound_job.job;
        if !error.is_outage() || !defers_associations(job) {
            return Err(error);
        }
        let source_index = self.get_source_index(deliveries);
        let outage = self.outages_by_source.entry(source_index).or_insert_with(|| Outage {
            deliveries: Vec::new(),
            tracker: OutageTracker::new(job.max_outage),
            retry_at: Instant::now(),
        });
        match outage.tracker.get_retry_delay(error.clone()) {
            Ok(delay) => {
                outage.retry_at = Instant::now() + delay;
                outage.deliveries.extend_from_slice(deliveries);
                let reason = outage.tracker.is_in_outage().then_some(error.message.as_str());
                self.set_wait_reason(source_index, reason);
            }
            Err(error) => {
                self.failure.get_or_insert(error);
            }
        }
        Ok(())
    }

    pub fn into_result(self) -> Result<()> {
        self.failure.map_or(Ok(()), Err)
    }

    fn get_source_index(&self, deliveries: &[DeliveredBatch]) -> usize {
        self.context.bound_job.tables[deliveries[0].batch.chunk.table_index].source_index
    }

    fn set_wait_reason(&self, source_index: usize, reason: Option<&str>) {
        let role = &self.context.bound_job.job.source.databases[source_index].endpoint.role;
        self.context.run_handle.set_wait_reason(&format!("association in the {role}"), reason);
    }
}
