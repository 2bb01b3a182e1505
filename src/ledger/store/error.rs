//! The store's errors. Each names the state directory and the operator's next step.

use std::fmt::Display;
use std::path::Path;

use crate::error::{Error, fatal};

pub fn build_corruption_error(state_directory: &Path, cause: impl Display) -> Error {
    fatal!(
        "the ledger in {} is damaged: {cause}. Nothing was sent. Restore the directory from a backup, or archive it \
         with `rowferry reset JOB --yes`; then continue with `rowferry run JOB --adopt`",
        state_directory.display()
    )
}

pub fn build_open_error(state_directory: &Path, cause: impl Display) -> Error {
    fatal!("cannot open the ledger in {}: {cause}; check the directory's owner and its disk", state_directory.display())
}

pub fn build_write_error(state_directory: &Path, cause: impl Display) -> Error {
    fatal!("cannot write the ledger in {}: {cause}; check the disk, and run again", state_directory.display())
}
