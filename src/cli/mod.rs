//! The command-line interface: the only module that reads the environment, prints or exits.

mod allocator;
mod arguments;
mod console;
mod docs;
mod environment;
mod exit_status;
mod logging;
mod output;
mod plan;
mod progress;
mod reset;
mod run;
mod signals;
mod verify;
mod worker;

use std::path::Path;
use std::process::ExitCode;

use self::console::Console;
use arguments::{Arguments, Command, ExportKind, TableSelectionArgs};
use clap::Parser;
use environment::{get_env_var, register_environment_secrets};
use exit_status::ExitStatus;
use rustix::process::{Resource, getrlimit, setrlimit};

use crate::commands::init;
use crate::config::{Job, SourceOptions};
use crate::control::{self, ControlCommand, ControlRequest};
use crate::error::{ErrorKind, Result};
use crate::subprocess::watchdog;
use crate::{failpoint, report};

pub fn main() -> ExitCode {
    if std::env::args_os().skip(1).eq([watchdog::ARGUMENT]) {
        watchdog::run_watchdog();
        return ExitCode::SUCCESS;
    }
    let arguments = Arguments::parse();
    prepare_process();
    let mut console = match logging::init_logger(arguments.log_file.as_deref(), arguments.log_format) {
        Ok(log_writer) => Console { json: arguments.json, log_writer },
        Err(error) => {
            eprintln!("error: {error}");
            return ExitCode::from(ExitStatus::Usage as u8);
        }
    };
    let exit_status = execute_command(&console, arguments.command).unwrap_or_else(|error| {
        console.log_writer.write_fatal_error(&error.message);
        if error.kind == ErrorKind::Usage { ExitStatus::Usage } else { ExitStatus::Error }
    });
    log::logger().flush();
    ExitCode::from(exit_status as u8)
}

fn prepare_process() {
    #[expect(deprecated, reason = "the provider with post-quantum algorithms needs CMake to build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    allocator::raise_trim_threshold();
    // Every sender has a connection, and the usual soft limit is 1,024 file descriptors.
    let mut file_limit = getrlimit(Resource::Nofile);
    file_limit.current = file_limit.maximum;
    let _ = setrlimit(Resource::Nofile, file_limit);
    register_environment_secrets();
    if let Some(setting) = get_env_var("ROWFERRY_CRASH_AT") {
        failpoint::enable_failpoint(&setting);
    }
}

fn execute_command(console: &Console, command: Command) -> Result<ExitStatus> {
    match command {
        Command::Init(arguments) => execute_init(console, arguments),
        Command::Completions { shell } => docs::print_completions(shell).map(|()| ExitStatus::Success),
        Command::Man { directory } => docs::write_man_pages(directory.as_deref()).map(|()| ExitStatus::Success),
        Command::Plan(arguments) => plan::execute_plan(console, &arguments),
        Command::Run(arguments) => run::execute_run(console, &arguments),
        Command::Work(arguments) => worker::execute_work(console, &arguments),
        Command::Retry(arguments) => run::execute_retry(console, &arguments),
        Command::Resolve(arguments) => run::execute_resolve(console, &arguments),
        Command::Verify(arguments) => verify::execute_verify(console, &arguments),
        Command::Reset(arguments) => reset::execute_reset(console, &arguments),
        Command::Status(tables) => send_request(console, &tables, ControlCommand::Status, None),
        Command::Report(arguments) => {
            let command = ControlCommand::Report { title: report::get_page_title(&arguments.tables.job) };
            send_request(console, &arguments.tables, command, arguments.output.as_deref())
        }
        Command::Tune(arguments) => {
            let tables = TableSelectionArgs::for_all_tables(arguments.job);
            send_request(console, &tables, ControlCommand::Tune(arguments.settings), None)
        }
        Command::Query(arguments) => {
            let command = ControlCommand::Query(arguments.selector_args.into_selector());
            send_request(console, &arguments.tables, command, None)
        }
        Command::Export(arguments) => {
            let kind = match arguments.records {
                ExportKind::Failures => report::ExportKind::Failures,
                ExportKind::Mappings => report::ExportKind::Mappings,
            };
            send_request(console, &arguments.tables, ControlCommand::Export(kind), arguments.output.as_deref())
        }
    }
}

fn send_request(
    console: &Console,
    tables: &TableSelectionArgs,
    command: ControlCommand,
    output_path: Option<&Path>,
) -> Result<ExitStatus> {
    let state_directory = Job::load_state_directory(&tables.job, &get_env_var)?;
    let job_path = tables.job.display().to_string();
    let request = ControlRequest { command, filter: tables.to_filter(), as_json: console.json, job_path };
    output::write(output_path, |out| control::execute_request(&state_directory, &request, out))?;
    Ok(ExitStatus::Success)
}

fn execute_init(console: &Console, arguments: arguments::Init) -> Result<ExitStatus> {
    let arguments::Init { source: url, table, target, tls, ca_file } = arguments;
    let job_file = init::generate_job_file(&SourceOptions { url, tls, ca_file }, &table, target, &get_env_var)?;
    let text = if console.json { serde_json::json!({ "job": job_file }).to_string() } else { job_file };
    output::write_line(text.trim_end())?;
    Ok(ExitStatus::Success)
}
