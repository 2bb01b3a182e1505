//! Help, completions and man pages cover every command, and the examples in the help parse.

use crate::support::*;

fn list_commands(job: &Job) -> Vec<String> {
    let help = run_rowferry(job, &["--help"]).stdout;
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1).map_while(|line| line.split(' ').nth(2));
    let commands: Vec<_> = listed.filter(|name| !["", "help"].contains(name)).map(str::to_owned).collect();
    assert!(commands.len() > 10, "{help}");
    commands
}

#[test]
fn every_command_has_examples_that_parse() {
    let job = Job::new(BINARY, "");
    for command in list_commands(&job) {
        let help = run_rowferry(&job, &[&command, "--help"]).stdout;
        let (_, examples) = help.split_once("\nExample").unwrap_or_else(|| panic!("no example in\n{help}"));
        for example in examples.lines().skip(1).filter_map(|line| Some(line.split_once("rowferry ")?.1)) {
            let arguments = example.split(['>', '|', '#', ')']).next().unwrap().split_whitespace();
            // An unknown option or value is rejected before `--help` is parsed, and `--help` prevents execution.
            run_rowferry(&job, &arguments.chain(["--help"]).collect::<Vec<_>>()).assert_exit_code(0);
        }
    }
    run_rowferry(&job, &["--version"]).assert_exit_code(0).assert_stdout_contains(env!("CARGO_PKG_VERSION"));
}

#[test]
fn bash_completes_commands_and_options() {
    let script = r#"source <("$0" completions bash)
        try() { COMP_WORDS=(rowferry "$@"); COMP_CWORD=$#; _rowferry rowferry "${@: -1}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}"; }
        try sta; try run --lim"#;
    let completed = ChildProcess::spawn(std::process::Command::new("bash").args(["-c", script, BINARY])).wait();
    assert_eq!(completed.assert_exit_code(0).stdout, "status\n--limit\n");
}

#[test]
fn every_command_has_man_page() {
    let job = Job::new(BINARY, "");
    run_rowferry(&job, &["man"])
        .assert_exit_code(0)
        .assert_stdout_contains(".TH rowferry 1")
        .assert_stdout_contains("Exit status");
    run_rowferry(&job, &["man", "man1"]).assert_exit_code(0);
    for command in list_commands(&job) {
        assert!(job.read(&format!("man1/rowferry-{command}.1")).contains("Example"));
    }
}
