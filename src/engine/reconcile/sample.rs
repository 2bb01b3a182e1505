//! Chooses done records to look up. No I/O.

use std::collections::BTreeMap;

use crate::record::ChunkId;

/// Ranks among each chunk's done records.
pub type Ranks = BTreeMap<ChunkId, Vec<u64>>;

/// Adds `run_count` runs of `run_length` consecutive records, evenly spaced from a random offset. A loss of a stretch of
/// deliveries that is longer than the spacing always includes one. `chunks` have the count of their done records.
pub fn add_spread(ranks: &mut Ranks, chunks: &[(ChunkId, u64)], run_count: u64, run_length: u64) {
    let total: u64 = chunks.iter().map(|(_, done_count)| done_count).sum();
    let spacing = (total / run_count.max(1)).max(run_length);
    let (mut next, mut chunk_start) = (fastrand::u64(..=spacing - run_length), 0);
    for &(chunk, done_count) in chunks {
        while next < chunk_start + done_count {
            let first = (next - chunk_start).min(done_count.saturating_sub(run_length));
            ranks.entry(chunk).or_default().extend(first..done_count.min(first + run_length));
            next += spacing;
        }
        chunk_start += done_count;
    }
}

/// Adds the first `record_count` records of a chunk.
pub fn add_first(ranks: &mut Ranks, (chunk, done_count): (ChunkId, u64), record_count: u64) {
    ranks.entry(chunk).or_default().extend(0..done_count.min(record_count));
}

/// Adds the last `record_count` records of a chunk.
pub fn add_last(ranks: &mut Ranks, (chunk, done_count): (ChunkId, u64), record_count: u64) {
    ranks.entry(chunk).or_default().extend(done_count.saturating_sub(record_count)..done_count);
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_gap_between_sampled_records_exceeds_the_spacing(
            done_counts in prop::collection::vec(1u64..500, 1..20),
            run_count in 1u64..100,
        ) {
            let chunks = Vec::from_iter((0..).map(|number| ChunkId { table: 0, number }).zip(done_counts.clone()));
            let mut ranks = Ranks::new();
            add_spread(&mut ranks, &chunks, run_count, 1);
            let total: u64 = done_counts.iter().sum();
            let mut positions = vec![0];
            for (chunk, ranks) in ranks {
                let chunk_start: u64 = done_counts[..chunk.number as usize].iter().sum();
                prop_assert!(ranks.iter().all(|rank| *rank < done_counts[chunk.number as usize]));
                positions.extend(ranks.iter().map(|rank| chunk_start + rank + 1));
            }
            positions.push(total + 1);
            prop_assert!(positions.len() as u64 <= 2 * run_count + 2);
            prop_assert!(positions.windows(2).all(|pair| pair[1] - pair[0] <= (total / run_count).max(1)));
        }
    }
}
