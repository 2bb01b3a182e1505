//! The dry run for `plan`: validates records against the target's tables, or against the tables that a run would
//! create. Writes nothing.

mod create_table;

use std::collections::{BTreeMap, BTreeSet};

use super::MysqlTarget;
use super::catalog::{self, omissions};
use super::column_mapping::{ChunkCells, ColumnMapping};
use super::ddl::tokenizer::{find_sequence_calls, list_identifiers};
use super::ddl::{self, DeferredDdl};
use super::finalize::counters::list_counter_columns;
use super::route::{OutputColumn, Route, TableRef};
use crate::error::{Error, Result, fatal};
use crate::mysql::preflight::{self, IndexBuild};
use crate::mysql::schema::{Index, Schema, TableInfo};
use crate::mysql::{self, CellSource, Column, Comparison, Connection, Destination};
use crate::record::{Batch, Cause, RecordError, json};
use crate::targets::{DryRun, DryRunResults};
use crate::transform::Transformer;

pub struct MysqlDryRun<'a> {
    target: &'a MysqlTarget,
    /// One connection per server.
    connections: Vec<Connection>,
    /// Keyed by route index and table. Errors are cached too.
    tables: BTreeMap<(usize, TableRef), Result<DryRunTable>>,
}

/// An existing target table, or a simulation of a missing one.
struct DryRunTable {
    mapping: ColumnMapping,
    exists: bool,
    has_rows: bool,
    max_packet_bytes: usize,
    unique_indexes: Vec<UniqueIndex>,
    /// The column names of each index that would be added after the load.
    deferred_indexes: Vec<Vec<String>>,
}

struct UniqueIndex {
    quoted_name: String,
    field_indices: Vec<usize>,
    /// A unique index of the source covers the same values, so the records cannot conflict with each other.
    is_unique_by_source: bool,
}

impl<'a> MysqlDryRun<'a> {
    pub fn new(target: &'a MysqlTarget) -> Self {
        let connections = target.settings.servers.iter().map(|server| Connection::new(&server.endpoint, &[])).collect();
        Self { target, connections, tables: BTreeMap::new() }
    }

    fn get_table(&mut self, route_index: usize, table_ref: TableRef) -> Result<(&DryRunTable, &mut Connection)> {
        let connection = &mut self.connections[table_ref.server];
        let table = self
            .tables
            .entry((route_index, table_ref))
            .or_insert_with_key(|(_, table_ref)| DryRunTable::load(self.target, connection, route_index, table_ref));
        Ok((table.as_ref().map_err(Error::clone)?, connection))
    }
}

