//! Queries the parent row that each foreign key matches. The server does the comparison, because it depends on
//! collations.

use hashbrown::HashSet;

use crate::error::Result;
use crate::expr::{ParentKey, guid};
use crate::mysql::{Column, Connection, Keyset, quote_name, quote_names, quote_text};
use crate::record::{CanonicalKeys, Row, Value, ValueRef, ValueType, write_key};

/// Every row that is found is compared with every key of its query.
const MAX_MATCHED_KEYS: usize = 200;
/// Well within the smallest packet limit that servers default to.
const MAX_LITERAL_BYTES: usize = 256 << 10;

pub struct ParentTable {
    pub name: String,
    pub key_columns: Vec<Column>,
    /// An SQL condition that selects the rows among which the key is unique.
    pub condition: String,
    /// If false, the job that migrates the parent table may use a different key.
    pub is_in_job: bool,
}

/// How a number is compared with a text column.
#[derive(Clone, Copy, PartialEq)]
enum Comparison {
    AsText,
    /// As in a join, where 7 equals '007'. This cannot use an index.
    AsNumber,
}

/// One foreign key.
struct KeyLookup<'a> {
    key: &'a str,
    parts: &'a [Value<'a>],
    /// For each part, an expression over the parent's row and the literal that it must equal.
    terms: Vec<(String, String)>,
}

impl ParentTable {
    pub fn describe_key(&self) -> ParentKey {
        ParentKey {
            table: self.name.clone(),
            is_integer: self.key_columns.iter().map(|column| column.kind() == ValueType::Integer).collect(),
            is_in_job: self.is_in_job,
        }
    }

    /// Returns the keys that differ from their canonical form, and those that cannot be resolved.
    pub fn find_canonical_keys(
        &self,
        connection: &mut Connection,
        keys: &[(String, Vec<Value<'_>>)],
    ) -> Result<CanonicalKeys> {
        let mut canonical_keys = CanonicalKeys::new();
        let is_exact = |parts: &[Value<'_>]| {
            let has_unique_encoding = |kind| matches!(kind, ValueType::Integer | ValueType::Binary);
            parts
                .iter()
                .zip(&self.key_columns)
                .all(|(part, column)| part.value_type == column.kind() && has_unique_encoding(part.value_type))
        };
        let keys = keys.iter().filter(|(_, parts)| parts.len() == self.key_columns.len() && !is_exact(parts));
        let mut lookups: Vec<_> =
            keys.filter_map(|(key, parts)| self.build_lookup(key, parts, Comparison::AsText)).collect();
        let mut find_all = || {
            self.remove_exact_matches(connection, &mut lookups)?;
            self.match_lookups(connection, &lookups, &mut canonical_keys)?;
            let unmatched = lookups.iter().filter(|lookup| !canonical_keys.contains_key(lookup.key));
            let numeric_lookups: Vec<_> = unmatched
                .filter_map(|lookup| {
                    self.build_lookup(lookup.key, lookup.parts, Comparison::AsNumber)
                        .filter(|other| other.terms != lookup.terms)
                })
                .collect();
            self.match_lookups(connection, &numeric_lookups, &mut canonical_keys)
        };
        find_all()
            .map_err(|error| error.with_context(format_args!("reading the keys of `{}` for `guid_of`", self.name)))?;
        Ok(canonical_keys)
    }

    /// `None` if no row can have this key.
    fn build_lookup<'a>(&self, key: &'a str, parts: &'a [Value<'a>], comparison: Comparison) -> Option<KeyLookup<'a>> {
        let terms = self
            .key_columns
            .iter()
            .zip(parts)
            .map(|(column, part)| build_term(column, part.as_value_ref(), comparison));
        Some(KeyLookup { key, parts, terms: terms.collect::<Option<_>>()? })
    }

    /// Handles the common case with one index lookup for each key.
    fn remove_exact_matches(&self, connection: &mut Connection, lookups: &mut Vec<KeyLookup<'_>>) -> Result<()> {
        let mut found_keys = HashSet::new();
        for group in split_lookups(lookups, Keyset::MAX_IN_LIST_LENGTH) {
            match connection.read_all(&self.build_query("''", &build_filter(group)), &self.list_kinds()) {
                Ok(rows) => found_keys.extend(rows.iter().filter_map(|row| self.read_key(row))),
                // `match_lookups` isolates the key that causes the error.
                Err(error) if error.sql_code.is_some() && !error.is_outage() => connection.discard(),
                Err(error) => return Err(error),
            }
        }
        lookups.retain(|lookup| !found_keys.contains(lookup.key));
        Ok(())
    }

    fn match_lookups(
        &self,
        connection: &mut Connection,
        lookups: &[KeyLookup<'_>],
        canonical_keys: &mut CanonicalKeys,
    ) -> Result<()> {
        let mut groups = split_lookups(lookups, MAX_MATCHED_KEYS);
        while let Some(group) = groups.pop() {
            // One digit for each key, which is 1 if the row matches that key.
            let tests: Vec<_> = group.iter().map(|lookup| format!("{} IS TRUE", lookup.to_condition())).collect();
            let sql = self.build_query(&format!("CONCAT({})", tests.join(", ")), &build_filter(group));
            let rows = match connection.read_all(&sql, &self.list_kinds()) {
                Ok(rows) => rows,
                Err(error) => {
                    let Some(code) = error.sql_code.filter(|_| !error.is_outage()) else { return Err(error) };
                    // The driver does not close a statement that failed.
                    connection.discard();
                    // An error that also occurs without any key, such as a missing privilege, is not a record error.
                    connection.read_all(&self.build_query("''", "FALSE"), &self.list_kinds())?;
                    if let [lookup] = group {
                        let message =
                            format!("the source cannot compare the key with that of `{}` (error {code})", self.name);
                        canonical_keys.insert(lookup.key.to_owned(), Err(message));
                    } else {
                        groups.extend(group.chunks(group.len().div_ceil(4)));
                    }
                    continue;
                }
            };
            for row in rows.iter() {
                let Some(parent_key) = self.read_key(row) else { continue };
                let digits = row.get_value(self.key_columns.len()).bytes;
                for (lookup, _) in group.iter().zip(digits).filter(|(_, digit)| **digit == b'1') {
                    let canonical_key =
                        canonical_keys.entry(lookup.key.to_owned()).or_insert_with(|| Ok(parent_key.clone()));
                    if canonical_key.as_ref() != Ok(&parent_key) {
                        *canonical_key = Err(format!("the key matches several rows of `{}`", self.name));
                    }
                }
            }
        }
        Ok(())
    }

    fn build_query(&self, last_column: &str, filter: &str) -> String {
        let columns = quote_names(self.key_columns.iter().map(|column| column.name.as_str()));
        format!("SELECT {columns}, {last_column} FROM {} WHERE {} AND {filter}", quote_name(&self.name), self.condition)
    }

    fn list_kinds(&self) -> Vec<ValueType> {
        self.key_columns.iter().map(Column::kind).chain([ValueType::Text]).collect()
    }

    fn read_key(&self, row: Row<'_>) -> Option<String> {
        let mut key = String::new();
        write_key(row.iter_values().take(self.key_columns.len()), &mut key).ok().map(|()| key)
    }
}

