//! The commands. Each takes typed options and returns a typed result; none prints, exits or reads the environment.

pub mod init;
mod ledger_access;
pub mod plan;
pub mod progress;
pub mod record_selection;
pub mod reset;
pub mod resolve;
pub mod retry;
pub mod run;
pub mod verify;
pub mod worker;
