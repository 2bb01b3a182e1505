//! Compares a keyless table as a multiset of rows. A row that differs counts as one missing and one extra row.

use super::mismatch::{Mismatch, MismatchKind, VerifyCounts};
use super::task::{KeylessScan, VerifyTask};
use super::verifier::Verifier;
use crate::engine::large_rows::read_page;
use crate::engine::read_scheduler::{ReadResult, ReaderConnections};
use crate::error::{Result, fatal};
use crate::record::{KeyRange, MultisetDigest};
use crate::source::Page;

impl Verifier<'_> {
    pub(super) fn scan_keyless_page(
        &self,
        connections: &mut ReaderConnections,
        table_index: usize,
        scan: &KeylessScan,
    ) -> Result<ReadResult<VerifyTask>> {
        let context = self.context;
        let source = &context.bound_job.tables[table_index].source;
        let key_range = KeyRange {
            start_exclusive: (scan.row_count > 0).then(|| scan.row_count.to_string()),
            end_inclusive: String::new(),
        };
        let ((), Page { keys, rows, is_last }, reservation) =
            read_page(context, table_index, &mut connections.source, |connection| {
                Ok(((), source.scan_rows(connection, &key_range, context.get_chunk_rows())?))
            })?;
        let row_count = keys.len();
        let Some(store) = context.bound_job.target.as_relational_store() else {
            return Err(fatal!("a table without a key can be verified only in a MySQL target"));
        };
        let source_digest = &mut *scan.digest.lock();
        let scan = KeylessScan { row_count: scan.row_count + row_count as u64, ..scan.clone() };
        // Retrying the whole task would skip a page of the open cursor, so outages are retried here.
        let prepared = self.transform_page(table_index, keys, rows, &[], reservation)?;
        source_digest.add_unmatched_rows(prepared.failures.len());
        for batch in &prepared.batches {
            context.retry_during_outage("target", || store.add_to_multiset_digest(batch, source_digest))?;
        }
        let next_scan = if is_last {
            let target_digest = context
                .retry_during_outage("target", || store.compute_stored_multiset_digest(context.ledger, table_index))?;
            self.compare_digests(table_index, &scan, source_digest, &target_digest)?
        } else {
            Some(scan)
        };
        Ok(ReadResult { remaining: Vec::from_iter(next_scan.map(VerifyTask::Keyless)), row_count })
    }

    /// Returns a second scan if the first one found mismatches. Otherwise records the result.
    fn compare_digests(
        &self,
        table_index: usize,
        scan: &KeylessScan,
        source_digest: &MultisetDigest,
        target_digest: &MultisetDigest,
    ) -> Result<Option<KeylessScan>> {
        let (absent_count, extra_count) = source_digest.count_differences(target_digest);
        let ledger_counts = self.context.load_counts(table_index)?;
        let failed = ledger_counts.failed.min(absent_count);
        let skipped = ledger_counts.skipped.min(absent_count - failed);
        let missing_count = absent_count - failed - skipped;
        if missing_count + extra_count > 0 && !scan.is_recheck {
            self.context.cancellation.sleep(self.options.recheck_delay);
            return Ok(Some(KeylessScan { is_recheck: true, ..KeylessScan::default() }));
        }
        let checked = scan.row_count.saturating_sub(failed + skipped);
        self.totals.lock().table_counts[table_index] +=
            VerifyCounts { read: scan.row_count, checked, failed, skipped, ..VerifyCounts::default() };
        let message = "the table has no key, so its rows cannot be identified or repaired; reset it and copy it again";
        for (kind, count) in [(MismatchKind::Missing, missing_count), (MismatchKind::Extra, extra_count)] {
            if count > 0 {
                self.report_mismatch(Mismatch::without_key(table_index, kind, count, message.to_owned()))?;
            }
        }
        Ok(None)
    }
}
