//! Identifies the database behind an endpoint. One database has many URLs: by host name, by IP address, through a
//! socket or through a proxy.

use uuid::Uuid;

use super::{Connection, Endpoint};
use crate::error::{Error, Result, usage};

/// The same text for every URL of one database on one server.
pub fn get_database_id(connection: &mut Connection) -> Result<String> {
    let sql = "SELECT @@hostname, @@port, @@datadir, IF(@@lower_case_table_names = 0, DATABASE(), LOWER(DATABASE()))";
    Ok(connection.query(sql)?.concat().join(" "))
}

/// For each endpoint, the index of the first one that reaches the same database.
///
/// Two connections are on one server exactly if one sees a named lock that the other holds. Clones of a server share
/// everything else. Endpoints whose database name is unique are not contacted.
pub fn find_aliases(endpoints: &[&Endpoint]) -> Result<Vec<usize>> {
    let mut aliases = Vec::from_iter(0..endpoints.len());
    let mut probes: Vec<Probe> = Vec::new();
    for (index, endpoint) in endpoints.iter().enumerate() {
        let has_same_name = |other: &Endpoint| other.database.to_lowercase() == endpoint.database.to_lowercase();
        if endpoints.iter().filter(|other| has_same_name(other)).count() == 1 {
            continue;
        }
        let mut connection = Connection::read_only(endpoint);
        let folds_case = connection.query_value("SELECT @@lower_case_table_names")? != "0";
        let is_candidate = |probe: &&Probe| {
            let other = endpoints[probe.index];
            other.database == endpoint.database || (folds_case && has_same_name(other))
        };
        let candidates = Vec::from_iter(probes.iter().filter(is_candidate));
        let lock_name = format!("rowferry-probe-{}", Uuid::new_v4());
        let mut columns = Vec::from_iter(candidates.iter().map(|probe| format!("IS_USED_LOCK('{}')", probe.lock_name)));
        columns.push(format!("GET_LOCK('{lock_name}', 0)"));
        let holders = connection.query(&format!("SELECT {}", columns.join(", ")))?.concat();
        let is_alias = |(probe, holder): &(&&Probe, String)| {
            // Behind a load balancer, two connections to one address may reach two nodes of a cluster.
            !holder.is_empty() || endpoints[probe.index].address() == endpoint.address()
        };
        match candidates.iter().zip(holders).find(is_alias) {
            Some((probe, _)) => aliases[index] = probe.index,
            None => probes.push(Probe { index, lock_name, _connection: connection }),
        }
    }
    Ok(aliases)
}

/// For two entries of one `urls` that are aliases.
pub fn duplicate_error(endpoint: &Endpoint, alias: &Endpoint) -> Error {
    usage!(
        "the {} at {} is the same database as the {} at {}; list each database once",
        endpoint.role,
        endpoint.address(),
        alias.role,
        alias.address()
    )
}

struct Probe {
    index: usize,
    lock_name: String,
    /// Holds the lock.
    _connection: Connection,
}

/// Whether `replica` has applied transactions that were first written on `primary`, as far as its GTIDs show.
pub fn is_replica_of(replica: &Endpoint, primary: &Endpoint) -> Result<bool> {
    let mut replica = Connection::read_only(replica);
    let mut primary = Connection::read_only(primary);
    match (replica.is_mariadb()?, primary.is_mariadb()?) {
        (true, true) => {
            // Each position is DOMAIN-SERVER-SEQUENCE.
            let server_id = primary.query_value("SELECT IF(@@log_bin, @@server_id, '')")?;
            let positions = replica.query_value("SELECT @@gtid_slave_pos")?;
            Ok(positions.split(',').any(|position| position.split('-').nth(1) == Some(&server_id)))
        }
        (false, false) => {
            let server_uuid = primary.query_value("SELECT @@server_uuid")?;
            Ok(replica.query_value("SELECT @@GLOBAL.gtid_executed")?.contains(&server_uuid))
        }
        _ => Ok(false),
    }
}
