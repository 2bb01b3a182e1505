//! Parses typed values from the TOML document. Errors name the file, the line and the setting.
//!
//! Errors never quote the line's text, which may contain a password.

use std::fmt::Display;
use std::ops::{Deref, RangeInclusive};
use std::path::{Path, PathBuf};
use std::time::Duration;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::{Environment, diagnostics};
use crate::error::{Error, Result, suggest_name, usage};
use crate::expr::{AllowedVariables, ColumnResolver, Template};
use crate::record::{Value, ValueType};
use crate::secret;

const MAX_FILE_BYTES: u64 = 4 << 20;
const MAX_DEPTH: usize = 64;
const MAX_DURATION: Duration = Duration::from_secs(365 * 24 * 3600);

/// The file, line and name of a setting, kept for errors that are detected after querying the database.
#[derive(Clone, Debug)]
pub struct ConfigLocation(String);

impl ConfigLocation {
    pub fn error(&self, message: impl Display) -> Error {
        usage!("{}: {message}", self.0)
    }
}

#[derive(Clone, Debug)]
pub struct Located<T> {
    pub value: T,
    pub location: ConfigLocation,
}

impl<T> Deref for Located<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl Located<Template> {
    /// Returns a copy whose column references are resolved to indices.
    pub fn bind_columns(&self, column_resolver: &mut ColumnResolver<'_>) -> Result<Template> {
        let mut template = self.value.clone();
        template.bind_columns(column_resolver).map_err(|error| self.location.error(error))?;
        Ok(template)
    }
}

pub struct File<'a> {
    path: &'a Path,
    text: String,
    line_ends: Vec<usize>,
    shows_line_numbers: bool,
    pub environment: &'a Environment<'a>,
}

impl<'a> File<'a> {
    pub fn read(path: &'a Path, environment: &'a Environment<'a>) -> Result<Self> {
        let build_read_error = |error| {
            usage!(
                "cannot read the job file {}: {error}{}",
                path.display(),
                diagnostics::suggest_for_missing_file(path)
            )
        };
        if path.metadata().map_err(build_read_error)?.len() > MAX_FILE_BYTES {
            return Err(usage!("{} is over 4 MiB, too large for a job file; is it the right file?", path.display()));
        }
        let text = String::from_utf8(std::fs::read(path).map_err(build_read_error)?)
            .map_err(|_| usage!("{} is not UTF-8 text; save it as UTF-8", path.display()))?;
        Ok(Self::from_text(path, text, environment))
    }

    pub fn from_text(path: &'a Path, text: String, environment: &'a Environment<'a>) -> Self {
        let line_ends = memchr::memchr_iter(b'\n', text.as_bytes()).collect();
        Self { path, text, line_ends, shows_line_numbers: true, environment }
    }

    /// For generated text, whose line numbers mean nothing to the user.
    pub fn without_line_numbers(self) -> Self {
        Self { shows_line_numbers: false, ..self }
    }

    pub fn parse(&self) -> Result<Spanned<DeValue<'_>>> {
        let table = DeTable::parse(&self.text).map_err(|error| {
            let line = self.get_line_number(error.span().map_or(0, |span| span.start));
            let hint = diagnostics::suggest_syntax_fix(self.text.lines().nth(line - 1).unwrap_or_default());
            usage!("{}:{line}: not valid TOML: {}{hint}", self.path.display(), error.message())
        })?;
        Ok(Spanned::new(table.span(), DeValue::Table(table.into_inner())))
    }

    pub fn get_directory(&self) -> &Path {
        self.path.parent().filter(|parent| !parent.is_empty()).unwrap_or(Path::new("."))
    }

    fn get_line_number(&self, offset: usize) -> usize {
        self.line_ends.partition_point(|&end| end < offset) + 1
    }
}

#[derive(Clone)]
pub struct Setting<'a> {
    pub file: &'a File<'a>,
    /// The dotted path from the document's root.
    name: String,
    offset: usize,
    value: &'a DeValue<'a>,
    depth: usize,
    is_secret: bool,
}

impl<'a> Setting<'a> {
    pub fn root(file: &'a File<'a>, document: &'a Spanned<DeValue<'a>>) -> Self {
        Self { file, name: String::new(), offset: 0, value: document.get_ref(), depth: 0, is_secret: false }
    }

