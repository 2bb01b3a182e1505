//! Detects changes to the type or collation of a key column. The ledger's key ranges are valid only while the server
//! sorts and formats keys as it did when they were read.

use crate::binding::{BoundJob, BoundTable};
use crate::error::{Result, usage};
use crate::ledger::Ledger;
use crate::mysql::{Column, Connection, Keyset, Type};

const SAMPLED_CHUNK_COUNT: usize = 20;
pub const RECOVERY_HINT: &str = "Change the key column back, or archive the ledger with `rowferry reset JOB --yes` and use \
                          `rowferry run JOB --adopt`";

/// The part of a column's type that decides the order and the text of its values. Widening a column changes neither.
pub fn describe_order(column: &Column) -> String {
    let collation = column.collation.as_deref().unwrap_or_default().replace("utf8mb3", "utf8");
    match &column.ty {
        Type::Integer { .. } | Type::Year | Type::Bit { .. } => "an integer".to_owned(),
        Type::Decimal { scale: places, .. } => format!("a decimal with {places} places"),
        Type::Text { .. } => format!("text in {collation}"),
        Type::Binary { fixed: false, .. } => "variable-length binary".to_owned(),
        // Without the closing parenthesis, so that the stored value remains a prefix when labels are appended.
        Type::Enum(_) | Type::Set(_) => column.sql_type.trim_suffix(')').to_owned(),
        _ => column.sql_type.split(" /*").next().unwrap_or_default().to_owned(),
    }
}

/// Whether `current` is the ENUM or SET type `stored` with labels appended.
pub fn is_compatible(stored: &str, current: &str) -> bool {
    stored.ends_with('\'') && current.strip_prefix(stored).is_some_and(|labels| labels.starts_with(','))
}

/// For a ledger with no stored key types: checks on the server that sampled keys are still within their chunks' ranges.
pub fn check_ranges(bound_job: &BoundJob, table: &BoundTable, ledger: &Ledger) -> Result<()> {
    let source = &table.source;
    let label = source.format_label();
    let Some((id, _)) = ledger.load_tables()?.into_iter().find(|(_, checkpoint)| checkpoint.format_label() == label)
    else {
        return Ok(());
    };
    let mut connection = Connection::read_only(&bound_job.job.source.databases[table.source_index].endpoint);
    let ranges = ledger.load_headers(id)?.into_iter().filter_map(|(chunk, header)| Some((chunk, header.range?)));
    for (chunk, key_range) in fastrand::choose_multiple(ranges, SAMPLED_CHUNK_COUNT) {
        let keys = ledger.load_keys(chunk)?;
        let sample = keys.iter().step_by(keys.len().div_ceil(Keyset::MAX_IN_LIST_LENGTH / 10).max(1)).collect();
        if !keys.is_empty() && source.count_outside(&mut connection, &sample, &key_range)? > 0 {
            return Err(usage!(
                "the source orders the key {} of `{label}` differently than when the ledger was written, so its type \
                 or collation has changed, and records would be sent twice. {RECOVERY_HINT}",
                source.format_key_columns()
            ));
        }
    }
    Ok(())
}
