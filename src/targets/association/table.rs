//! Plans and creates an association table, or validates an existing one.

use std::sync::Arc;

use crate::config::Located;
use crate::error::{Error, Result, WarningSink};
use crate::failpoint;
use crate::mysql::schema::Schema;
use crate::mysql::{
    Column, Connection, DefinitionProbe, Destination, Endpoint, Field, IndexBuild, Keyset, PlannedDefinition,
    ProbeResult, Type, preflight, quote_name, quote_names, quote_string,
};
use crate::record::ValueType;
use crate::source::SourceTable;

/// The start of the comment of a table that rowferry created. The target's address follows.
const COMMENT_PREFIX: &str = "rowferry associations for ";

pub struct AssociationTable {
    pub endpoint: Endpoint,
    pub(super) destination: Destination,
    /// The value of its `source` column, if several sources share it.
    pub(super) source: Option<String>,
    pub(super) key_kinds: Vec<ValueType>,
    /// The source's key, if this table's key has the same types and collations, and so the same order.
    pub(super) same_order_keyset: Option<Keyset>,
    pub(super) has_remote_ids: bool,
    pub ownership: TableOwnership,
}

/// Who created the table, according to its comment.
#[derive(Clone, PartialEq, Eq)]
pub enum TableOwnership {
    Absent,
    /// Created by the user, and never altered.
    User,
    /// Created by rowferry, for the target at this address.
    Rowferry(String),
}

impl AssociationTable {
    /// Reads the existing table's schema, if there is one. Writes nothing.
    pub fn bind(
        connection: &mut Connection,
        name: &Located<String>,
        table: &SourceTable,
        is_shared: bool,
        has_remote_ids: bool,
    ) -> Result<Self> {
        let build_text_column = |name: &str, sql_type: &str, collation: &str| Column {
            collation: Some(collation.into()),
            ..Column::new(name, sql_type)
        };
        let mut required_columns = Vec::new();
        if is_shared {
            required_columns.push(build_text_column("source", "varchar(64)", "utf8mb4_bin"));
        }
        required_columns.extend(table.get_key_columns().iter().cloned());
        let key: Vec<usize> = (0..required_columns.len()).collect();
        required_columns.push(build_text_column("guid", "char(36)", "ascii_general_ci"));
        if has_remote_ids {
            required_columns.push(build_text_column("remote_id", "varchar(255)", "utf8mb4_bin"));
        }
        let is_duplicate =
            |column: &&Column| required_columns.iter().filter(|other| other.is_named(&column.name)).count() > 1;
        if let Some(column) = required_columns.iter().find(is_duplicate) {
            return Err(name
                .location
                .error(format!("would need two columns named `{}`; choose another `key`", column.name)));
        }

        let schema = Schema::find(connection, name)?;
        let columns = match &schema {
            Some(schema) => {
                match_existing_columns(schema, &required_columns).map_err(|message| name.location.error(message))?
            }
            None => required_columns.iter().map(|column| Column { nullable: false, ..column.clone() }).collect(),
        };
        let has_same_type = |index: usize| {
            columns[index].ty == required_columns[index].ty
                && columns[index].collation == required_columns[index].collation
        };
        let build_field = |(index, column): (usize, &Column)| {
            let is_guid = index == key.len();
            Field {
                is_verbatim: has_same_type(index) && (is_guid || (index < key.len() && !column.is_transcoded())),
                column: column.clone(),
            }
        };
        let destination = Destination {
            table: name.value.clone(),
            fields: columns.iter().enumerate().map(build_field).collect(),
            key_is_unique: schema.as_ref().is_none_or(|schema| schema.is_key(&columns[..key.len()])),
            in_key_order: false,
            transactional: schema.as_ref().is_none_or(Schema::is_transactional),
            definition: Arc::new(schema.as_ref().map_or_default(PlannedDefinition::new)),
            key: key.clone(),
        };
        Ok(Self {
            endpoint: connection.endpoint.clone(),
            source: is_shared.then(|| table.source.clone()),
            key_kinds: table.get_key_types(),
            same_order_keyset: key
                .iter()
                .all(|&index| has_same_type(index))
                .then(|| table.get_keyset().cloned())
                .flatten(),
            ownership: schema.as_ref().map_or(TableOwnership::Absent, parse_ownership),
            has_remote_ids,
            destination,
        })
    }

    pub fn name(&self) -> &str {
        &self.destination.table
    }

    /// The errors that would prevent writing its rows. Writes nothing.
    pub fn run_preflight(&self, warnings: &WarningSink) -> Vec<Error> {
        let columns: Vec<&str> = self.destination.fields.iter().map(|field| &*field.column.name).collect();
        let mut connection = Connection::new(&self.endpoint, &[]);
        let mut errors = preflight::check_write_privileges(
            &mut connection,
            self.name(),
            &columns,
            self.ownership != TableOwnership::Absent,
            warnings,
        );
        if errors.is_empty() && self.ownership == TableOwnership::Absent {
            let definition = self.format_definition();
            let trial =
                DefinitionProbe { table: self.name(), definition: &definition, column: "guid", is_encrypted: false };
            if let Ok(ProbeResult::Rejected(error)) | Err(error) = trial.run(&mut connection) {
                let error =
                    error.with_context(format_args!("the association table `{}` cannot be created", self.name()));
                errors.push(error.with_hint("; create it yourself, or choose another `key`"));
            }
        }
        errors
    }

