//! Reads environment variables.

use crate::secret;

pub fn get_env_var(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

/// Subprocesses inherit the environment and may print it. Short values and paths, such as `PWD`, are not secrets.
pub fn register_environment_secrets() {
    const MIN_SECRET_BYTES: usize = 8;
    for (name, value) in std::env::vars_os() {
        if let Some(value) = value.to_str()
            && value.len() >= MIN_SECRET_BYTES
            && !value.starts_with('/')
            && secret::is_secret_name(&name.to_string_lossy())
        {
            secret::register_secret(value);
        }
    }
}
