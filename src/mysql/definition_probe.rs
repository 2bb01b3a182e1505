//! Tests whether a server accepts a table definition. No table remains, even if the process is killed.

use super::{Connection, code, quote_name};
use crate::error::{Error, Result};

const TEMPORARY_TABLE: &str = "`rowferry trial`";

/// The SELECT's two errors, which the server raises only after it has created the table; and "table exists".
const ACCEPTED_CODES: [u16; 3] = [1242, 1364, 1050];
/// `read_only`, and GTID consistency where it forbids CREATE TABLE ... SELECT.
const UNSUPPORTED_CODES: [u16; 3] = [1290, 1786, 1836];

pub struct DefinitionProbe<'a> {
    /// A table that does not exist. The user's privileges on this name apply.
    pub table: &'a str,
    /// All that follows the table's name in `CREATE TABLE`.
    pub definition: &'a str,
    /// Any of its columns that is not generated.
    pub column: &'a str,
    /// A server ignores encryption for a temporary table.
    pub is_encrypted: bool,
}

pub enum ProbeResult {
    Accepted,
    Rejected(Error),
    /// The user's privileges or the server's settings allow no test.
    Unavailable(Error),
}

impl DefinitionProbe<'_> {
    pub fn run(&self, connection: &mut Connection) -> Result<ProbeResult> {
        // Older servers would make the first TIMESTAMP follow every update.
        connection.set_if_supported("explicit_defaults_for_timestamp = 1")?;
        connection.allow_wide_rows()?;
        if self.is_encrypted {
            return self.run_with_aborted_table(connection);
        }
        // A temporary table is 40 times faster, but cannot have partitions or a full-text index.
        let temporary_result = self.run_with_temporary_table(connection)?;
        if matches!(temporary_result, ProbeResult::Accepted) {
            return Ok(temporary_result);
        }
        match (self.run_with_aborted_table(connection)?, temporary_result) {
            (ProbeResult::Unavailable(_), ProbeResult::Rejected(error)) if !is_temporary_table_limit(&error) => {
                Ok(ProbeResult::Rejected(error))
            }
            (result, _) => Ok(result),
        }
    }

    fn run_with_temporary_table(&self, connection: &mut Connection) -> Result<ProbeResult> {
        let result = execute(connection, &format!("CREATE TEMPORARY TABLE {TEMPORARY_TABLE} {}", self.definition))?;
        if matches!(result, ProbeResult::Accepted) {
            connection.execute(format!("DROP TEMPORARY TABLE {TEMPORARY_TABLE}"))?;
        }
        Ok(result)
    }

    /// The SELECT always fails, and the server removes the table within the same statement. The subquery is in the
    /// WHERE clause because MariaDB does not evaluate the value of an invisible column.
    fn run_with_aborted_table(&self, connection: &mut Connection) -> Result<ProbeResult> {
        let (table, column) = (quote_name(self.table), quote_name(self.column));
        let select = format!("SELECT NULL AS {column} FROM DUAL WHERE (SELECT 1 UNION ALL SELECT 2)");
        match execute(connection, &format!("CREATE TABLE {table} {}\n{select}", self.definition))? {
            ProbeResult::Rejected(error) if has_code(&error, &ACCEPTED_CODES) => Ok(ProbeResult::Accepted),
            ProbeResult::Accepted => connection.execute(format!("DROP TABLE {table}")).map(|_| ProbeResult::Accepted),
            result => Ok(result),
        }
    }
}

/// The statement is prepared, so that a `;` in the job's `types` cannot start a second one.
fn execute(connection: &mut Connection, sql: &str) -> Result<ProbeResult> {
    match connection.read_all(sql, &[]) {
        Ok(_) => Ok(ProbeResult::Accepted),
        Err(error) if has_code(&error, &code::DENIED) || has_code(&error, &UNSUPPORTED_CODES) => {
            Ok(ProbeResult::Unavailable(error))
        }
        Err(error) if error.sql_code.is_some() && !error.is_outage() => Ok(ProbeResult::Rejected(error)),
        Err(error) => Err(error),
    }
}

fn is_temporary_table_limit(error: &Error) -> bool {
    error.message.to_lowercase().contains("temporary")
}

fn has_code(error: &Error, codes: &[u16]) -> bool {
    error.sql_code.is_some_and(|code| codes.contains(&code))
}
