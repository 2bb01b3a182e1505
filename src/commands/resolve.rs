//! `resolve`: marks records as done or skipped without sending them.

use std::path::Path;

use super::ledger_access::{load_status, open_existing_ledger};
use super::progress::ProgressDisplay;
use super::record_selection::{RecordSelection, build_resolve_mutations};
use super::run::{RunContext, RunResult, execute_request};
use crate::binding::BoundJob;
use crate::config::Job;
use crate::engine::options::RunScope;
use crate::engine::run::RunRequest;
use crate::error::Result;
use crate::ledger::{Ledger, LedgerWriter, Mutation};
use crate::report::{Status, TableFilter};

pub struct ResolveOptions {
    pub filter: TableFilter,
    pub selection: RecordSelection,
}

/// Records that are selected to become done. A record is done only when its association row has been written, which
/// requires a run.
pub struct PendingResolution {
    ledger: Ledger,
    mutations: Vec<Mutation>,
}

impl PendingResolution {
    pub fn select_records(state_directory: &Path, options: &ResolveOptions) -> Result<Self> {
        let ledger = open_existing_ledger(state_directory)?;
        let mutations = build_resolve_mutations(&ledger, &options.filter, &options.selection, true)?;
        Ok(Self { ledger, mutations })
    }

    pub fn mark_as_done(self, job: Job, context: &RunContext<'_, impl ProgressDisplay>) -> Result<RunResult> {
        let request =
            RunRequest { scope: RunScope::AssociationsOnly, mutations: self.mutations, ..RunRequest::default() };
        execute_request(context, self.ledger, None, || BoundJob::new(job), request)
    }
}

/// Changes only the ledger, so it needs neither the job's secrets nor its servers.
pub fn mark_as_skipped(state_directory: &Path, options: &ResolveOptions) -> Result<Status> {
    let ledger = open_existing_ledger(state_directory)?;
    let mutations = build_resolve_mutations(&ledger, &options.filter, &options.selection, false)?;
    let mut ledger_writer = LedgerWriter::open(&ledger)?;
    for mutation in mutations {
        ledger_writer.apply(mutation)?;
    }
    ledger_writer.commit()?;
    load_status(&ledger)
}
