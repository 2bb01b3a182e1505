//! Copies MariaDB's sequences: those that a copied column's default uses, and those that a table pattern matches.

use std::collections::BTreeMap;

use wildmatch::WildMatch;

use super::omissions;
use crate::error::{Result, fatal};
use crate::ledger::Ledger;
use crate::mysql::schema::TableInfo;
use crate::mysql::{Connection, OmissionKind, quote_name};
use crate::targets::mysql::MysqlTarget;
use crate::targets::mysql::ddl::tokenizer;
use crate::targets::mysql::route::{Route, TableRef};

pub struct Sequence {
    name: String,
    /// The text after `CREATE SEQUENCE`.
    definition: String,
    /// The first value that the source has not reserved for its cache. It has never been issued.
    next_value: i64,
    cycle_count: u64,
}

/// Why a server needs a sequence.
struct SequenceUse<'a> {
    /// The first route that uses or matches the sequence.
    route: &'a Route,
    /// A table pattern matches the sequence, so it is created even if no column default uses it.
    is_matched: bool,
}

impl Sequence {
    pub fn read(source: &mut Connection, name: &str) -> Result<Self> {
        let mut query_row = |sql: String| {
            let rows =
                source.query(&sql).map_err(|error| error.with_context(format_args!("reading the sequence `{name}`")));
            rows.map(|rows| rows.concat())
        };
        let statement = query_row(format!("SHOW CREATE SEQUENCE {}", quote_name(name)))?.pop().unwrap_or_default();
        let position = query_row(format!("SELECT next_not_cached_value, cycle_count FROM {}", quote_name(name)))?;
        let parse_sequence = || {
            let definition = statement.strip_prefix("CREATE SEQUENCE ")?.to_owned();
            let next_value = position.first()?.parse().ok()?;
            let cycle_count = position.get(1)?.parse().ok()?;
            Some(Self { name: name.to_owned(), definition, next_value, cycle_count })
        };
        parse_sequence()
            .ok_or_else(|| fatal!("the sequence `{name}` has the unexpected position {position:?}; `exclude` it"))
    }

    /// Creates the sequence if it is missing, and advances it. `SETVAL` never moves a sequence back.
    pub fn copy_to(&self, target: &mut Connection) -> Result<()> {
        let Self { name, definition, next_value, cycle_count } = self;
        let mut copy_sequence = || {
            if TableInfo::find(target, name)?.is_none() {
                target.execute(format!("CREATE SEQUENCE IF NOT EXISTS {definition}"))?;
            }
            target.execute(format!("DO SETVAL({}, {next_value}, 0, {cycle_count})", quote_name(name))).map(drop)
        };
        copy_sequence()
            .map_err(|error: crate::error::Error| error.with_context(format_args!("copying the sequence `{name}`")))
    }
}

pub fn list_sequence_names(source: &mut Connection) -> Result<Vec<String>> {
    source.query_column("SHOW FULL TABLES WHERE Table_type = 'SEQUENCE'", |column| column.starts_with("Tables_in_"))
}

/// Whether the pattern that matched the route's table also matches the sequence.
pub fn matches_pattern(route: &Route, sequence: &str) -> bool {
    let is_match = |pattern: &str| WildMatch::new(pattern).matches(sequence);
    route.config.is_pattern()
        && is_match(&route.config.name)
        && !route.config.exclude.iter().any(|other| is_match(other))
}

/// Advances each of the job's sequences in the target to the source's current position.
pub fn synchronize_sequences(target: &MysqlTarget, ledger: &Ledger) -> Result<()> {
    let mut connections = target.create_connections();
    for source in &target.sources {
        let routes = Vec::from_iter(target.routes.iter().filter(|route| route.source == source.name));
        let Some(first_route) = routes.first() else { continue };
        let mut source_connection = Connection::read_only(target.get_source_endpoint(first_route)?);
        for name in list_sequence_names(&mut source_connection)? {
            for (server, SequenceUse { route, is_matched }) in
                find_servers(target, &routes, &name, &source.endpoint.database)
            {
                let connection = &mut connections[server];
                if target.is_source_database(server, &route.source) {
                    continue;
                }
                if !connection.is_mariadb()? {
                    let table_ref = TableRef { server, table: name.clone() };
                    let omission = omissions::build_omission(
                        target.format_table_name(&table_ref),
                        &route.label,
                        OmissionKind::Sequence,
                        &quote_name(&name),
                    );
                    omissions::record_omissions(target, ledger, &table_ref, vec![omission])?;
                } else if is_matched
                    || TableInfo::find(connection, &name)?.is_some_and(|table_info| table_info.is_sequence)
                {
                    Sequence::read(&mut source_connection, &name)?.copy_to(connection)?;
                }
            }
        }
    }
    Ok(())
}

/// The servers that may need `sequence`. A sequence that only a column default uses is created together with that
/// column, so an existing table may not need it.
fn find_servers<'a>(
    target: &MysqlTarget,
    routes: &[&'a Route],
    sequence: &str,
    source_database: &str,
) -> BTreeMap<usize, SequenceUse<'a>> {
    let mut servers = BTreeMap::new();
    // A `[[table]]` that names the sequence copies it as a table with one row.
    if routes.iter().any(|route| route.schema.table_info.name == sequence) {
        return servers;
    }
    for &route in routes {
        let is_matched = matches_pattern(route, sequence);
        let calls_sequence =
            |call: &tokenizer::SequenceCall| call.sequence == sequence && call.is_in_database(source_database);
        if is_matched || tokenizer::find_sequence_calls(&route.schema.create_statement).iter().any(calls_sequence) {
            for server in target.list_servers(route) {
                servers.entry(server).or_insert(SequenceUse { route, is_matched: false }).is_matched |= is_matched;
            }
        }
    }
    servers
}
