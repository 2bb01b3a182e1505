//! The settings of a DynamoDB target, and the standard AWS environment variables.

use std::collections::HashMap;
use std::time::Duration;

use url::Url;

use super::http::is_loopback;
use super::setting::{Section, Setting};
use super::{Environment, OnConflict, database};
use crate::error::Result;
use crate::secret;

const METADATA_DISABLED_VARIABLE: &str = "AWS_EC2_METADATA_DISABLED";
const CONTAINER_PATH_VARIABLE: &str = "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI";
const CONTAINER_URL_VARIABLE: &str = "AWS_CONTAINER_CREDENTIALS_FULL_URI";

const SECRET_VARIABLES: &[&str] = &["AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_CONTAINER_AUTHORIZATION_TOKEN"];
const OTHER_VARIABLES: &[&str] = &[
    "HOME",
    "AWS_ACCESS_KEY_ID",
    "AWS_CREDENTIAL_EXPIRATION",
    "AWS_PROFILE",
    "AWS_CONFIG_FILE",
    "AWS_SHARED_CREDENTIALS_FILE",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_ROLE_ARN",
    "AWS_ROLE_SESSION_NAME",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_STS_REGIONAL_ENDPOINTS",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_STS",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
    "AWS_EC2_METADATA_SERVICE_ENDPOINT",
    "AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE",
    METADATA_DISABLED_VARIABLE,
    CONTAINER_PATH_VARIABLE,
    CONTAINER_URL_VARIABLE,
];

/// Does not implement `Debug`, because `variables` contains secrets.
#[derive(Clone)]
pub struct DynamoDbConfig {
    pub region: String,
    pub endpoint: Url,
    /// Overrides the default STS endpoint.
    pub sts_endpoint: Option<Url>,
    pub profile: Option<String>,
    /// The environment variables that the credential providers read.
    pub variables: HashMap<String, String>,
    pub on_conflict: OnConflict,
    pub concurrency: Option<usize>,
    pub max_requests_per_second: Option<f64>,
    pub max_write_units_per_second: Option<f64>,
    pub timeout: Duration,
    pub ca_certificates: Option<Vec<u8>>,
    pub proxy: Option<ureq::Proxy>,
}

impl DynamoDbConfig {
    pub(super) fn parse(setting: &Setting<'_>) -> Result<Self> {
        let section = setting.parse_section(&[
            "kind",
            "region",
            "endpoint",
            "profile",
            "on_conflict",
            "concurrency",
            "max_requests_per_second",
            "max_write_units_per_second",
            "timeout",
            "ca_file",
        ])?;
        let region = parse_setting_or_variable(&section, "region", ["AWS_REGION", "AWS_DEFAULT_REGION"], parse_region)?
            .ok_or_else(|| setting.error("`region` is missing; add `region = \"eu-west-1\"`, or set AWS_REGION"))?;
        let sts_endpoint =
            parse_first_variable(&section, ["AWS_ENDPOINT_URL_STS", "AWS_ENDPOINT_URL"], parse_endpoint)?;
        let endpoint = parse_setting_or_variable(
            &section,
            "endpoint",
            ["AWS_ENDPOINT_URL_DYNAMODB", "AWS_ENDPOINT_URL"],
            parse_endpoint,
        )?;
        Ok(Self {
            variables: collect_aws_variables(
                setting.file.environment,
                endpoint.as_ref().is_some_and(|url| !is_aws_endpoint(url)),
            ),
            endpoint: endpoint
                .map_or_else(|| build_regional_endpoint(&region), Ok)
                .map_err(|message| setting.error(message))?,
            region,
            sts_endpoint,
            profile: section.parse_optional("profile", Setting::parse_string)?,
            on_conflict: OnConflict::parse(&section)?,
            concurrency: section.parse_optional("concurrency", |requests| requests.parse_count(1..=1024))?,
            max_requests_per_second: section.parse_optional("max_requests_per_second", Setting::parse_rate)?,
            max_write_units_per_second: section.parse_optional("max_write_units_per_second", Setting::parse_rate)?,
            timeout: section.parse_optional("timeout", Setting::parse_duration)?.unwrap_or(Duration::from_secs(30)),
            ca_certificates: section.parse_optional("ca_file", database::read_ca_certificates)?,
            proxy: ureq::Proxy::try_from_env(),
        })
    }
}

/// Parses the setting `name` or, if it is absent, the first of `variables` that is set.
fn parse_setting_or_variable<T>(
    section: &Section<'_>,
    name: &str,
    variables: [&str; 2],
    parse: fn(&str) -> Result<T, String>,
) -> Result<Option<T>> {
    match section.get(name) {
        Some(setting) => parse(setting.parse_string()?.trim()).map(Some).map_err(|message| setting.error(message)),
        None => parse_first_variable(section, variables, parse),
    }
}

