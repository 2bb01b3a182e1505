//! The definition of a table that is to be created.

use std::collections::BTreeSet;

use super::clause::DdlClause;
use super::deferred::DeferredDdl;
use crate::mysql::{Omission, OmissionKind};
use crate::targets::mysql::catalog::omissions;

pub struct TableDefinition {
    pub clauses: Vec<DdlClause>,
    /// The table options that every server accepts.
    pub base_options: String,
    /// The table options that are omitted if the server rejects them.
    pub options: Vec<TableOption>,
    pub deferred_ddl: Vec<DeferredDdl>,
    /// The sequences that the column defaults use.
    pub sequences: BTreeSet<String>,
    /// Parts of the source definition that are omitted regardless of what the server accepts.
    pub omissions: Vec<Omission>,
    /// Parts that are omitted because the job drops a column or overrides its type. These need no `allow_loss`.
    pub requested_omissions: Vec<Omission>,
    pub(super) table: String,
    pub(super) source_table: String,
}

#[derive(PartialEq)]
pub struct TableOption {
    pub kind: OmissionKind,
    pub sql: String,
}

impl TableDefinition {
    pub fn build_omission(&self, kind: OmissionKind, sql: &str) -> Omission {
        omissions::build_omission(self.table.clone(), &self.source_table, kind, sql)
    }
}
