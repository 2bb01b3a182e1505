//! Omissions are the parts of a source table's definition that its target table lacks. This module checks them against
//! `allow_loss`, and records them in the ledger for `status`.

use std::collections::BTreeSet;

use crate::config::mysql::Loss;
use crate::error::{Result, usage};
use crate::ledger::Ledger;
use crate::mysql::schema::{EncryptionDefaults, TableInfo};
use crate::mysql::{Connection, Omission, OmissionKind, quote_name};
use crate::targets::mysql::MysqlTarget;
use crate::targets::mysql::dialect::get_encryption_option;
use crate::targets::mysql::route::{Route, TableRef};

const MAX_LISTED_LOSSES: usize = 10;
/// A list of partitions can have thousands of entries.
const MAX_DEFINITION_BYTES: usize = 300;

pub fn build_omission(table: String, source_table: &str, kind: OmissionKind, sql: &str) -> Omission {
    let mut definition = sql.trim().replace('\n', "");
    if definition.len() > MAX_DEFINITION_BYTES {
        definition.replace_range(definition.floor_char_boundary(MAX_DEFINITION_BYTES).., "...");
    }
    Omission { table, source_table: source_table.to_owned(), kind, definition, replacement: None }
}

/// A system-versioned table loses its history, because only the current version of each row is copied.
pub fn find_history(target: &MysqlTarget, route: &Route, table_ref: &TableRef) -> Option<Omission> {
    let table_info = &route.schema.table_info;
    if !table_info.is_system_versioned {
        return None;
    }
    let sql = format!("{} WITH SYSTEM VERSIONING", quote_name(&table_info.name));
    Some(build_omission(target.format_table_name(table_ref), &route.label, OmissionKind::History, &sql))
}

/// Reports only history and encryption. The checks and defaults of an existing table are the user's decision.
pub fn find_in_existing_table(
    target: &MysqlTarget,
    connection: &mut Connection,
    route: &Route,
    table_ref: &TableRef,
) -> Result<Vec<Omission>> {
    let mut omissions = Vec::from_iter(find_history(target, route, table_ref));
    if target.encrypted_routes.contains(&route.label)
        && let Some(table_info) = TableInfo::find(connection, &table_ref.table)?
        && !table_info.is_encrypted(EncryptionDefaults::read(connection)?)
    {
        let option = get_encryption_option(connection.is_mariadb()?);
        omissions.push(build_omission(
            target.format_table_name(table_ref),
            &route.label,
            OmissionKind::Encryption,
            option,
        ));
    }
    Ok(omissions)
}

/// Fails with a usage error if any of `omissions` needs a value that `allow_loss` lacks.
pub fn check_allowed(target: &MysqlTarget, omissions: &[Omission]) -> Result<()> {
    let allowed = &target.settings.allow_loss;
    let mut required = BTreeSet::from_iter(allowed.iter().copied());
    let mut descriptions = BTreeSet::new();
    for omission in omissions {
        if let Some(loss) = get_loss(omission.kind).filter(|loss| !allowed.contains(loss)) {
            required.insert(loss);
            descriptions.insert(format!("`{}` would lack the {}", omission.table, omission.describe()));
        }
    }
    if descriptions.is_empty() {
        return Ok(());
    }
    let unlisted_count = descriptions.len().saturating_sub(MAX_LISTED_LOSSES);
    let mut listed = Vec::from_iter(descriptions.into_iter().take(MAX_LISTED_LOSSES));
    if unlisted_count > 0 {
        listed.push(format!("and {unlisted_count} more"));
    }
    let values = Vec::from_iter(required.into_iter().map(Loss::as_str));
    Err(usage!(
        "in the target, {}. Use a target server or table that supports this, or accept the loss with \
         `allow_loss = {values:?}` under [target]",
        listed.join("; ")
    ))
}

fn get_loss(kind: OmissionKind) -> Option<Loss> {
    match kind {
        OmissionKind::Encryption => Some(Loss::Encryption),
        OmissionKind::Check => Some(Loss::Check),
        OmissionKind::Default => Some(Loss::Default),
        OmissionKind::History => Some(Loss::History),
        _ => None,
    }
}

/// Replaces the recorded omissions of a table that is about to be created.
pub fn replace_recorded(
    target: &MysqlTarget,
    ledger: &Ledger,
    table_ref: &TableRef,
    omissions: &[Omission],
) -> Result<()> {
    let metadata_key = get_metadata_key(target, table_ref);
    if ledger.get_metadata::<Vec<Omission>>(&metadata_key)?.unwrap_or_default() == omissions {
        return Ok(());
    }
    ledger.set_metadata(&metadata_key, &omissions)
}

/// Records and logs those of `omissions` that are new.
pub fn record_omissions(
    target: &MysqlTarget,
    ledger: &Ledger,
    table_ref: &TableRef,
    omissions: Vec<Omission>,
) -> Result<()> {
    if omissions.is_empty() {
        return Ok(());
    }
    let metadata_key = get_metadata_key(target, table_ref);
    let mut recorded: Vec<Omission> = ledger.get_metadata(&metadata_key)?.unwrap_or_default();
    for omission in omissions {
        if recorded.iter().all(|other| (other.kind, &other.definition) != (omission.kind, &omission.definition)) {
            log::warn!("{omission}");
            recorded.push(omission);
        }
    }
    ledger.set_metadata(&metadata_key, &recorded)
}

fn get_metadata_key(target: &MysqlTarget, table_ref: &TableRef) -> String {
    format!("{}{}/{}", Omission::METADATA_PREFIX, target.settings.servers[table_ref.server].name, table_ref.table)
}
