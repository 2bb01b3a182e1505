//! TLS to the API and the database, HTTP proxies, and response encodings.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use rowferry_test_support::http::Server;
use rowferry_test_support::mysql::{Flavor, Options, PASSWORD, USER};
use rowferry_test_support::tls::Certificates;

use crate::support::*;

fn create_https_fixture(certificates: &Certificates) -> HttpFixture {
    HttpFixture::from_parts(mysql::mariadb().create_database(), Api::start_tls(Config::default(), certificates))
        .with_users(20)
}

fn with_ca_file(fixture: HttpFixture, section: &str, certificates: &Certificates) -> HttpFixture {
    std::fs::copy(certificates.ca_path(), fixture.job.path("ca.pem")).unwrap();
    fixture.with(&format!("{section}.ca_file = 'ca.pem'"))
}

#[test]
fn requests_and_lookups_use_tls_with_private_ca() {
    let certificates = Certificates::for_loopback();
    let fixture = with_ca_file(create_https_fixture(&certificates), "target", &certificates).with_lookup();
    fixture.api.inject_faults(inject_once(fault_for_user(9, Fault::After(Response::Drop))));
    fixture.assert_completes(20);
}

#[test]
fn untrusted_or_mismatched_api_certificate_prevents_sending() {
    let loopback = Certificates::for_loopback();
    let wrong_hostname = Certificates::new("DNS:api.test");
    let jobs = [
        create_https_fixture(&loopback),
        with_ca_file(create_https_fixture(&loopback), "target", &wrong_hostname),
        with_ca_file(create_https_fixture(&wrong_hostname), "target", &wrong_hostname),
    ];
    for fixture in jobs {
        fixture.job.run().assert_exit_code(1).assert_stderr_contains("certificate");
        fixture.assert_no_failed_or_unknown();
        assert_eq!(fixture.api.stats().registrations, 0);
    }
}

/// A job whose account on `server` has `REQUIRE SSL`.
fn create_tls_account_fixture(server: &mysql::Server) -> HttpFixture {
    let fixture = HttpFixture::from_parts(server.create_database(), Api::start(Config::default())).with_users(20);
    let name = fixture.db.name();
    fixture.db.execute(&format!(
        "CREATE USER {name} IDENTIFIED BY '{PASSWORD}' REQUIRE SSL; GRANT ALL ON {name}.* TO {name}"
    ));
    fixture.job.edit(&format!("//{USER}:"), &format!("//{name}:"));
    fixture
}

#[test]
fn every_database_connection_uses_tls_with_private_ca() {
    let certificates = Certificates::for_loopback();
    for flavor in [Flavor::MariaDb, Flavor::MySql84] {
        let server = mysql::Server::start(flavor, &Options { tls: Some(&certificates), ..Options::default() });
        let fixture = create_tls_account_fixture(&server);
        fixture.job.run().assert_exit_code(1).assert_stderr_contains("denied");
        with_ca_file(fixture, "source", &certificates).assert_completes(20);
    }
}

#[test]
fn database_certificate_must_be_trusted_and_match_hostname() {
    let certificates = Certificates::new("DNS:db.test");
    let server = mysql::Server::start(Flavor::MariaDb, &Options { tls: Some(&certificates), ..Options::default() });
    let fixture = create_tls_account_fixture(&server).with("source.tls = true");
    fixture.job.run().assert_exit_code(1).assert_stderr_contains("certificate");
    let fixture = with_ca_file(fixture, "source", &certificates);
    fixture.job.run().assert_exit_code(1).assert_stderr_contains("certificate");
    fixture.with("source.tls_hostname = 'db.test'").assert_completes(20);
}

#[test]
fn required_tls_does_not_fall_back_to_plaintext() {
    let fixture = HttpFixture::new(3).with("source.tls = true");
    fixture.job.run().assert_exit_code(1).assert_stderr_contains("tls");
    assert_eq!(fixture.api.user_count(), 0);
}

#[test]
fn environment_proxy_is_not_used_for_loopback() {
    let proxy = Server::start(|_| Response::status(502));
    HttpFixture::new(3).with_env("HTTP_PROXY", proxy.url()).with_env("ALL_PROXY", proxy.url()).assert_completes(3);
    assert_eq!(proxy.connection_count(), 0);
}

