//! The contents of HTTP requests: fields, GUIDs, URL, headers and body.

use std::sync::mpsc;

use rowferry_test_support::http::Server;

use crate::support::*;

#[test]
fn fields_nest_and_single_expression_keeps_its_type() {
    let fixture = HttpFixture::from_sql(
        "CREATE TABLE users (id INT PRIMARY KEY, email TEXT, first TEXT, last TEXT, born DATE, unsent TEXT);
         INSERT INTO users VALUES (7, 'Ada@Example.TEST', 'Ada', NULL, '1815-12-10', 'stays home')",
    )
    .with(
        r#"[table.fields]
        email = "{{ row.email | lower }}"
        name = { given = "{{ row.first }}", family = "{{ row.last | upper }}" }
        tags = ["{{ table }}", "{{ row.id }}", "no. {{ row.id }}", 1.5, true]
        born = "{{ row.born }}""#,
    );
    fixture.job.run().assert_totals(done(1));
    let expected = json!({
        "guid": derive_guid("users/7"),
        "email": "ada@example.test",
        "name": {"given": "Ada", "family": null},
        "tags": ["users", 7, "no. 7", 1.5, true],
        "born": "1815-12-10",
    });
    assert_eq!(fixture.list_received_records(), [expected]);
}

#[test]
fn omit_null_drops_nulls_at_any_depth() {
    let fixture = HttpFixture::new(1).with(
        "table.omit_null = true
         table.fields.note = '{{ row.note }}'
         table.fields.more = { note = '{{ row.note }}', id = '{{ row.id }}' }",
    );
    fixture.job.run().assert_totals(done(1));
    assert_eq!(
        fixture.list_received_records(),
        [json!({"guid": derive_guid("users/1"), "email": format_email(1), "more": {"id": 1}})]
    );
}

#[test]
fn guid_is_derived_from_escaped_key_parts() {
    let fixture = HttpFixture::from_sql(
        "CREATE TABLE users (a VARCHAR(9), b VARCHAR(9), c VARBINARY(2), PRIMARY KEY (a, b, c));
         INSERT INTO users VALUES ('1', '23', ''), ('12', '3', ''), ('x/y', '5%', X'0AFF'), ('x', 'y/5%', X'0AFF')",
    );
    fixture.job.run().assert_totals(done(4));
    let names = ["users/1/23/", "users/12/3/", "users/x%2Fy/5%25/0aff", "users/x/y%2F5%25/0aff"];
    assert_eq!(sorted(fixture.api.users().into_iter().map(|user| user.guid)), sorted(names.map(derive_guid)));
    assert_eq!(fixture.job.query(&["--key", "x/y", "--key", "5%", "--key", "0aff"])[0]["guid"], derive_guid(names[2]));
}

#[test]
fn job_without_guids_needs_no_namespace() {
    let fixture = HttpFixture::new(3);
    for setting in ["guid_namespace", "table.association", "table.fields.guid"] {
        fixture.job.unset(setting);
    }
    fixture.job.run().assert_totals(done(3));
    assert_eq!(sorted(fixture.api.users().into_iter().map(|user| user.email)), [1, 2, 3].map(format_email));
}

#[test]
fn transform_error_fails_only_its_record() {
    let fixture = HttpFixture::batched(5).with("table.fields.note = '{{ row.note | json }}'");
    fixture.db.execute("UPDATE users SET note = IF(id = 3, '{oops', '[1]')");
    fixture.job.run().assert_totals(done(4).failed(1));
    fixture.assert_record(3, "failed", "shape");
    fixture.assert_associations_match();
}

#[test]
fn environment_values_are_not_evaluated_as_expressions() {
    let fixture =
        HttpFixture::new(1).with_env("LABEL", "{{ row.id }} \"${X}\"").with("table.fields.label = '${LABEL} $${HOME}'");
    fixture.job.run().assert_totals(done(1));
    assert_eq!(fixture.list_received_records()[0]["label"], "{{ row.id }} \"${X}\" ${HOME}");
}

/// Runs the job against a server that accepts every request, and returns the only request received.
fn capture_request(fixture: &HttpFixture, path: &str) -> Value {
    let (sender, requests) = mpsc::channel();
    let server = Server::start(move |request| {
        let headers = ["content-type", "x-user"].map(|name| request.header(name));
        let line = format!("{} {}", request.method, request.target);
        sender.send(json!({"line": line, "headers": headers, "body": request.json()})).unwrap();
        Response::json(201, &json!({"id": 1}))
    });
    fixture.job.set(&format!("target.url = '{}{path}'", server.url()));
    fixture.job.run().assert_exit_code(0);
    let [request] = Vec::from_iter(requests.try_iter()).try_into().expect("one request");
    request
}

#[test]
fn single_record_request_renders_url_headers_and_body_templates() {
    let fixture = HttpFixture::new(1).with(
        "[target]
         method = 'PUT'
         headers = { X-User = 'no. {{ row.id }}', Content-Type = 'application/scim+json' }
         body = { user = '{{ item }}', notify = false }",
    );
    fixture.db.execute("UPDATE users SET note = 'a/b c?é&'");
    let expected = json!({
        "line": "PUT /people/a%2Fb%20c%3F%C3%A9%26?id=1",
        "headers": ["application/scim+json", "no. 1"],
        "body": {"user": {"guid": derive_guid("users/1"), "email": format_email(1)}, "notify": false},
    });
    assert_eq!(capture_request(&fixture, "/people/{{ row.note }}?id={{ row.id }}"), expected);
}

#[test]
fn batch_body_defaults_to_json_array() {
    let fixture = HttpFixture::with_format(ResponseFormat::Atomic, 2);
    fixture.job.unset("target.body");
    let body = [1, 2].map(|id| json!({"guid": derive_guid(&format!("users/{id}")), "email": format_email(id)}));
    let expected = json!({"line": "POST /import", "headers": ["application/json", null], "body": body});
    assert_eq!(capture_request(&fixture, "/import"), expected);
}

#[test]
fn line_break_in_header_value_fails_only_its_record() {
    let fixture = HttpFixture::new(3).with("target.headers.X-Note = '{{ row.note }}'");
    fixture.db.execute(r"UPDATE users SET note = IF(id = 2, 'a\r\nX-Admin: yes', 'plain')");
    fixture.job.run().assert_totals(done(2).failed(1));
    fixture.assert_record(2, "failed", "shape");
}
