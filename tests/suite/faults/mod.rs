//! The source, the target or the ledger changes during a job. Exit code 0 must still mean that every record is stored.

mod changed_addresses;
mod hidden_losses;
mod lost_records;
mod ownership;
mod recovery;
mod responses;
mod schema_changes;
mod service_identity;
mod verification;

use rowferry_test_support::job::Output;

use crate::support::*;

/// Runs the job, and calls `change` while it is paused with at least `done_count` records done and others unread.
#[track_caller]
fn change_during_run(job: &Job, done_count: usize, change: impl FnOnce()) -> Output {
    job.set("source.max_rows_per_second = 200");
    let mut run = job.start();
    run.wait_until("records are done", || job.run_status().parse_totals().done >= done_count);
    job.run_command(&["tune", "max_rows_per_second=0"]).assert_exit_code(0);
    assert_eq!(job.run_status().parse_json()["complete"], false);
    change();
    // The change may have stopped the run already.
    job.run_command(&["tune", "max_rows_per_second=none"]);
    let output = run.wait();
    job.unset("source.max_rows_per_second");
    output
}

fn create_html_response(status: u16) -> Response {
    let body = "<!DOCTYPE html><html><body>Please sign in</body></html>";
    let head = format!(
        "HTTP/1.1 {status} -\r\nContent-Type: text/html\r\nConnection: close\r\nContent-Length: {}",
        body.len()
    );
    Response::Raw(format!("{head}\r\n\r\n{body}").into_bytes())
}

/// One record per request, with a lookup and no remote ids, so only the HTTP status indicates success.
fn create_status_only_job(user_count: usize) -> HttpFixture {
    let fixture = HttpFixture::new(user_count).with_lookup();
    fixture.job.unset("target.reply");
    fixture.job.unset("target.lookup.remote_id");
    fixture
}

/// Asserts that the API contains exactly the source's users, once each.
#[track_caller]
fn assert_stored_once(fixture: &HttpFixture) {
    let stored = sorted(fixture.api.users().into_iter().map(|user| user.email));
    assert_eq!(stored, sorted(fixture.db.query_column("SELECT email FROM users")));
}
