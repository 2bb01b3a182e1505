//! `reset`: archives the ledger, and optionally truncates the job's MySQL target tables and association tables.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::ledger_access::create_temporary_ledger;
use crate::binding::BoundJob;
use crate::cancellation::CancellationToken;
use crate::config::{Environment, Job};
use crate::engine::advisory_lock::AdvisoryLockGuard;
use crate::engine::job_identity::JobIdentity;
use crate::error::{Result, usage};
use crate::ledger::{Ledger, Lock, OpenOutcome};
use crate::mysql::{Connection, TargetTable, identity};
use crate::targets::TableSummary;

pub struct ResetOptions {
    pub truncates_target: bool,
    /// If false, nothing is changed.
    pub is_confirmed: bool,
}

pub struct ResetResult {
    pub state_directory: PathBuf,
    /// The tables that were truncated, or that would be if the reset were confirmed.
    pub tables: Vec<TableSummary>,
    /// `None` if there is no ledger, or the reset is not confirmed.
    pub archive_path: Option<PathBuf>,
}

pub fn reset_job(job_path: &Path, environment: &Environment<'_>, options: &ResetOptions) -> Result<ResetResult> {
    let state_directory = Job::load_state_directory(job_path, environment)?;
    let mut result = ResetResult { state_directory, tables: Vec::new(), archive_path: None };
    if !options.truncates_target && !options.is_confirmed {
        return Ok(result);
    }
    let state_directory = &result.state_directory;
    let mut lock = state_directory.exists().then(|| Lock::acquire_for_writing(state_directory)).transpose()?;
    if options.truncates_target {
        let bound_job = BoundJob::new(Job::load(job_path, environment)?)?;
        (result.tables, lock) = with_ledger(lock, |ledger| truncate_targets(&bound_job, ledger, options.is_confirmed))?;
    }
    // The ledger is archived last, so that an interrupted reset can be repeated.
    if options.is_confirmed
        && let Some(lock) = lock
    {
        result.archive_path = Ledger::archive(&lock)?;
    }
    Ok(result)
}

/// Calls `operation` with the job's ledger, or with an empty one if it has none. `lock` stays held and is returned.
fn with_ledger<T>(lock: Option<Lock>, operation: impl FnOnce(&Ledger) -> Result<T>) -> Result<(T, Option<Lock>)> {
    let lock = match lock.map(Ledger::open).transpose()? {
        Some(OpenOutcome::Opened(ledger)) => return Ok((operation(&ledger)?, Some(ledger.into_lock()))),
        Some(OpenOutcome::Missing(lock)) => Some(lock),
        None => None,
    };
    let (ledger, _temporary_directory) = create_temporary_ledger()?;
    Ok((operation(&ledger)?, lock))
}

/// Returns the summaries of the job's tables, and truncates them only if `is_confirmed`.
fn truncate_targets(bound_job: &BoundJob, ledger: &Ledger, is_confirmed: bool) -> Result<Vec<TableSummary>> {
    // The ledger of a test migration must not cause the production target to be truncated.
    JobIdentity::check_target(bound_job, ledger)?;
    let table_indices = Vec::from_iter(0..bound_job.tables.len());
    let mut summaries = bound_job.summarize_association_tables(&table_indices)?;
    match bound_job.target.as_relational_store() {
        Some(store) => {
            summaries.extend(store.list_target_tables(ledger, &table_indices, &CancellationToken::default())?)
        }
        None => log::warn!(
            "only MySQL tables are emptied; empty the target yourself, or the next run duplicates its records"
        ),
    }
    let tables = Vec::from_iter(summaries.iter().filter_map(|summary| summary.mysql_table.as_ref()));
    check_not_sources(bound_job, &tables)?;
    for table in &tables {
        table.check_not_view(&mut Connection::read_only(&table.endpoint))?;
    }
    if !is_confirmed {
        return Ok(summaries);
    }
    let _lock_guard = AdvisoryLockGuard::acquire(bound_job, &CancellationToken::default())?;
    let mut connections = BTreeMap::new();
    for table in tables {
        let connect = || Connection::new(&table.endpoint, &["SET foreign_key_checks = 0"]);
        let connection = connections.entry(table.endpoint.address()).or_insert_with(connect);
        table.truncate(connection).map_err(|error| error.with_context(format_args!("emptying `{}`", table.table)))?;
    }
    Ok(summaries)
}

/// Fails if emptying one of `tables` would empty a table that the job reads, directly or through replication.
fn check_not_sources(bound_job: &BoundJob, tables: &[&TargetTable]) -> Result<()> {
    let mut is_source_by_address = BTreeMap::new();
    for (table, bound_table) in
        tables.iter().flat_map(|table| bound_job.tables.iter().map(move |bound_table| (table, bound_table)))
    {
        let source = &bound_job.job.source.databases[bound_table.source_index].endpoint;
        let target = &table.endpoint;
        if bound_table.source.name().to_lowercase() != table.table.to_lowercase()
            || source.database.to_lowercase() != target.database.to_lowercase()
        {
            continue;
        }
        let addresses = (source.address(), target.address());
        let is_source = match is_source_by_address.get(&addresses) {
            Some(&is_source) => is_source,
            None => identity::find_aliases(&[source, target])? == [0, 0] || identity::is_replica_of(source, target)?,
        };
        if is_source {
            return Err(usage!(
                "the job reads `{}` too: the source at {} is the database at {}, or a replica of it. Nothing was \
                 emptied; check the URLs, or empty the table yourself",
                table.table,
                addresses.0,
                addresses.1
            ));
        }
        is_source_by_address.insert(addresses, false);
    }
    Ok(())
}
