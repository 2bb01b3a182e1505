//! Recovers the literals that `SHOW CREATE TABLE` prints as `?`: 4-byte characters such as emoji, and some binary
//! values. A table that was created from the printed statement would have wrong ENUM labels and defaults.

use std::sync::Arc;

use super::columns::get_type_override;
use super::tokenizer::{self, CreateStatement};
use crate::error::Result;
use crate::mysql::schema::{self, Schema};
use crate::mysql::{Column, Connection, quote_name, quote_string};
use crate::record::ValueType;
use crate::targets::mysql::MysqlTarget;
use crate::targets::mysql::route::Route;

/// Queries the source only if the definition contains a replacement character, and caches the result in `route`.
pub fn get_recovered_schema(target: &MysqlTarget, route: &Route) -> Result<Arc<Schema>> {
    let mut cache = route.recovered_schema.lock();
    if let Some(schema) = &*cache {
        return Ok(Arc::clone(schema));
    }
    let mut connection = Connection::read_only(target.get_source_endpoint(route)?).without_timeout();
    let schema = recover_schema(target, &mut connection, route)?;
    Ok(Arc::clone(cache.insert(Arc::new(schema))))
}

fn recover_schema(target: &MysqlTarget, connection: &mut Connection, route: &Route) -> Result<Schema> {
    let mut schema = route.schema.clone();
    let table = &route.schema.table_info.name;
    if schema.create_statement.contains("????") {
        // The characters of an expression are lost only in the conversion to `character_set_results`.
        connection.execute("SET character_set_results = binary")?;
        schema.create_statement = Schema::describe(connection, schema.table_info.clone())?.create_statement;
        connection.execute("SET NAMES utf8mb4")?;
    }
    let printed_statement = schema.create_statement.clone();
    let statement = CreateStatement::parse(&printed_statement);
    for column in schema.columns.iter_mut().filter(|column| is_type_inherited(route, column)) {
        let printed_type = column.sql_type.clone();
        let mut is_recovered = schema::restore_labels(connection, table, column)?;
        if let Some(printed_definition) = statement.get_column_definition(&column.name) {
            let mut definition = printed_definition.replacen(&printed_type, &column.sql_type, 1);
            is_recovered &= recover_default(connection, table, column, &mut definition)?;
            if definition != printed_definition {
                let format_line = |definition| format!("\n  {} {definition}", quote_name(&column.name));
                schema.create_statement =
                    schema.create_statement.replacen(&format_line(printed_definition), &format_line(&definition), 1);
            }
        }
        if !is_recovered {
            target.warnings.add_warning(format_args!(
                "a `?` in the definition of `{table}`.`{}` may replace a character that the source cannot print, and \
                 no row contains the original value; if so, set the column's type in `types`",
                column.name
            ));
        }
    }
    Ok(schema)
}

/// Whether a target column takes its type from `column`.
fn is_type_inherited(route: &Route, column: &Column) -> bool {
    route.output_columns.iter().any(|output| {
        output.source_column.as_ref().is_some_and(|source| source.name == column.name)
            && get_type_override(route, output).is_none()
    })
}

/// Returns false if the printed default may be wrong and the table is empty, because `DEFAULT()` needs a row.
fn recover_default(connection: &mut Connection, table: &str, column: &Column, definition: &mut String) -> Result<bool> {
    let Some(range) = tokenizer::find_default_value(definition) else { return Ok(true) };
    let printed_default = &definition[range.clone()];
    let is_binary = column.kind() == ValueType::Binary;
    let may_be_wrong = (is_binary || column.supports_four_byte_characters())
        && printed_default.starts_with('\'')
        && printed_default.contains(['?', char::REPLACEMENT_CHARACTER]);
    if !may_be_wrong {
        return Ok(true);
    }
    let default = format!("DEFAULT({})", quote_name(&column.name));
    let expression = if is_binary { format!("HEX({default})") } else { format!("CONVERT({default} USING utf8mb4)") };
    let rows = connection.query(&format!("SELECT {expression} FROM {} LIMIT 1", quote_name(table)))?;
    let Some(value) = rows.concat().pop() else { return Ok(false) };
    let literal = if is_binary { format!("X'{value}'") } else { quote_string(&value) };
    definition.replace_range(range, &literal);
    Ok(true)
}
