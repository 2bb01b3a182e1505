//! The ledger's only writer. It applies mutations in memory and writes their result in one commit.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU32;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry as MapEntry;

use super::format::{self, ChunkHeader, KeyPrefix, MetadataLog, RecordMetadata, TableCheckpoint};
use super::store::{WriteBatch, compress};
use super::{ChunkState, Ledger};
use crate::error::{Result, fatal};
use crate::record::{ChunkId, Counts, KeyRange, RecordError, State, StringList, TableId};

/// A metadata log with more zstd frames than this is compacted into one when its chunk is finished.
const MAX_METADATA_FRAMES: u32 = 16;

pub enum Mutation {
    /// Replaces an unread range by the two `parts`.
    SplitRange {
        table: TableId,
        parts: [KeyRange; 2],
    },
    AddChunk(Box<NewChunk>),
    /// Appends to the digests of a chunk that has pending records.
    AddDigests {
        chunk: ChunkId,
        compressed: Vec<u8>,
    },
    /// Sets the records in `slots` to `state`.
    SetState {
        chunk: ChunkId,
        slots: Vec<u32>,
        state: State,
        detail: TransitionData,
    },
}

pub enum TransitionData {
    None,
    Error(RecordError),
    /// One for each slot, or empty.
    RemoteIds(StringList),
    Adopted {
        guids: StringList,
        remote_ids: StringList,
    },
}

pub enum ChunkRange {
    /// The chunk is the first read of this range, and advances the cursor past it.
    New(KeyRange),
    /// The chunk's keys were found later, within the span of this number.
    Within(u32),
}

pub struct NewChunk {
    id: ChunkId,
    header: ChunkHeader,
    packed_keys: Vec<u8>,
}

impl NewChunk {
    /// The approximate number of bytes that a chunk with `keys` adds to the ledger.
    pub fn estimate_bytes(keys: &StringList) -> Result<u64> {
        const HEADER_AND_STATE_BYTES: usize = 256;
        Ok((compress(&format::pack_keys(keys)?)?.len() + HEADER_AND_STATE_BYTES) as u64)
    }

    /// Encodes and compresses `keys` on the caller's thread, not the writer's.
    pub fn create_mutation(id: ChunkId, span: ChunkRange, keys: &StringList) -> Result<Mutation> {
        let (span, range) = match span {
            ChunkRange::New(bounds) => (id.number, Some(bounds)),
            ChunkRange::Within(span) => (span, None),
        };
        let mut header = ChunkHeader {
            span,
            range,
            key_extent: ChunkHeader::compute_key_extent(keys.iter()),
            ..ChunkHeader::default()
        };
        header.counts.add_records(State::Unsent, keys.len() as u64);
        Ok(Mutation::AddChunk(Box::new(Self { id, header, packed_keys: compress(&format::pack_keys(keys)?)? })))
    }
}

pub struct LedgerWriter<'a> {
    ledger: &'a Ledger,
    tables: BTreeMap<TableId, TableState>,
    /// The chunks that have pending records or uncommitted changes.
    open_chunks: HashMap<ChunkId, OpenChunk>,
    batch: WriteBatch,
    changed_tables: BTreeSet<TableId>,
    changed_chunks: BTreeSet<ChunkId>,
}

struct TableState {
    checkpoint: TableCheckpoint,
    counts: Counts,
}

struct OpenChunk {
    header: ChunkHeader,
    states: Vec<State>,
    causes: SlotCauses,
    new_metadata: MetadataLog,
    digest_page_count: u32,
}

/// The cause of each record that has one. Each name is stored once, since a retry may reopen millions of records.
#[derive(Default)]
struct SlotCauses {
    names: Vec<String>,
    /// By slot: an index into `names`, plus one. Slots beyond its end have no cause.
    indexes: Vec<Option<NonZeroU32>>,
}

