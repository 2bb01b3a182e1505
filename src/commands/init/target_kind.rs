//! The targets for which `init` has a template.

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum TargetKind {
    /// An HTTP API
    Http,
    /// Other MySQL or MariaDB tables
    Mysql,
    /// DynamoDB tables
    Dynamodb,
    /// A program that reads records from stdin
    Command,
}

impl TargetKind {
    pub(super) fn get_template(self) -> &'static str {
        match self {
            Self::Http => include_str!("http.toml"),
            Self::Mysql => include_str!("mysql.toml"),
            Self::Dynamodb => include_str!("dynamodb.toml"),
            Self::Command => include_str!("command.toml"),
        }
    }

    /// Records sent to an external service have GUIDs, and contain only the listed fields.
    pub(super) fn is_external_service(self) -> bool {
        matches!(self, Self::Http | Self::Command)
    }
}
