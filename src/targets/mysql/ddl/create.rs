//! Creates a table with as much of its definition as the server accepts, or determines that part without
//! creating the table.
//!
//! Support is probed, because functions and options differ between versions. A column always keeps its type,
//! and a unique key is never omitted.

use std::ops::Range;

use super::clause::DdlClause;
use super::definition::{TableDefinition, TableOption};
use super::tokenizer;
use crate::error::{Error, Result};
use crate::mysql::{Connection, DefinitionProbe, Omission, OmissionKind, ProbeResult, code, quote_name};

pub const CREATE_TABLE_HINT: &str =
    "if the target does not support a type, override it in `types`; or create the table yourself";

const DUPLICATE_CHECK_NAME: u16 = 3822;

/// One form of each clause of `definition`, and a subset of its table options.
#[derive(Clone)]
pub struct Variant<'a> {
    definition: &'a TableDefinition,
    lines: Vec<&'a str>,
    options: Vec<&'a TableOption>,
}

pub enum Resolution<'a> {
    Accepted(Variant<'a>),
    /// The server rejects even the minimal variant.
    Rejected(Error),
    /// The user's privileges or the server's settings do not allow a trial table.
    Unavailable(Error),
}

/// Calls `approve_omissions` before each attempt; its error aborts the creation. Returns the created table's omissions.
pub fn create_table(
    connection: &mut Connection,
    table: &str,
    definition: &TableDefinition,
    mut approve_omissions: impl FnMut(&[Omission]) -> Result<()>,
) -> Result<Vec<Omission>> {
    let complete = Variant::complete(definition);
    approve_omissions(&complete.list_omissions())?;
    let mut rejection = match complete.execute_create(connection, table) {
        Err(error) if is_rejection(&error) => error,
        result => return result.map(|()| complete.list_omissions()),
    };
    log::warn!("the target rejected the source's exact definition of `{table}`: {rejection}");
    let accepted = match resolve_variant(connection, table, definition)? {
        Resolution::Accepted(variant) => variant,
        Resolution::Rejected(error) => return Err(error),
        Resolution::Unavailable(_) => {
            return Err(
                rejection.with_hint("; grant CREATE TEMPORARY TABLES, so that each clause can be tested separately")
            );
        }
    };
    // A temporary table ignores some options that a base table rejects.
    for variant in accepted.list_option_subsets() {
        if variant.is_encrypted() != accepted.is_encrypted() {
            break;
        }
        approve_omissions(&variant.list_omissions())?;
        match variant.execute_create(connection, table) {
            Err(error) if is_rejection(&error) => rejection = error,
            result => return result.map(|()| variant.list_omissions()),
        }
    }
    Err(rejection)
}

/// Finds the most complete variant that the server accepts. Creates nothing.
pub fn resolve_variant<'a>(
    connection: &mut Connection,
    table: &str,
    definition: &'a TableDefinition,
) -> Result<Resolution<'a>> {
    let complete = Variant::complete(definition);
    if let resolution @ (Resolution::Accepted(_) | Resolution::Unavailable(_)) =
        complete.resolve_options(connection, table)?
    {
        return Ok(resolution);
    }
    let lines = definition.clauses.iter().map(DdlClause::get_minimal_form).collect();
    let mut variant = Variant { definition, lines, options: Vec::new() };
    match variant.run_trial(connection, table, &[])? {
        ProbeResult::Accepted => variant.select_best_forms(connection, table, 0..definition.clauses.len())?,
        ProbeResult::Rejected(error) => return Ok(Resolution::Rejected(error)),
        ProbeResult::Unavailable(error) => return Ok(Resolution::Unavailable(error)),
    }
    Variant { options: complete.options, ..variant }.resolve_options(connection, table)
}

fn is_rejection(error: &Error) -> bool {
    !error.is_outage() && error.sql_code.is_some_and(|code| !code::DENIED.contains(&code))
}

impl<'a> Variant<'a> {
    pub fn complete(definition: &'a TableDefinition) -> Self {
        let lines = definition.clauses.iter().map(DdlClause::get_preferred_form).collect();
        Self { definition, lines, options: definition.options.iter().collect() }
    }

    pub fn list_omissions(&self) -> Vec<Omission> {
        let TableDefinition { clauses, options, omissions, .. } = self.definition;
        let mut omissions = omissions.clone();
        for (clause, line) in clauses.iter().zip(&self.lines) {
            for (kind, lost_sql) in clause.list_losses(line) {
                omissions.push(self.definition.build_omission(kind, &lost_sql));
            }
        }
        for option in options.iter().filter(|option| !self.options.contains(option)) {
            omissions.push(self.definition.build_omission(option.kind, &option.sql));
        }
        omissions
    }

