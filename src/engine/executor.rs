//! Executes requests on the target, for every command.
//!
//! Each request passes through the dispatcher, so it keeps the job's rate limits and waits out outages, and each
//! response is redacted before anything else sees it.

use std::thread::Scope;

use super::context::JobContext;
use super::dispatcher::{Dispatcher, FollowUp, Permit};
use super::large_rows::reserve_working_memory;
use super::lookup_validation::LookupValidator;
use super::task::Task;
use crate::error::Result;
use crate::record::Batch;
use crate::targets::{BatchResponse, Request, Session, TargetStatus};
use crate::threads::spawn_thread;
use crate::throttle::overrides::TunableSetting;

pub struct Executor<'a> {
    pub context: &'a JobContext<'a>,
    pub dispatcher: Dispatcher,
    pub lookup_validator: LookupValidator,
}

/// One dispatched task's access to its thread's session.
pub struct Execution<'a> {
    executor: &'a Executor<'a>,
    session: &'a mut dyn Session,
    pub permit: &'a Permit,
    pub follow_up: &'a mut FollowUp,
}

/// What a command does with the tasks that it dispatches.
pub trait TaskHandler: Send {
    /// Returns what the requests showed of the target's health.
    fn handle_task(&self, task: Task, execution: &mut Execution<'_>) -> TargetStatus;

    /// Called when the dispatcher can take more tasks, or has none left in flight.
    fn notify_capacity(&self);
}

impl<'a> Executor<'a> {
    pub fn new(context: &'a JobContext<'a>) -> Self {
        let JobContext { capabilities, bound_job, cancellation, initial_counts, .. } = context;
        let was_target_reached = initial_counts.count_finalized() > 0 || !capabilities.is_external_service;
        Self {
            context,
            dispatcher: Dispatcher::new(
                *capabilities,
                context.limits,
                bound_job.job.max_outage,
                was_target_reached,
                (*cancellation).clone(),
            ),
            lookup_validator: LookupValidator::new(capabilities),
        }
    }

    /// Returns a function that starts sender threads until there are as many as it is given.
    pub fn create_sender_pool<'s, H: TaskHandler + 's>(
        &'s self,
        scope: &'s Scope<'s, '_>,
        create_handler: impl Fn() -> H,
    ) -> impl FnMut(usize) {
        let mut sender_count = 0;
        move |required_count| {
            while sender_count < required_count {
                let handler = create_handler();
                spawn_thread(scope, self.context.cancellation, "sender", move || self.run_sender(&handler));
                sender_count += 1;
            }
        }
    }

    /// Applies the effective limits to the dispatcher, and returns whether the run is paused.
    ///
    /// While the sources are throttled, rows that were read already wait too: their association rows are writes to the
    /// source, and they may be minutes of work for a slow target.
    pub fn apply_limits(&self, are_sources_throttled: bool) -> bool {
        let JobContext { run_handle, limits, .. } = self.context;
        let concurrency =
            run_handle.get_effective_value(TunableSetting::Concurrency, limits.concurrency.map(|count| count as f64));
        let request_rate = if are_sources_throttled || self.context.get_row_rate() == Some(0.0) {
            Some(0.0)
        } else {
            run_handle.get_effective_value(TunableSetting::RequestRate, limits.requests_per_second)
        };
        self.dispatcher.update(|state| {
            state.set_limits(concurrency.map(|count| count as usize), request_rate);
            state.is_paused()
        })
    }

    fn run_sender(&self, handler: &impl TaskHandler) -> Result<()> {
        let mut session = self.context.bound_job.target.open_session(self.context.ledger);
        while let Some((task, permit)) = self.dispatcher.wait_for_task() {
            let _working_memory = reserve_working_memory(self.context, &task.batch);
            let mut follow_up = FollowUp::default();
            let mut execution =
                Execution { executor: self, session: &mut *session, permit: &permit, follow_up: &mut follow_up };
            let status = handler.handle_task(task, &mut execution);
            session.release_buffers();
            // The handler has sent its outcomes before the permit is released, so no commit admits a task without them.
            if self.dispatcher.finish_task(&permit, &status, follow_up) {
                handler.notify_capacity();
            }
        }
        Ok(())
    }
}

impl Execution<'_> {
    pub fn execute(&mut self, request: Request<'_>, batch: &Batch) -> BatchResponse {
        let transformer = &self.executor.context.bound_job.tables[batch.chunk.table_index].transformer;
        let mut response = self.session.execute(request, transformer, batch);
        response.redact_secrets(transformer, batch);
        if matches!(request, Request::Compare(_) | Request::Locate(_)) {
            self.executor.lookup_validator.observe_lookup(batch, &response, self.permit.request_start.started_at);
        }
        response
    }
}
