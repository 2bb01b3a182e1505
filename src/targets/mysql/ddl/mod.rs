//! Derives the DDL of a missing target table from the source table: the clauses of its `CREATE TABLE`, and the indexes
//! and foreign keys that are deferred until after the load.

mod builder;
mod clause;
mod columns;
pub mod create;
mod deferred;
mod definition;
mod options;
mod recover_literals;
pub mod tokenizer;

use std::collections::BTreeSet;

use super::MysqlTarget;
use super::catalog::omissions;
use super::dialect::Dialect;
use super::preflight::column_privileges;
use super::route::{Route, TableRef};
use crate::error::Result;
use crate::mysql::{Column, Connection, Omission, OmissionKind, quote_names};
use builder::DdlBuilder;
use clause::DdlClause;
pub use columns::{DEFAULT_COLUMN_TYPE, get_target_column_name, get_type_override};
pub use deferred::{DEFERRED_DDL_MARKER, DeferredDdl};
pub use definition::TableDefinition;
use tokenizer::CreateStatement;

/// Whether a table that is created for `route` could have an omission that requires `allow_loss`.
pub fn may_need_allow_loss(target: &MysqlTarget, route: &Route) -> bool {
    route.schema.table_info.is_system_versioned
        || target.encrypted_routes.contains(&route.label)
        || CreateStatement::parse(&route.schema.create_statement).body.into_iter().any(clause::has_expression)
}

pub fn build_definition(
    target: &MysqlTarget,
    route: &Route,
    table_ref: &TableRef,
    connection: &mut Connection,
) -> Result<TableDefinition> {
    if target.partly_readable_routes.contains(&route.label) {
        return Err(column_privileges::build_error(target, route));
    }
    let source_schema = &*recover_literals::get_recovered_schema(target, route)?;
    let source_statement = &CreateStatement::parse(&source_schema.create_statement);
    let mut builder = DdlBuilder {
        target,
        route,
        table_ref,
        source_schema,
        source_statement,
        dialect: Dialect::new(connection)?,
        identical_columns: BTreeSet::new(),
        clauses: Vec::new(),
        deferred_ddl: Vec::new(),
        sequences: BTreeSet::new(),
        omissions: Vec::from_iter(omissions::find_history(target, route, table_ref)),
        requested_omissions: Vec::new(),
    };
    for output in &route.output_columns {
        builder.add_column(output)?;
    }
    for line in source_statement.body.iter().filter(|line| !line.starts_with('`')) {
        // The omission of the row history already covers the SYSTEM_TIME period.
        if !line.starts_with("PERIOD FOR SYSTEM_TIME") && builder.add_constraint(line).is_none() {
            builder.omit_constraint(line);
        }
    }
    // A view has no index to copy, but rows are looked up by their key.
    if source_schema.indexes.is_empty()
        && !route.key.iter().any(Column::is_text_or_blob)
        && let Some(key_columns) = route.find_key_columns()
    {
        let names = quote_names(key_columns.into_iter().map(|index| route.output_columns[index].name.as_str()));
        builder.clauses.push(DdlClause::required(format!("KEY ({names})")));
    }
    let base_options = builder.build_base_options()?;
    let options = builder.build_optional_options();
    for (collation, replacement) in builder.dialect.list_replaced_collations() {
        let omission = builder.build_omission(OmissionKind::Collation, collation);
        builder.omissions.push(Omission { replacement: Some(replacement.clone()), ..omission });
    }
    Ok(TableDefinition {
        clauses: builder.clauses,
        base_options,
        options,
        deferred_ddl: builder.deferred_ddl,
        sequences: builder.sequences,
        omissions: builder.omissions,
        requested_omissions: builder.requested_omissions,
        table: target.format_table_name(table_ref),
        source_table: route.label.clone(),
    })
}
