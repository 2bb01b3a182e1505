//! Handles association rows that the ledger does not know. They stop the run, unless `--adopt` takes them as done.

use super::job_identity::TargetAddress;
use super::options::{DOUBTS_UNLINKED_KEY, RunOptions};
use super::read_task::{DeliveryStatus, ReadChunk};
use crate::binding::{BoundJob, BoundTable};
use crate::error::{Error, Result, fatal};
use crate::ledger::{Ledger, Mutation, TransitionData};
use crate::mysql::Connection;
use crate::record::{KeyRange, State, StringList};
use crate::targets::association::{AssociationTable, ExistingAssociations, TableOwnership};

const SCAN_PAGE_SIZE: usize = 10_000;

/// The default adopts nothing and looks for no association rows, as a worker must.
#[derive(Default)]
pub struct Adoption {
    options: RunOptions,
    /// Whether each table's association table had rows at the start.
    had_associations: Vec<bool>,
    /// Records with no association row are in doubt: the run whose ledger was lost may have delivered them.
    doubts_unsent: bool,
    /// That doubt cannot be resolved, so they become unknown.
    pub doubts_unlinked: bool,
}

impl Adoption {
    pub fn new(
        bound_job: &BoundJob,
        ledger: &Ledger,
        options: RunOptions,
        had_associations: Vec<bool>,
    ) -> Result<Self> {
        let can_resolve_doubt = bound_job.target.get_capabilities().can_resolve_in_doubt();
        let mut doubts_unlinked = false;
        if options.adopt && !options.resends_unknown && !can_resolve_doubt {
            // Decided once, since the adoption itself adds rows of this job.
            doubts_unlinked = match ledger.get_metadata::<Option<bool>>(DOUBTS_UNLINKED_KEY)?.flatten() {
                Some(doubts_unlinked) => doubts_unlinked,
                None => may_follow_lost_run(bound_job, ledger)?,
            };
            ledger.set_metadata(DOUBTS_UNLINKED_KEY, &Some(doubts_unlinked))?;
        }
        let doubts_unsent = doubts_unlinked || (options.adopt && can_resolve_doubt);
        Ok(Self { options, had_associations, doubts_unsent, doubts_unlinked })
    }

    /// `state` is a pending record's.
    pub fn get_delivery_status(&self, state: State) -> DeliveryStatus {
        if state == State::Sending || self.doubts_unsent { DeliveryStatus::InDoubt } else { DeliveryStatus::Unsent }
    }

    /// Returns the association rows to adopt among records that are about to be sent.
    pub fn find_associations(
        &self,
        (table_index, table): (usize, &BoundTable),
        connection: &mut Connection,
        keys: &StringList,
        bounds: Option<&KeyRange>,
        statuses: &[DeliveryStatus],
    ) -> Result<ExistingAssociations> {
        let had_rows = self.had_associations.get(table_index) == Some(&true);
        let Some(association) = table.association.as_ref().filter(|_| had_rows) else {
            return Ok(ExistingAssociations::default());
        };
        let existing = association.find_existing(connection, keys, bounds)?;
        // A repair puts done records in doubt, and a worker writes association rows before the ledger has its result.
        let may_have_rows = self.options.repair || self.options.queued;
        let is_expected =
            |&index: &u32| may_have_rows && statuses.get(index as usize) == Some(&DeliveryStatus::InDoubt);
        if existing.row_indices.iter().all(is_expected) {
            Ok(ExistingAssociations::default())
        } else if self.options.adopt {
            Ok(existing)
        } else {
            Err(create_unknown_rows_error(association))
        }
    }
}

