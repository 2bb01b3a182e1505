//! The measurements that the stages update and the supervisor reads.

use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;

use super::bottleneck::BusyTimer;
use super::stalled::InFlightAges;

#[derive(Default)]
pub struct StageMetrics {
    pub read_timer: BusyTimer,
    pub transform_timer: BusyTimer,
    pub commit_timer: BusyTimer,
    pub send_timer: BusyTimer,
    pub association_timer: BusyTimer,
    /// Records for which a write has returned a definite outcome.
    pub answered_count: AtomicU64,
    pub in_flight_ages: Mutex<InFlightAges>,
}
