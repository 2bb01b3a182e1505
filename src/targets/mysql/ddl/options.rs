//! Builds the table options of a `CREATE TABLE`: engine, row format, encryption, comment and partitioning.

use super::builder::DdlBuilder;
use super::columns::get_target_column_name;
use super::deferred::DEFERRED_DDL_MARKER;
use super::definition::TableOption;
use crate::error::Result;
use crate::mysql::{Column, OmissionKind, quote_string};
use crate::targets::mysql::ddl::tokenizer::{self, split_before};
use crate::targets::mysql::dialect::get_encryption_option;

const MAX_COMMENT_LENGTH: usize = 2048;

/// Prefixes of the table options that are copied. The options of one group are kept or omitted together.
const OPTION_GROUPS: [&[&str]; 2] = [
    &["ROW_FORMAT=", "KEY_BLOCK_SIZE="],
    &["STATS_", "COMPRESSION=", "`PAGE_COMPRESS", "MAX_ROWS=", "AVG_ROW_LENGTH=", "PACK_KEYS=", "TRANSACTIONAL="],
];

impl DdlBuilder<'_> {
    pub(super) fn build_base_options(&mut self) -> Result<String> {
        let table_info = &self.source_schema.table_info;
        let mut options = vec!["ENGINE=InnoDB".to_owned()];
        if !table_info.collation.is_empty() {
            options.push(format!("DEFAULT COLLATE='{}'", self.dialect.resolve_collation(&table_info.collation)?));
        }
        if let Some(counter) =
            self.list_source_options().into_iter().find(|option| option.starts_with("AUTO_INCREMENT="))
        {
            options.push(counter);
        }
        let mut comment = if table_info.is_view { String::new() } else { table_info.comment.clone() };
        if !self.deferred_ddl.is_empty() && comment.len() + DEFERRED_DDL_MARKER.len() <= MAX_COMMENT_LENGTH {
            comment.push_str(DEFERRED_DDL_MARKER);
        }
        if !comment.is_empty() {
            options.push(format!("COMMENT={}", quote_string(&comment)));
        }
        Ok(options.join(" "))
    }

    pub(super) fn build_optional_options(&mut self) -> Vec<TableOption> {
        let source_options = self.list_source_options();
        let mut options = Vec::new();
        for prefixes in OPTION_GROUPS {
            let is_member = |option: &&String| prefixes.iter().any(|prefix| option.starts_with(prefix));
            let members = source_options.iter().filter(is_member).filter(|option| *option != "ROW_FORMAT=PAGE");
            options
                .push(TableOption { kind: OmissionKind::TableOption, sql: Vec::from_iter(members.cloned()).join(" ") });
        }
        // The last ENGINE option takes effect, so this overrides the one in the base options.
        let engine = &self.source_schema.table_info.engine;
        if self.dialect.preserves_engine(engine) {
            options.push(TableOption { kind: OmissionKind::TableOption, sql: format!("ENGINE={engine}") });
        }
        if self.target.encrypted_routes.contains(&self.route.label) {
            let sql = get_encryption_option(self.dialect.is_mariadb).to_owned();
            options.push(TableOption { kind: OmissionKind::Encryption, sql });
        }
        if let Some(sql) = self.build_partitioning() {
            options.push(TableOption { kind: OmissionKind::Partitioning, sql });
        }
        options.retain(|option| !option.sql.is_empty());
        options
    }

    /// The source's table options in upper case, except `COMMENT`.
    fn list_source_options(&self) -> Vec<String> {
        let (before_comment, from_comment) = split_before(self.source_statement.options, " COMMENT=");
        let after_comment = tokenizer::tokenize(from_comment).nth(1).and_then(|token| match token {
            tokenizer::Token::Literal(comment) => Some(from_comment.split_once(comment)?.1),
            _ => None,
        });
        before_comment.split(' ').chain(after_comment.unwrap_or_default().split(' ')).map(str::to_uppercase).collect()
    }

    /// Records an omission and returns `None` if the partitioning may refer to a renamed or dropped column.
    fn build_partitioning(&mut self) -> Option<String> {
        let partitions = &self.source_statement.partitions;
        let is_unaffected = |column: &Column| {
            get_target_column_name(self.route, &column.name).as_ref() == Some(&column.name)
                || !partitions.contains(&column.name)
        };
        if !self.source_schema.columns.iter().all(is_unaffected) {
            self.omissions.push(self.build_omission(OmissionKind::Partitioning, partitions));
            return None;
        }
        // The partitions must inherit the target table's engine, which may differ from the source's.
        let engine_clause = format!(" ENGINE = {}", self.source_schema.table_info.engine);
        tokenizer::rewrite_tokens(partitions, |name| Some(name.to_owned()), |code| code.replace(&engine_clause, ""))
    }
}
