//! Expressions are tested as a job uses them: parsed, bound to a row, and written as JSON.

mod comparisons;
mod filters;
mod language;
mod reference;

use uuid::Uuid;

use super::{AllowedVariables, ColumnEncoding, ResolvedColumn, Scope, Template, Variable};
use crate::record::{GuidGenerator, Rows, ValueRef, ValueType};

pub const NAMESPACE: Uuid = Uuid::from_u128(0x5eed);

pub fn parse_template(text: &str) -> Result<Template, String> {
    let allowed_variables =
        AllowedVariables { allows_row: true, variables: &[Variable::Guid, Variable::Source, Variable::Table] };
    Template::parse(text, allowed_variables, &|text| Ok(text.replace("${NAME}", "it's")))
}

/// Evaluates `expression` for the row of `eu/users` whose key is -7.
pub fn evaluate_on_row(expression: &str, columns: &[(&str, ValueRef<'_>)]) -> Result<String, String> {
    let find_column = |name: &str| columns.iter().position(|(column, _)| *column == name).ok_or("no such column");
    let cells: Vec<_> = columns.iter().map(|(_, cell)| *cell).collect();
    bind_and_evaluate(expression, &cells, &mut |name, _| {
        Ok(ResolvedColumn { index: find_column(name)?, charset: None })
    })
}

pub fn evaluate(expression: &str) -> Result<String, String> {
    evaluate_on_row(expression, &[])
}

/// Evaluates `expression` with `bytes` in the column `v`.
pub fn evaluate_on_value(expression: &str, kind: ValueType, bytes: impl AsRef<[u8]>) -> Result<String, String> {
    evaluate_on_row(expression, &[("v", ValueRef::new(kind, bytes.as_ref()))])
}

/// Evaluates `expression` with a text column `v` that stores `raw_bytes`, which the server converts to `text`.
pub fn evaluate_on_raw_column(expression: &str, charset: &str, raw_bytes: &[u8], text: &str) -> Result<String, String> {
    bind_and_evaluate(
        expression,
        &[ValueRef::from_text(text), ValueRef::new(ValueType::Text, raw_bytes)],
        &mut |_, encoding| match encoding {
            ColumnEncoding::Utf8 => Ok(ResolvedColumn { index: 0, charset: None }),
            ColumnEncoding::Raw => Ok(ResolvedColumn { index: 1, charset: Some(charset.to_owned()) }),
        },
    )
}

fn bind_and_evaluate(
    expression: &str,
    cells: &[ValueRef<'_>],
    resolve: &mut super::ColumnResolver<'_>,
) -> Result<String, String> {
    let mut template = parse_template(&format!("{{{{ {expression} }}}}"))?;
    template.bind_columns(resolve)?;
    let mut rows = Rows::new(cells.len());
    cells.iter().for_each(|cell| rows.push_value(*cell));
    rows.end_row();
    let guid = GuidGenerator::new(NAMESPACE, "eu", "users").generate_guid("-7");
    let scope = Scope { row: Some(rows.get_row(0)), namespace: Some(NAMESPACE), ..Scope::default() };
    let scope = scope
        .with_variable(Variable::Source, ValueRef::from_text("eu"))
        .with_variable(Variable::Table, ValueRef::from_text("users"));
    let mut output = Vec::new();
    template.write_json(&scope.with_variable(Variable::Guid, guid.as_value_ref()), false, &mut output)?;
    Ok(String::from_utf8(output).expect("JSON is UTF-8"))
}

/// Each case is an expression and its JSON, or `!` and a fragment of its error message.
#[track_caller]
pub fn assert_cases(cases: &[(&str, &str)]) {
    let results = cases.iter().map(|(expression, expected)| (expression, expected, evaluate(expression)));
    let mismatches: Vec<_> = results.filter(|(_, expected, actual)| !matches_expected(actual, expected)).collect();
    assert!(mismatches.is_empty(), "{mismatches:#?}");
}

pub fn matches_expected(actual: &Result<String, String>, expected: &str) -> bool {
    match (actual, expected.strip_prefix('!')) {
        (Ok(json), None) => json == expected,
        (Err(error), Some(fragment)) => error.contains(fragment),
        _ => false,
    }
}
