//! The interface between the engine and every kind of target.
//!
//! A target only reports the outcome of each call. The engine decides whether to retry, look up or fail a record.

pub mod association;
mod capabilities;
mod command;
mod dry_run;
mod dynamodb;
mod http;
mod json_record;
mod limits;
mod mysql;
mod open;
mod outcome;
mod random_guid;
mod response;
mod session;
mod table_store;
mod table_summary;
mod target;

pub use capabilities::Capabilities;
pub use dry_run::{DryRun, DryRunResults};
pub use limits::TargetLimits;
pub use open::open_target;
pub use response::{BatchResponse, OutcomeGroup, RecordDiff, RecordOutcome, TargetStatus};
pub use session::{ANY_DESTINATION, Request, Session};
pub use table_store::{RelationalStore, SharedLimit, TableStore};
pub use table_summary::{ForeignKeyViolation, RowCount, TableSummary};
pub use target::{Addressing, Target, TargetIdentity};
