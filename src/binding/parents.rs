//! Binds each use of `guid_of` to the key of the table that it names.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::BoundTable;
use crate::config::http::MatchStrategy;
use crate::config::{self, Job, Located};
use crate::error::Result;
use crate::expr::Template;
use crate::mysql::schema::{Schema, TableInfo};
use crate::mysql::{Column, Connection, Endpoint, Type};
use crate::transform::parents::{ParentTable, Parents};

/// The parent tables of one source.
pub struct Catalog<'a> {
    table_infos: &'a [TableInfo],
    /// `None` for a table without a key.
    tables: BTreeMap<String, Option<Arc<ParentTable>>>,
    /// Shared by all child tables, and opened on first use.
    connection: Arc<Mutex<Connection>>,
}

/// Every template that is evaluated for the records of `table_config`.
pub fn list_templates<'a>(
    job: &'a Job,
    table_config: &'a config::TableConfig,
) -> impl Iterator<Item = &'a Located<Template>> {
    let match_template = match &job.target {
        config::TargetConfig::Http(http)
            if let MatchStrategy::Value { record_template, .. } = &http.response.match_strategy =>
        {
            Some(record_template)
        }
        _ => None,
    };
    table_config.list_templates().chain(job.target.list_templates()).chain(match_template)
}

impl<'a> Catalog<'a> {
    pub fn new(endpoint: &Endpoint, table_infos: &'a [TableInfo]) -> Self {
        Self { table_infos, tables: BTreeMap::new(), connection: Arc::new(Mutex::new(Connection::read_only(endpoint))) }
    }

    /// `tables` are the bound tables of this source, and `child_index` is an index into them.
    pub fn bind_parents(
        &mut self,
        job: &Job,
        connection: &mut Connection,
        tables: &mut [BoundTable],
        child_index: usize,
    ) -> Result<()> {
        let table_config = tables[child_index].config.clone();
        let mut parents = Parents::new(Arc::clone(&self.connection), job.max_outage);
        for template in list_templates(job, &table_config) {
            for (name, operands) in template.list_parent_references().into_iter().rev() {
                if !self.tables.contains_key(&name) {
                    let described = self.describe_parent(&name, connection, tables)?;
                    self.tables.insert(name.clone(), described.map(Arc::new));
                }
                let Some(parent) = self.tables[&name].clone() else { continue };
                parents.add_reference(template, parent, operands, &mut tables[child_index].source)?;
            }
        }
        tables[child_index].transformer.parents = Some(parents).filter(|parents| !parents.keys.is_empty());
        Ok(())
    }

    /// A table outside the job is assumed to have the key that a job would choose for it by default.
    fn describe_parent(
        &self,
        name: &str,
        connection: &mut Connection,
        tables: &[BoundTable],
    ) -> Result<Option<ParentTable>> {
        let mut parent = ParentTable {
            name: name.to_owned(),
            key_columns: Vec::new(),
            condition: "TRUE".to_owned(),
            is_in_job: false,
        };
        if let Some(BoundTable { source, config: table_config, .. }) =
            tables.iter().find(|table| table.source.name() == name)
        {
            parent.is_in_job = true;
            parent.key_columns = source.get_key_columns().to_vec();
            if let Some(condition) =
                table_config.condition.as_ref().filter(|_| !source.schema.is_key(&parent.key_columns))
            {
                // On a line of its own, so that a trailing comment ends there.
                parent.condition = format!("(\n{}\n)", condition.value);
            }
        } else if let Some(table_info) = self.table_infos.iter().find(|table_info| table_info.name == name) {
            let schema = Schema::describe(connection, table_info.clone())
                .map_err(|error| error.with_context(format_args!("reading the key of `{name}` for `guid_of`")))?;
            let can_be_key = |column: &&Column| !matches!(column.ty, Type::Json { .. } | Type::Opaque);
            parent.key_columns = schema
                .list_unique_keys()
                .find(|key| key.iter().all(can_be_key))
                .into_iter()
                .flatten()
                .cloned()
                .collect();
        }
        Ok(Some(parent).filter(|parent| !parent.key_columns.is_empty()))
    }
}