impl<'a> LedgerWriter<'a> {
    pub fn open(ledger: &'a Ledger) -> Result<Self> {
        let mut tables = BTreeMap::new();
        for (id, checkpoint) in ledger.load_tables()? {
            let mut counts = Counts::default();
            for (_, header) in ledger.load_headers(id)? {
                counts += header.counts;
            }
            tables.insert(id, TableState { checkpoint, counts });
        }
        Ok(Self {
            ledger,
            tables,
            open_chunks: HashMap::new(),
            batch: WriteBatch::default(),
            changed_tables: BTreeSet::new(),
            changed_chunks: BTreeSet::new(),
        })
    }

    pub fn tables(&self) -> impl Iterator<Item = (TableId, &TableCheckpoint)> {
        self.tables.iter().map(|(id, table)| (*id, &table.checkpoint))
    }

    pub fn get_table(&self, id: TableId) -> Option<&TableCheckpoint> {
        self.tables.get(&id).map(|table| &table.checkpoint)
    }

    pub fn get_counts(&self, table: TableId) -> Counts {
        self.tables.get(&table).map_or_default(|table| table.counts)
    }

    /// The record states of each chunk that has pending records.
    pub fn open_chunks(&self) -> impl Iterator<Item = (ChunkId, &[State])> {
        self.open_chunks.iter().map(|(id, chunk)| (*id, chunk.states.as_slice()))
    }

    pub fn add_table(&mut self, checkpoint: TableCheckpoint) -> TableId {
        let id = self.tables.keys().next_back().map_or(0, |last| last + 1);
        self.tables.insert(id, TableState { checkpoint, counts: Counts::default() });
        self.changed_tables.insert(id);
        id
    }

    pub fn update_table(&mut self, id: TableId, update: impl FnOnce(&mut TableCheckpoint)) {
        if let Some(TableState { checkpoint, .. }) = self.tables.get_mut(&id) {
            let previous = checkpoint.clone();
            update(checkpoint);
            if *checkpoint != previous {
                self.changed_tables.insert(id);
            }
        }
    }

    /// Marks the whole table as unread and deletes its chunks, none of which may be open.
    pub fn clear_table(&mut self, id: TableId) -> Result<()> {
        self.update_table(id, |checkpoint| {
            checkpoint.unread_ranges = checkpoint
                .max_key
                .iter()
                .map(|end| KeyRange { start_exclusive: None, end_inclusive: end.clone() })
                .collect();
            checkpoint.is_complete = false;
        });
        self.tables.entry(id).and_modify(|table| table.counts = Counts::default());
        self.changed_tables.insert(id);
        for key_prefix in KeyPrefix::ALL {
            self.ledger.store.remove_all(&key_prefix.to_table_key(id), &mut self.batch)?;
        }
        Ok(())
    }

    pub fn apply(&mut self, mutation: Mutation) -> Result<()> {
        match mutation {
            Mutation::SplitRange { table, parts } => self.update_table(table, |checkpoint| {
                checkpoint.unread_ranges.retain(|range| range.end_inclusive != parts[1].end_inclusive);
                checkpoint.unread_ranges.extend(parts);
            }),
            Mutation::SetState { slots, .. } if slots.is_empty() => {}
            Mutation::AddChunk(chunk) => self.add_chunk(*chunk),
            Mutation::AddDigests { chunk: id, compressed } => {
                let chunk = OpenChunk::get_or_load(&mut self.open_chunks, self.ledger, id)?;
                chunk.digest_page_count =
                    self.batch.put_pages(&KeyPrefix::Digests.to_chunk_key(id), chunk.digest_page_count, &compressed);
                self.changed_chunks.insert(id);
            }
            Mutation::SetState { chunk, slots, state, detail } => self.set_states(chunk, &slots, state, &detail)?,
        }
        Ok(())
    }

