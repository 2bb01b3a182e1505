//! Parses a table's key attributes from DescribeTable, and converts values to their types.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;

use super::attribute::{Attribute, Item, create_transform_error};
use super::number;
use crate::record::{Cause, RecordError, ValueRef, ValueType, json};

const MAX_PARTITION_KEY_BYTES: usize = 2048;
const MAX_SORT_KEY_BYTES: usize = 1024;

/// The partition key's value, followed by the sort key's if the table has one.
pub type ItemKey = Vec<Attribute>;

pub struct Schema {
    pub name: String,
    /// The `TableId`, which differs in another account and after the table is recreated.
    pub id: Option<String>,
    pub key_attributes: Vec<KeyAttribute>,
    /// The attributes that are keys only of secondary indexes. An item may omit them.
    pub index_key_attributes: Vec<KeyAttribute>,
}

pub struct KeyAttribute {
    pub name: String,
    scalar_type: ScalarType,
    max_bytes: usize,
}

#[derive(Clone, Copy, Debug, Deserialize)]
enum ScalarType {
    S,
    N,
    B,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct DescribeTableResponse {
    table: TableDescription,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct TableDescription {
    attribute_definitions: Vec<AttributeDefinition>,
    key_schema: Vec<KeySchemaElement>,
    global_secondary_indexes: Option<Vec<IndexDescription>>,
    local_secondary_indexes: Option<Vec<IndexDescription>>,
    table_status: Option<String>,
    table_id: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct AttributeDefinition {
    attribute_name: String,
    attribute_type: ScalarType,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct IndexDescription {
    key_schema: Vec<KeySchemaElement>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct KeySchemaElement {
    attribute_name: String,
    key_type: String,
}

impl DescribeTableResponse {
    pub fn is_being_created(&self) -> bool {
        self.table.table_status.as_deref() == Some("CREATING")
    }

    /// Returns `None` if the description has no key attribute.
    pub fn into_schema(self, table_name: &str) -> Option<Schema> {
        let table = self.table;
        let indexes = table.global_secondary_indexes.iter().chain(&table.local_secondary_indexes).flatten();
        let elements: Vec<&KeySchemaElement> =
            indexes.flat_map(|index| &index.key_schema).chain(&table.key_schema).collect();
        let attributes = table.attribute_definitions.iter().filter_map(|definition| {
            let max_bytes = elements
                .iter()
                .filter(|element| element.attribute_name == definition.attribute_name)
                .map(|element| if element.key_type == "HASH" { MAX_PARTITION_KEY_BYTES } else { MAX_SORT_KEY_BYTES })
                .min()?;
            let name = definition.attribute_name.clone();
            Some(KeyAttribute { name, scalar_type: definition.attribute_type, max_bytes })
        });
        let find_key_position = |attribute: &KeyAttribute| {
            table.key_schema.iter().position(|element| element.attribute_name == attribute.name)
        };
        let (mut key_attributes, index_key_attributes): (Vec<_>, _) =
            attributes.partition(|attribute| find_key_position(attribute).is_some());
        if key_attributes.is_empty() {
            return None;
        }
        key_attributes.sort_by_key(find_key_position);
        Some(Schema { name: table_name.to_owned(), id: table.table_id, key_attributes, index_key_attributes })
    }
}

impl Schema {
    pub fn is_key(&self, attribute_name: &str) -> bool {
        self.key_attributes.iter().any(|attribute| attribute.name == attribute_name)
    }

    pub fn extract_key(&self, item: &Item) -> ItemKey {
        self.key_attributes.iter().filter_map(|attribute| item.get(&attribute.name).cloned()).collect()
    }

    /// Pairs the values of `key` with their attribute names.
    pub fn build_key_map(&self, key: &ItemKey) -> Item {
        self.key_attributes.iter().map(|attribute| attribute.name.clone()).zip(key.iter().cloned()).collect()
    }
}

impl KeyAttribute {
    /// Converts `value` losslessly to this attribute's type, and returns it with its size. Returns `None` for NULL.
    pub fn convert_value(&self, value: ValueRef<'_>) -> Result<Option<(Attribute, usize)>, RecordError> {
        let value = json::parse_scalar(value).map_err(create_transform_error)?;
        let create_type_error =
            || RecordError::new(Cause::KeyType, format!("this key attribute requires the type {:?}", self.scalar_type));
        let (attribute, size) = match (self.scalar_type, value.value_type) {
            (_, ValueType::Missing | ValueType::Null) => return Ok(None),
            (_, ValueType::Json | ValueType::Bool) => return Err(create_type_error()),
            (ScalarType::B, ValueType::Binary | ValueType::Text) => {
                (Attribute::B(BASE64_STANDARD.encode(&value.bytes)), value.bytes.len())
            }
            (ScalarType::B, _) | (_, ValueType::Binary) => return Err(create_type_error()),
            (ScalarType::S, _) => {
                let text = value.as_value_ref().to_text().map_err(create_transform_error)?.into_owned();
                let size = text.len();
                (Attribute::S(text), size)
            }
            (ScalarType::N, value_type) => {
                let text = value.as_value_ref().as_str().map_err(create_transform_error)?;
                let normalized = number::normalize_number(text);
                // Text must already be normalized: `007` would collide with another row's `7`.
                if !value_type.is_number() && normalized.as_deref() != Some(text) {
                    return Err(create_type_error());
                }
                let size = number::compute_size(text.as_bytes())?;
                (Attribute::N(normalized.ok_or_else(create_type_error)?), size)
            }
        };
        if size == 0 {
            return Err(RecordError::new(
                Cause::EmptyKey,
                "a key attribute of the table or of an index cannot be empty",
            ));
        }
        if size > self.max_bytes {
            let message = format!("the value is {size} bytes, over this key attribute's limit of {}", self.max_bytes);
            return Err(RecordError::new(Cause::KeyTooLong, message));
        }
        Ok(Some((attribute, size)))
    }
}
