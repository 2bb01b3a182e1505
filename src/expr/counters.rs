//! Process-wide counters of the values that a filter repaired or accepted leniently, for the run summary.

use std::sync::atomic::{AtomicU64, Ordering};

#[derive(Clone, Copy)]
pub enum FilterCounter {
    PhpPlain,
    PhpRepaired,
    Utf8Repaired,
}

const NAMES: [&str; 3] = ["php_plain", "php_repaired", "utf8_repaired"];

static COUNTS: [AtomicU64; NAMES.len()] = [const { AtomicU64::new(0) }; NAMES.len()];

impl FilterCounter {
    pub fn increment(self) {
        COUNTS[self as usize].fetch_add(1, Ordering::Relaxed);
    }
}

/// The name and value of each counter that is not zero.
pub fn get_filter_counts() -> Vec<(&'static str, u64)> {
    let counts = COUNTS.iter().map(|count| count.load(Ordering::Relaxed));
    NAMES.into_iter().zip(counts).filter(|(_, count)| *count > 0).collect()
}
