//! `init`: generates a job file from the source's schema. The file contains no password, and runs unchanged once its
//! environment variables are set.

mod escape;
mod table;
mod target_kind;

use escape::{escape_variables, quote_string};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
pub use target_kind::TargetKind;
use uuid::Uuid;
use wildmatch::WildMatch;

use crate::config::{Environment, SourceOptions};
use crate::error::{Result, suggest_name, usage};
use crate::mysql::schema::{self, Schema, TableInfo};
use crate::mysql::{Connection, Endpoint};

pub fn generate_job_file(
    source: &SourceOptions,
    tables: &[String],
    kind: TargetKind,
    environment: &Environment<'_>,
) -> Result<String> {
    let endpoint = source.build_endpoint(environment)?;
    let mut connection = Connection::read_only(&endpoint);
    let mut sections = vec![format_source_section(source, &endpoint), kind.get_template().to_owned()];
    for table_info in select_tables(schema::list_tables(&mut connection, None)?, tables, &endpoint)? {
        sections.push(table::format_table_section(&Schema::describe(&mut connection, table_info)?, kind));
    }
    let body = sections.join("\n");
    Ok(format!("{}\n{body}", format_header(&body, kind)))
}

fn select_tables(table_infos: Vec<TableInfo>, patterns: &[String], endpoint: &Endpoint) -> Result<Vec<TableInfo>> {
    let is_match = |name: &String, table_info: &TableInfo| {
        *name == table_info.name || (!table_info.is_view && WildMatch::new(name).matches(&table_info.name))
    };
    if let Some(name) = patterns.iter().find(|name| !table_infos.iter().any(|table_info| is_match(name, table_info))) {
        let hint = suggest_name(name, table_infos.iter().map(|table_info| table_info.name.as_str()));
        return Err(usage!("the source at {} has no table `{name}`{hint}", endpoint.address()));
    }
    Ok(table_infos.into_iter().filter(|table_info| patterns.iter().any(|name| is_match(name, table_info))).collect())
}

fn format_header(body: &str, kind: TargetKind) -> String {
    let mut variables = Vec::new();
    if kind.is_external_service() {
        variables.push("GUID_NAMESPACE");
    }
    for line in body.lines().filter(|line| !line.starts_with('#') && !line.contains("$${")) {
        variables.extend(line.split("${").skip(1).filter_map(|rest| Some(rest.split_once('}')?.0)));
    }
    let export_comment =
        if variables.is_empty() { String::new() } else { format!("# Export {}.\n", variables.join(", ")) };
    let namespace_section = format!(
        "\n# Every GUID derives from the namespace, so it is a secret and must never change.\n\
         # This one is newly generated. Move the next line to your secret store:\n\
         #   export GUID_NAMESPACE={}\n\
         {}guid_namespace = \"${{GUID_NAMESPACE}}\"\n",
        Uuid::new_v4(),
        if kind.is_external_service() { "" } else { "# It is needed only if the job uses `guid`.\n# " }
    );
    format!(
        "{export_comment}# Check this file with `rowferry plan FILE`, try it with `rowferry run FILE --limit 1000`,\n\
         # and finish with `rowferry run FILE`.\n{namespace_section}"
    )
}

fn format_source_section(source: &SourceOptions, endpoint: &Endpoint) -> String {
    let mut lines =
        vec!["[source]".to_owned(), format!("url = {}", quote_string(&replace_password(&source.url, endpoint)))];
    if source.tls {
        lines.push("tls = true".to_owned());
    }
    if let Some(path) = &source.ca_file {
        lines.push(format!("ca_file = {}", quote_string(&escape_variables(path))));
    }
    lines.push(include_str!("source.toml").to_owned());
    lines.join("\n")
}

/// Replaces a literal password in `url` with `${DB_PASSWORD}`. Other variables stay unexpanded.
fn replace_password(url: &str, endpoint: &Endpoint) -> String {
    const USER_ENCODE_SET: &AsciiSet = &CONTROLS.add(b':').add(b'@').add(b'%').add(b'$');
    let is_variable =
        |text: &str| text.strip_prefix("${").and_then(|rest| rest.find('}')).is_some_and(|end| end + 3 == text.len());
    match url.trim().rsplit_once('@') {
        Some((credentials, location))
            if !endpoint.password.is_empty() && !credentials.splitn(3, ':').skip(2).any(is_variable) =>
        {
            format!("mysql://{}:${{DB_PASSWORD}}@{location}", utf8_percent_encode(&endpoint.user, USER_ENCODE_SET))
        }
        _ => url.trim().to_owned(),
    }
}
