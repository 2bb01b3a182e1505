//! A mock of Keycloak's partial import, from its `partialimport` package and `RealmAdminResource.java`.

use std::collections::HashSet;

use rowferry_test_support::http::{Request, Response};
use rowferry_test_support::job::{Job, derive_guid, done};
use rowferry_test_support::mysql::Database;
use serde_json::{Value, json};

use super::{AccountStore, Mock, TOKEN, assert_associations_match, assert_failed, get_str, has_token, load_example};

/// `importer:s3cret-9d41`, in base64.
const CLIENT: &str = "Basic aW1wb3J0ZXI6czNjcmV0LTlkNDE=";

fn handle_request(store: &mut AccountStore, request: &Request) -> Response {
    let user_id = request.path().strip_prefix("/admin/realms/shop/users/");
    match (request.method, request.path(), user_id.and_then(|id| store.find_by_guid(id))) {
        ("POST", "/realms/shop/protocol/openid-connect/token", _) => issue_token(request),
        _ if !has_token(request) => Response::status(401),
        ("GET", _, Some(found)) => Response::json(200, &json!({"id": found.id, "username": found.email})),
        ("POST", "/admin/realms/shop/partialImport", _) => import_users(store, &request.json()),
        _ => Response::status(404),
    }
}

fn issue_token(request: &Request) -> Response {
    let grant = request.form("grant_type");
    if request.header("authorization") == Some(CLIENT) && grant.as_deref() == Some("client_credentials") {
        Response::json(200, &json!({"access_token": TOKEN, "expires_in": 60, "token_type": "Bearer"}))
    } else {
        Response::json(401, &json!({"error": "unauthorized_client"}))
    }
}

fn import_users(store: &mut AccountStore, body: &Value) -> Response {
    let users = body["users"].as_array().unwrap();
    store.received.extend(users.iter().cloned());
    // Keycloak checks users against the realm only, so two new users with the same name fail the whole import.
    let names = users.iter().map(|user| get_str(&user["username"]));
    let new_names = Vec::from_iter(names.filter(|name| store.find_by_email(name).is_none()));
    let has_duplicates = HashSet::<&&str>::from_iter(&new_names).len() < new_names.len();
    if has_duplicates || (new_names.len() < users.len() && body["ifResourceExists"] != "SKIP") {
        return Response::json(409, &json!({"errorMessage": "duplicate user"}));
    }
    // Keycloak returns the results in no defined order.
    let results = users.iter().rev().map(|user| {
        let name = get_str(&user["username"]);
let id = get_str(&user["id"]);
        let action = if store.add(name, id, Some(id)).is_some() { "ADDED" } else { "SKIPPED" };
        json!({"action": action, "resourceType": "USER", "resourceName": name, "id": store.find_by_email(name).unwrap().id})
    });
    Response::json(200, &json!({"added": new_names.len(), "results": Vec::from_iter(results)}))
}

fn create_job(mock: &Mock, user_count: usize) -> (Database, Job) {
    let (db, job) = load_example("keycloak.toml", user_count);
    let job = job.env("KEYCLOAK_URL", mock.server.url()).env("KEYCLOAK_REALM", "shop");
    (db, job.env("KEYCLOAK_CLIENT_ID", "importer").env("KEYCLOAK_CLIENT_SECRET", "s3cret-9d41"))
}

#[test]
fn skipped_user_fails_as_conflict() {
    let mock = Mock::with_foreign_account(handle_request);
    let (db, job) = create_job(&mock, 10);

    job.run().assert_totals(done(9).failed(1));

    assert_failed(&job, "3", "conflict", "");
    assert_associations_match(&db, "user_keycloak", "guid", mock.list_accounts());
    let expected = json!({
        "id": derive_guid("users/2"),
        "username": "user2@example.com",
        "email": "user2@example.com",
        "firstName": "Zoë",
        "enabled": true,
        "requiredActions": ["UPDATE_PASSWORD"],
    });
    assert_eq!(mock.find_received(2), expected);
}

#[test]
fn duplicate_usernames_do_not_fail_rest_of_batch() {
    let mock = Mock::with_foreign_account(handle_request);
    let (db, job) = create_job(&mock, 10);
    db.execute("UPDATE users SET email = 'USER5@example.com' WHERE id = 9");

    job.run().assert_totals(done(8).failed(2));

    assert_eq!(db.count_rows("user_keycloak WHERE id IN (5, 9)"), 1);
    assert_associations_match(&db, "user_keycloak", "guid", mock.list_accounts());
}

#[test]
fn lost_response_is_resolved_without_resending() {
    let mock = Mock::with_lost_response(handle_request);
    let (db, job) = create_job(&mock, 250);

    job.run().assert_totals(done(250));

    assert_eq!(mock.list_received().len(), 250);
    assert_associations_match(&db, "user_keycloak", "guid", mock.list_accounts());
}
