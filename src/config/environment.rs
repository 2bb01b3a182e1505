//! The environment is a parameter of parsing, so that only the CLI reads the process's variables.

/// Looks up an environment variable.
pub type Environment<'a> = dyn Fn(&str) -> Option<String> + 'a;
