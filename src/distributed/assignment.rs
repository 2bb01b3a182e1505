//! An assignment is the subset of one chunk's records that one worker processes. This module defines its request and
//! its result, and reconciles the two. It does no I/O.
//!
//! Two bitmaps mark the queued and the written records. Bit `n` stands for the slot `slots[0] + n`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::ledger::{MetadataLog, Mutation, TransitionData};
use crate::record::{Cause, ChunkId, KeyRange, RecordError, State};

#[derive(Clone, Debug)]
pub struct Assignment {
    /// Index in the coordinator's bound job.
    pub table_index: usize,
    pub chunk_id: ChunkId,
    /// In ascending order.
    pub slots: Vec<u32>,
    pub request: AssignmentRequest,
}

/// The message from the coordinator to a worker.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct AssignmentRequest {
    #[serde(rename = "table")]
    pub table_label: String,
    pub keys: Vec<String>,
    /// A range that contained exactly `keys` when they were read, if one is known.
    #[serde(rename = "bounds")]
    pub key_range: Option<KeyRange>,
    #[serde(rename = "is_doubted")]
    pub is_in_doubt: bool,
}

/// The message from a worker to the coordinator. A record that is neither in it nor in the written bitmap is in doubt.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct AssignmentResult {
    #[serde(rename = "written")]
    written_count: usize,
    /// One for each written record, or empty.
    remote_ids: Vec<String>,
    /// Failed, unknown and skipped records, by index in the assignment.
    #[serde(rename = "troubles")]
    errors: BTreeMap<usize, (State, RecordError)>,
    #[serde(rename = "unsent")]
    unsent_indices: Vec<usize>,
    /// The target tables to which the worker has routed records of this source table.
    #[serde(rename = "places")]
    pub destinations: Vec<(usize, String)>,
}

#[derive(Default)]
pub struct Reconciliation {
    pub mutations: Vec<Mutation>,
    /// The records that were queued but did not reach a final state.
    pub requeued: Vec<Assignment>,
}

fn build_bitmap(bit_indices: impl IntoIterator<Item = u32>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for bit_index in bit_indices {
        bytes.resize(bytes.len().max(bit_index as usize / 8 + 1), 0);
        // Redis numbers the bits of a byte from the most significant.
        bytes[bit_index as usize / 8] |= 0x80 >> (bit_index % 8);
    }
    bytes
}

fn is_bit_set(bitmap: &[u8], bit_index: u32) -> bool {
    bitmap.get(bit_index as usize / 8).is_some_and(|byte| byte & (0x80 >> (bit_index % 8)) != 0)
}

pub fn list_set_bits(bitmap: &[u8]) -> impl Iterator<Item = u32> {
    (0..8 * bitmap.len() as u32).filter(|&bit_index| is_bit_set(bitmap, bit_index))
}

impl Assignment {
    pub fn build_queued_bitmap(&self) -> Vec<u8> {
        build_bitmap(self.slots.iter().map(|slot| slot - self.slots[0]))
    }

    /// Keeps the first `record_count` records, and returns the rest if there are any.
    pub fn split_off(&mut self, record_count: usize) -> Option<Self> {
        let AssignmentRequest { table_label, keys, key_range, is_in_doubt } = &mut self.request;
        if record_count >= keys.len() {
            return None;
        }
        let last_kept_key = keys.get(record_count - 1)?.clone();
        let remaining_range = key_range.as_mut().map(|kept_range| {
            let end_inclusive = std::mem::replace(&mut kept_range.end_inclusive, last_kept_key.clone());
            KeyRange { start_exclusive: Some(last_kept_key), end_inclusive }
        });
        let request = AssignmentRequest {
            table_label: table_label.clone(),
            keys: keys.split_off(record_count),
            key_range: remaining_range,
            is_in_doubt: *is_in_doubt,
        };
        Some(Self { slots: self.slots.split_off(record_count), request, ..*self })
    }

    /// Returns `None` if `indices` is empty.
    pub fn select_records(&self, indices: &[usize], is_in_doubt: bool) -> Option<Self> {
        if indices.is_empty() {
            return None;
        }
        let selects_all = indices.len() == self.slots.len();
        let request = AssignmentRequest {
            table_label: self.request.table_label.clone(),
            keys: indices.iter().map(|&index| self.request.keys[index].clone()).collect(),
            key_range: self.request.key_range.clone().filter(|_| selects_all),
            is_in_doubt,
        };
        Some(Self { slots: indices.iter().map(|&index| self.slots[index]).collect(), request, ..*self })
    }

    pub fn into_in_doubt(mut self) -> Self {
        self.request.is_in_doubt = true;
        self
    }

    /// A mutation that sets every record to `state`.
    pub fn build_mutation(&self, state: State) -> Mutation {
        Mutation::SetState { chunk: self.chunk_id, slots: self.slots.clone(), state, detail: TransitionData::None }
    }

