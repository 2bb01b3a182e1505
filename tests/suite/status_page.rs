//! The status page, the metrics endpoint and the HTML report, tested with Chromium and raw HTTP.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use rowferry_test_support::proxy::{Proxy, ProxyAction};

use crate::support::*;

const MARKUP: &str = "<img src=x onerror=document.body.id=1></table><script>document.body.id=2</script>";

/// Returns the DOM after 5 s of virtual time.
fn render_page(url: &str) -> String {
    let profile = tempfile::tempdir().unwrap();
    let mut chromium = Command::new("chromium-headless-shell");
    // Chromium's sandbox does not start as root.
    chromium.args(["--no-sandbox", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]);
    chromium.arg(format!("--user-data-dir={}", profile.path().display()));
    let output = ChildProcess::spawn(chromium.args(["--virtual-time-budget=5000", "--dump-dom", url])).wait();
    output.assert_exit_code(0).stdout.clone()
}

#[track_caller]
fn assert_contains_all(text: &str, fragments: &[&str]) {
    fragments.iter().for_each(|fragment| assert!(text.contains(fragment), "no {fragment:?} in\n{text}"));
}

/// Starts a run of 40 users with `--listen`. User 3 is rejected with markup and a token, and request 26 is blocked. The
/// last element is the port.
fn start_listening_run() -> (HttpFixture, ChildProcess, Latch, u16) {
    let fixture = HttpFixture::new(40).with_env("API_TOKEN", "t0ken-0f-the-api");
    fixture
        .job
        .set("source.chunk_rows = 10\ntarget.concurrency = 1\ntarget.headers.Authorization = 'Bearer ${API_TOKEN}'");
    let latch = Latch::default();
    let handler_latch = latch.clone();
    let rejection = Response::new(400, format!("{MARKUP} t0ken-0f-the-api"));
    let reject_user = fault_for_user(3, Fault::Before(rejection));
    fixture.api.inject_faults(move |call| {
        (call.number > 25).then(|| handler_latch.wait());
        reject_user(call)
    });
    let mut run = fixture.job.spawn(&["run", "--json", "--listen", "127.0.0.1:0"]);
    run.wait_until("24 records are done", || fixture.job.run_status().parse_json()["done"] == 24);
    let port =
        run.read_stderr().split("page is at http://127.0.0.1:").nth(1).unwrap().split('/').next().unwrap().parse();
    (fixture, run, latch, port.unwrap())
}

fn send_request(port: u16, head: &str) -> String {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    let mut response = String::new();
    write!(stream, "{head}\r\n\r\n").and_then(|()| stream.read_to_string(&mut response)).unwrap();
    response
}

#[test]
fn live_page_shows_run_and_refreshes() {
    let (fixture, run, latch, port) = start_listening_run();
    let proxy = Proxy::start(port);
    let mut tune = fixture.job.build_command(&["tune", "concurrency=3"]);
    let mut page_request_count = 0;
    proxy.on_request(move |bytes| {
        page_request_count += usize::from(bytes.starts_with(b"GET / "));
        (page_request_count == 2).then(|| tune.output().unwrap());
        ProxyAction::Forward
    });
    let page = render_page(&format!("http://127.0.0.1:{}/", proxy.port()));
    assert_contains_all(
        &page,
        &["<body>", "id=\"done\">24<", "id=\"failed\">1<", ">running<", "http_400", "&lt;img src=x"],
    );
    assert_contains_all(
        &page,
        &["class=\"some-failed\" title=\"10 read, 9 done, 1 failed\"", "<polygon", "concurrency=3", "hidden"],
    );
    latch.open();
    run.wait().assert_totals(done(39).failed(1));
}

#[test]
fn server_returns_metrics_and_rejects_invalid_requests() {
    let (_fixture, run, latch, port) = start_listening_run();
    let idle = TcpStream::connect(("127.0.0.1", port)).unwrap();
    let metrics = send_request(port, "GET /metrics HTTP/1.1\r\nHost: localhost:1");
    assert_contains_all(&metrics, &["version=0.0.4", "# TYPE rowferry_records gauge\n", "rowferry_paused 0\n"]);
    assert_contains_all(
        &metrics,
        &[r#"rowferry_records{source="",table="users",state="done"} 24"#, r#"cause="http_400"} 1"#],
    );
    for (head, status) in [
        ("GET /status?x HTTP/1.0", "200"),
        ("HEAD / HTTP/1.1\r\nHost: [::1]", "200"),
        ("GET /job.toml HTTP/1.1", "404"),
        ("POST / HTTP/1.1", "405"),
        ("GET / HTTP/1.1\r\nHost: example.test", "403"),
        ("hello", "400"),
    ] {
        assert!(send_request(port, head).starts_with(&format!("HTTP/1.1 {status}")), "{head}");
    }
    latch.open();
    run.wait().assert_totals(done(39).failed(1));
    drop(idle);
}

#[test]
fn report_is_self_contained_with_secrets_redacted_and_markup_escaped() {
    let (fixture, run, latch, _) = start_listening_run();
    fixture.job.run_command(&["report"]).assert_exit_code(0).assert_stdout_contains(">running<");
    latch.open();
    run.wait().assert_totals(done(39).failed(1));
    ChildProcess::spawn(fixture.job.build_command(&["report", "--output", "report.html"]).env_clear())
        .wait()
        .assert_exit_code(0);

    let file = fixture.job.read("report.html");
    for forbidden in
        ["t0ken", mysql::PASSWORD, rowferry_test_support::job::NAMESPACE, "<script", "<img", "://", "url(", "@import"]
    {
        assert!(!file.contains(forbidden), "{forbidden} in\n{file}");
    }
    let page = render_page(&format!("file://{}", fixture.job.path("report.html").display()));
    assert_contains_all(
        &page,
        &["<body>", ">finished with failures<", "id=\"done\">39<", "&lt;script&gt;", "<polygon"],
    );
}

#[test]
fn narrow_page_keeps_table_name_and_key_on_one_line() {
    const MEASURE_CELLS: &str = r#"<script>
        document.body.style.width = "360px";
        document.body.dataset.lineCounts = [...document.querySelectorAll("td")].slice(2, 4).map(cell => {
            const range = document.createRange();
            range.selectNodeContents(cell);
            return range.getClientRects().length;
        });
    </script>"#;
    let build_sql = |value| {
        format!(
            "CREATE TABLE customer_billing_addresses (id VARCHAR(40) PRIMARY KEY, n INT);
             INSERT INTO customer_billing_addresses VALUES ('customer-account-0000000001', {value})"
        )
    };
    let fixture = MysqlFixture::with_target_schema(&build_sql(1), &build_sql(2)).with("table.name = '*'");
    fixture.job.run().assert_totals(done(0).failed(1));
    let report = fixture.job.run_command(&["report"]);
    fixture
        .job
        .write("report.html", report.assert_exit_code(0).stdout.replace("</main>", &format!("</main>{MEASURE_CELLS}")));
    let page = render_page(&format!("file://{}", fixture.job.path("report.html").display()));
    assert_contains_all(&page, &["<td>customer-account-0000000001<", "data-line-counts=\"1,1\""]);
}
