//! The state that all sessions of the MySQL target share: its servers, routes and destinations.

use std::collections::BTreeSet;
use std::ops::Range;

use crossbeam::queue::SegQueue;
use hashbrown::HashMap;
use parking_lot::Mutex;
use wildmatch::WildMatch;

use super::destinations::DestinationRegistry;
use super::route::{Route, TableRef};
use crate::config::mysql::MysqlConfig;
use crate::config::{self, Job};
use crate::error::{Result, WarningSink, fatal};
use crate::mysql::{Connection, Endpoint, Keyset, TargetTable, identity};

const DEFAULT_WRITERS_PER_SERVER: usize = 3;
const MAX_DEFAULT_WRITERS: usize = 16;

pub struct MysqlTarget {
    pub(super) settings: MysqlConfig,
    pub(super) sources: Vec<config::DatabaseConfig>,
    /// One route per source table, in the order of the bound job's tables.
    pub(super) routes: Vec<Route>,
    pub(super) destinations: DestinationRegistry,
    /// Striped by the hash of the table name. Held while a table is looked up and created.
    pub(super) creation_locks: [Mutex<()>; 32],
    /// The number of batches that are recorded for each keyless table. Such a copy never resumes, so each run counts
    /// from 0.
    pub(super) keyless_batch_counts: Mutex<HashMap<TableRef, u32>>,
    /// Labels of the routes whose target tables must be encrypted. Set by the preflight.
    pub(super) encrypted_routes: BTreeSet<String>,
    /// Labels of the routes whose source user has only column-level privileges. Set by the preflight.
    pub(super) partly_readable_routes: BTreeSet<String>,
    /// Per server: whether `lower_case_table_names` is nonzero. Set by the preflight.
    pub(super) ignores_table_case: Vec<bool>,
    /// Per server: the names of the sources that are the same database. Set by the preflight.
    pub(super) source_aliases: Vec<Vec<String>>,
    pub(super) warnings: WarningSink,
}

impl MysqlTarget {
    pub fn new(settings: &MysqlConfig, job: &Job, warnings: WarningSink) -> Self {
        Self {
            settings: settings.clone(),
            sources: job.source.databases.clone(),
            routes: Vec::new(),
            destinations: DestinationRegistry::default(),
            creation_locks: Default::default(),
            keyless_batch_counts: Mutex::default(),
            encrypted_routes: BTreeSet::new(),
            partly_readable_routes: BTreeSet::new(),
            ignores_table_case: Vec::new(),
            warnings,
            source_aliases: Vec::new(),
        }
    }

    pub(super) fn get_endpoint(&self, server: usize) -> &Endpoint {
        &self.settings.servers[server].endpoint
    }

    pub(super) fn get_source_endpoint(&self, route: &Route) -> Result<&Endpoint> {
        let source = self.sources.iter().find(|source| source.name == route.source);
        source.map(|source| &source.endpoint).ok_or_else(|| fatal!("`{}` has no source", route.label))
    }

    /// The indices of the servers that may receive the route's records.
    pub(super) fn list_servers(&self, route: &Route) -> Range<usize> {
        route.get_fixed_server().map_or(0..self.settings.servers.len(), |server| server..server + 1)
    }

    /// A handle for all rows of `table_ref`, with no key.
    pub(super) fn build_target_table(&self, table_ref: &TableRef) -> TargetTable {
        TargetTable {
            endpoint: self.get_endpoint(table_ref.server).clone(),
            table: table_ref.table.clone(),
            condition: None,
            keyset: Keyset { columns: Vec::new() },
            key_is_unique: false,
        }
    }

    pub(super) fn get_writer_count(&self) -> usize {
        let default_count = (DEFAULT_WRITERS_PER_SERVER * self.settings.servers.len()).min(MAX_DEFAULT_WRITERS);
        self.settings.concurrency.unwrap_or(default_count)
    }

