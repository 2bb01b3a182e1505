//! A server's address and credentials, and the classification of the errors that a connection to it returns.

use std::time::Duration;

use mysql_async::{DriverError, IoError, OptsBuilder, SslOpts};

use crate::error::{Error, ErrorKind};

/// Has no `Debug`, because of the password.
#[derive(Clone)]
pub struct Endpoint {
    /// The server's role in the job, for messages: "source", "target `eu`".
    pub role: String,
    pub host: String,
    pub port: u16,
    pub socket: Option<String>,
    pub user: String,
    pub password: String,
    pub database: String,
    pub tls: Option<Tls>,
    pub timeout: Duration,
}

#[derive(Clone)]
pub struct Tls {
    /// CA certificates in PEM format, trusted instead of the built-in roots.
    pub ca_certificates: Option<Vec<u8>>,
    pub hostname: Option<String>,
}

impl Endpoint {
    pub fn address(&self) -> String {
        match &self.socket {
            Some(socket) => format!("{socket}/{}", self.database),
            None => format!("{}:{}/{}", self.host, self.port, self.database),
        }
    }

    pub(super) fn build_driver_options(&self, max_packet_bytes: usize) -> OptsBuilder {
        let tls = self.tls.clone().map(|tls| {
            SslOpts::default()
                .with_disable_built_in_roots(tls.ca_certificates.is_some())
                .with_root_certs(tls.ca_certificates.into_iter().map(Into::into).collect())
                .with_danger_tls_hostname_override(tls.hostname)
        });
        OptsBuilder::default()
            .ip_or_hostname(&self.host)
            .tcp_port(self.port)
            .socket(self.socket.as_ref())
            .user(Some(&self.user))
            .pass(Some(&self.password).filter(|password| !password.is_empty()))
            .db_name(Some(&self.database))
            .ssl_opts(tls)
            // The driver would otherwise switch to a socket on this host, which may belong to another server.
            .prefer_socket(false)
            .tcp_keepalive(Some(Duration::from_secs(30)))
            // A server may send rows that are larger than its own `max_allowed_packet`.
            .max_allowed_packet(Some(max_packet_bytes))
            .wait_timeout(Some(28800))
            .stmt_cache_size(0)
    }

    /// Classifies `error` as an outage, which is retried, or as fatal, and adds a hint for the operator.
    pub(super) fn classify_error(&self, error: mysql_async::Error) -> Error {
        use ErrorKind::{Fatal, Outage};
        const TLS_HINT: &str = "; check `ca_file` and `tls_hostname`";
        let mut sql_code = None;
        let (kind, cause, hint) = match error {
            mysql_async::Error::Server(error) => {
                sql_code = Some(error.code);
                let (kind, hint) = classify_server_error(error.code);
                (kind, format!("{} (error {})", error.message, error.code), hint)
            }
            mysql_async::Error::Io(IoError::Tls(error)) => (Fatal, format!("TLS failed: {error}"), TLS_HINT),
            mysql_async::Error::Io(IoError::Io(error))
                if error.get_ref().is_some_and(|inner| inner.is::<rustls::Error>()) =>
            {
                (Fatal, format!("TLS failed: {error}"), TLS_HINT)
            }
            mysql_async::Error::Io(IoError::Io(error)) => {
                (Outage, format!("cannot be reached: {error}"), "; if it is up, check its host and port")
            }
            mysql_async::Error::Driver(DriverError::ConnectionClosed) => (Outage, "closed the connection".into(), ""),
            mysql_async::Error::Driver(DriverError::NoClientSslFlagFromServer) => {
                (Fatal, "does not offer TLS".into(), "; turn it on there, or remove `tls` and `ca_file`")
            }
            other => (Fatal, other.to_string(), ""),
        };
        Error { kind, message: format!("the {} at {}: {cause}{hint}", self.role, self.address()), sql_code }
    }
}

fn classify_server_error(code: u16) -> (ErrorKind, &'static str) {
    match code {
        // Too many connections, shutdown, network error, killed query, lock timeout, deadlock or failover.
        1040
        | 1047
        | 1053
        | 1158..=1161
        | 1180
        | 1184
        | 1203
        | 1205
        | 1213
        | 1226
        | 1317
        | 1412
        | 1615
        | 1927
        | 3101
        | 3169
        | 4031 => (ErrorKind::Outage, ""),
        1969 | 3024 => (ErrorKind::Outage, "; if this persists, raise the server's limit for this user"),
        1290 | 1836 => (ErrorKind::Outage, "; if it is a replica, give the primary's URL"),
        1045 | 1698 => (ErrorKind::Fatal, "; check the user and password in its `url`"),
        1044 => (ErrorKind::Fatal, "; check the database in its `url`, and the user's grants"),
        1049 => (ErrorKind::Fatal, "; check the database in its `url`, or create it"),
        1142 | 1143 | 1227 => (ErrorKind::Fatal, "; grant that to the user, and run again"),
        3159 => (ErrorKind::Fatal, "; set `tls = true` or `ca_file` beside its `url`"),
        _ => (ErrorKind::Fatal, ""),
    }
}
