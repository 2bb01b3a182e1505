//! Record keys, and the GUIDs that are derived from them.
//!
//! A key is stored in the encoding of its UUIDv5 name: the parts as text joined by `/`, with `%` and `/`
//! percent-encoded and binary in hex. Two keys identify the same record if and only if their encodings are equal. The
//! order of encoded keys has no meaning: only the server orders keys.

use std::borrow::Cow;

use sha1::{Digest, Sha1};
use uuid::Uuid;

use super::value::{ValueRef, ValueType};

pub fn encode_key<S: AsRef<str>>(parts: &[S]) -> String {
    let mut key = String::new();
    for (index, part) in parts.iter().enumerate() {
        if index > 0 {
            key.push('/');
        }
        push_escaped(part.as_ref(), &mut key);
    }
    key
}

pub fn write_key<'a>(values: impl IntoIterator<Item = ValueRef<'a>>, key: &mut String) -> Result<(), String> {
    for (index, value) in values.into_iter().enumerate() {
        if index > 0 {
            key.push('/');
        }
        match value.value_type {
            ValueType::Missing | ValueType::Null => return Err("is NULL".to_owned()),
            ValueType::Binary => key.push_str(&hex::encode(value.bytes)),
            _ => push_escaped(value.as_str().map_err(|error| format!("is {error}"))?, key),
        }
    }
    Ok(())
}

pub fn split_key(key: &str) -> impl Iterator<Item = Cow<'_, str>> {
    key.split('/').map(|part| percent_encoding::percent_decode_str(part).decode_utf8_lossy())
}

/// MySQL's `CRC32()` of the encoded key. The sums of these checksums distinguish two key sets of equal size.
pub fn compute_key_checksum(key: &str) -> u64 {
    crc32fast::hash(key.as_bytes()).into()
}

/// Formats `key` for messages: `7`, or `(5, 12)`.
pub fn format_key(key: &str) -> String {
    let parts: Vec<_> = split_key(key).collect();
    if parts.len() == 1 { parts.concat() } else { format!("({})", parts.join(", ")) }
}

fn push_escaped(part: &str, key: &mut String) {
    if part.bytes().any(|byte| byte == b'%' || byte == b'/') {
        key.push_str(&part.replace('%', "%25").replace('/', "%2F"));
    } else {
        key.push_str(part);
    }
}

/// A list of strings, such as encoded keys, in one contiguous buffer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StringList {
    text: String,
    end_offsets: Vec<u32>,
}

impl StringList {
    pub fn len(&self) -> usize {
        self.end_offsets.len()
    }

    pub fn is_empty(&self) -> bool {
        self.end_offsets.is_empty()
    }

    pub fn size_bytes(&self) -> usize {
        self.text.len() + self.end_offsets.len() * size_of::<u32>()
    }

    pub fn get(&self, index: usize) -> &str {
        let start = index.checked_sub(1).map_or(0, |previous| self.end_offsets[previous]);
        &self.text[start as usize..self.end_offsets[index] as usize]
    }

    pub fn last(&self) -> Option<&str> {
        self.len().checked_sub(1).map(|index| self.get(index))
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &str> + Clone {
        (0..self.len()).map(|index| self.get(index))
    }

    pub fn push(&mut self, key: &str) {
        self.text.push_str(key);
        self.end_offsets.push(self.text.len() as u32);
    }

    pub fn push_key<'a>(&mut self, values: impl IntoIterator<Item = ValueRef<'a>>) -> Result<(), String> {
        write_key(values, &mut self.text)?;
        self.end_offsets.push(self.text.len() as u32);
        Ok(())
    }

    pub fn select_by_indices(&self, indices: &[u32]) -> Self {
        indices.iter().map(|&index| self.get(index as usize)).collect()
    }
}

impl<'a> FromIterator<&'a str> for StringList {
    fn from_iter<I: IntoIterator<Item = &'a str>>(keys: I) -> Self {
        let mut list = Self::default();
        keys.into_iter().for_each(|key| list.push(key));
        list
    }
}

/// A GUID as text, lowercase and hyphenated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Guid([u8; 36]);

impl Guid {
    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.0).unwrap_or_default()
    }

    pub fn as_value_ref(&self) -> ValueRef<'_> {
        ValueRef::new(ValueType::Text, &self.0)
    }
}

impl From<Uuid> for Guid {
    fn from(uuid: Uuid) -> Self {
        let mut text = [0; 36];
        uuid.hyphenated().encode_lower(&mut text);
        Self(text)
    }
}

/// Derives the UUIDv5 GUIDs of one table from its keys.
#[derive(Clone)]
pub struct GuidGenerator {
    namespace: Uuid,
    /// The hash state after the namespace and `SOURCE/TABLE/`. The `sha1` crate uses CPU instructions; `uuid`'s SHA-1
    /// does not.
    prefix_hasher: Sha1,
}

impl GuidGenerator {
    pub fn new(namespace: Uuid, source: &str, table: &str) -> Self {
        let mut prefix_hasher = Sha1::new_with_prefix(namespace);
        if !source.is_empty() {
            prefix_hasher.update(source);
            prefix_hasher.update("/");
        }
        prefix_hasher.update(table);
        prefix_hasher.update("/");
        Self { namespace, prefix_hasher }
    }

    pub fn namespace(&self) -> Uuid {
        self.namespace
    }

    pub fn generate_uuid(&self, key: &str) -> Uuid {
        let digest = self.prefix_hasher.clone().chain_update(key).finalize();
        uuid::Builder::from_sha1_bytes(std::array::from_fn(|index| digest[index])).into_uuid()
    }

    /// Returns `adopted_guid` if it is a valid GUID, and otherwise derives one from `key`. It is empty for most
    /// records.
    pub fn parse_or_generate_guid(&self, adopted_guid: &str, key: &str) -> Guid {
        if !adopted_guid.is_empty()
            && let Ok(uuid) = adopted_guid.parse::<Uuid>()
        {
            return uuid.into();
        }
        self.generate_guid(key)
    }

    pub fn generate_guid(&self, key: &str) -> Guid {
        self.generate_uuid(key).into()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn key_parts_round_trip(parts in prop::collection::vec("[a/%2F5é\\x00 ]{0,6}", 1..4)) {
            let key = encode_key(&parts);
            prop_assert_eq!(split_key(&key).collect::<Vec<_>>(), parts);
        }

        #[test]
        fn a_guid_is_the_uuid5_of_source_table_and_key(namespace: u128, key in "\\PC{0,80}") {
            let namespace = Uuid::from_u128(namespace);
            let expected = Uuid::new_v5(&namespace, format!("eu/users/{key}").as_bytes());
            prop_assert_eq!(GuidGenerator::new(namespace, "eu", "users").generate_uuid(&key), expected);
        }
    }
}
