//! Table metadata, from `information_schema` and the `SHOW` statements.

use super::{Column, Connection, Type, code, quote_name, quote_string};
use crate::error::{Result, suggest_name};

/// One row of `information_schema.tables`.
#[derive(Clone, Debug, Default)]
pub struct TableInfo {
    pub name: String,
    /// A sequence counts as a view, since no pattern matches either as a table.
    pub is_view: bool,
    pub is_sequence: bool,
    pub is_system_versioned: bool,
    /// `None` if the table has no encryption option, so that the server's default applies.
    pub encryption: Option<bool>,
    pub engine: String,
    pub estimated_rows: u64,
    pub data_bytes: u64,
    pub collation: String,
    pub comment: String,
}

/// Whether MariaDB encrypts the tables of an engine that have no encryption option. MySQL always writes the option.
#[derive(Clone, Copy, Default)]
pub struct EncryptionDefaults {
    innodb: bool,
    aria: bool,
}

impl EncryptionDefaults {
    pub fn read(connection: &mut Connection) -> Result<Self> {
        let mut is_enabled = |variable: &str| match connection.query_value(&format!("SELECT @@{variable}")) {
            Err(error) if error.is_outage() => Err(error),
            value => Ok(value.is_ok_and(|value| matches!(value.as_str(), "1" | "ON" | "FORCE"))),
        };
        Ok(Self { innodb: is_enabled("innodb_encrypt_tables")?, aria: is_enabled("aria_encrypt_tables")? })
    }
}

#[derive(Clone, Debug)]
pub struct Schema {
    pub table_info: TableInfo,
    pub columns: Vec<Column>,
    /// The primary key first.
    pub indexes: Vec<Index>,
    /// Empty for a view, or for a user with grants on single columns.
    pub create_statement: String,
}

#[derive(Clone, Debug)]
pub struct Index {
    pub name: String,
    pub unique: bool,
    /// Whether it can return rows in order: a B-tree on whole columns that the optimizer may use.
    pub ordered: bool,
    /// Empty names stand for expressions.
    pub columns: Vec<String>,
}

pub fn list_tables(connection: &mut Connection, table_name: Option<&str>) -> Result<Vec<TableInfo>> {
    let name_condition = table_name.map_or(String::new(), |name| format!("AND table_name = {}", quote_string(name)));
    let rows = connection.query(&format!(
        "SELECT table_name, table_type, engine, table_rows, data_length, table_collation, table_comment, create_options \
         FROM information_schema.tables WHERE table_schema = DATABASE() {name_condition} ORDER BY table_name"
    ))?;
    let rows = rows.into_iter().filter_map(|row| <[String; 8]>::try_from(row).ok());
    Ok(rows
        .map(|[name, kind, engine, rows, bytes, collation, comment, options]| TableInfo {
            name,
            is_view: kind.contains("VIEW") || kind == "SEQUENCE",
            is_sequence: kind == "SEQUENCE",
            is_system_versioned: kind == "SYSTEM VERSIONED",
            encryption: parse_encryption_option(&options),
            engine,
            estimated_rows: rows.parse().unwrap_or(0),
            data_bytes: bytes.parse().unwrap_or(0),
            collation,
            comment,
        })
        .collect())
}

fn parse_encryption_option(create_options: &str) -> Option<bool> {
    let options = create_options.to_uppercase().replace(['`', '\'', '"'], "");
    options.split(' ').find_map(|option| match option {
        "ENCRYPTED=YES" | "ENCRYPTION=Y" => Some(true),
        "ENCRYPTED=NO" | "ENCRYPTION=N" => Some(false),
        _ => None,
    })
}

/// Empty for a user with privileges on single columns only.
pub fn show_create_table(connection: &mut Connection, table: &str) -> Result<String> {
    match connection.query(&format!("SHOW CREATE TABLE {}", quote_name(table))) {
        Err(error) if error.sql_code == Some(1142) => Ok(String::new()),
        rows => Ok(rows?.into_iter().flatten().nth(1).unwrap_or_default()),
    }
}

