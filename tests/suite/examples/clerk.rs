//! A mock of Clerk's `CreateUser` and `GetUserList`, from its OpenAPI spec `bapi/2026-05-12.yml`.

use rowferry_test_support::http::{Request, Response};
use rowferry_test_support::job::{Job, derive_guid, done};
use rowferry_test_support::mysql::Database;
use serde_json::{Value, json};

use super::{
    AccountStore, HASH, Mock, TOKEN, assert_associations_match, assert_failed, get_str, has_token, load_example,
};

fn handle_request(store: &mut AccountStore, request: &Request) -> Response {
    match (request.method, request.path()) {
        _ if !has_token(request) => build_error_response(401, "authentication_invalid", "no valid key"),
        ("POST", "/v1/users") => create_user(store, &request.json()),
        ("GET", "/v1/users") => {
            let found = store.find_by_guid(&request.query("external_id").unwrap());
            Response::json(200, &found.iter().map(|user| json!({"id": user.id, "external_id": user.guid})).collect())
        }
        _ => Response::status(404),
    }
}

fn create_user(store: &mut AccountStore, user: &Value) -> Response {
    store.received.push(user.clone());
    let email = get_str(&user["email_address"][0]);
    let guid = get_str(&user["external_id"]);
    if !email.contains('@') {
        return build_error_response(422, "form_param_format_invalid", "not an email address");
    }
    match store.add(email, guid, None) {
        Some(id) => Response::json(200, &json!({"object": "user", "id": id, "external_id": guid})),
        None => build_error_response(422, "form_identifier_exists", "the address is taken"),
    }
}

fn build_error_response(status: u16, code: &str, long_message: &str) -> Response {
    Response::json(status, &json!({"errors": [{"code": code, "message": "refused", "long_message": long_message}]}))
}

fn create_job(mock: &Mock) -> (Database, Job) {
    let (db, job) = load_example("clerk.toml", 10);
    (db, job.env("CLERK_URL", mock.server.url()).env("CLERK_SECRET_KEY", TOKEN))
}

#[test]
fn error_code_distinguishes_duplicate_email_from_invalid_email() {
    let mock = Mock::with_foreign_account(handle_request);
    let (db, job) = create_job(&mock);
    db.execute("UPDATE users SET email = 'nobody' WHERE id = 4");

    job.run().assert_totals(done(8).failed(2));

    assert_failed(&job, "3", "conflict", "");
    assert_failed(&job, "4", "http_422", "not an email address");
    assert_associations_match(&db, "user_clerk", "remote_id", mock.list_accounts());
    let expected = json!({
        "external_id": derive_guid("users/2"),
        "email_address": ["user2@example.com"],
        "first_name": "Zoë",
        "password_digest": HASH,
        "password_hasher": "bcrypt",
    });
    assert_eq!(mock.find_received(2), expected);
}

#[test]
fn lost_response_is_resolved_without_resending() {
    let mock = Mock::with_lost_response(handle_request);
    let (db, job) = create_job(&mock);

    job.run().assert_totals(done(10));

    assert_eq!(mock.list_received().len(), 10);
    assert_associations_match(&db, "user_clerk", "remote_id", mock.list_accounts());
}
