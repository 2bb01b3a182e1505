//! An exact multiset of row digests, to match the rows of a table that has no key.

pub struct DigestMultiset {
    sorted_digests: Vec<u64>,
    /// At the index of each digest's first occurrence: how many occurrences were removed.
    removed_counts: Vec<u32>,
    remaining_count: usize,
}

impl DigestMultiset {
    pub fn new(mut digests: Vec<u64>) -> Self {
        digests.sort_unstable();
        Self { removed_counts: vec![0; digests.len()], remaining_count: digests.len(), sorted_digests: digests }
    }

    /// Removes one occurrence of `digest`. Returns false if none is left.
    pub fn remove(&mut self, digest: u64) -> bool {
        let first_index = self.sorted_digests.partition_point(|other| *other < digest);
        let Some(removed_count) = self.removed_counts.get_mut(first_index) else { return false };
        if self.sorted_digests.get(first_index + *removed_count as usize) != Some(&digest) {
            return false;
        }
        *removed_count += 1;
        self.remaining_count -= 1;
        true
    }

    pub fn get_remaining_count(&self) -> usize {
        self.remaining_count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_digest_is_removed_as_often_as_it_was_added() {
        let mut multiset = DigestMultiset::new(vec![7, 3, 7, 9]);
        let removed = [7, 5, 7, 7, 10, 3, 3].map(|digest| multiset.remove(digest));
        assert_eq!(removed, [true, false, true, false, false, true, false]);
        assert_eq!(multiset.get_remaining_count(), 1);
    }
}
