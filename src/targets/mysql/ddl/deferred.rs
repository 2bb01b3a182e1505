//! The indexes and foreign keys that are added to a table after the load.

use serde::{Deserialize, Serialize};

/// Suffix of a table's comment while its deferred DDL is pending, so that this state survives a lost or reset ledger.
pub const DEFERRED_DDL_MARKER: &str = " [rowferry: indexes to come]";

/// `clause` is the operand of `ALTER TABLE ... ADD`. The order of variants and fields is part of the ledger format.
#[derive(Clone, Serialize, Deserialize)]
pub enum DeferredDdl {
    Index {
        name: String,
        clause: String,
    },
    ForeignKey {
        clause: String,
        /// `None` if the parent table is in another database.
        parent: Option<String>,
    },
}
