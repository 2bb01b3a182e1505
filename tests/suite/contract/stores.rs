//! A [`Store`] implementation for each target.

use rowferry_test_support::dynamodb::{Table, dynalite};

use super::*;

pub struct Http(Api);

impl Store for Http {
    fn start() -> Self {
        Self(Api::start(Config {
            response_format: ResponseFormat::ByGuid,
            duplicates: Duplicates::Conflict,
            ..Config::default()
        }))
    }

    fn port(&self) -> u16 {
        self.0.address().port()
    }

    fn settings(&self, port: u16) -> String {
        let settings = self.0.settings() + &self.0.lookup_settings() + "target.lookup.wait = '500ms'";
        settings.replace(&self.0.url(), &format!("http://127.0.0.1:{port}"))
    }

    fn list_records(&self) -> Vec<String> {
        self.0.users().iter().map(|user| format!("{} {}", user.email, user.guid)).collect()
    }

    fn insert_record(&self, email: &str, guid: &str) {
        self.0.insert_user(&json!({"email": email, "guid": guid}));
    }

    fn delete_record(&self, _: &str, guid: &str) {
        self.0.delete_user(guid);
    }
}

pub struct Mysql(Database);

impl Store for Mysql {
    const COMMIT_MARKER: &str = "COMMIT";

    fn start() -> Self {
        let db = mysql::mariadb().create_database();
        db.execute("CREATE TABLE users (email VARCHAR(100) PRIMARY KEY, guid CHAR(36) NOT NULL)");
        Self(db)
    }

    fn port(&self) -> u16 {
        self.0.port()
    }

    fn settings(&self, port: u16) -> String {
        format!("target = {{ kind = 'mysql', url = '{}' }}", self.0.url_through(port))
    }

    fn list_records(&self) -> Vec<String> {
        self.0.query_column("SELECT CONCAT(email, ' ', guid) FROM users")
    }

    fn insert_record(&self, email: &str, guid: &str) {
        self.0.execute(&format!("INSERT INTO users VALUES ('{email}', '{guid}')"));
    }

    fn delete_record(&self, email: &str, _: &str) {
        self.0.execute(&format!("DELETE FROM users WHERE email = '{email}'"));
    }
}

pub struct DynamoDb(Table);

impl Store for DynamoDb {
    fn start() -> Self {
        Self(dynalite().create_table(&["email:S"]))
    }

    fn port(&self) -> u16 {
        dynalite().port()
    }

    fn settings(&self, port: u16) -> String {
        let target = format!("kind = 'dynamodb', region = 'eu-west-1', endpoint = 'http://127.0.0.1:{port}'");
        format!("target = {{ {target} }}\ntable.to = '{}'", self.0.name)
    }

    fn list_records(&self) -> Vec<String> {
        self.0.scan_attributes(&["email", "guid"])
    }

    fn insert_record(&self, email: &str, guid: &str) {
        self.0.put(json!({"email": {"S": email}, "guid": {"S": guid}}));
    }

    fn delete_record(&self, email: &str, _: &str) {
        self.0.delete(json!({"email": {"S": email}}));
    }
}
