//! Generates one `[[table]]` section. Names come from the database, so each is escaped for its TOML or template
//! context.

use super::escape::{escape_variables, quote_string};
use super::target_kind::TargetKind;
use crate::mysql::Column;
use crate::mysql::schema::Schema;
use crate::report::format_quantity;
use crate::secret;

pub fn format_table_section(schema: &Schema, kind: TargetKind) -> String {
    let name = &schema.table_info.name;
    let key = schema.list_unique_keys().next();
    let size = if schema.table_info.is_view {
        "a view".to_owned()
    } else {
        format!("about {}", format_quantity(schema.table_info.estimated_rows, "row"))
    };
    let key_line = match (&key, kind) {
        (Some(key), _) => format!("# key = {} # the default", format_column_list(key.iter().copied())),
        (None, TargetKind::Mysql) => {
            "# key = [\"...\"] # the table has no key, so an interrupted copy restarts".to_owned()
        }
        (None, _) => "key = [] # the table has no unique NOT NULL key: name the columns that identify a row".to_owned(),
    };
    let where_example = if schema.find_column("deleted_at").is_ok() { "deleted_at IS NULL" } else { "TRUE" };
    let mut lines = vec![
        "[[table]]".to_owned(),
        format!("name = {} # {size}", quote_string(&escape_variables(name))),
        key_line,
        format!("# where = \"{where_example}\" # an SQL condition that selects the rows"),
    ];
    lines.extend(match kind {
        TargetKind::Http | TargetKind::Command => format_external_settings(schema),
        TargetKind::Mysql => format_mysql_settings(schema),
        TargetKind::Dynamodb => format_dynamodb_settings(schema),
    });
    lines.join("\n") + "\n"
}

fn format_external_settings(schema: &Schema) -> Vec<String> {
    let association = quote_string(&escape_variables(&format!("{:.59}_guid", schema.table_info.name)));
    let mut names = std::iter::successors(Some("guid".to_owned()), |name| Some(format!("new_{name}")));
    let guid_field = names.find(|name| schema.find_column(name).is_err()).unwrap_or_default();
    let mut lines = vec![
        format!("association = {association} # created in the source; stores each record's key and GUID"),
        "# omit_null = true".to_owned(),
        "\n# Only the columns listed here are sent to the target.\n[table.fields]".to_owned(),
        format!("{guid_field} = \"{{{{ guid }}}}\""),
    ];
    for column in &schema.columns {
        if secret::is_secret_name(&column.name) {
            lines.push(format!("# {}; looks like a secret", format_field(column)));
        } else {
            lines.push(format_field(column));
        }
    }
    lines
}

fn format_mysql_settings(schema: &Schema) -> Vec<String> {
    let Some(column) = schema.columns.last() else { return Vec::new() };
    let name = format_toml_key(&column.name);
    let table = quote_string(&escape_variables(&schema.table_info.name));
    let mut lines = vec![
        format!("# to = {table} # created if absent; use an expression to shard the rows across tables"),
        format!("# rename = {{ {name} = \"new_name\" }}"),
        format!("# drop = {}", format_column_list([column])),
        format!("# set = {{ {name} = {} }}", format_column_expression(column)),
        format!("# types = {{ {name} = \"LONGTEXT\" }} # for a table that is created"),
        "# Source columns:".to_owned(),
    ];
    lines.extend(
        schema.columns.iter().map(|column| format!("#   {} {}", format_toml_key(&column.name), describe_type(column))),
    );
    lines
}

fn format_dynamodb_settings(schema: &Schema) -> Vec<String> {
    let mut lines = vec![
        format!("to = {} # must exist", quote_string(&escape_variables(&schema.table_info.name))),
        "# omit_null = true".to_owned(),
        "\n# The item. Name a field after each of the target table's key attributes.\n[table.fields]".to_owned(),
    ];
    lines.extend(schema.columns.iter().map(format_field));
    lines
}

fn format_field(column: &Column) -> String {
    format!("{} = {} # {}", format_toml_key(&column.name), format_column_expression(column), describe_type(column))
}

fn describe_type(column: &Column) -> String {
    let sql_type = column.sql_type.replace(char::is_control, " ").replace("${", "$ {");
    format!("{sql_type:.60}{}", if column.nullable { ", may be NULL" } else { "" })
}

fn format_column_expression(Column { name, .. }: &Column) -> String {
    if is_identifier(name) {
        return format!("\"{{{{ row.{name} }}}}\"");
    }
    quote_string(&format!("{{{{ row['{}'] }}}}", escape_variables(name).replace('\\', "\\\\").replace('\'', "\\'")))
}

fn format_toml_key(name: &str) -> String {
    if is_identifier(name) { name.to_owned() } else { quote_string(name) }
}

fn is_identifier(name: &str) -> bool {
    !name.starts_with(|c: char| c.is_ascii_digit()) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

fn format_column_list<'a>(columns: impl IntoIterator<Item = &'a Column>) -> String {
    let names: Vec<String> = columns.into_iter().map(|column| quote_string(&escape_variables(&column.name))).collect();
    format!("[{}]", names.join(", "))
}
