//! The ledger's on-disk format. Any change here needs a new [`VERSION`] and a migration from the old one.
//!
//! | Key | Value |
//! |---|---|
//! | `v`, `n` | the format's version; the last commit's serial number |
//! | `m` name `\0` page | a job-level metadata value |
//! | `t` table | a `TableCheckpoint` |
//! | `h` table chunk | a `ChunkHeader` |
//! | `k`, `s` or `o`, table chunk page | the chunk's keys, states or `MetadataLog` |
//! | `d` table chunk page | digests of the chunk's records, while some are pending |
//! | `p`, a `t` or `h` key, page | a value of more than one page, which is empty under its own key |
//!
//! Numbers in keys are big-endian `u32`. Values are bincode. Pages are slices of zstd frames.

use std::collections::BTreeMap;

use bincode::config::{Config, standard};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Result, fatal};
use crate::record::{Cause, ChunkId, Counts, KeyRange, State, StringList, TableId};

pub const VERSION: u32 = 1;
/// Format 1 with `p` entries. A ledger is raised to it only when it needs one.
pub const OVERFLOW_VERSION: u32 = 2;
pub const OVERFLOW_PREFIX: [u8; 1] = *b"p";
pub const VERSION_KEY: [u8; 1] = *b"v";
pub const SERIAL_KEY: [u8; 1] = *b"n";
pub const TABLE_PREFIX: [u8; 1] = *b"t";

/// Keeps a corrupt run length from exhausting memory.
const MAX_CHUNK_RECORDS: usize = 1 << 24;

/// The first byte of the storage key of each part of a chunk.
#[derive(Clone, Copy)]
#[repr(u8)]
pub enum KeyPrefix {
    Header = b'h',
    Keys = b'k',
    States = b's',
    Metadata = b'o',
    Digests = b'd',
}

impl KeyPrefix {
    pub const ALL: [Self; 5] = [Self::Header, Self::Keys, Self::States, Self::Metadata, Self::Digests];

    pub fn to_table_key(self, table: TableId) -> Vec<u8> {
        to_numbered_key(&[self as u8], table)
    }

    pub fn to_chunk_key(self, chunk: ChunkId) -> Vec<u8> {
        to_numbered_key(&self.to_table_key(chunk.table), chunk.number)
    }
}

pub fn to_numbered_key(prefix: &[u8], number: u32) -> Vec<u8> {
    [prefix, &number.to_be_bytes()].concat()
}

pub fn to_overflow_key(key: &[u8]) -> Vec<u8> {
    [&OVERFLOW_PREFIX, key].concat()
}

pub fn to_metadata_key(name: &str) -> Vec<u8> {
    [b"m", name.as_bytes(), b"\0"].concat()
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TableCheckpoint {
    pub source: String,
    pub name: String,
    pub key: Vec<String>,
    /// The cursors: the ranges that are still to be read for the first time.
    pub unread_ranges: Vec<KeyRange>,
    /// The greatest key that the spans and `unread` cover.
    pub max_key: Option<String>,
    pub estimated_rows: u64,
    /// A run has read every key, and finalized the target.
    pub is_complete: bool,
    /// The job file no longer lists it.
    pub is_removed: bool,
}

impl TableCheckpoint {
    /// For messages: `users`, or `eu/users`.
    pub fn format_label(&self) -> String {
        if self.source.is_empty() { self.name.clone() } else { format!("{}/{}", self.source, self.name) }
    }

    /// The estimated final record count, given `read_count` records so far.
    pub fn estimate_record_count(&self, read_count: u64) -> u64 {
        if self.unread_ranges.is_empty() { read_count } else { read_count.max(self.estimated_rows) }
    }
}

/// The job settings that read-only commands need, stored so that those commands need none of the job's secrets.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobMetadata {
    pub namespace: Option<uuid::Uuid>,
    pub has_remote_ids: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ChunkHeader {
    /// The number of the first chunk of its span. Only that chunk stores the span's key range.
    pub span: u32,
    pub range: Option<KeyRange>,
    /// The minimum and maximum key, ordered by length and then by bytes.
    pub key_extent: (String, String),
    pub counts: Counts,
    /// The number of records for each [`Cause`] code.
    pub cause_counts: BTreeMap<String, u64>,
    pub state_page_count: u32,
    pub metadata_page_count: u32,
    /// The number of zstd frames in the metadata log.
    pub metadata_frame_count: u32,
}

impl ChunkHeader {
    pub fn compute_key_extent<'a>(keys: impl Iterator<Item = &'a str> + Clone) -> (String, String) {
        let (_, min_key) = keys.clone().map(to_sort_key).min().unwrap_or_default();
        let (_, max_key) = keys.map(to_sort_key).max().unwrap_or_default();
        (min_key.to_owned(), max_key.to_owned())
    }

    pub fn has_cause(&self, cause: &Cause) -> bool {
        self.cause_counts.contains_key(&*cause.to_code())
    }

    /// False only if the chunk has no key from `min_key` to `max_key`.
    pub fn may_contain(&self, min_key: &str, max_key: &str) -> bool {
        to_sort_key(&self.key_extent.0) <= to_sort_key(max_key)
            && to_sort_key(min_key) <= to_sort_key(&self.key_extent.1)
    }
}

