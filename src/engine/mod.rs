//! The engine: blocking threads, joined by bounded queues.
//!
//! ```text
//! readers -> transformers -> committer -> senders -> association writers
//!    |            |              |           |              |
//!    +------------+------- ledger channel ---+--------------+--> ledger
//! ```
//!
//! A run is up to three passes of these stages: what is pending or unread; a rescan for keys that have appeared in
//! ranges read earlier; and what the rescan found. Reconciliation runs before, between and after them.

pub mod adoption;
pub mod advisory_lock;
mod association_retry;
mod association_writer;
mod committer;
pub mod context;
mod dispatcher;
pub mod executor;
mod hash_spill;
pub mod interruption;
pub mod job_identity;
pub mod large_rows;
pub mod ledger_channel;
mod lookup_validation;
pub mod options;
pub mod prepare;
pub mod read_scheduler;
pub mod read_task;
pub mod reader;
pub mod reconcile;
mod rejections;
pub mod requests;
pub mod rescan;
pub mod run;
mod sender;
pub mod stages;
pub mod startup;
mod state_machine;
pub mod supervisor;
mod task;
mod transformer;
