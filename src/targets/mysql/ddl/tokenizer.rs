//! Tokenizes and rewrites the output of `SHOW CREATE TABLE`. Keyword searches never match inside a string literal or a
//! quoted identifier.

use std::ops::Range;

use crate::mysql::quote_name;

const DEFAULT_KEYWORD: &str = " DEFAULT ";

#[derive(Debug, PartialEq)]
pub enum Token<'a> {
    /// A backtick-quoted identifier, unquoted.
    Identifier(String),
    /// A string literal, including its quotes.
    Literal(&'a str),
    /// The text between identifiers and literals.
    Code(&'a str),
}

pub fn tokenize(mut sql: &str) -> impl Iterator<Item = Token<'_>> {
    std::iter::from_fn(move || {
        let first_byte = *sql.as_bytes().first()?;
        let length = match first_byte {
            b'`' | b'\'' => measure_quoted_token(sql.as_bytes(), first_byte),
            _ => sql.find(['`', '\'']).unwrap_or(sql.len()),
        };
        let (token, rest) = sql.split_at(length);
        sql = rest;
        Some(match first_byte {
            b'`' => Token::Identifier(token[1..].strip_suffix('`').unwrap_or_default().replace("``", "`")),
            b'\'' => Token::Literal(token),
            _ => Token::Code(token),
        })
    })
}

/// The length of the token at the start of `bytes`, including both quotes. An unterminated token extends to the end.
fn measure_quoted_token(bytes: &[u8], quote: u8) -> usize {
    let mut end = 1;
    while end < bytes.len() && (bytes[end] != quote || bytes.get(end + 1) == Some(&quote)) {
        let is_escape = bytes[end] == quote || (bytes[end] == b'\\' && quote == b'\'');
        end += if is_escape { 2 } else { 1 };
    }
    (end + 1).min(bytes.len())
}

pub fn list_identifiers(sql: &str) -> impl Iterator<Item = String> {
    tokenize(sql).filter_map(|token| if let Token::Identifier(name) = token { Some(name) } else { None })
}

/// Returns `None` if `rename_identifier` does. Literals are copied unchanged.
pub fn rewrite_tokens(
    sql: &str,
    rename_identifier: impl Fn(&str) -> Option<String>,
    mut rewrite_code: impl FnMut(&str) -> String,
) -> Option<String> {
    let rewrite_token = |token| match token {
        Token::Identifier(name) => rename_identifier(&name).map(|name| quote_name(&name)),
        Token::Literal(literal) => Some(literal.to_owned()),
        Token::Code(code) => Some(rewrite_code(code)),
    };
    tokenize(sql).map(rewrite_token).collect()
}

/// The byte offset of the first occurrence of `keyword`.
pub fn find_keyword(sql: &str, keyword: &str) -> Option<usize> {
    tokenize(sql).find_map(|token| match token {
        Token::Code(code) => Some(sql.substr_range(code)?.start + code.find(keyword)?),
        _ => None,
    })
}

/// A line break inside an identifier or a literal does not end a line.
pub fn split_lines(mut sql: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let line = &sql[..find_keyword(sql, "\n").unwrap_or(sql.len())];
        sql = sql.get(line.len() + 1..).unwrap_or_default();
        if line.is_empty() && sql.is_empty() { None } else { Some(line) }
    })
}

/// Replaces only the first occurrence of `keyword`.
pub fn replace_keyword(sql: &mut String, keyword: &str, replacement: &str) {
    if let Some(start) = find_keyword(sql, keyword) {
        sql.replace_range(start..start + keyword.len(), replacement);
    }
}

/// The second part starts with `keyword`, or is empty if `keyword` does not occur.
pub fn split_before<'a>(sql: &'a str, keyword: &str) -> (&'a str, &'a str) {
    sql.split_at(find_keyword(sql, keyword).unwrap_or(sql.len()))
}

