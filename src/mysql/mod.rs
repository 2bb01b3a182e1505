//! Access to MySQL and MariaDB: connections, schemas, SQL generation and the bulk writer.
//!
//! The `mysql_async` driver is used only inside this module, whose functions all block.

pub mod code;
mod column;
mod compare;
mod connection;
mod convert;
mod decode;
mod definition_check;
mod definition_probe;
mod destination;
mod encode;
mod endpoint;
mod grants;
pub mod identity;
mod keyset;
mod multiset;
mod omission;
mod planned_definition;
pub mod preflight;
mod quote;
mod read_back;
mod row_sample;
pub mod schema;
mod target_table;
mod triggers;
mod writer;

pub use column::{Column, Type};
pub use compare::{Comparison, compare_rows, compute_digest, find_rows, for_each_digest, for_each_digest_as_written};
pub use connection::Connection;
pub use definition_probe::{DefinitionProbe, ProbeResult};
pub use destination::{CellSource, Destination, Field};
pub use endpoint::{Endpoint, Tls};
pub use grants::{Grants, format_grant};
pub use keyset::Keyset;
pub use multiset::DigestMultiset;
pub use omission::{Omission, OmissionKind};
pub use planned_definition::PlannedDefinition;
pub use preflight::IndexBuild;
pub use quote::{quote_name, quote_names, quote_string, quote_text};
pub use target_table::TargetTable;
pub use triggers::{TriggerDetector, has_visible_trigger};
pub use writer::{RowError, WriteError, WriteMode, Writer};
