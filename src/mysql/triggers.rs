//! Whether a trigger may alter the rows that are written to a table.

use super::{Connection, Destination, Grants, quote_string};
use crate::error::Result;

pub struct TriggerDetector {
    /// MySQL lists a table's triggers only to a user with TRIGGER on it. MariaDB lists them to any who may write to it.
    mysql_grants: Option<Grants>,
}

impl TriggerDetector {
    pub fn new(connection: &mut Connection) -> Result<Self> {
        let mysql_grants = if connection.is_mariadb()? { None } else { Some(Grants::read(connection)?) };
        Ok(Self { mysql_grants })
    }

    /// Whether the server hides the triggers of `table` from this user.
    pub fn is_hidden(&self, table: &str) -> bool {
        self.mysql_grants.as_ref().is_some_and(|grants| !grants.allows("TRIGGER", Some(table)))
    }

    /// Whether the table has an INSERT or UPDATE trigger, or may have one that cannot be listed.
    pub fn may_fire(&self, connection: &mut Connection, destination: &Destination) -> Result<bool> {
        Ok(self.is_hidden(&destination.table)
            || destination.definition.is_view()
            || has_visible_trigger(connection, &destination.table)?)
    }
}

pub fn has_visible_trigger(connection: &mut Connection, table: &str) -> Result<bool> {
    let sql = format!(
        "SELECT 1 FROM information_schema.triggers WHERE event_object_schema = DATABASE() \
         AND event_object_table = {} AND event_manipulation IN ('INSERT', 'UPDATE')",
        quote_string(table)
    );
    Ok(!connection.query(&sql)?.is_empty())
}
