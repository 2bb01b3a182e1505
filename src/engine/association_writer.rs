//! The association stage: writes the rows of recently delivered records, across chunks, so that a fast target gets bulk
//! loads.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crossbeam::channel::Receiver;

use super::association_retry::{AssociationRetryQueue, defers_associations};
use super::context::JobContext;
use super::interruption::Interruptions;
use super::ledger_channel::{DeliveredBatch, LedgerSender};
use crate::error::Result;
use crate::failpoint;
use crate::ledger::TransitionData;
use crate::monitor::StageMetrics;
use crate::mysql::Writer;
use crate::record::State;

const BATCHING_INTERVAL: Duration = Duration::from_millis(50);
const MAX_BATCHED_ROWS: usize = 20_000;

pub struct AssociationWriter<'a> {
    context: &'a JobContext<'a>,
    ledger_sender: LedgerSender<'a>,
    interruptions: &'a Interruptions,
    overwrites_rows: bool,
    writers_by_address: BTreeMap<String, Writer>,
}

impl<'a> AssociationWriter<'a> {
    pub fn new(
        context: &'a JobContext<'a>,
        ledger_sender: LedgerSender<'a>,
        interruptions: &'a Interruptions,
        overwrites_rows: bool,
    ) -> Self {
        Self { context, ledger_sender, interruptions, overwrites_rows, writers_by_address: BTreeMap::new() }
    }

    pub fn run(mut self, receiver: &Receiver<Vec<DeliveredBatch>>, metrics: &StageMetrics) -> Result<()> {
        let mut retry_queue = AssociationRetryQueue::new(self.context);
        while let Some(mut deliveries) = receive_deliveries(receiver, retry_queue.has_deliveries()) {
            retry_queue.exchange_due_deliveries(&mut deliveries);
            // Key order is the cheapest for the table's index.
            deliveries.sort_by_key(|DeliveredBatch { batch, .. }| (batch.chunk.id, batch.row_indices.first().copied()));
            for table_deliveries in deliveries.chunk_by(|a, b| a.batch.chunk.table_index == b.batch.chunk.table_index) {
                if let Err(error) = metrics.association_timer.time_operation(|| self.write_rows(table_deliveries)) {
                    retry_queue.defer_deliveries(table_deliveries, error)?;
                    continue;
                }
                retry_queue.observe_success(table_deliveries);
                failpoint::trigger_failpoint("linked");
                for DeliveredBatch { batch, .. } in table_deliveries {
                    self.ledger_sender.set_state(batch, State::Done, TransitionData::None);
                }
            }
        }
        retry_queue.into_result()
    }

    /// `deliveries` are of one table.
    fn write_rows(&mut self, deliveries: &[DeliveredBatch]) -> Result<()> {
        let bound_job = self.context.bound_job;
        let Some(association) = &bound_job.tables[deliveries[0].batch.chunk.table_index].association else {
            return Ok(());
        };
        let mut rows = association.create_rows();
        for DeliveredBatch { batch, remote_ids } in deliveries {
            for (index, (key, &row_index)) in batch.iter_keys().zip(&batch.row_indices).enumerate() {
                let remote_id = (!remote_ids.is_empty()).then(|| remote_ids.get(index));
                association.add_row(&mut rows, key, batch.chunk.guids[row_index as usize].as_value_ref(), remote_id);
            }
        }
        let endpoint = &association.endpoint;
        let writer = self.writers_by_address.entry(endpoint.address()).or_insert_with(|| Writer::new(endpoint));
        let mut write_rows = || association.write_rows(writer, &rows, self.overwrites_rows);
        if defers_associations(&bound_job.job) {
            return write_rows();
        }
        self.context.retry_during_outage("association", || {
            write_rows().inspect_err(|_| self.interruptions.observe_disconnect())
        })
    }
}

/// Blocks until there are deliveries. With `has_deferred`, it returns after one interval even if there are none.
fn receive_deliveries(receiver: &Receiver<Vec<DeliveredBatch>>, has_deferred: bool) -> Option<Vec<DeliveredBatch>> {
    let count_rows =
        |deliveries: &[DeliveredBatch]| deliveries.iter().map(|delivery| delivery.batch.len()).sum::<usize>();
    let mut deliveries = if has_deferred {
        std::thread::sleep(BATCHING_INTERVAL);
        Vec::new()
    } else {
        receiver.recv().ok()?
    };
    let deadline = Instant::now() + BATCHING_INTERVAL;
    let mut row_count = count_rows(&deliveries);
    while row_count < MAX_BATCHED_ROWS
        && let Ok(received) = receiver.recv_deadline(deadline)
    {
        row_count += count_rows(&received);
        deliveries.extend(received);
    }
    Some(deliveries)
}
