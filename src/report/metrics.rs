//! Formats a status in the Prometheus text format. Every metric is a gauge, because `retry` can decrease a count.

use super::status::{Status, TableStatus};

struct Sample {
    /// Comma-separated `name="value"` pairs; may be empty.
    labels: String,
    value: f64,
}

pub fn format_metrics(status: &Status) -> String {
    let mut by_state = Vec::new();
    let mut by_cause = Vec::new();
    let mut read = Vec::new();
    let mut expected = Vec::new();
    for table in &status.tables {
        for (state, count) in table.counts.list_by_state() {
            by_state.push(Sample::for_table(table, count).with_label("state", state));
        }
        for (cause, &count) in &table.causes {
            by_cause.push(Sample::for_table(table, count).with_label("cause", cause));
        }
        read.push(Sample::for_table(table, table.counts.read));
        expected.push(Sample::for_table(table, table.estimated_rows));
    }
    let rate = status.rate.map(Sample::new);
    let stalled = Sample::new(status.stalled_records.as_ref().map_or(0.0, |stalled| stalled.records as f64));
    let eta = status.eta_seconds.map(|seconds| Sample::new(seconds as f64));
    let paused = Sample::new(status.paused.into());
    let waiting = Sample::new(status.wait_reason.is_some().into());
    let complete = Sample::new(status.complete.into());
    let bottleneck = status.bottleneck.map(|stage| Sample::new(1.0).with_label("stage", &stage.get_name()));
    [
        format_gauge("records", "Records in each state.", by_state),
        format_gauge("records_read", "Records read from the source.", read),
        format_gauge("records_expected", "Estimated total number of records.", expected),
        format_gauge("records_by_cause", "Failed, unknown and skipped records.", by_cause),
        format_gauge("records_per_second", "Recent rate at which records reach a final state.", rate),
        format_gauge("records_stuck", "Records in flight for longer than stuck_after.", [stalled]),
        format_gauge("eta_seconds", "Estimated time remaining at the current rate.", eta),
        format_gauge("paused", "1 while the run is paused by tune or by a source load probe.", [paused]),
        format_gauge("waiting", "1 while any part of the run is paused or waits for a server.", [waiting]),
        format_gauge("complete", "1 when every table is complete.", [complete]),
        format_gauge("limited_by", "1 for the stage that limits throughput.", bottleneck),
    ]
    .concat()
}

fn format_gauge(name: &str, help: &str, samples: impl IntoIterator<Item = Sample>) -> String {
    let mut text = format!("# HELP rowferry_{name} {help}\n# TYPE rowferry_{name} gauge\n");
    for Sample { labels, value } in samples {
        if labels.is_empty() {
            text += &format!("rowferry_{name} {value}\n");
        } else {
            text += &format!("rowferry_{name}{{{labels}}} {value}\n");
        }
    }
    text
}

impl Sample {
    fn new(value: f64) -> Self {
        Self { labels: String::new(), value }
    }

    fn for_table(table: &TableStatus, count: u64) -> Self {
        let source = table.source.as_deref().unwrap_or("");
        Self::new(count as f64).with_label("source", source).with_label("table", &table.table)
    }

    fn with_label(mut self, name: &str, value: &str) -> Self {
        if !self.labels.is_empty() {
            self.labels.push(',');
        }
        let escaped_value = value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
        self.labels += &format!("{name}=\"{escaped_value}\"");
        self
    }
}
