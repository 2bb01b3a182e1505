//! Encodes a transformed record as a DynamoDB item.
//!
//! DynamoDB rejects a whole batch for one invalid item, so all of its limits are checked here.

use std::collections::BTreeMap;

use super::attribute::create_transform_error;
use super::number;
use super::schema::{ItemKey, KeyAttribute, Schema};
use crate::expr::Template;
use crate::record::{Cause, RecordError, Row, ValueRef, ValueType, json};
use crate::transform::{Encoding, Output};

const MAX_ITEM_BYTES: usize = 400 << 10;
const MAX_NESTING_DEPTH: usize = 32;
/// What a list or a map adds to the item size, without its elements.
const CONTAINER_OVERHEAD_BYTES: usize = 3;

pub struct ItemEncoder {
    fields: Vec<(String, FieldLayout)>,
    omit_null: bool,
}

/// The structure of one field. Each leaf is a separate output column, since JSON cannot represent binary values.
enum FieldLayout {
    Leaf { output_index: usize },
    List(Vec<FieldLayout>),
    Map(Vec<(String, FieldLayout)>),
}

impl FieldLayout {
    /// Appends an output to `outputs` for each leaf of `template`.
    fn new(path: &str, template: Template, outputs: &mut Vec<Output>) -> Self {
        match template {
            Template::List(elements) => {
                Self::List(elements.into_iter().map(|element| Self::new(path, element, outputs)).collect())
            }
            Template::Object(members) => {
                let fields = members.into_iter().map(|member| {
                    let layout = Self::new(&format!("{path}.{}", member.name), member.value, outputs);
                    (member.name, layout)
                });
                Self::Map(fields.collect())
            }
            template => {
                outputs.push(Output { name: path.to_owned(), template, encoding: Encoding::Value });
                Self::Leaf { output_index: outputs.len() - 1 }
            }
        }
    }

    /// For a list or a map, returns an empty JSON array, which is neither NULL nor a valid key.
    fn get_value<'r>(&self, row: Row<'r>) -> ValueRef<'r> {
        match self {
            Self::Leaf { output_index } => row.get_value(*output_index),
            Self::List(_) | Self::Map(_) => ValueRef::new(ValueType::Json, b"[]"),
        }
    }
}

impl ItemEncoder {
    pub fn new(fields: Vec<(String, Template)>, omit_null: bool, outputs: &mut Vec<Output>) -> Self {
        let fields = fields.into_iter().map(|(name, template)| {
            let layout = FieldLayout::new(&name, template, outputs);
            (name, layout)
        });
        Self { fields: fields.collect(), omit_null }
    }

    pub fn field_names(&self) -> impl Iterator<Item = &str> {
        self.fields.iter().map(|(name, _)| name.as_str())
    }

    pub fn build_key(&self, schema: &Schema, row: Row<'_>) -> Result<ItemKey, RecordError> {
        let build_key_value = |attribute: &KeyAttribute| {
            let field = self.fields.iter().find(|(name, _)| *name == attribute.name);
            let value = field.map_or(ValueRef::NULL, |(_, layout)| layout.get_value(row));
            let (key_value, _) = attribute.convert_value(value)?.ok_or_else(create_null_key_error)?;
            Ok(key_value)
        };
        let key_attributes = schema.key_attributes.iter();
        key_attributes
            .map(|attribute| build_key_value(attribute).map_err(|error| add_field_name(&attribute.name, error)))
            .collect()
    }

    /// Appends the item's JSON to `output`, and returns the item size as DynamoDB computes it.
    pub fn encode_item(&self, schema: &Schema, row: Row<'_>, output: &mut Vec<u8>) -> Result<usize, RecordError> {
        let mut writer = ItemWriter { output, item_size: 0, depth: 0, row, omit_null: self.omit_null };
        writer.output.push(b'{');
        for (name, layout) in &self.fields {
            let has_name = |attribute: &&KeyAttribute| attribute.name == *name;
            let result = if let Some(attribute) = schema.key_attributes.iter().find(has_name) {
                writer.write_key(attribute, layout, true)
            } else if let Some(attribute) = schema.index_key_attributes.iter().find(has_name) {
                // An index key cannot be NULL, but it can be omitted, which excludes the item from the index.
                writer.write_key(attribute, layout, false)
            } else {
                writer.write_field(name, layout)
            };
            result.map_err(|error| add_field_name(name, error))?;
        }
        writer.close_container(b"}");
        let item_size = writer.item_size;
        if item_size > MAX_ITEM_BYTES {
            let message = format!("the item is {item_size} bytes, over DynamoDB's limit of {MAX_ITEM_BYTES}");
            return Err(RecordError::new(Cause::TooLarge, message));
        }
        Ok(item_size)
    }
}

fn create_null_key_error() -> RecordError {
    RecordError::new(Cause::EmptyKey, "a key attribute of the table cannot be NULL")
}

fn add_field_name(field_name: &str, error: RecordError) -> RecordError {
    RecordError::new(error.cause, format!("{field_name}: {}", error.message))
}

/// Writes a comma after every value. `close_container` removes the last one.
struct ItemWriter<'a> {
    output: &'a mut Vec<u8>,
    item_size: usize,
    depth: usize,
    row: Row<'a>,
    omit_null: bool,
}

type ElementWriter<W, T> = fn(&mut W, T) -> Result<(), RecordError>;

