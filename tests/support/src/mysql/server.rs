//! Initializes, starts and stops one database server.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, fs};

use parking_lot::Mutex;

use super::client::{Client, Database};
use crate::net::Port;
use crate::process_guard::{Directory, Process};
use crate::tls::Certificates;
use crate::wait;

/// The account that every server has, with all privileges.
pub const USER: &str = "ferry";
pub const PASSWORD: &str = "db-pw-4f9c1e7a";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flavor {
    MariaDb,
    /// Installed under `$ROWFERRY_MYSQL84`, by default `target/mysql84`.
    MySql84,
}

/// Global server settings. `None` keeps the server's default.
#[derive(Default)]
pub struct Options<'a> {
    /// An offset such as `+08:00`, or a zone of the system such as `Europe/Berlin`.
    pub time_zone: Option<&'a str>,
    pub sql_mode: Option<&'a str>,
    pub tls: Option<&'a Certificates>,
    pub max_allowed_packet: Option<usize>,
    pub local_infile: Option<bool>,
    /// Additional command-line arguments, which override the test defaults.
    pub arguments: &'a [&'a str],
}

pub struct Server {
    flavor: Flavor,
    port: Port,
    /// Environment assignments followed by the command line, passed to `env`.
    command: Vec<String>,
    database_count: AtomicUsize,
    // Declared before `directory`, so that the server is killed before its files are deleted.
    process: Mutex<Option<Process>>,
    directory: Directory,
}

impl Server {
    pub fn start(flavor: Flavor, options: &Options) -> Self {
        let directory = Directory::create();
        let port = Port::reserve();
        copy_directory(&get_template_directory(flavor).join("data"), &directory.path().join("data"));
        write_init_script(directory.path());
        let command = build_command_line(flavor, directory.path(), port.number(), options);
        let server = Self { flavor, port, command, database_count: 0.into(), process: Mutex::default(), directory };
        server.resume();
        server
    }

    pub fn flavor(&self) -> Flavor {
        self.flavor
    }

    pub fn port(&self) -> u16 {
        self.port.number()
    }

    /// Creates an empty utf8mb4 database.
    pub fn create_database(&self) -> Database {
        Database::create(self.port(), format!("db{}", self.database_count.fetch_add(1, Ordering::Relaxed)))
    }

    /// Shuts down gracefully. Connections are refused until [`resume`](Self::resume).
    pub fn stop(&self) {
        if let Some(mut process) = self.process.lock().take() {
            process.terminate();
        }
    }

    /// Stops the server, copies its data directory and starts it again.
    pub fn save_backup(&self) {
        self.copy_while_stopped("data", "backup");
    }

    /// Restarts from the last backup.
    pub fn restore_backup(&self) {
        self.copy_while_stopped("backup", "data");
    }

    fn copy_while_stopped(&self, from: &str, to: &str) {
        self.stop();
        let [from, to] = [from, to].map(|name| self.directory.path().join(name));
        if to.exists() {
            fs::remove_dir_all(&to).expect("remove the old directory");
        }
        copy_directory(&from, &to);
        self.resume();
    }

    /// Starts the server on the same port with the same data, and waits until it accepts connections.
    pub fn resume(&self) {
        self.process.lock().get_or_insert_with(|| {
            let mut process = Process::spawn(Path::new("env"), &self.command);
            wait::wait_until("the database server accepts connections", || {
                assert!(!process.has_exited(), "{:?} did not start:\n{}", self.flavor, read_log(self.directory.path()));
                Client::connect(self.port(), None).is_ok()
            });
            process
        });
    }
}

fn copy_directory(from: &Path, to: &Path) {
    let status = Command::new("cp").arg("-a").args([from, to]).status().expect("run cp");
    assert!(status.success(), "cannot copy {} to {}", from.display(), to.display());
}

fn read_log(directory: &Path) -> String {
    fs::read_to_string(directory.join("log")).unwrap_or_default()
}

fn find_server_binary(flavor: Flavor) -> PathBuf {
    match flavor {
        Flavor::MariaDb => find_executable("mariadbd"),
        Flavor::MySql84 => {
            let default = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/mysql84");
            let program = env::var_os("ROWFERRY_MYSQL84").map_or_else(default, PathBuf::from).join("bin/mysqld");
            program.canonicalize().unwrap_or_else(|_| {
                panic!("no MySQL 8.4 at {}: run scripts/test, or set ROWFERRY_MYSQL84", program.display())
            })
        }
    }
}

/// Also searches `sbin`, which is not in a non-root user's `PATH`.
fn find_executable(name: &str) -> PathBuf {
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .chain(["/usr/sbin".into(), "/usr/local/sbin".into()])
        .map(|directory| directory.join(name))
        .find(|path| path.is_file())
        .unwrap_or_else(|| panic!("no {name}: run scripts/test, or install the package mariadb-server"))
}

