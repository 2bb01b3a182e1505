//! Lists the fields of a table's records, before their templates are bound to source columns.

use crate::config::{self, Located};
use crate::error::Result;
use crate::expr::Template;
use crate::mysql::Column;
use crate::mysql::schema::Schema;

pub struct Field {
    pub name: String,
    pub template: Located<Template>,
    /// The source column that the field copies or replaces.
    pub origin: Option<Column>,
}

/// Returns the entries of `fields` if it is set, and otherwise every column as modified by `drop`, `rename` and `set`.
pub fn list_fields(table_config: &config::TableConfig, schema: &Schema) -> Result<Vec<Field>> {
    let find_origin =
        |name: &str, template: &Template| schema.find_column(template.as_column_name().unwrap_or(name)).ok().cloned();
    if let Some(fields) = &table_config.fields {
        let field = |(name, template): &(String, Located<Template>)| Field {
            name: name.clone(),
            origin: find_origin(name, template),
            template: template.clone(),
        };
        return Ok(fields.iter().map(field).collect());
    }
    let copy_column = |column: &Column| Field {
        name: column.name.clone(),
        template: Located { value: Template::from_column(&column.name), location: table_config.location.clone() },
        origin: Some(column.clone()),
    };
    let mut fields: Vec<Field> = schema.columns.iter().map(copy_column).collect();
    for name in &table_config.drop {
        let dropped = schema.find_column(name).map_err(|error| name.location.error(error))?;
        fields.retain(|field| field.name != dropped.name);
    }
    for (old_name, new_name) in &table_config.rename {
        let renamed = schema.find_column(old_name).map_err(|error| new_name.location.error(error))?;
        let field = fields.iter_mut().find(|field| field.origin.as_ref() == Some(renamed));
        let field = field.ok_or_else(|| new_name.location.error("is also in `drop`; keep one of the two"))?;
        field.name.clone_from(new_name);
    }
    let is_named = |field: &Field, name: &str| field.name.to_lowercase() == name.to_lowercase();
    for (name, template) in &table_config.set {
        let renaming = table_config.rename.iter().find(|(old_name, _)| old_name.eq_ignore_ascii_case(name));
        match (fields.iter_mut().find(|field| is_named(field, name)), renaming) {
            (Some(field), _) => field.template = template.clone(),
            (None, Some((_, new_name))) => {
                return Err(template.location.error(format!("is renamed; set it as `{}`", **new_name)));
            }
            (None, None) => fields.push(Field { name: name.clone(), template: template.clone(), origin: None }),
        }
    }
    match table_config
        .rename
        .iter()
        .find(|(_, new_name)| fields.iter().filter(|field| is_named(field, new_name)).count() > 1)
    {
        Some((_, new_name)) => Err(new_name
            .location
            .error(format!("there is a column `{}` already; rename or drop that one too", **new_name))),
        None if fields.is_empty() => Err(table_config.location.error("drops every column; keep one")),
        None => Ok(fields),
    }
}
