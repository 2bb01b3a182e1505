//! Machine-readable output. serde derives most of these names from Rust identifiers.

use std::collections::BTreeSet;

use rowferry_test_support::redis::Redis;

use super::*;

/// The member paths of JSON documents, each after the name of its command.
#[derive(Default)]
struct MemberPaths(BTreeSet<String>);

impl MemberPaths {
    fn add_document(&mut self, path: &str, value: &Value) {
        match value {
            // The members of `record` are the user's, and those of `capacities` depend on timing.
            Value::Object(members) if !path.ends_with(".record") && !path.ends_with(".capacities") => {
                for (name, member) in members {
                    self.0.insert(format!("{path}.{name}"));
                    self.add_document(&format!("{path}.{name}"), member);
                }
            }
            Value::Array(items) => items.iter().for_each(|item| self.add_document(&format!("{path}[]"), item)),
            // These strings are enumeration values.
            Value::String(text) if [".severity", ".difference", ".kind"].iter().any(|end| path.ends_with(end)) => {
                self.0.insert(format!("{path} = {text}"));
            }
            _ => {}
        }
    }

    fn add_command(&mut self, job: &Job, arguments: &[&str]) {
        self.add_document(arguments[0], &job.run_command(&[arguments, &["--json"]].concat()).parse_json());
    }
}

#[test]
fn mysql_job_json_members_match_snapshot() {
    let fixture = MysqlFixture::with_target_schema(
        "CREATE TABLE t (id INT PRIMARY KEY, s VARCHAR(50));
         INSERT INTO t VALUES (1, 'a'), (2, 'b'), (3, 'far too long'), (4, 'a:1:{i:0;s:6:\"n\";}'), (5, 'Ã©'), (6, 'f');
         CREATE TABLE child (id INT PRIMARY KEY, parent INT, extra INT, KEY (extra), FOREIGN KEY (parent) REFERENCES t (id));
         INSERT INTO child VALUES (1, 3, 0)",
        "CREATE TABLE t (id INT PRIMARY KEY, s VARCHAR(6)); INSERT INTO t VALUES (6, 'other')",
    );
    let fixture = fixture.with(
        "target.on_conflict = 'keep'\ntable.set.s = '{{ row.s | fix_utf8 | php(plain=true, repair=true) | string }}'",
    );
    let fixture = fixture.append_toml("[[table]]\nname = 'child'\ndrop = ['extra']");
    let job = &fixture.job;
    let mut paths = MemberPaths::default();
    job.run_command(&["run", "--limit", "1"]).assert_exit_code(0);
    paths.add_command(job, &["plan", "--all"]);
    paths.add_command(job, &["run"]);
    paths.add_command(job, &["status"]);
    paths.add_command(job, &["query", "--key", "3"]);
    paths.add_command(job, &["export", "failures"]);
    fixture
        .target
        .execute("DELETE FROM t WHERE id = 1; UPDATE t SET s = 'x' WHERE id = 2; INSERT INTO t VALUES (9, '')");
    paths.add_command(job, &["verify", "--wait=0", "--kept"]);
    fixture.source.execute("UPDATE t SET s = 'far too long' WHERE id = 1");
    paths.add_command(job, &["verify", "--wait=0", "--repair"]);
    paths.add_command(job, &["reset", "--target", "--yes"]);
    job.set("table.name = 'absent'");
    paths.add_command(job, &["plan"]);
    assert_snapshot("json-copy", paths.0);
}

