//! A blocking SQL client for tests. Every value is returned in its text-protocol form.

use std::ops::Deref;

use mysql_async::prelude::Queryable;
use mysql_async::{Conn, OptsBuilder, Row, Value};
use parking_lot::Mutex;
use tokio::runtime::{Builder, Runtime};

use super::server::{PASSWORD, USER};

/// One session, which keeps its variables and its open transaction between calls.
pub struct Client {
    connection: Mutex<Conn>,
    runtime: Runtime,
}

impl Client {
    pub(super) fn connect(port: u16, database: Option<&str>) -> mysql_async::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let options = OptsBuilder::default()
            .ip_or_hostname("127.0.0.1")
            .tcp_port(port)
            .prefer_socket(false)
            .user(Some(USER))
            .pass(Some(PASSWORD))
            .db_name(database);
        Ok(Self { connection: Mutex::new(runtime.block_on(Conn::new(options))?), runtime })
    }

    /// Runs one or more statements, and returns the rows of all result sets.
    #[track_caller]
    pub fn query_rows(&self, sql: &str) -> Vec<Vec<String>> {
        let mut connection = self.connection.lock();
        let result_rows = self.runtime.block_on(async {
            let mut result = connection.query_iter(sql).await?;
            let mut rows: Vec<Row> = result.collect().await?;
            while !result.is_empty() {
                rows.extend(result.collect::<Row>().await?);
            }
            // The error of a later statement surfaces only here.
            result.drop_result().await.map(|()| rows)
        });
        match result_rows {
            Ok(rows) => rows.into_iter().map(|row| row.unwrap().into_iter().map(format_value).collect()).collect(),
            Err(error) => panic!("{error}\nin: {sql:.2000}"),
        }
    }

    #[track_caller]
    pub fn execute(&self, sql: &str) {
        self.query_rows(sql);
    }

    #[track_caller]
    pub fn query_column(&self, sql: &str) -> Vec<String> {
        self.query_rows(sql).into_iter().map(|mut row| row.swap_remove(0)).collect()
    }

    #[track_caller]
    pub fn query_value(&self, sql: &str) -> String {
        let [value] = self.query_column(sql).try_into().expect("exactly one row");
        value
    }

    /// Runs `SELECT COUNT(*) FROM {from_clause}`. `from_clause` may include joins and a `WHERE` clause.
    #[track_caller]
    pub fn count_rows(&self, from_clause: &str) -> usize {
        self.query_value(&format!("SELECT COUNT(*) FROM {from_clause}")).parse().expect("a count")
    }

    pub fn has_table(&self, name: &str) -> bool {
        self.query_column("SHOW TABLES").iter().any(|table| table == name)
    }
}

fn format_value(value: Value) -> String {
    match value {
        Value::Bytes(bytes) => String::from_utf8_lossy_owned(bytes),
        other => other.as_sql(true),
    }
}

/// A database used by a single test, and a session connected to it.
pub struct Database {
    name: String,
    port: u16,
    client: Client,
}

impl Database {
    pub(super) fn create(port: u16, name: String) -> Self {
        let client = Client::connect(port, None).expect("connect to the test server");
        client.execute(&format!("CREATE DATABASE {name} CHARACTER SET utf8mb4 COLLATE utf8mb4_general_ci; USE {name}"));
        Self { name, port, client }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn url(&self) -> String {
        self.url_through(self.port)
    }

    /// The URL with another loopback `port`, such as a proxy's.
    pub fn url_through(&self, port: u16) -> String {
        format!("mysql://{USER}:{PASSWORD}@127.0.0.1:{port}/{}", self.name)
    }

    pub fn open_session(&self) -> Client {
        Client::connect(self.port, Some(&self.name)).expect("connect to the test database")
    }

    /// Replaces the session after a server restart.
    pub fn reconnect(&mut self) {
        self.client = self.open_session();
    }
}

impl Deref for Database {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}
