//! The state directory: location, locking, corruption and full disks.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use rowferry_test_support::job::NAMESPACE;

use crate::support::*;

#[test]
fn state_directory_is_private_and_relative_to_job_file() {
    let fixture = HttpFixture::new(3);
    let working_directory = tempfile::tempdir().unwrap();
    let mut command = Command::new(BINARY);
    command.arg("run").arg(fixture.job.path("job.toml")).current_dir(&working_directory);
    ChildProcess::spawn(command.env_clear().env("GUID_NAMESPACE", NAMESPACE)).wait().assert_exit_code(0);

    assert_eq!(fs::metadata(fixture.job.state_directory()).unwrap().permissions().mode() & 0o777, 0o700);
    assert_eq!(fs::read_dir(&working_directory).unwrap().count(), 0);
}

#[test]
fn second_process_on_same_state_reports_owner_pid() {
    let fixture = HttpFixture::new(20);
    let (run, latch) = fixture.start_and_block(5);
    for arguments in [&["run"][..], &["retry"], &["reset", "--yes"]] {
        fixture.job.run_command(arguments).assert_exit_code(1).assert_stderr_contains(&run.id().to_string());
    }
    latch.open();
    run.wait().assert_totals(done(20));
    fixture.assert_exactly_once();
}

/// Copies the job file and its state to a new directory, to simulate another host.
fn clone_job(job: &Job) -> Job {
    let fixture = Job::new(BINARY, &job.read("job.toml"));
    copy_directory(&job.state_directory(), &fixture.state_directory());
    fixture
}

#[test]
fn state_copied_after_kill_resumes_in_another_directory() {
    let fixture = HttpFixture::batched(300).with_lookup();
    assert!(fixture.job.run_crashing_at("sent:12").was_killed());
    HttpFixture { job: clone_job(&fixture.job), ..fixture }.assert_completes(300);
}

#[test]
fn advisory_lock_blocks_second_host() {
    let fixture = HttpFixture::new(50);
    fixture.job.run_command(&["run", "--limit", "5"]).assert_exit_code(0);
    let second = clone_job(&fixture.job);
    let (run, latch) = fixture.start_and_block(5);
    second.run().assert_exit_code(1).assert_stderr_contains("lock");
    latch.open();
    run.wait().assert_totals(done(50));
    fixture.assert_exactly_once();
}

#[test]
fn losing_advisory_lock_stops_run() {
    let server = mysql::Server::start(mysql::Flavor::MariaDb, &mysql::Options::default());
    let fixture = HttpFixture::from_parts(server.create_database(), Api::start(Config::default())).with_users(5000);
    fixture.job.set("target.max_requests_per_second = 20");
    fixture.db.execute("INSTALL SONAME 'metadata_lock_info'");
    let mut run = fixture.job.start();
    run.wait_until("the run has started writing", || fixture.api.user_count() > 0);

    let locks =
        "SELECT thread_id, table_schema FROM information_schema.metadata_lock_info WHERE lock_type = 'User lock'";
    let lock = fixture.db.query_rows(locks).remove(0);
    assert_eq!(fixture.db.query_value(&format!("KILL {}; SELECT GET_LOCK('{}', 10)", lock[0], lock[1])), "1");
    run.wait().assert_exit_code(1).assert_stderr_contains("lock");
    fixture.assert_no_failed_or_unknown();
}

#[test]
fn corrupt_state_is_reported_and_recovered_by_reset_and_adopt() {
    let corruptions: [fn(&Path); 3] = [
        |file| fs::write(file, vec![0xA5; fs::read(file).unwrap().len()]).unwrap(),
        |file| fs::write(file, "").unwrap(),
        |file| {
            File::options().write(true).open(file).and_then(|file| file.set_len(file.metadata()?.len() / 2)).unwrap()
        },
    ];
    for corrupt in corruptions {
        let fixture = HttpFixture::batched(100).with_lookup();
        fixture.job.run_command(&["run", "--limit", "60"]).assert_exit_code(0);
        list_files(&fixture.job.state_directory()).iter().for_each(|file| corrupt(file));

        for command in ["run", "status", "run"] {
            fixture
                .job
                .run_command(&[command])
                .assert_exit_code(1)
                .assert_stderr_contains("damaged")
                .assert_stderr_contains("reset");
        }
        assert_eq!(fixture.api.user_count(), 60);
        fixture.job.run_command(&["reset", "--yes"]).assert_exit_code(0);
        fixture.job.run_command(&["run", "--json", "--adopt"]).assert_totals(done(100));
        fixture.assert_exactly_once();
    }
}

#[test]
fn deleting_or_truncating_any_state_file_causes_no_duplicate() {
    // Without an association table, only the ledger prevents duplicates.
    let fixture = HttpFixture::batched(500).with("source.chunk_rows = 20");
    fixture.job.unset("table.association");
    fixture.job.run().assert_totals(done(500));

    for file in list_files(&fixture.job.state_directory()) {
        let bytes = fs::read(&file).unwrap();
        for truncated_length in [None, Some(0), Some(bytes.len() / 3), Some(bytes.len() * 2 / 3)] {
            let copy = clone_job(&fixture.job);
            let path = copy.state_directory().join(file.strip_prefix(fixture.job.state_directory()).unwrap());
            truncated_length
                .map_or_else(|| fs::remove_file(&path), |length| fs::write(&path, &bytes[..length]))
                .unwrap();
            let output = copy.run();
            std::assert_matches!(output.status.code(), Some(0 | 1), "{file:?} cut to {truncated_length:?}\n{output}");
            assert_eq!(fixture.api.user_count(), 500, "{file:?} cut to {truncated_length:?}\n{output}");
        }
    }
}

