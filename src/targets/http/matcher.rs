//! Matches each result of a response to a record of the batch. A record is matched at most once.
//!
//! A `batch_index` is an index into the batch's row indices.

use std::borrow::Cow;

use hashbrown::HashMap;

use super::route::Route;
use super::variables::create_record_scope;
use crate::config::http::{MatchStrategy, ResponseConfig};
use crate::expr::Scope;
use crate::record::Batch;
use crate::transform::Transformer;

pub struct ResultMatcher<'a> {
    config: &'a ResponseConfig,
    route: &'a Route,
    transformer: &'a Transformer,
    batch: &'a Batch,
    is_matched: Vec<bool>,
    /// Built on first use: results that are matched by GUID and are in request order do not need it.
    batch_indices_by_value: Option<HashMap<Cow<'a, [u8]>, Vec<usize>>>,
}

impl<'a> ResultMatcher<'a> {
    pub fn new(config: &'a ResponseConfig, route: &'a Route, transformer: &'a Transformer, batch: &'a Batch) -> Self {
        Self { config, route, transformer, batch, is_matched: vec![false; batch.len()], batch_indices_by_value: None }
    }

    /// Returns the record's row index, or `None` if a list of failures has another error for a matched record.
    pub fn match_result(&mut self, result_index: usize, scope: &Scope<'_>) -> Result<Option<u32>, String> {
        let batch_index = match &self.config.match_strategy {
            MatchStrategy::Position => Some(result_index),
            MatchStrategy::Index(template) => template.evaluate(scope)?.as_value_ref().parse(),
            MatchStrategy::Value { result_template: template, .. } => {
                self.find_batch_index(result_index, &template.evaluate(scope)?.bytes)?
            }
        };
        let Some(batch_index) = batch_index.filter(|index| *index < self.batch.len()) else {
            return Err(format!("result {result_index} matches no record of the request"));
        };
        if !self.is_matched[batch_index] {
            self.is_matched[batch_index] = true;
            Ok(Some(self.batch.row_indices[batch_index]))
        } else if self.config.lists_only_failures {
            Ok(None)
        } else {
            Err(format!("result {result_index} matches the same record as an earlier result"))
        }
    }

    fn find_batch_index(&mut self, result_index: usize, value: &[u8]) -> Result<Option<usize>, String> {
        let record_count = self.batch.len();
        let matches_by_guid = self.route.matches_by_guid;
        if matches_by_guid
            && result_index < record_count
            && self.evaluate_match_value(result_index)?.eq_ignore_ascii_case(value)
        {
            return Ok(Some(result_index));
        }
        if self.batch_indices_by_value.is_none() {
            let mut indices_by_value: HashMap<_, Vec<usize>> = HashMap::with_capacity(record_count);
            for batch_index in 0..record_count {
                indices_by_value.entry(self.evaluate_match_value(batch_index)?).or_default().push(batch_index);
            }
            self.batch_indices_by_value = Some(indices_by_value);
        }
        let value = if matches_by_guid { Cow::Owned(value.to_ascii_lowercase()) } else { Cow::Borrowed(value) };
        match self.batch_indices_by_value.as_ref().and_then(|indices| indices.get(&*value)).map(Vec::as_slice) {
            Some([batch_index]) => Ok(Some(*batch_index)),
            Some(_) => Err(format!("result {result_index} matches several records of the request")),
            None => Ok(None),
        }
    }

    fn evaluate_match_value(&self, batch_index: usize) -> Result<Cow<'a, [u8]>, String> {
        let Self { route, transformer, batch, .. } = *self;
        let row_index = batch.row_indices[batch_index];
        if route.matches_by_guid {
            return Ok(batch.chunk.guids[row_index as usize].as_value_ref().bytes.into());
        }
        match &route.match_value {
            Some(template) => Ok(template.evaluate(&create_record_scope(transformer, &batch.chunk, row_index))?.bytes),
            None => Ok(Cow::default()),
        }
    }

    pub fn list_unmatched_records(&self) -> Vec<u32> {
        let records = self.batch.row_indices.iter().zip(&self.is_matched);
        records.filter(|(_, is_matched)| !**is_matched).map(|(row_index, _)| *row_index).collect()
    }
}
