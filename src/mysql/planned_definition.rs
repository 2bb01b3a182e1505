//! A table's definition as of planning, and a sample of its rows. `definition_check` compares the table with them.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::Column;
use super::row_sample::RowSample;
use super::schema::{self, Schema};

/// Without a baseline, as for a table that is still to be created, the first check sets it.
#[derive(Debug, Default)]
pub struct PlannedDefinition {
    pub(super) baseline: Mutex<Option<Baseline>>,
    pub(super) sample: OnceLock<RowSample>,
    pub(super) is_sample_stale: AtomicBool,
}

#[derive(Debug)]
pub(super) struct Baseline {
    /// The last `SHOW CREATE TABLE` that passed, without `AUTO_INCREMENT=`. Empty for a view and with column privileges.
    pub statement: String,
    pub columns: Vec<Column>,
    is_view: bool,
}

impl Baseline {
    pub fn new(schema: &Schema) -> Self {
        let statement = schema::split_auto_increment(&schema.create_statement).0;
        Self { statement, columns: schema.columns.clone(), is_view: schema.table_info.is_view }
    }
}

impl PlannedDefinition {
    pub fn new(schema: &Schema) -> Self {
        Self { baseline: Mutex::new(Some(Baseline::new(schema))), ..Self::default() }
    }

    pub fn set_baseline(&self, schema: &Schema) {
        *self.baseline.lock() = Some(Baseline::new(schema));
    }

    pub(super) fn is_view(&self) -> bool {
        self.baseline.lock().as_ref().is_some_and(|baseline| baseline.is_view)
    }

    /// Called before the job itself overwrites rows, which may be the sampled ones.
    pub fn invalidate_sample(&self) {
        self.is_sample_stale.store(true, Ordering::SeqCst);
    }

    pub(super) fn set_sample(&self, sample: RowSample) {
        self.sample.get_or_init(|| sample);
    }
}
