//! Queries a source and its replicas for `max_threads_running`, `max_replica_lag` and `pause_when`.

use std::time::Duration;

use crate::config::SourceThrottleConfig;
use crate::error::Result;
use crate::mysql::{Connection, Endpoint};
use crate::record::ValueType;
use crate::retry::format_duration;

const TIMEOUT: Duration = Duration::from_secs(10);
const SYNTAX_ERROR: u16 = 1064;

pub struct LoadProbe {
    config: SourceThrottleConfig,
    source: Connection,
    replicas: Vec<Connection>,
}

impl LoadProbe {
    pub fn new(config: &SourceThrottleConfig, source: &Endpoint) -> Self {
        let connect = |endpoint: &Endpoint| {
            Connection::read_only(&Endpoint { timeout: endpoint.timeout.min(TIMEOUT), ..endpoint.clone() })
        };
        Self {
            config: config.clone(),
            source: connect(source),
            replicas: config.replicas.iter().map(connect).collect(),
        }
    }

    /// Returns the first reason to pause reads, if any. Every check always runs, so that an invalid setting is reported.
    pub fn get_throttle_reason(&mut self) -> Result<Option<String>> {
        let threads_reason = self.check_threads_running()?;
        let lag_reason = self.check_replica_lag()?;
        let condition_reason = self.check_pause_conditions()?;
        Ok(threads_reason.or(lag_reason).or(condition_reason))
    }

    fn check_threads_running(&mut self) -> Result<Option<String>> {
        let Some(max_threads) = self.config.max_threads_running else { return Ok(None) };
        let status = self.source.query("SHOW GLOBAL STATUS LIKE 'Threads_running'")?.concat();
        let total_count: usize = status.last().and_then(|count| count.parse().ok()).unwrap_or(0);
        // Excludes the thread that runs this query.
        let thread_count = total_count.saturating_sub(1);
        Ok((thread_count > max_threads)
            .then(|| format!("{thread_count} threads are running, and `max_threads_running` is {max_threads}")))
    }

    fn check_replica_lag(&mut self) -> Result<Option<String>> {
        let Some(max_lag) = &self.config.max_replica_lag else { return Ok(None) };
        let replicas =
            if self.replicas.is_empty() { std::slice::from_mut(&mut self.source) } else { &mut self.replicas };
        let mut first_reason = None;
        for replica in replicas {
            let channel_lags = query_replication_lags(replica)?;
            let address = replica.endpoint.address();
            if channel_lags.is_empty() {
                return Err(max_lag
                    .location
                    .error(format!("{address} is not a replica; list the replicas' URLs in `replicas`")));
            }
            let lag_seconds: Option<Vec<u64>> = channel_lags.iter().map(|lag| lag.parse().ok()).collect();
            let reason = match lag_seconds.and_then(|seconds| seconds.into_iter().max()).map(Duration::from_secs) {
                None => Some(format!("replication to {address} has stopped, so its lag is not known")),
                Some(lag) if lag > max_lag.value => Some(format!(
                    "{address} lags by {}, and `max_replica_lag` is {}",
                    format_duration(lag),
                    format_duration(max_lag.value)
                )),
                Some(_) => None,
            };
            first_reason = first_reason.or(reason);
        }
        Ok(first_reason)
    }

    fn check_pause_conditions(&mut self) -> Result<Option<String>> {
        let mut first_reason = None;
        for condition in &self.config.pause_when {
            let sql = condition.trim().trim_end_matches(';');
            let rows =
                match self.source.read_all(&format!("SELECT 1 FROM DUAL WHERE (\n{sql}\n)"), &[ValueType::Integer]) {
                    Ok(rows) => rows,
                    Err(error) if error.is_outage() => return Err(error),
                    Err(error) => {
                        return Err(condition
                            .location
                            .error(format!("{error}; write a condition, or a SELECT of one number")));
                    }
                };
            if !rows.is_empty() && first_reason.is_none() {
                first_reason = Some(format!("`pause_when` is true: {sql}"));
            }
        }
        Ok(first_reason)
    }
}

/// Returns the lag in seconds of each replication channel, or an empty string for a channel that is stopped.
fn query_replication_lags(replica: &mut Connection) -> Result<Vec<String>> {
    let mut execute_query = |sql| replica.query_column(sql, |name| name.starts_with("Seconds_Behind_"));
    // The syntax of MariaDB, then of MySQL 8.0.22 and later.
    for sql in ["SHOW ALL SLAVES STATUS", "SHOW REPLICA STATUS"] {
        match execute_query(sql) {
            Err(error) if error.sql_code == Some(SYNTAX_ERROR) => {}
            result => return result,
        }
    }
    execute_query("SHOW SLAVE STATUS")
}
