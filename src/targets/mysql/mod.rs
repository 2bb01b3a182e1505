//! The MySQL target: copies, transforms, shards and merges tables.
//!
//! The columns and indexes of an existing table are never altered. A missing table is created without its secondary
//! indexes and foreign keys, which are added after the load (the "deferred DDL").

mod catalog;
mod column_mapping;
mod ddl;
mod destinations;
mod dialect;
mod dry_run;
mod finalize;
mod interface;
mod locate;
mod orphans;
mod preflight;
mod route;
mod session;
mod table_store;
mod target;
mod versions;

pub use target::MysqlTarget;
