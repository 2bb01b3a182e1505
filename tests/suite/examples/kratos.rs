//! A mock of Ory Kratos's `batchPatchIdentities` and `getIdentityByExternalID`, from its `identity/handler.go`.

use rowferry_test_support::http::{Request, Response};
use rowferry_test_support::job::{Job, derive_guid, done};
use rowferry_test_support::mysql::Database;
use serde_json::{Value, json};

use super::{
    AccountStore, HASH, Mock, TOKEN, assert_associations_match, assert_failed, get_str, has_token, load_example,
};

const MAX_BATCH: usize = 1000;

fn handle_request(store: &mut AccountStore, request: &Request) -> Response {
    let external_id = request.path().strip_prefix("/admin/identities/by/external/");
    match (request.method, request.path(), external_id.and_then(|guid| store.find_by_guid(guid))) {
        _ if !has_token(request) => build_error_response(401, "no valid key"),
        ("GET", _, Some(found)) => Response::json(200, &json!({"id": found.id, "external_id": found.guid})),
        ("PATCH", "/admin/identities", _) => import_identities(store, request.json()["identities"].as_array().unwrap()),
        _ => build_error_response(404, "not found"),
    }
}

fn import_identities(store: &mut AccountStore, patches: &[Value]) -> Response {
    if patches.len() > MAX_BATCH {
        return build_error_response(400, "too many identities");
    }
    let results = Vec::from_iter(patches.iter().map(|patch| create_identity(store, patch)));
    if results.iter().all(|result| result["error"]["code"] == 409) {
        return build_error_response(409, "every identity conflicts");
    }
    Response::json(200, &json!({"identities": results}))
}

fn create_identity(store: &mut AccountStore, patch: &Value) -> Value {
    store.received.push(patch.clone());
    let email = get_str(&patch["create"]["traits"]["email"]);
    let guid = get_str(&patch["create"]["external_id"]);
    let failure =
        |code, reason| json!({"patch_id": patch["patch_id"], "action": "error", "error": build_error(code, reason)});
    if !email.contains('@') {
        return failure(400, "not an email address");
    }
    match store.add(email, guid, None) {
        Some(id) => json!({"patch_id": patch["patch_id"], "action": "create", "identity": id}),
        None => failure(409, "the address is taken"),
    }
}

fn build_error(code: u16, reason: &str) -> Value {
    json!({"code": code, "message": "refused", "reason": reason})
}

fn build_error_response(code: u16, reason: &str) -> Response {
    Response::json(code, &json!({"error": build_error(code, reason)}))
}

fn create_job(mock: &Mock, user_count: usize) -> (Database, Job) {
    let (db, job) = load_example("kratos.toml", user_count);
    (db, job.env("KRATOS_ADMIN_URL", mock.server.url()).env("KRATOS_TOKEN", TOKEN))
}

#[test]
fn errors_in_200_response_fail_only_their_users() {
    let mock = Mock::with_foreign_account(handle_request);
    let (db, job) = create_job(&mock, 10);
    db.execute("UPDATE users SET email = 'nobody' WHERE id = 4");

    job.run().assert_totals(done(8).failed(2));

    assert_failed(&job, "3", "conflict", "");
    assert_failed(&job, "4", "http_400", "not an email address");
    assert_associations_match(&db, "user_kratos", "remote_id", mock.list_accounts());
    let create = json!({
        "schema_id": "default",
        "external_id": derive_guid("users/2"),
        "traits": {"email": "user2@example.com", "name": {"first": "Zoë"}},
        "credentials": {"password": {"config": {"hashed_password": HASH}}},
    });
    assert_eq!(mock.find_received(2), json!({"patch_id": derive_guid("users/2"), "create": create}));
}

#[test]
fn request_level_409_fails_user_as_conflict() {
    let mock = Mock::with_foreign_account(handle_request);
    let (db, job) = create_job(&mock, 5);
    job.run().assert_totals(done(4).failed(1));

    job.run_command(&["retry", "--json"]).assert_totals(done(4).failed(1));

    assert_eq!(mock.list_received().len(), 6, "the conflicting user went once more, alone");
    assert_failed(&job, "3", "conflict", "");
    assert_associations_match(&db, "user_kratos", "remote_id", mock.list_accounts());
}

#[test]
fn lost_response_is_resolved_without_resending() {
    let mock = Mock::with_lost_response(handle_request);
    let (db, job) = create_job(&mock, 1100);

    job.run().assert_totals(done(1100));

    assert_eq!(mock.list_received().len(), 1100);
    assert_associations_match(&db, "user_kratos", "remote_id", mock.list_accounts());
}