#[test]
fn running_job_json_members_and_metrics_match_snapshot() {
    let fixture = HttpFixture::new(4).with("target.concurrency = 1\nstuck_after = '200ms'");
    fixture.set_invalid_emails("2");
    let job = &fixture.job;
    let latch = fixture.block_after(3);
    let mut paths = MemberPaths::default();
    let mut run = job.spawn(&["run", "--json", "--listen", "127.0.0.1:0"]);
    run.wait_until("a request is blocked", || latch.arrival_count() > 0);
    paths.add_command(job, &["tune", "concurrency=2", "max_requests_per_second=900", "max_rows_per_second=800"]);
    run.wait_until("a record is stuck", || {
        let status = job.run_status().parse_json();
        status["stuck"].is_object() && status["failed"] == 1 && status["limited_by"] == "target"
    });
    let status = job.run_status().parse_json();
    paths.add_document("status", &status);
    paths.0.insert(format!("status.tuned = {}", status["tuned"]));
    assert!(job.state_directory().join("socket").exists());

    let port = run.read_stderr().split("http://127.0.0.1:").nth(1).unwrap().split('/').next().unwrap().to_owned();
    let agent = ureq::Agent::from(ureq::Agent::config_builder().proxy(None).build());
    let fetch_body = |path: &str| {
        agent.get(format!("http://127.0.0.1:{port}{path}")).call().unwrap().body_mut().read_to_string().unwrap()
    };
    paths.add_document("/status", &serde_json::from_str(&fetch_body("/status")).unwrap());
    let metrics = fetch_body("/metrics");
    latch.open();
    run.wait().assert_totals(done(3).failed(1));

    // Whether a metric without labels has a sample depends on timing.
    let series = metrics.lines().filter_map(|line| {
        line.strip_prefix("# TYPE ").or(line.split_inclusive('}').next().filter(|start| start.ends_with('}')))
    });
    assert_snapshot("metrics", sorted(series.map(str::to_owned)));
    assert_snapshot("json-running", paths.0);
}

#[test]
fn worker_json_members_are_unchanged() {
    let fixture = HttpFixture::new(3).with("target.idempotent = true");
    let redis = Redis::start();
    let coordinator = fixture.job.spawn(&["run", "--json", "--queue", &redis.url()]);
    let counts = fixture.job.run_command(&["work", "--json", "--queue", &redis.url()]).assert_exit_code(0).parse_json();
    assert_eq!(counts, json!({"read": 3, "done": 3, "failed": 0, "unknown": 0, "skipped": 0, "pending": 0}));
    coordinator.wait().assert_totals(done(3));
}

#[test]
fn csv_headers_are_unchanged() {
    let fixture = MysqlFixture::new("CREATE TABLE t (a INT, b INT, PRIMARY KEY (a, b)); INSERT INTO t VALUES (1, 2)");
    fixture.job.run().assert_totals(done(1));
    let get_header = |records| {
        fixture.job.run_command(&["export", records]).assert_exit_code(0).stdout.lines().next().unwrap().to_owned()
    };
    assert_eq!(get_header("mappings"), "source,table,key,key_2,guid,remote_id");
    assert_eq!(get_header("failures"), "source,table,key,key_2,guid,state,cause,message");
}

#[test]
fn log_target_and_json_keys_are_unchanged() {
    let fixture = HttpFixture::new(3).with_env("RUST_LOG", "rowferry::record=trace");
    fixture.set_invalid_emails("2");
    let output = fixture.job.run_command(&["run", "--json", "--log-format", "json"]);
    output.assert_totals(done(2).failed(1));
    let entries = Vec::from_iter(output.stderr.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    assert!(entries.iter().any(|entry| entry["message"].as_str().unwrap().contains("http_400")), "{output}");
    for entry in entries {
        assert_eq!(Vec::from_iter(entry.as_object().unwrap().keys()), ["time", "level", "message"]);
    }
}

/// Other tests trigger each cause. This one also catches a bulk replacement that changes both those tests and the
/// source.
#[test]
fn every_persisted_cause_is_string_literal_in_source() {
    let source = include_str!("../../../src/record/cause.rs");
    for cause in include_str!("snapshots/causes.txt").lines() {
        let prefix = cause.trim_end_matches(|character: char| character == 'N' || character.is_ascii_digit());
        let literal = if prefix == cause { format!("=> \"{cause}\",") } else { format!("\"{prefix}{{") };
        assert!(source.contains(&literal), "the cause {cause} is stored in ledgers, and `Cause` has no {literal}");
    }
}
