//! Owns the state that a run's stages keep between passes, and wires the stages together for one pass.
//!
//! Each stage is given only the handles that it uses.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, Scope};
use std::time::Instant;

use crossbeam::channel::{self, Sender};

use super::adoption::Adoption;
use super::association_writer::AssociationWriter;
use super::committer::Committer;
use super::context::JobContext;
use super::executor::Executor;
use super::interruption::Interruptions;
use super::ledger_channel::{LedgerSender, create_ledger_channel};
use super::options::{RunOptions, RunScope};
use super::read_scheduler::ReadScheduler;
use super::read_task::{ReadChunk, ReadTask};
use super::reader::{ReadMode, Reader};
use super::rejections::InitialRejectionCounter;
use super::sender::SenderStage;
use super::supervisor::Supervisor;
use super::transformer::TransformerStage;
use crate::ledger::LedgerWriter;
use crate::monitor::StageMetrics;
use crate::threads::{ASSOCIATION_WRITER_COUNT, abort_on_panic, get_transformer_count, spawn_thread};

pub struct Stages<'a> {
    pub executor: Executor<'a>,
    pub options: RunOptions,
    pub interruptions: Interruptions,
    pub rejections: InitialRejectionCounter,
    pub metrics: StageMetrics,
    adoption: Adoption,
    /// How many more records `--limit` allows.
    remaining_limit: AtomicU64,
    started_at: Instant,
}

impl<'a> Stages<'a> {
    pub fn new(
        context: &'a JobContext<'a>,
        options: RunOptions,
        scope: RunScope,
        adoption: Adoption,
        interruptions: Interruptions,
    ) -> Self {
        let is_first_delivery = context.initial_counts.done == 0 && scope == RunScope::All;
        Self {
            executor: Executor::new(context),
            options,
            interruptions,
            rejections: InitialRejectionCounter::new(context.capabilities.is_external_service && is_first_delivery),
            metrics: StageMetrics::default(),
            adoption,
            remaining_limit: options.limit.unwrap_or(u64::MAX).into(),
            started_at: Instant::now(),
        }
    }

    pub fn get_remaining_limit(&self) -> u64 {
        self.remaining_limit.load(SeqCst)
    }

    /// False once the limit is reached, or the run must check its assumptions before it reads more.
    pub fn may_read(&self) -> bool {
        let context = self.executor.context;
        let is_interrupted =
            context.bound_job.unreachable_sources.has_any_recovered() || self.interruptions.is_any_due();
        !context.cancellation.is_cancelled() && self.get_remaining_limit() > 0 && !is_interrupted
    }

    /// Errors cancel the run.
    pub fn run_pass(&self, ledger_writer: &mut LedgerWriter<'_>, tasks: Vec<(usize, ReadTask)>, scope: RunScope) {
        let context = self.executor.context;
        if tasks.is_empty() || context.cancellation.is_cancelled() {
            return;
        }
        let scheduler = ReadScheduler::new(context, tasks);
        self.run_stages(ledger_writer, &scheduler, scope);
        scheduler.into_result().unwrap_or_else(|error| context.cancellation.cancel_with_error(error));
    }

    /// Runs every stage until `scheduler` has no more tasks. The calling thread becomes the committer.
    pub fn run_stages(
        &self,
        ledger_writer: &mut LedgerWriter<'_>,
        scheduler: &ReadScheduler<'_, ReadTask>,
        scope: RunScope,
    ) {
        let Self { executor, interruptions, rejections, metrics, options, .. } = self;
        let Executor { context, lookup_validator, dispatcher } = executor;
        let cancellation = context.cancellation;
        dispatcher.set_open(true);
        thread::scope(|threads| {
            let (_pass_guard, pass_ended) = channel::bounded(0);
            let supervisor = Supervisor {
                executor,
                scheduler,
                metrics,
                saves_profile: scope == RunScope::All,
                // An adoption that cannot resolve doubt makes records unknown by design.
                enforces_failure_threshold: scope == RunScope::All && !self.adoption.doubts_unlinked,
            };
            spawn_thread(threads, cancellation, "supervisor", move || supervisor.run(&pass_ended));

            // Each channel closes when its stage ends, so this thread must keep no sender.
            let (ledger_sender, ledger_receiver) = create_ledger_channel(context.bound_job);
            let (chunk_sender, chunks) = channel::bounded(1);
            let mode = if scope == RunScope::AssociationsOnly { ReadMode::AssociationsOnly } else { ReadMode::Rows };
            self.spawn_readers(threads, scheduler, mode, ledger_sender.clone(), chunk_sender);

            let (task_sender, tasks) = channel::bounded(1);
            for (chunks, task_sender) in std::iter::repeat_n((chunks, task_sender), get_transformer_count()) {
                let transformer = TransformerStage {
                    context,
                    ledger_sender: ledger_sender.clone(),
                    lookup_validator,
                    run_started_at: self.started_at,
                    is_adopting: options.adopt,
                    records_digests: !interruptions.is_worker(),
                };
                spawn_thread(threads, cancellation, "transformer", move || {
                    transformer.run(&chunks, task_sender, metrics)
                });
            }

            let (delivery_sender, deliveries) = channel::unbounded();
            for deliveries in std::iter::repeat_n(deliveries, ASSOCIATION_WRITER_COUNT) {
                let writer = AssociationWriter::new(context, ledger_sender.clone(), interruptions, options.repair);
                spawn_thread(threads, cancellation, "association", move || writer.run(&deliveries, metrics));
            }

            let is_repair = options.repair;
            let sender =
                SenderStage { context, ledger_sender, lookup_validator, interruptions, rejections, metrics, is_repair };
            let spawn_senders = executor.create_sender_pool(threads, move || sender.clone());

            let resends_unknown = options.resends_unknown;
            let committer =
                Committer { executor, interruptions, metrics, ledger_writer, ledger_receiver, resends_unknown };
            if let Err(error) = abort_on_panic(|| committer.run(tasks, delivery_sender, spawn_senders)) {
                cancellation.cancel_with_error(error);
                dispatcher.set_open(false);
            }
        });
    }

    pub fn spawn_readers<'s>(
        &'s self,
        threads: &'s Scope<'s, '_>,
        scheduler: &'s ReadScheduler<'_, ReadTask>,
        mode: ReadMode,
        ledger_sender: LedgerSender<'s>,
        output: Sender<ReadChunk>,
    ) {
        let context = self.executor.context;
        // Parallel readers could together exceed `--limit`.
        let thread_count = if self.options.limit.is_some() { 1 } else { context.get_reader_thread_count() };
        let reader = Reader {
            context,
            mode,
            adoption: &self.adoption,
            remaining_limit: &self.remaining_limit,
            metrics: &self.metrics,
            ledger_sender,
            output,
        };
        scheduler.spawn_readers(
            threads,
            thread_count,
            || self.may_read(),
            move |connections, table_index, task| reader.execute_task(connections, table_index, task),
        );
    }
}
