//! Implements the target traits by delegating to the other modules.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::route::{self, Route, TableRef};
use super::{MysqlTarget, catalog, dry_run, finalize, locate, orphans, preflight, session, table_store, versions};
use crate::cancellation::CancellationToken;
use crate::config;
use crate::error::Result;
use crate::ledger::Ledger;
use crate::mysql::{Connection, identity};
use crate::record::{Batch, Chunk, MultisetDigest, RecordError};
use crate::source::SourceTable;
use crate::targets::{
    ANY_DESTINATION, Addressing, Capabilities, DryRun, ForeignKeyViolation, RelationalStore, RowCount, Session,
    SharedLimit, TableStore, TableSummary, Target, TargetIdentity, TargetLimits,
};
use crate::transform::{Output, Transformer};

impl Target for MysqlTarget {
    fn get_capabilities(&self) -> Capabilities {
        Capabilities {
            supports_lookup: true,
            on_conflict: self.settings.on_conflict,
            visibility_delay: Duration::ZERO,
            requires_all_sources: true,
            ..Capabilities::default()
        }
    }

    fn get_limits(&self) -> TargetLimits {
        TargetLimits {
            max_write_batch_size: 20_000,
            max_lookup_batch_size: usize::MAX,
            concurrency: Some(self.get_writer_count()),
            requests_per_second: None,
            reader_count: 2,
        }
    }

    fn get_address(&self) -> String {
        let format_server = |config::DatabaseConfig { name, endpoint }: &config::DatabaseConfig| {
            format!("{name}{}{}", if name.is_empty() { "" } else { "=" }, endpoint.address())
        };
        let mut servers: Vec<String> = self.settings.servers.iter().map(format_server).collect();
        servers.sort();
        servers.join(" ")
    }

    fn get_identity(&self) -> Result<TargetIdentity> {
        let get_id =
            |server: &config::DatabaseConfig| identity::get_database_id(&mut Connection::read_only(&server.endpoint));
        let mut service_ids = self.settings.servers.iter().map(get_id).collect::<Result<Vec<_>>>()?;
        service_ids.sort();
        Ok(TargetIdentity { service_ids, table_ids: Vec::new() })
    }

    fn add_table(&mut self, config: &config::TableConfig, table: &mut SourceTable) -> Result<Vec<Output>> {
        let (route, outputs) = Route::new(config, table, &self.settings)?;
        self.routes.push(route);
        Ok(outputs)
    }

    fn build_batches(
        &self,
        transformer: &Transformer,
        chunk: &Arc<Chunk>,
        row_indices: &[u32],
        failures: &mut Vec<(u32, RecordError)>,
    ) -> Result<Vec<Batch>> {
        let groups = self.routes[chunk.table_index].group_by_table(transformer, chunk, row_indices, failures);
        let table_refs = groups.iter().map(|(table_ref, _)| table_ref);
        let destinations = self.register_tables(chunk.table_index, table_refs)?;
        Ok(groups
            .into_iter()
            .zip(destinations)
            .map(|((_, row_indices), destination_index)| Batch {
                chunk: Arc::clone(chunk),
                destination_index,
                row_indices,
            })
            .collect())
    }

    fn get_addressing(&self, table_index: usize) -> Result<Addressing> {
        locate::get_addressing(self, table_index)
    }

    fn compute_digests(&self, ledger: &Ledger, batch: &Batch) -> Result<Vec<u32>> {
        if self.routes[batch.chunk.table_index].key.is_empty() {
            return Ok(Vec::new());
        }
        let mapping = self.destinations.get_or_load_mapping(batch.destination_index, |route_index, table_ref| {
            let connection = &mut self.create_connections()[table_ref.server];
            catalog::ensure_table(self, ledger, connection, route_index, table_ref).map(Some)
        })?;
        Ok(mapping.map_or_default(|mapping| versions::compute_digests(&mapping, batch)))
    }

    fn find_destination_by_key(&self, _: &Transformer, chunk: &Chunk, row_index: u32) -> Option<u32> {
        let can_find = locate::can_find_without_row(self, chunk, row_index).unwrap_or(false);
        can_find.then_some(ANY_DESTINATION)
    }

