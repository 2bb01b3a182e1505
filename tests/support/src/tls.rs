//! A private certificate authority, generated with `openssl`.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tempfile::TempDir;

/// A CA certificate and one server certificate signed by it.
pub struct Certificates(TempDir);

impl Certificates {
    pub fn for_loopback() -> Self {
        Self::new("IP:127.0.0.1")
    }

    /// `names` is a subjectAltName list, such as `DNS:db.test`.
    pub fn new(names: &str) -> Self {
        let certificates = Self(TempDir::new().expect("create a directory for certificates"));
        // An empty configuration keeps the system's default extensions out.
        fs::write(certificates.0.path().join("empty.cnf"), "").expect("write the openssl configuration");
        certificates.issue_certificate(
            "-subj /CN=authority -keyout ca.key -out ca.pem -addext basicConstraints=critical,CA:TRUE",
        );
        certificates.issue_certificate(&format!(
            "-subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key -addext subjectAltName={names}"
        ));
        certificates
    }

    fn issue_certificate(&self, arguments: &str) {
        let output = Command::new("openssl")
            .args("req -config empty.cnf -x509 -days 2 -noenc -newkey ec -pkeyopt ec_paramgen_curve:P-256".split(' '))
            .args(arguments.split(' '))
            .current_dir(self.0.path())
            .output()
            .expect("run openssl, from the package of that name");
        assert!(output.status.success(), "openssl failed: {}", String::from_utf8_lossy(&output.stderr));
    }

    pub fn ca_path(&self) -> PathBuf {
        self.0.path().join("ca.pem")
    }

    pub fn certificate_path(&self) -> PathBuf {
        self.0.path().join("server.pem")
    }

    pub fn key_path(&self) -> PathBuf {
        self.0.path().join("server.key")
    }

    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, which loopback tests do not need")]
    pub(crate) fn build_server_config(&self) -> Arc<ServerConfig> {
        let certificate = CertificateDer::from_pem_file(self.certificate_path()).expect("read the certificate");
        let key = PrivateKeyDer::from_pem_file(self.key_path()).expect("read the key");
        ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into())
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(vec![certificate], key))
            .expect("configure TLS")
            .into()
    }
}
