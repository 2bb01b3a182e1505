//! CSV export that is safe to open in a spreadsheet, and import of files saved by one.

use crate::support::*;

/// Users 1 to 5, all failed and since corrected.
fn create_failed_fixture() -> HttpFixture {
    let fixture = HttpFixture::new(5);
    fixture.set_invalid_emails("1, 2, 3, 4, 5");
    fixture.job.run().assert_totals(done(0).failed(5));
    fixture.restore_emails();
    fixture
}

fn parse_column(csv: &str, name: &str) -> Vec<String> {
    let mut reader = csv::Reader::from_reader(csv.as_bytes());
    let index = reader.headers().unwrap().iter().position(|header| header == name).unwrap();
    sorted(reader.records().map(|record| record.unwrap()[index].to_owned()))
}

#[test]
fn formulas_are_escaped_numbers_are_not_and_both_round_trip() {
    let fixture = HttpFixture::from_sql(
        r#"CREATE TABLE users (name VARCHAR(20) COLLATE utf8mb4_bin, n INT DEFAULT -1, PRIMARY KEY (name, n));
           INSERT INTO users (name) VALUES ('=1+1'), ('@SUM(A1)'), ('-2+3'), ('+A1'), ('\t=1'),
             ('+33612345678'), ('-4.5'), ('a,"b"\nc'), ('''=1+1'), ('''tis')"#,
    );
    fixture.api.inject_faults(|_| Some(Fault::Before(Response::json(400, &json!({"error": "=HYPERLINK(A1)"})))));
    fixture.job.run().assert_totals(done(0).failed(10));
    fixture.job.run_command(&["export", "failures", "--output", "failures.csv"]).assert_exit_code(0);

    let csv = fixture.job.read("failures.csv");
    let keys = parse_column(&csv, "key");
    for cell in ["'=1+1", "'@SUM(A1)", "'-2+3", "'+A1", "'\t=1", "+33612345678", "-4.5", "a,\"b\"\nc"] {
        assert!(keys.iter().any(|key| key == cell), "no {cell:?} in {keys:?}");
    }
    assert_eq!(parse_column(&csv, "key_2"), ["-1"; 10]);
    assert_eq!(parse_column(&csv, "message"), ["'=HYPERLINK(A1)"; 10]);

    fixture.api.clear_faults();
    fixture.job.run_command(&["retry", "--json", "--from", "failures.csv"]).assert_totals(done(10));
}

#[test]
fn key_list_is_read_in_every_spreadsheet_dialect() {
    let files = [
        "key\n2\n4",
        "\u{feff}Table;KEY;note\r\nusers;2;a,b\r\nusers;4;\r\n",
        "note\tKey\n\t2\nx\t4\n",
        "Users to retry,,\n,,\nsource,table,key\n,users,2\n,,\n\n,users,4\n,users,2\n",
    ];
    for file in files {
        let fixture = create_failed_fixture();
        fixture.job.write("list.csv", file);
        fixture.job.run_command(&["retry", "--json", "--from", "list.csv"]).assert_totals(done(2).failed(3));
        assert_eq!(sorted(fixture.api.users().into_iter().map(|user| user.email)), [2, 4].map(format_email));
    }
}

#[test]
fn unknown_key_is_reported_with_line_and_changes_nothing() {
    let fixture = create_failed_fixture();
    fixture.job.write("list.csv", "key\n1\n2\n999\n");
    for command in [&["retry"][..], &["resolve", "--as", "skipped"]] {
        let output = fixture.job.run_command(&[command, &["--from", "list.csv"]].concat());
        output.assert_exit_code(2).assert_stderr_contains("999");
        assert!(output.stderr.contains("line 4") || output.stderr.contains("list.csv:4"), "{output}");
    }
    assert_eq!((fixture.job.run_status().parse_totals(), fixture.api.user_count()), (done(0).failed(5), 0));
}

#[test]
fn misspelled_table_in_key_list_gets_suggestion() {
    let fixture = create_failed_fixture();
    fixture.job.write("list.csv", "table,key\nUSERS,1\n");
    fixture
        .job
        .run_command(&["retry", "--from", "list.csv"])
        .assert_exit_code(2)
        .assert_stderr_contains("no table `USERS`; did you mean `users`?");
}

#[test]
fn missing_or_empty_key_list_selects_no_record() {
    let fixture = create_failed_fixture();
    fixture
        .job
        .run_command(&["retry", "--from", "absent.csv"])
        .assert_exit_code(2)
        .assert_stderr_contains("absent.csv");
    fixture.job.write("emails.csv", "email\nuser1@example.test\n");
    fixture.job.run_command(&["retry", "--from", "emails.csv"]).assert_exit_code(2).assert_stderr_contains("key");
    fixture.job.write("empty.csv", "key\n");
    fixture.job.run_command(&["retry", "--from", "empty.csv"]);
    assert_eq!(fixture.api.user_count(), 0);
}

#[test]
fn utf16_key_list_is_read() {
    for to_bytes in [u16::to_le_bytes, u16::to_be_bytes] {
        let fixture = create_failed_fixture();
        let text = "\u{feff}Les clés\r\nnote\tkey\r\né\t2\r\n\t4\r\n";
        fixture.job.write("list.csv", Vec::from_iter(text.encode_utf16().flat_map(to_bytes)));
        fixture.job.run_command(&["retry", "--json", "--from", "list.csv"]).assert_totals(done(2).failed(3));
    }
}

#[test]
fn large_key_list_is_streamed() {
    const LIST_BYTES: usize = 100 << 20;
    const PRINT_PEAK_KIB: &str = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=sys.stderr); \
                                  print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)";
    let fixture = create_failed_fixture();
    let line = format!("2,{}\n", "x".repeat(10_000));
    fixture.job.write("list.csv", format!("key,message\n{}4,\n", line.repeat(LIST_BYTES / line.len())));
    let mut command = std::process::Command::new("python3");
    command.args(["-c", PRINT_PEAK_KIB, BINARY, "resolve", "job.toml", "--as", "skipped", "--from", "list.csv"]);
    let peak_kib = ChildProcess::spawn(command.current_dir(fixture.job.path("")))
        .wait()
        .assert_exit_code(0)
        .parse_json()
        .as_u64()
        .unwrap();
    assert_eq!(query_causes(&fixture.job, "skipped"), ["2 operator", "4 operator"]);
    assert!(peak_kib < 80 << 10, "the peak memory was {peak_kib} KiB");
}
