//! The data types that all pipeline stages share: values, rows, keys, chunks, batches and record states.

mod cause;
mod chunk;
pub mod json;
mod json_string;
mod key;
mod key_range;
mod memory_budget;
mod multiset_digest;
mod rows;
mod state;
mod value;

pub use cause::Cause;
pub use chunk::{Batch, CanonicalKeys, CanonicalParentKeys, Chunk, ChunkId, TableId};
pub use key::{Guid, GuidGenerator, StringList, compute_key_checksum, encode_key, format_key, split_key, write_key};
pub use key_range::KeyRange;
pub use memory_budget::{MemoryBudget, MemoryReservation};
pub use multiset_digest::MultisetDigest;
pub use rows::{LARGE_ROW_BYTES, Row, Rows};
pub use state::{Counts, RecordError, SentDigests, State};
pub use value::{Value, ValueRef, ValueType};
