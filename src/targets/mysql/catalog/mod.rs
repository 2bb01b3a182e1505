//! Finds the target tables, and creates a missing table before its first write.
//!
//! Invariant: a table and its deferred DDL are recorded in the ledger before the table is created.

pub mod keyless;
pub mod omissions;
pub mod sequences;
mod table_state;

use std::sync::atomic::Ordering;

use super::MysqlTarget;
use super::column_mapping::ColumnMapping;
use super::ddl::{self, TableDefinition, create};
use super::route::{Route, TableRef};
use crate::error::{Result, fatal};
use crate::failpoint;
use crate::ledger::Ledger;
use crate::mysql::Connection;
use crate::mysql::schema::Schema;
use sequences::Sequence;
pub use table_state::TargetTableState;

/// Registers the shards that earlier runs wrote, so that they count towards `max_tables`.
pub fn load_destinations(target: &MysqlTarget, ledger: &Ledger) -> Result<()> {
    let states = TargetTableState::load_all(target, ledger)?;
    for (route_index, route) in target.routes.iter().enumerate().filter(|(_, route)| route.fixed_table.is_none()) {
        let route_states = states.iter().filter(|(_, state)| state.source_tables.contains(&route.label));
        target.register_tables(route_index, route_states.map(|(table_ref, _)| table_ref))?;
    }
    Ok(())
}

/// Returns `None` if the table does not exist. Writes nothing to the server.
pub fn find_mapping(
    target: &MysqlTarget,
    connection: &mut Connection,
    route_index: usize,
    table_ref: &TableRef,
) -> Result<Option<ColumnMapping>> {
    let route = &target.routes[route_index];
    let has_source_name = target.normalize_table_ref(table_ref.server, &table_ref.table)
        == target.normalize_table_ref(table_ref.server, &route.schema.table_info.name);
    if has_source_name && target.is_source_database(table_ref.server, &route.source) {
        let message = format!("would copy `{}` onto itself; set `to`, or use another target database", route.label);
        return Err(route.config.location.error(message));
    }
    let Some(schema) = Schema::find(connection, &table_ref.table)? else { return Ok(None) };
    let mapping = ColumnMapping::new(route, &schema).map_err(|error| route.config.location.error(error))?;
    if mapping.has_coarser_key {
        route.has_coarser_target_key.store(true, Ordering::Relaxed);
    }
    Ok(Some(mapping))
}

/// Records in `ledger` that the route writes to `table_ref`, and creates the table if it is missing.
pub fn ensure_table(
    target: &MysqlTarget,
    ledger: &Ledger,
    connection: &mut Connection,
    route_index: usize,
    table_ref: &TableRef,
) -> Result<ColumnMapping> {
    let route = &target.routes[route_index];
    let locks = &target.creation_locks;
    let _guard = locks[crc32fast::hash(table_ref.table.to_lowercase().as_bytes()) as usize % locks.len()].lock();
    let mut state = TargetTableState::load_or_default(target, ledger, table_ref)?;
    let is_first_write = !state.source_tables.contains(&route.label);
    if is_first_write {
        state.source_tables.push(route.label.clone());
    }
    if let Some(mapping) = find_mapping(target, connection, route_index, table_ref)? {
        if is_first_write
            && route.key.is_empty()
            && target.build_target_table(table_ref).count_rows(connection)? > Some(0)
        {
            return Err(fatal!(
                "`{}` has no key, so its rows cannot be distinguished from the existing rows of `{}`; \
                 empty that table, or set a `key`",
                route.label,
                table_ref.table
            ));
        }
        let losses = omissions::find_in_existing_table(target, connection, route, table_ref)?;
        omissions::check_allowed(target, &losses)?;
        omissions::record_omissions(target, ledger, table_ref, losses)?;
        if mapping.has_deferred_ddl && state.deferred_ddl.is_empty() {
            state.deferred_ddl = ddl::build_definition(target, route, table_ref, connection)?.deferred_ddl;
        }
        state.save(ledger)?;
        return Ok(mapping);
    }
    let definition = ddl::build_definition(target, route, table_ref, connection)?;
    state.deferred_ddl.clone_from(&definition.deferred_ddl);
    state.save(ledger)?;
    failpoint::trigger_failpoint("creating");
    create_table_and_sequences(target, ledger, connection, route, table_ref, &definition)?;
    find_mapping(target, connection, route_index, table_ref)?.ok_or_else(|| {
        fatal!("target table `{}` was dropped immediately after its creation; run again", table_ref.table)
    })
}

/// Calls [`ensure_table`] for each of `table_refs` that has no cached mapping.
pub fn ensure_tables(
    target: &MysqlTarget,
    ledger: &Ledger,
    connections: &mut [Connection],
    route_index: usize,
    table_refs: &[TableRef],
) -> Result<()> {
    for destination in target.register_tables(route_index, table_refs.iter())? {
        target.destinations.get_or_load_mapping(destination, |route_index, table_ref| {
            ensure_table(target, ledger, &mut connections[table_ref.server], route_index, table_ref).map(Some)
        })?;
    }
    Ok(())
}

fn create_table_and_sequences(
    target: &MysqlTarget,
    ledger: &Ledger,
    connection: &mut Connection,
    route: &Route,
    table_ref: &TableRef,
    definition: &TableDefinition,
) -> Result<()> {
    if !target.is_source_database(table_ref.server, &route.source) {
        let mut source = Connection::read_only(target.get_source_endpoint(route)?);
        for name in &definition.sequences {
            Sequence::read(&mut source, name)?.copy_to(connection)?;
        }
    }
    let approve_omissions = |omitted: &[_]| {
        omissions::check_allowed(target, omitted)?;
        omissions::replace_recorded(target, ledger, table_ref, &[omitted, &definition.requested_omissions].concat())
    };
    let omitted = match create::create_table(connection, &table_ref.table, definition, approve_omissions) {
        Err(error) if error.sql_code.is_some() => {
            let hint = create::CREATE_TABLE_HINT;
            return Err(
                error.with_context(format_args!("creating `{}` for `{}` ({hint})", table_ref.table, route.label))
            );
        }
        result => result?,
    };
    for omission in omitted.iter().chain(&definition.requested_omissions) {
        log::warn!("{omission}");
    }
    Ok(())
}
