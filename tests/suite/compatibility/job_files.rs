//! The job files in the examples and the documentation of release 0.1.0, from `tests/released-jobs`.

use rowferry_test_support::http::Server;
use rowferry_test_support::job::Output;
use rowferry_test_support::proxy::Proxy;

use super::*;

/// Runs `plan` against an empty database. Also returns whether it connected, which it does only for a valid job file.
fn run_plan(text: &str) -> (bool, Output) {
    let database = mysql::mariadb().create_database();
    let api = Server::start(|_| Response::status(400));
    let proxy = Proxy::start(database.port());
    let database_url = database.url_through(proxy.port());
    let other_databases = [(); 2].map(|()| mysql::mariadb().create_database());
    let text = text.replace("mysql://migrator:${DB_PASSWORD}@db-a/app", &database_url);
    let text = text.replace("https://id.example.com", &api.url());
    let mut job = with_fake_keys(Job::new(BINARY, &text));
    for name in text.split("${").skip(1).map(|rest| rest.split('}').next().unwrap()) {
        let value = match name {
            "GUID_NAMESPACE" => continue,
            "DATABASE_URL" | "SOURCE_URL" | "V1_URL" | "EU_URL" => database_url.clone(),
            "TARGET_URL" | "V2_URL" => other_databases[0].url(),
            "US_URL" => other_databases[1].url(),
            _ if name.ends_with("_URL") => api.url(),
            _ => format!("value-of-{name}"),
        };
        job = job.env(name, value);
    }
    if text.contains("kind = \"dynamodb\"") {
        job.set(&format!("target.endpoint = '{}'", api.url()));
    }
    for program in ["command.py", "pipe.py"] {
        job.write(program, include_str!("../support/child.py"));
    }
    let output = job.run_command(&["plan", "--json"]);
    (proxy.connection_count() > 0, output)
}

#[test]
fn each_released_job_file_is_accepted() {
    let paths = list_files(&get_test_path("released-jobs"));
    assert_eq!(paths.len(), 14);
    for path in paths {
        let text = fs::read_to_string(&path).unwrap();
        let (has_connected, output) = run_plan(&text);
        assert!(has_connected, "{} was refused: {output}", path.display());
        let (has_connected, output) = run_plan(&format!("{text}\n[[table]]\nname = 'other'\nmisspelled = 1\n"));
        assert!(!has_connected, "a connection does not prove that {} is valid: {output}", path.display());
    }
}
