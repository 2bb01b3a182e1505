//! The options of a run, and those of them that the ledger keeps until the job is complete.

use crate::error::Result;
use crate::ledger::Ledger;

const ADOPTING_KEY: &str = "adopting";
const REPAIRING_KEY: &str = "repairing";
const QUEUED_KEY: &str = "queued";
pub const DOUBTS_UNLINKED_KEY: &str = "doubting unlinked";

#[derive(Clone, Copy, Debug, Default)]
pub struct RunOptions {
    /// The maximum number of records to send.
    pub limit: Option<u64>,
    pub adopt: bool,
    pub moved: bool,
    /// Association rows are overwritten where they disagree with the ledger.
    pub repair: bool,
    /// Workers deliver, so a record in doubt may have its association row already.
    pub queued: bool,
    /// The operator confirms that the records in doubt are absent, where no lookup can show it.
    pub resends_unknown: bool,
}

/// Which records a run processes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RunScope {
    #[default]
    All,
    /// Only the records that the ledger has as pending.
    Pending,
    /// Only the association rows of the records that are delivered.
    AssociationsOnly,
}

impl RunOptions {
    /// Adds the modes that an interrupted run saved.
    pub fn with_saved_modes(self, ledger: &Ledger) -> Result<Self> {
        let is_saved = |key| Ok(ledger.get_metadata(key)?.unwrap_or(false));
        Ok(Self {
            adopt: self.adopt || is_saved(ADOPTING_KEY)?,
            repair: self.repair || is_saved(REPAIRING_KEY)?,
            queued: self.queued || is_saved(QUEUED_KEY)?,
            ..self
        })
    }

    pub fn save_modes(self, ledger: &Ledger) -> Result<()> {
        if !self.adopt && ledger.get_metadata(ADOPTING_KEY)? == Some(true) {
            ledger.set_metadata(DOUBTS_UNLINKED_KEY, &None::<bool>)?;
        }
        ledger.set_metadata(ADOPTING_KEY, &self.adopt)?;
        ledger.set_metadata(QUEUED_KEY, &self.queued)?;
        ledger.set_metadata(REPAIRING_KEY, &self.repair)
    }
}
