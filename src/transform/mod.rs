//! Transforms a chunk's source rows into records: computes their GUIDs and their fields. The result depends only on the
//! row.

mod fields;
mod output;
pub mod parents;
pub mod pipe;
mod record_scope;
mod redact;
mod transformer;

pub use fields::{Field, list_fields};
pub use output::{Encoding, Output};
pub use redact::Redactor;
pub use transformer::{Transformer, get_failure_state};
