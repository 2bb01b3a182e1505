//! Request signing and credential providers. Every credential service is a mock on loopback.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use rowferry_test_support::dynamodb::{Fault, build_error_response};
use rowferry_test_support::http::Server;

use crate::support::*;

const SECRET: &str = "fake/secret+51c7";
const TOKEN: &str = "fake/token+9e02==";

fn create_fixture_without_credentials(row_count: usize) -> DynamoDbFixture {
    let fixture = DynamoDbFixture::with_rows(row_count);
    DynamoDbFixture {
        job: fixture.job.without_env("AWS_ACCESS_KEY_ID").without_env("AWS_SECRET_ACCESS_KEY"),
        ..fixture
    }
    .with_env("AWS_SHARED_CREDENTIALS_FILE", "keys.ini")
    .with_env("AWS_CONFIG_FILE", "config")
}

fn format_profile(name: &str, key: &str) -> String {
    format!("[{name}]\naws_access_key_id = {key}\naws_secret_access_key = {SECRET}\n")
}

/// Returns the access key ids in the order of their first use.
fn list_access_key_ids(fixture: &DynamoDbFixture) -> Vec<String> {
    let mut key_ids = Vec::new();
    for call in fixture.proxy.calls() {
        if !key_ids.contains(&call.access_key_id) {
            key_ids.push(call.access_key_id);
        }
    }
    key_ids
}

fn format_expiry(seconds: i64) -> String {
    format!("{:.0}", Timestamp::now() + SignedDuration::from_secs(seconds))
}

#[test]
fn signatures_match_botocore() {
    let requests = Arc::new(Mutex::new(Vec::new()));
    for (mode, region, path, token) in
        [("fail", "eu-west-1", "", None), ("update", "cn-north-1", "/a%20b/", Some(TOKEN))]
    {
        let fixture = DynamoDbFixture::with_rows(2).with_env("AWS_SECRET_ACCESS_KEY", SECRET);
        let fixture = token.iter().fold(fixture, |fixture, token| fixture.with_env("AWS_SESSION_TOKEN", token));
        fixture.job.set(&format!(
            "target = {{ on_conflict = '{mode}', region = '{region}', endpoint = '{}{path}' }}",
            fixture.proxy.url()
        ));
        fixture.db.execute("UPDATE t SET s = 'Zoë  🙂' WHERE id = 1");
        fixture.table.put(json!({"id": {"N": "2"}, "s": {"S": "row 2"}}));
        let log = Arc::clone(&requests);
        let origin = fixture.proxy.url();
        fixture.proxy.inject_faults(move |_, request| {
            assert_eq!(request.header("x-amz-security-token"), token);
            let names = ["content-type", "host", "x-amz-date", "x-amz-security-token", "x-amz-target"];
            let headers = Value::from_iter(names.iter().filter_map(|&name| Some((name, request.header(name)?))));
            log.lock().push(json!({
                "url": format!("{origin}{}", request.target), "headers": headers, "body": request.text(),
                "key": "FAKEKEY", "secret": SECRET, "region": region, "ours": request.header("authorization"),
            }));
            None
        });
        fixture.assert_completes();
    }
    let requests = requests.lock();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, json!(*requests).to_string()).unwrap();
    let root = env!("CARGO_MANIFEST_DIR");
    let mut signer = Command::new(format!("{root}/target/venv/bin/python"));
    let botocore_output =
        ChildProcess::spawn(signer.arg(format!("{root}/tests/suite/dynamodb/sign.py")).arg(file.path())).wait();
    // Two `DescribeTable`, two `PutItem`, one `BatchWriteItem` and three `BatchGetItem` calls.
    assert_eq!(requests.len(), 8);
    let signatures = requests.iter().map(|call| call["ours"].as_str().unwrap());
    assert_eq!(Vec::from_iter(signatures), Vec::from_iter(botocore_output.assert_exit_code(0).stdout.lines()));
}

#[test]
fn credentials_come_from_profile_named_by_job_or_environment() {
    let named_by_job = create_fixture_without_credentials(1)
        .with_env("AWS_ACCESS_KEY_ID", "OTHER")
        .with_env("AWS_SECRET_ACCESS_KEY", SECRET);
    for (fixture, key) in [
        (create_fixture_without_credentials(1), "USUAL"),
        (create_fixture_without_credentials(1).with_env("AWS_PROFILE", "ops"), "OPS"),
        (named_by_job.with("target.profile = 'ops'"), "OPS"),
    ] {
        fixture.job.write("keys.ini", format_profile("default", "USUAL") + &format_profile("ops", "OPS"));
        fixture.assert_completes();
        assert_eq!(list_access_key_ids(&fixture), [key]);
    }
}

