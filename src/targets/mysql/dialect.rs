//! Translates fragments of the source's `SHOW CREATE TABLE` output for the target server. Either side may be MySQL or
//! MariaDB.

use std::collections::BTreeMap;

use super::ddl::tokenizer::{self, Token, find_keyword, replace_keyword};
use crate::error::Result;
use crate::mysql::{Column, Connection, Type, quote_name};

/// The syntax and collations that a target server supports.
pub struct Dialect<'a> {
    connection: &'a mut Connection,
    pub is_mariadb: bool,
    /// Maps each requested collation to the one that the server uses for it.
    resolved_collations: BTreeMap<String, String>,
}

impl<'a> Dialect<'a> {
    pub fn new(connection: &'a mut Connection) -> Result<Self> {
        let is_mariadb = connection.is_mariadb()?;
        Ok(Self { connection, is_mariadb, resolved_collations: BTreeMap::new() })
    }

    /// Returns `requested` if the server supports it, and otherwise the closest supported collation.
    pub fn resolve_collation(&mut self, requested: &str) -> Result<String> {
        if let Some(resolved) = self.resolved_collations.get(requested) {
            return Ok(resolved.clone());
        }
        let mut resolved = requested.to_owned();
        for candidate in list_collation_candidates(requested) {
            let charset = candidate.split('_').next().unwrap_or_default();
            match self.connection.query(&format!("SELECT CONVERT('' USING {charset}) COLLATE '{candidate}'")) {
                Ok(_) => {
                    resolved = candidate;
                    break;
                }
                Err(error) if error.is_outage() => return Err(error),
                Err(_) => {}
            }
        }
        self.resolved_collations.insert(requested.to_owned(), resolved.clone());
        Ok(resolved)
    }

    /// Pairs of a requested collation and its replacement, where the two compare strings differently.
    pub fn list_replaced_collations(&self) -> impl Iterator<Item = (&String, &String)> {
        let collations = self.resolved_collations.iter();
        collations.filter(|(requested, resolved)| requested.replace("mb3", "") != resolved.replace("mb3", ""))
    }

    /// Whether `engine` is used instead of InnoDB: it must store its rows locally, and exist on the target server.
    pub fn preserves_engine(&self, engine: &str) -> bool {
        matches!(engine, "MyISAM" | "MEMORY") || (engine == "Aria" && self.is_mariadb)
    }

    /// `definition` is the text after the column's name.
    pub fn translate_column(&mut self, column: &Column, definition: &str) -> Result<String> {
        let mut sql = definition.to_owned();
        replace_keyword(&mut sql, "geomcollection", "geometrycollection");
        replace_keyword(&mut sql, " COLLATE binary", " COLLATE 'binary'");
        replace_keyword(&mut sql, " WITHOUT SYSTEM VERSIONING", "");
        if let Some((charset, collation)) = column.charset().zip(column.collation.as_ref()) {
            let resolved = self.resolve_collation(collation)?;
            let resolved_charset = resolved.split('_').next().unwrap_or(charset);
            let charset_clause = format!(" CHARACTER SET {charset}");
            // Without COLLATE, the column gets the character set's default collation, which differs between servers.
            if find_keyword(&sql, " COLLATE ").is_none() {
                replace_keyword(&mut sql, &charset_clause, &format!("{charset_clause} COLLATE {collation}"));
            }
            replace_keyword(&mut sql, &format!(" COLLATE {collation}"), &format!(" COLLATE {resolved}"));
            replace_keyword(&mut sql, &charset_clause, &format!(" CHARACTER SET {resolved_charset}"));
        }
        if self.is_mariadb {
            replace_keyword(&mut sql, "/*!80023 INVISIBLE */", "INVISIBLE");
            for storage in ["VIRTUAL", "STORED"] {
                replace_keyword(&mut sql, &format!(") {storage} NOT NULL"), &format!(") {storage}"));
            }
            while let Some(start) = find_keyword(&sql, " /*!50606 ") {
                let end = sql[start..].find("*/").map_or(sql.len(), |offset| start + offset + 2);
                sql.replace_range(start..end, "");
            }
            return Ok(remove_introducers(&sql));
        }
        if column.ty == Type::UuidOrInet {
            replace_keyword(&mut sql, &column.sql_type, "varchar(45) CHARACTER SET ascii");
        }
        Ok(parenthesize_default(column, sql))
    }

