//! One sender's connections and buffers, through which it writes and looks up records.

use std::time::Instant;

use super::api::Api;
use super::lookup::LookupContext;
use super::request;
use super::response::ResponseParser;
use super::route::Route;
use crate::error::fatal;
use crate::http_client::Client;
use crate::record::Batch;
use crate::targets::{BatchResponse, RecordOutcome, Request, Session, TargetStatus};
use crate::transform::Transformer;

pub struct HttpSession<'a> {
    pub api: &'a Api,
    /// Indexed by source table.
    pub routes: &'a [Route],
    pub client: Client,
    /// Set only if the lookup has another origin.
    lookup_client: Option<Client>,
    pub items_buffer: Vec<u8>,
    pub body_buffer: Vec<u8>,
}

impl<'a> HttpSession<'a> {
    pub fn new(api: &'a Api, routes: &'a [Route]) -> Self {
        let address = &api.config.request.address;
        let lookup_address = api.config.lookup.as_ref().map(|lookup| &lookup.request.address);
        let lookup_client = lookup_address
            .filter(|lookup_address| lookup_address.origin() != address.origin())
            .map(|lookup_address| Client::new(&api.connection_config, lookup_address));
        let client = Client::new(&api.connection_config, address);
        Self { api, routes, client, lookup_client, items_buffer: Vec::new(), body_buffer: Vec::new() }
    }

    fn write_records(&mut self, transformer: &Transformer, batch: &Batch) -> BatchResponse {
        let permitted_at = Instant::now();
        let route = &self.routes[batch.chunk.table_index];
        let request = match route.build_request(transformer, batch, &mut self.items_buffer, &mut self.body_buffer) {
            Ok(request) => request,
            Err(outcome) => return BatchResponse::with_uniform_outcome(batch, outcome, TargetStatus::NoRequest),
        };
        match self.api.send_request(&self.client, request, Some(permitted_at)) {
            Ok(response) => ResponseParser::new(self.api, route, transformer, batch, &response).parse_response(),
            Err(error) => {
                let (outcome, status) = self.api.classify_write_error(error);
                BatchResponse::with_uniform_outcome(batch, outcome, status)
            }
        }
    }

    pub fn look_up_records(&mut self, transformer: &Transformer, batch: &Batch) -> BatchResponse {
        let route = &self.routes[batch.chunk.table_index];
        let Some(lookup) = &route.lookup else {
            let error = fatal!("cannot look up a record: the job has no [target.lookup]");
            return BatchResponse::with_uniform_outcome(batch, RecordOutcome::NotSent, TargetStatus::Fatal(error));
        };
        lookup.look_up_batch(&mut LookupContext {
            api: self.api,
            redactor: &route.redactor,
            client: self.lookup_client.as_ref().unwrap_or(&self.client),
            transformer,
            batch,
            body_buffer: &mut self.body_buffer,
        })
    }
}

impl Session for HttpSession<'_> {
    fn execute(&mut self, request: Request<'_>, transformer: &Transformer, batch: &Batch) -> BatchResponse {
        match request {
            // An API has one write operation and one lookup, and stores no versions that could be compared.
            Request::Create | Request::Overwrite | Request::Replace(_) => self.write_records(transformer, batch),
            Request::Compare(_) | Request::Locate(_) => self.look_up_records(transformer, batch),
        }
    }

    fn release_buffers(&mut self) {
        request::release_large_buffer(&mut self.items_buffer);
        request::release_large_buffer(&mut self.body_buffer);
    }
}