/// Updates the chunk's statuses, and returns the mutation that makes the `existing` records done.
pub fn adopt_records(
    table: &BoundTable,
    ReadChunk { chunk, statuses, .. }: &mut ReadChunk,
    existing: &ExistingAssociations,
) -> Option<Mutation> {
    let guid_generator = table.transformer.guid_generator.as_ref().filter(|_| !existing.row_indices.is_empty())?;
    let mut foreign_guids = StringList::default();
    for (&row_index, guid) in existing.row_indices.iter().zip(existing.guids.iter()) {
        let is_own_guid =
            guid_generator.generate_guid(chunk.keys.get(row_index as usize)).as_str().eq_ignore_ascii_case(guid);
        foreign_guids.push(if is_own_guid { "" } else { guid });
        let status = &mut statuses[row_index as usize];
        *status = match status {
            DeliveryStatus::InDoubt if is_own_guid => DeliveryStatus::ValidationRecord,
            _ => DeliveryStatus::Finalized,
        };
    }
    Some(Mutation::SetState {
        chunk: chunk.id,
        slots: existing.row_indices.iter().map(|&row_index| chunk.slots[row_index as usize]).collect(),
        state: State::Done,
        detail: TransitionData::Adopted { guids: foreign_guids, remote_ids: existing.remote_ids.clone() },
    })
}

/// Checks an association table before anything is sent, and returns whether it has rows. It must have none in
/// `unread_ranges`, or none at all if that is `None`.
pub fn check_associations(
    association: &AssociationTable,
    connection: &mut Connection,
    target: &TargetAddress,
    unread_ranges: Option<&[KeyRange]>,
    options: RunOptions,
) -> Result<bool> {
    if association.ownership == TableOwnership::Absent || association.has_rows(connection, None)? != Some(true) {
        return Ok(false);
    }
    if let TableOwnership::Rowferry(recorded_target) = &association.ownership
        && !target.matches(recorded_target)
        && !options.moved
    {
        return Err(fatal!(
            "the association table `{}` was filled for {}, and the target is {}. If that was a test run, \
             drop the table or name another; if it is the same target at a new address, add --moved",
            association.name(),
            target.redact_stored(recorded_target),
            target.redacted
        ));
    }
    let mut has_unknown_rows = unread_ranges.is_none();
    for bounds in unread_ranges.into_iter().flatten() {
        has_unknown_rows |= association.has_rows(connection, Some(bounds))? == Some(true);
    }
    if has_unknown_rows && !options.adopt { Err(create_unknown_rows_error(association)) } else { Ok(true) }
}

fn create_unknown_rows_error(association: &AssociationTable) -> Error {
    fatal!(
        "the association table `{}` has rows that the ledger does not know. If the ledger was lost or is an old copy, \
         `rowferry run JOB --adopt` takes them as done; if they are left from a test run, empty the table",
        association.name()
    )
}

/// False only if every association row is another tool's and no ledger was archived: this job has then sent nothing.
fn may_follow_lost_run(bound_job: &BoundJob, ledger: &Ledger) -> Result<bool> {
    let mut entries = ledger.directory().read_dir().into_iter().flatten().flatten();
    if entries.any(|entry| entry.file_name().to_string_lossy().starts_with("ledger.")) {
        return Ok(true);
    }
    let mut has_rows = false;
    let mut has_own_guid = false;
    for table in &bound_job.tables {
        let (Some(association), Some(guid_generator)) = (&table.association, &table.transformer.guid_generator) else {
            return Ok(true);
        };
        if association.ownership == TableOwnership::Absent {
            continue;
        }
        let mut connection = Connection::read_only(&association.endpoint);
        association.to_target_table().for_each_key_page(SCAN_PAGE_SIZE, |page| {
            has_rows = true;
            if !has_own_guid {
                let existing = association.find_existing(&mut connection, &page.keys, None)?;
                let is_own = |(&index, guid): (&u32, &str)| {
                    guid_generator.generate_guid(page.keys.get(index as usize)).as_str().eq_ignore_ascii_case(guid)
                };
                has_own_guid = existing.row_indices.iter().zip(existing.guids.iter()).any(is_own);
            }
            Ok(())
        })?;
    }
    Ok(has_own_guid || !has_rows)
}
