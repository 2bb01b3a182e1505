//! Identifies a request when its outcome is reported to the throttle.

use std::time::Instant;

/// The start time of one request, and the concurrency at that time.
#[derive(Clone, Copy, Debug)]
pub struct RequestStart {
    pub started_at: Instant,
    /// Includes this request.
    pub(super) in_flight: usize,
}
