//! Finalizes a copy: applies the deferred DDL of the tables that rowferry created, and advances counters and sequences.
//!
//! Every step compares with the live schema first, so the next run can resume after a kill at any point.

pub mod counters;

use super::MysqlTarget;
use super::catalog::{TargetTableState, keyless, omissions, sequences};
use super::ddl::tokenizer::{self, find_keyword, list_identifiers};
use super::ddl::{DEFERRED_DDL_MARKER, DeferredDdl};
use super::route::TableRef;
use crate::cancellation::CancellationToken;
use crate::error::Result;
use crate::failpoint;
use crate::ledger::Ledger;
use crate::mysql::schema::{Schema, TableInfo};
use crate::mysql::{Connection, OmissionKind, code, quote_name, quote_string};

const DUPLICATE_KEY_NAME: u16 = 1061;

/// Error codes for an unsupported index type, or a column that cannot be indexed or referenced. Transient errors, such
/// as a full disk, are not included.
const UNSUPPORTED_DDL_CODES: &[u16] = &[
    1005, 1022, 1064, 1069, 1070, 1071, 1089, 1128, 1167, 1170, 1178, 1214, 1215, 1235, 1252, 1283, 1464, 1478, 1506,
    1687, 1709, 1822, 1823, 1825, 1826, 1830, 1901, 1904, 1905, 3102, 3104, 3106, 3152, 3733, 3753, 3757, 3758, 3763,
    3780, 3823, 6125,
];

/// Error codes for a duplicate foreign key name. Some servers use them for other errors too.
const DUPLICATE_CONSTRAINT_NAME_CODES: &[u16] = &[1005, 1022, 1823, 1826];

/// Called with the clause of an index or foreign key that the target does not support.
type OmissionCallback<'a> = &'a dyn Fn(&str) -> Result<()>;

pub fn finalize_tables(target: &MysqlTarget, ledger: &Ledger, cancellation: &CancellationToken) -> Result<()> {
    target.for_each_parallel(target.destinations.list_mappings(), |connections, (table_ref, mapping)| {
        mapping.destination.definition.check_after_load(&mut connections[table_ref.server], &mapping.destination)
    })?;
    keyless::check_for_altered_rows(target, ledger)?;
    apply_deferred_ddl(target, ledger, cancellation)?;
    counters::raise_counters(target, ledger, cancellation)?;
    if cancellation.is_cancelled() { Ok(()) } else { sequences::synchronize_sequences(target, ledger) }
}

fn record_omission(
    target: &MysqlTarget,
    ledger: &Ledger,
    table_ref: &TableRef,
    state: &TargetTableState,
    clause: &str,
) -> Result<()> {
    let is_foreign_key = find_keyword(clause, "FOREIGN KEY").is_some();
    let kind = if is_foreign_key { OmissionKind::ForeignKey } else { OmissionKind::Index };
    let source_table = state.source_tables.first().map_or("", String::as_str);
    let omission = omissions::build_omission(target.format_table_name(table_ref), source_table, kind, clause);
    omissions::record_omissions(target, ledger, table_ref, vec![omission])
}

fn apply_deferred_ddl(target: &MysqlTarget, ledger: &Ledger, cancellation: &CancellationToken) -> Result<()> {
    let mut states = TargetTableState::load_all(target, ledger)?;
    states.retain(|(_, state)| !state.deferred_ddl.is_empty());
    let sum_source_bytes = |state: &TargetTableState| {
        let routes = target.routes.iter().filter(|route| state.source_tables.contains(&route.label));
        routes.map(|route| route.schema.table_info.data_bytes).sum::<u64>()
    };
    states.sort_by_cached_key(|(_, state)| std::cmp::Reverse(sum_source_bytes(state)));
    if !states.is_empty() {
        log::info!("adding indexes and foreign keys; tables remaining: {}", states.len());
    }

    target.for_each_parallel(&states, |connections, (table_ref, state)| {
        if cancellation.is_cancelled() {
            return Ok(());
        }
        let on_omission = |clause: &str| record_omission(target, ledger, table_ref, state, clause);
        add_indexes(&mut connections[table_ref.server], &table_ref.table, &state.deferred_ddl, &on_omission)
    })?;

    // Foreign keys are added after all indexes, because each needs an index on its parent table.
    let complete_table = |connections: &mut [Connection], (table_ref, state): (TableRef, TargetTableState)| {
        if cancellation.is_cancelled() {
            return Ok(());
        }
        let connection = &mut connections[table_ref.server];
        let on_omission = |clause: &str| record_omission(target, ledger, &table_ref, &state, clause);
        add_foreign_keys(connection, &table_ref.table, &state.deferred_ddl, &on_omission)?;
        remove_marker(connection, &table_ref.table)?;
        TargetTableState { deferred_ddl: Vec::new(), ..state }.save(ledger)
    };
    // Concurrent ALTERs of related tables can hang MariaDB.
    if states.iter().any(|(_, state)| has_foreign_key(&state.deferred_ddl)) {
        let mut connections = target.create_connections();
        return states.into_iter().try_for_each(|state| complete_table(&mut connections, state));
    }
    target.for_each_parallel(states, complete_table)
}

fn remove_marker(connection: &mut Connection, table: &str) -> Result<()> {
    match TableInfo::find(connection, table)?.as_ref().and_then(build_marker_removal) {
        Some(alteration) => connection.alter_table(table, &alteration),
        None => Ok(()),
    }
}