    fn as_table_store(&self) -> Option<&dyn TableStore> {
        Some(self)
    }

    fn as_relational_store(&self) -> Option<&dyn RelationalStore> {
        Some(self)
    }

    fn as_relational_store_mut(&mut self) -> Option<&mut dyn RelationalStore> {
        Some(self)
    }

    fn start_dry_run(&self) -> Box<dyn DryRun + '_> {
        Box::new(dry_run::MysqlDryRun::new(self))
    }

    fn open_session<'a>(&'a self, ledger: &'a Ledger) -> Box<dyn Session + 'a> {
        Box::new(session::MysqlSession::new(self, ledger))
    }
}

impl TableStore for MysqlTarget {
    fn can_collide(&self, table_index: usize) -> bool {
        !self.routes[table_index].is_identified_by_key()
    }

    fn list_target_tables(
        &self,
        ledger: &Ledger,
        table_indices: &[usize],
        _: &CancellationToken,
    ) -> Result<Vec<TableSummary>> {
        table_store::summarize_tables(self, ledger, table_indices)
    }

    fn get_shared_limit(&self) -> Option<&dyn SharedLimit> {
        None
    }
}

impl RelationalStore for MysqlTarget {
    fn run_preflight(&mut self) -> Result<()> {
        route::mark_shared_routes(&mut self.routes)?;
        self.source_aliases = self.find_source_aliases()?;
        table_store::validate_conditions(self)?;
        preflight::run_preflight(self)
    }

    fn prepare_run(&self, ledger: &Ledger) -> Result<()> {
        catalog::load_destinations(self, ledger)?;
        // The target table of an empty source table must be created too. If routes share one, the first defines it.
        let mut routes_by_table: BTreeMap<&TableRef, Vec<usize>> = BTreeMap::new();
        for (route_index, route) in self.routes.iter().enumerate() {
            if let Some(table_ref) = &route.fixed_table {
                routes_by_table.entry(table_ref).or_default().push(route_index);
            }
        }
        self.for_each_parallel(routes_by_table, |connections, (table_ref, route_indices)| {
            for route_index in route_indices {
                catalog::ensure_tables(self, ledger, connections, route_index, std::slice::from_ref(table_ref))?;
            }
            Ok(())
        })
    }

    fn restart_table(&self, ledger: &Ledger, table_index: usize) -> Result<()> {
        catalog::keyless::truncate_for_restart(self, ledger, table_index)
    }

    fn finish_run(&self, ledger: &Ledger, cancellation: &CancellationToken) -> Result<()> {
        finalize::finalize_tables(self, ledger, cancellation)
    }

    fn count_rows(&self, ledger: &Ledger) -> Result<Vec<RowCount>> {
        table_store::count_rows(self, ledger)
    }

    fn count_orphans(&self, ledger: &Ledger, table_indices: &[usize]) -> Result<Vec<ForeignKeyViolation>> {
        orphans::find_violations(self, ledger, table_indices)
    }

    fn list_destinations(&self, table_index: usize) -> Vec<(usize, String)> {
        let table_refs = self.destinations.list_route_tables(table_index);
        table_refs.into_iter().map(|TableRef { server, table }| (server, table)).collect()
    }

    fn register_destinations(&self, ledger: &Ledger, table_index: usize, tables: &[(usize, String)]) -> Result<()> {
        let table_refs = Vec::from_iter(tables.iter().cloned().map(|(server, table)| TableRef { server, table }));
        catalog::ensure_tables(self, ledger, &mut self.create_connections(), table_index, &table_refs)
    }

    fn add_to_multiset_digest(&self, batch: &Batch, multiset: &mut MultisetDigest) -> Result<()> {
        table_store::digest_batch(self, batch, multiset)
    }

    fn compute_stored_multiset_digest(&self, ledger: &Ledger, table_index: usize) -> Result<MultisetDigest> {
        table_store::digest_stored_rows(self, ledger, table_index)
    }
}