    pub fn get_location(&self) -> ConfigLocation {
        let name = if self.name.is_empty() { String::new() } else { format!(": `{}`", self.name) };
        let line = if self.file.shows_line_numbers {
            format!(":{}", self.file.get_line_number(self.offset))
        } else {
            String::new()
        };
        ConfigLocation(format!("{}{line}{name}", self.file.path.display()))
    }

    pub fn error(&self, message: impl Display) -> Error {
        self.get_location().error(message)
    }

    pub fn with_location<T>(&self, value: T) -> Located<T> {
        Located { value, location: self.get_location() }
    }

    /// Returns a copy that registers the value of each variable it expands as a secret, regardless of the variable's
    /// name.
    pub fn as_secret(&self) -> Self {
        Self { is_secret: true, ..self.clone() }
    }

    /// The string before variable expansion.
    pub fn as_raw_str(&self) -> Result<&'a str> {
        self.value.as_str().ok_or_else(|| self.build_type_error("a string in quotes"))
    }

    pub fn parse_string(&self) -> Result<String> {
        self.expand_variables(self.as_raw_str()?, str::to_owned).map_err(|error| self.error(error))
    }

    pub fn parse_located_string(&self) -> Result<Located<String>> {
        Ok(self.with_location(self.parse_string()?))
    }

    /// Replaces each `${NAME}` in `text` with the variable's value, passed through `encode_value`.
    pub fn expand_variables(&self, text: &str, encode_value: impl Fn(&str) -> String) -> Result<String, String> {
        // In other settings, such as a command's arguments, `$NAME` may be intended for a shell.
        if (self.is_secret || self.name.contains("url"))
            && let Some(hint) = diagnostics::detect_missing_braces(text, self.file.environment)
        {
            return Err(hint);
        }
        let mut expanded = String::new();
        let mut rest = text;
        while let Some((before, after)) = rest.split_once("${") {
            expanded.push_str(before);
            if before.ends_with('$') {
                expanded.push('{');
                rest = after;
                continue;
            }
            let (name, remainder) = after
                .split_once('}')
                .filter(|(name, _)| diagnostics::is_identifier(name))
                .ok_or("a variable is written `${NAME}`; write `$${` for a literal `${`")?;
            let value = (self.file.environment)(name)
                .ok_or_else(|| diagnostics::describe_unset_variables(name, &self.file.text, self.file.environment))?;
            if self.is_secret || secret::is_secret_name(name) {
                secret::register_secret(&value);
            }
            expanded.push_str(&encode_value(&value));
            rest = remainder;
        }
        Ok(expanded + rest)
    }

    pub fn parse_path(&self) -> Result<PathBuf> {
        Ok(self.file.get_directory().join(self.parse_string()?))
    }

    pub fn read_file(&self) -> Result<Vec<u8>> {
        let path = self.parse_path()?;
        std::fs::read(&path).map_err(|error| self.error(format!("cannot read {}: {error}", path.display())))
    }

    /// Numbers and booleans may be quoted, so that they can come from a variable.
    fn parse_scalar(&self) -> Result<String> {
        Ok(match self.value {
            DeValue::Integer(number) => {
                i128::from_str_radix(number.as_str(), number.radix()).map_err(|error| self.error(error))?.to_string()
            }
            DeValue::Float(number) => number.as_str().trim_start_matches('+').to_owned(),
            DeValue::Boolean(boolean) => boolean.to_string(),
            DeValue::Datetime(datetime) => datetime.to_string(),
            DeValue::String(_) => self.parse_string()?.trim().to_owned(),
            DeValue::Array(_) | DeValue::Table(_) => return Err(self.build_type_error("a single value")),
        })
    }

    pub fn parse_bool(&self) -> Result<bool> {
        self.parse_scalar()?.to_lowercase().parse().map_err(|_| self.error("must be true or false"))
    }

    pub fn parse_count(&self, range: RangeInclusive<usize>) -> Result<usize> {
        let count = self.parse_scalar()?.parse().ok().filter(|count| range.contains(count));
        count.ok_or_else(|| self.error(format!("must be a whole number from {} to {}", range.start(), range.end())))
    }

    pub fn parse_rate(&self) -> Result<f64> {
        let rate = self.parse_scalar()?.parse().ok().filter(|rate| (0.001..=1e9).contains(rate));
        rate.ok_or_else(|| self.error("must be a number above 0; leave it out for no limit"))
    }

    /// Accepts a number from 0 to 1, or a percentage.
    pub fn parse_ratio(&self) -> Result<f64> {
        let text = self.parse_scalar()?;
        let (number, divisor) = text.strip_suffix('%').map_or((text.as_str(), 1.0), |percent| (percent.trim(), 100.0));
        let ratio = number.parse().ok().map(|number: f64| number / divisor).filter(|ratio| (0.0..=1.0).contains(ratio));
        ratio.ok_or_else(|| self.error("must be from 0 to 1, or a percentage such as \"5%\""))
    }

    pub fn parse_duration(&self) -> Result<Duration> {
        let duration = parse_duration(&self.parse_scalar()?).filter(|duration| !duration.is_zero());
        duration.ok_or_else(|| self.error("must be a duration above zero, such as \"500ms\", \"30s\" or \"15m\""))
    }

    pub fn parse_choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T> {
        let text = self.parse_string()?;
        let selected = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
        let build_error = || {
            self.error(format!("cannot be \"{text}\"{}", suggest_name(&text, choices.iter().map(|(name, _)| *name))))
        };
        selected.map(|(_, value)| *value).ok_or_else(build_error)
    }

    /// Returns an array's elements. Any other value is treated as an array of one.
    pub fn list_elements(&self) -> Vec<Self> {
        let element = |value: &'a Spanned<DeValue<'a>>| Self {
            offset: value.span().start,
            value: value.get_ref(),
            depth: self.depth + 1,
            ..self.clone()
        };
        self.value.as_array().map_or_else(|| vec![self.clone()], |array| array.iter().map(element).collect())
    }

    pub fn parse_strings(&self) -> Result<Vec<Located<String>>> {
        self.list_elements().iter().map(Self::parse_located_string).collect()
    }

    /// Returns a table's entries without validating or lowercasing their names.
    pub fn list_entries(&self) -> Result<Vec<(String, Self)>> {
        let table = self.value.as_table().ok_or_else(|| self.build_type_error("a table, such as { name = ... }"))?;
        let entries = table.iter().map(|(key, value)| {
            let key_name = key.get_ref().to_string();
            let name = if self.name.is_empty() { key_name.clone() } else { format!("{}.{key_name}", self.name) };
            let setting =
                Self { name, offset: key.span().start, value: value.get_ref(), depth: self.depth + 1, ..*self };
            (key_name, setting)
        });
        Ok(entries.collect())
    }

    /// Rejects names that are not in `known_names`, so that a typo is reported before the missing setting that it
    /// causes.
    pub fn parse_section(&self, known_names: &[&str]) -> Result<Section<'a>> {
        let section = self.parse_unchecked_section()?;
        for (index, (name, setting)) in section.entries.iter().enumerate() {
            if !known_names.contains(&name.as_str()) {
                let hint = diagnostics::suggest_correct_section(name, &self.name)
                    .unwrap_or_else(|| suggest_name(name, known_names.iter().copied()));
                return Err(setting.error(format!("no such setting here{hint}")));
            }
            if section.entries[..index].iter().any(|(earlier, _)| earlier == name) {
                return Err(setting.error("is given twice; remove one"));
            }
        }
        Ok(section)
    }

    pub fn parse_unchecked_section(&self) -> Result<Section<'a>> {
        let entries = self.list_entries()?.into_iter().map(|(name, setting)| (name.to_lowercase(), setting)).collect();
        Ok(Section { setting: self.clone(), entries })
    }

    pub fn parse_template(&self, allowed_variables: AllowedVariables) -> Result<Located<Template>> {
        if self.depth > MAX_DEPTH {
            return Err(self.error(format!("is nested more than {MAX_DEPTH} levels deep")));
        }
        if let Some(hint) =
            self.value.as_str().filter(|_| allowed_variables.allows_row).and_then(diagnostics::detect_bare_column)
        {
            return Err(self.error(hint));
        }
        let parse_nested = |setting: &Self| setting.parse_template(allowed_variables).map(|template| template.value);
        let build_constant =
            |kind| Ok::<_, Error>(Template::from_constant(Value::new_owned(kind, self.parse_scalar()?)));
        Ok(self.with_location(match self.value {
            DeValue::String(text) => {
                Template::parse(text, allowed_variables, &|text| self.expand_variables(text, str::to_owned))
                    .map_err(|error| self.error(error))?
            }
            DeValue::Array(_) => Template::List(self.list_elements().iter().map(parse_nested).collect::<Result<_>>()?),
            DeValue::Table(_) => {
                let members =
                    self.list_entries()?.into_iter().map(|(name, setting)| Ok((name, parse_nested(&setting)?)));
                Template::from_members(members.collect::<Result<Vec<_>>>()?)
            }
            DeValue::Float(number) if number.as_str().contains('n') => return Err(self.error("must be finite")),
            DeValue::Float(_) => build_constant(ValueType::Decimal)?,
            DeValue::Integer(_) => build_constant(ValueType::Integer)?,
            DeValue::Boolean(_) => build_constant(ValueType::Bool)?,
            DeValue::Datetime(_) => build_constant(ValueType::Text)?,
        }))
    }

    /// Like `parse_template`, but rejects a constant.
    pub fn parse_expression(&self, allowed_variables: AllowedVariables) -> Result<Located<Template>> {
        let template = self.parse_template(allowed_variables)?;
        if template.is_constant() {
            return Err(self.error("is constant; write an expression inside {{ ... }}"));
        }
        Ok(template)
    }

    pub fn parse_argv(&self) -> Result<Vec<String>> {
        if self.value.as_array().is_none_or(|elements| elements.is_empty()) {
            return Err(self.error("must be a list, the program first: [\"python3\", \"script.py\"]"));
        }
        self.list_elements().iter().map(Self::parse_string).collect()
    }

    /// The value without whitespace or comments, and with variables unexpanded. The result is stored in ledgers, so its
    /// format must not change.
    fn to_canonical_string(&self) -> String {
        let join = |parts: Vec<String>| parts.join(", ");
        match self.value {
            DeValue::String(text) => format!("\"{text}\""),
            DeValue::Array(_) => {
                format!("[{}]", join(self.list_elements().iter().map(Self::to_canonical_string).collect()))
            }
            DeValue::Table(_) => {
                let entries = self.list_entries().into_iter().flatten();
                format!(
                    "{{{}}}",
                    join(entries.map(|(name, value)| format!("{name} = {}", value.to_canonical_string())).collect())
                )
            }
            _ => self.parse_scalar().unwrap_or_default(),
        }
    }

    fn build_type_error(&self, expected: &str) -> Error {
        self.error(format!("must be {expected}, but is of type {}", self.value.type_str()))
    }
}