    /// Returns `None` for a `NOT ENFORCED` check on MariaDB, which would enforce it and reject rows of the source.
    pub fn translate_check(&self, clause: &str) -> Option<String> {
        if !self.is_mariadb {
            return Some(clause.to_owned());
        }
        find_keyword(clause, " NOT ENFORCED").is_none().then(|| remove_introducers(clause))
    }

    pub fn translate_index(&self, mut clause: String) -> String {
        if self.is_mariadb {
            replace_keyword(&mut clause, "/*!80000 INVISIBLE */", "/*M!100600 IGNORED */");
        } else {
            replace_keyword(&mut clause, " IGNORED", " /*!80000 INVISIBLE */");
        }
        clause
    }
}

pub fn get_encryption_option(is_mariadb: bool) -> &'static str {
    if is_mariadb { "ENCRYPTED=YES" } else { "ENCRYPTION='Y'" }
}

/// MariaDB corrupts a literal with a character set introducer, such as `_utf8mb4'é'`, when it stores an expression.
fn remove_introducers(expression: &str) -> String {
    let mut output = String::new();
    for token in tokenizer::tokenize(expression) {
        match token {
            Token::Identifier(name) => output.push_str(&quote_name(&name)),
            Token::Code(code) => output.push_str(code),
            Token::Literal(literal) => {
                let without_charset = output.trim_end_matches(|character: char| character.is_ascii_alphanumeric());
                if let Some(before_introducer) = without_charset.strip_suffix('_')
                    && !output.ends_with("_binary")
                {
                    output.truncate(before_introducer.len());
                }
                output.push_str(literal);
            }
        }
    }
    output
}

/// MySQL requires parentheses around a default that is an expression, and around any default of a TEXT or BLOB column.
fn parenthesize_default(column: &Column, mut sql: String) -> String {
    let Some(range) = tokenizer::find_default_value(&sql) else { return sql };
    let default = &sql[range.clone()];
    let is_datetime = matches!(column.ty, Type::DateTime { .. } | Type::Timestamp { .. });
    let is_current_timestamp = is_datetime && default.to_lowercase().starts_with("current_timestamp");
    let is_expression = default.ends_with([')', '`']) && !is_current_timestamp;
    if !default.starts_with('(') && default != "NULL" && (column.is_text_or_blob() || is_expression) {
        sql.insert(range.end, ')');
        sql.insert(range.start, '(');
    }
    sql
}

/// Returns `requested`, its aliases, and then its fallbacks in order of preference.
fn list_collation_candidates(requested: &str) -> Vec<String> {
    let (charset, _) = requested.split_once('_').unwrap_or_default();
    let mut candidates =
        vec![requested.to_owned(), requested.replace("utf8mb3", "utf8"), requested.replace("utf8_", "utf8mb3_")];
    let suffixes: &[&str] = if requested.ends_with("_bin") {
        &["nopad_bin", "0900_bin", "bin"]
    } else if requested.ends_with("_cs") {
        &["uca1400_nopad_as_cs", "0900_as_cs", "bin"]
    } else if requested.ends_with("as_ci") {
        &["uca1400_nopad_as_ci", "0900_as_ci", "bin"]
    } else {
        &["uca1400_nopad_ai_ci", "0900_ai_ci", "unicode_520_nopad_ci", "unicode_520_ci", "general_ci"]
    };
    for charset in [charset, "utf8mb4"] {
        candidates.extend(suffixes.iter().map(|suffix| format!("{charset}_{suffix}")));
    }
    candidates
}
