//! Expressions, filters and `select`, with HTTP and MySQL targets.

mod filters;
mod parents;
mod php;
mod select;

use crate::support::*;

/// A job that sends `expression` as the field `v`, for each row of the table `users` created by `sql`.
fn create_expression_fixture(server: &mysql::Server, sql: &str, expression: &str) -> HttpFixture {
    let fixture = HttpFixture::from_parts(server.create_database(), Api::start(Config::default()));
    fixture.db.execute(&format!("SET NAMES utf8mb4; {sql}"));
    fixture.job.unset("table.fields.email");
    fixture.with(&format!("table.fields.v = '''{{{{ {expression} }}}}'''"))
}

/// Returns the field `v` that the API received for row `id`, if any.
fn get_sent_value(fixture: &HttpFixture, id: usize) -> Option<Value> {
    fixture
        .list_received_records()
        .into_iter()
        .find(|user| user["guid"] == derive_guid(&format!("users/{id}")))
        .map(|user| user["v"].clone())
}

#[track_caller]
fn assert_failed(job: &Job, id: usize, cause: &str, message: &str) {
    let record = &job.query(&["--key", &id.to_string()])[0];
    assert_eq!([&record["state"], &record["cause"]], ["failed", cause], "{record}");
    assert!(record["message"].as_str().unwrap().contains(message), "{record}");
}
