//! Advisory locks (`GET_LOCK`) on the database servers, which prevent two hosts from running one job. A lock is held
//! until its connection closes.
//!
//! A process that is suspended or disconnected loses its locks without notice. Each lock therefore has a lease, which a
//! thread renews, and a record that must not be sent twice is sent only while its table's lease is valid.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use crossbeam::channel::{self, Receiver, RecvTimeoutError, Sender};
use parking_lot::Mutex;

use super::job_identity::compute_digest;
use crate::binding::{BoundJob, BoundTable};
use crate::cancellation::CancellationToken;
use crate::error::{Result, fatal, outage};
use crate::mysql::{Connection, Endpoint};

const RENEWAL_INTERVAL: Duration = Duration::from_millis(500);
/// No other run can take the lock, deliver records and finish in less time than this.
const RENEWAL_TIMEOUT: Duration = Duration::from_secs(2);
/// How long sending continues while the server cannot be reached. It is half of `wait_timeout` in `SESSION_SETUP`.
const LEASE_DURATION: Duration = Duration::from_secs(30);
const RELEASE_TIMEOUT: Duration = Duration::from_millis(400);
const QUERY_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_LOCKS_PER_QUERY: usize = 500;
/// Makes the server release the locks 60 s after a client fails without closing its connection.
const SESSION_SETUP: &[&str] = &["SET wait_timeout = 60"];

/// Releases the locks when it is dropped.
pub struct AdvisoryLockGuard {
    /// Indexed like `BoundJob::tables`.
    leases: Vec<Arc<Mutex<Lease>>>,
    /// Dropped to stop the renewal threads.
    shutdown_sender: Option<Sender<()>>,
    /// Disconnected once every connection is closed.
    closed_receiver: Receiver<()>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockStatus {
    Held,
    /// A renewal is overdue, so the status is unknown until it completes.
    Unconfirmed,
    /// The server has been unreachable for longer than the lease.
    Expired,
    /// The lock is held again, after a period in which another run could have held it.
    Reacquired {
        /// The process was suspended, or disconnected for longer than the lease.
        is_lease_expired: bool,
    },
}

/// Wall-clock times, because the monotonic clock does not advance while the host is suspended.
#[derive(Clone, Copy)]
struct Lease {
    confirmed_at: SystemTime,
    attempted_at: SystemTime,
    /// The longest time for which the lock was free.
    max_gap: Duration,
}

struct TableLock {
    name: String,
    table_label: String,
}

/// The locks on one server, which share a connection and a lease.
struct ServerLocks {
    connection: Connection,
    locks: Vec<TableLock>,
    /// The `CONNECTION_ID()` of the connection that last acquired the locks.
    connection_id: String,
    lease: Arc<Mutex<Lease>>,
}

impl AdvisoryLockGuard {
    pub fn acquire(bound_job: &BoundJob, cancellation: &CancellationToken) -> Result<Self> {
        let service_ids = bound_job.target.get_identity()?.service_ids;
        let mut servers: BTreeMap<String, ServerLocks> = BTreeMap::new();
        let mut leases = Vec::new();
        for table in &bound_job.tables {
            // Two hosts may read two replicas, but they write one association table.
            let source = &bound_job.job.source.databases[table.source_index].endpoint;
            let endpoint = table.association.as_ref().map_or(source, |association| &association.endpoint);
            let server = servers.entry(endpoint.address()).or_insert_with(|| ServerLocks::new(endpoint));
            for name in get_lock_names(bound_job, table, &endpoint.database, &service_ids) {
                server.locks.push(TableLock { name, table_label: table.source.format_label() });
            }
            leases.push(Arc::clone(&server.lease));
        }
        servers.values_mut().try_for_each(ServerLocks::acquire_all)?;

        let (shutdown_sender, shutdown_receiver) = channel::bounded(0);
        let (closed_sender, closed_receiver) = channel::bounded(0);
        // If sends depend on leases, an unresponsive server must not delay the renewals on the others.
        let servers_per_thread = if bound_job.target.get_capabilities().needs_job_lock() { 1 } else { usize::MAX };
        let mut servers = servers.into_values();
        while servers.len() > 0 {
            let group = Vec::from_iter(servers.by_ref().take(servers_per_thread));
            for server in &group {
                server.lease.lock().confirmed_at = SystemTime::now();
            }
            let shutdown_receiver = shutdown_receiver.clone();
            let closed_sender = closed_sender.clone();
            let cancellation = cancellation.clone();
            // Detached, so that a blocked query cannot delay the exit by more than `RELEASE_TIMEOUT`.
            std::thread::spawn(move || {
                renew_until_shutdown(group, &shutdown_receiver, &cancellation);
                drop(closed_sender);
            });
        }
        Ok(Self { leases, shutdown_sender: Some(shutdown_sender), closed_receiver })
    }

