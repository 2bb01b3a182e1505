//! Resolves each key passed to `guid_of` to its canonical form: the bytes stored in the parent row, from which the
//! parent's GUID is derived. The two can differ under a collation, as 'abc' and 'ABC' do.
//!
//! A chunk's keys are resolved together, before the expressions that use them are evaluated. Only keys that differ from
//! their canonical form are stored. Any other key, including one without a parent row, is used unchanged.

mod query;

use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;
use parking_lot::Mutex;
pub use query::ParentTable;

use super::record_scope::add_record_variables;
use crate::cancellation::CancellationToken;
use crate::config::Located;
use crate::error::Result;
use crate::expr::{ParentKey, Scope, Template, Variable, guid};
use crate::mysql::Connection;
use crate::record::{CanonicalKeys, Chunk, Value};
use crate::retry::OutageTracker;
use crate::source::SourceTable;

/// These have no value until a request is built or its response arrives.
const LATE_VARIABLES: [Variable; 5] =
    [Variable::Items, Variable::Reply, Variable::Result, Variable::Status, Variable::Headers];

/// The parent tables that one table's expressions reference through `guid_of`.
pub struct Parents {
    /// The key definitions that expressions can access.
    pub keys: Vec<ParentKey>,
    /// A nested `guid_of` precedes the call that contains it.
    references: Vec<Reference>,
    connection: Arc<Mutex<Connection>>,
    max_outage: Duration,
}

/// One call of `guid_of` that requires a query.
struct Reference {
    table: Arc<ParentTable>,
    operands: Vec<Template>,
    uses_item: bool,
}

impl Parents {
    pub fn new(connection: Arc<Mutex<Connection>>, max_outage: Duration) -> Self {
        Self { keys: Vec::new(), references: Vec::new(), connection, max_outage }
    }

    /// Adds one use of `guid_of` in `template`.
    pub fn add_reference(
        &mut self,
        template: &Located<Template>,
        table: Arc<ParentTable>,
        mut operands: Vec<Template>,
        source: &mut SourceTable,
    ) -> Result<()> {
        let index = self.keys.iter().position(|key| key.table == table.name).unwrap_or_else(|| {
            self.keys.push(table.describe_key());
            self.keys.len() - 1
        });
        if self.keys[index].is_integer.iter().all(|&is_integer| is_integer) {
            return Ok(());
        }
        let uses_variable =
            |operands: &[Template], variable| operands.iter().any(|operand| operand.uses_variable(variable));
        if LATE_VARIABLES.into_iter().any(|variable| uses_variable(&operands, variable)) {
            return Err(template.location.error(format!(
                "`guid_of` cannot look up a key of `{}` that comes from `items` or from a reply; take it from `row`",
                table.name
            )));
        }
        for operand in &mut operands {
            operand
                .bind_columns(&mut |name, encoding| source.select_column(name, encoding))
                .map_err(|error| template.location.error(error))?;
        }
        self.references.push(Reference { uses_item: uses_variable(&operands, Variable::Item), table, operands });
        Ok(())
    }

    /// Resolves the references whose use of `item` equals `uses_item`. With `cancellation`, retries during an outage.
    pub(super) fn resolve(
        &self,
        table_scope: Scope<'_>,
        chunk: &mut Chunk,
        uses_item: bool,
        cancellation: Option<&CancellationToken>,
    ) -> Result<()> {
        for reference in self.references.iter().filter(|reference| reference.uses_item == uses_item) {
            let table = &reference.table;
            let Some(parent) = self.keys.iter().find(|key| key.table == table.name) else { continue };
            let scopes = (0..chunk.len()).map(|index| match add_record_variables(table_scope, chunk, index as u32) {
                scope if uses_item => {
                    scope.with_variable(Variable::Item, chunk.transformed_rows.get_row(index).get_value(0))
                }
                scope => scope,
            });
            let keys = reference.collect_keys(parent, scopes);
            let query = || table.find_canonical_keys(&mut self.connection.lock(), &keys);
            let canonical_keys: CanonicalKeys = match cancellation {
                Some(cancellation) => OutageTracker::new(self.max_outage).retry_during_outage(cancellation, query)?,
                None => query()?,
            };
            if !canonical_keys.is_empty() {
                let keys_by_table = Arc::make_mut(chunk.canonical_parent_keys.get_or_insert_default());
                keys_by_table.entry(table.name.clone()).or_default().extend(canonical_keys);
            }
        }
        Ok(())
    }
}

impl Reference {
    /// Returns the distinct keys with their parts. Operand errors are ignored here, because evaluating the expression
    /// reports them.
    fn collect_keys<'a>(
        &'a self,
        parent: &ParentKey,
        scopes: impl Iterator<Item = Scope<'a>>,
    ) -> Vec<(String, Vec<Value<'static>>)> {
        let mut keys = HashMap::new();
        for scope in scopes {
            let operands = self.operands.iter().map(|operand| operand.evaluate(&scope)).collect::<Result<Vec<_>, _>>();
            if let Ok(Some((key, parts))) = operands.and_then(|operands| guid::build_key(operands, Some(parent))) {
                keys.entry(key).or_insert_with(|| parts.into_iter().map(Value::into_owned).collect());
            }
        }
        keys.into_iter().collect()
    }
}