pub struct Section<'a> {
    pub setting: Setting<'a>,
    entries: Vec<(String, Setting<'a>)>,
}

impl<'a> Section<'a> {
    pub fn get(&self, name: &str) -> Option<&Setting<'a>> {
        self.entries.iter().find(|(entry_name, _)| entry_name == name).map(|(_, setting)| setting)
    }

    pub fn get_required(&self, name: &str, example: &str) -> Result<&Setting<'a>> {
        self.get(name).ok_or_else(|| self.setting.error(format!("`{name}` is missing; add {example}")))
    }

    pub fn parse_optional<T>(&self, name: &str, parse: impl FnOnce(&Setting<'a>) -> Result<T>) -> Result<Option<T>> {
        self.get(name).map(parse).transpose()
    }

    pub fn parse_flag(&self, name: &str) -> Result<bool> {
        Ok(self.parse_optional(name, Setting::parse_bool)?.unwrap_or(false))
    }

    pub fn to_canonical_string(&self, names: &[&str]) -> String {
        let entries =
            names.iter().filter_map(|name| Some(format!("{name} = {}", self.get(name)?.to_canonical_string())));
        entries.collect::<Vec<_>>().join(", ")
    }

    pub fn check_mutually_exclusive(&self, names: &[&str]) -> Result<()> {
        match names.iter().filter_map(|name| self.get(name)).nth(1) {
            Some(second) => Err(second.error(format!("give only one of `{}`", names.join("`, `")))),
            None => Ok(()),
        }
    }
}

/// Accepts `500ms`, `30s`, `15m`, or a number of seconds.
pub fn parse_duration(text: &str) -> Option<Duration> {
    let duration = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => text.to_lowercase().parse::<jiff::SignedDuration>().ok().and_then(|span| span.try_into().ok()),
    };
    duration.filter(|duration| *duration <= MAX_DURATION)
}
