//! A route describes how one source table is written: the origin of each output column's values, and the target table
//! of each record.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use hashbrown::HashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use crate::config::{self, Located};
use crate::error::{Result, suggest_name};
use crate::expr::{ColumnEncoding, Scope, Template, Variable};
use crate::mysql::schema::Schema;
use crate::mysql::{Column, Type, quote_name};
use crate::record::{Cause, Chunk, RecordError, ValueType};
use crate::source::SourceTable;
use crate::transform::{self, Encoding, Output, Transformer};

pub struct Route {
    /// The source table's name in messages and in the ledger.
    pub label: String,
    /// The name of the source database.
    pub source: String,
    /// The source table's schema.
    pub schema: Schema,
    /// The source table's key. Empty for a keyless table.
    pub key: Vec<Column>,
    pub config: config::TableConfig,
    pub output_columns: Vec<OutputColumn>,
    /// The target table, if neither `to` nor `server` depends on the record.
    pub fixed_table: Option<TableRef>,
    /// Another route may write to the same target table.
    pub is_shared: bool,
    /// The key of one of its target tables may equate distinct source keys. Set when that table's schema is read.
    pub has_coarser_target_key: AtomicBool,
    pub on_conflict: config::OnConflict,
    /// Cache of `schema` with the literals that the source printed as `?`. Filled when a target table is defined.
    pub recovered_schema: Mutex<Option<Arc<Schema>>>,
    table_template: Template,
    server_template: Option<Template>,
    server_names: Vec<String>,
}

/// A table on one of the target's servers.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TableRef {
    /// An index into the target's servers.
    pub server: usize,
    pub table: String,
}

/// A column that the route writes.
pub struct OutputColumn {
    pub name: String,
    pub template: Template,
    /// The source column that it copies or replaces.
    pub source_column: Option<Column>,
    /// A `pipe` may have replaced the values of `source_column`.
    pub is_piped: bool,
    /// `template` reads no column outside the source key.
    pub depends_only_on_key: bool,
    pub value_source: ValueSource,
}

#[derive(Clone, Copy)]
pub enum ValueSource {
    /// Read from the source column. All three are column indices in the source rows.
    Copied {
        column_index: usize,
        /// The raw bytes, selected if conversion of the character set to UTF-8 and back may be lossy.
        raw_index: Option<usize>,
        /// A flag, selected for JSON and for text without `raw_index`: 0 if conversion to UTF-8 text changes the value.
        round_trip_index: Option<usize>,
    },
    /// Computed by a template. `column_index` refers to the transformed rows.
    Computed { column_index: usize },
}

impl OutputColumn {
    /// The source column, unless a template computes the values.
    pub fn get_copied_column(&self) -> Option<&Column> {
        self.source_column.as_ref().filter(|_| matches!(self.value_source, ValueSource::Copied { .. }))
    }

    /// The source column, unless a template or a `pipe` may change the values.
    pub fn get_unmodified_column(&self) -> Option<&Column> {
        self.get_copied_column().filter(|_| !self.is_piped)
    }

    fn get_round_trip_index(&self) -> Option<usize> {
        match self.value_source {
            ValueSource::Copied { round_trip_index, .. } => round_trip_index,
            ValueSource::Computed { .. } => None,
        }
    }

    fn build_round_trip_error(&self) -> RecordError {
        let (description, filter) = match self.source_column.as_ref().map(Column::kind) {
            Some(ValueType::Json) => ("a date, exact number or binary value that JSON text cannot represent", "json"),
            _ => ("bytes that conversion to UTF-8 for the `pipe` would change", "string"),
        };
        let name = &self.name;
        let setting = format!("set = {{ {name} = \"{{{{ row.{name} | {filter} }}}}\" }}");
        RecordError::new(
            Cause::WouldRound,
            format!("`{name}` contains {description}; to copy its text form, use `{setting}`"),
        )
    }
}