    fn add_chunk(&mut self, NewChunk { id, header, packed_keys }: NewChunk) {
        self.update_table(id.table, |checkpoint| {
            checkpoint.is_complete = false;
            let Some(read_range) = &header.range else { return };
            let Some(index) =
                checkpoint.unread_ranges.iter().position(|range| range.start_exclusive == read_range.start_exclusive)
            else {
                return;
            };
            if checkpoint.unread_ranges[index].end_inclusive == read_range.end_inclusive {
                checkpoint.unread_ranges.remove(index);
            } else {
                checkpoint.unread_ranges[index].start_exclusive = Some(read_range.end_inclusive.clone());
            }
        });
        self.tables.entry(id.table).and_modify(|table| table.counts += header.counts);
        self.batch.put_pages(&KeyPrefix::Keys.to_chunk_key(id), 0, &packed_keys);
        let states = vec![State::Unsent; header.counts.read as usize];
        self.open_chunks.insert(
            id,
            OpenChunk {
                header,
                states,
                causes: SlotCauses::default(),
                new_metadata: MetadataLog::default(),
                digest_page_count: 0,
            },
        );
        self.changed_chunks.insert(id);
    }

    fn set_states(&mut self, id: ChunkId, slots: &[u32], state: State, transition_data: &TransitionData) -> Result<()> {
        let chunk = OpenChunk::get_or_load(&mut self.open_chunks, self.ledger, id)?;
        let table = self.tables.get_mut(&id.table).ok_or_else(|| fatal!("the ledger has no table {}", id.table))?;
        let cause_code = transition_data.get_cause_code();
        for (index, &slot) in slots.iter().enumerate() {
            let previous = chunk.set_state(slot, state, transition_data.get_metadata(index, &cause_code))?;
            for counts in [&mut chunk.header.counts, &mut table.counts] {
                *counts.get_count_mut(previous) -= 1;
                *counts.get_count_mut(state) += 1;
            }
        }
        self.changed_chunks.insert(id);
        Ok(())
    }

    /// Adds a metadata value to the next commit. It does not cause a commit by itself.
    pub fn set_metadata<T: serde::Serialize>(&mut self, name: &str, value: &T) -> Result<()> {
        self.ledger.store.replace_document(&format::to_metadata_key(name), &format::encode(value)?, &mut self.batch)
    }

    pub fn has_changes(&self) -> bool {
        !self.changed_chunks.is_empty() || !self.changed_tables.is_empty()
    }

    pub fn commit(&mut self) -> Result<()> {
        if !self.has_changes() {
            return Ok(());
        }
        for id in std::mem::take(&mut self.changed_tables) {
            let key = format::to_numbered_key(&format::TABLE_PREFIX, id);
            self.ledger.store.put_record(&key, &self.tables[&id].checkpoint, &mut self.batch)?;
        }
        for id in std::mem::take(&mut self.changed_chunks) {
            if let MapEntry::Occupied(mut chunk) = self.open_chunks.entry(id) {
                chunk.get_mut().write(self.ledger, id, &mut self.batch)?;
                if chunk.get().header.counts.pending == 0 {
                    chunk.remove();
                }
            }
        }
        self.ledger.store.commit(std::mem::take(&mut self.batch))
    }
}

impl TransitionData {
    /// Empty unless this is an error.
    fn get_cause_code(&self) -> Cow<'_, str> {
        match self {
            Self::Error(error) => error.cause.to_code(),
            Self::None | Self::RemoteIds(_) | Self::Adopted { .. } => Cow::default(),
        }
    }

    /// `cause_code` is the result of `get_cause_code`, which is formatted once for all records of a mutation.
    fn get_metadata<'a>(&'a self, index: usize, cause_code: &'a str) -> Option<RecordMetadata<'a>> {
        match self {
            Self::None => None,
            Self::RemoteIds(ids) => {
                (!ids.is_empty()).then(|| RecordMetadata { remote_id: ids.get(index), ..RecordMetadata::default() })
            }
            Self::Error(RecordError { message, .. }) => {
                Some(RecordMetadata { cause: cause_code, message, ..RecordMetadata::default() })
            }
            Self::Adopted { guids, remote_ids } => Some(RecordMetadata {
                guid: guids.get(index),
                remote_id: remote_ids.get(index),
                ..RecordMetadata::default()
            }),
        }
    }
}

