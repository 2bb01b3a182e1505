//! Opens the ledger for the commands that write to it.

use std::path::Path;

use crate::control;
use crate::error::{Result, fatal};
use crate::ledger::{Ledger, Lock};
use crate::report::{Status, TableFilter};

/// Opens the ledger for writing. Returns `None` if the job has never run.
pub fn open_ledger(state_directory: &Path) -> Result<Option<Ledger>> {
    if !state_directory.exists() {
        return Ok(None);
    }
    Ok(Ledger::open(Lock::acquire_for_writing(state_directory)?)?.into_ledger())
}

pub fn open_existing_ledger(state_directory: &Path) -> Result<Ledger> {
    open_ledger(state_directory)?.ok_or_else(|| control::missing_ledger_error(state_directory))
}

pub fn load_status(ledger: &Ledger) -> Result<Status> {
    Status::from_ledger(ledger, &TableFilter::default(), None)
}

/// Creates an empty ledger, which is deleted when the returned directory is dropped.
pub fn create_temporary_ledger() -> Result<(Ledger, tempfile::TempDir)> {
    let directory =
        tempfile::tempdir().map_err(|error| fatal!("cannot create a temporary directory: {error}; set TMPDIR"))?;
    Ok((Ledger::create(Lock::acquire_for_writing(directory.path())?)?, directory))
}
