//! Implements the target traits: binds source tables, and groups their records into batches.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::chunk_items::ChunkItems;
use super::context::DynamoDbContext;
use super::dry_run::DynamoDbDryRun;
use super::route::{self, Route, TableName};
use super::session::{DynamoDbSession, MAX_READ_BATCH_SIZE, MAX_WRITE_BATCH_SIZE};
use super::write_limiter::{WriteUnitLimiter, compute_write_units};
use super::{attribute, count};
use crate::cancellation::CancellationToken;
use crate::config::{self, Job};
use crate::error::Result;
use crate::ledger::Ledger;
use crate::record::{Batch, Chunk, RecordError};
use crate::source::SourceTable;
use crate::targets::{
    Addressing, Capabilities, DryRun, RelationalStore, Session, SharedLimit, TableStore, TableSummary, Target,
    TargetIdentity, TargetLimits,
};
use crate::transform::{Output, Transformer};

/// Far below DynamoDB's limit of 16 MB, since each of hundreds of sessions holds a copy of its request.
const MAX_BATCH_BYTES: usize = 256 << 10;

pub struct DynamoDbTarget {
    context: DynamoDbContext,
}

impl DynamoDbTarget {
    pub fn new(config: &config::dynamodb::DynamoDbConfig, job: &Job) -> Self {
        Self { context: DynamoDbContext::new(config, job) }
    }
}

/// Groups `row_indices` by target table name. Appends the records without a valid name to `failures`.
fn group_by_table(
    route: &Route,
    transformer: &Transformer,
    chunk: &Chunk,
    row_indices: &[u32],
    failures: &mut Vec<(u32, RecordError)>,
) -> BTreeMap<String, Vec<u32>> {
    let template = match &route.table_name {
        TableName::Fixed(table_name) => return BTreeMap::from([(table_name.clone(), row_indices.to_vec())]),
        TableName::PerRecord(template) => template,
    };
    let mut groups: BTreeMap<String, Vec<u32>> = BTreeMap::new();
    for &row_index in row_indices {
        match route::evaluate_table_name(template, &transformer.build_record_scope(chunk, row_index)) {
            Ok(table_name) => groups.entry(table_name).or_default().push(row_index),
            Err(error) => failures.push((row_index, error)),
        }
    }
    groups
}

impl Target for DynamoDbTarget {
    fn get_capabilities(&self) -> Capabilities {
        Capabilities {
            is_idempotent: true,
            // An invalid batch is rejected before any write. Otherwise each item has its own outcome.
            is_atomic: true,
            supports_lookup: true,
            on_conflict: self.context.config.on_conflict,
            visibility_delay: self.context.config.timeout,
            ..Capabilities::default()
        }
    }

    fn get_limits(&self) -> TargetLimits {
        TargetLimits {
            max_write_batch_size: if self.context.overwrites_items() { MAX_WRITE_BATCH_SIZE } else { 1 },
            max_lookup_batch_size: MAX_READ_BATCH_SIZE,
            concurrency: self.context.config.concurrency,
            requests_per_second: self.context.config.max_requests_per_second,
            reader_count: 1,
        }
    }

    fn get_address(&self) -> String {
        format!("{} ({})", self.context.client_config.endpoint, self.context.config.region)
    }

    fn get_identity(&self) -> Result<TargetIdentity> {
        let schemas = self.context.schemas.read();
        let table_ids =
            Vec::from_iter(schemas.iter().filter_map(|schema| Some((schema.name.clone(), schema.id.clone()?))));
        let mut service_ids = Vec::from_iter(table_ids.iter().map(|(_, id)| id.clone()));
        service_ids.sort();
        Ok(TargetIdentity { service_ids, table_ids })
    }

    fn add_table(&mut self, table_config: &config::TableConfig, source_table: &mut SourceTable) -> Result<Vec<Output>> {
        let (route, outputs) = Route::new(table_config, source_table)?;
        if let TableName::Fixed(table_name) = &route.table_name {
            self.context.resolve_destination(&route, table_name)?;
        }
        self.context.routes.push(route);
        Ok(outputs)
    }

