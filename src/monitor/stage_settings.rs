//! The settings that determine the thread count and the maximum rate of each stage.

use super::Bottleneck;
use crate::config::SourceConfig;
use crate::targets::{Capabilities, TargetLimits};
use crate::threads::{ASSOCIATION_WRITER_COUNT, get_transformer_count};

pub struct StageSettings<'a> {
    pub source: &'a SourceConfig,
    pub capabilities: Capabilities,
    pub limits: TargetLimits,
}

impl StageSettings<'_> {
    /// The thread count of a stage other than `Target`.
    pub fn get_thread_count(&self, stage: Bottleneck) -> usize {
        let Self { source, limits, .. } = self;
        match stage {
            Bottleneck::Source => source.readers.unwrap_or(limits.reader_count) * source.databases.len(),
            Bottleneck::Transform => get_transformer_count(),
            Bottleneck::Association => ASSOCIATION_WRITER_COUNT,
            _ => 1,
        }
    }

    /// The result is stored in ledgers and compared with later results.
    pub(super) fn describe_rate_settings(&self) -> String {
        let Self { source, limits, .. } = self;
        let send_settings = (limits.concurrency, limits.max_write_batch_size, limits.requests_per_second);
        format!("{:?}", (send_settings, source.readers, source.chunk_rows, source.throttle_config.max_rows_per_second))
    }
}
