//! `completions` and `man`, which come from the same definition as `--help`.

use std::path::Path;

use clap::CommandFactory;
use clap_complete::Shell;

use super::arguments::Arguments;
use super::output;
use crate::error::{Result, usage};
use crate::report::output_error;

pub fn print_completions(shell: Shell) -> Result<()> {
    // The generator panics on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "rowferry", &mut script);
    output::write(None, |out| out.write_all(&script).map_err(output_error))
}

pub fn write_man_pages(directory: Option<&Path>) -> Result<()> {
    let Some(directory) = directory else {
        return output::write(None, |out| {
            clap_mangen::Man::new(Arguments::command()).render(out).map_err(output_error)
        });
    };
    std::fs::create_dir_all(directory)
        .and_then(|()| clap_mangen::generate_to(Arguments::command(), directory))
        .map_err(|error| usage!("cannot write to {}: {error}; specify a writable directory", directory.display()))
}
