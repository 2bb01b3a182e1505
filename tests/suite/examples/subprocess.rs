//! The `pipe` and `command` examples, with their Python programs.

use std::process::Command;

use rowferry_test_support::job::done;
use rowferry_test_support::mysql::mariadb;

use super::{Account, assert_associations_match, assert_failed, load_example};

#[test]
fn pipe_example_modifies_fails_and_skips_rows() {
    let ((db, job), target) = (load_example("pipe.toml", 4), mariadb().create_database());
    db.execute("UPDATE users SET email = ELT(id, 'zoe@Bücher.example', 'nobody', 'a@b..c') WHERE id IN (1, 2, 3)");
    job.write("pipe.py", include_str!("../../../examples/pipe.py"));
    let job = job.env("TARGET_URL", target.url());

    job.run().assert_totals(done(2).failed(2).skipped(1));

    assert_failed(&job, "2", "pipe", "not an email address");
    assert_failed(&job, "3", "pipe", "not a domain name");
    assert_eq!(
        target.query_column("SELECT CONCAT_WS(' ', email, domain, first_name) FROM users ORDER BY id"),
        ["zoe@xn--bcher-kva.example xn--bcher-kva.example Zoë", "User4@example.com example.com Zoë"]
    );
}

#[test]
fn command_example_delivers_each_user_once_after_kill() {
    let (db, job) = load_example("command.toml", 250);
    db.execute("UPDATE users SET email = IF(id = 3, 'user1@example.com', 'nobody') WHERE id IN (3, 4)");
    job.write("command.py", include_str!("../../../examples/command.py"));
    let job = job.env("ACCOUNTS_FILE", "accounts.db");

    assert!(job.run_crashing_at("sent:2").was_killed());
    job.run().assert_totals(done(248).failed(2));

    assert_failed(&job, "3", "conflict", "UNIQUE");
    assert_failed(&job, "4", "rejected", "not an email address");
    let list_accounts_script = "import json, sqlite3, sys
print(json.dumps(list(sqlite3.connect(sys.argv[1]).execute('SELECT email, guid, CAST(id AS TEXT) FROM account'))))";
    let output =
        Command::new("python3").args(["-c", list_accounts_script]).arg(job.path("accounts.db")).output().unwrap();
    let rows: Vec<[String; 3]> = serde_json::from_slice(&output.stdout).unwrap();
    let accounts = rows.into_iter().map(|[email, guid, id]| Account { email, guid, id });
    assert_associations_match(&db, "user_account", "remote_id", accounts.collect());
}
