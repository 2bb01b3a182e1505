//! Temporary MariaDB and MySQL servers on loopback, and a blocking client for them.
//!
//! Most tests create a [`Database`] on a server shared by the process. A test that stops its server or changes global
//! settings must start a separate one.

mod client;
mod server;

use std::sync::LazyLock;

pub use client::{Client, Database};
pub use server::{Flavor, Options, PASSWORD, Server, USER};

/// The shared MariaDB server.
pub fn mariadb() -> &'static Server {
    // Concurrent bulk loads would wait for checkpoints with the small redo log of other test servers.
    const ARGUMENTS: &[&str] = &["--innodb-log-file-size=96M"];
    static SERVER: LazyLock<Server> =
        LazyLock::new(|| Server::start(Flavor::MariaDb, &Options { arguments: ARGUMENTS, ..Options::default() }));
    &SERVER
}

/// The shared MySQL 8.4 server.
pub fn mysql84() -> &'static Server {
    static SERVER: LazyLock<Server> = LazyLock::new(|| Server::start(Flavor::MySql84, &Options::default()));
    &SERVER
}