impl Route {
    /// Also returns the outputs that the transformer must compute.
    pub fn new(
        config: &config::TableConfig,
        table: &mut SourceTable,
        settings: &config::mysql::MysqlConfig,
    ) -> Result<(Self, Vec<Output>)> {
        if let Some(condition) = &config.target_condition
            && !table.has_key()
        {
            return Err(condition.location.error(format!(
                "`{}` has no key, so it cannot share its target table; set a `key`",
                table.format_label()
            )));
        }
        let (output_columns, computed_outputs) = bind_output_columns(config, table)?;
        for (name, sql_type) in &config.types {
            if !output_columns.iter().any(|output| output.name.eq_ignore_ascii_case(name)) {
                let hint = suggest_name(name, output_columns.iter().map(|output| output.name.as_str()));
                return Err(sql_type.location.error(format!("the job writes no column `{name}`{hint}")));
            }
        }
        let server_names: Vec<String> = settings.servers.iter().map(|server| server.name.clone()).collect();
        if config.server.is_none() && server_names.len() > 1 {
            let message = format!("needs a `server` that evaluates to one of {}", server_names.join(", "));
            return Err(config.location.error(message));
        }
        let mut bind_template = |template: &Option<Located<Template>>| {
            template
                .as_ref()
                .map(|template| template.bind_columns(&mut |name, encoding| table.select_column(name, encoding)))
                .transpose()
        };
        let table_template = bind_template(&config.to)?.unwrap_or(Template::from_variable(Variable::Table));
        let server_template = bind_template(&config.server)?;
        let mut route = Self {
            label: table.format_label(),
            source: table.source.clone(),
            schema: table.schema.clone(),
            key: table.get_key_columns().to_vec(),
            config: config.clone(),
            output_columns,
            fixed_table: None,
            is_shared: false,
            has_coarser_target_key: AtomicBool::new(false),
            on_conflict: settings.on_conflict,
            recovered_schema: Mutex::default(),
            table_template,
            server_template,
            server_names,
        };
        let location =
            config.server.as_ref().or(config.to.as_ref()).map_or(&config.location, |template| &template.location);
        route.fixed_table = route.resolve_fixed_table().map_err(|error| location.error(error))?;
        Ok((route, computed_outputs))
    }

    /// Groups `row_indices` by target table, preserving their order. Rows that cannot be written go to `failures`.
    pub fn group_by_table(
        &self,
        transformer: &Transformer,
        chunk: &Chunk,
        row_indices: &[u32],
        failures: &mut Vec<(u32, RecordError)>,
    ) -> Vec<(TableRef, Vec<u32>)> {
        let round_trip_checks: Vec<_> =
            self.output_columns.iter().filter_map(|output| Some((output, output.get_round_trip_index()?))).collect();
        if let Some(table_ref) = &self.fixed_table
            && round_trip_checks.is_empty()
        {
            return vec![(table_ref.clone(), row_indices.to_vec())];
        }
        let mut groups: HashMap<TableRef, Vec<u32>> = HashMap::new();
        for &row_index in row_indices {
            let is_lossy = |column_index| chunk.rows.get_row(row_index as usize).get_value(column_index).bytes == b"0";
            if let Some((output, _)) = round_trip_checks.iter().find(|(_, column_index)| is_lossy(*column_index)) {
                failures.push((row_index, output.build_round_trip_error()));
                continue;
            }
            match self.resolve_table(&transformer.build_record_scope(chunk, row_index)) {
                Ok(table_ref) => groups.entry(table_ref).or_default().push(row_index),
                Err(error) => failures.push((row_index, RecordError::new(Cause::Route, error))),
            }
        }
        let mut groups: Vec<_> = groups.into_iter().collect();
        groups.sort_unstable();
        groups
    }

    /// The target table's name, if `to` does not depend on the record. The server still may.
    pub fn get_fixed_table_name(&self) -> Option<String> {
        if depends_on_record(&self.table_template) {
            return None;
        }
        self.with_table_scope(|scope| render_name(&self.table_template, scope)).ok()
    }

    /// The server's index, if `server` does not depend on the record.
    pub fn get_fixed_server(&self) -> Option<usize> {
        if self.server_template.as_ref().is_some_and(depends_on_record) {
            return None;
        }
        self.with_table_scope(|scope| self.resolve_server(scope)).ok()
    }