fn compress(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn encode_response(status: u16, body: &Value, charset: &str, is_gzip: bool) -> Response {
    let text = body.to_string();
    let bytes = match charset {
        "ISO-8859-1" => text.chars().map(|character| u8::try_from(character).unwrap()).collect(),
        "UTF-16" => format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_be_bytes).collect(),
        "utf-16le" => text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        _ => text.into_bytes(),
    };
    let (bytes, coding) = if is_gzip { (compress(&bytes), "Content-Encoding: gzip\r\n") } else { (bytes, "") };
    let head = format!(
        "HTTP/1.1 {status} -\r\nContent-Type: application/json; charset={charset}\r\n{coding}Content-Length: {}\r\n\
         Connection: close\r\n\r\n",
        bytes.len()
    );
    Response::Raw([head.into_bytes(), bytes].concat())
}

#[test]
fn write_lookup_and_token_responses_are_decompressed_and_transcoded() {
    for (charset, is_gzip) in [("utf-8", true), ("ISO-8859-1", false), ("UTF-16", false), ("utf-16le", true)] {
        let stored_guids = std::sync::Mutex::new(Vec::new());
        let server = Server::start(move |request| {
            let respond = |status, body| encode_response(status, &body, charset, is_gzip);
            if request.path() == "/token" {
                return respond(200, json!({ "access_token": "token-1", "scope": "é" }));
            }
            if request.header("authorization") != Some("Bearer token-1") {
                return Response::status(401);
            }
            let mut stored_guids = stored_guids.lock().unwrap();
            if let Some(guid) = request.query("guid") {
                let found = stored_guids.contains(&guid).then(|| format!("é-{guid}"));
                return respond(200, json!({ "id": found, "note": "é" }));
            }
            let user = request.json();
            let guid = user["guid"].as_str().unwrap();
            stored_guids.push(guid.to_owned());
            if user["email"] == format_email(3) {
                Response::Drop
            } else {
                respond(201, json!({ "id": format!("é-{guid}") }))
            }
        });
        let url = server.url();
        let fixture = HttpFixture::new(4).with(&format!(
            "[target]\nurl = '{url}/users'\nconcurrency = 1\n\
             auth = {{ token_url = '{url}/token', client_id = 'client', client_secret = 'client-secret' }}\n\
             [target.lookup]\nurl = '{url}/users?guid={{{{ guid }}}}'\nfound = '{{{{ reply.id }}}}'\n\
             remote_id = '{{{{ reply.id }}}}'\nwait = '50ms'"
        ));
        fixture.job.run().assert_totals(done(4));
        for id in 1..=4 {
            assert_eq!(
                fixture.query_record(id)["remote_id"],
                format!("é-{}", derive_guid(&format!("users/{id}"))),
                "{charset}"
            );
        }
    }
}

#[test]
fn response_size_limit_applies_after_decompression() {
    let fixture = HttpFixture::new(3).with("target.concurrency = 1");
    let padding = compress(&vec![b' '; 1 << 20]);
    fixture.api.inject_faults(move |call| {
        let mebibytes = if call.number == 2 { 65 } else { 2 };
        let body = [compress(json!({ "id": call.number }).to_string().as_bytes()), padding.repeat(mebibytes)].concat();
        Some(Fault::After(Response::new(201, body).header("Content-Encoding", "gzip")))
    });
    fixture.job.run().assert_totals(done(2).unknown(1));
    assert!(fixture.query_record(2)["message"].as_str().unwrap().contains("67108864"), "{}", fixture.query_record(2));
}

#[test]
fn timeout_applies_to_endless_response_body() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let fixture = HttpFixture::new(1)
        .with(&format!("target = {{ url = 'http://{}/users', timeout = '300ms' }}", listener.local_addr().unwrap()));
    let run = fixture.job.start();
    let (mut stream, _) = listener.accept().unwrap();
    stream.write_all(b"HTTP/1.1 201 -\r\nTransfer-Encoding: chunked\r\n\r\n").unwrap();
    let chunk = format!("2000\r\n{}\r\n", " ".repeat(0x2000));
    rowferry_test_support::wait::wait_until("the client disconnects", || stream.write_all(chunk.as_bytes()).is_err());
    run.wait().assert_totals(done(0).unknown(1));
    fixture.assert_record(1, "unknown", "timeout");
}
