//! The sender stage of a run: executes a task's operation, and applies the state machine's transition to each record.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::context::JobContext;
use super::dispatcher::FollowUp;
use super::executor::{Execution, TaskHandler};
use super::interruption::{Interruptions, Permission};
use super::ledger_channel::LedgerSender;
use super::lookup_validation::{FormStatus, LookupValidator, create_validation_error};
use super::rejections::InitialRejectionCounter;
use super::state_machine::{CallContext, Operation, Transition, compute_transition};
use super::task::Task;
use crate::cancellation::POLL_INTERVAL;
use crate::error::fatal;
use crate::failpoint;
use crate::ledger::TransitionData;
use crate::monitor::StageMetrics;
use crate::record::{Batch, Cause, RecordError, State};
use crate::targets::{BatchResponse, OutcomeGroup, RecordOutcome, Request, TargetStatus};

#[derive(Clone)]
pub struct SenderStage<'a> {
    pub context: &'a JobContext<'a>,
    pub ledger_sender: LedgerSender<'a>,
    pub lookup_validator: &'a LookupValidator,
    pub interruptions: &'a Interruptions,
    pub rejections: &'a InitialRejectionCounter,
    pub metrics: &'a StageMetrics,
    /// A repair follows a loss of acknowledged records, so it believes no acknowledgement without a lookup.
    pub is_repair: bool,
}

impl TaskHandler for SenderStage<'_> {
    fn handle_task(&self, task: Task, execution: &mut Execution<'_>) -> TargetStatus {
        if !task.attempt.operation.is_write() {
            return self.execute_task(task, execution);
        }
        match self.interruptions.get_permission(task.batch.chunk.table_index) {
            Permission::Send => return self.execute_task(task, execution),
            Permission::Wait => execution.follow_up.retries.push((task, POLL_INTERVAL)),
            Permission::Defer if task.attempt.in_doubt_since.is_none() => {
                self.ledger_sender.set_state(&task.batch, State::Unsent, TransitionData::None);
            }
            Permission::Defer => {}
        }
        TargetStatus::NoRequest
    }

    fn notify_capacity(&self) {
        self.ledger_sender.notify();
    }
}