/// Splits a `SHOW CREATE TABLE` into its text without the `AUTO_INCREMENT=` option, and that option's value.
pub fn split_auto_increment(create_statement: &str) -> (String, Option<u64>) {
    const OPTION: &str = " AUTO_INCREMENT=";
    let options_start = create_statement.find("\n) ").unwrap_or(create_statement.len());
    let (body, options) = create_statement.split_at(options_start);
    let Some((before, after)) = options.split_once(OPTION).filter(|(before, _)| !before.contains('\'')) else {
        return (create_statement.to_owned(), None);
    };
    let (digits, rest) =
        after.split_at(after.find(|character: char| !character.is_ascii_digit()).unwrap_or(after.len()));
    ([body, before, rest].concat(), digits.parse().ok())
}

impl TableInfo {
    /// Whether the table is encrypted on disk, by its own option or by MariaDB's default for its engine.
    pub fn is_encrypted(&self, defaults: EncryptionDefaults) -> bool {
        self.encryption.unwrap_or(match self.engine.as_str() {
            "InnoDB" => defaults.innodb,
            "Aria" => defaults.aria,
            _ => false,
        })
    }

    pub fn find(connection: &mut Connection, name: &str) -> Result<Option<Self>> {
        // The comparison in the query ignores case, and the server may not.
        Ok(list_tables(connection, Some(name))?.into_iter().min_by_key(|table_info| table_info.name != name))
    }
}

impl Schema {
    pub fn find(connection: &mut Connection, name: &str) -> Result<Option<Self>> {
        let Some(listing) = TableInfo::find(connection, name)? else { return Ok(None) };
        match Self::describe(connection, TableInfo { name: name.to_owned(), ..listing }) {
            Err(error) if error.sql_code == Some(code::NO_SUCH_TABLE) => Ok(None),
            result => result.map(Some),
        }
    }

    pub fn describe(connection: &mut Connection, table_info: TableInfo) -> Result<Self> {
        let table = quote_name(&table_info.name);
        let mut show = |subject: &str| connection.query(&format!("SHOW {subject} {table}"));
        let columns = show("FULL COLUMNS FROM")?;
        let mut show_if_allowed = |subject| match show(subject) {
            Err(error) if error.sql_code == Some(1142) => Ok(Vec::new()),
            result => result,
        };
        let create_statement = match table_info.is_view {
            true => String::new(),
            false => show_if_allowed("CREATE TABLE")?.into_iter().flatten().nth(1).unwrap_or_default(),
        };
        let indexes = parse_indexes(&show_if_allowed("INDEX FROM")?, &create_statement);
        let columns = columns.iter().filter_map(|row| parse_column(row, &create_statement)).collect();
        Ok(Self { table_info, columns, indexes, create_statement })
    }

    pub fn find_column(&self, name: &str) -> Result<&Column, String> {
        self.columns.iter().find(|column| column.is_named(name)).ok_or_else(|| {
            let hint = suggest_name(name, self.columns.iter().map(|column| column.name.as_str()));
            format!("the table `{}` has no column `{name}`{hint}", self.table_info.name)
        })
    }

    /// The unique indexes that allow no NULL, as columns.
    pub fn list_unique_keys(&self) -> impl Iterator<Item = Vec<&Column>> {
        let columns = |index: &Index| {
            let columns =
                index.columns.iter().map(|name| self.find_column(name).ok().filter(|column| !column.nullable));
            columns.collect::<Option<Vec<_>>>()
        };
        self.indexes.iter().filter(|index| index.unique).filter_map(columns)
    }

    /// Whether a unique NOT NULL index guarantees that `columns` identify a row.
    pub fn is_key(&self, columns: &[Column]) -> bool {
        self.list_unique_keys().any(|key| key.iter().all(|part| columns.iter().any(|column| column.name == part.name)))
    }

