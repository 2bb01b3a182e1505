//! Loads the SQL fixtures in `tests/cases`, which every target is tested with.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use bigdecimal::BigDecimal;
use rowferry_test_support::mysql::{Flavor, Options, Server};
use serde_json::value::RawValue;

use super::*;

pub const CHUNK_SIZES: [usize; 3] = [1, 2, 1000];

pub struct Case {
    pub name: String,
    sql: String,
}

impl Case {
    /// Loads the cases in `category`, which is `keys` or `values`.
    pub fn load_all(category: &str) -> Vec<Self> {
        let files = list_files(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cases").join(category));
        assert!(!files.is_empty(), "no cases in {category}");
        let read_case = |path: &Path| Self {
            name: format!("{category}/{}", path.file_name().unwrap().display()),
            sql: fs::read_to_string(path).unwrap(),
        };
        files.iter().map(|path| read_case(path)).collect()
    }

    /// Creates a database that contains the case's table `t`.
    pub fn load(&self, server: &Server) -> Database {
        let db = server.create_database();
        db.execute("SET NAMES utf8mb4, time_zone = '+00:00', sql_mode = 'TRADITIONAL'");
        // The server would treat a trailing comment as an empty statement.
        db.execute(&self.sql.lines().filter(|line| !line.starts_with("--")).collect::<Vec<_>>().join("\n"));
        db
    }

    /// Returns only the last of `chunk_sizes` for a value case with an `INT` key, whose chunk boundaries the key cases
    /// already test.
    pub fn select_chunk_sizes<'a>(&self, chunk_sizes: &'a [usize]) -> &'a [usize] {
        let is_redundant = self.name.starts_with("values/") && self.sql.contains("id INT PRIMARY KEY");
        if is_redundant { &chunk_sizes[chunk_sizes.len() - 1..] } else { chunk_sizes }
    }

    /// The expected rows as canonical JSON, sorted.
    pub fn expected_records(&self, flavor: Flavor) -> Vec<String> {
        sorted(
            self.find_annotations("-- => ")
                .chain(self.find_annotations(&format!("-- {flavor:?} => ")))
                .map(canonicalize_json),
        )
    }

    /// The rows that cannot be copied losslessly, as `KEY CAUSE`.
    pub fn expected_copy_failures(&self, flavor: Flavor) -> Vec<&str> {
        sorted(
            self.find_annotations("-- uncopied: ").chain(self.find_annotations(&format!("-- {flavor:?} uncopied: "))),
        )
    }

    /// For a keyless table, the column that must be rejected as `table.key`.
    pub fn invalid_key_column(&self) -> Option<&str> {
        self.find_annotations("-- refused: ").next()
    }

    fn find_annotations<'a>(&'a self, prefix: &str) -> impl Iterator<Item = &'a str> {
        self.sql.lines().filter_map(move |line| line.strip_prefix(prefix))
    }
}

/// Sorts object members and normalizes numbers, without converting any number to a float.
pub fn canonicalize_json(json: &str) -> String {
    match json.as_bytes()[0] {
        b'{' => {
            let members: BTreeMap<String, &RawValue> = serde_json::from_str(json).unwrap();
            let members = members.iter().map(|(name, value)| format!("{name:?}: {}", canonicalize_json(value.get())));
            format!("{{{}}}", Vec::from_iter(members).join(", "))
        }
        b'[' => {
            let elements: Vec<&RawValue> = serde_json::from_str(json).unwrap();
            format!("[{}]", Vec::from_iter(elements.iter().map(|element| canonicalize_json(element.get()))).join(", "))
        }
        b'-' | b'0'..=b'9' => json.parse::<BigDecimal>().unwrap().normalized().to_string(),
        _ => serde_json::from_str::<Value>(json).unwrap().to_string(),
    }
}

/// A shared server with a non-UTC time zone and an unusual `sql_mode`, to expose sessions that do not set their own.
pub fn get_nondefault_server(flavor: Flavor) -> &'static Server {
    fn start(flavor: Flavor) -> Server {
        let sql_mode = Some("TRADITIONAL,NO_BACKSLASH_ESCAPES,ANSI_QUOTES,ONLY_FULL_GROUP_BY,PAD_CHAR_TO_FULL_LENGTH");
        Server::start(flavor, &Options { time_zone: Some("Europe/Berlin"), sql_mode, ..Options::default() })
    }
    static MARIADB: LazyLock<Server> = LazyLock::new(|| start(Flavor::MariaDb));
    static MYSQL: LazyLock<Server> = LazyLock::new(|| start(Flavor::MySql84));
    match flavor {
        Flavor::MariaDb => &MARIADB,
        Flavor::MySql84 => &MYSQL,
    }
}