    fn build_batches(
        &self,
        transformer: &Transformer,
        chunk: &Arc<Chunk>,
        row_indices: &[u32],
        failures: &mut Vec<(u32, RecordError)>,
    ) -> Result<Vec<Batch>> {
        let route = &self.context.routes[chunk.table_index];
        let max_batch_size = self.get_limits().max_write_batch_size;
        let max_batch_units =
            self.context.write_limiter.as_ref().map_or(usize::MAX, WriteUnitLimiter::get_max_request_units);
        let mut batches: Vec<Batch> = Vec::new();
        let mut item_json = Vec::new();
        for (table_name, row_indices) in group_by_table(route, transformer, chunk, row_indices, failures) {
            let (destination_index, schema) = self.context.resolve_destination(route, &table_name)?;
            let items = ChunkItems { route, schema, chunk };
            let mut batch_bytes = 0;
            let mut batch_units = 0;
            for row_index in row_indices {
                item_json.clear();
                let item_units = match items.encode_item(row_index, &mut item_json) {
                    Ok(item_size) => compute_write_units(item_size),
                    Err(error) => {
                        failures.push((row_index, error));
                        continue;
                    }
                };
                batch_bytes += item_json.len();
                batch_units += item_units;
                let is_within_limits = batch_bytes <= MAX_BATCH_BYTES && batch_units <= max_batch_units;
                match batches.last_mut() {
                    Some(batch)
                        if is_within_limits
                            && batch.destination_index == destination_index
                            && batch.len() < max_batch_size =>
                    {
                        batch.row_indices.push(row_index)
                    }
                    _ => {
                        batches.push(Batch {
                            chunk: Arc::clone(chunk),
                            destination_index,
                            row_indices: vec![row_index],
                        });
                        batch_bytes = item_json.len();
                        batch_units = item_units;
                    }
                }
            }
        }
        Ok(batches)
    }

    fn get_addressing(&self, table_index: usize) -> Result<Addressing> {
        Ok(if self.context.has_stable_item_key(table_index) { Addressing::ByStableValue } else { Addressing::ByRow })
    }

    fn compute_digests(&self, _: &Ledger, batch: &Batch) -> Result<Vec<u32>> {
        // With "update", a retry replaces the earlier version anyway.
        if self.context.overwrites_items() {
            return Ok(Vec::new());
        }
        let items = self.context.get_batch_items(batch);
        Ok(batch.row_indices.iter().map(|&row_index| attribute::compute_digest(&items.build_item(row_index))).collect())
    }

    fn find_destination_by_key(&self, _: &Transformer, chunk: &Chunk, row_index: u32) -> Option<u32> {
        let route = &self.context.routes[chunk.table_index];
        let TableName::Fixed(table_name) = &route.table_name else { return None };
        let (destination, schema) = self.context.resolve_table(table_name).ok()?;
        let is_key = |name: &str| schema.is_key(name);
        if !route.uses_only_source_key(is_key)
            || !route.has_unique_values(is_key, self.context.get_table_sharing(route))
        {
            return None;
        }
        ChunkItems { route, schema, chunk }.build_key(row_index).is_ok().then_some(destination)
    }

    fn as_table_store(&self) -> Option<&dyn TableStore> {
        Some(self)
    }

    fn as_relational_store(&self) -> Option<&dyn RelationalStore> {
        None
    }

    fn as_relational_store_mut(&mut self) -> Option<&mut dyn RelationalStore> {
        None
    }

    fn start_dry_run(&self) -> Box<dyn DryRun + '_> {
        Box::new(DynamoDbDryRun::new(DynamoDbSession::new(&self.context)))
    }

    fn open_session<'a>(&'a self, _: &'a Ledger) -> Box<dyn Session + 'a> {
        Box::new(DynamoDbSession::new(&self.context))
    }
}

impl TableStore for DynamoDbTarget {
    fn can_collide(&self, table_index: usize) -> bool {
        let route = &self.context.routes[table_index];
        let sharing = self.context.get_table_sharing(route);
        self.context
            .schemas
            .read()
            .iter()
            .filter(|schema| route.may_write_to(&schema.name))
            .any(|schema| !route.has_unique_values(|name| schema.is_key(name), sharing))
    }

    fn list_target_tables(
        &self,
        _: &Ledger,
        table_indices: &[usize],
        cancellation: &CancellationToken,
    ) -> Result<Vec<TableSummary>> {
        count::summarize_tables(&self.context, table_indices, cancellation)
    }

    fn get_shared_limit(&self) -> Option<&dyn SharedLimit> {
        self.context.write_limiter.as_ref().map(|write_limiter| write_limiter as &dyn SharedLimit)
    }
}