    pub fn get_status(&self, table_index: usize) -> LockStatus {
        self.leases[table_index].lock().get_status(SystemTime::now())
    }
}

impl Drop for AdvisoryLockGuard {
    fn drop(&mut self) {
        self.shutdown_sender = None;
        let _ = self.closed_receiver.recv_timeout(RELEASE_TIMEOUT);
    }
}

/// Cancels the run if another run has acquired a lock. Closes the connections of `servers` on return.
fn renew_until_shutdown(
    mut servers: Vec<ServerLocks>,
    shutdown_receiver: &Receiver<()>,
    cancellation: &CancellationToken,
) {
    while shutdown_receiver.recv_timeout(RENEWAL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
        for server in &mut servers {
            if let Err(error) = server.renew_lease() {
                cancellation.cancel_with_error(error);
            }
        }
    }
}

/// The first name is derived from the target's URL. The second is the same for every URL of that target: it is derived
/// from `service_ids` or, if there are none, from what the job sends. The names must be stable across releases.
fn get_lock_names(bound_job: &BoundJob, table: &BoundTable, database: &str, service_ids: &[String]) -> [String; 2] {
    let row_selection = format!("{database} {} {:?}", table.source.format_label(), table.config.condition.as_deref());
    let service = match service_ids {
        [] => format!(
            "{} {}",
            bound_job.job.guid_namespace.unwrap_or_default(),
            table.config.canonical_transform_settings
        ),
        ids => ids.join(" "),
    };
    [bound_job.target.get_address(), service]
        .map(|target| format!("rowferry-{}", compute_digest(format!("{row_selection} {target}"))))
}

impl Lease {
    fn get_status(&self, now: SystemTime) -> LockStatus {
        let get_age = |time: SystemTime| now.duration_since(time).unwrap_or_default();
        if self.max_gap > RENEWAL_TIMEOUT {
            LockStatus::Reacquired { is_lease_expired: self.max_gap > LEASE_DURATION }
        } else if get_age(self.confirmed_at) > LEASE_DURATION && self.attempted_at > self.confirmed_at {
            LockStatus::Expired
        } else if get_age(self.confirmed_at.max(self.attempted_at)) > RENEWAL_TIMEOUT {
            LockStatus::Unconfirmed
        } else {
            LockStatus::Held
        }
    }
}

impl ServerLocks {
    fn new(endpoint: &Endpoint) -> Self {
        let endpoint = Endpoint { timeout: QUERY_TIMEOUT, ..endpoint.clone() };
        let now = SystemTime::now();
        let lease = Arc::new(Mutex::new(Lease { confirmed_at: now, attempted_at: now, max_gap: Duration::ZERO }));
        Self {
            connection: Connection::new(&endpoint, SESSION_SETUP),
            locks: Vec::new(),
            connection_id: String::new(),
            lease,
        }
    }