    /// The indices of the output columns that copy the source key. `None` unless every key column is copied.
    pub fn find_key_columns(&self) -> Option<Vec<usize>> {
        if self.key.is_empty() {
            return None;
        }
        let find_output = |key_column: &Column| {
            let is_key_column = |column: &Column| column.name == key_column.name;
            self.output_columns.iter().position(|output| output.get_copied_column().is_some_and(is_key_column))
        };
        self.key.iter().map(find_output).collect()
    }

    /// Whether the source key is sufficient to find a record's row, and no other record can have written that row.
    pub fn is_identified_by_key(&self) -> bool {
        !self.is_shared && self.find_key_columns().is_some() && !self.has_coarser_target_key.load(Ordering::Relaxed)
    }

    /// A glob that matches the route's target tables: each part of `to` that depends on the record becomes `*`.
    pub fn get_table_pattern(&self) -> String {
        let render_node = |node: &_| {
            let template = Template::Value(Clone::clone(node));
            if depends_on_record(&template) {
                return "*".to_owned();
            }
            self.with_table_scope(|scope| template.evaluate_text(scope).ok().flatten()).unwrap_or("*".to_owned())
        };
        match &self.table_template {
            Template::Text(nodes) => nodes.iter().map(render_node).collect(),
            _ => self.get_fixed_table_name().unwrap_or("*".to_owned()),
        }
    }

