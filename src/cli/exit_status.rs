//! The exit statuses of the process.

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ExitStatus {
    Success = 0,
    Error = 1,
    Usage = 2,
    /// Some records are failed or unknown.
    FailedRecords = 3,
    /// Mismatches or orphans were found.
    Differences = 4,
    Interrupted = 130,
}