    fn acquire_all(&mut self) -> Result<()> {
        for locks in self.locks.chunks(MAX_LOCKS_PER_QUERY) {
            // Each expression is empty if the lock was acquired, and otherwise the holder's connection id.
            let expressions = Vec::from_iter(locks.iter().enumerate().map(|(index, TableLock { name, .. })| {
                // The first lock waits, because the server may not yet have closed the connection of a killed run.
                let timeout_seconds = if index == 0 { 2 } else { 0 };
                format!("IF(GET_LOCK('{name}', {timeout_seconds}), '', IS_USED_LOCK('{name}'))")
            }));
            let holder_ids = self.connection.query(&format!("SELECT {}", expressions.join(", ")))?.concat();
            let Some((holder_id, TableLock { table_label, .. })) =
                holder_ids.iter().zip(locks).find(|(holder_id, _)| !holder_id.is_empty())
            else {
                continue;
            };
            let address = self.connection.endpoint.address();
            if *holder_id == self.connection_id {
                return Err(outage!(
                    "the advisory lock for `{table_label}` on {address} is still held by this run's previous \
                     connection {holder_id}; retrying"
                ));
            }
            return Err(fatal!(
                "another run of this job has the lock for `{table_label}` on {address} (connection {holder_id}); wait \
                 for that run or stop it. If its host has failed, the server releases the lock within 60 s"
            ));
        }
        self.connection_id = self.connection.query_value("SELECT CONNECTION_ID()")?;
        Ok(())
    }

    /// Returns how long another run could have held the locks that were just reacquired.
    fn measure_gap(&mut self, started_at: SystemTime) -> Result<Duration> {
        let Lease { confirmed_at, attempted_at, .. } = *self.lease.lock();
        let idle_time = started_at.duration_since(confirmed_at).unwrap_or_default();
        if attempted_at <= confirmed_at && idle_time > RENEWAL_TIMEOUT {
            // The process was suspended, so the server's state during that time is unknown.
            return Ok(Duration::MAX);
        }
        let uptime = self.connection.query("SHOW GLOBAL STATUS LIKE 'Uptime'")?.concat().pop();
        let uptime = uptime.and_then(|seconds| seconds.parse().ok()).map_or(Duration::MAX, Duration::from_secs);
        Ok(confirmed_at.elapsed().unwrap_or_default().min(uptime))
    }

    /// Fails if another run holds a lock. An outage is not an error: the lease is just not extended.
    fn renew_lease(&mut self) -> Result<()> {
        // Read before the query, so that a suspension during the query cannot make an old confirmation look new.
        let started_at = SystemTime::now();
        let is_still_held = self.connection.is_connected() && self.connection.execute("DO 0").is_ok();
        let result = if is_still_held {
            Ok(Duration::ZERO)
        } else {
            self.acquire_all().and_then(|()| self.measure_gap(started_at))
        };
        let mut lease = self.lease.lock();
        match result {
            Ok(gap) => {
                lease.confirmed_at = started_at;
                lease.max_gap = lease.max_gap.max(gap);
            }
            Err(error) if error.is_outage() => self.connection.discard(),
            Err(error) => return Err(error),
        }
        lease.attempted_at = started_at;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn status_depends_on_the_ages_of_the_last_confirmation_and_attempt() {
        let now = SystemTime::UNIX_EPOCH + Duration::from_secs(1000);
        let get_status = |confirmed_age, attempted_age, gap| {
            let [confirmed_at, attempted_at] = [confirmed_age, attempted_age].map(|age| now - Duration::from_secs(age));
            Lease { confirmed_at, attempted_at, max_gap: Duration::from_secs(gap) }.get_status(now)
        };
        assert_eq!(get_status(1, 1, 0), LockStatus::Held);
        assert_eq!(get_status(65, 65, 0), LockStatus::Unconfirmed, "the process was suspended");
        assert_eq!(get_status(20, 1, 0), LockStatus::Held, "the server is down");
        assert_eq!(get_status(31, 1, 0), LockStatus::Expired);
        assert_eq!(get_status(0, 0, 65), LockStatus::Reacquired { is_lease_expired: true });
    }
}