    /// Calls `evaluate` with a scope that defines `source` and `table`, but no record.
    fn with_table_scope<T>(&self, evaluate: impl FnOnce(&Scope<'_>) -> T) -> T {
        let transformer = Transformer {
            source: self.source.clone(),
            table: self.schema.table_info.name.clone(),
            ..Transformer::default()
        };
        evaluate(&transformer.build_table_scope())
    }

    /// A constant `server` is validated even if `to` depends on the record.
    fn resolve_fixed_table(&self) -> Result<Option<TableRef>, String> {
        if self.server_template.as_ref().is_some_and(depends_on_record) {
            return Ok(None);
        }
        let server = self.with_table_scope(|scope| self.resolve_server(scope))?;
        if depends_on_record(&self.table_template) {
            return Ok(None);
        }
        let table = self.with_table_scope(|scope| render_name(&self.table_template, scope))?;
        Ok(Some(TableRef { server, table }))
    }

    fn resolve_table(&self, scope: &Scope<'_>) -> Result<TableRef, String> {
        Ok(TableRef { server: self.resolve_server(scope)?, table: render_name(&self.table_template, scope)? })
    }

    fn resolve_server(&self, scope: &Scope<'_>) -> Result<usize, String> {
        let Some(template) = &self.server_template else { return Ok(0) };
        let name = render_name(template, scope)?;
        let server = self.server_names.iter().position(|server_name| *server_name == name);
        server.ok_or_else(|| format!("`server` evaluated to \"{name}\", which is not one of the target's `urls`"))
    }
}

/// Makes `table` select the columns that the outputs read. Also returns the outputs that the transformer must compute.
fn bind_output_columns(
    config: &config::TableConfig,
    table: &mut SourceTable,
) -> Result<(Vec<OutputColumn>, Vec<Output>)> {
    let mut output_columns = Vec::new();
    let mut computed_outputs = Vec::new();
    for transform::Field { name, template, origin: source_column } in transform::list_fields(config, &table.schema)? {
        let key_column_count = table.get_key_columns().len();
        let mut depends_only_on_key = true;
        let bound_template = template.bind_columns(&mut |name, encoding| {
            table
                .select_column(name, encoding)
                .inspect(|resolved| depends_only_on_key &= resolved.index < key_column_count)
        })?;
        let is_key_column = |column: &Column| table.get_key_columns().iter().any(|key| key.name == column.name);
        let is_piped = config.pipe.is_some() && !source_column.as_ref().is_some_and(is_key_column);
        let is_plain_reference =
            |column: &&Column| bound_template.as_column_name().is_some_and(|name| column.is_named(name));
        let value_source = match source_column.as_ref().filter(is_plain_reference) {
            Some(column) => {
                select_copied_column(column, table, is_piped).map_err(|error| template.location.error(error))?
            }
            None => {
                let is_nested = matches!(bound_template, Template::Object(_) | Template::List(_));
                let encoding = if config.omit_null && is_nested {
                    Encoding::Json { omit_null: true, embedded: Vec::new() }
                } else {
                    Encoding::Value
                };
                computed_outputs.push(Output { name: name.clone(), template: bound_template.clone(), encoding });
                ValueSource::Computed { column_index: computed_outputs.len() - 1 }
            }
        };
        output_columns.push(OutputColumn {
            name,
            template: bound_template,
            source_column,
            is_piped,
            depends_only_on_key,
            value_source,
        });
    }
    Ok((output_columns, computed_outputs))
}

fn select_copied_column(column: &Column, table: &mut SourceTable, is_piped: bool) -> Result<ValueSource, String> {
    let name = quote_name(&column.name);
    let lossy_charset = column.charset().filter(|_| column.is_lossy_in_utf8());
    let raw_index = if lossy_charset.is_some() && !is_piped {
        Some(table.select_column(&column.name, ColumnEncoding::Raw)?.index)
    } else {
        None
    };
    let round_trip_sql = match lossy_charset {
        _ if column.ty == (Type::Json { parsed: true }) => {
            Some(format!("CAST(CAST({name} AS CHAR) AS JSON) <=> {name}"))
        }
        Some(charset) if is_piped => Some(format!(
            "CAST(CONVERT(CONVERT({name} USING utf8mb4) USING {charset}) AS BINARY) <=> CAST({name} AS BINARY)"
        )),
        _ => None,
    };
    let round_trip_index = round_trip_sql.map(|sql| table.select_sql(sql, ValueType::Integer));
    let column_index = table.select_column(&column.name, ColumnEncoding::Utf8)?.index;
    Ok(ValueSource::Copied { column_index, raw_index, round_trip_index })
}

fn depends_on_record(template: &Template) -> bool {
    template.uses_row() || template.uses_variable(Variable::Guid)
}

/// Renders `to` or `server`, and validates the result as a MySQL table name.
fn render_name(template: &Template, scope: &Scope<'_>) -> Result<String, String> {
    let name = template.render_text(scope, |value, name| {
        if value.value_type.is_null() {
            return Err("a value in `to` or `server` is NULL; give it a `default`".to_owned());
        }
        value.to_text().map(|text| name.push_str(&text))
    })?;
    let is_valid = !name.ends_with(' ')
        && (1..=64).contains(&name.chars().count())
        && name.chars().all(|character| !character.is_control() && character.len_utf8() < 4);
    if !is_valid {
        return Err(format!(
            "{name:?} is not a valid table name: expected 1 to 64 characters, with no control character, 4-byte \
             character or trailing space"
        ));
    }
    Ok(name)
}

/// Sets `is_shared` on each route whose target tables may overlap with another's. Fails if such a route has no key.
pub fn mark_shared_routes(routes: &mut [Route]) -> Result<()> {
    let patterns: Vec<String> = routes.iter().map(|route| route.get_table_pattern().to_lowercase()).collect();
    let servers: Vec<_> =
        routes.iter().map(|route| route.fixed_table.as_ref().map(|table_ref| table_ref.server)).collect();
    let matchers: Vec<_> =
        patterns.iter().map(|pattern| pattern.contains('*').then(|| WildMatch::new(pattern))).collect();
    let matches_route = |index: usize, other: usize| match &matchers[index] {
        Some(matcher) => matcher.matches(&patterns[other]),
        None => patterns[index] == patterns[other],
    };
    for (index, route) in routes.iter_mut().enumerate() {
        let may_overlap = |other: usize| {
            let may_share_server = servers[index].zip(servers[other]).is_none_or(|(left, right)| left == right);
            may_share_server && (matches_route(index, other) || matches_route(other, index))
        };
        route.is_shared = (0..patterns.len()).any(|other| other != index && may_overlap(other));
        if route.is_shared && route.key.is_empty() {
            return Err(route.config.location.error(format!(
                "`{}` has no key, so it cannot share its target table; set a `key`, or a different `to`",
                route.label
            )));
        }
    }
    Ok(())
}
