//! Maps a route's output columns to the columns of one target table, and selects the key that identifies its rows.

use std::sync::Arc;

use super::ddl::DEFERRED_DDL_MARKER;
use super::ddl::tokenizer::{self, CreateStatement};
use super::route::{OutputColumn, Route, ValueSource};
use crate::config::OnConflict;
use crate::expr::Variable;
use crate::mysql::schema::{Index, Schema};
use crate::mysql::{CellSource, Column, Destination, Field, PlannedDefinition};
use crate::record::{Chunk, ValueRef, ValueType};

/// Non-deterministic expressions that MariaDB allows in a virtual column, as `SHOW CREATE TABLE` prints them.
const VOLATILE_EXPRESSIONS: &[&str] = &[
    "@",
    "connection_id(",
    "curdate(",
    "current_",
    "curtime(",
    "database(",
    "encrypt(",
    "rand(",
    "random_bytes(",
    "sys_guid(",
    "sysdate(",
    "unix_timestamp()",
    "user(",
    "utc_",
    "uuid(",
    "uuid_short(",
    "version(",
];

pub struct ColumnMapping {
    pub destination: Destination,
    /// One entry per field of `destination`.
    value_locations: Vec<ValueLocation>,
    /// Two different records can produce equal rows, so an equal row does not prove which record wrote it.
    pub can_collide: bool,
    /// The table's key may equate distinct source keys. An equal row is still the record's own, because the comparison
    /// includes the bytes of the source key.
    pub has_coarser_key: bool,
    /// rowferry created the table and has not yet added its secondary indexes.
    pub has_deferred_ddl: bool,
}

/// Where a chunk stores the values of one field.
#[derive(Clone, Copy)]
struct ValueLocation {
    /// The values are in the transformed rows, not in the source rows.
    is_transformed: bool,
    column_index: usize,
}

/// An output column and the target column that receives it.
#[derive(Clone, Copy)]
struct ColumnPair<'a> {
    output: &'a OutputColumn,
    target: &'a Column,
}

/// The values of `chunk`, indexed by the fields of `mapping`.
pub struct ChunkCells<'a> {
    pub mapping: &'a ColumnMapping,
    pub chunk: &'a Chunk,
}

impl CellSource for ChunkCells<'_> {
    fn cell(&self, row_index: u32, field_index: usize) -> ValueRef<'_> {
        let ValueLocation { is_transformed, column_index } = self.mapping.value_locations[field_index];
        let rows = if is_transformed { &self.chunk.transformed_rows } else { &self.chunk.rows };
        rows.get_row(row_index as usize).get_value(column_index)
    }
}

impl ColumnMapping {
    pub fn new(route: &Route, schema: &Schema) -> Result<Self, String> {
        let table = &schema.table_info.name;
        let pairs = pair_columns(route, schema)?;
        let find_field = |column: &Column| pairs.iter().position(|pair| pair.target.name == column.name);
        let is_missing = |column: &&Column| column.requires_value() && find_field(column).is_none();
        if let Some(missing) = schema.columns.iter().find(is_missing) {
            return Err(format!(
                "target column `{table}`.`{}` has no default, and the job gives it no value; add it to `set`",
                missing.name
            ));
        }

        // Each key is a list of indices into `pairs`.
        let find_output_field =
            |&index: &usize| pairs.iter().position(|pair| pair.output.name == route.output_columns[index].name);
        let source_key: Option<Vec<usize>> =
            route.find_key_columns().and_then(|indices| indices.iter().map(find_output_field).collect());
        let unique_keys: Vec<Vec<usize>> =
            schema.list_unique_keys().filter_map(|key| key.into_iter().map(find_field).collect()).collect();
        let unique_key = unique_keys.iter().find(|key| Some(*key) == source_key.as_ref()).or(unique_keys.first());
        let key = match unique_key.or(source_key.as_ref()) {
            _ if route.key.is_empty() => Vec::new(),
            Some(key) => key.clone(),
            None => {
                return Err(format!(
                    "target table `{table}` needs a key to identify written rows after an interruption; write every \
                     column of one of its unique NOT NULL keys, or copy the source's key unchanged"
                ));
            }
        };
        let has_coarser_key =
            source_key.as_ref().is_some_and(|source_key| is_coarser_key(schema, &pairs, &key, source_key));

        let (fields, value_locations) =
            pairs.iter().enumerate().map(|(index, pair)| pair.build_field(key.contains(&index))).unzip();
        let destination = Destination {
            table: table.clone(),
            key_is_unique: unique_key.is_some(),
            in_key_order: Some(&key) == source_key.as_ref() && key.iter().all(|&index| pairs[index].has_same_order()),
            transactional: schema.is_transactional(),
            definition: Arc::new(PlannedDefinition::new(schema)),
            fields,
            key,
        };
        if route.is_shared && route.on_conflict == OnConflict::Update {
            destination.definition.invalidate_sample();
        }
        Ok(Self {
            destination,
            value_locations,
            can_collide: route.is_shared || source_key.is_none(),
            has_coarser_key,
            has_deferred_ddl: schema.table_info.comment.ends_with(DEFERRED_DDL_MARKER),
        })
    }
}

