//! Classifies the comparison of one record and selects its repair. Pure: no I/O and no clock.

use super::ledger_state::{LedgerRecord, LedgerStatus};
use super::mismatch::MismatchKind;
use super::snapshot::AssociationStatus;
use crate::engine::requests::LookupResult;
use crate::record::State;
use crate::targets::RecordOutcome;

pub struct ClassifiedMismatch {
    pub kind: MismatchKind,
    pub columns: Vec<String>,
    pub message: String,
    pub repair_action: RepairAction,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RepairAction {
    None,
    /// The repair run delivers the record as an undelivered one.
    Deliver,
    /// The record is marked as in doubt, so the repair run looks it up before sending it.
    Resend,
    /// The repair run writes the association row.
    WriteAssociation,
    Overwrite,
}

impl ClassifiedMismatch {
    fn missing(message: &str, repair_action: RepairAction) -> Self {
        Self { kind: MismatchKind::Missing, columns: Vec::new(), message: message.to_owned(), repair_action }
    }

    fn different(columns: &[&str], message: String, repair_action: RepairAction) -> Self {
        let columns = columns.iter().map(|&column| column.to_owned()).collect();
        Self { kind: MismatchKind::Different, columns, message, repair_action }
    }
}

/// Returns `None` if everything that could be compared matches.
pub fn classify_record(
    record: &LedgerRecord,
    lookup_result: &LookupResult,
    association_status: &AssociationStatus,
    includes_kept: bool,
) -> Option<ClassifiedMismatch> {
    use AssociationStatus::{Absent, Equal, NotConfigured};

    let is_undelivered =
        matches!(record.status, LedgerStatus::Unrecorded | LedgerStatus::Pending | LedgerStatus::PipeSkipped);
    // A run sends only GUIDs that are derived from keys, so it cannot resend a record with an adopted GUID.
    let resend_action = if record.adopted_guid.is_empty() { RepairAction::Resend } else { RepairAction::None };
    let association_action = if record.has_valid_guid() { RepairAction::WriteAssociation } else { RepairAction::None };
    let mismatch = match (record.status, &lookup_result.outcome, association_status) {
        (LedgerStatus::Excluded(_), _, Absent | NotConfigured) | (LedgerStatus::Excluded(State::Skipped), ..) => {
            return None;
        }
        (LedgerStatus::Excluded(state), ..) => {
            let message = format!("the record has an association row, but its ledger state is {}", state.name());
            ClassifiedMismatch::different(&[], message, RepairAction::None)
        }
        (LedgerStatus::Done | LedgerStatus::Kept, RecordOutcome::Rejected(error), _) => {
            let message = format!("cannot transform the current source row: {}", error.message);
            ClassifiedMismatch::different(&[], message, RepairAction::None)
        }
        (LedgerStatus::Done | LedgerStatus::Kept, RecordOutcome::Absent, _) => {
            ClassifiedMismatch::missing("the record is not in the target", resend_action)
        }
        (_, RecordOutcome::Absent, _)
        | (_, RecordOutcome::Rejected(_) | RecordOutcome::NotSent, Absent | NotConfigured)
            if is_undelivered =>
        {
            ClassifiedMismatch::missing("the record has not been delivered", RepairAction::Deliver)
        }
        (status, RecordOutcome::Different(error), _) => {
            let is_kept = status == LedgerStatus::Kept && !includes_kept;
            ClassifiedMismatch {
                kind: if is_kept { MismatchKind::Kept } else { MismatchKind::Different },
                columns: lookup_result.diff.columns.clone(),
                message: error.message.clone(),
                repair_action: if is_kept { RepairAction::None } else { RepairAction::Overwrite },
            }
        }
        (LedgerStatus::Kept, ..) => return None,
        (LedgerStatus::Done, ..)
            if !lookup_result.remote_id.is_empty() && lookup_result.remote_id != record.remote_id =>
        {
            let message = format!(
                "the remote id is `{}` in the target and `{}` in the ledger",
                lookup_result.remote_id, record.remote_id
            );
            ClassifiedMismatch::different(&["remote_id"], message, resend_action)
        }
        (.., Absent) => {
            let repair_action = if is_undelivered { RepairAction::Deliver } else { association_action };
            ClassifiedMismatch::missing("the record has no association row", repair_action)
        }
        (.., AssociationStatus::Different { column, stored_value }) => {
            let repair_action = if is_undelivered { RepairAction::None } else { association_action };
            let message = format!("the association row has the unexpected {column} `{stored_value}`");
            ClassifiedMismatch::different(&[column], message, repair_action)
        }
        (.., Equal | NotConfigured) => return None,
    };
    Some(mismatch)
}
