//! Translates the columns and constraints of a source table into clauses of the target table.

use std::collections::BTreeSet;

use super::clause::{self, DdlClause};
use super::columns::{
    DEFAULT_COLUMN_TYPE, build_overridden_column, get_target_column_name, get_type_override, rename_columns,
};
use super::deferred::DeferredDdl;
use super::tokenizer::{self, CreateStatement, find_keyword, list_identifiers, split_before};
use crate::error::Result;
use crate::mysql::schema::{Index, Schema};
use crate::mysql::{Column, Omission, OmissionKind, quote_name};
use crate::targets::mysql::MysqlTarget;
use crate::targets::mysql::catalog::omissions;
use crate::targets::mysql::dialect::Dialect;
use crate::targets::mysql::route::{OutputColumn, Route, TableRef};

pub(super) struct DdlBuilder<'a> {
    pub target: &'a MysqlTarget,
    pub route: &'a Route,
    pub table_ref: &'a TableRef,
    pub source_schema: &'a Schema,
    pub source_statement: &'a CreateStatement<'a>,
    pub dialect: Dialect<'a>,
    /// The source columns whose values and collation are the same in the target.
    pub identical_columns: BTreeSet<String>,
    pub clauses: Vec<DdlClause>,
    pub deferred_ddl: Vec<DeferredDdl>,
    pub sequences: BTreeSet<String>,
    pub omissions: Vec<Omission>,
    pub requested_omissions: Vec<Omission>,
}

