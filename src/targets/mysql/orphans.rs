//! Finds child rows without a parent row, for declared foreign keys and for `[[check]]` entries. The load runs with
//! `foreign_key_checks = 0`, so it does not detect them.

use std::collections::{BTreeMap, BTreeSet};

use super::route::{Route, TableRef};
use super::{MysqlTarget, table_store};
use crate::config::mysql::{ForeignKeyCheck, TableColumns};
use crate::error::{Result, suggest_name};
use crate::ledger::Ledger;
use crate::mysql::schema::{self, Schema, TableInfo};
use crate::mysql::{Column, Connection, quote_name};
use crate::record::{RecordError, StringList, split_key};
use crate::targets::ForeignKeyViolation;

const MAX_SAMPLE_COUNT: usize = 5;

const FOREIGN_KEYS_QUERY: &str = "SELECT table_name, constraint_name, column_name, \
    IF(referenced_table_schema = DATABASE(), '', referenced_table_schema), referenced_table_name, referenced_column_name \
    FROM information_schema.key_column_usage WHERE table_schema = DATABASE() AND referenced_table_name IS NOT NULL \
    ORDER BY ordinal_position";

#[derive(PartialEq, Eq)]
struct ForeignKey {
    child: TableColumns,
    /// Empty for the target's own database.
    parent_database: String,
    parent: TableColumns,
}

/// Checks every `[[check]]`, and each foreign key from or to a table that one of `selected_routes` writes.
pub fn find_violations(
    target: &MysqlTarget,
    ledger: &Ledger,
    selected_routes: &[usize],
) -> Result<Vec<ForeignKeyViolation>> {
    let mut written_tables = BTreeSet::new();
    for (table_ref, route_indices) in table_store::list_target_tables(target, ledger)? {
        if route_indices.iter().any(|index| selected_routes.contains(index)) {
            written_tables.insert(target.normalize_table_ref(table_ref.server, &table_ref.table));
        }
    }
    let mut violations = Vec::new();
    for (server, connection) in target.create_connections().iter_mut().enumerate() {
        let is_written = |table: &String| written_tables.contains(&target.normalize_table_ref(server, table));
        let matches_table =
            |columns: &TableColumns, table: &str| target.matches_table_pattern(server, &columns.table, table);
        let format_columns = |TableColumns { table, names }: &TableColumns| {
            format!("{}.{}", target.format_table_name(&TableRef { server, table: table.clone() }), names.join(","))
        };
        let mut foreign_keys = list_declared_foreign_keys(connection)?;
        foreign_keys.retain(|key| is_written(&key.child.table) || is_written(&key.parent.table));
        let existing_tables: Vec<String> =
            schema::list_tables(connection, None)?.into_iter().map(|table_info| table_info.name).collect();
        for ForeignKeyCheck { child, parent, .. } in &target.settings.checks {
            for table in existing_tables.iter().filter(|table| matches_table(child, table)) {
                let child = TableColumns { table: table.clone(), ..child.clone() };
                let foreign_key = ForeignKey { child, parent_database: String::new(), parent: parent.clone() };
                if !foreign_keys.contains(&foreign_key) {
                    foreign_keys.push(foreign_key);
                }
            }
        }
        for foreign_key in foreign_keys {
            // If the parent table does not exist, the list is empty and every child row is an orphan.
            let parent_tables: Vec<&String> = if foreign_key.parent_database.is_empty() {
                existing_tables.iter().filter(|table| matches_table(&foreign_key.parent, table)).collect()
            } else {
                vec![&foreign_key.parent.table]
            };
            let child = format_columns(&foreign_key.child);
            let parent = format_columns(&foreign_key.parent);
            let (orphan_count, samples) = foreign_key
                .find_orphans(connection, &parent_tables)
                .map_err(|error| error.with_context(format_args!("looking for rows of {child} with no {parent}")))?;
            if orphan_count > 0 {
                violations.push(ForeignKeyViolation {
                    child_table: child,
                    parent_table: parent,
                    orphan_count,
                    samples,
                });
            }
        }
    }
    Ok(violations)
}

/// Fails if a `[[check]]` names an unknown table or column. It would otherwise find no orphans, or fail after the load.
pub fn validate_checks(target: &MysqlTarget, connections: &mut [Connection]) -> Result<()> {
    if target.settings.checks.is_empty() {
        return Ok(());
    }
    let mut existing_tables = Vec::new();
    for (server, connection) in connections.iter_mut().enumerate() {
        existing_tables
            .extend(schema::list_tables(connection, None)?.into_iter().map(|table_info| (server, table_info)));
    }
    for check in &target.settings.checks {
        for TableColumns { table, names } in [&check.child, &check.parent] {
            let column_names = list_column_names(target, connections, &existing_tables, table)?;
            if column_names.is_empty() {
                let created_names: Vec<String> = target.routes.iter().filter_map(Route::get_fixed_table_name).collect();
                let existing_names = existing_tables.iter().map(|(_, table_info)| &table_info.name);
                let hint = suggest_name(table, created_names.iter().chain(existing_names).map(String::as_str));
                let message = format!("the target has no table `{table}`, and the job does not create it{hint}");
                return Err(check.location.error(message));
            }
            if let Some(name) =
                names.iter().find(|name| !column_names.iter().any(|column| column.eq_ignore_ascii_case(name)))
            {
                let hint = suggest_name(name, column_names.iter().map(String::as_str));
                return Err(check.location.error(format!("`{table}` in the target has no column `{name}`{hint}")));
            }
        }
    }
    Ok(())
}

