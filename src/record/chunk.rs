//! A chunk holds the records that were read together. A batch is the subset of a chunk that one request or statement
//! sends.

use std::sync::Arc;

use super::key::{Guid, StringList};
use super::memory_budget::MemoryReservation;
use super::rows::{LARGE_ROW_BYTES, Rows};

/// Maps a foreign key whose bytes differ from its parent row's key to the parent's key, or to an error message.
pub type CanonicalKeys = hashbrown::HashMap<String, Result<String, String>>;
/// Keyed by the name of the parent table.
pub type CanonicalParentKeys = hashbrown::HashMap<String, CanonicalKeys>;

/// The ledger's number for a table of one source.
pub type TableId = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ChunkId {
    pub table: TableId,
    pub number: u32,
}

/// Some or all of the records of one ledger chunk, in memory. The lists are parallel and are indexed by row index.
pub struct Chunk {
    pub id: ChunkId,
    /// The index of the chunk's table among the tables of this run.
    pub table_index: usize,
    /// The index of each record in the ledger's chunk.
    pub slots: Vec<u32>,
    pub keys: StringList,
    /// Empty if the job uses no GUIDs.
    pub guids: Vec<Guid>,
    /// The rows as read from the source.
    pub rows: Rows,
    /// The transformer's output for `rows`.
    pub transformed_rows: Rows,
    pub canonical_parent_keys: Option<Arc<CanonicalParentKeys>>,
    pub reservation: MemoryReservation,
}

impl Chunk {
    pub fn new(
        id: ChunkId,
        table_index: usize,
        slots: Vec<u32>,
        keys: StringList,
        rows: Rows,
        reservation: MemoryReservation,
    ) -> Self {
        let mut chunk = Self {
            id,
            table_index,
            slots,
            keys,
            guids: Vec::new(),
            rows,
            transformed_rows: Rows::default(),
            canonical_parent_keys: None,
            reservation,
        };
        chunk.update_reservation();
        chunk
    }

    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn list_row_indices(&self) -> Vec<u32> {
        (0..self.len() as u32).collect()
    }

    /// Resizes the memory reservation to the chunk's current size.
    pub fn update_reservation(&mut self) {
        self.rows.shrink_if_wide();
        self.transformed_rows.shrink_if_wide();
        let list_bytes =
            size_of_val(self.slots.as_slice()) + size_of_val(self.guids.as_slice()) + self.keys.size_bytes();
        // Before the transformation, its estimated output is reserved too, so that readers cannot take that memory.
        let row_bytes = if self.transformed_rows.is_empty() {
            self.rows.estimate_transformed_bytes()
        } else {
            self.rows.size_bytes() + self.transformed_rows.size_bytes() + self.estimate_request_bytes()
        };
        self.reservation.resize(size_of::<Self>() + list_bytes + row_bytes);
    }

    /// The size of the request copies of wide rows. Memory for a large row's copy is reserved when the row is sent.
    fn estimate_request_bytes(&self) -> usize {
        if self.transformed_rows.has_wide_rows() {
            self.transformed_rows.size_bytes().min(2 * LARGE_ROW_BYTES)
        } else {
            0
        }
    }
}

/// A split or a retry changes only `row_indices`.
#[derive(Clone)]
pub struct Batch {
    pub chunk: Arc<Chunk>,
    /// The index of the target table that receives the records.
    pub destination_index: u32,
    /// Row indices in `chunk`.
    pub row_indices: Vec<u32>,
}

impl Batch {
    pub fn len(&self) -> usize {
        self.row_indices.len()
    }

    pub fn with_row_indices(&self, row_indices: Vec<u32>) -> Self {
        Self { chunk: Arc::clone(&self.chunk), destination_index: self.destination_index, row_indices }
    }

    pub fn list_slots(&self) -> Vec<u32> {
        self.row_indices.iter().map(|&row_index| self.chunk.slots[row_index as usize]).collect()
    }

    pub fn iter_keys(&self) -> impl ExactSizeIterator<Item = &str> + Clone {
        self.row_indices.iter().map(|&row_index| self.chunk.keys.get(row_index as usize))
    }

    /// The total size of the batch's source rows and transformed rows of at least `LARGE_ROW_BYTES`.
    pub fn sum_large_row_bytes(&self) -> usize {
        let row_sets = [&self.chunk.rows, &self.chunk.transformed_rows].into_iter();
        let row_sets = row_sets.filter(|rows| rows.get_max_row_bytes() >= LARGE_ROW_BYTES);
        let sizes = row_sets
            .flat_map(|rows| self.row_indices.iter().map(|&row_index| rows.get_row(row_index as usize).size_bytes()));
        sizes.filter(|size| *size >= LARGE_ROW_BYTES).sum()
    }

    /// As `detach`, for records that are retained indefinitely. Readers would otherwise block forever on a large one's
    /// reservation.
    pub fn detach_pinned(self) -> Self {
        let batch = self.detach();
        batch.chunk.reservation.pin();
        batch
    }

    /// Copies a batch of at most half its chunk into a new chunk, so that delayed records do not retain the whole
    /// chunk.
    pub fn detach(self) -> Self {
        let chunk = &self.chunk;
        let row_indices = &self.row_indices;
        if row_indices.len() * 2 > chunk.len() {
            return self;
        }
        let mut detached = Chunk {
            id: chunk.id,
            table_index: chunk.table_index,
            slots: self.list_slots(),
            keys: chunk.keys.select_by_indices(row_indices),
            guids: row_indices.iter().filter_map(|&row_index| chunk.guids.get(row_index as usize).copied()).collect(),
            rows: chunk.rows.select_by_indices(row_indices),
            transformed_rows: chunk.transformed_rows.select_by_indices(row_indices),
            canonical_parent_keys: chunk.canonical_parent_keys.clone(),
            reservation: chunk.reservation.new_empty(),
        };
        detached.update_reservation();
        Self {
            row_indices: detached.list_row_indices(),
            chunk: Arc::new(detached),
            destination_index: self.destination_index,
        }
    }
}
