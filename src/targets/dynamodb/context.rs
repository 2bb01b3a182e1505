//! The state that all sessions share: the configuration, the routes and the cached table schemas.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use serde_json::json;

use super::chunk_items::ChunkItems;
use super::client::ClientConfig;
use super::route::{Route, TableName, TableSharing};
use super::schema::{DescribeTableResponse, Schema};
use super::write_limiter::WriteUnitLimiter;
use crate::cancellation::CancellationToken;
use crate::config::{self, Job, OnConflict};
use crate::error::{Result, fatal, outage, suggest_name};
use crate::record::Batch;

/// Short, because the retries of DescribeTable cannot be cancelled.
const DESCRIBE_TABLE_TIMEOUT: Duration = Duration::from_secs(15);

pub struct DynamoDbContext {
    pub config: config::dynamodb::DynamoDbConfig,
    pub client_config: ClientConfig,
    pub write_limiter: Option<WriteUnitLimiter>,
    pub max_outage: Duration,
    has_multiple_sources: bool,
    /// Indexed by source table.
    pub routes: Vec<Route>,
    /// Indexed by `Batch::destination_index`.
    pub schemas: RwLock<Vec<Arc<Schema>>>,
}

impl DynamoDbContext {
    pub fn new(config: &config::dynamodb::DynamoDbConfig, job: &Job) -> Self {
        Self {
            config: config.clone(),
            client_config: ClientConfig::new(config),
            write_limiter: config.max_write_units_per_second.map(WriteUnitLimiter::new),
            max_outage: job.max_outage,
            has_multiple_sources: job.source.databases.len() > 1,
            routes: Vec::new(),
            schemas: RwLock::default(),
        }
    }

    pub fn overwrites_items(&self) -> bool {
        self.config.on_conflict == OnConflict::Update
    }

    /// Returns the table's destination index and its schema, which is fetched on first use.
    pub fn resolve_table(&self, table_name: &str) -> Result<(u32, Arc<Schema>)> {
        let find_schema = |schemas: &[Arc<Schema>]| {
            let index = schemas.iter().position(|schema| schema.name == table_name)?;
            Some((index as u32, Arc::clone(&schemas[index])))
        };
        if let Some(cached) = find_schema(&self.schemas.read()) {
            return Ok(cached);
        }
        let schema = Arc::new(self.describe_table(table_name)?);
        let mut schemas = self.schemas.write();
        // Another thread may have added the table during the request.
        if let Some(cached) = find_schema(&schemas) {
            return Ok(cached);
        }
        schemas.push(Arc::clone(&schema));
        Ok((schemas.len() as u32 - 1, schema))
    }

    fn describe_table(&self, table_name: &str) -> Result<Schema> {
        let parse_schema = |response: DescribeTableResponse| {
            if response.is_being_created() {
                return Err(outage!("the table `{table_name}` is still being created"));
            }
            response.into_schema(table_name).ok_or_else(|| fatal!("`{table_name}` has no key; check `endpoint`"))
        };
        self.client_config.create_client().read_with_retries(
            "DescribeTable",
            table_name,
            &json!({"TableName": table_name}),
            DESCRIBE_TABLE_TIMEOUT.min(self.max_outage),
            &CancellationToken::default(),
            parse_schema,
        )
    }

    /// Like `resolve_table`, but fails unless `route` has a field for each of the table's key attributes.
    pub fn resolve_destination(&self, route: &Route, table_name: &str) -> Result<(u32, Arc<Schema>)> {
        let (destination, schema) = self.resolve_table(table_name)?;
        let mut key_names = schema.key_attributes.iter().map(|attribute| &attribute.name);
        if let Some(key_name) = key_names.find(|key_name| route.encoder.field_names().all(|name| name != *key_name)) {
            let hint = suggest_name(key_name, route.encoder.field_names());
            return Err(route.config_location.error(format!(
                "`{table_name}` has the key attribute `{key_name}`, so `{}` needs a field of that name{hint}",
                route.source_table_name
            )));
        }
        Ok((destination, schema))
    }

    /// Whether a record's table and item key depend on no column outside the source's key.
    pub fn has_stable_item_key(&self, table_index: usize) -> bool {
        let route = &self.routes[table_index];
        let TableName::Fixed(table_name) = &route.table_name else { return false };
        self.resolve_table(table_name).is_ok_and(|(_, schema)| route.uses_only_source_key(|name| schema.is_key(name)))
    }

    pub fn get_table_sharing(&self, route: &Route) -> TableSharing {
        let may_share_table = |other: &Route| match &other.table_name {
            TableName::Fixed(table_name) => route.may_write_to(table_name),
            TableName::PerRecord(_) => true,
        };
        let has_other_tables = self
            .routes
            .iter()
            .any(|other| other.source_table_name != route.source_table_name && may_share_table(other));
        TableSharing { has_other_sources: self.has_multiple_sources, has_other_tables }
    }

    pub fn get_batch_items<'a>(&'a self, batch: &'a Batch) -> ChunkItems<'a> {
        let schema = Arc::clone(&self.schemas.read()[batch.destination_index as usize]);
        ChunkItems { route: &self.routes[batch.chunk.table_index], schema, chunk: &batch.chunk }
    }
}