impl SenderStage<'_> {
    fn execute_task(&self, task: Task, execution: &mut Execution<'_>) -> TargetStatus {
        let last_found_at = self.lookup_validator.get_last_found_at();
        let mut response = self.metrics.send_timer.time_operation(|| match task.attempt.operation {
            Operation::Send => execution.execute(Request::Create, &task.batch),
            Operation::Overwrite => execution.execute(Request::Overwrite, &task.batch),
            Operation::Lookup | Operation::ValidateLookup => self.look_up(&task, &task.batch, execution),
            Operation::ConfirmAcknowledgement => self.confirm_form(&task, execution),
        });
        if task.attempt.operation.is_write() {
            failpoint::trigger_failpoint("sent");
            self.interruptions.observe_write(&response.target_status);
        }
        let is_format_confirmed = self.review_form(&mut response);
        let call = CallContext {
            started_at: execution.permit.request_start.started_at,
            ended_at: Instant::now(),
            is_single_record: task.batch.len() == 1,
            is_target_unavailable: matches!(
                response.target_status,
                TargetStatus::Unreachable(_) | TargetStatus::Throttled(..) | TargetStatus::Fatal(_)
            ),
            has_other_successes: execution.permit.others_succeed,
            last_found_at,
            format_hash: response.form_hash,
            is_format_confirmed,
        };
        // Successes first: they show that the rejections beside them are caused by the records, not by the job.
        response.groups.sort_by_key(|group| group.outcome != RecordOutcome::Stored);
        for group in response.groups {
            self.apply_transition(&task, call, group, execution.follow_up);
        }
        if let Some(collected) = task.retry_collector.and_then(|collector| collector.into_task()) {
            execution.follow_up.retries.push((collected, Duration::ZERO));
        }
        response.target_status
    }

    fn look_up(&self, Task { attempt, .. }: &Task, batch: &Batch, execution: &mut Execution<'_>) -> BatchResponse {
        let sent_digests = attempt.sent_digests.as_deref();
        let request = if attempt.lacks_row { Request::Locate(sent_digests) } else { Request::Compare(sent_digests) };
        let response = execution.execute(request, batch);
        let Some(acknowledgement) = &attempt.acknowledgement else { return response };
        let is_absence_final =
            attempt.is_visible_at(&self.context.capabilities, execution.permit.request_start.started_at);
        for group in &response.groups {
            match group.outcome {
                RecordOutcome::Same => self.lookup_validator.observe_form(acknowledgement.format_hash, true),
                RecordOutcome::Absent if is_absence_final => {
                    self.lookup_validator.observe_form(acknowledgement.format_hash, false)
                }
                _ => {}
            }
        }
        response
    }

    /// Looks up one record of an acknowledged batch, and applies its outcome to them all.
    fn confirm_form(&self, task: &Task, execution: &mut Execution<'_>) -> BatchResponse {
        let Task { batch, attempt, remote_ids, .. } = task;
        let find_acknowledgement = |status| {
            let acknowledgement = attempt.acknowledgement.as_ref()?;
            (self.lookup_validator.get_form_status(acknowledgement.format_hash) == status).then_some(acknowledgement)
        };
        let mut response = match find_acknowledgement(FormStatus::Confirmed) {
            Some(_) => BatchResponse::with_uniform_outcome(batch, RecordOutcome::Same, TargetStatus::NoRequest),
            // The last record, since a request that fails halfway has stored the first.
            None => {
                self.look_up(task, &batch.with_row_indices(batch.row_indices[batch.len() - 1..].to_vec()), execution)
            }
        };
        let unreliable = find_acknowledgement(FormStatus::Unreliable);
        for group in &mut response.groups {
            group.row_indices.clone_from(&batch.row_indices);
            group.remote_ids.clone_from(remote_ids);
            if let Some(acknowledgement) = unreliable {
                group.outcome = RecordOutcome::Accepted(acknowledgement.error.clone());
            }
        }
        response
    }

    /// Returns whether the successes need no confirmation. Those that one lookup cannot confirm become `Accepted`.
    fn review_form(&self, response: &mut BatchResponse) -> bool {
        let is_acknowledged =
            |group: &OutcomeGroup| matches!(group.outcome, RecordOutcome::Stored | RecordOutcome::Accepted(_));
        if !self.context.capabilities.has_user_defined_lookup() || !response.groups.iter().any(is_acknowledged) {
            return true;
        }
        let status = self.lookup_validator.observe_acknowledgement(response.form_hash);
        if status == FormStatus::Refuted {
            let message = "the target answers in a form whose records the lookup does not find".to_owned();
            response.escalate_status(TargetStatus::InvalidResponse(message));
        }
        if self.is_repair || matches!(status, FormStatus::Unreliable | FormStatus::Refuted) {
            for group in response.groups.iter_mut().filter(|group| group.outcome == RecordOutcome::Stored) {
                group.outcome =
                    RecordOutcome::Accepted(RecordError::new(Cause::InvalidResponse, "it reported success"));
            }
        }
        status == FormStatus::Confirmed
    }

    fn apply_transition(&self, task: &Task, call: CallContext, group: OutcomeGroup, follow_up: &mut FollowUp) {
        let OutcomeGroup { outcome, row_indices, remote_ids } = group;
        let JobContext { capabilities, limits, cancellation, .. } = self.context;
        let batch = task.batch.with_row_indices(row_indices);
        let is_acknowledged =
            task.attempt.operation.is_write() && matches!(outcome, RecordOutcome::Stored | RecordOutcome::Accepted(_));
        if is_acknowledged {
            follow_up.has_stored_records = true;
            self.rejections.observe_success();
        }
        if is_acknowledged || matches!(outcome, RecordOutcome::Rejected(_) | RecordOutcome::Duplicate(_)) {
            self.metrics.answered_count.fetch_add(batch.len() as u64, Relaxed);
        }
        match compute_transition(capabilities, &task.attempt, call, &outcome) {
            Transition::Deliver => {
                self.rejections.observe_success();
                self.interruptions.observe_delivery(&batch);
                self.ledger_sender.mark_delivered(batch, remote_ids);
            }
            Transition::Finalize(state, reason) => {
                if state == State::Failed {
                    self.rejections
                        .observe_rejection(&reason, batch.len())
                        .unwrap_or_else(|error| cancellation.cancel_with_error(error));
                }
                self.ledger_sender.finalize_records(&batch, state, reason);
            }
            Transition::Abort(reason) => {
                cancellation.cancel_with_error(fatal!(
                    "the target refused a whole batch ({}), and may have stored a part of it, so its {} records are \
                     unknown. Set `atomic = true` if it stores all of a request or none, `idempotent = true` if a \
                     second send is harmless, or add a [target.lookup]; then use `rowferry retry JOB --unknown`",
                    reason.message,
                    batch.len()
                ));
                self.ledger_sender.finalize_records(&batch, State::Unknown, reason);
            }
            Transition::Retry { attempt_state: attempt, delay } => {
                let retry = task.with_rows(batch.row_indices, attempt);
                match (&task.retry_collector, retry.attempt.operation) {
                    (_, Operation::ConfirmAcknowledgement) => {
                        follow_up.retries.push((Task { remote_ids, ..retry }, delay))
                    }
                    (Some(collector), Operation::Send) => collector.add_task(retry),
                    (Some(collector), _) => {
                        follow_up.retries.push((Task { retry_collector: Some(collector.clone()), ..retry }, delay));
                    }
                    (None, _) => {
                        follow_up.retries.extend(retry.into_requests(limits).into_iter().map(|part| (part, delay)));
                    }
                }
            }
            Transition::AwaitValidation(attempt) => {
                let retry_collector = task.retry_collector.clone();
                follow_up.blocked.push(Task { retry_collector, ..task.with_rows(batch.row_indices, attempt) });
            }
            Transition::LookupValidated(true) => self.lookup_validator.finish_validation(),
            Transition::LookupValidated(false) => {
                let acknowledgement = task.attempt.acknowledgement.as_ref().map(|response| &response.error);
                cancellation.cancel_with_error(create_validation_error(
                    &batch,
                    acknowledgement,
                    capabilities.visibility_delay,
                ));
            }
        }
    }
}
