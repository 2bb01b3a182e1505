//! Preflight checks: rejects a job whose copy would be incomplete, before anything is written.

pub mod column_privileges;
mod objects;

use std::collections::BTreeSet;

use parking_lot::Mutex;

use super::catalog::{self, omissions};
use super::ddl::create::{self, Resolution, Variant};
use super::ddl::{self, tokenizer};
use super::route::{Route, TableRef};
use super::{MysqlTarget, orphans};
use crate::error::{ErrorKind, Result};
use crate::mysql::schema::{self, EncryptionDefaults, TableInfo};
use crate::mysql::{Connection, Omission};

/// The tables that a route would write.
#[derive(Default)]
struct RouteTables {
    existing: Vec<TableRef>,
    /// For a sharded route, one example on each server that has no shard yet.
    missing: Vec<TableRef>,
}

pub fn run_preflight(target: &mut MysqlTarget) -> Result<()> {
    let mut connections = target.create_connections();
    let query_ignores_case =
        |server: &mut Connection| Ok(server.query_value("SELECT @@lower_case_table_names")? != "0");
    target.ignores_table_case = connections.iter_mut().map(query_ignores_case).collect::<Result<_>>()?;
    target.partly_readable_routes = column_privileges::find_partly_readable_routes(target)?;
    target.encrypted_routes = find_encrypted_routes(target)?;
    let target = &*target;
    let has_shards = target.routes.iter().any(|route| route.fixed_table.is_none());
    let list_tables =
        |server: &mut Connection| if has_shards { schema::list_tables(server, None) } else { Ok(Vec::new()) };
    let table_infos = connections.iter_mut().map(list_tables).collect::<Result<Vec<_>>>()?;
    let existing_tables = Mutex::new(BTreeSet::new());
    let losses = Mutex::new(Vec::new());
    target.for_each_parallel(target.routes.iter().enumerate(), |connections, (index, route)| {
        let route_tables = find_route_tables(target, connections, &table_infos, index)?;
        let needs_definition = route.config.fields.is_none() || !route_tables.missing.is_empty();
        if needs_definition && target.partly_readable_routes.contains(&route.label) {
            return Err(column_privileges::build_error(target, route));
        }
        let route_losses = find_losses(target, connections, route, &route_tables)?;
        losses.lock().extend(route_losses);
        existing_tables.lock().extend(route_tables.existing);
        Ok(())
    })?;
    objects::warn_of_target_triggers(target, &mut connections, &existing_tables.into_inner())?;
    objects::warn_of_source_objects(target, &mut connections)?;
    orphans::validate_checks(target, &mut connections)?;
    omissions::check_allowed(target, &losses.into_inner())
}

/// The routes whose source table is encrypted, and those that share a target table with such a route.
fn find_encrypted_routes(target: &MysqlTarget) -> Result<BTreeSet<String>> {
    let mut encrypted: Vec<&Route> = Vec::new();
    for source in target.list_used_sources() {
        let defaults = EncryptionDefaults::read(&mut Connection::read_only(&source.endpoint))?;
        let routes = target.routes.iter().filter(|route| route.source == source.name);
        encrypted.extend(
            routes.filter(|route| route.schema.table_info.is_encrypted(defaults) || has_encryption_option(route)),
        );
    }
    let list_patterns = |route: &Route| {
        let pattern = route.get_table_pattern();
        Vec::from_iter(target.list_servers(route).map(|server| target.normalize_table_ref(server, &pattern)))
    };
    let patterns = BTreeSet::from_iter(encrypted.iter().flat_map(|route| list_patterns(route)));
    let is_merged =
        |route: &&Route| route.is_shared && list_patterns(route).iter().any(|pattern| patterns.contains(pattern));
    Ok(encrypted.into_iter().chain(target.routes.iter().filter(is_merged)).map(|route| route.label.clone()).collect())
}

/// MySQL also prints `ENCRYPTION='Y'` for a table that inherits encryption from its tablespace.
fn has_encryption_option(route: &Route) -> bool {
    let options = tokenizer::CreateStatement::parse(&route.schema.create_statement).options;
    tokenizer::split_before(options, " ENCRYPTION=").1.starts_with(" ENCRYPTION='Y'")
}

fn find_route_tables(
    target: &MysqlTarget,
    connections: &mut [Connection],
    table_infos: &[Vec<TableInfo>],
    route_index: usize,
) -> Result<RouteTables> {
    let route = &target.routes[route_index];
    let mut route_tables = RouteTables::default();
    if let Some(table_ref) = &route.fixed_table {
        match catalog::find_mapping(target, &mut connections[table_ref.server], route_index, table_ref)? {
            Some(_) => route_tables.existing.push(table_ref.clone()),
            None => route_tables.missing.push(table_ref.clone()),
        }
        return Ok(route_tables);
    }
    let pattern = route.get_table_pattern();
    // If one shard exists, the user may have created all of them. Only encryption must be checked in every shard.
    let max_shards = if target.encrypted_routes.contains(&route.label) { usize::MAX } else { 1 };
    for server in target.list_servers(route) {
        let mut shard_count = 0;
        for table_info in table_infos[server]
            .iter()
            .filter(|table_info| target.matches_table_pattern(server, &pattern, &table_info.name))
        {
            let table_ref = TableRef { server, table: table_info.name.clone() };
            match catalog::find_mapping(target, &mut connections[server], route_index, &table_ref) {
                Ok(Some(_)) => route_tables.existing.push(table_ref),
                // An unrelated table has a matching name.
                Ok(None) => continue,
                Err(error) if error.kind == ErrorKind::Usage => continue,
                Err(error) => return Err(error),
            }
            shard_count += 1;
            if shard_count == max_shards {
                break;
            }
        }
        if shard_count == 0 {
            route_tables.missing.push(TableRef { server, table: pattern.clone() });
        }
    }
    Ok(route_tables)
}

/// Includes every omission that needs `allow_loss`. A table that cannot be created at all fails when it is created.
fn find_losses(
    target: &MysqlTarget,
    connections: &mut [Connection],
    route: &Route,
    route_tables: &RouteTables,
) -> Result<Vec<Omission>> {
    let mut losses = Vec::new();
    for table_ref in &route_tables.existing {
        losses.extend(omissions::find_in_existing_table(target, &mut connections[table_ref.server], route, table_ref)?);
    }
    for table_ref in route_tables.missing.iter().filter(|_| ddl::may_need_allow_loss(target, route)) {
        let connection = &mut connections[table_ref.server];
        let definition = ddl::build_definition(target, route, table_ref, connection)?;
        let variant = match create::resolve_variant(connection, &table_ref.table, &definition)? {
            Resolution::Accepted(variant) => variant,
            Resolution::Rejected(_) | Resolution::Unavailable(_) => Variant::complete(&definition),
        };
        losses.extend(variant.list_omissions());
    }
    Ok(losses)
}
