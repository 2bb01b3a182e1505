//! The session messages that the coordinator publishes, and the cipher that keeps record keys and error messages
//! unreadable in Redis.

use std::collections::BTreeMap;
use std::time::Duration;

use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hkdf::{HKDF_SHA256, Salt};
use ring::rand::{self, SystemRandom};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::binding::BoundJob;
use crate::engine::job_identity::compute_digest;
use crate::error::{Result, fatal, usage};
use crate::secret;

/// The message id under which a worker's error message is encrypted. Assignment ids start at 1.
pub const FAILURE_MESSAGE_ID: u64 = 0;

/// Constant during a session, and stored unencrypted.
#[derive(Serialize, Deserialize)]
pub struct SessionConfig {
    #[serde(rename = "job")]
    pub job_digests: BTreeMap<String, String>,
    pub claim_after: Duration,
    pub is_repair: bool,
}

/// The limits that currently apply to the workers.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct WorkerDirectives {
    /// The two rates are totals over all workers.
    pub row_rate: Option<f64>,
    pub request_rate: Option<f64>,
    /// For each worker.
    pub concurrency: Option<usize>,
    /// The coordinator is shutting down, and workers must release their assignments.
    pub is_closing: bool,
}

/// The values that must be equal on every host, by name. Credentials are excluded, because they may differ.
fn collect_job_properties(bound_job: &BoundJob) -> BTreeMap<String, String> {
    let job = &bound_job.job;
    let source_addresses = Vec::from_iter(job.source.databases.iter().map(|database| database.endpoint.address()));
    let resolved = [
        ("the version of rowferry", env!("CARGO_PKG_VERSION").to_owned()),
        ("the GUID namespace", job.guid_namespace.unwrap_or_default().to_string()),
        ("the source's address", source_addresses.join(" ")),
        ("the target's address", bound_job.target.get_address()),
        ("the association database", job.association.as_ref().map_or_default(|endpoint| endpoint.address())),
    ];
    let sections = job
        .canonical_sections
        .iter()
        .map(|(name, text)| (format!("`{name}`"), secret::redact_secrets(text).into_owned()));
    resolved.into_iter().map(|(name, value)| (name.to_owned(), value)).chain(sections).collect()
}

pub fn compute_job_digests(bound_job: &BoundJob) -> BTreeMap<String, String> {
    collect_job_properties(bound_job).into_iter().map(|(name, value)| (name, compute_digest(value))).collect()
}

impl SessionConfig {
    /// Fails if the coordinator's job differs from `bound_job`.
    pub fn parse_and_validate(json: &str, bound_job: &BoundJob) -> Result<Self> {
        let config: Self = serde_json::from_str(json).map_err(|_| {
            usage!("the coordinator runs another version of rowferry; install the same version on every host")
        })?;
        let differing_names: Vec<String> = compute_job_digests(bound_job)
            .into_iter()
            .filter(|(name, local_digest)| config.job_digests.get(name) != Some(local_digest))
            .map(|(name, _)| name)
            .collect();
        if differing_names.is_empty() {
            return Ok(config);
        }
        Err(usage!(
            "this worker's job and the coordinator's job differ in {}. Give every host the same job file and \
             variables, or give another job its own --queue-name",
            differing_names.join(", ")
        ))
    }
}

/// The key is derived from the job and the session id, so only a host that has the job can read or forge a message.
pub struct MessageCipher(LessSafeKey);

impl MessageCipher {
    pub fn new(bound_job: &BoundJob, session_id: &str) -> Result<Self> {
        let properties = to_json(&collect_job_properties(bound_job))?;
        let key_material = Salt::new(HKDF_SHA256, session_id.as_bytes()).extract(properties.as_bytes());
        let key = key_material
            .expand(&[], &CHACHA20_POLY1305)
            .map_err(|_| fatal!("cannot derive the queue's encryption key"))?;
        Ok(Self(LessSafeKey::new(UnboundKey::from(key))))
    }

    /// `message_id` is authenticated, so the message cannot be replayed for another assignment.
    pub fn encrypt(&self, message_id: u64, message: &impl Serialize) -> Result<Vec<u8>> {
        let to_error = |_| fatal!("cannot encrypt a message for the queue");
        let mut buffer = crate::ledger::compress(to_json(message)?.as_bytes())?;
        let nonce: [u8; NONCE_LEN] = rand::generate(&SystemRandom::new()).map_err(to_error)?.expose();
        let associated_data = Aad::from(message_id.to_be_bytes());
        self.0
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), associated_data, &mut buffer)
            .map_err(to_error)?;
        buffer.extend(nonce);
        Ok(buffer)
    }

    pub fn decrypt<T: DeserializeOwned>(&self, message_id: u64, encrypted: &[u8]) -> Option<T> {
        let (ciphertext, nonce) = encrypted.split_last_chunk()?;
        let mut buffer = ciphertext.to_vec();
        let associated_data = Aad::from(message_id.to_be_bytes());
        let plaintext =
            self.0.open_in_place(Nonce::assume_unique_for_key(*nonce), associated_data, &mut buffer).ok()?;
        serde_json::from_slice(&zstd::decode_all(&*plaintext).ok()?).ok()
    }
}

pub fn to_json(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(|error| fatal!("cannot encode a message for the queue: {error}"))
}