/// Any total order is correct. This one keeps consecutive integers adjacent.
fn to_sort_key(key: &str) -> (usize, &str) {
    (key.len(), key)
}

/// A record's data other than its state. A later entry replaces an earlier one. An empty string means no value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RecordMetadata<'a> {
    pub remote_id: &'a str,
    /// Only an adopted GUID is stored. The others are derived from the key.
    pub guid: &'a str,
    /// The code of a [`Cause`].
    pub cause: &'a str,
    pub message: &'a str,
}

impl RecordMetadata<'_> {
    pub fn get_cause(&self) -> Option<Cause> {
        (!self.cause.is_empty()).then(|| Cause::from_code(self.cause))
    }
}

/// A chunk's append-only log of `(SlotOffset, RecordMetadata)` entries. Each frame starts with an absolute slot.
#[derive(Default)]
pub struct MetadataLog {
    pub(super) bytes: Vec<u8>,
    last_slot: Option<u32>,
}

#[derive(Serialize, Deserialize)]
enum SlotOffset {
    Absolute(u32),
    Delta(u32),
}

impl MetadataLog {
    pub(super) fn from_bytes(bytes: Vec<u8>) -> Option<Self> {
        let log = Self { bytes, last_slot: None };
        log.for_each_entry(|_, _| {})?;
        Some(log)
    }

    pub(super) fn push(&mut self, slot: u32, metadata: RecordMetadata<'_>) -> Result<()> {
        let previous_slot = self.last_slot.replace(slot);
        let offset = match previous_slot.and_then(|previous_slot| slot.checked_sub(previous_slot)) {
            Some(delta) => SlotOffset::Delta(delta),
            None => SlotOffset::Absolute(slot),
        };
        bincode::serde::encode_into_std_write((offset, metadata), &mut self.bytes, get_bincode_config())
            .map(drop)
            .map_err(to_encode_error)
    }

    /// Each slot's latest entry, if it matches the slot's state: an error entry applies only to a state that has a
    /// cause.
    pub fn resolve_by_slot(&self, states: &[State]) -> Vec<RecordMetadata<'_>> {
        let mut entries = vec![RecordMetadata::default(); states.len()];
        self.for_each_entry(|slot, metadata| {
            if let Some(state) = states.get(slot) {
                let is_current = state.has_error() != metadata.cause.is_empty();
                entries[slot] = if is_current { metadata } else { RecordMetadata::default() };
            }
        });
        entries
    }

    fn for_each_entry<'a>(&'a self, mut visit: impl FnMut(usize, RecordMetadata<'a>)) -> Option<()> {
        let mut rest = self.bytes.as_slice();
        let mut slot = 0u32;
        while !rest.is_empty() {
            let ((offset, metadata), length) =
                bincode::serde::borrow_decode_from_slice(rest, get_bincode_config()).ok()?;
            slot = match offset {
                SlotOffset::Absolute(slot) => slot,
                SlotOffset::Delta(delta) => slot.checked_add(delta)?,
            };
            visit(slot as usize, metadata);
            rest = &rest[length..];
        }
        Some(())
    }
}

/// The limit keeps a corrupt length from exhausting memory.
fn get_bincode_config() -> impl Config {
    standard().with_limit::<{ 256 << 20 }>()
}

fn to_encode_error(error: bincode::error::EncodeError) -> crate::error::Error {
    fatal!("cannot encode a page of the ledger: {error}")
}

pub fn encode<T: Serialize>(value: &T) -> Result<Vec<u8>> {
    bincode::serde::encode_to_vec(value, get_bincode_config()).map_err(to_encode_error)
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let (value, length) = bincode::serde::decode_from_slice(bytes, get_bincode_config()).ok()?;
    (length == bytes.len()).then_some(value)
}

/// Decodes concatenated values.
pub fn decode_sequence<T: DeserializeOwned>(mut bytes: &[u8]) -> Option<Vec<T>> {
    let mut values = Vec::new();
    while !bytes.is_empty() {
        let (value, length) = bincode::serde::decode_from_slice(bytes, get_bincode_config()).ok()?;
        values.push(value);
        bytes = &bytes[length..];
    }
    Some(values)
}

/// Prefix compression: each key is the length of the prefix that it shares with the previous key, and its suffix.
/// Consecutive integers then compress to almost nothing.
pub fn pack_keys(keys: &StringList) -> Result<Vec<u8>> {
    let mut lengths = Vec::with_capacity(keys.len());
    let mut suffixes = String::new();
    let mut previous = "";
    for key in keys.iter() {
        let equal_bytes = key.bytes().zip(previous.bytes()).take_while(|(left, right)| left == right).count();
        let prefix_length = key.floor_char_boundary(equal_bytes);
        lengths.push((prefix_length as u32, (key.len() - prefix_length) as u32));
        suffixes.push_str(&key[prefix_length..]);
        previous = key;
    }
    encode(&(lengths, suffixes))
}

