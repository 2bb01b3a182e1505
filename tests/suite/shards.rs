//! Many sources merged into one target: fair scheduling, bounded resources and source outages.

use std::collections::BTreeSet;
use std::fs;

use rowferry_test_support::dynamodb::{Sink, dynalite};
use rowferry_test_support::mysql::{Flavor, Options, Server};
use rowferry_test_support::proxy::{Proxy, ProxyAction};

use crate::support::*;

/// Source shards, each behind a separate proxy.
struct Shards {
    fixture: DynamoDbFixture,
    sources: Vec<(Database, Proxy)>,
}

impl Shards {
    fn new(server: &Server, shard_count: usize, sql: &str) -> Self {
        let sources = Vec::from_iter((0..shard_count).map(|_| (server.create_database(), Proxy::start(server.port()))));
        let fixture =
            DynamoDbFixture::from_parts(server.create_database(), dynalite().create_table(&["shard:S", "id:N"]))
                .with_update_on_conflict();
        fixture.job.unset("source.url");
        let mut settings = "table.set.shard = '{{ source }}'\n".to_owned();
        for (index, (db, proxy)) in sources.iter().enumerate() {
            db.execute(sql);
            settings += &format!("source.urls.s{index} = '{}'\n", db.url_through(proxy.port()));
        }
        Self { fixture: fixture.with(&settings), sources }
    }

    /// Three shards of 100 rows each.
    fn with_three_sources() -> Self {
        let shards = Self::new(mysql::mariadb(), 3, &build_table_sql(100));
        shards.fixture.job.set("source.chunk_rows = 10");
        shards
    }

    fn proxy(&self, shard: usize) -> &Proxy {
        &self.sources[shard].1
    }

    /// Returns the name and done count of each shard listed by `status`.
    fn query_done_counts(&self) -> Vec<(String, u64)> {
        let status = serde_json::from_str(&self.fixture.job.run_status().stdout).unwrap_or(json!({"tables": []}));
        let line = |table: &Value| (table["source"].as_str().unwrap().to_owned(), table["done"].as_u64().unwrap());
        status["tables"].as_array().unwrap().iter().map(line).collect()
    }

    fn are_complete(&self, shards: &[&str]) -> bool {
        let done = self.query_done_counts();
        shards.iter().all(|&shard| done.contains(&(shard.to_owned(), 100)))
    }

    /// Starts a run, and returns once its first write is blocked.
    fn start_and_block(&self) -> (ChildProcess, Latch) {
        self.start_and_block_from(|_| true)
    }

    /// Starts a run, and returns once a write whose body matches `predicate` is blocked. Later writes block too.
    fn start_and_block_from(&self, predicate: fn(&Value) -> bool) -> (ChildProcess, Latch) {
        let latch = Latch::default();
        let handler_latch = latch.clone();
        self.fixture.proxy.inject_faults(move |call, _| {
            if call.is_write() && (handler_latch.arrival_count() > 0 || predicate(&call.body)) {
                handler_latch.wait();
            }
            None
        });
        let mut run = self.fixture.job.start();
        run.wait_until("a write is blocked", || latch.arrival_count() > 0);
        (run, latch)
    }

    #[track_caller]
    fn assert_each_sent_once(&self, run: ChildProcess) {
        assert_eq!(run.wait().assert_totals(done(300)).parse_json()["complete"], true);
        assert_eq!(self.fixture.table.count_items(), 300);
        assert_eq!(
            self.fixture.proxy.filter_calls("BatchWriteItem").iter().map(|call| call.item_count()).sum::<usize>(),
            300
        );
    }
}

/// Reads the field `name` from `/proc/PID/status`, or 0 if the process has exited.
fn read_process_status(run: &ChildProcess, name: &str) -> usize {
    let status = fs::read_to_string(format!("/proc/{}/status", run.id())).unwrap_or_default();
    status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok()).unwrap_or(0)
}

#[test]
fn forty_sources_are_read_round_robin_with_bounded_threads_and_connections() {
    let server = Server::start(Flavor::MariaDb, &Options::default());
    let shards = Shards::new(&server, 40, &build_table_sql(100));
    shards.fixture.job.set("source.chunk_rows = 10\ntarget.concurrency = 4");
    let (run, latch) = shards.start_and_block();
    assert!(
        (16..40).contains(&read_process_status(&run, "Threads:")),
        "{} threads",
        read_process_status(&run, "Threads:")
    );
    assert_eq!(shards.query_done_counts().len(), 40);
    latch.open();
    run.wait().assert_totals(done(4000));
    assert_eq!(shards.fixture.table.count_items(), 4000);

    let batches = shards.fixture.proxy.filter_calls("BatchWriteItem");
    let get_shard =
        |body: &Value| body["RequestItems"][&shards.fixture.table.name][0]["PutRequest"]["Item"]["shard"].to_string();
    for (index, half) in batches.chunks(200).enumerate() {
        assert_eq!(BTreeSet::from_iter(half.iter().map(|call| get_shard(&call.body))).len(), 40, "in half {index}");
    }
    // Three connections per shard: the advisory lock, the reader and the test's session.
    let max_connections =
        shards.fixture.db.query_rows("SHOW GLOBAL STATUS LIKE 'Max_used_connections'")[0][1].parse::<usize>().unwrap();
    assert!(max_connections <= 3 * 40 + 10, "{max_connections} connections");
}

#[test]
fn source_down_at_startup_blocks_no_other_and_joins_after_recovery() {
    let shards = Shards::with_three_sources();
    shards.proxy(0).stop();
    let mut run = shards.fixture.job.start();
    run.wait_until("the other shards are complete", || shards.are_complete(&["s1", "s2"]));
    let status = shards.fixture.job.run_status().parse_json();
    assert!(status["complete"] == false && status["waiting"].as_str().unwrap().contains("`s0`"), "{status}");
    shards.proxy(0).resume();
    shards.assert_each_sent_once(run);
}

