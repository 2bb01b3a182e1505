//! `retry`: makes failed or unknown records pending again, and delivers them.

use super::ledger_access::open_existing_ledger;
use super::progress::ProgressDisplay;
use super::record_selection::{RecordSelection, build_retry_mutations};
use super::run::{RunContext, RunResult, execute_request};
use crate::binding::BoundJob;
use crate::config::Job;
use crate::engine::options::{RunOptions, RunScope};
use crate::engine::run::RunRequest;
use crate::error::Result;
use crate::report::TableFilter;

pub struct RetryOptions {
    pub filter: TableFilter,
    pub selection: RecordSelection,
    /// If set, only the records with this cause are retried.
    pub cause: Option<String>,
    pub includes_unknown: bool,
}

pub fn retry_records(
    job: Job,
    options: &RetryOptions,
    context: &RunContext<'_, impl ProgressDisplay>,
) -> Result<RunResult> {
    let RetryOptions { filter, selection, cause, includes_unknown } = options;
    let ledger = open_existing_ledger(&job.state_directory)?;
    let mutations = build_retry_mutations(&ledger, filter, selection, cause.as_deref(), *includes_unknown)?;
    let options = RunOptions { resends_unknown: *includes_unknown, ..RunOptions::default() };
    let request = RunRequest { scope: RunScope::Pending, options, mutations, ..RunRequest::default() };
    execute_request(context, ledger, None, || BoundJob::from_reachable_sources(job), request)
}
