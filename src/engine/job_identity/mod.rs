//! The facts that identify a job. They are stored in the ledger, so that it is never used with a different job.
//!
//! The names and values of the facts are a persisted format. A reworded name is added as a new fact, which silently
//! disables its check.

mod address;
mod digest;
mod key_order;

use std::collections::BTreeMap;

pub use address::TargetAddress;
pub use digest::compute_digest;
use serde::{Deserialize, Serialize};

use crate::binding::BoundJob;
use crate::error::{Error, Result, usage};
use crate::ledger::{JobMetadata, Ledger};
use crate::mysql::identity::{duplicate_error, find_aliases};

const METADATA_KEY: &str = "identity";
const TARGET_FACT: &str = "the target";
const NO_ASSOCIATION: &str = "none";

/// The values of the facts, by name. A fact that is not yet in the ledger is added without a check.
#[derive(Default, Serialize, Deserialize)]
pub struct JobIdentity(BTreeMap<String, String>);

struct Fact {
    name: String,
    value: String,
    policy: ChangePolicy,
}

/// What happens when the current value of a fact differs from the stored one.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ChangePolicy {
    Reject,
    AllowIfMoved,
    /// Allowed with `--moved`, or while the job has written nothing to the target.
    AllowIfMovedOrUnused,
    AllowIfSameKeyOrder,
    Warn,
}

/// A change that its policy does not allow.
struct Conflict {
    policy: ChangePolicy,
    message: String,
}

fn collect_facts(bound_job: &BoundJob) -> Result<Vec<Fact>> {
    let format_fingerprint = |text: &str| format!("fingerprint {}", &compute_digest(text)[..12]);
    let mut facts = Vec::new();
    let mut add_fact = |name, value, policy| facts.push(Fact { name, value, policy });
    add_fact(TARGET_FACT.to_owned(), TargetAddress::new(bound_job).redacted, ChangePolicy::AllowIfMovedOrUnused);
    for (table, id) in bound_job.target.get_identity()?.table_ids {
        add_fact(format!("the id of the target table `{table}`"), id, ChangePolicy::AllowIfMovedOrUnused);
    }
    if let Some(namespace) = bound_job.job.guid_namespace {
        add_fact("the GUID namespace".to_owned(), format_fingerprint(&namespace.to_string()), ChangePolicy::Reject);
    }
    for database in &bound_job.job.source.databases {
        let address = database.endpoint.address();
        // Under another source name the same rows would be new records, with new GUIDs.
        add_fact(
            format!("the name of the source at {address}"),
            format!("\"{}\"", database.name),
            ChangePolicy::Reject,
        );
        add_fact(format!("the {}", database.endpoint.role), address, ChangePolicy::AllowIfMoved);
    }
    for table in &bound_job.tables {
        let label = table.source.format_label();
        let association = match &table.association {
            Some(association) => format!("{}/{}", association.endpoint.address(), association.name()),
            None => NO_ASSOCIATION.to_owned(),
        };
        let condition = table.config.condition.as_deref().cloned().unwrap_or_default();
        add_fact(format!("the key of `{label}`"), table.source.format_key_columns(), ChangePolicy::Reject);
        add_fact(
            format!("the destination of `{label}`"),
            format!("{{{}}}", table.config.canonical_routing_settings),
            ChangePolicy::Reject,
        );
        add_fact(format!("the association table of `{label}`"), association, ChangePolicy::AllowIfMoved);
        add_fact(format!("`where` of `{label}`"), format_fingerprint(&condition), ChangePolicy::Warn);
        add_fact(
            format!("`fields` of `{label}`"),
            format_fingerprint(&table.config.canonical_transform_settings),
            ChangePolicy::Warn,
        );
        for column in table.source.get_key_columns() {
            let name = format_key_order_name(&label, &column.name);
            add_fact(name, key_order::describe_order(column), ChangePolicy::AllowIfSameKeyOrder);
        }
    }
    Ok(facts)
}

fn format_key_order_name(label: &str, column: &str) -> String {
    format!("the type of the key column `{column}` of `{label}`")
}

/// One database under two names would give each of its rows two GUIDs.
pub fn check_sources_are_distinct(bound_job: &BoundJob) -> Result<()> {
    let reachable = bound_job
        .job
        .source
        .databases
        .iter()
        .filter(|database| !bound_job.unreachable_sources.contains(&database.name));
    let endpoints = Vec::from_iter(reachable.map(|database| &database.endpoint));
    match find_aliases(&endpoints)?.into_iter().enumerate().find(|(index, alias)| index != alias) {
        Some((index, alias)) => Err(duplicate_error(endpoints[index], endpoints[alias])),
        None => Ok(()),
    }
}

