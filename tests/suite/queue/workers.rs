//! Distribution of a job across workers, without faults.

use super::*;

#[test]
fn workers_started_before_or_after_coordinator_share_job() {
    let fixture = create_fixture(900).with_lookup();
    let redis = Redis::start();
    fixture.set_invalid_emails("7, 500");
    let early = spawn_worker(&fixture.job, &redis);
    rowferry_test_support::wait::wait_until("the process reports that it is waiting", || {
        early.read_stderr().contains("waiting for a coordinator")
    });
    let latch = fixture.block_after(100);
    let mut run = spawn_coordinator(&fixture.job, &redis);
    run.wait_until("the first worker is blocked", || latch.arrival_count() == 3);
    let late = spawn_worker(&fixture.job, &redis);
    run.wait_until("the second worker is blocked", || latch.arrival_count() > 3);
    assert_eq!(fixture.job.run_status().parse_json()["running"], true);
    latch.open();
    run.wait().assert_totals(done(898).failed(2));
    let done_counts = [early, late].map(|worker| worker.wait().assert_exit_code(0).parse_totals().done);
    assert!(done_counts[0] > 0 && done_counts[1] > 0 && done_counts[0] + done_counts[1] == 898, "{done_counts:?}");
    assert_eq!(fixture.api.stats().registrations, 900);
    assert_eq!(
        fixture.query_record(8)["remote_id"],
        fixture.db.query_column("SELECT remote_id FROM user_guid WHERE id = 8")[0]
    );
    fixture.restore_emails();
    fixture.job.run_command(&["retry", "--json"]).assert_totals(done(900));
    fixture.assert_exactly_once();
}

#[test]
fn limit_is_respected_and_later_run_finds_new_rows() {
    let fixture = create_fixture(60);
    let redis = Redis::start();
    fixture.db.execute("DELETE FROM users WHERE id IN (5, 6)");
    let limited_run = fixture.job.spawn(&["run", "--json", "--limit=10", "--queue", &redis.url()]);
    spawn_worker(&fixture.job, &redis).wait().assert_exit_code(0);
    assert_eq!((limited_run.wait().assert_exit_code(0).parse_totals(), fixture.api.user_count()), (done(10), 10));
    add_users(&fixture.db, [5, 6, 61]);
    let workers = spawn_workers(&fixture.job, &redis);
    assert_all_complete(&fixture.job, &redis, spawn_coordinator(&fixture.job, &redis), workers, done(61));
    fixture.assert_exactly_once();
}

#[test]
fn rows_inserted_or_deleted_while_chunk_is_queued_are_matched_by_key() {
    let fixture = create_fixture(30);
    let redis = Redis::start();
    fixture.db.execute("DELETE FROM users WHERE id = 4");
    let mut run = spawn_coordinator(&fixture.job, &redis);
    run.wait_until("all chunks are queued", || redis.execute("XLEN rowferry:{default}:lots") == "2");
    fixture.db.execute("DELETE FROM users WHERE id = 9");
    add_users(&fixture.db, [4]);
    spawn_worker(&fixture.job, &redis).wait().assert_exit_code(0);
    run.wait().assert_totals(done(28).skipped(1));
    fixture.job.run().assert_totals(done(29).skipped(1));
    fixture.assert_exactly_once();
}

#[test]
fn sharded_and_keyless_tables_are_created_loaded_and_indexed() {
    let sql = format!("{}; CREATE TABLE log (s CHAR(1)); INSERT INTO log VALUES ('a'), ('a')", build_table_sql(3000));
    let fixture = MysqlFixture::new(&sql).with("table.to = 't{{ row.id | modulo(4) }}'\nsource.chunk_rows = 50");
    let fixture = fixture.append_toml("[[table]]\nname = 'log'");
    let redis = Redis::start();
    let workers = spawn_workers(&fixture.job, &redis);
    assert_all_complete(&fixture.job, &redis, spawn_coordinator(&fixture.job, &redis), workers, done(3002));
    fixture.assert_equal("log");
    for shard in ["t0", "t1", "t2", "t3"] {
        assert_eq!(fixture.target.count_rows(&format!("{shard} FORCE INDEX (by_s)")), 750);
    }
}

#[test]
fn workers_write_items_to_dynamodb() {
    for fixture in DynamoDbFixture::in_both_modes(|| DynamoDbFixture::with_rows(200)) {
        let redis = Redis::start();
        let workers = spawn_workers(&fixture.job, &redis);
        assert_all_complete(&fixture.job, &redis, spawn_coordinator(&fixture.job, &redis), workers, done(200));
    }
}

#[test]
fn redis_receives_no_row_data_or_secret() {
    let fixture = create_fixture(50).with("table.key = ['email']").with_env("TOKEN", "t0ken-0f-the-api");
    let redis = Redis::start();
    fixture.job.set("target.headers.Authorization = '${TOKEN}'");
    fixture.set_invalid_emails("3");
    let log = std::fs::File::create(fixture.job.path("monitor")).unwrap();
    let mut monitor = redis.build_client_command("MONITOR").stdout(log).spawn().unwrap();
    rowferry_test_support::wait::wait_until("MONITOR has started", || fixture.job.read("monitor").contains("OK"));
    let workers = spawn_workers(&fixture.job, &redis);
    assert_all_complete(&fixture.job, &redis, spawn_coordinator(&fixture.job, &redis), workers, done(49).failed(1));
    monitor.kill().and_then(|()| monitor.wait()).unwrap();
    let commands = fixture.job.read("monitor");
    assert!(commands.contains("XREADGROUP") && commands.contains("bitmaps:written:"), "{commands}");
    for sensitive in ["example.test", "broken", "t0ken", rowferry_test_support::job::NAMESPACE, &fixture.db.url()] {
        assert!(!commands.contains(sensitive), "{sensitive} went through Redis");
    }
}

#[test]
fn queue_length_is_bounded_for_large_job() {
    let fixture = MysqlFixture::new(&build_table_sql(20_000)).with("source.chunk_rows = 10");
    let redis = Redis::start();
    let mut run = spawn_coordinator(&fixture.job, &redis);
    run.wait_until("status reports that there are no workers", || {
        fixture.job.run_status().stdout.contains("no worker is connected")
    });
    assert_eq!(redis.execute("XLEN rowferry:{default}:lots"), "3");
    assert_eq!(redis.execute("BITCOUNT rowferry:{default}:bitmaps:queued:1"), "10");
    assert!(fixture.job.run_status().parse_totals().pending < 200);
}
