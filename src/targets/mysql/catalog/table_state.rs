//! What the ledger records about each target table.

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::ledger::Ledger;
use crate::targets::mysql::MysqlTarget;
use crate::targets::mysql::ddl::DeferredDdl;
use crate::targets::mysql::route::TableRef;

const METADATA_KEY_PREFIX: &str = "mysql table ";

/// The ledger's metadata for one target table. The order of the fields is part of the ledger format.
#[derive(Default, Serialize, Deserialize)]
pub struct TargetTableState {
    pub server: String,
    pub table: String,
    /// Labels of the routes that write to the table.
    pub source_tables: Vec<String>,
    /// Indexes and foreign keys that are still to be added. Empty unless rowferry created the table.
    pub deferred_ddl: Vec<DeferredDdl>,
}

impl TargetTableState {
    /// Skips the tables on servers that the job no longer lists.
    pub fn load_all(target: &MysqlTarget, ledger: &Ledger) -> Result<Vec<(TableRef, Self)>> {
        let resolve_table = |state: Self| {
            let server = target.settings.servers.iter().position(|server| server.name == state.server)?;
            Some((TableRef { server, table: state.table.clone() }, state))
        };
        Ok(ledger.list_metadata(METADATA_KEY_PREFIX)?.into_iter().filter_map(resolve_table).collect())
    }

    pub(super) fn load_or_default(target: &MysqlTarget, ledger: &Ledger, table_ref: &TableRef) -> Result<Self> {
        let server = target.settings.servers[table_ref.server].name.clone();
        let state = ledger.get_metadata(&Self::format_metadata_key(&server, &table_ref.table))?;
        Ok(state.unwrap_or(Self { server, table: table_ref.table.clone(), ..Self::default() }))
    }

    pub fn save(&self, ledger: &Ledger) -> Result<()> {
        ledger.set_metadata(&Self::format_metadata_key(&self.server, &self.table), self)
    }

    fn format_metadata_key(server: &str, table: &str) -> String {
        format!("{METADATA_KEY_PREFIX}{server}/{table}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ledger::assert_layout;

    #[test]
    fn table_state_keeps_its_serialized_layout() {
        let deferred_ddl = vec![
            DeferredDdl::Index { name: "name".into(), clause: "index".into() },
            DeferredDdl::ForeignKey { clause: "foreign key".into(), parent: Some("parent".into()) },
        ];
        let state = TargetTableState {
            server: "server".into(),
            table: "table".into(),
            source_tables: vec!["source".into()],
            deferred_ddl,
        };
        let expected_ddl = (2u64, (0u32, "name", "index"), (1u32, "foreign key", Some("parent")));
        assert_layout(&state, &("server", "table", vec!["source"], expected_ddl));
    }
}
