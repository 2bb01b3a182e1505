//! The chunk grid of the status page: a table's chunks in read order, followed by an estimate of the unread chunks.

use serde::Serialize;

use crate::ledger::{ChunkHeader, TableCheckpoint};
use crate::record::{ChunkId, Counts};

/// Above these limits, one cell represents several chunks.
const MAX_CELLS_PER_TABLE: usize = 400;
const MAX_CELLS_PER_PAGE: usize = 10_000;

#[derive(Clone, Serialize)]
pub struct GridCell {
    css_class: &'static str,
    /// `None` for unread chunks.
    counts: Option<Counts>,
}

pub fn build_cells(
    chunk_headers: &[(ChunkId, ChunkHeader)],
    table: &TableCheckpoint,
    table_count: usize,
) -> Vec<GridCell> {
    let chunks: Vec<Counts> =
        chunk_headers.iter().map(|(_, header)| header.counts).filter(|counts| counts.read > 0).collect();
    let read_rows: u64 = chunks.iter().map(|counts| counts.read).sum();
    let rows_per_chunk = read_rows.checked_div(chunks.len() as u64).unwrap_or(10_000);
    let unread_rows = table.estimate_record_count(read_rows) - read_rows;
    let min_unread_chunks = usize::from(!table.unread_ranges.is_empty());
    let unread_chunks = (unread_rows.div_ceil(rows_per_chunk) as usize).max(min_unread_chunks);
    let max_cells = (MAX_CELLS_PER_PAGE / table_count.max(1)).clamp(1, MAX_CELLS_PER_TABLE);
    let chunks_per_cell = (chunks.len() + unread_chunks).div_ceil(max_cells).max(1);
    let build_cell = |chunks: &[Counts]| {
        let mut counts = Counts::default();
        for &chunk in chunks {
            counts += chunk;
        }
        GridCell { css_class: get_css_class(counts), counts: Some(counts) }
    };
    let unread_cells =
        std::iter::repeat_n(GridCell { css_class: "unread", counts: None }, unread_chunks.div_ceil(chunks_per_cell));
    chunks.chunks(chunks_per_cell).map(build_cell).chain(unread_cells).collect()
}

fn get_css_class(counts: Counts) -> &'static str {
    match counts {
        Counts { pending: 1.., .. } => "pending",
        Counts { unknown: 1.., .. } => "unknown",
        Counts { failed, read, .. } if 2 * failed > read => "failed",
        Counts { failed: 1.., .. } => "some-failed",
        Counts { skipped, read, .. } if 2 * skipped > read => "skipped",
        _ => "done",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_table_is_limited_to_max_cells_and_shows_failure() {
        let build_header = |number| {
            let failed = u64::from(number == 70_001);
            let counts = Counts { read: 100, done: 100 - failed, failed, ..Counts::default() };
            (ChunkId { table: 0, number }, ChunkHeader { counts, ..ChunkHeader::default() })
        };
        let cells = build_cells(&(0..100_000).map(build_header).collect::<Vec<_>>(), &TableCheckpoint::default(), 1);
        assert_eq!(cells.len(), MAX_CELLS_PER_TABLE);
        assert_eq!(cells.iter().position(|cell| cell.css_class == "some-failed"), Some(280));
    }
}