#[test]
fn recovered_source_starts_before_other_sources_finish() {
    let shards = Shards::with_three_sources();
    shards.fixture.job.set("source.max_rows_per_second = 1");
    shards.proxy(1).stop();
    let mut run = shards.fixture.job.start();
    run.wait_until("the other shards have started", || shards.fixture.table.count_items() > 0);
    shards.proxy(1).resume();
    run.wait_until("shard s1 has delivered a row", || {
        shards.fixture.table.scan_attributes(&["shard"]).contains(&"s1".to_owned())
    });
    assert!(shards.fixture.table.count_items() < 150);
    shards.fixture.job.run_command(&["tune", "max_rows_per_second=100000"]).assert_exit_code(0);
    shards.assert_each_sent_once(run);
}

#[test]
fn source_down_beyond_max_outage_stays_in_status_and_job_is_incomplete() {
    let shards = Shards::with_three_sources();
    shards.fixture.job.set("max_outage = '500ms'");
    shards.fixture.job.run_command(&["run", "--limit", "45"]).assert_exit_code(0);
    shards.proxy(1).stop();
    shards.fixture.job.run_command(&["run", "--limit", "1"]).assert_exit_code(1).assert_stderr_contains("`s1`");
    assert_eq!(
        shards
            .fixture
            .job
            .run()
            .assert_exit_code(1)
            .assert_stderr_contains("`s1`")
            .assert_stderr_contains("gave up")
            .parse_json()["complete"],
        false
    );
    assert!(
        shards.are_complete(&["s0", "s2"]) && shards.query_done_counts().len() == 3,
        "{:?}",
        shards.query_done_counts()
    );
    shards.proxy(1).resume();
    shards.assert_each_sent_once(shards.fixture.job.start());
}

#[test]
fn run_fails_immediately_if_every_source_is_down() {
    let shards = Shards::with_three_sources();
    (0..3).for_each(|shard| shards.proxy(shard).stop());
    shards.fixture.job.run().assert_exit_code(1).assert_stderr_contains("cannot be reached");
    assert!(!shards.fixture.job.state_directory().exists());
}

#[test]
fn source_that_disconnects_or_hangs_during_run_blocks_no_other() {
    for is_blackholed in [false, true] {
        let shards = Shards::with_three_sources();
        shards.fixture.job.set("source.chunk_rows = 2\ntarget.concurrency = 1");
        let (mut run, latch) = shards.start_and_block();
        match is_blackholed {
            true => shards.proxy(1).on_request(|_| ProxyAction::Blackhole),
            false => shards.proxy(1).stop(),
        }
        latch.open();
        run.wait_until("the other shards are complete", || shards.are_complete(&["s0", "s2"]));
        assert!(!shards.are_complete(&["s1"]));
        shards.proxy(1).on_request(|_| ProxyAction::Forward);
        shards.proxy(1).close_connections();
        shards.proxy(1).resume();
        shards.assert_each_sent_once(run);
    }
}

#[test]
fn association_writes_to_unavailable_source_block_no_other() {
    for does_recover in [true, false] {
        let shards = Shards::with_three_sources();
        shards
            .fixture
            .job
            .set(&format!("table.association = 'links'\nmax_outage = {}", if does_recover { 100 } else { 1 }));
        // Shard s0 has association rows to write only if one of its chunks is read before the outage.
        let (mut run, latch) = shards.start_and_block_from(|body| body.to_string().contains(r#"{"S":"s0"}"#));
        shards.proxy(0).stop();
        latch.open();
        run.wait_until("the other shards have their association rows", || shards.are_complete(&["s1", "s2"]));
        if !does_recover {
            assert!(run.wait().assert_exit_code(1).assert_stderr_contains("gave up").parse_totals().pending > 0);
            shards.proxy(0).resume();
            run = shards.fixture.job.start();
        }
        shards.proxy(0).resume();
        shards.assert_each_sent_once(run);
        assert!(shards.sources.iter().all(|(db, _)| db.count_rows("links") == 100));
    }
}

#[test]
fn rows_of_100_bytes_to_1_mb_from_forty_sources_stay_within_256_mb() {
    // A view uses no disk space, and has no statistics that reveal the 12 MB in each shard.
    let rows = "CREATE TABLE sizes (id INT PRIMARY KEY, size INT);
        INSERT INTO sizes SELECT seq, ELT(1 + seq % 8, 100, 1000000, 100, 400000, 2000, 100, 90000, 100) FROM seq_1_to_64;
        CREATE VIEW t AS SELECT id, REPEAT('x', size) AS body FROM sizes";
    let shards = Shards::new(mysql::mariadb(), 40, rows);
    let sink = Sink::start(millis(300));
    shards.fixture.job.set(&format!(
        "table.key = ['id']\ntarget = {{ endpoint = '{}', concurrency = 256, on_conflict = 'fail' }}",
        sink.url()
    ));
    let mut run = shards.fixture.job.start();
    let mut peak_kib = 0;
    rowferry_test_support::wait::wait_until("the run ends", || {
        peak_kib = peak_kib.max(read_process_status(&run, "VmHWM:"));
        run.has_exited()
    });
    run.wait().assert_totals(done(40 * 56).failed(40 * 8));
    assert_eq!(sink.stats().items, 40 * 56);
    println!("peak: {peak_kib} KiB");
    assert!((30_000..250_000).contains(&peak_kib), "{peak_kib} KiB");
}
