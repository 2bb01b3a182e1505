//! Source settings from command-line flags. They are converted to TOML, so that they are validated like a job file's.

use std::path::Path;

use super::setting::{File, Setting};
use super::{Environment, database};
use crate::error::Result;
use crate::mysql::Endpoint;

pub struct SourceOptions {
    pub url: String,
    pub tls: bool,
    pub ca_file: Option<String>,
}

impl SourceOptions {
    pub fn build_endpoint(&self, environment: &Environment<'_>) -> Result<Endpoint> {
        let mut settings = toml::Table::new();
        settings.insert("url".to_owned(), self.url.as_str().into());
        settings.insert("tls".to_owned(), self.tls.into());
        if let Some(path) = self.ca_file.as_deref() {
            settings.insert("ca_file".to_owned(), path.into());
        }
        let file = File::from_text(Path::new("--source"), settings.to_string(), environment).without_line_numbers();
        let document = file.parse()?;
        let section = Setting::root(&file, &document).parse_section(database::SETTINGS)?;
        database::parse(section.get_required("url", "it")?, &section, "source")
    }
}
