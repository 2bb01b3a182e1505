//! Stores rows in one contiguous buffer, so that a chunk needs three allocations regardless of its row count.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::key::split_key;
use super::value::{ValueRef, ValueType};

/// A row of at least this size is read and sent under separate memory limits.
pub const LARGE_ROW_BYTES: usize = 2 << 20;
/// For rows of at least this size, the requests of hundreds of senders can hold copies of every buffered row.
const WIDE_ROW_BYTES: usize = 32 << 10;

#[derive(Clone, Debug, Default)]
pub struct Rows {
    column_count: usize,
    row_count: usize,
    max_row_bytes: usize,
    bytes: Vec<u8>,
    /// The end offset in `bytes` of each value.
    end_offsets: Vec<usize>,
    value_types: Vec<ValueType>,
}

#[derive(Clone, Copy, Debug)]
pub struct Row<'a> {
    rows: &'a Rows,
    first_value_index: usize,
}

impl Rows {
    pub fn new(column_count: usize) -> Self {
        Self { column_count, ..Self::default() }
    }

    pub fn with_capacity(column_count: usize, row_count: usize, byte_count: usize) -> Self {
        let value_count = row_count * column_count;
        Self {
            column_count,
            row_count: 0,
            max_row_bytes: 0,
            bytes: Vec::with_capacity(byte_count),
            end_offsets: Vec::with_capacity(value_count),
            value_types: Vec::with_capacity(value_count),
        }
    }

    /// Reserves capacity for `row_count` rows of the current average size, plus 5%.
    pub fn reserve_rows(&mut self, row_count: usize) {
        const MAX_RESERVED_BYTES: usize = 16 << 20;
        let average_row_bytes = self.bytes.len() / self.row_count.max(1);
        self.bytes.reserve((average_row_bytes * row_count / 20 * 21).min(MAX_RESERVED_BYTES));
    }

    pub fn has_wide_rows(&self) -> bool {
        self.max_row_bytes >= WIDE_ROW_BYTES
    }

    /// The buffer grows by doubling, and its unused capacity is not counted in the memory budget.
    pub fn shrink_if_wide(&mut self) {
        if self.has_wide_rows() {
            self.bytes.shrink_to_fit();
        }
    }

    pub fn len(&self) -> usize {
        self.row_count
    }

    pub fn column_count(&self) -> usize {
        self.column_count
    }

    pub fn is_empty(&self) -> bool {
        self.row_count == 0
    }

    pub fn size_bytes(&self) -> usize {
        self.bytes.len() + self.value_types.len() * (size_of::<usize>() + size_of::<ValueType>())
    }

    pub fn get_max_row_bytes(&self) -> usize {
        self.max_row_bytes
    }

    /// `size_bytes` plus the transformer's output for a large row, which as JSON can be twice the row's size.
    pub fn estimate_transformed_bytes(&self) -> usize {
        self.size_bytes() + if self.max_row_bytes < LARGE_ROW_BYTES { 0 } else { 2 * self.max_row_bytes }
    }

    pub fn get_row(&self, index: usize) -> Row<'_> {
        Row { rows: self, first_value_index: index * self.column_count }
    }

    pub fn iter(&self) -> impl Iterator<Item = Row<'_>> {
        (0..self.row_count).map(|index| self.get_row(index))
    }

    pub fn push_value(&mut self, value: ValueRef<'_>) {
        self.push_value_with(value.value_type, |bytes| bytes.extend_from_slice(value.bytes));
    }

    /// Appends a value whose bytes `write` produces.
    pub fn push_value_with<T>(&mut self, value_type: ValueType, write: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        let result = write(&mut self.bytes);
        self.end_offsets.push(self.bytes.len());
        self.value_types.push(value_type);
        result
    }

    /// Appends one value for each part of `key`.
    pub fn push_key(&mut self, key: &str, value_types: &[ValueType]) {
        match value_types {
            [value_type] if *value_type != ValueType::Binary && !key.contains('%') => {
                self.push_value(ValueRef::new(*value_type, key.as_bytes()))
            }
            _ => split_key(key).zip(value_types).for_each(|(part, &value_type)| match value_type {
                ValueType::Binary => {
                    self.push_value(ValueRef::new(value_type, &hex::decode(&*part).unwrap_or_default()))
                }
                _ => self.push_value(ValueRef::new(value_type, part.as_bytes())),
            }),
        }
    }

    /// Finishes the current row, and fills its remaining columns with NULL.
    pub fn end_row(&mut self) {
        self.row_count += 1;
        self.end_offsets.resize(self.row_count * self.column_count, self.bytes.len());
        self.value_types.resize(self.row_count * self.column_count, ValueType::Null);
        self.max_row_bytes = self.max_row_bytes.max(self.get_row(self.row_count - 1).size_bytes());
    }

    pub fn push_row(&mut self, row: Row<'_>) {
        row.iter_values().for_each(|value| self.push_value(value));
        self.end_row();
    }

    pub fn select_by_indices(&self, row_indices: &[u32]) -> Self {
        let mut selected = Self::new(self.column_count);
        row_indices.iter().for_each(|&row_index| selected.push_row(self.get_row(row_index as usize)));
        selected
    }
}

impl<'a> Row<'a> {
    pub fn get_value(self, column_index: usize) -> ValueRef<'a> {
        let index = self.first_value_index + column_index;
        let start = index.checked_sub(1).map_or(0, |previous| self.rows.end_offsets[previous]);
        ValueRef::new(self.rows.value_types[index], &self.rows.bytes[start..self.rows.end_offsets[index]])
    }

    pub fn iter_values(self) -> impl Iterator<Item = ValueRef<'a>> {
        (0..self.rows.column_count).map(move |column_index| self.get_value(column_index))
    }

    /// A hash of the row. It is stable only within one process.
    pub fn compute_digest(self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.iter_values().for_each(|value| (value.value_type.is_null(), value.bytes).hash(&mut hasher));
        hasher.finish()
    }

    /// The total size of the row's values in bytes.
    pub fn size_bytes(self) -> usize {
        let get_end_offset =
            |value_count: usize| value_count.checked_sub(1).map_or(0, |last| self.rows.end_offsets[last]);
        get_end_offset(self.first_value_index + self.rows.column_count) - get_end_offset(self.first_value_index)
    }
}
