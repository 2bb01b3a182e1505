//! User-supplied programs as pipes and command targets, including faulty ones.

mod command;
mod pipe;

use crate::support::*;

/// Each fault of `child.py`, and a fragment of the resulting message.
const PROCESS_FAULTS: [(&str, &str); 5] = [
    ("die", "cannot go on"),
    ("hang", "did not answer within"),
    ("print_garbage", "Connecting..."),
    ("wrong_id", "with the `id`"),
    ("extra_result", "wrong number of results"),
];

/// Commands that fail the startup handshake, each with a fragment of the resulting message.
const INVALID_COMMANDS: [(&str, &str); 4] = [
    ("['./absent']", "cannot be started"),
    ("['python3', '-c', 'import absent_sdk']", "No module named 'absent_sdk'"),
    ("['cat']", "write other output to stderr"),
    ("['python3', '-c', 'import sys; print(sys.stdin.read())']", "flush"),
];

fn read_requests(job: &Job) -> Vec<Value> {
    read_child_lines(job, "requests").iter().map(|line| serde_json::from_str(line).unwrap()).collect()
}
