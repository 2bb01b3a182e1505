//! How much work a target accepts at once.

#[derive(Clone, Copy, Debug)]
pub struct TargetLimits {
    pub max_write_batch_size: usize,
    pub max_lookup_batch_size: usize,
    /// `None` selects adaptive concurrency.
    pub concurrency: Option<usize>,
    pub requests_per_second: Option<f64>,
    /// The number of concurrent queries per source that saturates this target.
    pub reader_count: usize,
}
