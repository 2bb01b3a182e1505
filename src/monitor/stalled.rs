//! Finds the records that have been in flight for longer than `stuck_after`.

use std::time::{Duration, Instant};

use hashbrown::HashMap;
use serde::Serialize;

use crate::error::Result;
use crate::ledger::{Ledger, LedgerWriter};
use crate::record::{ChunkId, State, split_key};
use crate::retry::format_duration;

/// The number of stalled records, and a description of the oldest. The field names are public JSON.
#[derive(Clone, Debug, Serialize)]
pub struct StalledRecords {
    pub records: u64,
    /// The oldest record's time in flight.
    pub seconds: u64,
    pub table: String,
    pub key: Vec<String>,
    /// The target has stored the record, and only its association row is missing.
    pub delivered: bool,
}

impl std::fmt::Display for StalledRecords {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            formatter,
            "{} stuck; the oldest, {} of {}, has waited {} for {}",
            if self.records == 1 { "1 record is".to_owned() } else { format!("{} records are", self.records) },
            self.key.join(", "),
            self.table,
            format_duration(Duration::from_secs(self.seconds)),
            if self.delivered { "its association row" } else { "the target" }
        )
    }
}

#[derive(Default)]
pub struct InFlightAges {
    /// For each slot of each open chunk, the seconds since its record was first seen in flight.
    ages_by_chunk: HashMap<ChunkId, Vec<Option<f32>>>,
    updated_at: Option<Instant>,
}

#[derive(Clone, Copy)]
struct StalledRecord {
    age_seconds: f32,
    chunk_id: ChunkId,
    slot: usize,
    state: State,
}

impl InFlightAges {
    /// Updates the ages, which do not advance while `is_paused`, and reports those above `stuck_after`.
    pub fn find_stalled_records(
        &mut self,
        ledger_writer: &LedgerWriter<'_>,
        ledger: &Ledger,
        stuck_after: Duration,
        is_paused: bool,
    ) -> Result<Option<StalledRecords>> {
        let elapsed_seconds = match self.updated_at.replace(Instant::now()) {
            Some(updated_at) if !is_paused => updated_at.elapsed().as_secs_f32(),
            _ => 0.0,
        };
        let mut previous_ages = std::mem::take(&mut self.ages_by_chunk);
        let mut stalled_count = 0;
        let mut oldest: Option<StalledRecord> = None;
        for (chunk_id, states) in ledger_writer.open_chunks() {
            let mut ages = previous_ages.remove(&chunk_id).unwrap_or_else(|| vec![None; states.len()]);
            for (slot, (age, &state)) in ages.iter_mut().zip(states).enumerate() {
                if !matches!(state, State::Sending | State::Delivered) {
                    *age = None;
                    continue;
                }
                let age_seconds = age.map_or(0.0, |seconds| seconds + elapsed_seconds);
                *age = Some(age_seconds);
                if age_seconds > stuck_after.as_secs_f32() {
                    stalled_count += 1;
                    if oldest.is_none_or(|oldest| oldest.age_seconds < age_seconds) {
                        oldest = Some(StalledRecord { age_seconds, chunk_id, slot, state });
                    }
                }
            }
            self.ages_by_chunk.insert(chunk_id, ages);
        }
        let Some(oldest) = oldest else { return Ok(None) };
        Ok(Some(StalledRecords {
            records: stalled_count,
            seconds: oldest.age_seconds as u64,
            table: ledger_writer.get_table(oldest.chunk_id.table).map_or_default(|table| table.format_label()),
            key: split_key(ledger.load_keys(oldest.chunk_id)?.get(oldest.slot)).map(Into::into).collect(),
            delivered: oldest.state == State::Delivered,
        }))
    }
}