#[test]
fn missing_credentials_stop_run_before_sending() {
    let fixture = create_fixture_without_credentials(1);
    fixture
        .job
        .run()
        .assert_exit_code(1)
        .assert_stderr_contains("no AWS credentials")
        .assert_stderr_contains("AWS_ACCESS_KEY_ID");
    fixture.job.write("config", "[default]\ncredential_process = /bin/false\n");
    fixture.job.run().assert_exit_code(1).assert_stderr_contains("the credential_process `/bin/false` failed");
    fixture.job.write("keys.ini", format_profile("default", "USUAL"));
    fixture.job.set("target.profile = 'misspelt'");
    fixture.job.run().assert_exit_code(1).assert_stderr_contains("`misspelt`");
    assert!(fixture.proxy.calls().is_empty());
}

#[test]
fn custom_endpoint_does_not_use_instance_role() {
    let metadata = Server::start(|_| Response::status(404));
    let fixture = create_fixture_without_credentials(1).with_env("AWS_EC2_METADATA_DISABLED", false);
    let fixture = fixture.with_env("AWS_EC2_METADATA_SERVICE_ENDPOINT", metadata.url());
    fixture.job.run().assert_exit_code(1).assert_stderr_contains("no AWS credentials");
    assert_eq!(metadata.connection_count(), 0);
}

#[test]
fn container_credentials_are_renewed_before_expiry_and_not_logged() {
    let issued_count = AtomicUsize::new(0);
    let role_endpoint = Server::start(move |_| {
        let number = issued_count.fetch_add(1, SeqCst);
        let key = format!("ROLE{number}");
        let expiry = format_expiry(if number == 0 { 3 } else { 3600 });
        Response::json(
            200,
            &json!({"AccessKeyId": key, "SecretAccessKey": SECRET, "Token": TOKEN, "Expiration": expiry}),
        )
    });
    let fixture = create_fixture_without_credentials(10)
        .with_env("AWS_CONTAINER_CREDENTIALS_FULL_URI", role_endpoint.url())
        .with_env("RUST_LOG", "trace");
    fixture.job.set("target.max_requests_per_second = 4");
    let output = fixture.job.run();
    output.assert_totals(done(10));
    assert_eq!(list_access_key_ids(&fixture), ["ROLE0", "ROLE1"]);
    assert!(!output.stderr.contains(&SECRET[..11]) && !output.stderr.contains(&TOKEN[..10]), "{output}");
}

#[test]
fn profile_assumes_role_with_source_profile_or_container_credentials() {
    let services = Server::start(|request| {
        let expiry = format_expiry(3600);
        let authorization = request.header("authorization").unwrap_or_default();
        if request.path() == "/container" {
            let keys = json!({"AccessKeyId": "BASE", "SecretAccessKey": SECRET, "Token": TOKEN, "Expiration": expiry});
            return Response::json(200, &keys);
        }
        let response = format!(
            "<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>ASSUMEDROLEFAKEKEY</AccessKeyId>\
             <SecretAccessKey>{SECRET}</SecretAccessKey><SessionToken>{TOKEN}</SessionToken>\
             <Expiration>{expiry}</Expiration></Credentials></AssumeRoleResult></AssumeRoleResponse>"
        );
        Response::new(if authorization.contains("Credential=BASE/") { 200 } else { 403 }, response)
    });
    for origin in ["source_profile = base", "credential_source = EcsContainer"] {
        let fixture = create_fixture_without_credentials(1)
            .with_env("AWS_ENDPOINT_URL_STS", services.url())
            .with("target.profile = 'mover'");
        let fixture = fixture.with_env("AWS_CONTAINER_CREDENTIALS_FULL_URI", services.url() + "/container");
        fixture.job.write("keys.ini", format_profile("base", "BASE"));
        fixture
            .job
            .write("config", format!("[profile mover]\nrole_arn = arn:aws:iam::000000000000:role/mover\n{origin}\n"));
        fixture.assert_completes();
        assert_eq!(list_access_key_ids(&fixture), ["ASSUMEDROLEFAKEKEY"]);
    }
}

