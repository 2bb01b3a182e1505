//! Progress display: bars on a terminal, and otherwise a log line every `LOG_INTERVAL`.

use std::collections::BTreeMap;
use std::time::Duration;

use crossbeam::channel::{self, RecvTimeoutError};
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use crate::commands::progress::ProgressDisplay;
use crate::monitor::{Progress, RunHandle, TableProgress};
use crate::report::{format_count, format_quantity};
use crate::retry::format_duration;

const REDRAW_INTERVAL: Duration = Duration::from_millis(200);
const LOG_INTERVAL: Duration = Duration::from_secs(30);
const MAX_TABLE_BARS: usize = 8;

impl ProgressDisplay for MultiProgress {
    fn show_progress<T>(&self, run_handle: &RunHandle, operation: impl FnOnce() -> T) -> T {
        let (completion_guard, completion) = channel::bounded::<()>(0);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let mut bars = ProgressBars { display: self, by_label: BTreeMap::new() };
                let interval = if self.is_hidden() { LOG_INTERVAL } else { REDRAW_INTERVAL };
                while completion.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
                    let progress = run_handle.get_progress();
                    if self.is_hidden() {
                        log::info!("{}", format_log_line(&progress));
                    } else {
                        bars.redraw(&progress);
                    }
                }
                bars.by_label.values().for_each(ProgressBar::finish_and_clear);
            });
            // Dropping the guard stops the thread, also if `operation` panics.
            let _completion_guard = completion_guard;
            operation()
        })
    }
}

fn format_log_line(progress: &Progress) -> String {
    let total = progress.get_total();
    let expected = format_quantity(total.expected_count, "record");
    format!("{} of about {expected}, {}", format_count(total.counts.count_finalized()), format_details(progress))
}

fn format_details(progress: &Progress) -> String {
    let counts = progress.get_total().counts;
    let mut parts = vec![format!("{}/s", format_count(progress.rate.unwrap_or(0.0).round() as u64))];
    if let Some(eta) = progress.estimate_remaining_time() {
        parts.push(format!("ETA {}", format_duration(eta)));
    }
    for (count, state) in [(counts.failed, "failed"), (counts.unknown, "unknown")] {
        if count > 0 {
            parts.push(format!("{} {state}", format_count(count)));
        }
    }
    if let Some(reason) = &progress.wait_reason {
        parts.push(format!("waiting: {reason}"));
    }
    parts.join(", ")
}

struct ProgressBars<'a> {
    display: &'a MultiProgress,
    /// The bar for the whole job has the empty label.
    by_label: BTreeMap<String, ProgressBar>,
}

impl ProgressBars<'_> {
    fn redraw(&mut self, progress: &Progress) {
        let is_active = |table: &&TableProgress| progress.tables.len() > 1 && table.counts.pending > 0;
        let active_tables: Vec<_> = progress.tables.iter().filter(is_active).take(MAX_TABLE_BARS).collect();
        let is_stale = |label: &String| !label.is_empty() && active_tables.iter().all(|table| table.label != *label);
        for (_, bar) in self.by_label.extract_if(.., |label, _| is_stale(label)) {
            bar.finish_and_clear();
            self.display.remove(&bar);
        }
        let total = match &progress.tables[..] {
            [only_table] => only_table.clone(),
            _ => progress.get_total(),
        };
        self.update_bar("", &total).set_message(format_details(progress));
        for table in active_tables {
            self.update_bar(&table.label, table);
        }
    }

    fn update_bar(&mut self, label: &str, table: &TableProgress) -> &ProgressBar {
        const TEMPLATE: &str = "{prefix:12!} [{bar:20}] {percent:>3}% {human_pos:>11}  {wide_msg}";
        let bar = self.by_label.entry(label.to_owned()).or_insert_with(|| {
            let style = ProgressStyle::with_template(TEMPLATE).unwrap_or_else(|_| ProgressStyle::default_bar());
            self.display.add(ProgressBar::new(0).with_style(style.progress_chars("=> ")))
        });
        bar.set_prefix(table.label.clone());
        bar.set_length(table.expected_count.max(1));
        bar.set_position(table.counts.count_finalized());
        bar
    }
}