impl JobIdentity {
    /// Compares the job with the stored facts, and returns the identity to save. `is_moved` is the `--moved` flag.
    /// `is_target_unused` returns whether the job has written nothing to the target, in which case it may change.
    pub fn check_against_ledger(
        bound_job: &BoundJob,
        ledger: &Ledger,
        is_moved: bool,
        is_target_unused: impl Fn() -> Result<bool>,
    ) -> Result<Self> {
        let Self(mut values) = ledger.get_metadata(METADATA_KEY)?.unwrap_or_default();
        let lacks_key_order = |table: &&crate::binding::BoundTable| {
            let Some(column) = table.source.get_key_columns().first() else { return false };
            !values.is_empty()
                && !values.contains_key(&format_key_order_name(&table.source.format_label(), &column.name))
        };
        let tables_without_key_order = Vec::from_iter(bound_job.tables.iter().filter(lacks_key_order));
        let address = TargetAddress::new(bound_job);
        let mut conflicts = Vec::new();
        for Fact { name, value, policy } in collect_facts(bound_job)? {
            let Some(stored) = values.insert(name.clone(), value.clone()) else { continue };
            if stored == value {
                continue;
            }
            match policy {
                ChangePolicy::Warn => bound_job.warnings.add_warning(format_args!(
                    "{name} changed since the last run; records that are already done are not updated"
                )),
                ChangePolicy::AllowIfMovedOrUnused if name == TARGET_FACT && address.matches(&stored) => {}
                ChangePolicy::AllowIfSameKeyOrder if key_order::is_compatible(&stored, &value) => {}
                // An association table may be added: reconciliation writes its rows for the records that are done.
                ChangePolicy::AllowIfMoved if is_moved || stored == NO_ASSOCIATION => {
                    log::info!("{name} is now {value}")
                }
                ChangePolicy::AllowIfMovedOrUnused if is_moved || is_target_unused()? => {
                    log::info!("{name} is now {value}")
                }
                _ => {
                    let stored = if name == TARGET_FACT { address.redact_stored(&stored) } else { stored };
                    let message = format!("{name} is {stored} in the ledger, and {value} now");
                    conflicts.push(Conflict { policy, message });
                }
            }
        }
        if !conflicts.is_empty() {
            return Err(create_conflict_error(ledger, &conflicts));
        }
        for table in tables_without_key_order {
            key_order::check_ranges(bound_job, table, ledger)?;
        }
        Ok(Self(values))
    }

    /// Fails if the job's target address differs from the stored one. No other fact is compared.
    pub fn check_target(bound_job: &BoundJob, ledger: &Ledger) -> Result<()> {
        let Self(values) = ledger.get_metadata(METADATA_KEY)?.unwrap_or_default();
        let address = TargetAddress::new(bound_job);
        match values.get(TARGET_FACT) {
            Some(stored) if !address.matches(stored) => Err(usage!(
                "the target is {} in the ledger, and {} now; to empty the current target, first run `rowferry reset` \
                 without --target",
                address.redact_stored(stored),
                address.redacted
            )),
            _ => Ok(()),
        }
    }

    pub fn save_to_ledger(&self, bound_job: &BoundJob, ledger: &Ledger) -> Result<()> {
        let namespace = bound_job
            .job
            .guid_namespace
            .filter(|_| bound_job.job.uses_guids())
            .or(ledger.get_job_metadata()?.namespace);
        ledger.set_metadata(METADATA_KEY, self)?;
        ledger.set_job_metadata(&JobMetadata { namespace, has_remote_ids: bound_job.job.has_remote_ids() })
    }
}

fn create_conflict_error(ledger: &Ledger, conflicts: &[Conflict]) -> Error {
    if let Some(conflict) = conflicts.iter().find(|conflict| conflict.policy == ChangePolicy::AllowIfSameKeyOrder) {
        return usage!("{}, so records could be lost or sent twice. {}", conflict.message, key_order::RECOVERY_HINT);
    }
    let is_move = |conflict: &Conflict| {
        matches!(conflict.policy, ChangePolicy::AllowIfMoved | ChangePolicy::AllowIfMovedOrUnused)
    };
    let hint = if conflicts.iter().all(is_move) {
        "If only the address has changed, run again with --moved"
    } else {
        "Revert the change to the job file"
    };
    usage!(
        "the ledger in {} belongs to another job: {}. {hint}. For a different job, set a separate `state` directory, \
         or start over with `rowferry reset`",
        ledger.directory().display(),
        Vec::from_iter(conflicts.iter().map(|conflict| conflict.message.as_str())).join("; ")
    )
}
