//! Builds a [`SourceTable`] from its configuration, and validates its key, `where` and `select` on the server.

use std::sync::atomic::AtomicUsize;

use super::key::{self, KeyResult};
use super::page::CHUNK_BYTES;
use super::scan_mode::ScanMode;
use super::table::{SelectedColumn, SourceTable};
use crate::config;
use crate::error::{Result, WarningSink};
use crate::mysql::schema::Schema;
use crate::mysql::{Connection, quote_name};
use crate::record::ValueType;

/// The assumed size of a key until some have been read: InnoDB's maximum.
const INITIAL_KEY_BYTES: usize = 3072;

impl SourceTable {
    pub fn new(
        connection: &mut Connection,
        source: &str,
        schema: Schema,
        config: &config::TableConfig,
        may_lack_key: bool,
        warnings: &WarningSink,
    ) -> Result<Self> {
        let key_error = match Self::try_with_key(connection, source, &schema, config, warnings)? {
            KeyResult::Usable(table) => return Ok(table),
            KeyResult::NoUsableKey(error) => error,
        };
        // A GUID is derived from the key, and a row for which `select` fails is isolated by its key.
        let needs_key = !may_lack_key || config.key.is_some() || config.uses_guids() || !config.select.is_empty();
        if needs_key {
            return Err(key_error);
        }
        let table =
            Self::with_scan_mode(connection, source, schema, config, ScanMode::FullScan(Box::default()), warnings)?;
        log::info!(
            "`{}` has no usable key, so it is copied as one unit, from its start if it is interrupted",
            table.format_label()
        );
        Ok(table)
    }

    fn try_with_key(
        connection: &mut Connection,
        source: &str,
        schema: &Schema,
        config: &config::TableConfig,
        warnings: &WarningSink,
    ) -> Result<KeyResult<Self>> {
        let keyset = match key::select_key(connection, schema, config)? {
            KeyResult::Usable(keyset) => keyset,
            KeyResult::NoUsableKey(error) => return Ok(KeyResult::NoUsableKey(error)),
        };
        let table =
            Self::with_scan_mode(connection, source, schema.clone(), config, ScanMode::Keyset(keyset), warnings)?;
        key::validate_key(connection, table, config)
    }

    fn with_scan_mode(
        connection: &mut Connection,
        source: &str,
        schema: Schema,
        config: &config::TableConfig,
        scan_mode: ScanMode,
        warnings: &WarningSink,
    ) -> Result<Self> {
        // On separate lines, so that a trailing SQL comment cannot hide the parenthesis.
        let condition = config.condition.as_ref().map_or("TRUE".to_owned(), |sql| format!("(\n{}\n)", sql.value));
        let average_row_bytes = schema.table_info.data_bytes / schema.table_info.estimated_rows.max(1);
        let index_hint = match &scan_mode {
            ScanMode::Keyset(keyset) => key::format_index_hint(&schema, keyset, warnings),
            ScanMode::FullScan(_) => String::new(),
        };
        let mut table = Self {
            source: source.to_owned(),
            from: format!("FROM {}{index_hint}", quote_name(&schema.table_info.name)),
            selection: scan_mode
                .get_key_columns()
                .iter()
                .map(|key| SelectedColumn { name: key.name.clone(), sql: quote_name(&key.name), kind: key.kind() })
                .collect(),
            row_bytes: AtomicUsize::new(average_row_bytes.min(4096) as usize),
            key_bytes: AtomicUsize::new(INITIAL_KEY_BYTES),
            max_row_bytes: AtomicUsize::new(0),
            chunk_bytes: CHUNK_BYTES,
            computed: Vec::new(),
            copies_all_columns: config.fields.is_none(),
            row_error_column: None,
            condition,
            scan_mode,
            schema,
        };
        if let Some(condition) = &config.condition {
            let result = connection.read_all(&table.format_query("1", "TRUE", "LIMIT 0"), &[ValueType::Integer]);
            result.map_err(|error| {
                if error.is_outage() {
                    error
                } else {
                    condition.location.error(format!("in `{}`: {error}", table.name()))
                }
            })?;
        }
        if !config.select.is_empty() || config.pipe.is_some() {
            table.row_error_column = Some(table.selection.len());
            table.selection.push(SelectedColumn { name: String::new(), sql: "''".to_owned(), kind: ValueType::Text });
        }
        for (name, sql) in &config.select {
            let computed = table.bind_computed_column(connection, name, sql)?;
            table.computed.push(computed);
        }

        Ok(table)
    }
}
