//! Tracks the sources that are unreachable when a run starts.
//!
//! The job is bound without them. When one recovers, the rows already read are delivered, and the run binds the job
//! again and resumes, exactly as a new process would.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use crate::cancellation::POLL_INTERVAL;
use crate::config::DatabaseConfig;
use crate::error::Error;
use crate::monitor::RunHandle;
use crate::mysql::Connection;
use crate::retry::{create_outage_timeout_error, format_duration};

/// Sources are probed in parallel, because each unresponsive server costs a full timeout.
const MAX_PROBE_THREADS: usize = 16;
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct UnreachableSources {
    sources: Vec<(DatabaseConfig, Error)>,
    recovery_flag: Arc<AtomicBool>,
}

impl UnreachableSources {
    /// Errors other than an outage are ignored here, and reported when the job is bound.
    pub fn probe_sources(databases: &[DatabaseConfig]) -> Self {
        let find_outage = |database: &DatabaseConfig| {
            let result = Connection::read_only(&database.endpoint).query_value("SELECT 1");
            result.err().filter(Error::is_outage).map(|error| (database.clone(), error))
        };
        let sources = thread::scope(|scope| {
            let groups = databases.chunks(databases.len().div_ceil(MAX_PROBE_THREADS).max(1));
            let threads: Vec<_> =
                groups.map(|group| scope.spawn(|| Vec::from_iter(group.iter().filter_map(find_outage)))).collect();
            threads.into_iter().flat_map(|thread| thread.join().unwrap_or_default()).collect()
        });
        Self { sources, recovery_flag: Arc::default() }
    }

    pub fn count(&self) -> usize {
        self.sources.len()
    }

    pub fn contains(&self, source_name: &str) -> bool {
        self.sources.iter().any(|(database, _)| database.name == source_name)
    }

    pub fn get_first_error(&self) -> Option<&Error> {
        self.sources.first().map(|(_, error)| error)
    }

    pub fn has_any_recovered(&self) -> bool {
        self.recovery_flag.load(SeqCst)
    }

    /// Logs each source's error, sets it as a wait reason, and starts probing for a recovery.
    pub fn start_waiting(&self, run_handle: &RunHandle, timeout: Duration) {
        for (database, error) in &self.sources {
            log::warn!(
                "{error}; continuing with the other sources, and retrying for at least {}",
                format_duration(timeout)
            );
            run_handle.set_wait_reason(&database.endpoint.role, Some(&error.message));
        }
        if !self.sources.is_empty() {
            self.spawn_probe_thread();
        }
    }

    /// Cancels the run if no source recovers within `timeout` of `started_at`.
    pub fn wait_for_recovery(&self, run_handle: &RunHandle, started_at: Instant, timeout: Duration) {
        while !self.has_any_recovered()
            && started_at.elapsed() < timeout
            && run_handle.cancellation.sleep(POLL_INTERVAL)
        {}
        if !self.has_any_recovered() {
            let messages: Vec<&str> = self.sources.iter().map(|(_, error)| error.message.as_str()).collect();
            run_handle.cancellation.cancel_with_error(create_outage_timeout_error(&messages.join("; "), timeout));
            return;
        }
        log::info!("a source recovered after {}", format_duration(started_at.elapsed()));
        for (database, _) in &self.sources {
            run_handle.set_wait_reason(&database.endpoint.role, None);
        }
    }

    /// The thread is never joined, because it may be blocked on a server. It exits after `self` is dropped.
    fn spawn_probe_thread(&self) {
        let databases: Vec<DatabaseConfig> = self.sources.iter().map(|(database, _)| database.clone()).collect();
        let recovery_flag = Arc::downgrade(&self.recovery_flag);
        thread::spawn(move || {
            while recovery_flag.strong_count() > 0 {
                thread::sleep(PROBE_INTERVAL);
                if Self::probe_sources(&databases).count() < databases.len() {
                    if let Some(recovery_flag) = recovery_flag.upgrade() {
                        recovery_flag.store(true, SeqCst);
                    }
                    return;
                }
            }
        });
    }
}
