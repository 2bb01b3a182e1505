//! Binds a job to the live schemas: resolves each source table, its key and its target mapping. Binding writes nothing.

mod bound_table;
mod parents;
mod unreachable_sources;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

pub use bound_table::BoundTable;
use unreachable_sources::UnreachableSources;
use wildmatch::WildMatch;

use crate::config::{self, Job};
use crate::error::{Error, Result, WarningSink, suggest_name};
use crate::expr::Template;
use crate::monitor::StageSettings;
use crate::mysql::schema::{self, Schema, TableInfo};
use crate::mysql::{Connection, Type};
use crate::record::GuidGenerator;
use crate::source::SourceTable;
use crate::subprocess::ProcessPool;
use crate::targets::association::AssociationTable;
use crate::targets::{self, TableSummary, Target};
use crate::throttle::LoadProbe;
use crate::transform::pipe::{self, Pipe};
use crate::transform::{Redactor, Transformer};

pub struct BoundJob {
    pub job: Job,
    pub target: Box<dyn Target>,
    /// Grouped by source in job order, and by descending size within a source.
    pub tables: Vec<BoundTable>,
    /// The sources that were unreachable. Their tables are not in `tables`.
    pub unreachable_sources: UnreachableSources,
    pub warnings: WarningSink,
}

impl BoundJob {
    pub fn new(job: Job) -> Result<Self> {
        Self::with_error_handler(job, WarningSink::Log, &mut Err)
    }

    /// Passes each error to `on_error`. If that returns `Ok`, binding continues without the tables that cannot be bound.
    pub fn with_error_handler(job: Job, warnings: WarningSink, on_error: &mut ErrorHandler<'_>) -> Result<Self> {
        Self::without_tables(job, warnings)?.bind_sources(on_error)
    }

    /// Omits the unreachable sources, unless all are unreachable or the target requires every source.
    pub fn from_reachable_sources(job: Job) -> Result<Self> {
        let mut bound_job = Self::without_tables(job, WarningSink::Log)?;
        let databases = &bound_job.job.source.databases;
        if databases.len() > 1 && !bound_job.target.get_capabilities().requires_all_sources {
            bound_job.unreachable_sources = UnreachableSources::probe_sources(databases);
        }
        match bound_job.unreachable_sources.get_first_error() {
            Some(error) if bound_job.unreachable_sources.count() == databases.len() => Err(error.clone()),
            _ => bound_job.bind_sources(&mut Err),
        }
    }

    fn without_tables(job: Job, warnings: WarningSink) -> Result<Self> {
        Ok(Self {
            target: targets::open_target(&job, &warnings)?,
            warnings,
            tables: Vec::new(),
            unreachable_sources: UnreachableSources::default(),
            job,
        })
    }

    fn bind_sources(mut self, on_error: &mut ErrorHandler<'_>) -> Result<Self> {
        for source_index in 0..self.job.source.databases.len() {
            if !self.unreachable_sources.contains(&self.job.source.databases[source_index].name) {
                self.bind_source(source_index, on_error).or_else(&mut *on_error)?;
            }
        }
        if let Some(store) = self.target.as_relational_store_mut() {
            store.run_preflight().or_else(on_error)?;
        }
        Ok(self)
    }

