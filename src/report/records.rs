//! Iterates over the ledger's records, with one chunk in memory at a time.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::error::{Result, suggest_name, usage};
use crate::ledger::{ChunkHeader, Ledger, RecordMetadata, TableCheckpoint};
use crate::record::{ChunkId, Guid, GuidGenerator, State, TableId, split_key};

/// The values of `--table` and `--source`. `None` matches every table or source.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct TableFilter {
    pub table: Option<String>,
    pub source: Option<String>,
}

pub struct LedgerTable {
    pub id: TableId,
    pub checkpoint: TableCheckpoint,
    guid_generator: Option<GuidGenerator>,
}

pub struct RecordView<'a> {
    pub table: &'a LedgerTable,
    pub chunk: ChunkId,
    pub slot: u32,
    pub key: &'a str,
    pub state: State,
    pub metadata: RecordMetadata<'a>,
}

impl TableFilter {
    pub fn load_tables(&self, ledger: &Ledger) -> Result<Vec<LedgerTable>> {
        let mut tables = ledger.load_tables()?;
        let namespace = ledger.get_job_metadata()?.namespace;
        retain_by_name(&mut tables, "source", self.source.as_deref(), |(_, table)| &table.source)?;
        retain_by_name(&mut tables, "table", self.table.as_deref(), |(_, table)| &table.name)?;
        let build_table = |(id, checkpoint): (TableId, TableCheckpoint)| LedgerTable {
            id,
            guid_generator: namespace
                .map(|namespace| GuidGenerator::new(namespace, &checkpoint.source, &checkpoint.name)),
            checkpoint,
        };
        Ok(tables.into_iter().map(build_table).collect())
    }
}

/// Keeps the `items` named `requested_name`, if it is given. If none matches, returns a usage error about `noun`.
pub fn retain_by_name<T>(
    items: &mut Vec<T>,
    noun: &str,
    requested_name: Option<&str>,
    get_name: impl Fn(&T) -> &str,
) -> Result<()> {
    let Some(requested_name) = requested_name else { return Ok(()) };
    if !items.iter().any(|item| get_name(item) == requested_name) {
        let names = items.iter().map(&get_name).filter(|name| !name.is_empty());
        return Err(usage!("the job has no {noun} `{requested_name}`{}", suggest_name(requested_name, names)));
    }
    items.retain(|item| get_name(item) == requested_name);
    Ok(())
}

impl LedgerTable {
    /// Visits the records of each chunk whose header satisfies `includes_chunk`.
    pub fn visit_records(
        &self,
        ledger: &Ledger,
        includes_chunk: impl Fn(&ChunkHeader) -> bool,
        mut visit: impl FnMut(RecordView<'_>) -> Result<()>,
    ) -> Result<()> {
        for (chunk, header) in ledger.load_headers(self.id)? {
            if includes_chunk(&header) {
                self.visit_chunk(ledger, chunk, &mut visit)?;
            }
        }
        Ok(())
    }

    pub fn visit_chunk(
        &self,
        ledger: &Ledger,
        chunk: ChunkId,
        mut visit: impl FnMut(RecordView<'_>) -> Result<()>,
    ) -> Result<()> {
        let records = ledger.load_records(chunk)?;
        let metadata_by_slot = records.metadata_log.resolve_by_slot(&records.states);
        let keys = (0..).zip(records.keys.iter());
        let states = records.states.iter().zip(metadata_by_slot);
        for ((slot, key), (&state, metadata)) in keys.zip(states) {
            visit(RecordView { table: self, chunk, slot, key, state, metadata })?;
        }
        Ok(())
    }
}

impl RecordView<'_> {
    pub fn has_guid(&self, guid: Uuid) -> bool {
        match self.metadata.guid {
            "" => self.table.guid_generator.as_ref().is_some_and(|generator| generator.generate_uuid(self.key) == guid),
            adopted_guid => adopted_guid.parse() == Ok(guid),
        }
    }

    /// Calls `action` with the adopted or derived GUID, or with an empty string if the job has no GUIDs.
    pub fn with_guid<T>(&self, action: impl FnOnce(&str) -> T) -> T {
        match &self.table.guid_generator {
            Some(generator) if self.metadata.guid.is_empty() => {
                action(Guid::as_str(&generator.generate_guid(self.key)))
            }
            _ => action(self.metadata.guid),
        }
    }
}

impl Serialize for RecordView<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct JsonRecord<'a> {
            source: Option<&'a str>,
            table: &'a str,
            key: Vec<Cow<'a, str>>,
            state: &'a str,
            guid: Option<&'a str>,
            remote_id: Option<&'a str>,
            cause: Option<&'a str>,
            message: Option<&'a str>,
        }
        fn none_if_empty(text: &str) -> Option<&str> {
            Some(text).filter(|text| !text.is_empty())
        }
        self.with_guid(|guid| {
            let json_record = JsonRecord {
                source: none_if_empty(&self.table.checkpoint.source),
                table: &self.table.checkpoint.name,
                key: split_key(self.key).collect(),
                state: self.state.name(),
                guid: none_if_empty(guid),
                remote_id: none_if_empty(self.metadata.remote_id),
                cause: none_if_empty(self.metadata.cause),
                message: none_if_empty(self.metadata.cause).map(|_| self.metadata.message),
            };
            json_record.serialize(serializer)
        })
    }
}
