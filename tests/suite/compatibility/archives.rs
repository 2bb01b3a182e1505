//! The jobs that produced the archives in `tests/ledgers`. The README there describes their contents.

use std::process::Command;

use rowferry_test_support::dynamodb::dynalite;

use super::*;

/// Commands whose output from release 0.1.0 is in each archive.
pub const READ_COMMANDS: [&str; 8] = [
    "status --json",
    "query --json --state done",
    "query --json --state failed",
    "query --json --state pending",
    "export mappings",
    "export failures",
    "export mappings --json",
    "export failures --json",
];

/// 30 users, of which the API rejects user 3.
fn create_http_job() -> HttpFixture {
    let fixture = HttpFixture::batched(30).with_lookup();
    fixture.set_invalid_emails("3");
    fixture.with("source.chunk_rows = 10\ntarget = { batch = 5, concurrency = 1 }\ntable.where = 'id > 0'")
}

/// 60 rows of the source `eu`, for three tables.
fn create_sharded_job() -> MysqlFixture {
    let fixture = MysqlFixture::new(&build_table_sql(60));
    fixture.job.unset("source.url");
    fixture.job.set(&format!("source = {{ urls.eu = '{}', chunk_rows = 10, readers = 1 }}", fixture.source.url()));
    fixture.with("target.concurrency = 1\ntable.to = 't_{{ row.id | modulo(3) }}'")
}

/// 40 rows. The table's name is part of the identity, so only one test in a process can call this.
fn create_dynamodb_job() -> DynamoDbFixture {
    let fixture = DynamoDbFixture::from_parts(
        mysql::mariadb().create_database(),
        dynalite().create_named_table("released", &["id:N"], None),
    );
    fixture.db.execute(&build_table_sql(40));
    fixture.with("source.chunk_rows = 10\ntarget.concurrency = 1")
}

fn run_tar(job: &Job, mode: &str, name: &str, arguments: &[&str]) {
    let mut tar = Command::new("tar");
    tar.arg(mode).arg(get_test_path(&format!("ledgers/format-1-{name}.tar.gz"))).args(arguments);
    assert!(tar.current_dir(job.path("")).status().unwrap().success(), "tar {mode} failed for {name}");
}

fn read_target_records(job: &Job) -> Vec<Value> {
    serde_json::from_str(&job.read("records.json")).unwrap()
}

/// Users 1 to 15 have a final state, and the request with users 16 to 20 got no response.
pub fn restore_http_job() -> HttpFixture {
    let fixture = create_http_job();
    run_tar(&fixture.job, "-xzf", "http", &[]);
    fixture.db.execute(&fixture.job.read("tables.sql"));
    read_target_records(&fixture.job).iter().for_each(|user| fixture.api.insert_user(user));
    fixture
}

/// The last write is committed in the target and not in the ledger. No table has its secondary index.
pub fn restore_sharded_job() -> MysqlFixture {
    let fixture = create_sharded_job();
    run_tar(&fixture.job, "-xzf", "sharded", &[]);
    fixture.target.execute(&fixture.job.read("tables.sql"));
    fixture
}

/// The last item is stored in the target and not in the ledger.
pub fn restore_dynamodb_job() -> DynamoDbFixture {
    let fixture = create_dynamodb_job();
    run_tar(&fixture.job, "-xzf", "dynamodb", &[]);
    read_target_records(&fixture.job).into_iter().for_each(|item| fixture.table.put(item));
    fixture
}

fn dump_table(database: &Database, table: &str) -> String {
    let rows = database.query_rows(&format!("SELECT * FROM {table}"));
    let values = Vec::from_iter(rows.iter().map(|row| format!("('{}')", row.join("', '").replace("'NULL'", "NULL"))));
    format!("{};\nINSERT INTO {table} VALUES {}", show_create_table(database, table), values.join(", "))
}

fn write_archive(job: &Job, name: &str, tables_sql: &str, records: Vec<Value>) {
    job.write("tables.sql", tables_sql);
    job.write("records.json", Value::from(records).to_string());
    // Archived first, because opening the ledger recovers it from the kill.
    copy_directory(&job.path("state"), &job.path("killed"));
    let outputs =
        READ_COMMANDS.map(|line| job.run_command(&Vec::from_iter(line.split(' '))).assert_exit_code(0).stdout.clone());
    job.write("outputs.json", json!(outputs).to_string());
    fs::remove_dir_all(job.path("state")).unwrap();
    fs::rename(job.path("killed"), job.path("state")).unwrap();
    let arguments =
        ["--owner=0", "--group=0", "--numeric-owner", "state", "tables.sql", "records.json", "outputs.json"];
    run_tar(job, "-czf", name, &arguments);
}

#[test]
#[ignore = "overwrites tests/ledgers; see the README there"]
fn generate_archives() {
    let binary = std::env::var("ROWFERRY_RELEASED_BINARY").expect("set ROWFERRY_RELEASED_BINARY");
    let with_released_binary = |job: &Job| with_fake_keys(Job::new(&binary, &job.read("job.toml")));

    let fixture = create_http_job();
    let job = with_released_binary(&fixture.job);
    let latch = Latch::default();
    let request_latch = latch.clone();
    fixture.api.inject_faults(move |call| {
        call.users.iter().any(|user| user.email == format_email(16)).then(|| request_latch.wait()).and(None)
    });
    let mut run = job.start();
    run.wait_until("14 records are done", || latch.arrival_count() > 0 && job.run_status().parse_json()["done"] == 14);
    assert!(run.kill().was_killed());
    write_archive(&job, "http", &dump_table(&fixture.db, "user_guid"), fixture.list_received_records());
    latch.open();

    let fixture = create_sharded_job();
    let job = with_released_binary(&fixture.job);
    job.run_command(&["run", "--limit", "20"]).assert_exit_code(0);
    assert!(job.run_crashing_at("sent:2").was_killed());
    write_archive(
        &job,
        "sharded",
        &["t_0", "t_1", "t_2"].map(|table| dump_table(&fixture.target, table)).join(";\n"),
        Vec::new(),
    );

    let fixture = create_dynamodb_job();
    let job = with_released_binary(&fixture.job);
    job.run_command(&["run", "--limit", "10"]).assert_exit_code(0);
    assert!(job.run_crashing_at("sent:5").was_killed());
    write_archive(&job, "dynamodb", "", fixture.table.scan_items());
}
