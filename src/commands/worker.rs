//! `work`, and the queue options that it shares with `run --queue`.

use std::path::PathBuf;

use crate::cancellation::CancellationToken;
use crate::config::Job;
use crate::distributed::{self, RedisEndpoint};
use crate::error::{Result, usage};
use crate::record::Counts;

pub struct QueueOptions {
    pub url: String,
    pub name: String,
    pub password: Option<String>,
    pub ca_file: Option<PathBuf>,
}

impl QueueOptions {
    /// Also checks that `job` can be distributed to workers.
    pub(super) fn resolve_endpoint(&self, job: &Job) -> Result<RedisEndpoint> {
        let read_file = |path| std::fs::read(path).map_err(|error| usage!("cannot read --queue-ca-file: {error}"));
        let ca_certificates = self.ca_file.as_ref().map(read_file).transpose()?;
        let endpoint = RedisEndpoint::new(&self.url, &self.name, self.password.clone(), ca_certificates)?;
        distributed::validate_queue_support(job, &endpoint)?;
        Ok(endpoint)
    }
}

/// Processes assignments until the run ends or `cancellation` is cancelled. Returns this worker's counts.
pub fn run_worker(job: Job, queue: &QueueOptions, cancellation: &CancellationToken) -> Result<Counts> {
    let endpoint = queue.resolve_endpoint(&job)?;
    distributed::run_worker(job, &endpoint, cancellation)
}