impl<'a> ColumnPair<'a> {
    fn build_field(&self, is_key: bool) -> (Field, ValueLocation) {
        let Self { output, target } = *self;
        let has_same_type = output.get_unmodified_column().is_some_and(|source| {
            source.ty == target.ty && source.get_canonical_charset() == target.get_canonical_charset()
        });
        let (column_index, is_verbatim) = match output.value_source {
            ValueSource::Computed { column_index } => (column_index, false),
            // Keys are compared as text, so a key column never uses the raw bytes.
            ValueSource::Copied { raw_index: Some(raw_index), .. } if has_same_type && !is_key => (raw_index, true),
            ValueSource::Copied { column_index, .. } => (column_index, has_same_type && !target.is_transcoded()),
        };
        let is_transformed = matches!(output.value_source, ValueSource::Computed { .. });
        (Field { column: target.clone(), is_verbatim }, ValueLocation { is_transformed, column_index })
    }

    /// Whether the target column sorts the values as the source column does.
    fn has_same_order(&self) -> bool {
        let is_same = |source: &Column| source.ty == self.target.ty && source.collation == self.target.collation;
        self.output.get_copied_column().is_some_and(is_same) && !self.target.has_ambiguous_labels()
    }

    /// The source column, if the target column has the same values and the same type.
    fn get_identical_source(&self) -> Option<&'a Column> {
        let has_same_type = |source: &&Column| {
            source.ty == self.target.ty || [source.kind(), self.target.kind()] == [ValueType::Json; 2]
        };
        self.output.get_unmodified_column().filter(has_same_type)
    }
}

/// Returns the written columns, followed by the generated columns that can be compared with the source.
fn pair_columns<'a>(route: &'a Route, schema: &'a Schema) -> Result<Vec<ColumnPair<'a>>, String> {
    let mut pairs = Vec::new();
    let mut generated_pairs = Vec::new();
    for output in &route.output_columns {
        let target = schema
            .find_column(&output.name)
            .map_err(|error| format!("in the target, {error} Add it there, or use `rename` or `drop`"))?;
        if !target.generated {
            pairs.push(ColumnPair { output, target });
        } else if output.get_copied_column().is_some_and(|source| source.generated) {
            generated_pairs.push(ColumnPair { output, target });
        } else {
            return Err(format!(
                "`{}`.`{}` is generated in the target; exclude it with `drop`",
                schema.table_info.name, target.name
            ));
        }
    }
    let statement = CreateStatement::parse(&route.schema.create_statement);
    for pair in generated_pairs {
        if is_reproducible(&statement, pair, &pairs) {
            pairs.push(pair);
        }
    }
    Ok(pairs)
}

/// Whether the target must compute the source's value for `generated`: its expression is deterministic, and reads only
/// columns of `inputs` that are identical on both sides.
fn is_reproducible(statement: &CreateStatement<'_>, generated: ColumnPair<'_>, inputs: &[ColumnPair<'_>]) -> bool {
    let definition = generated.get_identical_source().and_then(|source| statement.get_column_definition(&source.name));
    let (_, expression) = tokenizer::split_before(definition.unwrap_or_default(), " GENERATED ALWAYS AS (");
    let is_volatile = VOLATILE_EXPRESSIONS.iter().any(|keyword| tokenizer::find_keyword(expression, keyword).is_some());
    let is_identical =
        |name: String| inputs.iter().filter_map(ColumnPair::get_identical_source).any(|source| source.name == name);
    !expression.is_empty() && !is_volatile && tokenizer::list_identifiers(expression).all(is_identical)
}

/// Whether `target_key` may equate distinct values of `source_key`. Both are indices into `pairs`.
fn is_coarser_key(schema: &Schema, pairs: &[ColumnPair<'_>], target_key: &[usize], source_key: &[usize]) -> bool {
    if target_key.iter().any(|&index| pairs[index].output.template.is_variable(Variable::Guid)) {
        return false;
    }
    source_key.iter().any(|index| {
        let ColumnPair { output, target } = pairs[*index];
        !target_key.contains(index)
            || may_have_unique_prefix(schema, target)
            || output.get_copied_column().is_none_or(|source| is_coarser_column(source, target))
    })
}

/// A hash index on a string column counts too, because `ordered` does not distinguish it from a prefix index.
fn may_have_unique_prefix(schema: &Schema, column: &Column) -> bool {
    let may_be_prefix = |index: &Index| index.unique && !index.ordered && index.columns.contains(&column.name);
    is_string(column) && schema.indexes.iter().any(may_be_prefix)
}

/// Whether `target` may compare two strings as equal that `source` distinguishes.
fn is_coarser_column(source: &Column, target: &Column) -> bool {
    let is_identical = source.ty == target.ty && source.collation == target.collation;
    if is_identical || !is_string(source) || target.kind() == ValueType::Binary {
        return false;
    }
    let Some(target_collation) = &target.collation else { return true };
    let source_collation = source.collation.as_deref().unwrap_or("binary");
    if target_collation.ends_with("_bin") {
        return is_no_pad(source_collation) && !is_no_pad(target_collation);
    }
    source_collation.replace("mb3", "") != target_collation.replace("mb3", "")
}

fn is_string(column: &Column) -> bool {
    matches!(column.kind(), ValueType::Text | ValueType::Binary)
}

/// Whether trailing spaces are significant in `collation`.
fn is_no_pad(collation: &str) -> bool {
    collation == "binary" || collation.contains("nopad") || collation.contains("0900")
}