fn parse_first_variable<T>(
    section: &Section<'_>,
    variables: [&str; 2],
    parse: fn(&str) -> Result<T, String>,
) -> Result<Option<T>> {
    let get_value =
        |variable| Some((variable, (section.setting.file.environment)(variable).filter(|value| !value.is_empty())?));
    let parsed = variables.into_iter().find_map(get_value).map(|(variable, value)| {
        parse(value.trim()).map_err(|message| section.setting.error(format!("the variable {variable} {message}")))
    });
    parsed.transpose()
}

/// The characters are restricted, because the region becomes part of a host name.
fn parse_region(text: &str) -> Result<String, String> {
    if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
        return Err("must be a region code, such as \"eu-west-1\"".to_owned());
    }
    Ok(text.to_lowercase())
}

fn parse_endpoint(text: &str) -> Result<Url, String> {
    let is_plain = |url: &Url| url.username().is_empty() && url.password().is_none() && url.query().is_none();
    let url = Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()) && is_plain(url));
    url.ok_or_else(|| "must be a URL with no user and no query, such as \"http://127.0.0.1:8000\"".to_owned())
}

fn build_regional_endpoint(region: &str) -> Result<Url, String> {
    let domain = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
    parse_endpoint(&format!("https://dynamodb.{region}.{domain}"))
}

/// Includes VPC, FIPS and dual-stack endpoints.
fn is_aws_endpoint(endpoint: &Url) -> bool {
    let is_subdomain_of = |domain: &&str| endpoint.domain().is_some_and(|host| host.ends_with(domain));
    [".amazonaws.com", ".amazonaws.com.cn", ".api.aws"].iter().any(is_subdomain_of)
}

/// With `is_third_party_endpoint`, disables the instance and container metadata services, so that an endpoint outside
/// AWS never receives this host's role credentials.
fn collect_aws_variables(environment: &Environment<'_>, is_third_party_endpoint: bool) -> HashMap<String, String> {
    for value in SECRET_VARIABLES.iter().filter_map(|name| environment(name)) {
        secret::register_secret(&value);
    }
    let names = SECRET_VARIABLES.iter().chain(OTHER_VARIABLES);
    let mut variables: HashMap<_, _> = names.filter_map(|&name| Some((name.to_owned(), environment(name)?))).collect();
    // As in the AWS CLI, an empty variable counts as unset.
    variables.retain(|_, value| !value.is_empty());
    if is_third_party_endpoint {
        let is_local = |url: &str| Url::parse(url).is_ok_and(|url| is_loopback(&url));
        variables.retain(|name, value| {
            name != CONTAINER_PATH_VARIABLE && (name != CONTAINER_URL_VARIABLE || is_local(value))
        });
        variables.insert(METADATA_DISABLED_VARIABLE.to_owned(), "true".to_owned());
    }
    variables
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn third_party_endpoint_disables_the_metadata_services() {
        let environment = |name: &str| match name {
            METADATA_DISABLED_VARIABLE => Some("false".to_owned()),
            CONTAINER_PATH_VARIABLE => Some("/role".to_owned()),
            CONTAINER_URL_VARIABLE => Some("http://agent.invalid/role".to_owned()),
            _ => None,
        };
        assert_eq!(
            collect_aws_variables(&environment, true),
            HashMap::from([(METADATA_DISABLED_VARIABLE.to_owned(), "true".to_owned())])
        );
        assert_eq!(collect_aws_variables(&environment, false).len(), 3);
    }

    #[test]
    fn only_hosts_in_aws_domains_are_aws_endpoints() {
        let hosts = ["vpce-1.dynamodb.eu-west-1.vpce.amazonaws.com", "amazonaws.com.example.invalid", "127.0.0.1:8000"];
        assert_eq!(
            hosts.map(|host| is_aws_endpoint(&parse_endpoint(&format!("https://{host}")).unwrap())),
            [true, false, false]
        );
    }

    #[test]
    fn region_selects_its_endpoint_and_cannot_inject_a_host() {
        let build_url = |text| parse_region(text).and_then(|region| build_regional_endpoint(&region)).map(String::from);
        assert_eq!(build_url("EU-west-1").unwrap(), "https://dynamodb.eu-west-1.amazonaws.com/");
        assert_eq!(build_url("cn-north-1").unwrap(), "https://dynamodb.cn-north-1.amazonaws.com.cn/");
        assert!(build_url("example.invalid/").is_err());
    }
}
