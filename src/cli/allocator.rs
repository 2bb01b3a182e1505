//! Limits the freed memory that the process retains: enough to reuse for chunks, but not the buffers of large rows.
//!
//! The MySQL driver pools its buffers. glibc keeps what is freed in each of up to eight arenas for every core, and
//! raises that amount to twice the largest block ever freed. Both take their limits only from the environment, which a
//! running process cannot safely change.

use std::env;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use super::environment::get_env_var;
use crate::config::Job;
use crate::error::Result;

/// A chunk and an `INSERT` of ordinary rows fit within these limits, so their memory is reused without page faults.
const DEFAULT_LIMITS: &[(&str, usize)] = &[
    ("MYSQL_ASYNC_BUFFER_SIZE_CAP", 1280 << 10),
    ("MALLOC_MMAP_THRESHOLD_", 5 << 20),
    ("MALLOC_TRIM_THRESHOLD_", 10 << 20),
    ("MALLOC_ARENA_MAX", 4),
];

/// Lower limits cause more page faults, so they apply only to jobs with many sources.
const MANY_SOURCE_LIMITS: &[(&str, usize)] =
    &[("MYSQL_ASYNC_BUFFER_SIZE_CAP", 64 << 10), ("MALLOC_MMAP_THRESHOLD_", 128 << 10)];

/// Frees one 8 MiB block. If the limits are not set, glibc then retains up to twice that amount for reuse.
pub fn raise_trim_threshold() {
    drop(std::hint::black_box(Vec::<u8>::with_capacity(8 << 20)));
}

/// May re-execute this process with the limits set, so it must be called before any side effect.
pub fn load_job(path: &Path) -> Result<Job> {
    // A job file that is a pipe can be read only once.
    if !path.is_file() {
        restart_with_limits(DEFAULT_LIMITS);
        return Job::load(path, &get_env_var);
    }
    let job = Job::load(path, &get_env_var)?;
    restart_with_limits(if job.source.has_many_databases() { MANY_SOURCE_LIMITS } else { DEFAULT_LIMITS });
    Ok(job)
}

/// Returns only if every variable in `limits` is already set, or `exec` fails.
fn restart_with_limits(limits: &[(&str, usize)]) {
    let missing_variables = limits.iter().filter(|(name, _)| env::var_os(name).is_none());
    let missing_variables = Vec::from_iter(missing_variables.map(|(name, value)| (name, value.to_string())));
    if missing_variables.is_empty() {
        return;
    }
    let mut arguments = env::args_os();
    let program_name = arguments.next().unwrap_or_default();
    let error = match env::current_exe() {
        Ok(executable) => Command::new(executable).arg0(program_name).args(arguments).envs(missing_variables).exec(),
        Err(error) => error,
    };
    log::warn!("cannot restart with allocator limits: {error}; continuing without them");
}