impl DryRun for MysqlDryRun<'_> {
    fn validate_batch(&mut self, _: &Transformer, batch: &Batch, results: &mut DryRunResults) -> Result<()> {
        let table_ref = self.target.destinations.get_table_ref(batch.destination_index);
        let (table, connection) = self.get_table(batch.chunk.table_index, table_ref.clone())?;
        let cells = ChunkCells { mapping: &table.mapping, chunk: &batch.chunk };
        let mut row_indices = Vec::new();
        for &row_index in &batch.row_indices {
            match table.validate_row(&cells, row_index) {
                Ok(()) => row_indices.push(row_index),
                Err(reason) => results.rejected.push((row_index, reason)),
            }
        }
        for index in table.unique_indexes.iter().filter(|index| !index.is_unique_by_source) {
            table.remove_duplicates(connection, &table_ref, index, &cells, &mut row_indices, results)?;
        }
        if table.has_rows {
            table.find_existing_conflicts(connection, &cells, &row_indices, results)?;
        }
        Ok(())
    }

    fn preview_record(&mut self, _: &Transformer, single_record_batch: &Batch) -> Result<(String, Vec<u8>)> {
        let table_ref = self.target.destinations.get_table_ref(single_record_batch.destination_index);
        let table_name = self.target.format_table_name(&table_ref);
        let (DryRunTable { mapping, exists, .. }, _) =
            self.get_table(single_record_batch.chunk.table_index, table_ref)?;
        let cells = ChunkCells { mapping, chunk: &single_record_batch.chunk };
        let fields = mapping.destination.fields.iter().enumerate();
        let mut document = Vec::new();
        let result = json::write_sequence(b"{}", fields, &mut document, |(field_index, field), output| {
            json::write_string(&field.column.name, output);
            output.push(b':');
            let value = cells.cell(single_record_batch.row_indices[0], field_index);
            // Text that is copied as raw bytes may not be valid UTF-8.
            if value.write_json(output).is_err() {
                json::write_string(&String::from_utf8_lossy(value.bytes), output);
            }
            Ok::<_, String>(())
        });
        result.map_err(|error| fatal!("{error}"))?;
        Ok((if *exists { table_name } else { format!("{table_name} (to be created)") }, document))
    }

    fn list_blocking_errors(&mut self) -> Vec<Error> {
        let mut errors: Vec<Error> =
            self.connections.iter_mut().filter_map(|connection| connection.execute("DO 0").err()).collect();
        if !errors.is_empty() {
            return errors;
        }
        for (route_index, route) in self.target.routes.iter().enumerate() {
            if let Some(table_ref) = &route.fixed_table
                && let Err(error) = self.get_table(route_index, table_ref.clone())
            {
                errors.push(error);
            }
        }
        for route in &self.target.routes {
            warn_of_independent_counters(self.target, route);
        }
        // All shards of a route have the same definition, so it is tested once per server.
        let mut tested_definitions = BTreeSet::new();
        for ((route_index, table_ref), table) in &self.tables {
            let Ok(DryRunTable { mapping, exists, .. }) = table else { continue };
            let route = &self.target.routes[*route_index];
            let connection = &mut self.connections[table_ref.server];
            if *exists {
                errors.extend(predict_losses(self.target, connection, route, table_ref).err());
            } else if tested_definitions.insert((route_index, table_ref.server)) {
                errors.extend(create_table::predict_creation(self.target, connection, route, table_ref).err());
            }
            let columns: Vec<&str> =
                mapping.destination.get_written_fields().iter().map(|field| &*field.column.name).collect();
            errors.extend(preflight::check_write_privileges(
                connection,
                &table_ref.table,
                &columns,
                *exists,
                &self.target.warnings,
            ));
        }
        errors
    }

    fn list_index_builds(&self) -> Vec<(usize, IndexBuild)> {
        let mut builds = Vec::new();
        for ((route_index, table_ref), table) in &self.tables {
            let Ok(table) = table else { continue };
            let build = IndexBuild {
                endpoint: self.target.get_endpoint(table_ref.server).clone(),
                table: table_ref.table.clone(),
                indexes: table.deferred_indexes.clone(),
            };
            builds.push((*route_index, build));
        }
        builds
    }
}

fn predict_losses(
    target: &MysqlTarget,
    connection: &mut Connection,
    route: &Route,
    table_ref: &TableRef,
) -> Result<()> {
    let losses = omissions::find_in_existing_table(target, connection, route, table_ref)?;
    for omission in &losses {
        target.warnings.add_warning(omission);
    }
    omissions::check_allowed(target, &losses)
}

fn warn_of_independent_counters(target: &MysqlTarget, route: &Route) {
    let label = &route.label;
    if route.fixed_table.is_none() && list_counter_columns(route).next().is_some() {
        target.warnings.add_warning(format_args!(
            "the AUTO_INCREMENT counters of the shards of `{label}` are independent: each starts at the source's, so \
             new rows in different shards get the same ids unless the application assigns them"
        ));
    }
    if target.list_servers(route).len() > 1 && !find_sequence_calls(&route.schema.create_statement).is_empty() {
        target.warnings.add_warning(format_args!(
            "each server gets an independent copy of the sequences that `{label}` uses, so their values repeat"
        ));
    }
}