/// The ALTER TABLE option that removes [`DEFERRED_DDL_MARKER`] from the table's comment, if it is present.
fn build_marker_removal(table_info: &TableInfo) -> Option<String> {
    table_info.comment.strip_suffix(DEFERRED_DDL_MARKER).map(|comment| format!("COMMENT = {}", quote_string(comment)))
}

fn has_foreign_key(deferred_ddl: &[DeferredDdl]) -> bool {
    deferred_ddl.iter().any(|ddl| matches!(ddl, DeferredDdl::ForeignKey { .. }))
}

fn add_indexes(
    connection: &mut Connection,
    table: &str,
    deferred_ddl: &[DeferredDdl],
    on_omission: OmissionCallback<'_>,
) -> Result<()> {
    let Some(schema) = Schema::find(connection, table)? else { return Ok(()) };
    let missing_indexes = deferred_ddl.iter().filter_map(|ddl| match ddl {
        DeferredDdl::Index { name, clause } if schema.indexes.iter().all(|index| index.name != *name) => {
            Some(clause.as_str())
        }
        _ => None,
    });
    // InnoDB builds only one full-text index per ALTER.
    let (fulltext_indexes, other_indexes): (Vec<&str>, Vec<&str>) =
        missing_indexes.partition(|clause| clause.starts_with("FULLTEXT"));
    // An ALTER of a small table has a fixed cost, so if only one is needed, it also removes the marker. MySQL would
    // rebuild the table for that combination.
    let can_remove_marker = fulltext_indexes.is_empty() && !has_foreign_key(deferred_ddl) && connection.is_mariadb()?;
    let marker_removal = if can_remove_marker { build_marker_removal(&schema.table_info) } else { None };
    let clause_groups = std::iter::once(&other_indexes[..]).chain(fulltext_indexes.chunks(1));
    for clauses in clause_groups.filter(|clauses| !clauses.is_empty()) {
        failpoint::trigger_failpoint("indexing");
        match add_clauses(connection, table, clauses, marker_removal.as_deref(), on_omission) {
            // The ALTER of a killed run has completed since the schema was read.
            Err(error) if error.sql_code == Some(DUPLICATE_KEY_NAME) => {
                return add_indexes(connection, table, deferred_ddl, on_omission);
            }
            Err(error) if error.sql_code == Some(code::DUPLICATE_ENTRY) => {
                return Err(error.with_hint(
                    "; rows changed while they were copied. Use `rowferry verify --repair`, or correct them, and run \
                     again",
                ));
            }
            result => result?,
        }
    }
    Ok(())
}

fn add_foreign_keys(
    connection: &mut Connection,
    table: &str,
    deferred_ddl: &[DeferredDdl],
    on_omission: OmissionCallback<'_>,
) -> Result<()> {
    if !has_foreign_key(deferred_ddl) {
        return Ok(());
    }
    let Some(schema) = Schema::find(connection, table)? else { return Ok(()) };
    let existing_signatures: Vec<_> =
        tokenizer::split_lines(&schema.create_statement).filter_map(parse_foreign_key_signature).collect();
    let mut missing_clauses = Vec::new();
    for ddl in deferred_ddl {
        let DeferredDdl::ForeignKey { clause, parent } = ddl else { continue };
        if parse_foreign_key_signature(clause).is_none_or(|signature| existing_signatures.contains(&signature)) {
            continue;
        }
        if let Some(parent) = parent
            && TableInfo::find(connection, parent)?.is_none()
        {
            log::warn!("omitting the foreign key from `{table}` to `{parent}`: the target has no table `{parent}`");
            on_omission(clause)?;
        } else {
            missing_clauses.push(clause.as_str());
        }
    }
    if missing_clauses.is_empty() {
        Ok(())
    } else {
        add_clauses(connection, table, &missing_clauses, None, on_omission)
    }
}

/// The child columns, parent table and parent columns of `clause`. They identify a foreign key regardless of its name.
fn parse_foreign_key_signature(clause: &str) -> Option<Vec<String>> {
    let start = find_keyword(clause, "FOREIGN KEY")?;
    Some(list_identifiers(&clause[start..]).map(|name| name.to_lowercase()).collect())
}

/// Adds `clauses` and `table_option` in one ALTER. An unsupported clause is logged and omitted, unless it is UNIQUE.
fn add_clauses(
    connection: &mut Connection,
    table: &str,
    clauses: &[&str],
    table_option: Option<&str>,
    on_omission: OmissionCallback<'_>,
) -> Result<()> {
    let additions = clauses.iter().map(|clause| format!("ADD {clause}"));
    let alterations = Vec::from_iter(additions.chain(table_option.map(str::to_owned)));
    let Err(error) = connection.alter_table(table, &alterations.join(", ")) else { return Ok(()) };
    let has_code = |codes: &[u16]| error.sql_code.is_some_and(|code| codes.contains(&code));
    let context = format!("adding {} to {}", clauses.join(", "), quote_name(table));
    match *clauses {
        _ if !has_code(UNSUPPORTED_DDL_CODES) => Err(error.with_context(context)),
        [clause] if has_code(DUPLICATE_CONSTRAINT_NAME_CODES) && tokenizer::strip_constraint_name(clause) != clause => {
            add_clauses(connection, table, &[tokenizer::strip_constraint_name(clause)], table_option, on_omission)
        }
        [clause] if clause.starts_with("UNIQUE") => Err(error
            .with_context(context)
            .with_hint("; add an index of that name that the target supports, and run again")),
        [clause] => {
            log::warn!("{}", error.with_context(context));
            on_omission(clause)
        }
        _ => clauses.chunks(1).try_for_each(|clause| add_clauses(connection, table, clause, None, on_omission)),
    }
}
