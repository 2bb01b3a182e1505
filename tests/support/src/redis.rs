//! A temporary Redis server.

use std::net::TcpStream;
use std::path::Path;
use std::process::Command;

use crate::net::Port;
use crate::process_guard::{Directory, Process};
use crate::tls::Certificates;
use crate::wait;

pub struct Redis {
    process: Option<Process>,
    arguments: Vec<String>,
    port: Port,
    directory: Directory,
}

impl Redis {
    pub fn start() -> Self {
        Self::start_with_arguments(|port| format!("--port {port}"))
    }

    pub fn start_tls(certificates: &Certificates, password: &str) -> Self {
        let certificate = certificates.certificate_path();
        let key = certificates.key_path();
        let tls_arguments = format!("--tls-cert-file {} --tls-key-file {}", certificate.display(), key.display());
        Self::start_with_arguments(|port| {
            format!("--port 0 --tls-port {port} --tls-auth-clients no {tls_arguments} --requirepass {password}")
        })
    }

    fn start_with_arguments(arguments: impl Fn(u16) -> String) -> Self {
        let port = Port::reserve();
        let directory = Directory::create();
        let command_line =
            format!("--bind 127.0.0.1 --dir {} {}", directory.path().display(), arguments(port.number()));
        let mut redis =
            Self { process: None, arguments: command_line.split(' ').map(str::to_owned).collect(), port, directory };
        redis.restart();
        redis
    }

    /// Kills the server and starts it again, with the snapshot of the last `SAVE` if there is one.
    pub fn restart(&mut self) {
        self.kill();
        self.process = Some(Process::spawn(Path::new("redis-server"), &self.arguments));
        wait::wait_until("redis-server listens", || TcpStream::connect(self.port.address()).is_ok());
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.port.address())
    }

    /// Builds a `redis-cli` invocation for the space-separated `command`.
    pub fn build_client_command(&self, command: &str) -> Command {
        let mut client = Command::new("redis-cli");
        client.current_dir(self.directory.path()).args(["-h", "127.0.0.1", "-p", &self.port.number().to_string()]);
        client.args(command.split(' '));
        client
    }

    pub fn execute(&self, command: &str) -> String {
        let output = self.build_client_command(command).output().expect("run redis-cli, from the package redis-server");
        String::from_utf8_lossy(&output.stdout).trim().to_owned()
    }
}