pub fn unpack_keys(bytes: &[u8]) -> Option<StringList> {
    let (lengths, suffixes): (Vec<(u32, u32)>, String) = decode(bytes)?;
    let mut keys = StringList::default();
    let mut key = String::new();
    let mut suffixes = suffixes.as_str();
    for (prefix_length, length) in lengths {
        key.truncate(key.get(..prefix_length as usize)?.len());
        let (suffix, remaining_suffixes) = suffixes.split_at_checked(length as usize)?;
        key.push_str(suffix);
        keys.push(&key);
        suffixes = remaining_suffixes;
    }
    Some(keys)
}

/// Run-length encoding: pairs of a state and a record count.
pub fn pack_states(states: &[State]) -> Result<Vec<u8>> {
    encode(&states.chunk_by(|a, b| a == b).map(|run| (run[0] as u8, run.len() as u32)).collect::<Vec<_>>())
}

pub fn unpack_states(bytes: &[u8]) -> Option<Vec<State>> {
    let mut states = Vec::new();
    for (state, run_length) in decode::<Vec<(u8, u32)>>(bytes)? {
        let length = states.len() + run_length as usize;
        if length > MAX_CHUNK_RECORDS {
            return None;
        }
        states.resize(length, *State::ALL.get(usize::from(state))?);
    }
    Some(states)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn packed_keys_round_trip(keys in prop::collection::vec("[aéè0-2]{0,5}", 0..40)) {
            let keys: StringList = keys.iter().map(String::as_str).collect();
            prop_assert_eq!(unpack_keys(&pack_keys(&keys).unwrap()), Some(keys));
        }

        #[test]
        fn packed_states_round_trip(states in prop::collection::vec(prop::sample::select(&State::ALL[..]), 0..40)) {
            prop_assert_eq!(unpack_states(&pack_states(&states).unwrap()), Some(states));
        }

        #[test]
        fn decoding_random_bytes_does_not_panic(bytes in prop::collection::vec(0u8..8, 0..30)) {
            let keys = unpack_keys(&bytes).map_or(0, |keys| keys.len());
            let entry_count = MetadataLog::from_bytes(bytes.clone()).map_or(0, |log| log.resolve_by_slot(&[State::Done]).len()); prop_assert!(keys <= bytes.len() && entry_count <= 1);
        }
    }

    #[test]
    fn state_numbers_key_prefixes_and_job_metadata_layout_do_not_change() {
        use State::*;
        assert_eq!(
            [Unsent, Sending, Delivered, Done, Failed, Unknown, Skipped].map(|state| state as u8),
            [0, 1, 2, 3, 4, 5, 6]
        );
        assert_eq!(State::ALL.map(|state| state as u8), [0, 1, 2, 3, 4, 5, 6]);
        let parts = [KeyPrefix::Header, KeyPrefix::Keys, KeyPrefix::States, KeyPrefix::Metadata, KeyPrefix::Digests];
        assert_eq!(parts.map(|key_prefix| key_prefix as u8), *b"hksod");
        assert_eq!([VERSION_KEY, SERIAL_KEY, TABLE_PREFIX, OVERFLOW_PREFIX].concat(), b"vntp");
        let job_metadata = JobMetadata { namespace: Some(uuid::Uuid::from_bytes([7; 16])), has_remote_ids: false };
        crate::ledger::assert_layout(&job_metadata, &(Some(vec![7u8; 16]), false));
    }

    #[test]
    fn the_bytes_of_format_1_do_not_change() {
        let bounds = KeyRange { start_exclusive: Some("1".into()), end_inclusive: "9".into() };
        let header = ChunkHeader {
            span: 2,
            range: Some(bounds.clone()),
            key_extent: ("2".into(), "8".into()),
            counts: Counts { read: 300, done: 1, failed: 2, unknown: 3, skipped: 4, pending: 5 },
            cause_counts: [("c".to_owned(), 2)].into(),
            state_page_count: 1,
            metadata_page_count: 6,
            metadata_frame_count: 7,
        };
        let table = TableCheckpoint {
            source: "s".into(),
            name: "t".into(),
            key: vec!["k".into()],
            unread_ranges: vec![bounds],
            max_key: None,
            estimated_rows: 3,
            is_complete: true,
            is_removed: false,
        };
        let mut log = MetadataLog::default();
        log.push(4, RecordMetadata { remote_id: "r", ..RecordMetadata::default() }).unwrap();
        log.push(6, RecordMetadata { guid: "g", cause: "c", message: "m", ..RecordMetadata::default() }).unwrap();

        assert_eq!(hex::encode(encode(&header).unwrap()), "0201010131013901320138fb2c01010203040501016302010607");
        assert_eq!(hex::encode(encode(&table).unwrap()), "0173017401016b01010131013900030100");
        assert_eq!(hex::encode(log.bytes), "0004017200000001020001670163016d");
        assert_eq!(hex::encode(pack_keys(&["10", "11"].into_iter().collect()).unwrap()), "020002010103313031");
        assert_eq!(hex::encode(pack_states(&[State::Done, State::Done, State::Failed]).unwrap()), "0203020401");
    }
}
