//! What the engine may assume about a target.

use std::time::Duration;

use crate::config::OnConflict;

/// The guarantees of a target.
#[derive(Clone, Copy, Debug, Default)]
pub struct Capabilities {
    /// Sending a record twice stores it once.
    pub is_idempotent: bool,
    /// Either all records of a batch are stored, or none.
    pub is_atomic: bool,
    pub supports_lookup: bool,
    pub on_conflict: OnConflict,
    /// Records cannot be validated before they are sent, so many identical rejections indicate a configuration error.
    pub is_external_service: bool,
    /// The maximum time until an in-doubt write becomes visible to a lookup.
    pub visibility_delay: Duration,
    /// A delivered record must have a remote id.
    pub assigns_remote_ids: bool,
    /// The mapping of one source's tables depends on the other sources, so all must be reachable at startup.
    pub requires_all_sources: bool,
}

impl Capabilities {
    pub fn can_resolve_in_doubt(&self) -> bool {
        self.is_idempotent || self.supports_lookup
    }

    /// Whether it would duplicate a record that a run with another ledger has delivered.
    pub fn needs_job_lock(&self) -> bool {
        self.is_external_service && !self.is_idempotent
    }

    /// Whether the lookup is defined by the user, and must therefore be validated before its results are used.
    pub fn has_user_defined_lookup(&self) -> bool {
        self.is_external_service && self.supports_lookup
    }
}
