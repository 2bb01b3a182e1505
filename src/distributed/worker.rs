//! A worker runs the ordinary stages on a temporary ledger that holds only its active assignments.
//!
//! Any queue error ends the worker's session. The next session starts with an empty ledger.

use std::thread;
use std::time::{Duration, Instant};

use super::RedisEndpoint;
use super::protocol::{MessageCipher, SessionConfig};
use super::redis_client::{QueueClient, SessionStatus};
use super::worker_session::WorkerSession;
use crate::binding::BoundJob;
use crate::cancellation::{CancellationReason, CancellationToken, POLL_INTERVAL};
use crate::config::Job;
use crate::engine::adoption::Adoption;
use crate::engine::context::JobContext;
use crate::engine::interruption::Interruptions;
use crate::engine::options::{RunOptions, RunScope};
use crate::engine::read_scheduler::ReadScheduler;
use crate::engine::stages::Stages;
use crate::engine::startup::register_tables;
use crate::error::{Result, fatal};
use crate::ledger::{Ledger, LedgerWriter};
use crate::monitor::RunHandle;
use crate::record::Counts;
use crate::retry::{OutageTracker, create_outage_timeout_error};
use crate::threads::spawn_thread;

/// A run that finished within this time is assumed to be the one that a new worker was started for, so the worker exits.
const RECENT_RUN_WINDOW: Duration = Duration::from_secs(60);
/// How long such a worker waits before it exits, because a new coordinator may be starting.
const COORDINATOR_GRACE_PERIOD: Duration = Duration::from_secs(10);

/// Processes assignments until the run finishes or `shutdown` is cancelled. Returns the counts of reported records.
pub fn run_worker(job: Job, endpoint: &RedisEndpoint, shutdown: &CancellationToken) -> Result<Counts> {
    let hostname = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let mut worker = Worker {
        bound_job: BoundJob::new(job)?,
        client: QueueClient::new(endpoint),
        name: format!("{hostname}-{}-{:04x}", std::process::id(), fastrand::u16(..)),
        shutdown,
        counts: Counts::default(),
    };
    log::info!("working on {endpoint} as {}", worker.name);
    let mut is_first_session = true;
    while let Some(config_json) = worker.wait_for_coordinator(is_first_session)? {
        if is_first_session {
            is_first_session = false;
            // The coordinator may have created tables since the job was bound.
            worker.bound_job = BoundJob::new(worker.bound_job.job)?;
        }
        worker.run_session(&SessionConfig::parse_and_validate(&config_json, &worker.bound_job)?)?;
    }
    Ok(worker.counts)
}

struct Worker<'a> {
    bound_job: BoundJob,
    client: QueueClient,
    name: String,
    shutdown: &'a CancellationToken,
    counts: Counts,
}

impl Worker<'_> {
    /// Returns the `SessionConfig` as JSON, or `None` if the worker should exit.
    fn wait_for_coordinator(&mut self, is_first_session: bool) -> Result<Option<String>> {
        let started_at = Instant::now();
        let max_outage = self.bound_job.job.max_outage;
        // `Ended` may refer to a run that finished before this worker started.
        let mut may_be_earlier_run = is_first_session;
        let mut has_logged = false;
        let mut delay = if is_first_session { Duration::ZERO } else { POLL_INTERVAL };
        while self.shutdown.sleep(delay) {
            delay = POLL_INTERVAL;
            let status = match OutageTracker::new(max_outage)
                .retry_during_outage(self.shutdown, || self.client.find_session())
            {
                Err(_) if self.shutdown.is_cancelled() => SessionStatus::Absent,
                result => result?,
            };
            match status {
                SessionStatus::Active(config_json) => return Ok(Some(config_json)),
                SessionStatus::Ended(age) if !may_be_earlier_run || age < started_at.elapsed() => return Ok(None),
                SessionStatus::Ended(age)
                    if age < RECENT_RUN_WINDOW && started_at.elapsed() > COORDINATOR_GRACE_PERIOD =>
                {
                    return Ok(None);
                }
                SessionStatus::Ended(_) => {}
                SessionStatus::Absent => may_be_earlier_run = false,
            }
            if !has_logged {
                has_logged = true;
                log::info!("waiting for a coordinator: `rowferry run JOB --queue URL`");
            }
            if started_at.elapsed() > max_outage {
                return Err(create_outage_timeout_error(
                    &format!("{} has no coordinator", self.client.endpoint),
                    max_outage,
                ));
            }
        }
        Ok(None)
    }

    fn run_session(&mut self, config: &SessionConfig) -> Result<()> {
        let Self { bound_job, client, name, shutdown, counts } = self;
        let ledger = Ledger::create_temporary()?;
        let run_handle = RunHandle::default();
        let mut ledger_writer = LedgerWriter::open(&ledger)?;
        let table_ids = register_tables(bound_job, &mut ledger_writer);
        let options = RunOptions { repair: config.is_repair, ..RunOptions::default() };
        let context = JobContext::new(bound_job, &ledger, &run_handle, table_ids)?;
        let stages = Stages::new(&context, options, RunScope::Pending, Adoption::default(), Interruptions::default());
        let cipher = MessageCipher::new(bound_job, &client.session_id)?;
        let scheduler = ReadScheduler::unbounded(&context);
        let mut session = WorkerSession::new(&context, client, name, cipher, counts);
        let drained = CancellationToken::default();
        thread::scope(|scope| {
            spawn_thread(scope, &run_handle.cancellation, "queue", || {
                session.run_loop(&scheduler, config, shutdown, &drained)
            });
            stages.run_stages(&mut ledger_writer, &scheduler, RunScope::Pending);
            drained.cancel(CancellationReason::Interrupted);
        });
        let failure = match run_handle.cancellation.get_reason() {
            Some(CancellationReason::Failed(error)) => Some(error),
            _ => scheduler.into_result().err(),
        };
        let fatal_error = failure.as_ref().filter(|error| !error.is_outage());
        let failure_message = fatal_error.map(|error| format!("worker {name} failed: {error}"));
        // Assignments that cannot be released are reclaimed after `claim_after`.
        if let Err(error) = session.release_assignments(failure_message.as_deref()) {
            log::debug!("{error}");
        }
        match failure {
            Some(error) if error.is_outage() => log::warn!("{error}"),
            Some(error) => return Err(fatal!("{error}")),
            None => {}
        }
        Ok(())
    }
}