/// The columns of the first existing table that matches `pattern`, or else of the matching tables that the job creates.
fn list_column_names(
    target: &MysqlTarget,
    connections: &mut [Connection],
    existing_tables: &[(usize, TableInfo)],
    pattern: &str,
) -> Result<Vec<String>> {
    for (server, table_info) in existing_tables {
        if target.matches_table_pattern(*server, pattern, &table_info.name) {
            let schema = Schema::describe(&mut connections[*server], table_info.clone())?;
            return Ok(schema.columns.into_iter().map(|column| column.name).collect());
        }
    }
    let creates_matching_table = |route: &&Route| {
        let server = route.fixed_table.as_ref().map_or(0, |table_ref| table_ref.server);
        target.matches_table_pattern(server, &route.get_table_pattern(), pattern)
            || route.get_fixed_table_name().is_some_and(|table| target.matches_table_pattern(server, pattern, &table))
    };
    let outputs = target.routes.iter().filter(creates_matching_table).flat_map(|route| &route.output_columns);
    Ok(outputs.map(|output| output.name.clone()).collect())
}

fn list_declared_foreign_keys(connection: &mut Connection) -> Result<Vec<ForeignKey>> {
    let mut foreign_keys = BTreeMap::new();
    for row in connection.query(FOREIGN_KEYS_QUERY)? {
        let Ok([table, name, column, parent_database, parent, parent_column]) = <[String; 6]>::try_from(row) else {
            continue;
        };
        let foreign_key = foreign_keys.entry((table.clone(), name)).or_insert(ForeignKey {
            child: TableColumns { table, names: Vec::new() },
            parent_database,
            parent: TableColumns { table: parent, names: Vec::new() },
        });
        foreign_key.child.names.push(column);
        foreign_key.parent.names.push(parent_column);
    }
    Ok(foreign_keys.into_values().collect())
}

impl ForeignKey {
    /// Returns the number of child rows with no parent row in any of `parent_tables`, and descriptions of a sample.
    fn find_orphans(&self, connection: &mut Connection, parent_tables: &[&String]) -> Result<(u64, Vec<String>)> {
        let from_clause = self.build_from_clause(parent_tables);
        let orphan_count = connection.query_value(&format!("SELECT COUNT(*) {from_clause}"))?.parse().unwrap_or(0);
        if orphan_count == 0 {
            return Ok((0, Vec::new()));
        }
        let Some(schema) = Schema::find(connection, &self.child.table)? else { return Ok((0, Vec::new())) };
        let mut sample_columns: Vec<&Column> = schema.list_unique_keys().next().unwrap_or_default();
        for column in self.child.names.iter().filter_map(|name| schema.find_column(name).ok()) {
            if !sample_columns.contains(&column) {
                sample_columns.push(column);
            }
        }
        let names: Vec<_> = sample_columns.iter().map(|column| format!("c.{}", quote_name(&column.name))).collect();
        let value_types: Vec<_> = sample_columns.iter().map(|column| column.kind()).collect();
        let query = format!("SELECT {} {from_clause} LIMIT {MAX_SAMPLE_COUNT}", names.join(", "));
        let mut keys = StringList::default();
        for row in connection.read_all(&query, &value_types)?.iter() {
            // A row that cannot be formatted as a key is excluded from the sample.
            _ = keys.push_key(row.iter_values());
        }
        let format_sample = |key: &str| {
            let values =
                sample_columns.iter().zip(split_key(key)).map(|(column, part)| format!("{} = {part}", column.name));
            RecordError::sanitize_message(&values.collect::<Vec<_>>().join(", "))
        };
        Ok((orphan_count, keys.iter().map(format_sample).collect()))
    }

    /// The FROM and WHERE clauses that select the orphans, with the alias `c`. Excludes rows with a NULL reference.
    fn build_from_clause(&self, parent_tables: &[&String]) -> String {
        let mut conditions = Vec::new();
        let mut equalities = Vec::new();
        for (child, parent) in self.child.names.iter().zip(&self.parent.names) {
            conditions.push(format!("c.{} IS NOT NULL", quote_name(child)));
            equalities.push(format!("p.{} = c.{}", quote_name(parent), quote_name(child)));
        }
        let join_condition = equalities.join(" AND ");
        let database =
            if self.parent_database.is_empty() { String::new() } else { quote_name(&self.parent_database) + "." };
        for table in parent_tables {
            conditions
                .push(format!("NOT EXISTS (SELECT 1 FROM {database}{} p WHERE {join_condition})", quote_name(table)));
        }
        format!("FROM {} c WHERE {}", quote_name(&self.child.table), conditions.join(" AND "))
    }
}
