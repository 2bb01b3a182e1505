//! Reads ledger metadata without the crate's own code, so that both sides of a comparison cannot change together.

use std::collections::BTreeMap;

use super::*;

pub type JobIdentity = BTreeMap<String, String>;

fn open_database(job: &Job) -> sled::Db {
    let path = job.state_directory().join("ledger/sled");
    let configuration = String::from_utf8_lossy(&fs::read(path.join("conf")).unwrap()).into_owned();
    let segment_size = configuration.lines().find_map(|line| line.strip_prefix("segment_size: ")).unwrap();
    // sled's background threads hold the file lock for a moment after the previous handle is dropped.
    let mut database = None;
    rowferry_test_support::wait::wait_until("sled opens the ledger", || {
        database = sled::Config::new().path(&path).segment_size(segment_size.parse().unwrap()).open().ok();
        database.is_some()
    });
    database.unwrap()
}

/// Returns the bincode bytes of each metadata entry, by name.
pub fn read_metadata(job: &Job) -> BTreeMap<String, Vec<u8>> {
    let mut frames = BTreeMap::<String, Vec<u8>>::new();
    for entry in open_database(job).scan_prefix("m") {
        let (key, page) = entry.unwrap();
        let name = key[1..].split(|byte| *byte == 0).next().unwrap();
        frames.entry(String::from_utf8(name.to_vec()).unwrap()).or_default().extend(&*page);
    }
    frames.into_iter().map(|(name, frame)| (name, zstd::decode_all(&frame[..]).unwrap())).collect()
}

pub fn read_identity(job: &Job) -> JobIdentity {
    bincode::serde::decode_from_slice(&read_metadata(job)["identity"], bincode::config::standard()).unwrap().0
}

/// Replaces addresses in the stored identity, as if the ledger had been written against this test's servers.
pub fn replace_addresses(job: &Job, replacements: &[(String, String)]) {
    let replace = |text: String| replacements.iter().fold(text, |text, (old, new)| text.replace(old, new));
    let identity =
        JobIdentity::from_iter(read_identity(job).into_iter().map(|(key, value)| (replace(key), replace(value))));
    let bytes = bincode::serde::encode_to_vec(identity, bincode::config::standard()).unwrap();
    let database = open_database(job);
    let previous = database.insert(b"midentity\0\0\0\0\0", zstd::bulk::compress(&bytes, 1).unwrap()).unwrap();
    assert!(previous.is_some(), "the identity metadata has no page 0");
    database.flush().unwrap();
    drop(database);
    let file = fs::File::open(job.state_directory().join("ledger/sled/db")).unwrap();
    rowferry_test_support::wait::wait_until("sled releases its file lock", || file.try_lock().is_ok());
}
