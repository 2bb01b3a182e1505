//! Measures a run: the busy time of each stage, the bottleneck, the throughput, and the records that are stalled.

mod bottleneck;
pub mod progress;
mod run_profile;
mod stage_metrics;
mod stage_settings;
mod stalled;
mod throughput;

pub use bottleneck::{Bottleneck, BottleneckScores};
pub use progress::{Progress, RunHandle, TableProgress};
pub use run_profile::{RunProfile, RunProfiler};
pub use stage_metrics::StageMetrics;
pub use stage_settings::StageSettings;
pub use stalled::StalledRecords;
pub use throughput::{ThroughputHistory, ThroughputSample};
