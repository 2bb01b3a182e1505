//! Parses and validates the job file. The only checks left for later are those that need a database.

pub mod command;
mod database;
mod diagnostics;
pub mod dynamodb;
mod environment;
pub mod http;
mod job;
mod limits;
pub mod mysql;
mod on_conflict;
mod setting;
mod source_options;
mod table;
mod target;

pub use command::ProgramConfig;
pub use database::DatabaseConfig;
pub use environment::Environment;
pub use job::{Job, SourceConfig};
pub use limits::SourceThrottleConfig;
pub use on_conflict::OnConflict;
pub use setting::{ConfigLocation, Located, parse_duration};
pub use source_options::SourceOptions;
pub use table::TableConfig;
pub use target::TargetConfig;
