//! The options, output and exit status of `work`.

use super::console::Console;
use super::environment::get_env_var;
use super::exit_status::ExitStatus;
use super::signals::install_signal_handlers;
use super::{allocator, arguments, output};
use crate::commands::worker::{self, QueueOptions};
use crate::error::Result;
use crate::report::{format_count, format_quantity};

pub fn build_queue_options(url: &str, arguments: &arguments::QueueArgs) -> QueueOptions {
    QueueOptions {
        url: url.to_owned(),
        name: arguments.queue_name.clone(),
        password: get_env_var("ROWFERRY_QUEUE_PASSWORD"),
        ca_file: arguments.queue_ca_file.clone(),
    }
}

pub fn execute_work(console: &Console, arguments: &arguments::Work) -> Result<ExitStatus> {
    let job = allocator::load_job(&arguments.job)?;
    let run_handle = install_signal_handlers()?;
    let queue = build_queue_options(&arguments.queue, &arguments.queue_options);
    let counts = worker::run_worker(job, &queue, &run_handle.cancellation)?;
    if console.json {
        output::write_line(&serde_json::json!(counts).to_string())?;
    }
    let is_interrupted = run_handle.cancellation.is_cancelled();
    console.print_summary(&format!(
        "{}. This worker processed {} and delivered {}.",
        if is_interrupted { "Interrupted" } else { "The run has ended" },
        format_quantity(counts.read, "record"),
        format_count(counts.done)
    ))?;
    Ok(if is_interrupted { ExitStatus::Interrupted } else { ExitStatus::Success })
}