impl KeyLookup<'_> {
    fn to_condition(&self) -> String {
        let equalities: Vec<_> =
            self.terms.iter().map(|(expression, literal)| format!("{expression} = {literal}")).collect();
        format!("({})", equalities.join(" AND "))
    }
}

fn split_lookups<'a, 'p>(lookups: &'a [KeyLookup<'p>], max_count: usize) -> Vec<&'a [KeyLookup<'p>]> {
    let count_literal_bytes =
        |lookup: &KeyLookup<'_>| lookup.terms.iter().map(|(_, literal)| literal.len()).sum::<usize>();
    let max_literal_bytes = lookups.iter().map(count_literal_bytes).max().unwrap_or(1);
    lookups.chunks((MAX_LITERAL_BYTES / max_literal_bytes).clamp(1, max_count)).collect()
}

/// For a single-column key, all lookups in `group` have the same expression.
fn build_filter(group: &[KeyLookup<'_>]) -> String {
    if let [(expression, _)] = &group[0].terms[..] {
        let literals: Vec<_> = group.iter().map(|lookup| lookup.terms[0].1.as_str()).collect();
        return format!("{expression} IN ({})", literals.join(", "));
    }
    format!("({})", group.iter().map(KeyLookup::to_condition).collect::<Vec<_>>().join(" OR "))
}

fn build_term(column: &Column, part: ValueRef<'_>, comparison: Comparison) -> Option<(String, String)> {
    let name = quote_name(&column.name);
    let literal = match column.kind() {
        ValueType::Text if comparison == Comparison::AsNumber && part.value_type.is_number() => {
            // A cast alone would read any other text as 0.
            let expression =
                format!("IF({name} REGEXP '^ *[-+]?[0-9]+([.][0-9]*)? *$', CAST({name} AS DECIMAL(65, 20)), NULL)");
            return Some((expression, guid::format_number(part)?));
        }
        ValueType::Integer | ValueType::Decimal => guid::format_number(part)?,
        ValueType::Float => format!("{:e}", f64::from(part.parse::<f32>().filter(|number| number.is_finite())?)),
        ValueType::Double => format!("{:e}", part.parse::<f64>().filter(|number| number.is_finite())?),
        ValueType::Binary => format!("_binary X'{}'", hex::encode(part.bytes)),
        ValueType::Date | ValueType::DateTime | ValueType::Timestamp => format!("'{}'", guid::format_datetime(part)?),
        _ => quote_text(part.as_str().ok()?),
    };
    Some((name, literal))
}
