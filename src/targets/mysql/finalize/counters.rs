//! Raises each target table's `AUTO_INCREMENT` counter to its source's, so that ids of deleted rows are not reused.

use std::collections::BTreeMap;

use crate::cancellation::CancellationToken;
use crate::error::{Result, fatal};
use crate::ledger::Ledger;
use crate::mysql::schema::{self, Schema};
use crate::mysql::{self, Connection, OmissionKind, Type, code, quote_name, quote_string};
use crate::targets::mysql::MysqlTarget;
use crate::targets::mysql::catalog::{TargetTableState, omissions};
use crate::targets::mysql::route::{OutputColumn, Route, TableRef};

/// The application's statements queue behind a waiting ALTER, so the ALTER uses a short timeout and is retried.
const METADATA_LOCK_TIMEOUT: &str = "lock_wait_timeout = 5";

/// The output columns that copy or replace the source's `AUTO_INCREMENT` column.
pub fn list_counter_columns(route: &Route) -> impl Iterator<Item = &OutputColumn> {
    route
        .output_columns
        .iter()
        .filter(|output| output.source_column.as_ref().is_some_and(|source_column| source_column.auto_increment))
}

pub fn raise_counters(target: &MysqlTarget, ledger: &Ledger, cancellation: &CancellationToken) -> Result<()> {
    let mut source_connections = BTreeMap::new();
    let mut source_counters = BTreeMap::new();
    for route in target.routes.iter().filter(|route| list_counter_columns(route).next().is_some()) {
        let endpoint = target.get_source_endpoint(route)?;
        let source = source_connections.entry(&route.source).or_insert_with(|| Connection::read_only(endpoint));
        source_counters.insert(&route.label, (route, read_counter(source, &route.schema.table_info.name)?));
    }
    let mut states = TargetTableState::load_all(target, ledger)?;
    states.retain(|(_, state)| state.source_tables.iter().any(|label| source_counters.contains_key(label)));
    target.for_each_parallel(states, |connections, (table_ref, state)| {
        let mut counters = Vec::from_iter(state.source_tables.iter().filter_map(|label| source_counters.get(label)));
        // Descending order, so that a table with several source tables needs only one ALTER.
        counters.sort_by_key(|(_, counter)| std::cmp::Reverse(*counter));
        for (route, counter) in counters.into_iter().take_while(|_| !cancellation.is_cancelled()) {
            raise_counter(target, ledger, &mut connections[table_ref.server], route, &table_ref, *counter)?;
        }
        Ok(())
    })
}

/// The next value of the table's counter. Returns 1 if `table` is missing or has no counter.
fn read_counter(connection: &mut Connection, table: &str) -> Result<u64> {
    let statement = match schema::show_create_table(connection, table) {
        Err(error) if error.sql_code == Some(code::NO_SUCH_TABLE) => return Ok(1),
        statement => statement?,
    };
    if !statement.is_empty() {
        return Ok(schema::split_auto_increment(&statement).1.unwrap_or(1));
    }
    // MySQL otherwise answers from a cache that is up to a day old.
    connection.set_if_supported("information_schema_stats_expiry = 0")?;
    let counter = connection.query_value(&format!(
        "SELECT auto_increment FROM information_schema.tables WHERE table_schema = DATABASE() AND table_name = {}",
        quote_string(table)
    ))?;
    Ok(counter.parse().unwrap_or(1))
}

fn raise_counter(
    target: &MysqlTarget,
    ledger: &Ledger,
    connection: &mut Connection,
    route: &Route,
    table_ref: &TableRef,
    source_counter: u64,
) -> Result<()> {
    if read_counter(connection, &table_ref.table)? >= source_counter {
        return Ok(());
    }
    let Some(schema) = Schema::find(connection, &table_ref.table)?.filter(|schema| !schema.table_info.is_view) else {
        return Ok(());
    };
    let mut columns = list_counter_columns(route).filter_map(|output| schema.find_column(&output.name).ok());
    let Some(column) = columns.find(|column| column.auto_increment) else { return Ok(()) };
    let option = format!("AUTO_INCREMENT = {source_counter}");
    // A counter beyond the column's maximum would make every later INSERT fail.
    if matches!(column.ty, Type::Integer { max, .. } if i128::from(source_counter) > max + 1) {
        let sql = format!("{option}, which {} {} cannot hold", quote_name(&column.name), column.sql_type);
        let omission = omissions::build_omission(
            target.format_table_name(table_ref),
            &route.label,
            OmissionKind::AutoIncrement,
            &sql,
        );
        return omissions::record_omissions(target, ledger, table_ref, vec![omission]);
    }
    connection.set_if_supported(METADATA_LOCK_TIMEOUT)?;
    match connection.alter_table(&table_ref.table, &option) {
        Err(error) if error.sql_code.is_some_and(|code| code::DENIED.contains(&code)) => {}
        result => {
            return result
                .map_err(|error| error.with_context(format_args!("setting {option} on `{}`", table_ref.table)));
        }
    }
    if schema.is_transactional() && !mysql::has_visible_trigger(connection, &table_ref.table)? {
        insert_and_roll_back(connection, &table_ref.table, &column.name, source_counter - 1)?;
    }
    let target_counter = read_counter(connection, &table_ref.table)?;
    if target_counter >= source_counter {
        return Ok(());
    }
    Err(fatal!(
        "the AUTO_INCREMENT counter of `{}` is {target_counter} and the source's is {source_counter}, and the user may \
         not raise it; execute {}, and run again",
        target.format_table_name(table_ref),
        mysql::format_grant(connection, "ALTER", Some(&table_ref.table))?
    ))
}

/// Needs only the INSERT privilege: InnoDB does not decrement the counter on rollback.
fn insert_and_roll_back(connection: &mut Connection, table: &str, column: &str, id: u64) -> Result<()> {
    connection.execute("START TRANSACTION")?;
    match connection.execute(format!("INSERT IGNORE INTO {} ({}) VALUES ({id})", quote_name(table), quote_name(column)))
    {
        Err(error) if error.is_outage() => Err(error),
        // The caller reads the counter again.
        Ok(_) | Err(_) => connection.execute("ROLLBACK").map(drop),
    }
}
