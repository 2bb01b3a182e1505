//! The settings of a MySQL connection, shared by `[source]`, `[target]` and `[association]`.

use std::time::Duration;

use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use url::{Host, Url};

use super::setting::{Section, Setting};
use crate::error::Result;
use crate::mysql::{Endpoint, Tls};
use crate::secret;

pub const SETTINGS: &[&str] = &["url", "tls", "ca_file", "tls_hostname", "timeout"];

const URL_FORMAT: &str = "mysql://USER:PASSWORD@HOST:PORT/DATABASE";

#[derive(Clone)]
pub struct DatabaseConfig {
    /// The key in `urls`, or empty if the section has a single `url`.
    pub name: String,
    pub endpoint: Endpoint,
}

pub fn parse_all(section: &Section<'_>, role: &str) -> Result<Vec<DatabaseConfig>> {
    section.check_mutually_exclusive(&["url", "urls"])?;
    let Some(urls) = section.get("urls") else {
        let url = section.get_required("url", &format!("`url = \"{URL_FORMAT}\"`"))?;
        return Ok(vec![DatabaseConfig { name: String::new(), endpoint: parse(url, section, role)? }]);
    };
    let mut databases: Vec<DatabaseConfig> = Vec::new();
    for (name, url) in urls.list_entries()? {
        if name.is_empty() || name.len() > 64 || name.contains(['/', '%']) {
            return Err(url.error("a name has 1 to 64 characters, and no `/` or `%`"));
        }
        let endpoint = parse(&url, section, &format!("{role} `{name}`"))?;
        if let Some(duplicate) = databases.iter().find(|other| other.endpoint.address() == endpoint.address()) {
            return Err(url.error(format!("is the same database as `{}`; list each once", duplicate.name)));
        }
        databases.push(DatabaseConfig { name, endpoint });
    }
    if databases.is_empty() { Err(urls.error("is empty; add `name = \"mysql://...\"`")) } else { Ok(databases) }
}

pub fn parse(url: &Setting<'_>, section: &Section<'_>, role: &str) -> Result<Endpoint> {
    let build_url_error = |message: &str| url.error(format!("{message}; write it as {URL_FORMAT}"));
    let text = expand_url(url).map_err(|error| url.error(error))?;
    let rest = text
        .trim()
        .split_once("://")
        .filter(|(scheme, _)| ["mysql", "mariadb"].contains(&scheme.to_lowercase().as_str()))
        .ok_or_else(|| build_url_error("does not start with mysql://"))?
        .1;
    // Splits at the last `@`, so that a password may contain any character.
    let (user_info, location) = rest.rsplit_once('@').ok_or_else(|| build_url_error("has no user"))?;
    let (user, password) = user_info.split_once(':').unwrap_or((user_info, ""));
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    secret::register_secret(&decode(password));

    let location = Url::parse(&format!("mysql://{location}")).map_err(|error| build_url_error(&error.to_string()))?;
    let database = decode(location.path().trim_matches('/'));
    if database.is_empty() {
        return Err(build_url_error("has no database name"));
    }
    let mut socket = None;
    for (name, value) in location.query_pairs() {
        if name != "socket" {
            return Err(url.error("accepts only the parameter `socket`; for TLS, set `tls` or `ca_file` next to it"));
        }
        socket = Some(value.into_owned());
    }
    Ok(Endpoint {
        role: role.to_owned(),
        host: match location.host().ok_or_else(|| build_url_error("has no host"))? {
            Host::Ipv6(address) => address.to_string(),
            host => host.to_string().to_lowercase(),
        },
        port: location.port().unwrap_or(3306),
        socket,
        user: decode(user),
        password: decode(password),
        database,
        tls: parse_tls(section)?,
        timeout: section.parse_optional("timeout", Setting::parse_duration)?.unwrap_or(Duration::from_secs(600)),
    })
}

/// Percent-encodes variables within the password, so that their values are taken literally, including `%`.
fn expand_url(url: &Setting<'_>) -> Result<String, String> {
    let raw_url = url.as_raw_str().map_err(|_| "must be a string in quotes")?;
    let Some((user_info, location)) = raw_url.rsplit_once('@') else {
        return url.expand_variables(raw_url, str::to_owned);
    };
    let password_offset =
        user_info.find("://").and_then(|scheme| Some(scheme + 3 + user_info[scheme + 3..].find(':')?));
    let (user, password) = user_info.split_at(password_offset.unwrap_or(user_info.len()));
    let password = url.expand_variables(password, |value| utf8_percent_encode(value, NON_ALPHANUMERIC).to_string())?;
    Ok(format!(
        "{}{password}@{}",
        url.expand_variables(user, str::to_owned)?,
        url.expand_variables(location, str::to_owned)?
    ))
}

fn parse_tls(section: &Section<'_>) -> Result<Option<Tls>> {
    let tls = Tls {
        ca_certificates: section.parse_optional("ca_file", read_ca_certificates)?,
        hostname: section.parse_optional("tls_hostname", Setting::parse_string)?,
    };
    Ok((section.parse_flag("tls")? || tls.ca_certificates.is_some() || tls.hostname.is_some()).then_some(tls))
}

pub fn read_ca_certificates(ca_file: &Setting<'_>) -> Result<Vec<u8>> {
    let pem = ca_file.read_file()?;
    match ureq::tls::Certificate::from_pem(&pem) {
        Ok(_) => Ok(pem),
        Err(_) => Err(ca_file.error("the file contains no certificate; it must be PEM, with a BEGIN CERTIFICATE line")),
    }
}
