//! The startup checks of a run, executed read-only for `rowferry plan`.

use crate::binding::BoundJob;
use crate::engine::adoption::check_associations;
use crate::engine::job_identity::{self, JobIdentity, TargetAddress};
use crate::engine::options::RunOptions;
use crate::error::{Error, Result};
use crate::ledger::{Ledger, LedgerWriter, TableCheckpoint};
use crate::monitor::RunProfile;
use crate::mysql::Connection;
use crate::record::Counts;

#[derive(Default)]
pub struct PreflightResult {
    /// Each table's checkpoint and counts in the ledger, indexed like `BoundJob::tables`.
    pub tables: Vec<(TableCheckpoint, Counts)>,
    pub run_profile: Option<RunProfile>,
    /// The errors that would prevent a run from starting.
    pub startup_errors: Vec<Error>,
}

impl PreflightResult {
    pub fn empty(bound_job: &BoundJob) -> Self {
        Self { tables: vec![Default::default(); bound_job.tables.len()], ..Self::default() }
    }

    pub fn run_checks(bound_job: &BoundJob, ledger: Option<&Ledger>) -> Result<Self> {
        let mut preflight = Self::empty(bound_job);
        let mut options = RunOptions::default();
        if let Err(error) = job_identity::check_sources_are_distinct(bound_job) {
            preflight.startup_errors.push(error);
        }
        if let Some(ledger) = ledger {
            let ledger_writer = LedgerWriter::open(ledger)?;
            for (id, checkpoint) in ledger_writer.tables() {
                if let Some(index) =
                    bound_job.tables.iter().position(|table| table.source.format_label() == checkpoint.format_label())
                {
                    preflight.tables[index] = (checkpoint.clone(), ledger_writer.get_counts(id));
                }
            }
            preflight.run_profile = RunProfile::load_from_ledger(ledger)?;
            if let Err(error) =
                JobIdentity::check_against_ledger(bound_job, ledger, false, || ledger.has_no_sent_records())
            {
                preflight.startup_errors.push(error);
            }
            options = options.with_saved_modes(ledger)?;
        }
        for (table, (checkpoint, counts)) in bound_job.tables.iter().zip(&preflight.tables) {
            let Some(association) = &table.association else { continue };
            let mut connection = Connection::read_only(&association.endpoint);
            let target_address = TargetAddress::new(bound_job);
            let unread_ranges = (counts.read > 0).then_some(&checkpoint.unread_ranges[..]);
            if let Err(error) =
                check_associations(association, &mut connection, &target_address, unread_ranges, options)
            {
                preflight.startup_errors.push(error);
            }
        }
        Ok(preflight)
    }
}
