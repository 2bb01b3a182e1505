//! Items with DynamoDB's equality rules: `1.50` equals `1.5`, and maps are unordered.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use serde::{Deserialize, Deserializer, Serialize};

use super::number;
use crate::record::{Cause, RecordError};

pub type Item = BTreeMap<String, Attribute>;

/// The variant names are DynamoDB's type descriptors.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Attribute {
    S(String),
    N(#[serde(deserialize_with = "deserialize_number")] String),
    /// In base64.
    B(String),
    Bool(bool),
    Null(bool),
    L(Vec<Attribute>),
    M(Item),
    Ss(BTreeSet<String>),
    Ns(BTreeSet<String>),
    Bs(BTreeSet<String>),
}

fn deserialize_number<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    String::deserialize(deserializer).map(|text| number::normalize_number(&text).unwrap_or(text))
}

/// A hash that detects changes to the item. It is not stable between releases.
pub fn compute_version(item: &Item) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(item)
}

/// Must be stable between releases, since it is persisted in the ledger.
pub fn compute_digest(item: &Item) -> u32 {
    crc32fast::hash(&serde_json::to_vec(item).unwrap_or_default())
}

/// The sorted names of the attributes that differ, or that only one of the items has.
pub fn list_differing_attributes<'a>(left: &'a Item, right: &'a Item) -> Vec<&'a str> {
    let names: BTreeSet<&String> = left.keys().chain(right.keys()).collect();
    names.into_iter().filter(|name| left.get(*name) != right.get(*name)).map(String::as_str).collect()
}

/// For a value that cannot be converted to an attribute.
pub fn create_transform_error(message: String) -> RecordError {
    RecordError::new(Cause::Transform, message)
}
