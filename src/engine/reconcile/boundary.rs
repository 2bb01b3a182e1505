//! The points of a run at which the target is reconciled with the ledger.

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Boundary {
    Start {
        has_work: bool,
    },
    Reconnect,
    /// Before the run reports success.
    Completion,
}
