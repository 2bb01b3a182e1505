//! Distributed runs: a coordinator owns the ledger and splits the work into assignments, which workers claim from a
//! Redis stream.
//!
//! Invariants:
//! - Only the ledger is authoritative. Redis may lose any data at any time, which only causes repeated work.
//! - An assignment is posted only after a commit has marked its records as `Sending`. An assignment that is claimed a
//!   second time is in doubt.
//! - Only the result from an assignment's current owner is accepted. A change of owner does not stop a stalled worker
//!   from sending, so the target must be idempotent.

mod assignment;
mod coordinator;
mod protocol;
mod redis_client;
mod worker;
mod worker_session;

pub use coordinator::QueueConfig;
pub use redis_client::RedisEndpoint;
pub use worker::run_worker;

use crate::config::{Job, TargetConfig};
use crate::error::{Result, usage};

/// Fails if the job's target is not idempotent, or if Redis is unreachable or too old.
pub fn validate_queue_support(job: &Job, endpoint: &RedisEndpoint) -> Result<()> {
    let is_idempotent = match &job.target {
        TargetConfig::Http(http) => http.idempotent,
        TargetConfig::Command(command) => command.idempotent,
        TargetConfig::Mysql(_) | TargetConfig::DynamoDb(_) => true,
    };
    if !is_idempotent {
        return Err(usage!(
            "--queue requires an idempotent target: a stalled worker may still send records that another worker has \
             claimed, and a lookup cannot prevent that. If the target is idempotent, set `idempotent = true` under \
             [target]; otherwise run without --queue"
        ));
    }
    redis_client::QueueClient::new(endpoint).check_version()
}
