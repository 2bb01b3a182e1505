//! Builds each record's request without sending it. The API receives only lookups and a connectivity check.

use ureq::http::Request;

use super::session::HttpSession;
use crate::error::{Error, Result, fatal, outage};
use crate::http_client::TransportError;
use crate::record::Batch;
use crate::targets::{DryRun, DryRunResults, RecordOutcome, TargetStatus};
use crate::transform::Transformer;

/// A lookup is repeated if its token was rejected and can be renewed.
const MAX_LOOKUP_ATTEMPTS: usize = 3;

pub struct HttpDryRun<'a> {
    session: HttpSession<'a>,
    has_tested_lookup: bool,
}

impl<'a> HttpDryRun<'a> {
    pub(super) fn new(session: HttpSession<'a>) -> Self {
        Self { session, has_tested_lookup: false }
    }

    fn test_lookup(
        &mut self,
        transformer: &Transformer,
        single_record_batch: &Batch,
        results: &mut DryRunResults,
    ) -> Result<()> {
        for _ in 0..MAX_LOOKUP_ATTEMPTS {
            let response = self.session.look_up_records(transformer, single_record_batch);
            if !matches!(response.target_status, TargetStatus::NoRequest) {
                return results.record_conflicts(response);
            }
        }
        Ok(())
    }

    /// Sends `HEAD /` to the API's origin. Any response counts as success.
    fn check_connectivity(&self) -> Result<()> {
        let address = &self.session.api.config.request.address;
        let Ok(request) = Request::head(address.origin().ascii_serialization() + "/").body(None) else { return Ok(()) };
        match self.session.client.send_request(request) {
            Err(TransportError::Unreachable(cause)) => {
                Err(outage!("the API at {address} cannot be reached: {cause}; check `url`"))
            }
            Err(TransportError::Permanent(cause)) => Err(fatal!("the API at {address}: {cause}")),
            _ => Ok(()),
        }
    }
}

impl DryRun for HttpDryRun<'_> {
    fn validate_batch(&mut self, transformer: &Transformer, batch: &Batch, results: &mut DryRunResults) -> Result<()> {
        let HttpSession { api, routes, items_buffer, body_buffer, .. } = &mut self.session;
        if let Err(RecordOutcome::Rejected(error) | RecordOutcome::TooLarge(error)) =
            routes[batch.chunk.table_index].build_request(transformer, batch, items_buffer, body_buffer)
        {
            results.rejected.extend(batch.row_indices.iter().map(|&row_index| (row_index, error.clone())));
        } else if api.config.lookup.is_some() && !self.has_tested_lookup {
            self.has_tested_lookup = true;
            self.test_lookup(transformer, &batch.with_row_indices(batch.row_indices[..1].to_vec()), results)?;
        }
        Ok(())
    }

    fn preview_record(&mut self, transformer: &Transformer, single_record_batch: &Batch) -> Result<(String, Vec<u8>)> {
        let HttpSession { api, routes, items_buffer, body_buffer, .. } = &mut self.session;
        let request = routes[single_record_batch.chunk.table_index]
            .build_request(transformer, single_record_batch, items_buffer, body_buffer)
            .map_err(|_| fatal!("the record's request cannot be built"))?;
        let destination = format!("{} {}", request.method(), api.config.request.address);
        Ok((destination, request.body().unwrap_or_default().to_vec()))
    }

    fn list_blocking_errors(&mut self) -> Vec<Error> {
        let mut errors = Vec::new();
        if let Err(error) = self.check_connectivity() {
            errors.push(error);
        }
        if let Some(token_provider) = &self.session.api.token_provider
            && let Err(error) = token_provider.get_token()
        {
            errors.push(error);
        }
        errors
    }
}
