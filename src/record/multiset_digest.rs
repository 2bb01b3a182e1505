//! A fixed-size digest of a multiset of rows, used to count the rows by which two keyless tables differ.

use hashbrown::HashMap;

/// Above about a thousand differing rows, some share a bucket and the differences are undercounted.
const BUCKET_COUNT: u64 = 1 << 20;

#[derive(Default)]
pub struct MultisetDigest {
    buckets: HashMap<u32, Bucket>,
    unmatched_row_count: u64,
}

#[derive(Clone, Copy, Default)]
struct Bucket {
    row_count: u32,
    digest_sum: u64,
}

impl MultisetDigest {
    pub fn add_row(&mut self, digest: u64) {
        let bucket = self.buckets.entry((digest % BUCKET_COUNT) as u32).or_default();
        bucket.row_count = bucket.row_count.wrapping_add(1);
        bucket.digest_sum = bucket.digest_sum.wrapping_add(digest);
    }

    /// Adds `row_count` rows that have no digest. They always count as differences.
    pub fn add_unmatched_rows(&mut self, row_count: usize) {
        self.unmatched_row_count += row_count as u64;
    }

    /// Lower bounds on the rows that are only in `self` and only in `other`. Both are zero only if the multisets are
    /// equal.
    pub fn count_differences(&self, other: &Self) -> (u64, u64) {
        (self.count_rows_missing_from(other), other.count_rows_missing_from(self))
    }

    fn count_rows_missing_from(&self, other: &Self) -> u64 {
        let mut row_count = self.unmatched_row_count;
        for (index, bucket) in &self.buckets {
            let other_bucket = other.buckets.get(index).copied().unwrap_or_default();
            if bucket.row_count > other_bucket.row_count {
                row_count += u64::from(bucket.row_count - other_bucket.row_count);
            } else if bucket.row_count == other_bucket.row_count && bucket.digest_sum != other_bucket.digest_sum {
                row_count += 1;
            }
        }
        row_count
    }
}
