//! The session's privileges, parsed from `SHOW GRANTS`.
//!
//! Servers hide triggers, routines and events from a user without the privilege, and raise no error. Only the grants
//! distinguish an empty list from a hidden one. A grant that cannot be parsed counts as absent.

use super::{Connection, quote_name, quote_string};
use crate::error::Result;

pub struct Grants {
    database: String,
    grants: Vec<Grant>,
}

struct Grant {
    /// One of MySQL's partial revokes, which subtracts a database from a global grant.
    is_revoke: bool,
    /// A privilege on single columns keeps its parentheses, and so equals no table privilege.
    privileges: Vec<String>,
    /// A `LIKE` pattern in a database-level grant. `None` stands for `*`.
    database: Option<String>,
    table: Option<String>,
}

impl Grants {
    pub fn read(connection: &mut Connection) -> Result<Self> {
        let lines = match connection.query("SHOW GRANTS") {
            // A proxy, or a server with `skip_grant_tables`, refuses the statement.
            Err(error) if error.sql_code.is_some() => Vec::new(),
            rows => rows?.concat(),
        };
        Ok(Self::parse(&connection.endpoint.database, &lines))
    }

    fn parse(database: &str, lines: &[String]) -> Self {
        Self { database: database.to_owned(), grants: lines.iter().filter_map(|line| Grant::parse(line)).collect() }
    }

    /// Whether the user has `privilege` on `table`, or on the whole database if `table` is `None`.
    pub fn allows(&self, privilege: &str, table: Option<&str>) -> bool {
        let is_own_database = |grant: &Grant| grant.database.as_ref() == Some(&self.database);
        let mut granting = self.grants.iter().filter(|grant| !grant.is_revoke && grant.includes(privilege));
        let is_revoked =
            self.grants.iter().any(|grant| grant.is_revoke && is_own_database(grant) && grant.includes(privilege));
        let is_granted = granting.any(|grant| match (&grant.database, &grant.table) {
            (None, _) => !is_revoked,
            (Some(_), Some(name)) => is_own_database(grant) && Some(name.as_str()) == table,
            (Some(_), None) => false,
        });
        is_granted || self.allows_in_database(privilege)
    }

    /// The server applies only one of the database-level grants whose patterns match, and prefers the exact name.
    fn allows_in_database(&self, privilege: &str) -> bool {
        let mut exact = Vec::new();
        let mut wildcard = Vec::new();
        for grant in self.grants.iter().filter(|grant| !grant.is_revoke && grant.table.is_none()) {
            match &grant.database {
                Some(pattern) if pattern.replace('\\', "") == self.database => exact.push(grant),
                Some(pattern) if matches_like_pattern(pattern, &self.database) => wildcard.push(grant),
                _ => {}
            }
        }
        if exact.is_empty() {
            return !wildcard.is_empty() && wildcard.iter().all(|grant| grant.includes(privilege));
        }
        exact.iter().any(|grant| grant.includes(privilege))
    }
}

/// A statement that grants `privileges` to the session's account on `table`, or on the whole database.
pub fn format_grant(connection: &mut Connection, privileges: &str, table: Option<&str>) -> Result<String> {
    let account = connection.query_value("SELECT CURRENT_USER()")?;
    let (user, host) = account.rsplit_once('@').unwrap_or((&account, "%"));
    let object = format!("{}.{}", quote_name(&connection.endpoint.database), table.map_or("*".to_owned(), quote_name));
    Ok(format!("GRANT {privileges} ON {object} TO {}@{}", quote_string(user), quote_string(host)))
}

impl Grant {
    fn parse(line: &str) -> Option<Self> {
        let (verb, mut rest) = line.split_once(' ')?;
        let mut privileges = String::new();
        while !rest.starts_with(" ON ") {
            let character = rest.chars().next()?;
            if character == '`' {
                rest = split_identifier(rest)?.1;
            } else {
                privileges.push(character);
                rest = &rest[character.len_utf8()..];
            }
        }
        let (database, rest) = split_identifier(rest.strip_prefix(" ON ")?)?;
        let (table, _) = split_identifier(rest.strip_prefix('.')?)?;
        let privileges = privileges.split(',').map(|privilege| privilege.trim().to_owned()).collect();
        Some(Self { is_revoke: verb == "REVOKE", privileges, database, table })
    }

    fn includes(&self, privilege: &str) -> bool {
        self.privileges.iter().any(|granted| granted == privilege || granted == "ALL PRIVILEGES")
    }
}

/// Splits off a leading quoted identifier, or a `*`, which gives `None`.
fn split_identifier(text: &str) -> Option<(Option<String>, &str)> {
    if let Some(rest) = text.strip_prefix('*') {
        return Some((None, rest));
    }
    let mut name = String::new();
    let mut rest = text.strip_prefix('`')?;
    loop {
        let (part, after_quote) = rest.split_once('`')?;
        name.push_str(part);
        let Some(after_escape) = after_quote.strip_prefix('`') else { return Some((Some(name), after_quote)) };
        name.push('`');
        rest = after_escape;
    }
}

fn matches_like_pattern(pattern: &str, name: &str) -> bool {
    let mut glob = String::new();
    let mut characters = pattern.chars();
    while let Some(character) = characters.next() {
        match character {
            '\\' => glob.extend(characters.next()),
            '%' => glob.push('*'),
            '_' => glob.push('?'),
            other => glob.push(other),
        }
    }
    wildmatch::WildMatch::new(&glob).matches(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_privilege_applies_only_to_the_object_that_it_is_granted_on() {
        let cases: [(&[&str], bool); 10] = [
            (&["GRANT ALL PRIVILEGES ON *.* TO `u`@`%`"], true),
            (&["GRANT SELECT, TRIGGER ON `my\\_db`.* TO `u`@`%`"], true),
            (&["GRANT TRIGGER ON `my%`.* TO `u`@`%`"], true),
            (&["GRANT INSERT (`a`, `b`), TRIGGER ON `my_db`.`t` TO `u`@`%`"], true),
            (&["GRANT TRIGGER ON `my_db`.`other` TO `u`@`%`"], false),
            (&["GRANT ALL PRIVILEGES ON `other`.* TO `u`@`%`"], false),
            (&["GRANT SELECT (`a`, `TRIGGER`, ` ON *.*`) ON `my_db`.`t` TO `TRIGGER`@`%`"], false),
            (&["GRANT TRIGGER ON `my%`.* TO `u`@`%`", "GRANT SELECT ON `my_db`.* TO `u`@`%`"], false),
            (&["GRANT TRIGGER ON *.* TO `u`@`%`", "REVOKE TRIGGER ON `my_db`.* FROM `u`@`%`"], false),
            (&["GRANT `role`@`%` TO `u`@`%`"], false),
        ];
        for (lines, expected) in cases {
            let grants = Grants::parse("my_db", &Vec::from_iter(lines.iter().map(|line| line.to_string())));
            assert_eq!(grants.allows("TRIGGER", Some("t")), expected, "{lines:?}");
        }
    }
}