    /// Whether the server accepts this variant together with `extra_lines`.
    pub fn run_trial(&self, connection: &mut Connection, table: &str, extra_lines: &[&str]) -> Result<ProbeResult> {
        let lines = self.lines.iter().chain(extra_lines).copied().map(tokenizer::strip_constraint_name);
        // The sequences may not exist yet.
        let definition = tokenizer::replace_sequence_calls(&self.format_definition(lines), "0");
        let is_plain_column =
            |line: &&&str| line.starts_with('`') && tokenizer::find_keyword(line, " GENERATED ALWAYS ").is_none();
        let column = self.lines.iter().find(is_plain_column).and_then(|line| tokenizer::list_identifiers(line).next());
        let column = column.as_deref().unwrap_or("rowferry trial");
        DefinitionProbe { table, definition: &definition, column, is_encrypted: self.is_encrypted() }.run(connection)
    }

    fn is_encrypted(&self) -> bool {
        self.options.iter().any(|option| option.kind == OmissionKind::Encryption)
    }

    /// This variant with each subset of its options: the encrypted ones first, and then the largest first.
    fn list_option_subsets(&self) -> Vec<Self> {
        let build_subset = |omitted_bits: u32| {
            let kept = self.options.iter().zip(0..).filter(|(_, index)| omitted_bits >> index & 1 == 0);
            Self { options: kept.map(|(option, _)| *option).collect(), ..self.clone() }
        };
        let mut subsets = Vec::from_iter((0..1 << self.options.len()).map(build_subset));
        subsets.sort_by_key(|subset| std::cmp::Reverse((subset.is_encrypted(), subset.options.len())));
        subsets
    }

    fn resolve_options(&self, connection: &mut Connection, table: &str) -> Result<Resolution<'a>> {
        let mut resolution = Resolution::Accepted(self.clone());
        for variant in self.list_option_subsets() {
            match variant.run_trial(connection, table, &[])? {
                ProbeResult::Accepted => return Ok(Resolution::Accepted(variant)),
                ProbeResult::Unavailable(error) => return Ok(Resolution::Unavailable(error)),
                ProbeResult::Rejected(error) => resolution = Resolution::Rejected(error),
            }
        }
        Ok(resolution)
    }

    /// Selects for each clause in `range` the first form that the server accepts. Rejections are rare, so it bisects.
    fn select_best_forms(&mut self, connection: &mut Connection, table: &str, range: Range<usize>) -> Result<()> {
        let clauses = &self.definition.clauses[range.clone()];
        let choices = match clauses {
            [clause] => clause.forms.iter().map(|form| vec![form.as_str()]).collect(),
            _ => vec![Vec::from_iter(clauses.iter().map(DdlClause::get_preferred_form))],
        };
        for choice in choices {
            let lines = [&self.lines[..range.start], &choice, &self.lines[range.end..]].concat();
            let candidate = Self { lines, ..self.clone() };
            if candidate.lines == self.lines
                || matches!(candidate.run_trial(connection, table, &[])?, ProbeResult::Accepted)
            {
                *self = candidate;
                return Ok(());
            }
        }
        let middle = range.start + range.len() / 2;
        self.select_best_forms(connection, table, range.start..middle)?;
        self.select_best_forms(connection, table, middle..range.end)
    }

    fn execute_create(&self, connection: &mut Connection, table: &str) -> Result<()> {
        // Older servers would add ON UPDATE CURRENT_TIMESTAMP to the first TIMESTAMP column.
        connection.set_if_supported("explicit_defaults_for_timestamp = 1")?;
        connection.allow_wide_rows()?;
        let mut execute = |definition: String| {
            let sql = format!("CREATE TABLE IF NOT EXISTS {} {definition}", quote_name(table));
            connection.read_all(&sql, &[]).map(drop)
        };
        match execute(self.format_definition(self.lines.iter().copied())) {
            Err(error) if error.sql_code == Some(DUPLICATE_CHECK_NAME) => {
                execute(self.format_definition(self.lines.iter().copied().map(tokenizer::strip_constraint_name)))
            }
            result => result,
        }
    }

    fn format_definition<'l>(&self, lines: impl Iterator<Item = &'l str>) -> String {
        let body = Vec::from_iter(lines.filter(|line| !line.is_empty())).join(",\n");
        let options = Vec::from_iter(self.options.iter().map(|option| option.sql.as_str())).join(" ");
        format!("(\n{body}\n) {} {options}", self.definition.base_options)
    }
}
