//! Detects a source user with only column-level privileges. The server hides the other columns without an error.

use std::collections::BTreeSet;

use crate::error::{Error, Result};
use crate::mysql::{self, Connection, Grants, code, quote_name};
use crate::targets::mysql::MysqlTarget;
use crate::targets::mysql::ddl::tokenizer::CreateStatement;
use crate::targets::mysql::route::Route;

pub fn find_partly_readable_routes(target: &MysqlTarget) -> Result<BTreeSet<String>> {
    let mut labels = BTreeSet::new();
    for source in target.list_used_sources() {
        let mut connection = Connection::read_only(&source.endpoint);
        let grants = Grants::read(&mut connection)?;
        for route in target.routes.iter().filter(|route| route.source == source.name) {
            if !grants.allows("SELECT", Some(&route.schema.table_info.name))
                && is_partly_readable(&mut connection, route)?
            {
                labels.insert(route.label.clone());
            }
        }
    }
    Ok(labels)
}

fn is_partly_readable(connection: &mut Connection, route: &Route) -> Result<bool> {
    let schema = &route.schema;
    if !schema.table_info.is_view {
        // Any table-level privilege shows the whole definition, but not the columns that the user cannot access.
        let lines = CreateStatement::parse(&schema.create_statement).body;
        let defined_count = lines.iter().filter(|line| line.starts_with('`')).count();
        if defined_count != schema.columns.len() {
            return Ok(true);
        }
        if route.config.fields.is_some() || !route.config.drop.is_empty() {
            return Ok(false);
        }
    }
    match connection.query(&format!("SELECT * FROM {} LIMIT 0", quote_name(&schema.table_info.name))) {
        Err(error) if error.sql_code.is_some_and(|code| code::DENIED.contains(&code)) => Ok(true),
        result => result.map(|_| false),
    }
}

pub fn build_error(target: &MysqlTarget, route: &Route) -> Error {
    let table = Some(route.schema.table_info.name.as_str());
    let grant = target
        .get_source_endpoint(route)
        .and_then(|endpoint| mysql::format_grant(&mut Connection::read_only(endpoint), "SELECT", table));
    match grant {
        Ok(grant) => route.config.location.error(format!(
            "the source's user has privileges on single columns of `{}`, so its other columns and its indexes cannot \
             be read. Execute {grant}; or create the target table yourself and name its columns in `fields`",
            route.label
        )),
        Err(error) => error,
    }
}
