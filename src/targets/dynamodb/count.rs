//! Counts the items of tables with a parallel scan, because DescribeTable's `ItemCount` lags by hours.

use std::thread;
use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};

use super::context::DynamoDbContext;
use super::route::TableName;
use crate::cancellation::CancellationToken;
use crate::error::{Result, fatal};
use crate::targets::TableSummary;

const MAX_SCAN_SEGMENTS: usize = 8;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ScanResponse {
    count: u64,
    last_evaluated_key: Option<Value>,
}

/// Skips a target table if a source table outside `selected_indices` may write to it.
pub fn summarize_tables(
    context: &DynamoDbContext,
    selected_indices: &[usize],
    cancellation: &CancellationToken,
) -> Result<Vec<TableSummary>> {
    let routes = &context.routes;
    let schemas = context.schemas.read().clone();
    let mut summaries = Vec::new();
    for (destination, schema) in (0..).zip(schemas) {
        let source_indices: Vec<usize> =
            (0..routes.len()).filter(|&index| routes[index].may_write_to(&schema.name)).collect();
        if !source_indices.iter().all(|index| selected_indices.contains(index)) {
            continue;
        }
        summaries.push(TableSummary {
            name: schema.name.clone(),
            row_count: count_items(context, &schema.name, cancellation)?,
            key_checksum: 0,
            destinations: vec![destination],
            is_routed: source_indices.iter().any(|&index| matches!(routes[index].table_name, TableName::PerRecord(_))),
            source_table_indices: source_indices,
            mysql_table: None,
        });
    }
    Ok(summaries)
}

fn count_items(context: &DynamoDbContext, table_name: &str, cancellation: &CancellationToken) -> Result<u64> {
    log::info!("counting the items of `{table_name}`");
    let segment_count = context.config.concurrency.map_or(MAX_SCAN_SEGMENTS, |limit| limit.min(MAX_SCAN_SEGMENTS));
    let request_interval =
        context.config.max_requests_per_second.map(|rate| Duration::from_secs_f64(segment_count as f64 / rate));
    let count_segment = |segment_index: usize| {
        let client = context.client_config.create_client();
        let mut item_count = 0;
        let mut request = json!({
            "TableName": table_name,
            "Select": "COUNT",
            "ConsistentRead": true,
            "Segment": segment_index,
            "TotalSegments": segment_count,
        });
        loop {
            let response: ScanResponse =
                client.read_with_retries("Scan", table_name, &request, context.max_outage, cancellation, Ok)?;
            item_count += response.count;
            let Some(last_key) = response.last_evaluated_key else { return Ok(item_count) };
            request["ExclusiveStartKey"] = last_key;
            if !cancellation.sleep(request_interval.unwrap_or_default()) {
                return Err(fatal!("the scan of `{table_name}` was cancelled"));
            }
        }
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..segment_count).map(|index| scope.spawn(move || count_segment(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))).sum()
    })
}
