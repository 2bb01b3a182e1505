//! clap derives these names from Rust identifiers.

use super::*;

/// The flags and enumerated values in the output of `-h`.
fn parse_arguments(help: &str) -> Vec<String> {
    let mut arguments = Vec::<String>::new();
    for line in help.lines().take_while(|line| !line.starts_with("Example")).filter(|line| line.starts_with("  ")) {
        let signature = line.trim_start().split("  ").next().unwrap();
        if signature.starts_with('-') {
            let words = signature.split([' ', ',']).filter(|word| !word.is_empty());
            arguments
                .push(Vec::from_iter(words.map(|word| if word.starts_with('-') { word } else { "VALUE" })).join(" "));
        }
        if let Some((_, values)) = line.split_once("[possible values: ") {
            let name = if signature.starts_with('-') { arguments.pop().unwrap() } else { "VALUE".to_owned() };
            arguments.extend(values.split(']').next().unwrap().split(", ").map(|value| name.replace("VALUE", value)));
        }
    }
    arguments
}

#[test]
fn commands_flags_and_values_match_snapshot() {
    let job = Job::new(BINARY, "");
    let help = run_rowferry(&job, &["-h"]).assert_exit_code(0).stdout.clone();
    let command_lines = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let global_arguments = parse_arguments(&help);
    let mut lines = Vec::new();
    for command in command_lines.map_while(|line| line.split_whitespace().next()).filter(|name| *name != "help") {
        let mut arguments = parse_arguments(&run_rowferry(&job, &[command, "-h"]).assert_exit_code(0).stdout);
        arguments.retain(|argument| !global_arguments.contains(argument));
        lines.push(command.to_owned());
        lines.extend(arguments.iter().map(|argument| format!("{command} {argument}")));
    }
    assert_snapshot("cli", sorted([global_arguments, lines].concat()));
}