    pub fn get_stage_settings(&self) -> StageSettings<'_> {
        StageSettings {
            source: &self.job.source,
            capabilities: self.target.get_capabilities(),
            limits: self.target.get_limits(),
        }
    }

    /// Summarizes the existing association tables that are written only by the tables at `table_indices`.
    pub fn summarize_association_tables(&self, table_indices: &[usize]) -> Result<Vec<TableSummary>> {
        let mut groups = BTreeMap::new();
        for (table_index, table) in self.tables.iter().enumerate() {
            let Some(association) = &table.association else { continue };
            let target_table = association.to_target_table();
            let group_key =
                (target_table.endpoint.address(), target_table.table.clone(), target_table.condition.clone());
            let (_, source_tables) = groups.entry(group_key).or_insert((target_table, Vec::new()));
            source_tables.push(table_index);
        }
        let mut summaries = Vec::new();
        for (table, source_tables) in groups.into_values() {
            if !source_tables.iter().all(|table_index| table_indices.contains(table_index)) {
                continue;
            }
            let mut connection = Connection::read_only(&table.endpoint);
            let Some((row_count, key_checksum)) = table.count_with_checksum(&mut connection)? else { continue };
            summaries.push(TableSummary {
                name: table.table.clone(),
                row_count,
                key_checksum,
                source_table_indices: source_tables,
                destinations: Vec::new(),
                is_routed: false,
                mysql_table: Some(table),
            });
        }
        Ok(summaries)
    }

    fn bind_source(&mut self, source_index: usize, on_error: &mut ErrorHandler<'_>) -> Result<()> {
        let Self { job, target, tables, warnings, .. } = self;
        let config::DatabaseConfig { name, endpoint } = &job.source.databases[source_index];
        let mut connection = Connection::read_only(endpoint);
        let mut association_connection = Connection::read_only(job.association.as_ref().unwrap_or(endpoint));
        let table_infos = schema::list_tables(&mut connection, None)?;
        handle_error(LoadProbe::new(&job.source.throttle_config, endpoint).get_throttle_reason(), on_error)?;
        for (table_info, table_config) in select_tables(&table_infos, job, &endpoint.address(), on_error)? {
            handle_error(check_parents(job, table_config, &table_infos), on_error)?;
            let source = Schema::describe(&mut connection, table_info).and_then(|schema| {
                SourceTable::new(
                    &mut connection,
                    name,
                    schema,
                    table_config,
                    target.as_relational_store().is_some(),
                    warnings,
                )
            });
            let Some(mut source) = handle_error(source, on_error)? else { continue };
            // Readers reserve memory for a full-size chunk, which must also cover the transformed records.
            if job.source.has_many_databases() {
                source.chunk_bytes /= 4;
            }
            let Some(outputs) = handle_error(target.add_table(table_config, &mut source), on_error)? else {
                // The target reports only the first invalid field, so each template is bound to report the others.
                for template in table_config.list_templates() {
                    handle_error(
                        template.bind_columns(&mut |name, encoding| source.select_column(name, encoding)),
                        on_error,
                    )?;
                }
                continue;
            };
            let transformer = Transformer {
                pipe: handle_error(create_pipe(table_config, &mut source, tables), on_error)?.flatten(),
                redactor: Redactor::new(table_config, &mut source, &outputs),
                outputs,
                parents: None,
                row_error_column: source.row_error_column,
                guid_generator: job
                    .guid_namespace
                    .filter(|_| job.uses_guids())
                    .map(|namespace| GuidGenerator::new(namespace, name, source.name())),
                source: name.clone(),
                table: source.name().to_owned(),
            };
            let is_shared = job.association.is_some() && !name.is_empty();
            let association = table_config.association.as_ref().map(|association| {
                AssociationTable::bind(
                    &mut association_connection,
                    association,
                    &source,
                    is_shared,
                    job.has_remote_ids(),
                )
            });
            let association = handle_error(association.transpose(), on_error)?.flatten();
            tables.push(BoundTable { source_index, config: table_config.clone(), association, source, transformer });
        }
        let first_index = tables.partition_point(|table| table.source_index < source_index);
        let source_tables = &mut tables[first_index..];
        let mut catalog = parents::Catalog::new(endpoint, &table_infos);
        for index in 0..source_tables.len() {
            handle_error(check_parent_keys(job, &source_tables[index], source_tables), on_error)?;
            handle_error(catalog.bind_parents(job, &mut connection, source_tables, index), on_error)?;
        }
        Ok(())
    }
}

/// Returns `Ok` to continue binding after the error, or `Err` to abort.
type ErrorHandler<'a> = dyn FnMut(Error) -> Result<()> + 'a;

/// Returns `None` if `result` is an error that `on_error` accepts.
fn handle_error<T>(result: Result<T>, on_error: &mut ErrorHandler<'_>) -> Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) => on_error(error).map(|()| None),
    }
}