    /// Returns the destination id of each of `table_refs`. Registers none of them if the route would exceed
    /// `max_tables`, so that a wrong `to` expression creates as few tables as possible.
    pub(super) fn register_tables<'a>(
        &self,
        route_index: usize,
        table_refs: impl Iterator<Item = &'a TableRef>,
    ) -> Result<Vec<u32>> {
        let normalize = |table_ref: &TableRef| self.normalize_table_ref(table_ref.server, &table_ref.table);
        let tables = Vec::from_iter(table_refs.map(|table_ref| (normalize(table_ref), table_ref)));
        self.destinations.register_tables(route_index, &tables, self.settings.max_tables).map_err(|example| {
            fatal!(
                "`to` of `{}` names more than {} tables, such as `{}`. If `to` is wrong, correct it and use \
                 `rowferry reset`; otherwise raise `max_tables` under [target]",
                self.routes[route_index].label,
                self.settings.max_tables,
                example.table
            )
        })
    }

    pub(super) fn is_source_database(&self, server: usize, source_name: &str) -> bool {
        self.source_aliases.get(server).is_some_and(|names| names.iter().any(|name| name == source_name))
    }

    /// The sources that at least one route reads.
    pub(super) fn list_used_sources(&self) -> impl Iterator<Item = &config::DatabaseConfig> {
        self.sources.iter().filter(|source| self.routes.iter().any(|route| route.source == source.name))
    }

    /// Fails if two target servers are the same database.
    pub(super) fn find_source_aliases(&self) -> Result<Vec<Vec<String>>> {
        let servers = &self.settings.servers;
        let sources = Vec::from_iter(self.list_used_sources());
        let databases = servers.iter().chain(sources.iter().copied());
        let endpoints = Vec::from_iter(databases.map(|database| &database.endpoint));
        let aliases = identity::find_aliases(&endpoints)?;
        let mut source_aliases = vec![Vec::new(); servers.len()];
        for (index, &alias) in aliases.iter().enumerate() {
            match index.checked_sub(servers.len()) {
                None if alias != index => return Err(identity::duplicate_error(endpoints[index], endpoints[alias])),
                Some(source) if alias < servers.len() => source_aliases[alias].push(sources[source].name.clone()),
                _ => {}
            }
        }
        Ok(source_aliases)
    }

    /// Two results are equal if and only if the server resolves both names to one table.
    pub(super) fn normalize_table_ref(&self, server: usize, table: &str) -> TableRef {
        let ignores_case = self.ignores_table_case.get(server) == Some(&true);
        TableRef { server, table: if ignores_case { table.to_lowercase() } else { table.to_owned() } }
    }

    pub(super) fn matches_table_pattern(&self, server: usize, pattern: &str, table: &str) -> bool {
        let pattern = self.normalize_table_ref(server, pattern).table;
        WildMatch::new(&pattern).matches(&self.normalize_table_ref(server, table).table)
    }

    /// The name for messages: `orders`, or `eu/orders` on a named server.
    pub(super) fn format_table_name(&self, TableRef { server, table }: &TableRef) -> String {
        let server_name = &self.settings.servers[*server].name;
        if server_name.is_empty() { table.clone() } else { format!("{server_name}/{table}") }
    }

    /// One connection per server. Each connects on first use.
    pub(super) fn create_connections(&self) -> Vec<Connection> {
        let create_connection = |server: &config::DatabaseConfig| {
            Connection::new(&server.endpoint, &["SET foreign_key_checks = 0"]).without_timeout()
        };
        self.settings.servers.iter().map(create_connection).collect()
    }

    /// Starts `items` in order, on one thread per writer. After an error, no further item is started.
    pub(super) fn for_each_parallel<T: Send>(
        &self,
        items: impl IntoIterator<Item = T>,
        process_item: impl Fn(&mut [Connection], T) -> Result<()> + Sync,
    ) -> Result<()> {
        let queue = SegQueue::new();
        for item in items {
            queue.push(item);
        }
        let process_queue = || {
            let mut connections = self.create_connections();
            while let Some(item) = queue.pop() {
                if let Err(error) = process_item(&mut connections, item) {
                    while queue.pop().is_some() {}
                    return Err(error);
                }
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            let thread_count = self.get_writer_count().min(queue.len());
            let threads = Vec::from_iter((0..thread_count).map(|_| scope.spawn(process_queue)));
            for thread in threads {
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            }
            Ok(())
        })
    }
}
