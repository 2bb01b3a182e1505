//! Detects a source table whose columns changed after planning.
//!
//! A result's metadata shows neither collations nor ENUM labels, so the definition is read again after each page, and
//! before any row of that page is used.

use super::table::SourceTable;
use crate::error::{Result, fatal};
use crate::mysql::{Connection, quote_name, schema};

impl SourceTable {
    /// Fails if a column that the job reads has another type or collation, or if the job copies all columns and one was
    /// added.
    pub(super) fn check_schema(&self, connection: &mut Connection) -> Result<()> {
        // Several times quicker than listing the columns, and nearly always conclusive.
        let planned_statement = &self.schema.create_statement;
        if !planned_statement.is_empty() {
            let statement = schema::show_create_table(connection, self.name())?;
            if schema::split_auto_increment(&statement).0 == schema::split_auto_increment(planned_statement).0 {
                return Ok(());
            }
        }
        for row in connection.query(&format!("SHOW FULL COLUMNS FROM {}", quote_name(self.name())))? {
            let [name, sql_type, collation, ..] = &row[..] else { continue };
            let current = describe_type(sql_type, collation);
            let change = match self.schema.columns.iter().find(|column| column.is_named(name)) {
                None if self.copies_all_columns => format!("column `{name}` was added"),
                Some(column) if self.selection.iter().any(|selected| selected.name == column.name) => {
                    let planned = describe_type(&column.sql_type, column.collation.as_deref().unwrap_or_default());
                    if planned == current {
                        continue;
                    }
                    format!("column `{name}` changed from {planned} to {current}")
                }
                _ => continue,
            };
            return Err(fatal!(
                "{change} during this command. No row was used after the change; make the same change in the target \
                 if it needs one, and run the command again"
            ));
        }
        Ok(())
    }
}

fn describe_type(sql_type: &str, collation: &str) -> String {
    if matches!(collation, "" | "binary") { sql_type.to_owned() } else { format!("{sql_type} {collation}") }
}
