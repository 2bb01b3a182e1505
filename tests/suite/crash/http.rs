//! Crash tests for the HTTP target, against an API that does not deduplicate.

use rowferry_test_support::api::create_random_faults;

use super::*;

const CONCURRENCY: usize = 3;
const BATCH_SIZE: usize = 5;

struct HttpCrashFixture {
    http: HttpFixture,
    /// Whether the job can resolve records in doubt, by lookup or by an idempotent resend.
    can_resolve_doubt: bool,
}

impl HttpCrashFixture {
    fn create_http_fixture(response_format: ResponseFormat, duplicates: Duplicates) -> HttpFixture {
        let config =
            Config { response_format, duplicates, latency: millis(3), lookup_lag: millis(100), ..Config::default() };
        let batch = if response_format == ResponseFormat::Single { 1 } else { BATCH_SIZE };
        HttpFixture::with_config(config, 0).with(&format!(
            r#"source = {{ chunk_rows = 25, readers = 2 }}
               target = {{ batch = {batch}, concurrency = {CONCURRENCY}, timeout = "1s" }}"#
        ))
    }

    fn with_lookup(response_format: ResponseFormat) -> Self {
        Self {
            http: Self::create_http_fixture(response_format, Duplicates::Store).with_lookup(),
            can_resolve_doubt: true,
        }
    }

    fn idempotent() -> Self {
        Self {
            http: Self::create_http_fixture(ResponseFormat::ByGuid, Duplicates::Ignore)
                .with("target.idempotent = true"),
            can_resolve_doubt: true,
        }
    }

    fn without_lookup() -> Self {
        Self { http: Self::create_http_fixture(ResponseFormat::ByGuid, Duplicates::Store), can_resolve_doubt: false }
    }

    fn with_random_faults(self, seed: u64, probability: f64) -> Self {
        self.http.job.set(r#"target.reply.outcome = "{{ 'doubt' if status == 429 }}""#);
        self.http.api.inject_faults(create_random_faults(seed, probability));
        self
    }

    fn query_guids(&self, state: &str) -> BTreeSet<String> {
        self.get_job()
            .query(&["--state", state])
            .iter()
            .map(|record| record["guid"].as_str().unwrap().to_owned())
            .collect()
    }
}

impl CrashFixture for HttpCrashFixture {
    const FAILPOINTS: &[&str] = &["opening", "read", "gated", "sent", "recorded", "linked"];

    fn get_job(&self) -> &Job {
        &self.http.job
    }

    fn get_source(&self) -> &Database {
        &self.http.db
    }

    fn count_target_records(&self) -> usize {
        self.http.api.user_count()
    }

    fn assert_invariants(&self, last_run: &Output) {
        self.http.assert_no_duplicates();
        let totals = last_run.parse_totals();
        // Without a lookup, a row deleted while in doubt cannot be resent, so it stays unknown.
        let is_unresolvable =
            |record: &Value| record["cause"] == "row_gone" && !self.get_job().read("job.toml").contains("lookup");
        assert!(
            !self.can_resolve_doubt || self.get_job().query(&["--state", "unknown"]).iter().all(is_unresolvable),
            "{last_run}"
        );
        last_run.assert_totals(done(totals.done).skipped(totals.skipped).unknown(totals.unknown));

        let done = self.query_guids("done");
        let unknown = self.query_guids("unknown");
        let stored_guids: BTreeSet<_> = self.http.api.users().into_iter().map(|user| user.guid).collect();
        for name in self.get_source().query_column("SELECT CONCAT('users/', id) FROM users") {
            assert!(done.contains(&derive_guid(&name)) || unknown.contains(&derive_guid(&name)), "{name} was lost");
        }
        assert!(&stored_guids - &unknown == done, "the API and the ledger disagree");
        assert!(
            BTreeSet::from_iter(self.get_source().query_column("SELECT guid FROM user_guid")) == done,
            "the association table and the ledger disagree"
        );
        if unknown.is_empty() {
            self.http.assert_associations_match();
        }
    }
}

#[test]
fn kill_at_each_failpoint_causes_no_loss_or_duplicate() {
    kill_at_each_failpoint(|| HttpCrashFixture::with_lookup(ResponseFormat::ByGuid));
}

#[test]
fn kill_at_each_failpoint_without_lookup_causes_no_duplicate() {
    kill_at_each_failpoint(HttpCrashFixture::without_lookup);
}

#[test]
fn random_kills_and_faults_with_batches_cause_no_loss_or_duplicate() {
    kill_at_random(|seed| HttpCrashFixture::with_lookup(ResponseFormat::ByGuid).with_random_faults(seed, 0.08));
}

#[test]
fn random_kills_and_faults_with_single_records_cause_no_loss_or_duplicate() {
    kill_at_random(|seed| HttpCrashFixture::with_lookup(ResponseFormat::Single).with_random_faults(seed, 0.02));
}

#[test]
fn random_kills_and_faults_with_idempotent_api_cause_no_loss() {
    kill_at_random(|seed| HttpCrashFixture::idempotent().with_random_faults(seed, 0.08));
}

#[test]
fn random_kills_and_faults_without_lookup_cause_no_duplicate() {
    kill_at_random(|seed| HttpCrashFixture::without_lookup().with_random_faults(seed, 0.05));
}

#[test]
fn kill_leaves_at_most_three_unknown_batches_per_sender() {
    let fixture = HttpCrashFixture::without_lookup().http.with("source.chunk_rows = 1000");
    let mut unknown = 0;
    for round in 0..4 {
        add_users(&fixture.db, round * 1000..(round + 1) * 1000);
        assert!(fixture.job.run_crashing_at(&format!("sent:{}", 1 + round * 40)).was_killed());
        let before = std::mem::replace(&mut unknown, fixture.job.run().parse_totals().unknown);
        assert!((1..=3 * CONCURRENCY * BATCH_SIZE).contains(&(unknown - before)), "{} unknown", unknown - before);
    }
    fixture.assert_no_duplicates();
}

#[test]
#[should_panic(expected = "registered twice")]
fn invariant_check_fails_without_write_ahead_commit() {
    let fixture = HttpCrashFixture::without_lookup();
    add_users(fixture.get_source(), 1..=100);
    fixture.http.api.inject_faults(fault_for_user(50, Fault::After(Response::Stall)));
    let mut run = ChildProcess::spawn(fixture.get_job().build_command(&["run"]).env("ROWFERRY_CRASH_AT", "no-gate"));
    run.wait_until("user 50 is stored", || fixture.http.api.users().iter().any(|user| user.email == format_email(50)));
    run.kill();

    fixture.http.api.clear_faults();
    fixture.assert_invariants(&fixture.get_job().run());
}
