//! What a run checks and records before it sends anything.

use std::collections::BTreeMap;

use super::adoption::{Adoption, check_associations};
use super::advisory_lock::AdvisoryLockGuard;
use super::context::JobContext;
use super::job_identity::{self, JobIdentity, TargetAddress};
use super::options::{RunOptions, RunScope};
use crate::binding::BoundJob;
use crate::error::Result;
use crate::ledger::{Ledger, LedgerWriter, TableCheckpoint};
use crate::monitor::RunHandle;
use crate::mysql::Connection;
use crate::record::{KeyRange, TableId};

pub struct StartedRun<'a> {
    pub context: JobContext<'a>,
    /// With the modes that an interrupted run saved.
    pub options: RunOptions,
    pub adoption: Adoption,
    pub locks: AdvisoryLockGuard,
}

pub fn start_run<'a>(
    bound_job: &'a BoundJob,
    ledger: &'a Ledger,
    run_handle: &'a RunHandle,
    ledger_writer: &mut LedgerWriter<'_>,
    options: RunOptions,
    scope: RunScope,
) -> Result<StartedRun<'a>> {
    let options = options.with_saved_modes(ledger)?;
    let identity =
        JobIdentity::check_against_ledger(bound_job, ledger, options.moved, || ledger.has_no_sent_records())?;
    job_identity::check_sources_are_distinct(bound_job)?;
    let locks = AdvisoryLockGuard::acquire(bound_job, &run_handle.cancellation)?;
    let table_ids = register_tables(bound_job, ledger_writer);
    if scope == RunScope::All {
        extend_to_last_keys(bound_job, ledger_writer, &table_ids)?;
    }
    let had_associations = prepare_associations(bound_job, ledger_writer, &table_ids, options)?;
    identity.save_to_ledger(bound_job, ledger)?;
    options.save_modes(ledger)?;
    ledger_writer.commit()?;
    if let Some(store) = bound_job.target.as_relational_store() {
        store.prepare_run(ledger)?;
    }
    let adoption = Adoption::new(bound_job, ledger, options, had_associations)?;
    Ok(StartedRun { context: JobContext::new(bound_job, ledger, run_handle, table_ids)?, options, adoption, locks })
}

/// Finds or adds each bound table in the ledger, and retires the ledger's other tables.
pub fn register_tables(bound_job: &BoundJob, ledger_writer: &mut LedgerWriter<'_>) -> Vec<TableId> {
    let mut unbound_ids: BTreeMap<_, _> =
        ledger_writer.tables().map(|(id, table)| ((table.source.clone(), table.name.clone()), id)).collect();
    let mut table_ids = Vec::new();
    for table in &bound_job.tables {
        let source = table.source.source.clone();
        let name = table.source.name().to_owned();
        let table_id = match unbound_ids.remove(&(source.clone(), name.clone())) {
            Some(table_id) => table_id,
            None => ledger_writer.add_table(TableCheckpoint { source, name, ..TableCheckpoint::default() }),
        };
        ledger_writer.update_table(table_id, |checkpoint| {
            checkpoint.key = table.source.get_key_columns().iter().map(|column| column.name.clone()).collect();
            checkpoint.estimated_rows = table.source.schema.table_info.estimated_rows;
            checkpoint.is_removed = false;
        });
        table_ids.push(table_id);
    }
    for ((source, _), table_id) in unbound_ids {
        if !bound_job.unreachable_sources.contains(&source) {
            ledger_writer.update_table(table_id, |checkpoint| checkpoint.is_removed = true);
        }
    }
    table_ids
}

/// A table with no key can be neither resumed nor partly read again. Returns the indices of those that start again.
pub fn restart_keyless_tables(context: &JobContext<'_>, ledger_writer: &mut LedgerWriter<'_>) -> Result<Vec<usize>> {
    let mut restarted = Vec::new();
    for (table_index, (table, &table_id)) in context.bound_job.tables.iter().zip(&context.table_ids).enumerate() {
        let counts = ledger_writer.get_counts(table_id);
        let has_unread_rows =
            ledger_writer.get_table(table_id).is_some_and(|checkpoint| !checkpoint.unread_ranges.is_empty());
        let is_unfinished = counts.pending > 0 || (counts.read > 0 && has_unread_rows);
        if is_unfinished
            && !table.source.has_key()
            && let Some(store) = context.bound_job.target.as_relational_store()
        {
            log::info!("copying `{}` again from its start", table.source.format_label());
            store.restart_table(context.ledger, table_index)?;
            ledger_writer.clear_table(table_id)?;
            restarted.push(table_index);
        }
    }
    ledger_writer.commit()?;
    Ok(restarted)
}

/// Fixes the last key that this run reads, so that it ends however fast rows are added.
fn extend_to_last_keys(
    bound_job: &BoundJob,
    ledger_writer: &mut LedgerWriter<'_>,
    table_ids: &[TableId],
) -> Result<()> {
    let databases = &bound_job.job.source.databases;
    let mut connections = Vec::from_iter(databases.iter().map(|database| Connection::read_only(&database.endpoint)));
    for (table, &table_id) in bound_job.tables.iter().zip(table_ids) {
        ledger_writer
            .update_table(table_id, |checkpoint| checkpoint.is_complete &= bound_job.unreachable_sources.count() == 0);
        let previous_end = ledger_writer.get_table(table_id).and_then(|checkpoint| checkpoint.max_key.clone());
        if let Some(last_key) =
            table.source.read_max_key(&mut connections[table.source_index], previous_end.as_deref())?
        {
            ledger_writer.update_table(table_id, |checkpoint| {
                checkpoint.max_key = Some(last_key.clone());
                checkpoint.is_complete = false;
                checkpoint.unread_ranges.push(KeyRange { start_exclusive: previous_end, end_inclusive: last_key });
            });
        }
    }
    Ok(())
}

/// Returns whether each table's association table has rows.
fn prepare_associations(
    bound_job: &BoundJob,
    ledger_writer: &LedgerWriter<'_>,
    table_ids: &[TableId],
    options: RunOptions,
) -> Result<Vec<bool>> {
    let target = TargetAddress::new(bound_job);
    let mut connections = BTreeMap::new();
    let mut had_rows = vec![false; table_ids.len()];
    for (table_index, (table, &table_id)) in bound_job.tables.iter().zip(table_ids).enumerate() {
        let Some(association) = &table.association else { continue };
        let endpoint = &association.endpoint;
        let connection = connections.entry(endpoint.address()).or_insert_with(|| Connection::new(endpoint, &[]));
        let checkpoint = ledger_writer.get_table(table_id).filter(|_| ledger_writer.get_counts(table_id).read > 0);
        let unread_ranges = checkpoint.map(|checkpoint| &checkpoint.unread_ranges[..]);
        had_rows[table_index] = check_associations(association, connection, &target, unread_ranges, options)?;
        association.create_or_claim(connection, &target.redacted)?;
    }
    Ok(had_rows)
}
