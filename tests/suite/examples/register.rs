//! A mock of the registration API in `examples/register.toml`.

use rowferry_test_support::http::{Request, Response};
use rowferry_test_support::job::{Job, derive_guid, done};
use rowferry_test_support::mysql::Database;
use serde_json::{Value, json};

use super::{AccountStore, Mock, TOKEN, assert_associations_match, assert_failed, get_str, has_token, load_example};

fn handle_request(store: &mut AccountStore, request: &Request) -> Response {
    match (request.method, request.path()) {
        _ if !has_token(request) => Response::status(401),
        ("POST", "/users/import") => {
            let body = request.json();
            let results = body["users"].as_array().unwrap().iter().map(|user| register_user(store, user));
            Response::json(200, &json!({"results": Vec::from_iter(results)}))
        }
        ("GET", "/users") => {
            let found = store.find_by_guid(&request.query("externalId").unwrap());
            Response::json(200, &json!({"total": found.iter().count()}))
        }
        _ => Response::status(404),
    }
}

fn register_user(store: &mut AccountStore, user: &Value) -> Value {
    store.received.push(user.clone());
    let email = get_str(&user["email"]);
    let guid = get_str(&user["guid"]);
    if !email.contains('@') {
        return json!({"guid": guid, "status": 422, "error": "not an email address"});
    }
    json!({"guid": guid, "status": if store.add(email, guid, Some(guid)).is_some() { 201 } else { 409 }})
}

fn create_job(mock: &Mock, user_count: usize) -> (Database, Job) {
    let (db, job) = load_example("register.toml", user_count);
    (db, job.env("API_URL", mock.server.url()).env("API_TOKEN", TOKEN))
}

#[test]
fn duplicate_and_invalid_emails_fail_individually() {
    let mock = Mock::with_foreign_account(handle_request);
    let (db, job) = create_job(&mock, 10);
    db.execute("UPDATE users SET email = 'nobody' WHERE id = 4");

    job.run().assert_totals(done(8).failed(2));

    assert_failed(&job, "3", "conflict", "");
    assert_failed(&job, "4", "http_422", "not an email address");
    assert_associations_match(&db, "user_guid", "guid", mock.list_accounts());
    let name = json!({"given": "Zoë", "family": "O'Neil"});
    assert_eq!(
        mock.find_received(1),
        json!({"guid": derive_guid("users/1"), "email": "user1@example.com", "name": name})
    );
}

#[test]
fn lost_response_is_resolved_without_resending() {
    let mock = Mock::with_lost_response(handle_request);
    let (db, job) = create_job(&mock, 600);

    job.run().assert_totals(done(600));

    assert_eq!(mock.list_received().len(), 600);
    assert_associations_match(&db, "user_guid", "guid", mock.list_accounts());
}