impl SlotCauses {
    fn insert(&mut self, slot: u32, cause: &str) {
        let index = self.names.iter().position(|name| name == cause).unwrap_or_else(|| {
            self.names.push(cause.to_owned());
            self.names.len() - 1
        });
        self.indexes.resize(self.indexes.len().max(slot as usize + 1), None);
        self.indexes[slot as usize] = NonZeroU32::new(index as u32 + 1);
    }

    fn remove(&mut self, slot: u32) -> Option<&str> {
        let index = self.indexes.get_mut(slot as usize)?.take()?;
        Some(&self.names[index.get() as usize - 1])
    }
}

impl OpenChunk {
    fn get_or_load<'a>(
        open_chunks: &'a mut HashMap<ChunkId, Self>,
        ledger: &Ledger,
        id: ChunkId,
    ) -> Result<&'a mut Self> {
        Ok(match open_chunks.entry(id) {
            MapEntry::Occupied(entry) => entry.into_mut(),
            MapEntry::Vacant(entry) => entry.insert(Self::load(ledger, id)?),
        })
    }

    fn load(ledger: &Ledger, id: ChunkId) -> Result<Self> {
        let ChunkState { header, states, metadata_log } = ledger.load_chunk_state(id)?;
        let mut causes = SlotCauses::default();
        for (slot, metadata) in
            (0..).zip(metadata_log.resolve_by_slot(&states)).filter(|(_, metadata)| !metadata.cause.is_empty())
        {
            causes.insert(slot, metadata.cause);
        }
        let digest_page_count = ledger.store.count_pages(&KeyPrefix::Digests.to_chunk_key(id));
        Ok(Self { header, states, causes, new_metadata: MetadataLog::default(), digest_page_count })
    }

    /// Returns the record's previous state.
    fn set_state(&mut self, slot: u32, state: State, metadata: Option<RecordMetadata<'_>>) -> Result<State> {
        let stored_state =
            self.states.get_mut(slot as usize).ok_or_else(|| fatal!("the ledger's chunk has no slot {slot}"))?;
        let previous = std::mem::replace(stored_state, state);
        if previous.has_error()
            && let Some(cause) = self.causes.remove(slot)
            && let Some(count) = self.header.cause_counts.get_mut(cause)
        {
            *count -= 1;
            self.header.cause_counts.retain(|_, count| *count > 0);
        }
        if let Some(metadata) = metadata {
            self.new_metadata.push(slot, metadata)?;
            if !metadata.cause.is_empty() {
                self.causes.insert(slot, metadata.cause);
                *self.header.cause_counts.entry(metadata.cause.to_owned()).or_default() += 1;
            }
        }
        Ok(previous)
    }

    fn write(&mut self, ledger: &Ledger, id: ChunkId, batch: &mut WriteBatch) -> Result<()> {
        let Self { header, states, new_metadata, digest_page_count, .. } = self;
        if header.counts.pending == 0 {
            batch.remove_pages(&KeyPrefix::Digests.to_chunk_key(id), 0..std::mem::take(digest_page_count));
        }
        header.state_page_count = batch.replace_blob(
            &KeyPrefix::States.to_chunk_key(id),
            header.state_page_count,
            &format::pack_states(states)?,
        )?;
        let prefix = KeyPrefix::Metadata.to_chunk_key(id);
        let new_metadata = std::mem::take(new_metadata).bytes;
        if header.counts.pending == 0 && header.metadata_frame_count > MAX_METADATA_FRAMES {
            let whole_log = [ledger.store.read_blob(&prefix)?, new_metadata].concat();
            header.metadata_page_count = batch.replace_blob(&prefix, header.metadata_page_count, &whole_log)?;
            header.metadata_frame_count = 1;
        } else if !new_metadata.is_empty() {
            header.metadata_page_count =
                batch.put_pages(&prefix, header.metadata_page_count, &compress(&new_metadata)?);
            header.metadata_frame_count += 1;
        }
        ledger.store.put_record(&KeyPrefix::Header.to_chunk_key(id), header, batch)
    }
}