/// All tables that match one `[[table]]` entry share a process pool.
fn create_pipe(
    table_config: &config::TableConfig,
    source: &mut SourceTable,
    bound_tables: &[BoundTable],
) -> Result<Option<Pipe>> {
    let Some(program) = &table_config.pipe else { return Ok(None) };
    let sibling = bound_tables.iter().find(|table| *table.config.name == *table_config.name);
    let pool = match sibling.and_then(|table| table.transformer.pipe.as_ref()) {
        Some(pipe) => Arc::clone(&pipe.pool),
        None => Arc::new(ProcessPool::start(program, pipe::OPERATION)?),
    };
    Pipe::new(pool, table_config, source).map(Some).map_err(|message| program.location.error(message))
}

/// A misspelled table name in `guid_of` would produce well-formed GUIDs that belong to no record.
fn check_parents(job: &Job, table_config: &config::TableConfig, table_infos: &[TableInfo]) -> Result<()> {
    let list_names = || table_infos.iter().map(|table_info| table_info.name.as_str());
    for template in parents::list_templates(job, table_config) {
        if let Some((parent, _)) =
            template.list_parent_references().iter().find(|(parent, _)| list_names().all(|name| name != parent))
        {
            let hint = suggest_name(parent, list_names());
            return Err(template
                .location
                .error(format!("`guid_of` names `{parent}`, which is not a table of the source{hint}")));
        }
    }
    Ok(())
}

/// A wrong number of key values in `guid_of` would produce GUIDs that belong to no record. Only parents in the job are
/// checked, because the key of another table is not known for certain.
fn check_parent_keys(job: &Job, child: &BoundTable, tables: &[BoundTable]) -> Result<()> {
    let is_scalar = |part: &Template| {
        let column = part.as_column_name().and_then(|name| child.source.schema.find_column(name).ok());
        column.is_some_and(|column| !matches!(column.ty, Type::Json { .. }))
    };
    for template in parents::list_templates(job, &child.config) {
        // A single value that is not a scalar may be a list of all key values.
        for (parent, parts) in
            template.list_parent_references().iter().filter(|(_, parts)| parts.len() > 1 || is_scalar(&parts[0]))
        {
            let source = tables.iter().map(|table| &table.source).find(|source| source.name() == parent);
            if let Some(source) =
                source.filter(|source| source.has_key() && source.get_key_columns().len() != parts.len())
            {
                let key = source.format_key_columns();
                return Err(template
                    .location
                    .error(format!("the key of `{parent}` is ({key}); give `guid_of` one value for each part")));
            }
        }
    }
    Ok(())
}

/// Pairs each selected table with its `[[table]]` entry, largest table first. An exact name takes precedence over any
/// pattern, and an earlier pattern over a later one.
fn select_tables<'j>(
    table_infos: &[TableInfo],
    job: &'j Job,
    address: &str,
    on_error: &mut ErrorHandler<'_>,
) -> Result<Vec<(TableInfo, &'j config::TableConfig)>> {
    let is_association = |name: &str| {
        job.tables.iter().any(|config| config.association.as_deref().is_some_and(|association| association == name))
    };
    let matches_name = |config: &config::TableConfig, table_info: &TableInfo| *config.name == table_info.name;
    let matches_pattern = |config: &config::TableConfig, table_info: &TableInfo| {
        let is_match = |pattern: &str| WildMatch::new(pattern).matches(&table_info.name);
        config.is_pattern()
            && is_match(&config.name)
            && !table_info.is_view
            && !is_association(&table_info.name)
            && !config.exclude.iter().any(|pattern| is_match(pattern))
    };
    for config in &job.tables {
        if !table_infos.iter().any(|table_info| matches_name(config, table_info) || matches_pattern(config, table_info))
        {
            let hint = suggest_name(&config.name, table_infos.iter().map(|table_info| table_info.name.as_str()));
            let message = format!("the source at {address} has no table `{}`{hint}", *config.name);
            on_error(config.name.location.error(message))?;
        }
    }
    let mut selected = Vec::new();
    for table_info in table_infos {
        let exact_match = job.tables.iter().find(|config| matches_name(config, table_info));
        if let Some(config) =
            exact_match.or_else(|| job.tables.iter().find(|config| matches_pattern(config, table_info)))
        {
            selected.push((table_info.clone(), config));
        }
    }
    selected.sort_by_key(|(table_info, _)| Reverse(table_info.data_bytes));
    Ok(selected)
}