    /// What follows the table's name in `CREATE TABLE`, without its comment.
    fn format_definition(&self) -> String {
        let Destination { fields, key, .. } = &self.destination;
        let format_column = |Field { column, .. }: &Field| {
            format!("{} {} NOT NULL, ", quote_name(&column.name), to_indexable_column(column).format_definition())
        };
        let columns: String = fields.iter().map(format_column).collect();
        let key = quote_names(key.iter().map(|&index| fields[index].column.name.as_str()));
        format!("({columns}PRIMARY KEY ({key})) ENGINE = InnoDB")
    }

    /// The index that `build_guid_index` still has to build.
    pub fn get_pending_index_build(&self) -> Option<IndexBuild> {
        let endpoint = self.endpoint.clone();
        let table = self.name().to_owned();
        let schema = Schema::find(&mut Connection::read_only(&endpoint), &table).ok()?;
        let indexes = vec![vec!["guid".to_owned()]];
        schema.as_ref().is_none_or(needs_guid_index).then_some(IndexBuild { endpoint, table, indexes })
    }

    /// Creates the table if it does not exist. If rowferry created it, records `target` in its comment.
    pub fn create_or_claim(&self, connection: &mut Connection, target: &str) -> Result<()> {
        let table = quote_name(self.name());
        let comment = quote_string(&format!("{COMMENT_PREFIX}{target}"));
        let sql = match &self.ownership {
            TableOwnership::Absent => {
                format!("CREATE TABLE IF NOT EXISTS {table} {} COMMENT = {comment}", self.format_definition())
            }
            TableOwnership::Rowferry(recorded_target) if recorded_target != target => {
                format!("ALTER TABLE {table} COMMENT = {comment}")
            }
            TableOwnership::Rowferry(_) | TableOwnership::User => return Ok(()),
        };
        connection
            .execute(sql)
            .map_err(|error| error.with_context(format_args!("preparing the association table {table}")))?;
        if self.ownership == TableOwnership::Absent
            && let Some(created) = Schema::find(connection, self.name())?
        {
            self.destination.definition.set_baseline(&created);
        }
        Ok(())
    }

    /// Adds the unique GUID index to a table that rowferry created. One build at the end takes half as long as
    /// maintaining the index during the run.
    pub fn build_guid_index(&self, connection: &mut Connection) -> Result<()> {
        if !Schema::find(connection, self.name())?.as_ref().is_some_and(needs_guid_index) {
            return Ok(());
        }
        failpoint::trigger_failpoint("indexing");
        let table = quote_name(self.name());
        log::info!("building the unique GUID index of {table}");
        match connection.alter_table(self.name(), "ADD UNIQUE KEY `uk_guid` (`guid`)") {
            // ER_DUP_KEYNAME: the build that a killed run started has completed since the check.
            Err(error) if error.sql_code == Some(1061) => Ok(()),
            result => result.map_err(|error| error.with_context(format_args!("indexing {table}"))),
        }
    }
}

fn needs_guid_index(schema: &Schema) -> bool {
    parse_ownership(schema) != TableOwnership::User
        && !schema.indexes.iter().any(|index| index.unique && index.columns == ["guid"])
}

fn parse_ownership(schema: &Schema) -> TableOwnership {
    schema
        .table_info
        .comment
        .strip_prefix(COMMENT_PREFIX)
        .map_or(TableOwnership::User, |target| TableOwnership::Rowferry(target.to_owned()))
}

/// A primary key cannot contain a TEXT or BLOB column, and is limited to 3,072 bytes.
fn to_indexable_column(column: &Column) -> Column {
    let sql_type = match column.ty {
        Type::Text { length, in_bytes, .. } if in_bytes || length > 768 => "varchar(700)",
        Type::Binary { length, .. } if length > 3072 || column.sql_type.ends_with("blob") => "varbinary(2800)",
        _ => &column.sql_type,
    };
    Column { sql_type: sql_type.to_owned(), ..column.clone() }
}

fn match_existing_columns(schema: &Schema, required_columns: &[Column]) -> Result<Vec<Column>, String> {
    const HINT: &str = "change that table, or name one that does not exist yet";
    let name = &schema.table_info.name;
    let found_columns = required_columns.iter().map(|column| {
        schema
            .find_column(&column.name)
            .cloned()
            .map_err(|_| format!("the table `{name}` has no column `{}`; {HINT}", column.name))
    });
    let columns = found_columns.collect::<Result<Vec<_>, _>>()?;
    if let Some(unmapped) = schema.columns.iter().find(|column| column.requires_value() && !columns.contains(column)) {
        return Err(format!("the table `{name}` needs a value for `{}`, and the job has none; {HINT}", unmapped.name));
    }
    match columns.iter().find(|column| {
        column.is_named("guid") && !matches!(column.ty, Type::Text { length: 36.., .. } | Type::UuidOrInet)
    }) {
        Some(guid) => Err(format!("`{name}`.`guid` is a {}, and a GUID takes 36 characters; {HINT}", guid.sql_type)),
        None => Ok(columns),
    }
}
