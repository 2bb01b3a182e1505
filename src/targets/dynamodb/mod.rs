//! The DynamoDB target: writes records as items of existing tables.
//!
//! Unless `on_conflict` is "update", every write is conditional, so no item is replaced and a retry is idempotent.

mod attribute;
mod chunk_items;
mod client;
mod context;
mod count;
mod credentials;
mod dispatch;
mod dry_run;
mod item;
mod lookup;
mod number;
mod repair;
mod route;
mod schema;
mod session;
mod target;
mod write;
mod write_limiter;

pub use target::DynamoDbTarget;