impl DryRunTable {
    fn load(
        target: &MysqlTarget,
        connection: &mut Connection,
        route_index: usize,
        table_ref: &TableRef,
    ) -> Result<Self> {
        let route = &target.routes[route_index];
        let existing_mapping = catalog::find_mapping(target, connection, route_index, table_ref)?;
        let existing_table = existing_mapping.zip(Schema::find(connection, &table_ref.table)?);
        let exists = existing_table.is_some();
        let (mapping, schema) = match existing_table {
            Some(existing_table) => existing_table,
            None => {
                let schema = simulate_schema(route, table_ref);
                (ColumnMapping::new(route, &schema).map_err(|error| route.config.location.error(error))?, schema)
            }
        };
        let mut deferred_indexes = Vec::new();
        if !exists || mapping.has_deferred_ddl {
            for ddl in ddl::build_definition(target, route, table_ref, connection)?.deferred_ddl {
                let DeferredDdl::Index { clause, .. } = ddl else { continue };
                deferred_indexes.push(list_identifiers(&clause).skip(1).collect());
            }
        }
        let unique_indexes = schema.indexes.iter().filter(|index| index.unique);
        let first_row_query = format!("SELECT 1 FROM {} LIMIT 1", mysql::quote_name(&table_ref.table));
        Ok(Self {
            unique_indexes: unique_indexes
                .filter_map(|index| UniqueIndex::new(route, &mapping.destination, index))
                .collect(),
            has_rows: exists && connection.query(&first_row_query).is_ok_and(|rows| !rows.is_empty()),
            max_packet_bytes: connection.get_max_allowed_packet()?,
            mapping,
            exists,
            deferred_indexes,
        })
    }

    /// Fails if a value cannot be converted losslessly, or exceeds `max_allowed_packet`.
    fn validate_row(&self, cells: &ChunkCells<'_>, row_index: u32) -> Result<(), RecordError> {
        for (field_index, field) in self.mapping.destination.fields.iter().enumerate() {
            let size = field.convert_lossless(cells.cell(row_index, field_index))?.bytes.len();
            if size > self.max_packet_bytes {
                let message =
                    format!("`{}` is {size} bytes long; raise the target's max_allowed_packet", field.column.name);
                return Err(RecordError::new(Cause::TooLarge, message));
            }
        }
        Ok(())
    }

    /// Moves from `row_indices` to `results` each record whose values in `index` equal those of an earlier record.
    fn remove_duplicates(
        &self,
        connection: &mut Connection,
        table_ref: &TableRef,
        index: &UniqueIndex,
        cells: &ChunkCells<'_>,
        row_indices: &mut Vec<u32>,
        results: &mut DryRunResults,
    ) -> Result<()> {
        let Destination { fields, key, table, .. } = &self.mapping.destination;
        let mut columns = Vec::new();
        for &field_index in &index.field_indices {
            let field = &fields[field_index];
            let get_bytes = |&row_index: &u32| {
                let value = field.convert_lossless(cells.cell(row_index, field_index)).ok()?;
                (!value.value_type.is_null()).then(|| value.bytes.to_vec())
            };
            let mut values: Vec<_> = row_indices.iter().map(get_bytes).collect();
            // Raw bytes are not in the connection's character set, so the server cannot collate them.
            if !(field.is_verbatim && field.column.is_transcoded()) {
                preflight::replace_with_collation_weights(connection, &field.column, &mut values)?;
            }
            columns.push(values.into_iter());
        }
        let message = format!("another record has the same value in `{table}`'s index {}", index.quoted_name);
        let reason = RecordError::new(Cause::Conflict, message);
        row_indices.retain(|&row_index| {
            let values: Vec<_> = columns.iter_mut().map(|values| values.next().flatten()).collect();
            // A unique index allows any number of rows with a NULL.
            if values.contains(&None) || results.insert_unique_value((table_ref, &index.quoted_name, values)) {
                return true;
            }
            let failures = if index.field_indices == *key { &mut results.conflicts } else { &mut results.rejected };
            failures.push((row_index, reason.clone()));
            false
        });
        Ok(())
    }