impl ItemWriter<'_> {
    fn write_key(
        &mut self,
        attribute: &KeyAttribute,
        layout: &FieldLayout,
        is_required: bool,
    ) -> Result<(), RecordError> {
        let Some((value, size)) = attribute.convert_value(layout.get_value(self.row))? else {
            return if is_required { Err(create_null_key_error()) } else { Ok(()) };
        };
        self.write_name(&attribute.name)?;
        self.item_size += size;
        serde_json::to_writer(&mut *self.output, &value).map_err(|error| create_transform_error(error.to_string()))?;
        self.output.push(b',');
        Ok(())
    }

    fn write_field(&mut self, name: &str, layout: &FieldLayout) -> Result<(), RecordError> {
        let is_null =
            |value: ValueRef<'_>| value.value_type.is_null() || value == ValueRef::new(ValueType::Json, b"null");
        if self.omit_null && is_null(layout.get_value(self.row)) {
            return Ok(());
        }
        self.write_name(name)?;
        self.write_field_value(layout)
    }

    fn write_name(&mut self, name: &str) -> Result<(), RecordError> {
        if name.is_empty() {
            return Err(RecordError::new(Cause::EmptyName, "a DynamoDB attribute cannot have an empty name"));
        }
        self.item_size += name.len();
        json::write_string(name, self.output);
        self.output.push(b':');
        Ok(())
    }

    fn write_field_value(&mut self, layout: &FieldLayout) -> Result<(), RecordError> {
        match layout {
            FieldLayout::Leaf { output_index } => match self.row.get_value(*output_index) {
                // MariaDB's JSON columns may contain invalid JSON.
                value if value.value_type == ValueType::Json => {
                    self.write_value(json::validate(value.bytes).map_err(create_transform_error)?)
                }
                value => self.write_value(value),
            },
            FieldLayout::List(elements) => self.write_list(elements, Self::write_field_value),
            FieldLayout::Map(fields) => {
                self.write_map(fields, |writer, (name, layout)| writer.write_field(name, layout))
            }
        }
    }

    fn write_value(&mut self, value: ValueRef<'_>) -> Result<(), RecordError> {
        let value = json::parse_scalar(value).map_err(create_transform_error)?;
        let (type_descriptor, size, scalar) = match value.as_value_ref() {
            array if json::is_array(array) => {
                return self
                    .write_list(json::parse_elements(array).map_err(create_transform_error)?, Self::write_value);
            }
            object if object.value_type == ValueType::Json => {
                // For duplicate member names the last value is kept, as in MySQL.
                let members = BTreeMap::from_iter(json::parse_members(object).map_err(create_transform_error)?);
                return self.write_map(members, |writer, (name, value)| {
                    writer.write_name(&name)?;
                    writer.write_value(value)
                });
            }
            null if null.value_type.is_null() => ("NULL", 1, ValueRef::new(ValueType::Bool, b"true")),
            boolean if boolean.value_type == ValueType::Bool => ("BOOL", 1, boolean),
            number if number.value_type.is_number() => {
                ("N", number::compute_size(number.bytes)?, ValueRef::new(ValueType::Text, number.bytes))
            }
            binary if binary.value_type == ValueType::Binary => ("B", binary.bytes.len(), binary),
            text => ("S", text.bytes.len() + usize::from(text.value_type == ValueType::Timestamp), text),
        };
        self.add_value_size(size);
        self.output.extend_from_slice(b"{\"");
        self.output.extend_from_slice(type_descriptor.as_bytes());
        self.output.extend_from_slice(b"\":");
        scalar.write_json(self.output).map_err(create_transform_error)?;
        self.output.extend_from_slice(b"},");
        Ok(())
    }

    fn write_list<T>(
        &mut self,
        elements: impl IntoIterator<Item = T>,
        write_element: ElementWriter<Self, T>,
    ) -> Result<(), RecordError> {
        self.write_container(br#"{"L":["#, b"]}", elements, write_element)
    }

    fn write_map<T>(
        &mut self,
        entries: impl IntoIterator<Item = T>,
        write_entry: ElementWriter<Self, T>,
    ) -> Result<(), RecordError> {
        self.write_container(br#"{"M":{"#, b"}}", entries, write_entry)
    }

    fn write_container<T>(
        &mut self,
        prefix: &[u8],
        suffix: &[u8],
        elements: impl IntoIterator<Item = T>,
        write_element: ElementWriter<Self, T>,
    ) -> Result<(), RecordError> {
        if self.depth == MAX_NESTING_DEPTH {
            let message = format!("the value is nested deeper than DynamoDB's limit of {MAX_NESTING_DEPTH} levels");
            return Err(RecordError::new(Cause::TooDeep, message));
        }
        self.add_value_size(CONTAINER_OVERHEAD_BYTES);
        self.output.extend_from_slice(prefix);
        self.depth += 1;
        for element in elements {
            write_element(self, element)?;
        }
        self.depth -= 1;
        self.close_container(suffix);
        self.output.push(b',');
        Ok(())
    }

    /// Each element of a list or a map adds one more byte.
    fn add_value_size(&mut self, size: usize) {
        self.item_size += size + usize::from(self.depth > 0);
    }

    fn close_container(&mut self, suffix: &[u8]) {
        self.output.pop_if(|last_byte| *last_byte == b',');
        self.output.extend_from_slice(suffix);
    }
}