    /// Two lost bitmaps would be equal, so `queued_bitmap` is validated against `slots` and `written_bitmap` against
    /// `result`. If either check fails, every record is requeued as in doubt.
    pub fn reconcile_result(
        self,
        queued_bitmap: &[u8],
        written_bitmap: &[u8],
        mut result: AssignmentResult,
    ) -> Reconciliation {
        let is_written = |index: &usize| is_bit_set(written_bitmap, self.slots[*index] - self.slots[0]);
        let (written_indices, other_indices): (Vec<usize>, Vec<usize>) = (0..self.slots.len()).partition(is_written);
        if queued_bitmap != self.build_queued_bitmap()
            || written_indices.len() != result.written_count
            || list_set_bits(written_bitmap).count() != result.written_count
        {
            return Reconciliation { mutations: Vec::new(), requeued: vec![self.into_in_doubt()] };
        }
        let set_state = |indices: &[usize], state, detail| Mutation::SetState {
            chunk: self.chunk_id,
            slots: indices.iter().map(|&index| self.slots[index]).collect(),
            state,
            detail,
        };
        let remote_ids = TransitionData::RemoteIds(result.remote_ids.iter().map(String::as_str).collect());
        let mut mutations = vec![set_state(&written_indices, State::Done, remote_ids)];
        let mut unsent_indices = Vec::new();
        let mut in_doubt_indices = Vec::new();
        for index in other_indices {
            if let Some((state, record_error)) = result.errors.remove(&index) {
                mutations.push(set_state(&[index], state, TransitionData::Error(record_error)));
            } else if !self.request.is_in_doubt && result.unsent_indices.binary_search(&index).is_ok() {
                unsent_indices.push(index);
            } else {
                in_doubt_indices.push(index);
            }
        }
        mutations.push(set_state(&unsent_indices, State::Unsent, TransitionData::None));
        let requeued = [self.select_records(&in_doubt_indices, true), self.select_records(&unsent_indices, false)];
        Reconciliation { mutations, requeued: requeued.into_iter().flatten().collect() }
    }
}

impl AssignmentResult {
    /// Also returns the written bitmap. `bit_indices` holds the bit of each record in `states`.
    pub fn from_states(
        states: &[State],
        metadata_log: &MetadataLog,
        bit_indices: &[u32],
        was_in_doubt: bool,
    ) -> (Self, Vec<u8>) {
        let mut result = Self::default();
        let mut written_bits = Vec::new();
        for (index, (&state, metadata)) in states.iter().zip(metadata_log.resolve_by_slot(states)).enumerate() {
            match state {
                State::Done => {
                    written_bits.push(bit_indices[index]);
                    result.remote_ids.push(metadata.remote_id.to_owned());
                }
                State::Unsent if !was_in_doubt => result.unsent_indices.push(index),
                State::Unsent | State::Sending | State::Delivered => {}
                State::Failed | State::Unknown | State::Skipped => {
                    let record_error =
                        RecordError { cause: Cause::from_code(metadata.cause), message: metadata.message.to_owned() };
                    result.errors.insert(index, (state, record_error));
                }
            }
        }
        if result.remote_ids.iter().all(String::is_empty) {
            result.remote_ids.clear();
        }
        result.written_count = written_bits.len();
        (result, build_bitmap(written_bits))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn each_record_is_finalized_as_reported_or_requeued(
            records in prop::collection::btree_map(0u32..60, prop::sample::select(&State::ALL[..]), 1..30),
            is_queued_bitmap_lost in prop::bool::weighted(0.2),
            is_written_bitmap_lost in prop::bool::weighted(0.2),
        ) {
            let assignment = Assignment {
                table_index: 0,
                chunk_id: ChunkId { table: 0, number: 0 },
                slots: records.keys().copied().collect(),
                request: AssignmentRequest { keys: records.keys().map(u32::to_string).collect(), ..Default::default() },
            };
            let states = Vec::from_iter(records.values().copied());
            let mut queued_bitmap = assignment.build_queued_bitmap();
            let bit_indices = Vec::from_iter(list_set_bits(&queued_bitmap));
            let (result, mut written_bitmap) =
                AssignmentResult::from_states(&states, &MetadataLog::default(), &bit_indices, false);
            let is_intact = !is_queued_bitmap_lost && (!is_written_bitmap_lost || written_bitmap.is_empty());
            if is_queued_bitmap_lost {
                queued_bitmap.clear();
            }
            if is_written_bitmap_lost {
                written_bitmap.clear();
            }

            let reconciliation = assignment.reconcile_result(&queued_bitmap, &written_bitmap, result);
            let mut actual = Vec::new();
            for mutation in reconciliation.mutations {
                let Mutation::SetState { slots, state, .. } = mutation else { panic!("expected a state change") };
                if !state.is_pending() {
                    actual.extend(slots.into_iter().map(|slot| (slot, state)));
                }
            }
            for Assignment { slots, request, .. } in reconciliation.requeued {
                prop_assert_eq!(Vec::from_iter(slots.iter().map(u32::to_string)), request.keys);
                let state = if request.is_in_doubt { State::Sending } else { State::Unsent };
                actual.extend(slots.into_iter().map(|slot| (slot, state)));
            }
            actual.sort_by_key(|(slot, _)| *slot);
            let expected = records.into_iter().map(|(slot, state)| {
                (slot, if is_intact && state != State::Delivered { state } else { State::Sending })
            });
            prop_assert_eq!(actual, Vec::from_iter(expected));
        }
    }
}