impl DdlBuilder<'_> {
    pub fn build_omission(&self, kind: OmissionKind, sql: &str) -> Omission {
        omissions::build_omission(self.target.format_table_name(self.table_ref), &self.route.label, kind, sql)
    }

    pub fn omit_constraint(&mut self, line: &str) {
        let (_, check) = split_before(line, " CHECK (");
        let kind = match find_keyword(line, " FOREIGN KEY ") {
            Some(_) => OmissionKind::ForeignKey,
            None if check.is_empty() => OmissionKind::Index,
            None => OmissionKind::Check,
        };
        let omission = self.build_omission(kind, line);
        // As in DROP COLUMN, a check is dropped with its columns unless it also constrains a remaining column.
        let constrains_kept_column =
            list_identifiers(check).any(|name| get_target_column_name(self.route, &name).is_some());
        if constrains_kept_column && find_keyword(check, " NOT ENFORCED").is_none() {
            self.omissions.push(omission);
        } else {
            self.requested_omissions.push(omission);
        }
    }

    /// `type_override` replaces the whole definition of `source_column`, including its default and its check.
    fn omit_overridden_attributes(&mut self, source_column: &Column, type_override: &str) {
        let Some(source_definition) = self.source_statement.get_column_definition(&source_column.name) else { return };
        let source_line = format!("{} {source_definition}", quote_name(&source_column.name));
        for (kind, lost_sql) in clause::list_column_losses(&source_line, &type_override.to_uppercase()) {
            if !lost_sql.starts_with(" CHECK (json_valid(") {
                self.requested_omissions.push(self.build_omission(kind, &lost_sql));
            }
        }
    }

    /// Renames the columns in a column's `definition`, and points its sequence calls at the target database. Returns
    /// `None` if the target lacks one of those columns or sequences.
    fn translate_references(&mut self, definition: &str) -> Option<String> {
        let database = &self.target.get_source_endpoint(self.route).ok()?.database;
        let mut translated = String::new();
        let mut position = 0;
        for call in tokenizer::find_sequence_calls(definition) {
            if !self.dialect.is_mariadb || !call.is_in_database(database) {
                return None;
            }
            translated += &rename_columns(self.route, &definition[position..call.range.start])?;
            translated += &format!("{}{})", call.function, quote_name(&call.sequence));
            position = call.range.end;
            self.sequences.insert(call.sequence);
        }
        Some(translated + &rename_columns(self.route, &definition[position..])?)
    }

    pub fn add_column(&mut self, output: &OutputColumn) -> Result<()> {
        let type_override = get_type_override(self.route, output);
        let source_column =
            output.source_column.as_ref().map(|column| self.source_schema.find_column(&column.name).unwrap_or(column));
        if let (Some(source_column), None) = (source_column, type_override) {
            return self.add_inherited_column(output, source_column);
        }
        let definition = build_overridden_column(type_override.unwrap_or(DEFAULT_COLUMN_TYPE), source_column);
        self.clauses.push(DdlClause::required(format!("{} {definition}", quote_name(&output.name))));
        if let (Some(source_column), Some(type_override)) = (source_column, type_override) {
            self.omit_overridden_attributes(source_column, type_override);
        }
        Ok(())
    }

    /// Adds a column with the type of `source_column`, and with as many of its attributes as the server accepts.
    fn add_inherited_column(&mut self, output: &OutputColumn, source_column: &Column) -> Result<()> {
        let name = quote_name(&output.name);
        let is_main_output = get_target_column_name(self.route, &source_column.name).as_ref() == Some(&output.name);
        let inherits_attributes = is_main_output && (output.get_copied_column().is_some() || !source_column.generated);
        // The ROW START and ROW END columns of a system-versioned table become ordinary columns.
        let source_definition = self
            .source_statement
            .get_column_definition(&source_column.name)
            .filter(|sql| inherits_attributes && find_keyword(sql, " GENERATED ALWAYS AS ROW ").is_none());
        let (without_check, check) = split_before(source_definition.unwrap_or_default(), " CHECK (");
        // In MySQL a column-level check cannot refer to other columns, so it is added as a table-level check below.
        let source_definition = source_definition.map(|sql| if self.dialect.is_mariadb { sql } else { without_check });

        let mut candidates = Vec::new();
        if let Some(sql) = source_definition {
            let forms = [
                sql.to_owned(),
                without_check.to_owned(),
                tokenizer::remove_default(sql),
                tokenizer::remove_default(without_check),
            ];
            candidates.extend(forms.iter().filter_map(|form| self.translate_references(form)));
        }
        // In this last form, a generated column becomes an ordinary column that stores the source's values.
        let nullability = if source_column.nullable { "NULL" } else { "NOT NULL" };
        candidates.push(format!("{} {nullability}", source_column.format_definition()));
        let mut forms = Vec::new();
        for candidate in candidates {
            let form = format!("{name} {}", self.dialect.translate_column(source_column, &candidate)?);
            if !forms.contains(&form) {
                forms.push(form);
            }
        }
        self.clauses.push(DdlClause::column(format!("{name} {}", source_definition.unwrap_or_default()), forms));
        if !self.dialect.is_mariadb && !check.is_empty() && self.add_check("", check).is_none() {
            self.omit_constraint(check);
        }

        let has_same_collation = self
            .dialect
            .list_replaced_collations()
            .all(|(requested, _)| Some(requested) != source_column.collation.as_ref());
        if output.get_unmodified_column().is_some() && is_main_output && has_same_collation && !source_column.generated
        {
            self.identical_columns.insert(source_column.name.clone());
        }
        Ok(())
    }

    /// Adds the key, index, period, check or foreign key in `line`. Returns `None` if it cannot be translated.
    pub fn add_constraint(&mut self, line: &str) -> Option<()> {
        if line.starts_with("PRIMARY KEY") || line.starts_with("PERIOD FOR `") {
            self.clauses.push(DdlClause::required(self.rename_key_columns(line)?));
            return Some(());
        }
        let name = list_identifiers(line).next()?;
        let (keyword, body) = line.split_once(&quote_name(&name))?;
        if keyword == "CONSTRAINT " {
            let name_clause = if self.can_keep_constraint_names() {
                format!("CONSTRAINT {}", quote_name(&name))
            } else {
                String::new()
            };
            let (child_clause, reference) = split_before(body, " REFERENCES ");
            let Some(reference) = reference.strip_prefix(" REFERENCES ") else {
                return self.add_check(&name_clause, body);
            };
            self.deferred_ddl.push(self.build_foreign_key(&name_clause, child_clause, reference)?);
            return Some(());
        }
        let index = self.source_schema.indexes.iter().find(|index| index.name == name && keyword.ends_with("KEY "))?;
        let parser_start = find_keyword(body, " /*!50100 WITH PARSER").or(find_keyword(body, " WITH PARSER"));
        let (columns, parser) = body.split_at(parser_start.unwrap_or(body.len()));
        let columns = self.rename_key_columns(columns)?;
        let clause = self.dialect.translate_index(format!("{keyword}{}{columns}{parser}", quote_name(&name)));
        if self.can_defer_index(index) {
            self.deferred_ddl.push(DeferredDdl::Index { name, clause });
        } else {
            self.clauses.push(DdlClause::required(clause));
        }
        Some(())
    }

    /// Constraint names are unique per database, so neither shards nor a copy within a source database can reuse them.
    fn can_keep_constraint_names(&self) -> bool {
        let is_in_source_database = self
            .target
            .sources
            .iter()
            .any(|source| self.target.is_source_database(self.table_ref.server, &source.name));
        self.route.get_fixed_table_name().is_some() && !is_in_source_database
    }

    /// Returns `None` if `clause` cannot be translated.
    fn add_check(&mut self, name_clause: &str, clause: &str) -> Option<()> {
        let clause = self.dialect.translate_check(&rename_columns(self.route, clause)?)?;
        self.clauses.push(DdlClause::check(format!("{name_clause}{clause}").trim_start().to_owned()));
        Some(())
    }

    /// On MariaDB, `clause` may also name the table's period, provided that the route writes the period's columns.
    fn rename_key_columns(&self, clause: &str) -> Option<String> {
        let period =
            self.source_statement.body.iter().find_map(|line| line.strip_prefix("PERIOD FOR ")?.split_once("` ("));
        let period =
            period.filter(|(_, columns)| self.dialect.is_mariadb && rename_columns(self.route, columns).is_some());
        let is_period =
            |name: &str| period.is_some_and(|(period_name, _)| quote_name(name).strip_suffix('`') == Some(period_name));
        let rename_identifier =
            |name: &str| if is_period(name) { Some(name.to_owned()) } else { get_target_column_name(self.route, name) };
        tokenizer::rewrite_tokens(clause, rename_identifier, str::to_owned)
    }

    /// An index is deferred unless the load needs it, or it is unique and the source does not guarantee uniqueness.
    fn can_defer_index(&self, index: &Index) -> bool {
        let Route { schema, key, is_shared, .. } = self.route;
        let is_written = |name: &String| get_target_column_name(self.route, name).is_some();
        let primary_key =
            schema.indexes.first().filter(|first| first.name == "PRIMARY" && first.columns.iter().all(is_written));
        let starts_with = |index: &Index, column: &Column| index.columns.first() == Some(&column.name);
        // Rows are looked up by the key, and the server requires an index on an AUTO_INCREMENT column.
        let auto_increment_columns = schema.columns.iter().filter(|column| column.auto_increment);
        let lookup_column = key.first().filter(|_| primary_key.is_none());
        let is_required = auto_increment_columns.chain(lookup_column).any(|column| {
            starts_with(index, column) && !primary_key.is_some_and(|primary_key| starts_with(primary_key, column))
        });
        let is_unique_by_source = !is_shared
            && primary_key.is_some()
            && index.columns.iter().all(|name| self.identical_columns.contains(name));
        !is_required && (!index.unique || is_unique_by_source)
    }

    /// `child_clause` and `reference` are the text before and after `REFERENCES`.
    fn build_foreign_key(&self, name_clause: &str, child_clause: &str, reference: &str) -> Option<DeferredDdl> {
        let (table, columns) = reference.split_at(find_keyword(reference, " (")?);
        let prefix = format!("{name_clause}{} REFERENCES", rename_columns(self.route, child_clause)?);
        let Ok([source_parent]) = <[String; 1]>::try_from(list_identifiers(table).collect::<Vec<_>>()) else {
            return Some(DeferredDdl::ForeignKey { clause: format!("{prefix} {reference}"), parent: None });
        };
        let is_parent =
            |route: &&Route| route.source == self.route.source && route.schema.table_info.name == source_parent;
        let (parent, columns) = match self.target.routes.iter().find(is_parent) {
            Some(parent_route) => {
                // A foreign key cannot refer to a sharded parent, or to one on another server.
                let parent =
                    parent_route.fixed_table.clone().filter(|parent| parent.server == self.table_ref.server)?;
                (parent.table, rename_columns(parent_route, columns)?)
            }
            None => (source_parent, columns.to_owned()),
        };
        let clause = format!("{prefix} {}{columns}", quote_name(&parent));
        Some(DeferredDdl::ForeignKey { clause, parent: Some(parent) })
    }
}