/// The byte range of the value after `DEFAULT` in a column's `definition`.
pub fn find_default_value(definition: &str) -> Option<Range<usize>> {
    let start = find_keyword(definition, DEFAULT_KEYWORD)? + DEFAULT_KEYWORD.len();
    let terminators = [" ON UPDATE ", " COMMENT ", " CHECK (", " INVISIBLE", " /*"];
    let length = terminators.into_iter().filter_map(|keyword| find_keyword(&definition[start..], keyword)).min();
    Some(start..length.map_or(definition.len(), |length| start + length))
}

pub fn remove_default(definition: &str) -> String {
    match find_default_value(definition) {
        Some(range) => [&definition[..range.start - DEFAULT_KEYWORD.len()], &definition[range.end..]].concat(),
        None => definition.to_owned(),
    }
}

/// Removes `CONSTRAINT name` from a check or a foreign key, so that the server generates a name.
pub fn strip_constraint_name(clause: &str) -> &str {
    match find_keyword(clause, " CHECK (").or(find_keyword(clause, " FOREIGN KEY ")) {
        Some(start) if clause.starts_with("CONSTRAINT ") => &clause[start + 1..],
        _ => clause,
    }
}

/// A call such as ``nextval(`shop`.`order_id`)``, as MariaDB prints it.
pub struct SequenceCall {
    pub range: Range<usize>,
    /// The function's name, including the opening parenthesis.
    pub function: &'static str,
    database: Option<String>,
    pub sequence: String,
}

impl SequenceCall {
    pub fn is_in_database(&self, database: &str) -> bool {
        self.database.as_ref().is_none_or(|qualifier| qualifier.eq_ignore_ascii_case(database))
    }
}

pub fn find_sequence_calls(sql: &str) -> Vec<SequenceCall> {
    let find_next_call = |position: usize| {
        let find_function = |function| Some((position + find_keyword(&sql[position..], function)?, function));
        let (start, function) = ["nextval(", "lastval("].into_iter().filter_map(find_function).min()?;
        let range = start..start + find_keyword(&sql[start..], ")")? + 1;
        let mut identifiers = Vec::from_iter(list_identifiers(&sql[range.clone()]));
        Some(SequenceCall { range, function, sequence: identifiers.pop()?, database: identifiers.pop() })
    };
    std::iter::successors(find_next_call(0), |call| find_next_call(call.range.end)).collect()
}

pub fn replace_sequence_calls(sql: &str, replacement: &str) -> String {
    let mut replaced = sql.to_owned();
    for call in find_sequence_calls(sql).into_iter().rev() {
        replaced.replace_range(call.range, replacement);
    }
    replaced
}

/// A `CREATE TABLE` statement, split into its sections.
#[derive(Default)]
pub struct CreateStatement<'a> {
    /// One line per column, index and constraint, without the trailing comma.
    pub body: Vec<&'a str>,
    pub options: &'a str,
    pub partitions: String,
}

impl<'a> CreateStatement<'a> {
    pub fn parse(sql: &'a str) -> Self {
        let lines = Vec::from_iter(split_lines(sql).skip(1));
        let body = lines.iter().map_while(|line| line.strip_prefix("  "));
        let body = Vec::from_iter(body.map(|line| line.trim_suffix(',')));
        let Some((options, partitions)) = lines[body.len()..].split_first() else { return Self::default() };
        Self { body, options, partitions: partitions.join("\n") }
    }

    /// The text after the column's name.
    pub fn get_column_definition(&self, name: &str) -> Option<&'a str> {
        let prefix = quote_name(name) + " ";
        self.body.iter().find_map(|line| line.strip_prefix(&prefix))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::mysql::quote_string;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn quoted_delimiters_do_not_split_tokens(name in "[a`'\\\\é \n]{1,5}", text in "[a`'\\\\é ]{0,5}") {
            let sql = format!("CHECK ({0} <> {1} OR {0})", quote_name(&name), quote_string(&text));
            prop_assert_eq!(list_identifiers(&sql).collect::<Vec<_>>(), [name.clone(), name]);
            let two_lines = format!("{sql}\n{sql}");
            prop_assert_eq!(split_lines(&two_lines).collect::<Vec<_>>(), [&sql, &sql]);
            prop_assert_eq!(rewrite_tokens(&sql, |name| Some(name.to_owned()), str::to_owned), Some(sql));
        }
    }
}
