//! The mock API's user storage and validation.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use serde_json::value::RawValue;

#[derive(Clone, Debug)]
pub struct User {
    /// Empty if the record has no `guid` field. The same applies to `email`.
    pub guid: String,
    pub email: String,
    /// The id assigned by the API. Empty until the user is stored.
    pub id: String,
    /// The record exactly as it was sent.
    pub json: String,
}

impl User {
    pub(super) fn parse(json: &str) -> Self {
        let fields = parse_fields(json);
        let get_text = |name: &str| fields.get(name).and_then(|raw| serde_json::from_str(raw.get()).ok());
        Self {
            guid: get_text("guid").unwrap_or_default(),
            email: get_text("email").unwrap_or_default(),
            id: String::new(),
            json: json.to_owned(),
        }
    }
}

/// Leaves the values unparsed, so that a number of any precision is accepted.
fn parse_fields(json: &str) -> HashMap<String, &RawValue> {
    serde_json::from_str(json).unwrap_or_else(|error| panic!("{error} in the record {json}"))
}

/// How the API handles a user that is already stored.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Duplicates {
    /// Stores it again.
    #[default]
    Store,
    /// Returns 409 if the email address already exists.
    Conflict,
    /// Returns the original result if the GUID already exists.
    Ignore,
}

/// The result for the user at `index` in a request.
pub(super) struct RegistrationResult {
    pub index: usize,
    pub status: u16,
    pub id: Option<String>,
    pub error: Option<String>,
}

pub(super) struct Store {
    duplicates: Duplicates,
    users: Vec<User>,
    deleted_count: usize,
    emails: HashSet<String>,
    by_guid: HashMap<String, Vec<(String, Instant)>>,
}

impl Store {
    pub fn new(duplicates: Duplicates) -> Self {
        Self { duplicates, deleted_count: 0, users: Vec::new(), emails: HashSet::new(), by_guid: HashMap::new() }
    }

    pub fn users(&self) -> &[User] {
        &self.users
    }

    /// Returns the ids of the users with `guid` that were stored at least `lag` ago.
    pub fn find(&self, guid: &str, lag: Duration) -> Vec<String> {
        let entries = self.by_guid.get(guid).into_iter().flatten();
        entries.filter(|(_, stored_at)| stored_at.elapsed() >= lag).map(|(id, _)| id.clone()).collect()
    }

    pub fn delete(&mut self, guid: &str) {
        for user in self.users.extract_if(.., |user| user.guid == guid) {
            self.emails.remove(&user.email);
        }
        self.deleted_count += self.by_guid.remove(guid).map_or(0, |ids| ids.len());
    }

    /// If `is_atomic` and a user is invalid, returns only that rejection and stores nothing.
    pub fn register_all(&mut self, users: &[User], is_atomic: bool) -> Vec<RegistrationResult> {
        if is_atomic
            && let Some(rejection) = users.iter().enumerate().find_map(|(index, user)| self.find_rejection(index, user))
        {
            return vec![rejection];
        }
        let mut results = Vec::new();
        for (index, user) in users.iter().enumerate() {
            let result = match self.find_rejection(index, user) {
                Some(rejection) => rejection,
                None => RegistrationResult { index, status: 201, id: Some(self.register(user)), error: None },
            };
            results.push(result);
        }
        results
    }

    fn find_rejection(&self, index: usize, user: &User) -> Option<RegistrationResult> {
        let (status, error) = if !user.email.is_empty() && !user.email.contains('@') {
            (400, format!("{} is not an email address", user.email))
        } else if self.duplicates == Duplicates::Conflict && self.emails.contains(&user.email) {
            (409, format!("{} is taken", user.email))
        } else {
            return None;
        };
        Some(RegistrationResult { index, status, id: None, error: Some(error) })
    }

    pub fn register(&mut self, user: &User) -> String {
        let entries = self.by_guid.entry(user.guid.clone()).or_default();
        if let (Duplicates::Ignore, Some((id, _))) = (self.duplicates, entries.first()) {
            return id.clone();
        }
        let id = format!("u-{}", self.users.len() + self.deleted_count + 1);
        entries.push((id.clone(), Instant::now()));
        self.emails.insert(user.email.clone());
        self.users.push(User { id: id.clone(), ..user.clone() });
        id
    }
}
