//! Warns about the source's objects that are not copied, and the target's triggers that a copy fires.

use std::collections::BTreeSet;

use crate::error::Result;
use crate::mysql::{self, Connection, Grants, TriggerDetector};
use crate::targets::mysql::MysqlTarget;
use crate::targets::mysql::catalog::sequences;
use crate::targets::mysql::route::{Route, TableRef};

const SOURCE_OBJECTS_QUERY: &str = "\
    SELECT 'view', table_name, '' FROM information_schema.views WHERE table_schema = DATABASE() \
    UNION ALL SELECT 'trigger', trigger_name, event_object_table FROM information_schema.triggers WHERE trigger_schema = DATABASE() \
    UNION ALL SELECT LOWER(routine_type), routine_name, '' FROM information_schema.routines WHERE routine_schema = DATABASE() \
    UNION ALL SELECT 'event', event_name, '' FROM information_schema.events WHERE event_schema = DATABASE()";

const TARGET_TRIGGERS_QUERY: &str = "SELECT trigger_name, event_object_table FROM information_schema.triggers \
    WHERE trigger_schema = DATABASE() AND event_manipulation IN ('INSERT', 'UPDATE')";

pub fn warn_of_target_triggers(
    target: &MysqlTarget,
    connections: &mut [Connection],
    existing_tables: &BTreeSet<TableRef>,
) -> Result<()> {
    for (server, connection) in connections.iter_mut().enumerate() {
        for row in connection.query(TARGET_TRIGGERS_QUERY)? {
            if let [trigger, table] = &row[..]
                && target
                    .routes
                    .iter()
                    .any(|route| target.matches_table_pattern(server, &route.get_table_pattern(), table))
            {
                target.warnings.add_warning(format_args!(
                    "the trigger `{trigger}` on `{table}` fires for the rows that are written; they are read back, \
                     and a record that it alters fails"
                ));
            }
        }
        let detector = TriggerDetector::new(connection)?;
        if existing_tables.iter().any(|table_ref| table_ref.server == server && detector.is_hidden(&table_ref.table)) {
            let grant = mysql::format_grant(connection, "TRIGGER", None)?;
            target.warnings.add_warning(format_args!(
                "the {} may have triggers that this user cannot see, so every row is read back, which is slower; to \
                 avoid that, execute {grant}",
                connection.endpoint.role
            ));
        }
    }
    Ok(())
}

pub fn warn_of_source_objects(target: &MysqlTarget, target_connections: &mut [Connection]) -> Result<()> {
    let supports_sequences = target_connections.iter_mut().map(Connection::is_mariadb).collect::<Result<Vec<_>>>()?;
    let mut uncopied = BTreeSet::new();
    for source in &target.sources {
        let routes = Vec::from_iter(target.routes.iter().filter(|route| route.source == source.name));
        if routes.is_empty() {
            continue;
        }
        let mut connection = Connection::read_only(&source.endpoint);
        let is_copied = |table: &str| routes.iter().any(|route| route.schema.table_info.name == table);
        let has_pattern = routes.iter().any(|route| route.config.is_pattern());
        for row in connection.query(SOURCE_OBJECTS_QUERY)? {
            if let [kind, name, table] = &row[..]
                && if table.is_empty() { has_pattern && !is_copied(name) } else { is_copied(table) }
            {
                uncopied.insert(format!("{kind} `{name}`"));
            }
        }
        for name in sequences::list_sequence_names(&mut connection)? {
            let matching = routes.iter().filter(|route| sequences::matches_pattern(route, &name));
            if matching.flat_map(|route| target.list_servers(route)).any(|server| !supports_sequences[server]) {
                uncopied.insert(format!("sequence `{name}`"));
            }
        }
        warn_of_hidden_objects(target, &mut connection, &routes, has_pattern)?;
    }
    if !uncopied.is_empty() {
        target.warnings.add_warning(format_args!(
            "these are not copied; create them yourself after the load: {}",
            Vec::from_iter(uncopied).join(", ")
        ));
    }
    Ok(())
}

fn warn_of_hidden_objects(
    target: &MysqlTarget,
    source: &mut Connection,
    routes: &[&Route],
    has_pattern: bool,
) -> Result<()> {
    let grants = Grants::read(source)?;
    let can_list_routines = ["EXECUTE", "ALTER ROUTINE", "SHOW_ROUTINE"].iter().any(|name| grants.allows(name, None));
    let visibility = [
        (
            "triggers",
            "TRIGGER",
            routes.iter().all(|route| grants.allows("TRIGGER", Some(&route.schema.table_info.name))),
        ),
        ("routines", "EXECUTE", can_list_routines),
        ("events", "EVENT", grants.allows("EVENT", None)),
        ("tables without a grant of their own", "SELECT", !has_pattern || grants.allows("SELECT", None)),
    ];
    let hidden = visibility.into_iter().filter(|(_, _, is_visible)| !is_visible);
    let (objects, privileges): (Vec<_>, Vec<_>) = hidden.map(|(objects, privilege, _)| (objects, privilege)).unzip();
    if !objects.is_empty() {
        let grant = mysql::format_grant(source, &privileges.join(", "), None)?;
        target.warnings.add_warning(format_args!(
            "the {}'s {} cannot be listed by its user, and are not copied; to list them, execute {grant}",
            source.endpoint.role,
            objects.join(", ")
        ));
    }
    Ok(())
}
