//! Tracks the events after which a run must check its assumptions before it continues: a reconnect, and a lost lock.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::advisory_lock::{AdvisoryLockGuard, LockStatus};
use super::context::JobContext;
use crate::error::{Result, fatal, outage};
use crate::ledger::{Ledger, LedgerWriter};
use crate::record::{Batch, ChunkId, TableId};
use crate::targets::{Capabilities, TargetStatus};

/// A failover loses the latest writes, so this many deliveries on either side of a failed write are looked up.
const RECENT_DELIVERY_COUNT: usize = 8;
const RECENT_DELIVERIES_KEY: &str = "recent deliveries";
const MAX_AT_RISK_COUNT: usize = 256;
/// With a connection that keeps breaking, the time between checks is at least this multiple of their duration.
const CHECK_INTERVAL_FACTOR: u32 = 10;

/// The default is a worker's: it holds no locks, and its coordinator does the checks.
#[derive(Default)]
pub struct Interruptions {
    locks: Option<AdvisoryLockGuard>,
    writes_need_lock: bool,
    is_check_due: AtomicBool,
    /// Some records were not sent, because their lock was not held.
    has_deferred: AtomicBool,
    is_lock_reacquired: AtomicBool,
    deliveries: Mutex<Deliveries>,
}

/// Records are identified by chunk and slot.
#[derive(Default)]
struct Deliveries {
    recent: VecDeque<(ChunkId, u32)>,
    is_recent_saved: bool,
    /// Delivered around a failed write.
    at_risk: Vec<(ChunkId, u32)>,
    /// How many of the next deliveries are at risk too, since their requests overlapped a failed write.
    following_at_risk_count: usize,
    next_check_at: Option<Instant>,
}

/// Whether a batch may be sent now.
pub enum Permission {
    Send,
    Wait,
    /// It stays pending until the next attempt of the run.
    Defer,
}

impl Interruptions {
    pub fn new(locks: AdvisoryLockGuard, capabilities: &Capabilities) -> Self {
        Self { locks: Some(locks), writes_need_lock: capabilities.needs_job_lock(), ..Self::default() }
    }

    pub fn is_worker(&self) -> bool {
        self.locks.is_none()
    }

    pub fn is_any_due(&self) -> bool {
        !self.is_worker() && (self.is_check_due.load(SeqCst) || self.is_lock_reacquired.load(SeqCst))
    }

    pub fn observe_delivery(&self, batch: &Batch) {
        let Some(&row_index) = batch.row_indices.last() else { return };
        let record = (batch.chunk.id, batch.chunk.slots[row_index as usize]);
        let mut deliveries = self.deliveries.lock();
        if deliveries.recent.len() == RECENT_DELIVERY_COUNT {
            deliveries.recent.pop_front();
        }
        deliveries.recent.push_back(record);
        deliveries.is_recent_saved = false;
        if deliveries.following_at_risk_count > 0 {
            deliveries.following_at_risk_count -= 1;
            deliveries.at_risk.push(record);
        }
    }

    /// A target that is restored between two runs loses the last deliveries of the first.
    pub fn save_recent_deliveries(&self, ledger_writer: &mut LedgerWriter<'_>) -> Result<()> {
        let mut deliveries = self.deliveries.lock();
        if std::mem::replace(&mut deliveries.is_recent_saved, true) || deliveries.recent.is_empty() {
            return Ok(());
        }
        let records = Vec::from_iter(deliveries.recent.iter().map(|(chunk, slot)| (chunk.table, chunk.number, *slot)));
        drop(deliveries);
        ledger_writer.set_metadata(RECENT_DELIVERIES_KEY, &records)
    }

    pub fn observe_write(&self, status: &TargetStatus) {
        if matches!(status, TargetStatus::Unreachable(_) | TargetStatus::ServerError(_)) {
            let Deliveries { recent, at_risk, following_at_risk_count, .. } = &mut *self.deliveries.lock();
            // Consecutive failures have the same deliveries before them.
            if std::mem::replace(following_at_risk_count, RECENT_DELIVERY_COUNT) == 0 {
                at_risk.extend(recent.iter());
            }
            at_risk.drain(..at_risk.len().saturating_sub(MAX_AT_RISK_COUNT));
        }
        if matches!(status, TargetStatus::Unreachable(_)) {
            self.observe_disconnect();
        }
    }

    pub fn observe_disconnect(&self) {
        if self.deliveries.lock().next_check_at.is_none_or(|time| time <= Instant::now()) {
            self.force_check();
        }
    }

    pub fn force_check(&self) {
        self.is_check_due.store(true, SeqCst);
    }

    pub fn take_check(&self) -> bool {
        self.is_check_due.swap(false, SeqCst)
    }

    /// The chunk and slot of the latest deliveries, and of those around a failed write.
    pub fn take_records_at_risk(&self, ledger: &Ledger) -> Result<Vec<(ChunkId, u32)>> {
        let recent: Vec<(TableId, u32, u32)> = ledger.get_metadata(RECENT_DELIVERIES_KEY)?.unwrap_or_default();
        let recent = recent.into_iter().map(|(table, number, slot)| (ChunkId { table, number }, slot));
        Ok(recent.chain(std::mem::take(&mut self.deliveries.lock().at_risk)).collect())
    }

    pub fn observe_check_duration(&self, duration: Duration) {
        self.deliveries.lock().next_check_at = Some(Instant::now() + duration * CHECK_INTERVAL_FACTOR);
    }

    pub fn has_deferred(&self) -> bool {
        self.has_deferred.load(SeqCst)
    }

    pub fn get_permission(&self, table_index: usize) -> Permission {
        let Some(locks) = self.locks.as_ref().filter(|_| self.writes_need_lock) else { return Permission::Send };
        match locks.get_status(table_index) {
            LockStatus::Held => return Permission::Send,
            LockStatus::Unconfirmed => return Permission::Wait,
            LockStatus::Expired => {}
            LockStatus::Reacquired { .. } => self.is_lock_reacquired.store(true, SeqCst),
        }
        self.has_deferred.store(true, SeqCst);
        Permission::Defer
    }

    /// Returns once every expired lock is held again. The startup checks then show whether another run had it
    /// meanwhile; a job with no lookup and no association table has no such check, and fails here.
    pub fn wait_for_locks(&self, context: &JobContext<'_>) -> Result<()> {
        let Some(locks) = &self.locks else { return Ok(()) };
        for (table_index, table) in context.bound_job.tables.iter().enumerate() {
            let label = table.source.format_label();
            let status = context.retry_during_outage("lock", || match locks.get_status(table_index) {
                LockStatus::Expired | LockStatus::Unconfirmed => {
                    Err(outage!("the server that has the lock for `{label}` cannot be reached"))
                }
                status => Ok(status),
            })?;
            let can_detect_other_run = context.capabilities.supports_lookup || table.association.is_some();
            if status == (LockStatus::Reacquired { is_lease_expired: true }) && !can_detect_other_run {
                return Err(fatal!(
                    "this run lost its lock for `{label}` while it was suspended or disconnected, and has sent nothing \
                     since. Check that no other host ran this job meanwhile, and then run again"
                ));
            }
        }
        Ok(())
    }
}
