//! Predicts for `plan` whether a missing table can be created, and its omissions. Creates nothing.

use crate::error::{Error, Result};
use crate::mysql::schema::TableInfo;
use crate::mysql::{Connection, Omission, OmissionKind, ProbeResult};
use crate::targets::mysql::MysqlTarget;
use crate::targets::mysql::catalog::omissions;
use crate::targets::mysql::catalog::sequences::Sequence;
use crate::targets::mysql::ddl::create::{self, Resolution, Variant};
use crate::targets::mysql::ddl::{self, DeferredDdl, TableDefinition, tokenizer};
use crate::targets::mysql::route::{Route, TableRef};

/// Reports the omissions as warnings, and returns the error that a run would report.
pub fn predict_creation(
    target: &MysqlTarget,
    connection: &mut Connection,
    route: &Route,
    table_ref: &TableRef,
) -> Result<()> {
    let definition = ddl::build_definition(target, route, table_ref, connection)?;
    let mut source = Connection::read_only(target.get_source_endpoint(route)?);
    for name in &definition.sequences {
        Sequence::read(&mut source, name)?;
    }
    let describe_rejection = |error: Error| {
        let hint = create::CREATE_TABLE_HINT;
        error.with_context(format_args!("`{}` cannot be created for `{}` ({hint})", table_ref.table, route.label))
    };
    let mut omitted = match create::resolve_variant(connection, &table_ref.table, &definition)? {
        Resolution::Accepted(variant) => {
            let indexes =
                find_omitted_indexes(connection, table_ref, &definition, &variant).map_err(describe_rejection)?;
            [variant.list_omissions(), indexes].concat()
        }
        Resolution::Rejected(error) => return Err(describe_rejection(error)),
        Resolution::Unavailable(error) => {
            target
                .warnings
                .add_warning(format_args!("the definition of `{}` could not be tested: {error}", table_ref.table));
            Variant::complete(&definition).list_omissions()
        }
    };
    omitted.extend(find_omitted_foreign_keys(target, connection, route, table_ref, &definition)?);
    for omission in omitted.iter().chain(&definition.requested_omissions) {
        target.warnings.add_warning(omission);
    }
    omissions::check_allowed(target, &omitted)
}

/// Tests the deferred indexes. A rejected unique index is an error, because it cannot be omitted.
fn find_omitted_indexes(
    connection: &mut Connection,
    table_ref: &TableRef,
    definition: &TableDefinition,
    variant: &Variant<'_>,
) -> Result<Vec<Omission>> {
    let clauses = Vec::from_iter(definition.deferred_ddl.iter().filter_map(|ddl| match ddl {
        DeferredDdl::Index { clause, .. } => Some(clause.as_str()),
        DeferredDdl::ForeignKey { .. } => None,
    }));
    let mut omitted = Vec::new();
    if clauses.is_empty() || matches!(variant.run_trial(connection, &table_ref.table, &clauses)?, ProbeResult::Accepted)
    {
        return Ok(omitted);
    }
    for clause in clauses {
        match variant.run_trial(connection, &table_ref.table, &[clause])? {
            ProbeResult::Rejected(error) if clause.starts_with("UNIQUE") => return Err(error.with_context(clause)),
            ProbeResult::Rejected(_) => omitted.push(definition.build_omission(OmissionKind::Index, clause)),
            ProbeResult::Accepted | ProbeResult::Unavailable(_) => {}
        }
    }
    Ok(omitted)
}

/// Predicts from the column types, because the parent tables may not exist yet for a test on the server.
fn find_omitted_foreign_keys(
    target: &MysqlTarget,
    connection: &mut Connection,
    route: &Route,
    table_ref: &TableRef,
    definition: &TableDefinition,
) -> Result<Vec<Omission>> {
    let mut omitted = Vec::new();
    for ddl in &definition.deferred_ddl {
        let DeferredDdl::ForeignKey { clause, parent: Some(parent) } = ddl else { continue };
        let parent_table = Some(TableRef { server: table_ref.server, table: parent.clone() });
        let is_omitted = match TableInfo::find(connection, parent)? {
            Some(_) => false,
            None => {
                let parent_route = target.routes.iter().find(|other| other.fixed_table == parent_table);
                parent_route.is_none_or(|parent_route| has_different_types(clause, route, parent_route))
            }
        };
        if is_omitted {
            omitted.push(definition.build_omission(OmissionKind::ForeignKey, clause));
        }
    }
    Ok(omitted)
}

/// Whether `types` gives a foreign key's column and its parent column incompatible types.
fn has_different_types(clause: &str, child: &Route, parent: &Route) -> bool {
    let (child_columns, reference) = tokenizer::split_before(tokenizer::strip_constraint_name(clause), " REFERENCES ");
    let get_type = |route: &Route, name: &str| {
        let output = route.output_columns.iter().find(|output| output.name.eq_ignore_ascii_case(name))?;
        let sql_type = ddl::get_type_override(route, output)
            .or(output.source_column.as_ref().map(|source_column| &*source_column.sql_type))?;
        Some(crate::mysql::Column::new(name, sql_type))
    };
    tokenizer::list_identifiers(child_columns).zip(tokenizer::list_identifiers(reference).skip(1)).any(
        |(child_name, parent_name)| {
            get_type(child, &child_name).zip(get_type(parent, &parent_name)).is_some_and(|(child, parent)| {
                child.kind() != parent.kind()
                    || (child.kind() == crate::record::ValueType::Integer && child.ty != parent.ty)
            })
        },
    )
}