    /// Adds to `results` each record that conflicts with an existing row, on the key or on another unique index.
    fn find_existing_conflicts(
        &self,
        connection: &mut Connection,
        cells: &ChunkCells<'_>,
        row_indices: &[u32],
        results: &mut DryRunResults,
    ) -> Result<()> {
        let destination = &self.mapping.destination;
        if destination.key.is_empty() {
            return Ok(());
        }
        let build_conflict = |detail: &str| {
            RecordError::new(Cause::Conflict, format!("`{}` has another row with {detail}", destination.table))
        };
        let mut absent_rows = Vec::new();
        for (&row_index, comparison) in
            row_indices.iter().zip(mysql::compare_rows(connection, destination, cells, row_indices)?)
        {
            match comparison {
                Comparison::Absent => absent_rows.push(row_index),
                Comparison::Same => {}
                Comparison::Different { .. } => results.conflicts.push((row_index, build_conflict("this key"))),
            }
        }
        for index in self.unique_indexes.iter().filter(|index| index.field_indices != destination.key) {
            let keyed_by_index = Destination {
                key: index.field_indices.clone(),
                key_is_unique: true,
                in_key_order: false,
                ..destination.clone()
            };
            let mut has_conflict = vec![false; absent_rows.len()];
            mysql::find_rows(connection, &keyed_by_index, cells, &absent_rows, &[], |position, _| {
                has_conflict[position] = true
            })?;
            let reason = build_conflict(&format!("this value in its index {}", index.quoted_name));
            let mut has_conflict = has_conflict.into_iter();
            for row_index in absent_rows.extract_if(.., |_| has_conflict.next() == Some(true)) {
                results.rejected.push((row_index, reason.clone()));
            }
        }
        Ok(())
    }
}

impl UniqueIndex {
    /// Returns `None` unless `route` writes every column of `index`.
    fn new(route: &Route, destination: &Destination, index: &Index) -> Option<Self> {
        let find_field = |name: &String| destination.fields.iter().position(|field| field.column.is_named(name));
        let field_indices: Vec<usize> = index.columns.iter().map(find_field).collect::<Option<_>>()?;
        let covers_source_column = |source_name: &String| {
            field_indices.iter().map(|&field_index| &destination.fields[field_index].column).any(|column| {
                let output = route.output_columns.iter().find(|output| column.is_named(&output.name));
                let source = output.and_then(OutputColumn::get_copied_column);
                source.is_some_and(|source| source.name == *source_name && source.collation == column.collation)
            })
        };
        let is_covered =
            |source_index: &Index| source_index.unique && source_index.columns.iter().all(covers_source_column);
        let is_unique_by_source = !route.is_shared && route.schema.indexes.iter().any(is_covered);
        Some(Self { quoted_name: mysql::quote_name(&index.name), field_indices, is_unique_by_source })
    }
}

/// The columns and indexes that a missing table would be created with.
fn simulate_schema(route: &Route, table_ref: &TableRef) -> Schema {
    let translate_index = |index: &Index| {
        let columns = index.columns.iter().map(|name| ddl::get_target_column_name(route, name));
        Some(Index { columns: columns.collect::<Option<_>>()?, ..index.clone() })
    };
    Schema {
        table_info: TableInfo { name: table_ref.table.clone(), ..TableInfo::default() },
        columns: route.output_columns.iter().map(|output| simulate_column(route, output)).collect(),
        indexes: route.schema.indexes.iter().filter_map(translate_index).collect(),
        create_statement: String::new(),
    }
}

fn simulate_column(route: &Route, output: &OutputColumn) -> Column {
    let type_override = ddl::get_type_override(route, output);
    if let (Some(source), None) = (&output.source_column, type_override) {
        return Column { name: output.name.clone(), generated: false, ..source.clone() };
    }
    let sql_type = type_override.unwrap_or(ddl::DEFAULT_COLUMN_TYPE);
    let uppercase_type = sql_type.to_uppercase();
    let is_source_nullable = output.source_column.as_ref().is_none_or(|source| source.nullable);
    let nullable = !uppercase_type.contains("NOT NULL") && (is_source_nullable || uppercase_type.contains("NULL"));
    Column { nullable, collation: Some("utf8mb4_bin".to_owned()), ..Column::new(&output.name, sql_type) }
}
