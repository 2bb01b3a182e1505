//! Implements [`Target`]: binds source tables, and groups their records into batches.

use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashSet;
use ureq::http::HeaderMap;

use super::api::Api;
use super::dry_run::HttpDryRun;
use super::lookup::Lookup;
use super::request::RequestTemplate;
use super::route::Route;
use super::session::HttpSession;
use super::variables::create_record_scope;
use crate::config::http::{HttpConfig, MatchStrategy};
use crate::config::{self, OnConflict};
use crate::error::Result;
use crate::expr::Variable;
use crate::ledger::Ledger;
use crate::record::{Batch, Chunk, RecordError, ValueRef, ValueType};
use crate::source::SourceTable;
use crate::targets::json_record::{RowRedactor, build_json_output, get_item};
use crate::targets::{
    Addressing, Capabilities, DryRun, RelationalStore, Session, TableStore, Target, TargetIdentity, TargetLimits,
};
use crate::transform::{Output, Transformer};

pub struct HttpTarget {
    api: Api,
    /// Indexed by source table.
    routes: Vec<Route>,
}

impl HttpTarget {
    pub fn new(config: &HttpConfig) -> Self {
        Self { api: Api::new(config), routes: Vec::new() }
    }

    fn lookup_uses_row(&self) -> bool {
        self.api
            .config
            .lookup
            .as_ref()
            .is_some_and(|lookup| lookup.list_templates().any(|template| template.uses_row()))
    }
}

impl Target for HttpTarget {
    fn get_capabilities(&self) -> Capabilities {
        let config = &self.api.config;
        Capabilities {
            is_idempotent: config.idempotent,
            is_atomic: config.atomic,
            supports_lookup: config.lookup.is_some(),
            on_conflict: OnConflict::Fail,
            is_external_service: true,
            requires_all_sources: false,
            visibility_delay: config.lookup.as_ref().map_or(Duration::ZERO, |lookup| lookup.wait),
            assigns_remote_ids: config.response.remote_id.is_some(),
        }
    }

    fn get_limits(&self) -> TargetLimits {
        TargetLimits {
            max_write_batch_size: self.api.config.batch_size,
            max_lookup_batch_size: 1,
            concurrency: self.api.config.concurrency,
            requests_per_second: self.api.config.max_requests_per_second,
            reader_count: 1,
        }
    }

    fn get_address(&self) -> String {
        self.api.config.request.address.to_string()
    }

    fn get_identity(&self) -> Result<TargetIdentity> {
        Ok(TargetIdentity::default())
    }

    fn add_table(&mut self, table_config: &config::TableConfig, source_table: &mut SourceTable) -> Result<Vec<Output>> {
        let config = &self.api.config;
        let output = build_json_output(table_config, source_table)?;
        let resolve_column = &mut |name: &str, encoding| source_table.select_column(name, encoding);
        let request_template = RequestTemplate::new(&config.request, HeaderMap::new(), resolve_column)?;
        let lookup = config.lookup.as_ref().map(|lookup_config| {
            let is_same_origin = lookup_config.request.address.origin() == config.request.address.origin();
            let headers = if is_same_origin { request_template.constant_headers().clone() } else { HeaderMap::new() };
            Lookup::new(lookup_config, headers, config.response.remote_id.is_some(), resolve_column)
        });
        let lookup = lookup.transpose()?;
        let match_value = match &config.response.match_strategy {
            MatchStrategy::Value { record_template: record_value, .. } => {
                Some(record_value.bind_columns(resolve_column)?)
            }
            MatchStrategy::Position | MatchStrategy::Index(_) => None,
        };
        self.routes.push(Route {
            request_template,
            max_request_bytes: config.max_request_bytes,
            lookup,
            matches_by_guid: match_value.as_ref().is_some_and(|template| template.is_variable(Variable::Guid)),
            match_value,
            uses_response_headers: config
                .response
                .list_templates()
                .any(|template| template.uses_variable(Variable::Headers)),
            redactor: RowRedactor::new(source_table),
        });
        Ok(vec![output])
    }

    fn get_addressing(&self, _: usize) -> Result<Addressing> {
        Ok(if self.lookup_uses_row() { Addressing::ByRow } else { Addressing::ByKey })
    }

    fn compute_digests(&self, _: &Ledger, batch: &Batch) -> Result<Vec<u32>> {
        let chunk = &batch.chunk;
        match &self.routes[chunk.table_index].lookup {
            Some(lookup) if self.lookup_uses_row() => {
                Ok(batch.row_indices.iter().map(|&row_index| lookup.inputs.compute_digest(chunk, row_index)).collect())
            }
            _ => Ok(Vec::new()),
        }
    }

    fn build_batches(
        &self,
        transformer: &Transformer,
        chunk: &Arc<Chunk>,
        row_indices: &[u32],
        _: &mut Vec<(u32, RecordError)>,
    ) -> Result<Vec<Batch>> {
        let route = &self.routes[chunk.table_index];
        let empty_scope =
            transformer.build_table_scope().with_variable(Variable::Items, ValueRef::new(ValueType::Json, b"[]"));
        let mut envelope = Vec::new();
        let _ = route.request_template.build_request(&empty_scope, &mut envelope);
        // Each item is counted with a comma, which the last one does not have.
        let max_batch_bytes = self.api.config.max_request_bytes.saturating_sub(envelope.len()) + 1;
        // Results could not be matched to two records with the same match value. GUIDs are always unique.
        let match_template = route.match_value.as_ref().filter(|_| !route.matches_by_guid);

        let mut batches: Vec<Batch> = Vec::new();
        let mut batch_bytes = 0;
        let mut batch_match_values = HashSet::new();
        for &row_index in row_indices {
            let match_value = match_template.and_then(|template| {
                template.evaluate_text(&create_record_scope(transformer, chunk, row_index)).ok().flatten()
            });
            let is_ambiguous = match_value.as_ref().is_some_and(|value| batch_match_values.contains(value));
            let item_bytes = get_item(chunk, row_index).bytes.len() + 1;
            batch_bytes += item_bytes;
            match batches.last_mut() {
                Some(batch)
                    if batch.len() < self.api.config.batch_size && batch_bytes <= max_batch_bytes && !is_ambiguous =>
                {
                    batch.row_indices.push(row_index)
                }
                _ => {
                    batches.push(Batch {
                        chunk: Arc::clone(chunk),
                        destination_index: 0,
                        row_indices: vec![row_index],
                    });
                    batch_bytes = item_bytes;
                    batch_match_values.clear();
                }
            }
            if let Some(value) = match_value {
                batch_match_values.insert(value);
            }
        }
        Ok(batches)
    }

    fn find_destination_by_key(&self, _: &Transformer, _: &Chunk, _: u32) -> Option<u32> {
        (self.api.config.lookup.is_some() && !self.lookup_uses_row()).then_some(0)
    }

    fn as_table_store(&self) -> Option<&dyn TableStore> {
        None
    }

    fn as_relational_store(&self) -> Option<&dyn RelationalStore> {
        None
    }

    fn as_relational_store_mut(&mut self) -> Option<&mut dyn RelationalStore> {
        None
    }

    fn start_dry_run(&self) -> Box<dyn DryRun + '_> {
        Box::new(HttpDryRun::new(HttpSession::new(&self.api, &self.routes)))
    }

    fn open_session<'a>(&'a self, _: &'a Ledger) -> Box<dyn Session + 'a> {
        Box::new(HttpSession::new(&self.api, &self.routes))
    }
}
