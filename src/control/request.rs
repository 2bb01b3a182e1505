//! The requests of the control protocol. Their serialized form is shared with other releases.

use serde::{Deserialize, Serialize};

use crate::report::{ExportKind, RecordSelector, TableFilter};
use crate::throttle::SettingOverride;

#[derive(Serialize, Deserialize)]
pub struct ControlRequest {
    #[serde(rename = "topic")]
    pub command: ControlCommand,
    pub filter: TableFilter,
    pub as_json: bool,
    /// The job file as the client named it, for suggested commands. Earlier releases do not send it.
    #[serde(default)]
    pub job_path: String,
}

#[derive(Serialize, Deserialize)]
pub enum ControlCommand {
    Status,
    Query(RecordSelector),
    Export(ExportKind),
    Tune(Vec<SettingOverride>),
    Report { title: String },
}
