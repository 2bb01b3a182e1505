//! Peak memory with large rows and large responses.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::Command;

use rowferry_test_support::job::Output;
use rowferry_test_support::mysql::{Flavor, Options, Server};
use rowferry_test_support::net::{Listener, Port};

use crate::support::*;

const MAX_PEAK_BYTES: u64 = 256_000_000;

pub struct Usage {
    pub peak_bytes: u64,
    pub cpu_seconds: f64,
}

/// Polling `/proc` would miss a peak just before the exit.
pub fn measure_command(job: &Job, arguments: &[&str]) -> (Output, Usage) {
    const SCRIPT: &str = "import resource, subprocess, sys; code = subprocess.call(sys.argv[1:]); \
                          usage = resource.getrusage(resource.RUSAGE_CHILDREN); \
                          open('usage', 'w').write(f'{usage.ru_maxrss} {usage.ru_utime}'); sys.exit(code)";
    let measured = job.build_command(arguments);
    let mut command = Command::new("python3");
    command.args(["-c", SCRIPT, BINARY]).args(measured.get_args()).current_dir(job.path(""));
    command.envs(measured.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let output = ChildProcess::spawn(&mut command).wait();
    let usage = job.read("usage");
    let (peak_kib, cpu_seconds) = usage.split_once(' ').unwrap();
    (output, Usage { peak_bytes: peak_kib.parse::<u64>().unwrap() << 10, cpu_seconds: cpu_seconds.parse().unwrap() })
}

#[track_caller]
fn run_within_memory_limit(job: &Job, arguments: &[&str]) -> Output {
    let (output, Usage { peak_bytes, .. }) = measure_command(job, arguments);
    println!("{arguments:?}: {} MB", peak_bytes / 1_000_000);
    assert!(peak_bytes < MAX_PEAK_BYTES, "{arguments:?} peaked at {peak_bytes} bytes");
    output
}

/// A 4 MB JSON document, framed by `Content-Length` or else chunked.
fn create_large_response(status: u16, document: &Value, has_length: bool) -> Response {
    let body = format!("{document}{}", " ".repeat(4_000_000));
    if has_length {
        return Response::new(status, body);
    }
    let head = format!("HTTP/1.1 {status} -\r\nTransfer-Encoding: chunked\r\nConnection: close\r\n\r\n");
    Response::Raw(format!("{head}{:x}\r\n{body}\r\n0\r\n\r\n", body.len()).into_bytes())
}

#[test]
fn large_write_responses_stay_within_memory_limit() {
    for has_length in [true, false] {
        let fixture = HttpFixture::new(128).with("target.concurrency = 128");
        fixture.api.inject_faults(move |call| {
            std::thread::sleep(millis(500));
            Some(Fault::After(create_large_response(201, &json!({ "id": call.number }), has_length)))
        });
        run_within_memory_limit(&fixture.job, &["run", "--json"]).assert_totals(done(128));
        fixture.assert_no_duplicates();
    }
}

#[test]
fn large_lookup_responses_stay_within_memory_limit() {
    let fixture = HttpFixture::new(128).with_lookup().with("target.concurrency = 128");
    fixture.assert_completes(128);
    let users = fixture.api.users();
    fixture.api.inject_lookup_faults(move |guid| {
        let index = users.iter().position(|user| user.guid == guid)?;
        std::thread::sleep(millis(500));
        Some(create_large_response(200, &json!({ "total": 1, "users": [{ "id": users[index].id }] }), index % 2 == 0))
    });
    run_within_memory_limit(&fixture.job, &["verify"]).assert_exit_code(0);
}

#[test]
fn waiting_for_memory_does_not_count_towards_timeout() {
    // Only a few responses fit in the memory budget at once, and each takes 400 ms after its body is first read.
    let listener = Listener::start(Port::reserve(), |mut stream: &TcpStream| {
        let padding = vec![b' '; 8_000_000];
        BufReader::new(stream).skip_until(b'}').unwrap();
        let length = padding.len() + 8;
        write!(stream, "HTTP/1.1 201 -\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n{{\"id\":1").unwrap();
        stream.write_all(&padding).unwrap();
        std::thread::sleep(millis(400));
        stream.write_all(b"}").unwrap();
    });
    let fixture = HttpFixture::new(50)
        .with(&format!("target = {{ url = 'http://{}/', concurrency = 50, timeout = '3s' }}", listener.address()));
    run_within_memory_limit(&fixture.job, &["run", "--json"]).assert_totals(done(50));
}

/// `body` is an SQL expression over `id`. A view uses no disk space and has no row size statistics.
fn create_view_sql(row_count: usize, body: &str) -> String {
    format!(
        "CREATE TABLE ids (id INT PRIMARY KEY); INSERT INTO ids SELECT seq FROM seq_1_to_{row_count};
         CREATE VIEW t AS SELECT id, {body} AS body FROM ids"
    )
}

fn assert_copy_stays_within_limit(local_infile: bool, max_allowed_packet: usize, row_count: usize, body: &str) {
    let options = Options {
        local_infile: Some(local_infile),
        max_allowed_packet: Some(max_allowed_packet),
        arguments: &["--innodb-buffer-pool-size=512M", "--innodb-log-file-size=512M"],
        ..Options::default()
    };
    let server = Server::start(Flavor::MariaDb, &options);
    let target_sql = "CREATE TABLE t (id INT PRIMARY KEY, body LONGTEXT)";
    let fixture =
        MysqlFixture::on_server(&server, &create_view_sql(row_count, body), target_sql).with("table.key = ['id']");
    run_within_memory_limit(&fixture.job, &["plan"]).assert_exit_code(0);
    run_within_memory_limit(&fixture.job, &["run", "--json"]).assert_totals(done(row_count));
    run_within_memory_limit(&fixture.job, &["verify"]).assert_exit_code(0);
    fixture.target.execute("UPDATE t SET body = CONCAT(body, '!') WHERE LENGTH(body) > 1000000 LIMIT 4");
    run_within_memory_limit(&fixture.job, &["verify", "--repair", "--wait", "10ms"]);
    let checksums = "SELECT CONCAT(id, ' ', CRC32(body)) FROM t ORDER BY id";
    assert_eq!(fixture.target.query_column(checksums), fixture.source.query_column(checksums));
}

#[test]
fn large_rows_written_by_insert_stay_within_memory_limit() {
    assert_copy_stays_within_limit(false, 128 << 20, 12, "REPEAT(MD5(id), 500000)");
}

#[test]
fn mixed_size_rows_written_by_load_data_stay_within_memory_limit() {
    assert_copy_stays_within_limit(true, 32 << 20, 400, "REPEAT(MD5(id), IF(id % 50 = 0, 500000, 1))");
}

#[test]
fn large_rows_sent_to_api_with_lookup_stay_within_memory_limit() {
    let stored_guids = std::sync::Mutex::new(Vec::new());
    let api = rowferry_test_support::http::Server::start(move |request| {
        let mut stored_guids = stored_guids.lock().unwrap();
        if request.method != "POST" {
            return Response::status(if request.query("guid").is_some_and(|guid| stored_guids.contains(&guid)) {
                200
            } else {
                404
            });
        }
        assert!(request.body.len() > 16_000_000);
        stored_guids.push(request.header("x-guid").unwrap().to_owned());
        Response::status(201)
    });
    let db = mysql::mariadb().create_database();
    db.execute(&create_view_sql(8, "REPEAT(MD5(id), 500000)"));
    let source_url = db.url();
    let url = api.url();
    let job = Job::new(
        BINARY,
        &format!(
            "guid_namespace = '${{GUID_NAMESPACE}}'\nsource = {{ url = '{source_url}', readers = 4 }}\n\
             [target]\nkind = 'http'\nurl = '{url}/users'\nheaders.x-guid = '{{{{ guid }}}}'\n\
             max_request_bytes = 64000000\nlookup.url = '{url}/users?guid={{{{ guid }}}}'\n\
             lookup.found = '{{{{ status == 200 }}}}'\n\
             [[table]]\nname = 't'\nkey = ['id']\nfields = {{ guid = '{{{{ guid }}}}', body = '{{{{ row.body }}}}' }}"
        ),
    );
    run_within_memory_limit(&job, &["plan"]).assert_exit_code(0);
    run_within_memory_limit(&job, &["run", "--json"]).assert_totals(done(8));
    run_within_memory_limit(&job, &["verify"]).assert_exit_code(0);
}