    pub fn is_transactional(&self) -> bool {
        !["myisam", "aria", "memory", "csv", "archive", "mrg_myisam"]
            .contains(&self.table_info.engine.to_lowercase().as_str())
    }
}

/// Recovers, from the table's rows, the ENUM or SET labels that the server prints with `?`. Returns whether all were
/// found.
pub fn restore_labels(connection: &mut Connection, table: &str, column: &mut Column) -> Result<bool> {
    let name = quote_name(&column.name);
    let is_set = matches!(column.ty, Type::Set(_));
    let (true, Type::Enum(labels) | Type::Set(labels)) = (column.has_ambiguous_labels(), &mut column.ty) else {
        return Ok(true);
    };
    let mut is_unresolved = Vec::from_iter(labels.iter().map(|label| label.contains('?')));
    let sql =
        format!("SELECT DISTINCT CAST({name} AS UNSIGNED), CONVERT({name} USING utf8mb4) FROM {}", quote_name(table));
    for row in connection.query(&sql)? {
        let [number, text] = &row[..] else { continue };
        let number: u64 = number.parse().unwrap_or(0);
        let labels_in_row = match is_set {
            true => Vec::from_iter((0..64).filter(|bit| number >> bit & 1 == 1).zip(text.split(','))),
            false => Vec::from_iter((number as usize).checked_sub(1).map(|index| (index, text.as_str()))),
        };
        for (index, label) in labels_in_row {
            if index < labels.len() {
                labels[index] = label.to_owned();
                is_unresolved[index] = false;
            }
        }
    }
    let list = Vec::from_iter(labels.iter().map(|label| quote_string(label))).join(",");
    column.sql_type = format!("{}({list})", if is_set { "set" } else { "enum" });
    Ok(!is_unresolved.contains(&true))
}

fn parse_column(row: &[String], create_statement: &str) -> Option<Column> {
    let [name, sql_type, collation, nullable, _key, _default, extra, ..] = row else { return None };
    let extra = extra.to_uppercase();
    let quoted = quote_name(name);
    let line = create_statement.lines().find(|line| line.trim_start().starts_with(&format!("{quoted} ")));
    let mut column = Column {
        collation: Some(collation.clone()).filter(|collation| !collation.is_empty() && collation != "binary"),
        nullable: nullable == "YES",
        // MySQL's DEFAULT_GENERATED marks an ordinary column that has a default.
        generated: extra.contains(" GENERATED"),
        auto_increment: extra.contains("AUTO_INCREMENT"),
        has_default: line.is_none_or(|line| line.contains(" DEFAULT ")),
        ..Column::new(name, sql_type)
    };
    if sql_type == "longtext" && create_statement.contains(&format!("CHECK (json_valid({quoted}))")) {
        column.ty = Type::Json { parsed: false };
    }
    Some(column)
}

fn parse_indexes(rows: &[Vec<String>], create_statement: &str) -> Vec<Index> {
    let mut indexes: Vec<Index> = Vec::new();
    for row in rows {
        let [_, non_unique, name, _, column, _, _, prefix, _, _, kind, ..] = row.as_slice() else { continue };
        if indexes.last().is_none_or(|index| index.name != *name) {
            let declaration = format!("KEY {} (", quote_name(name));
            let mut lines = create_statement.lines().filter(|line| line.contains(&declaration));
            let is_invisible = lines.any(|line| line.contains(" INVISIBLE") || line.contains(" IGNORED"));
            let ordered = kind == "BTREE" && !is_invisible;
            indexes.push(Index { name: name.clone(), unique: non_unique == "0", ordered, columns: Vec::new() });
        }
        if let Some(index) = indexes.last_mut() {
            index.ordered &= prefix.is_empty();
            index.columns.push(column.clone());
        }
    }
    indexes.sort_by_key(|index| index.name != "PRIMARY");
    indexes
}
