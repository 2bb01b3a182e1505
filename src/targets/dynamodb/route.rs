//! Maps one source table to DynamoDB items, and determines which fields identify the source record.

use super::item::ItemEncoder;
use crate::config::{self, ConfigLocation};
use crate::error::Result;
use crate::expr::{Scope, Template, Variable};
use crate::record::{Cause, RecordError, ValueRef};
use crate::source::SourceTable;
use crate::transform::{self, Output};

pub struct Route {
    pub encoder: ItemEncoder,
    pub table_name: TableName,
    pub source_table_name: String,
    /// The location that errors in its fields refer to.
    pub config_location: ConfigLocation,
    field_dependencies: Vec<FieldDependencies>,
    source_key_columns: Vec<String>,
}

pub enum TableName {
    Fixed(String),
    PerRecord(Template),
}

struct FieldDependencies {
    field_name: String,
    /// The expressions whose values can be recovered from the field's value.
    recoverable_expressions: Vec<Template>,
    /// The field uses no column outside the source's key.
    uses_only_source_key: bool,
}

/// Whether other sources or source tables may write to the same target table.
#[derive(Clone, Copy)]
pub struct TableSharing {
    pub has_other_sources: bool,
    pub has_other_tables: bool,
}

impl Route {
    pub fn new(table_config: &config::TableConfig, source_table: &mut SourceTable) -> Result<(Self, Vec<Output>)> {
        let source_key_columns: Vec<String> =
            source_table.get_key_columns().iter().map(|column| column.name.clone()).collect();
        let mut fields = Vec::new();
        let mut field_dependencies = Vec::new();
        for field in transform::list_fields(table_config, &source_table.schema)? {
            let mut uses_only_source_key = true;
            let template = field.template.bind_columns(&mut |name, encoding| {
                let column = source_table.select_column(name, encoding)?;
                // The key columns come first in a row.
                uses_only_source_key &= column.index < source_key_columns.len();
                Ok(column)
            })?;
            field_dependencies.push(FieldDependencies {
                field_name: field.name.clone(),
                recoverable_expressions: template.list_recoverable_expressions(),
                uses_only_source_key,
            });
            fields.push((field.name, template));
        }
        let table_name = match &table_config.to {
            None => TableName::Fixed(source_table.name().to_owned()),
            Some(template) if template.uses_row() || template.uses_variable(Variable::Guid) => TableName::PerRecord(
                template.bind_columns(&mut |name, encoding| source_table.select_column(name, encoding))?,
            ),
            Some(template) => {
                let scope = Scope::default()
                    .with_variable(Variable::Source, ValueRef::from_text(&source_table.source))
                    .with_variable(Variable::Table, ValueRef::from_text(source_table.name()));
                let name =
                    evaluate_table_name(template, &scope).map_err(|error| template.location.error(error.message))?;
                TableName::Fixed(name)
            }
        };
        let mut outputs = Vec::new();
        let route = Self {
            encoder: ItemEncoder::new(fields, table_config.omit_null, &mut outputs),
            table_name,
            source_table_name: source_table.name().to_owned(),
            config_location: table_config.location.clone(),
            field_dependencies,
            source_key_columns,
        };
        Ok((route, outputs))
    }

    pub fn may_write_to(&self, table_name: &str) -> bool {
        match &self.table_name {
            TableName::Fixed(fixed_name) => fixed_name == table_name,
            TableName::PerRecord(_) => true,
        }
    }

    /// Whether the fields that `is_selected` accepts can be computed from a record's source key alone.
    pub fn uses_only_source_key(&self, is_selected: impl Fn(&str) -> bool) -> bool {
        self.field_dependencies.iter().all(|field| !is_selected(&field.field_name) || field.uses_only_source_key)
    }

    /// Whether no two records can have the same values in the fields that `is_selected` accepts.
    pub fn has_unique_values(&self, is_selected: impl Fn(&str) -> bool, sharing: TableSharing) -> bool {
        let selected_fields = self.field_dependencies.iter().filter(|field| is_selected(&field.field_name));
        let expressions: Vec<&Template> = selected_fields.flat_map(|field| &field.recoverable_expressions).collect();
        let contains_variable = |variable| expressions.iter().any(|expression| expression.is_variable(variable));
        let contains_column = |name: &String| {
            expressions
                .iter()
                .filter_map(|expression| expression.as_column_name())
                .any(|other| other.eq_ignore_ascii_case(name))
        };
        contains_variable(Variable::Guid)
            || (self.source_key_columns.iter().all(contains_column)
                && (!sharing.has_other_sources || contains_variable(Variable::Source))
                && (!sharing.has_other_tables || contains_variable(Variable::Table)))
    }
}

pub fn evaluate_table_name(template: &Template, scope: &Scope<'_>) -> Result<String, RecordError> {
    let name =
        template.evaluate_text(scope).map_err(|error| RecordError::new(Cause::Transform, format!("to: {error}")))?;
    name.filter(|name| !name.is_empty()).ok_or_else(|| {
        RecordError::new(Cause::Transform, "`to` evaluated to NULL or an empty string, expected a table name")
    })
}