#[test]
fn credentials_file_is_reloaded_after_expired_token_error() {
    let fixture = create_fixture_without_credentials(20);
    let file = fixture.job.path("keys.ini");
    fixture.job.write("keys.ini", format_profile("default", "OLD"));
    fixture.proxy.inject_faults(move |call, _| {
        if call.number == 1 && call.is_write() {
            std::fs::write(&file, format_profile("default", "NEW")).unwrap();
        }
        (call.number > 5 && call.access_key_id == "OLD")
            .then(|| Fault::Before(build_error_response(400, "ExpiredTokenException")))
    });
    fixture.assert_completes();
    assert_eq!(list_access_key_ids(&fixture), ["OLD", "NEW"]);
}

/// Returns a job with a working container role, and the mock endpoint that provides it.
fn create_host_role_fixture(row_count: usize) -> (DynamoDbFixture, Server) {
    let role_endpoint = Server::start(|_| {
        let expiry = format_expiry(3600);
        Response::json(
            200,
            &json!({"AccessKeyId": "HOST", "SecretAccessKey": SECRET, "Token": TOKEN, "Expiration": expiry}),
        )
    });
    (
        create_fixture_without_credentials(row_count)
            .with_env("AWS_CONTAINER_CREDENTIALS_FULL_URI", role_endpoint.url()),
        role_endpoint,
    )
}

#[test]
fn invalid_or_failing_provider_stops_run_without_fallback_to_host_role() {
    const ROLE: &str = "arn:aws:iam::000000000000:role/mover";
    let sts = Server::start(|_| Response::status(403));
    let sso = "sso_start_url = https://sso.invalid\nsso_region = eu-west-1\nsso_account_id = 1\nsso_role_name = r";
    type Variables<'a> = &'a [(&'a str, &'a str)];
    let cases: [(Variables<'_>, &str, &str); 9] = [
        (&[("AWS_PROFILE", "misspelt")], "", "`misspelt`"),
        (&[], "credential_process = /bin/false", "/bin/false"),
        (&[], "credential_process = /bin/echo garbage", "credential process output"),
        (&[], sso, "single sign-on"),
        (&[], &format!("role_arn = {ROLE}\nsource_profile = absent"), "absent"),
        (&[], "aws_access_key_id = HALF", "complete keys"),
        (&[("AWS_ACCESS_KEY_ID", "HALF")], "", "only one of"),
        (&[("AWS_ROLE_ARN", ROLE), ("AWS_WEB_IDENTITY_TOKEN_FILE", "config")], "", "web identity"),
        (&[("AWS_CONFIG_FILE", ".")], "", "cannot read"),
    ];
    for (variables, settings, expected) in cases {
        let (fixture, role_endpoint) = create_host_role_fixture(1);
        let fixture = fixture.with_env("AWS_ENDPOINT_URL_STS", sts.url());
        let fixture = variables.iter().fold(fixture, |fixture, (name, value)| fixture.with_env(name, value));
        fixture.job.write("config", format!("[default]\n{settings}\n"));
        fixture.job.run().assert_exit_code(1).assert_stderr_contains(expected);
        assert_eq!((role_endpoint.connection_count(), fixture.proxy.calls().len()), (0, 0), "{expected}");
    }
}

#[test]
fn failed_renewal_stops_run_without_fallback_to_another_provider() {
    for failure in ["rm keys.json", "rm keys.json config"] {
        let (fixture, role_endpoint) = create_host_role_fixture(40);
        fixture.job.set("target.max_requests_per_second = 10");
        let keys =
            json!({"Version": 1, "AccessKeyId": "FIRST", "SecretAccessKey": SECRET, "Expiration": format_expiry(1)});
        fixture.job.write("keys.json", keys.to_string());
        fixture.job.write("keys.sh", format!("cat keys.json && {failure}"));
        fixture.job.write("config", "[default]\ncredential_process = /bin/sh keys.sh\n");
        fixture
            .job
            .run()
            .assert_exit_code(1)
            .assert_stderr_contains("cannot renew")
            .assert_stderr_contains("credential_process");
        assert_eq!((list_access_key_ids(&fixture), role_endpoint.connection_count()), (vec!["FIRST".to_owned()], 0));

        fixture.job.write("keys.ini", format_profile("default", "FIRST"));
        fixture.job.unset("target.max_requests_per_second");
        fixture.assert_completes();
    }
}

#[test]
fn credential_process_that_closes_stdout_and_sleeps_times_out() {
    let fixture = create_fixture_without_credentials(1).with("target.timeout = '500ms'");
    fixture.job.write("keys.sh", "exec sleep 60 >&-");
    fixture.job.write("config", "[default]\ncredential_process = /bin/sh keys.sh\n");
    fixture
        .job
        .start()
        .wait_with_timeout(Duration::from_secs(20))
        .assert_exit_code(1)
        .assert_stderr_contains("did not finish within");
}
