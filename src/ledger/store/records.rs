//! Writes and scans chunk headers and table checkpoints, which may exceed one page.

use std::ops::Bound;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Store;
use super::batch::WriteBatch;
use super::error::build_corruption_error;
use crate::error::Result;
use crate::ledger::format;

/// How many entries a scan copies while it blocks commits.
const SCAN_BATCH_SIZE: usize = 64;

impl Store {
    pub fn put_record<T: Serialize>(&self, key: &[u8], value: &T, batch: &mut WriteBatch) -> Result<()> {
        self.ensure_paged()?;
        self.put_encoded(key, &format::encode(value)?, batch)
    }

    /// The values whose keys are `prefix` and a number. Different values may come from different commits.
    pub fn load_numbered<T: DeserializeOwned>(&self, prefix: &[u8]) -> Result<Vec<(u32, T)>> {
        let mut values = Vec::new();
        self.scan_records(prefix, |key, bytes| {
            let number = key.last_chunk().map(|number| u32::from_be_bytes(*number));
            values.push(self.require_decoded(number.zip(format::decode(bytes)))?);
            Ok(())
        })?;
        Ok(values)
    }

    /// Commits are not blocked while `visit` runs.
    fn scan_records(&self, prefix: &[u8], mut visit: impl FnMut(&[u8], &[u8]) -> Result<()>) -> Result<()> {
        let mut start = Bound::Included(sled::IVec::from(prefix));
        loop {
            let mut entries = Vec::with_capacity(SCAN_BATCH_SIZE);
            let commit_guard = self.block_commits();
            for entry in self.db.range((start, Bound::Unbounded)).take(SCAN_BATCH_SIZE) {
                let (key, inline) = entry.map_err(|error| build_corruption_error(self.state_directory(), error))?;
                if !key.starts_with(prefix) {
                    break;
                }
                let bytes = self.read_encoded(&key, &inline)?;
                entries.push((key, bytes));
            }
            drop(commit_guard);
            entries.iter().try_for_each(|(key, bytes)| visit(key, bytes))?;
            match entries.get(SCAN_BATCH_SIZE - 1) {
                Some((last_key, _)) => start = Bound::Excluded(last_key.clone()),
                None => return Ok(()),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ledger::store::batch::PAGE_BYTES;

    fn generate_text(length: usize, seed: u64) -> String {
        let mut random = fastrand::Rng::with_seed(seed);
        std::iter::repeat_with(|| random.alphanumeric()).take(length).collect()
    }

    fn commit_record(store: &Store, number: u32, text: &str) {
        let mut batch = WriteBatch::default();
        store.put_record(&format::to_numbered_key(b"h", number), &text, &mut batch).unwrap();
        store.commit(batch).unwrap();
    }

    fn find_largest_value(store: &Store) -> usize {
        store.db.iter().values().map(|value| value.unwrap().len()).max().unwrap()
    }

    #[test]
    fn replacing_a_record_with_any_size_stores_no_value_larger_than_a_page() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::create(directory.path()).unwrap();
        commit_record(&store, 0, "small");
        assert_eq!(store.get::<u32>(&format::VERSION_KEY).unwrap(), Some(format::VERSION));
        for length in [30_000, 5_000, 10, PAGE_BYTES - 3, PAGE_BYTES - 2, 0] {
            let text = generate_text(length, 1);
            commit_record(&store, 0, &text);
            assert_eq!(store.load_numbered::<String>(b"h").unwrap(), [(0, text)]);
            assert!(find_largest_value(&store) <= PAGE_BYTES);
        }
        assert_eq!(store.db.scan_prefix(format::OVERFLOW_PREFIX).count(), 0);
        assert_eq!(store.get::<u32>(&format::VERSION_KEY).unwrap(), Some(format::OVERFLOW_VERSION));
    }

    #[test]
    fn large_values_of_format_1_are_read_and_then_paged_by_the_first_commit() {
        let directory = tempfile::tempdir().unwrap();
        let mut expected: Vec<_> = (0..20).map(|number| (number, generate_text(20_000, number.into()))).collect();
        let store = Store::create(directory.path()).unwrap();
        let mut batch = WriteBatch::default();
        expected.iter().for_each(|(number, text)| batch.put(&format::to_numbered_key(b"h", *number), text).unwrap());
        store.commit(batch).unwrap();
        drop(store);

        let store = Store::open(directory.path(), crate::ledger::Access::Write).unwrap().unwrap();
        assert_eq!(store.load_numbered::<String>(b"h").unwrap(), expected);
        expected[3].1 = generate_text(3_000, 99);
        commit_record(&store, 3, &expected[3].1);
        assert_eq!(store.load_numbered::<String>(b"h").unwrap(), expected);
        assert!(find_largest_value(&store) <= PAGE_BYTES);
    }

    #[test]
    fn a_scan_visits_every_record_and_does_not_block_commits_meanwhile() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::create(directory.path()).unwrap();
        let mut batch = WriteBatch::default();
        let record_count = 2 * SCAN_BATCH_SIZE as u32;
        (0..record_count).for_each(|number| batch.put(&format::to_numbered_key(b"h", number), &number).unwrap());
        store.commit(batch).unwrap();

        let mut visited = Vec::new();
        let visit = |_: &[u8], bytes: &[u8]| {
            assert!(store.commit_lock.try_write().is_some(), "a commit would be blocked");
            visited.push(format::decode::<u32>(bytes).unwrap());
            Ok(())
        };
        store.scan_records(b"h", visit).unwrap();
        assert_eq!(visited, Vec::from_iter(0..record_count));
    }
}