#[test]
fn state_path_that_is_not_directory_is_rejected() {
    let fixture = HttpFixture::new(3).with("state = 'occupied'");
    fixture.job.write("occupied", "precious");
    fixture.job.run().assert_error_exit().assert_stderr_contains("occupied");
    assert_eq!((fixture.job.read("occupied").as_str(), fixture.api.user_count()), ("precious", 0));
}

#[test]
fn reset_requires_yes_and_rerun_uses_same_guids() {
    let fixture = HttpFixture::new(5);
    fixture.job.unset("table.association");
    fixture.job.run().assert_totals(done(5));
    fixture.job.run_command(&["reset"]).assert_exit_code(2).assert_stderr_contains("--yes");
    assert_eq!(fixture.job.run_status().parse_totals(), done(5));

    fixture.job.run_command(&["reset", "--yes"]).assert_exit_code(0);
    assert!(!list_files(&fixture.job.state_directory()).is_empty(), "the old ledger was not kept");
    fixture.job.run().assert_totals(done(5));
    let guids: Vec<_> = fixture.api.users().into_iter().map(|user| user.guid).collect();
    assert_eq!(sorted(&guids[..5]), sorted(&guids[5..]));
}

/// A small file system, unmounted when this is dropped or the process dies.
struct SmallDisk(Child);

impl SmallDisk {
    /// Returns `None` if the user lacks permission to mount.
    fn mount(directory: &Path) -> Option<Self> {
        fs::create_dir_all(directory).unwrap();
        let script =
            r#"mount -t tmpfs -o size=48m,mode=700 none "$0" && echo mounted && { read -r _; umount -l "$0"; }"#;
        let mut shell = Command::new("sh");
        shell.args(["-c", script]).arg(directory).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut disk = Self(shell.process_group(0).spawn().unwrap());
        BufReader::new(disk.0.stdout.take()?).lines().next().map(|_| disk)
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}

/// A job whose ledger outgrows the available disk space.
fn create_large_job() -> HttpFixture {
    HttpFixture::batched(3000).with_lookup().with("source.chunk_rows = 50\ntarget.concurrency = 2")
}

/// Runs with a limit on the size of files, which makes the ledger's writes fail as a full disk would.
fn run_with_file_size_limit(fixture: &HttpFixture) {
    let mut shell = Command::new("/bin/sh");
    shell
        .args(["-c", r#"trap '' XFSZ; ulimit -f 64; exec "$0" run job.toml"#, BINARY])
        .current_dir(fixture.job.path(""));
    ChildProcess::spawn(shell.env_clear().env("GUID_NAMESPACE", NAMESPACE)).wait().assert_exit_code(1);
}

#[test]
fn ledger_write_failure_stops_run_and_loses_no_record() {
    let fixture = create_large_job();
    run_with_file_size_limit(&fixture);
    assert!(fixture.api.user_count() < 3000);
    fixture.assert_completes(3000);
}

#[test]
fn low_or_full_disk_stops_run_and_loses_no_record() {
    for filler_bytes in [24 << 20, 48 << 20] {
        let fixture = create_large_job().with("target.max_requests_per_second = 50");
        let disk = SmallDisk::mount(&fixture.job.path("state"));
        if disk.is_some() {
            let (run, latch) = fixture.start_and_block(10);
            // The larger file is expected to fail with `ENOSPC`.
            let _ = fs::write(fixture.job.path("state/ballast"), vec![1; filler_bytes]);
            latch.open();
            run.wait().assert_exit_code(1).assert_stderr_contains("state");
            fs::remove_file(fixture.job.path("state/ballast")).unwrap();
        } else {
            run_with_file_size_limit(&fixture);
        }
        assert!(fixture.api.user_count() < 3000);
        fixture.job.unset("target.max_requests_per_second");
        fixture.assert_completes(3000);
    }
}

#[test]
fn long_keys_resume_and_create_no_sled_blob_files() {
    let fixture = MysqlFixture::new(
        "CREATE TABLE t (id VARBINARY(3000) PRIMARY KEY) ROW_FORMAT = DYNAMIC;
         INSERT INTO t SELECT CONCAT(RANDOM_BYTES(1000), RANDOM_BYTES(1000), RANDOM_BYTES(1000)) FROM seq_1_to_100",
    )
    .with("source.chunk_rows = 2");
    fixture.job.run_command(&["run", "--json", "--limit", "60"]).assert_totals(done(60));
    fixture.job.run().assert_totals(done(100));
    assert_eq!(list_files(&fixture.job.state_directory().join("ledger/sled/blobs")), [] as [&Path; 0]);
    assert_eq!(fixture.job.query(&["--state", "done"]).len(), 100);
    fixture.assert_equal("t");
}

#[test]
fn status_works_on_full_disk() {
    // The user namespace lets any user mount, and the mount ends with the script.
    const SCRIPT: &str = "mv state saved && mkdir state && mount -t tmpfs -o size=8m tmpfs state && cp -a saved/job state \
                          && { cat /dev/zero > state/filler; TMPDIR=state \"$0\" status job.toml --json; }";
    let fixture = HttpFixture::new(5);
    fixture.set_invalid_emails("2");
    fixture.job.run().assert_totals(done(4).failed(1));
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--mount", "sh", "-c", SCRIPT, BINARY]).current_dir(fixture.job.path(""));
    let output = ChildProcess::spawn(command.env("LC_ALL", "C")).wait();
    assert_eq!(output.assert_exit_code(0).assert_stderr_contains("No space left").parse_totals(), done(4).failed(1));
}
