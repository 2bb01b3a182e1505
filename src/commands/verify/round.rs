//! One round of verification: scans the tables, confirms the mismatches, finds extra rows, and builds the repair run.

use hashbrown::HashMap;
use parking_lot::Mutex;

use super::mismatch::VerifyCounts;
use super::options::VerifyOptions;
use super::recheck_queue::RecheckQueue;
use super::repair;
use super::task::VerifyTask;
use super::verifier::{MismatchCallback, Totals, Verifier};
use crate::binding::BoundJob;
use crate::engine::context::JobContext;
use crate::engine::executor::Executor;
use crate::engine::job_identity::JobIdentity;
use crate::engine::options::{RunOptions, RunScope};
use crate::engine::read_scheduler::ReaderConnections;
use crate::engine::reconcile;
use crate::engine::requests::TargetClient;
use crate::engine::run::RunRequest;
use crate::error::{Result, fatal};
use crate::ledger::{Ledger, Mutation, TableCheckpoint, TransitionData};
use crate::monitor::RunHandle;
use crate::record::{State, TableId};

pub struct VerifyResult {
    /// Indexed like `BoundJob::tables`.
    pub table_counts: Vec<VerifyCounts>,
    /// The run that completes the repair. `None` if no record was or can be repaired.
    pub repair_request: Option<RunRequest>,
}

/// If the run was cancelled, the returned error is only a consequence of the cancellation.
pub fn verify_tables(
    bound_job: &BoundJob,
    ledger: &Ledger,
    run_handle: &RunHandle,
    options: &VerifyOptions,
    table_indices: &[usize],
    on_mismatch: MismatchCallback<'_>,
) -> Result<VerifyResult> {
    JobIdentity::check_against_ledger(bound_job, ledger, false, || ledger.has_no_sent_records())?;
    let mut stored_tables: HashMap<_, _> = ledger
        .load_tables()?
        .into_iter()
        .map(|(id, checkpoint)| (checkpoint.format_label(), (id, checkpoint)))
        .collect();
    let (ids, checkpoints) = bound_job
        .tables
        .iter()
        .map(|table| {
            stored_tables.remove(&table.source.format_label()).unwrap_or((TableId::MAX, TableCheckpoint::default()))
        })
        .unzip();
    let context = JobContext::new(bound_job, ledger, run_handle, ids)?;
    let executor = Executor::new(&context);
    executor.dispatcher.lock_state().adapts_to_lookups = true;
    let table_counts = vec![VerifyCounts::default(); bound_job.tables.len()];
    let verifier = Verifier {
        context: &context,
        options,
        table_indices,
        checkpoints,
        client: TargetClient::new(&executor),
        recheck_queue: RecheckQueue::new(bound_job.job.source.databases.len()),
        totals: Mutex::new(Totals { table_counts, ..Totals::default() }),
        on_mismatch: Mutex::new(on_mismatch),
    };
    let execute_task = |connections: &mut ReaderConnections, table_index, task: &VerifyTask| {
        verifier.execute_task(connections, table_index, task)
    };
    verifier.run_tasks(verifier.create_scan_tasks()?, execute_task)?;
    let final_rechecks = table_indices.iter().map(|&table_index| (table_index, VerifyTask::DrainRechecks)).collect();
    verifier.run_tasks(final_rechecks, execute_task)?;
    if options.sample.is_none() {
        verifier.find_extra_rows()?;
    }
    verifier.into_result()
}

impl Verifier<'_> {
    fn into_result(self) -> Result<VerifyResult> {
        let Totals { mut table_counts, found_by_destination, mut mutations, has_unrecorded_keys, has_repairs } =
            self.totals.into_inner();
        // The scan counts only the records whose rows are still in the source, and in the sample.
        for &table_index in self.table_indices {
            let ledger_counts = self.context.load_counts(table_index)?;
            table_counts[table_index].failed = ledger_counts.failed;
            table_counts[table_index].unknown = ledger_counts.unknown;
        }
        let is_lookup_unvalidated =
            self.context.capabilities.has_user_defined_lookup() && found_by_destination.is_empty();
        if is_lookup_unvalidated && !self.context.capabilities.is_idempotent && mutations.iter().any(repair::is_resend)
        {
            return Err(fatal!(
                "cannot repair: the lookup finds none of the delivered records, so resending could duplicate all of \
                 them. Check the lookup and its credentials; if the target was emptied, run `rowferry reset JOB --target`"
            ));
        }
        // A record that is not found by its row's current values may exist under earlier values, as an extra row.
        let has_no_extra_rows = !self.context.capabilities.is_external_service
            && self.options.sample.is_none()
            && table_counts.iter().all(|counts| counts.extra == 0);
        for mutation in &mut mutations {
            if let Mutation::SetState { chunk, state: state @ State::Sending, detail, .. } = mutation
                && let Some(table_index) = self.context.table_ids.iter().position(|id| *id == chunk.table)
                && !has_no_extra_rows
                && self.context.can_double_changed_rows(table_index)?
            {
                *state = State::Unknown;
                *detail = TransitionData::Error(reconcile::create_not_found_reason());
            }
        }
        let is_subset = self.table_indices.len() < table_counts.len();
        let repair_request = RunRequest {
            scope: if has_unrecorded_keys { RunScope::All } else { RunScope::Pending },
            options: RunOptions { repair: true, ..RunOptions::default() },
            table_indices: is_subset.then(|| self.table_indices.to_vec()),
            mutations,
            distributor: None,
        };
        Ok(VerifyResult { table_counts, repair_request: has_repairs.then_some(repair_request) })
    }
}
