//! Derives the JSON member names of a PHP array or object that has duplicate keys or mangled property names.

use std::ops::Range;

use hashbrown::hash_map::Entry;
use hashbrown::{HashMap, HashSet};

/// A key, and the output range of its value.
pub type Member<K> = (K, Range<usize>);

/// PHP writes a private property as `\0Class\0name` and a protected one as `\0*\0name`. Returns the class (or `*`) and
/// the name.
#[inline]
pub fn unmangle_property(key: &str) -> (Option<&str>, &str) {
    match key.strip_prefix('\0').and_then(|rest| rest.split_once('\0')) {
        Some((class, name)) => (Some(class), name),
        None => (None, key),
    }
}

#[inline]
pub fn is_index(key: &[u8], index: usize) -> bool {
    match key {
        [digit] => index < 10 && *digit == b'0' + index as u8,
        _ => key.first().is_some_and(u8::is_ascii_digit) && key == itoa::Buffer::new().format(index).as_bytes(),
    }
}

/// As in PHP, a duplicate key keeps its first position and its last value.
pub fn deduplicate_members<K>(members: &[Member<K>], get_bytes: impl Fn(&K) -> &[u8]) -> Vec<Member<&K>> {
    let mut indices = HashMap::with_capacity(members.len());
    let mut unique_members: Vec<Member<&K>> = Vec::with_capacity(members.len());
    for (key, value) in members {
        match indices.entry(get_bytes(key)) {
            Entry::Occupied(entry) => unique_members[*entry.get()] = (key, value.clone()),
            Entry::Vacant(entry) => {
                entry.insert(unique_members.len());
                unique_members.push((key, value.clone()));
            }
        }
    }
    unique_members
}

/// A private or protected property whose name is not unique becomes `Class::name`.
pub fn resolve_property_names(keys: &[String]) -> Vec<String> {
    let mut name_counts = HashMap::<&str, usize>::new();
    for key in keys {
        let (_, name) = unmangle_property(key);
        *name_counts.entry(name).or_default() += 1;
    }
    let resolve_name = |key| match unmangle_property(key) {
        (Some(class), name) if name_counts[name] > 1 => format!("{class}::{name}"),
        (_, name) => name.to_owned(),
    };
    keys.iter().map(String::as_str).map(resolve_name).collect()
}

pub fn are_distinct<'a>(mut names: impl Iterator<Item = &'a String>) -> bool {
    let mut seen_names = HashSet::new();
    names.all(|name| seen_names.insert(name))
}
