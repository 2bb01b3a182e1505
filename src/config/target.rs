//! The `[target]` section. Its `kind` selects the parser of the other settings.

use super::setting::{Located, Setting};
use super::{command, dynamodb, http, mysql};
use crate::error::Result;
use crate::expr::Template;

#[derive(Clone)]
pub enum TargetConfig {
    Http(Box<http::HttpConfig>),
    Mysql(mysql::MysqlConfig),
    Command(command::CommandConfig),
    DynamoDb(Box<dynamodb::DynamoDbConfig>),
}

impl TargetConfig {
    /// The target's own templates that are evaluated for a record.
    pub fn list_templates(&self) -> Vec<&Located<Template>> {
        let Self::Http(http) = self else { return Vec::new() };
        http.request.list_templates().chain(http.lookup.iter().flat_map(http::LookupConfig::list_templates)).collect()
    }

    /// The `[[table]]` settings that are specific to this kind of target.
    pub(super) fn get_table_setting_names(&self) -> &'static [&'static str] {
        match self {
            Self::Http(_) | Self::Command(_) => &[],
            Self::Mysql(_) => &["to", "server", "rename", "drop", "set", "types", "target_where"],
            Self::DynamoDb(_) => &["to", "rename", "drop", "set"],
        }
    }

    pub(super) fn parse(setting: &Setting<'_>) -> Result<Self> {
        type Parser = fn(&Setting<'_>) -> Result<TargetConfig>;
        let kinds: [(&str, Parser); _] = [
            ("http", |setting| Ok(Self::Http(Box::new(http::HttpConfig::parse(setting)?)))),
            ("mysql", |setting| mysql::MysqlConfig::parse(setting).map(Self::Mysql)),
            ("command", |setting| command::CommandConfig::parse(setting).map(Self::Command)),
            ("dynamodb", |setting| Ok(Self::DynamoDb(Box::new(dynamodb::DynamoDbConfig::parse(setting)?)))),
        ];
        setting.parse_unchecked_section()?.get_required("kind", "`kind = \"http\"`")?.parse_choice(&kinds)?(setting)
    }
}