/// The arguments common to initialization and startup.
fn build_storage_arguments(flavor: Flavor, directory: &Path) -> Vec<String> {
    let root = directory.display();
    let mut arguments = vec![
        "--no-defaults".to_owned(),
        format!("--datadir={root}/data"),
        format!("--tmpdir={root}"),
        format!("--log-error={root}/log"),
        "--innodb-flush-log-at-trx-commit=0".to_owned(),
        "--innodb-doublewrite=OFF".to_owned(),
        "--innodb-flush-method=nosync".to_owned(),
        "--innodb-use-native-aio=0".to_owned(),
        "--innodb-buffer-pool-dump-at-shutdown=OFF".to_owned(),
        "--innodb-buffer-pool-load-at-startup=OFF".to_owned(),
        "--performance-schema=OFF".to_owned(),
    ];
    let flavor_arguments: &[&str] = match flavor {
        Flavor::MariaDb => &["--innodb-log-file-size=16M", "--debug-no-sync"],
        // The dedicated log writer threads spin, which takes CPU time from the other tests.
        Flavor::MySql84 => {
            &["--innodb-redo-log-capacity=32M", "--innodb-log-writer-threads=OFF", "--mysqlx=OFF", "--skip-log-bin"]
        }
    };
    arguments.extend(flavor_arguments.iter().map(|argument| argument.to_string()));
    if rustix::process::geteuid().is_root() {
        arguments.push("--user=root".to_owned());
    }
    arguments
}

/// Returns a directory whose `data` is initialized once per process, and copied for each server of `flavor`.
fn get_template_directory(flavor: Flavor) -> &'static Path {
    static MARIADB: LazyLock<Directory> = LazyLock::new(|| create_template_directory(Flavor::MariaDb));
    static MYSQL: LazyLock<Directory> = LazyLock::new(|| create_template_directory(Flavor::MySql84));
    match flavor {
        Flavor::MariaDb => MARIADB.path(),
        Flavor::MySql84 => MYSQL.path(),
    }
}

fn create_template_directory(flavor: Flavor) -> Directory {
    let template = Directory::create();
    let directory = template.path();
    let (installer, argument) = match flavor {
        Flavor::MariaDb => (find_executable("mariadb-install-db"), "--skip-test-db"),
        Flavor::MySql84 => (find_server_binary(flavor), "--initialize-insecure"),
    };
    let output = Command::new(installer)
        .args(build_storage_arguments(flavor, directory))
        .arg(argument)
        .output()
        .expect("run the installer");
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{flavor:?} could not be installed:\n{stderr}{}", read_log(directory));
    if flavor == Flavor::MySql84 {
        // Without this file, each copy generates its own `server_uuid`.
        fs::remove_file(directory.join("data/auto.cnf")).expect("remove auto.cnf");
    }
    template
}

fn write_init_script(directory: &Path) {
    let create_user_sql = format!(
        "CREATE USER IF NOT EXISTS {USER}@'%' IDENTIFIED BY '{PASSWORD}';\n\
         GRANT ALL ON *.* TO {USER}@'%' WITH GRANT OPTION;\n"
    );
    fs::write(directory.join("init.sql"), create_user_sql).expect("write the start-up script");
}

fn build_command_line(flavor: Flavor, directory: &Path, port: u16, options: &Options) -> Vec<String> {
    let root = directory.display();
    // A named time zone is set through `TZ`, because the server's time zone tables are empty.
    let is_offset = |zone: &&str| zone.starts_with(['+', '-']);
    let system_zone = options.time_zone.filter(|zone| !is_offset(zone)).unwrap_or("UTC");
    let mut command = vec![format!("TZ={system_zone}"), find_server_binary(flavor).display().to_string()];
    command.extend(build_storage_arguments(flavor, directory));
    command.extend([
        "--bind-address=127.0.0.1".to_owned(),
        format!("--port={port}"),
        format!("--socket={root}/socket"),
        format!("--pid-file={root}/pid"),
        format!("--init-file={root}/init.sql"),
        "--skip-name-resolve".to_owned(),
        "--max-connections=1000".to_owned(),
    ]);
    if let Some(offset) = options.time_zone.filter(is_offset) {
        command.push(format!("--default-time-zone={offset}"));
    }
    if let Some(sql_mode) = options.sql_mode {
        command.push(format!("--sql-mode={sql_mode}"));
    }
    if let Some(byte_count) = options.max_allowed_packet {
        command.push(format!("--max-allowed-packet={byte_count}"));
    }
    if let Some(is_enabled) = options.local_infile {
        command.push(format!("--local-infile={}", u8::from(is_enabled)));
    }
    if let Some(tls) = options.tls {
        for (name, file) in [("ca", tls.ca_path()), ("cert", tls.certificate_path()), ("key", tls.key_path())] {
            command.push(format!("--ssl-{name}={}", file.display()));
        }
    }
    command.extend(options.arguments.iter().map(|argument| argument.to_string()));
    command
}
