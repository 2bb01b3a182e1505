//! Assigns an id to each destination (a route and a table), and caches its column mapping.

use std::collections::BTreeMap;
use std::sync::Arc;

use hashbrown::HashMap;
use parking_lot::Mutex;

use super::column_mapping::ColumnMapping;
use super::route::TableRef;
use crate::error::Result;

#[derive(Default)]
pub struct DestinationRegistry {
    state: Mutex<RegistryState>,
}

#[derive(Default)]
struct RegistryState {
    /// Indexed by destination id.
    entries: Vec<DestinationEntry>,
    /// Keyed by route index and normalized table name, so that an entry keeps the letter case that was seen first.
    ids_by_route: HashMap<usize, BTreeMap<TableRef, u32>>,
}

#[derive(Clone)]
struct DestinationEntry {
    route_index: usize,
    table_ref: TableRef,
    /// `None` until the table has been found or created.
    mapping: Option<Arc<ColumnMapping>>,
}

impl DestinationRegistry {
    /// Returns the destination id of each of `tables`, which pair a normalized name with the name as written.
    ///
    /// If the route would exceed `max_tables`, registers nothing and returns one of the new tables as the error.
    pub fn register_tables<'a>(
        &self,
        route_index: usize,
        tables: &[(TableRef, &'a TableRef)],
        max_tables: usize,
    ) -> Result<Vec<u32>, &'a TableRef> {
        let RegistryState { entries, ids_by_route } = &mut *self.state.lock();
        let ids = ids_by_route.entry(route_index).or_default();
        let new_tables =
            BTreeMap::from_iter(tables.iter().filter(|(normalized, _)| !ids.contains_key(normalized)).cloned());
        if ids.len() + new_tables.len() > max_tables
            && let Some(&example) = new_tables.values().last()
        {
            return Err(example);
        }
        for (normalized, table_ref) in new_tables {
            ids.insert(normalized, entries.len() as u32);
            entries.push(DestinationEntry { route_index, table_ref: table_ref.clone(), mapping: None });
        }
        Ok(tables.iter().map(|(normalized, _)| ids[normalized]).collect())
    }

    /// The route index and the table of each destination.
    pub fn list_destinations(&self) -> Vec<(usize, TableRef)> {
        self.state.lock().entries.iter().map(|entry| (entry.route_index, entry.table_ref.clone())).collect()
    }

    /// The tables that this run has found or created.
    pub fn list_mappings(&self) -> Vec<(TableRef, Arc<ColumnMapping>)> {
        let entries = &self.state.lock().entries;
        entries.iter().filter_map(|entry| Some((entry.table_ref.clone(), entry.mapping.clone()?))).collect()
    }

    pub fn list_route_tables(&self, route_index: usize) -> Vec<TableRef> {
        let RegistryState { entries, ids_by_route } = &*self.state.lock();
        let ids = ids_by_route.get(&route_index).into_iter().flat_map(BTreeMap::values);
        ids.map(|&id| entries[id as usize].table_ref.clone()).collect()
    }

    pub fn get_table_ref(&self, destination: u32) -> TableRef {
        self.state.lock().entries[destination as usize].table_ref.clone()
    }

    /// On a cache miss, calls `load_mapping` with the route index and the table. A `None` result is not cached.
    pub fn get_or_load_mapping(
        &self,
        destination: u32,
        load_mapping: impl FnOnce(usize, &TableRef) -> Result<Option<ColumnMapping>>,
    ) -> Result<Option<Arc<ColumnMapping>>> {
        let entry = self.state.lock().entries[destination as usize].clone();
        if entry.mapping.is_some() {
            return Ok(entry.mapping);
        }
        let mapping = load_mapping(entry.route_index, &entry.table_ref)?.map(Arc::new);
        self.state.lock().entries[destination as usize].mapping.clone_from(&mapping);
        Ok(mapping)
    }
}
