//! A fixture for jobs that run `child.py`, and readers for the files that the script writes.

use super::*;

const JOB: &str = r#"
guid_namespace = "${GUID_NAMESPACE}"
target = { kind = "command", command = ["python3", "child.py"], batch = 5 }

[[table]]
name = "users"
association = "user_guid"
fields = { email = "{{ row.email }}", note = "{{ row.note }}" }
"#;

pub fn write_child_script(job: &Job) {
    job.write("child.py", include_str!("child.py"));
}

/// Returns no lines if the script has not yet created the file `name`.
pub fn read_child_lines(job: &Job, name: &str) -> Vec<String> {
    fs::read_to_string(job.path(name)).unwrap_or_default().lines().map(str::to_owned).collect()
}

/// Sets the row's `note`, which selects how `child.py` handles the row.
pub fn set_note(db: &Database, table: &str, id: usize, note: &str) {
    let literal = note.replace('\\', "\\\\").replace('\'', "''");
    db.execute(&format!("UPDATE {table} SET note = '{literal}' WHERE id = {id}"));
}

/// A job that delivers the table `users` to `child.py` as a command target.
pub struct CommandFixture {
    pub job: Job,
    pub db: Database,
}

impl CommandFixture {
    pub fn new(user_count: usize) -> Self {
        let fixture = Self { job: Job::new(BINARY, JOB), db: mysql::mariadb().create_database() };
        fixture.db.execute(USERS);
        add_users(&fixture.db, 1..=user_count);
        write_child_script(&fixture.job);
        let source = format!("source.url = '{}'", fixture.db.url());
        fixture.with(&source)
    }

    pub fn with(self, settings: &str) -> Self {
        self.job.set(settings);
        self
    }

    pub fn with_lookup(self) -> Self {
        self.with("target.remote_ids = true\ntarget.lookup.wait = '100ms'")
    }

    pub fn with_note(self, id: usize, note: &str) -> Self {
        set_note(&self.db, "users", id, note);
        self
    }

    /// Returns the GUIDs stored by the script, sorted, including duplicates.
    pub fn read_stored_guids(&self) -> Vec<String> {
        let parse_guid =
            |line: &String| serde_json::from_str::<Value>(line).unwrap()["guid"].as_str().unwrap().to_owned();
        sorted(read_child_lines(&self.job, "stored").iter().map(parse_guid))
    }

    pub fn query_guids(&self, state: &str) -> Vec<String> {
        sorted(self.job.query(&["--state", state]).iter().map(|record| record["guid"].as_str().unwrap().to_owned()))
    }

    /// Asserts that there are no duplicates, and that the script, the ledger and the association table agree on every
    /// record that is not unknown.
    #[track_caller]
    pub fn assert_consistent(&self) {
        let mut stored = self.read_stored_guids();
        let unknown = self.query_guids("unknown");
        assert!(stored.windows(2).all(|pair| pair[0] != pair[1]), "a record was stored twice");
        stored.retain(|guid| !unknown.contains(guid));
        assert_eq!(stored, self.query_guids("done"), "the script and the ledger differ");
        assert_eq!(
            stored,
            sorted(self.db.query_column("SELECT guid FROM user_guid")),
            "the script and the association table differ"
        );
    }
}
