//! The settings of an HTTP target.

use std::path::PathBuf;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::percent_decode_str;
use ureq::http::{HeaderName, HeaderValue, Method, Uri};
use url::{Host, Url};

use super::database;
use super::setting::{Located, Section, Setting};
use crate::error::Result;
use crate::expr::{AllowedVariables, Scope, Template, Variable};
use crate::secret;

const RECORD_VARIABLES: AllowedVariables = AllowedVariables {
    allows_row: true,
    variables: &[Variable::Guid, Variable::Source, Variable::Table, Variable::Item],
};
const SINGLE_REQUEST_VARIABLES: AllowedVariables = AllowedVariables {
    allows_row: true,
    variables: &[Variable::Guid, Variable::Source, Variable::Table, Variable::Item, Variable::Items],
};
const BATCH_REQUEST_VARIABLES: AllowedVariables =
    AllowedVariables { allows_row: false, variables: &[Variable::Source, Variable::Table, Variable::Items] };
const RESPONSE_VARIABLES: AllowedVariables =
    AllowedVariables { allows_row: false, variables: &[Variable::Reply, Variable::Status, Variable::Headers] };
const RESULT_VARIABLES: AllowedVariables = AllowedVariables {
    allows_row: false,
    variables: &[Variable::Reply, Variable::Status, Variable::Headers, Variable::Result],
};
const LOOKUP_RESPONSE_VARIABLES: AllowedVariables = AllowedVariables {
    allows_row: true,
    variables: &[
        Variable::Guid,
        Variable::Source,
        Variable::Table,
        Variable::Item,
        Variable::Reply,
        Variable::Result,
        Variable::Status,
        Variable::Headers,
    ],
};

#[derive(Clone)]
pub struct HttpConfig {
    pub request: RequestConfig,
    pub batch_size: usize,
    pub max_request_bytes: usize,
    pub concurrency: Option<usize>,
    pub max_requests_per_second: Option<f64>,
    pub timeout: Duration,
    pub idempotent: bool,
    pub atomic: bool,
    pub ca_certificates: Option<Vec<u8>>,
    pub proxy: Option<ureq::Proxy>,
    pub response: ResponseConfig,
    pub lookup: Option<LookupConfig>,
    pub auth: Option<AuthConfig>,
}

#[derive(Clone)]
pub struct RequestConfig {
    pub method: Method,
    pub url: Located<Template>,
    /// The URL without its secrets, and with `_` for each expression.
    pub address: Url,
    pub headers: Vec<(HeaderName, Located<Template>)>,
    pub body: Option<Located<Template>>,
}

#[derive(Clone, Default)]
pub struct ResponseConfig {
    pub results: Option<Template>,
    pub match_strategy: MatchStrategy,
    pub status: Option<Template>,
    pub outcome: Option<Template>,
    pub remote_id: Option<Template>,
    pub message: Option<Template>,
    pub lists_only_failures: bool,
}

/// How a result is matched to its record.
#[derive(Clone, Default)]
pub enum MatchStrategy {
    #[default]
    Position,
    Index(Template),
    Value {
        result_template: Template,
        record_template: Located<Template>,
    },
}

#[derive(Clone)]
pub struct LookupConfig {
    pub request: RequestConfig,
    pub found: Located<Template>,
    pub remote_id: Option<Located<Template>>,
    pub wait: Duration,
}

#[derive(Clone)]
pub struct AuthConfig {
    pub token_source: TokenSource,
    pub lifetime: Option<Duration>,
    pub header: HeaderName,
    pub prefix: String,
}

#[derive(Clone)]
pub enum TokenSource {
    OAuth { url: Uri, address: Url, authorization: Option<String>, form: String },
    Command { argv: Vec<String>, directory: PathBuf },
}

impl HttpConfig {
    pub(super) fn parse(setting: &Setting<'_>) -> Result<Self> {
        let section = setting.parse_section(&[
            "kind",
            "url",
            "method",
            "headers",
            "batch",
            "body",
            "max_request_bytes",
            "concurrency",
            "max_requests_per_second",
            "timeout",
            "idempotent",
            "atomic",
            "ca_file",
            "reply",
            "lookup",
            "auth",
        ])?;
        let batch_size = section.parse_optional("batch", |batch| batch.parse_count(1..=100_000))?.unwrap_or(1);
        let timeout = section.parse_optional("timeout", Setting::parse_duration)?.unwrap_or(Duration::from_secs(30));
        let mut request = RequestConfig::parse(
            &section,
            Method::POST,
            if batch_size > 1 { BATCH_REQUEST_VARIABLES } else { SINGLE_REQUEST_VARIABLES },
        )?;
        let build_default_body = || {
            section.setting.with_location(Template::from_variable(if batch_size > 1 {
                Variable::Items
            } else {
                Variable::Item
            }))
        };
        let body = request.body.get_or_insert_with(build_default_body);
        if !body.uses_variable(Variable::Items) && !body.uses_variable(Variable::Item) {
            return Err(body
                .location
                .error("would contain no record; put \"{{ items }}\" in it, or \"{{ item }}\" for one"));
        }
        let response =
            section.parse_optional("reply", |reply| ResponseConfig::parse(reply, batch_size))?.unwrap_or_default();
        let atomic = section.parse_flag("atomic")?;
        if let Some(setting) = section.get("batch").filter(|_| batch_size > 1 && response.results.is_none() && !atomic)
        {
            return Err(setting.error(
                "a batch needs `results` under [target.reply], to tell which records were stored, \
                 or `atomic = true` if the API stores all of a request or none",
            ));
        }
        Ok(Self {
            batch_size,
            max_request_bytes: section
                .parse_optional("max_request_bytes", |bytes| bytes.parse_count(1..=1 << 30))?
                .unwrap_or(8 << 20),
            concurrency: section.parse_optional("concurrency", |requests| requests.parse_count(1..=1024))?,
            max_requests_per_second: section.parse_optional("max_requests_per_second", Setting::parse_rate)?,
            timeout,
            idempotent: section.parse_flag("idempotent")?,
            atomic,
            ca_certificates: section.parse_optional("ca_file", database::read_ca_certificates)?,
            proxy: ureq::Proxy::try_from_env(),
            lookup: section.parse_optional("lookup", |lookup| LookupConfig::parse(lookup, &response, timeout))?,
            auth: section.parse_optional("auth", AuthConfig::parse)?,
            request,
            response,
        })
    }

    pub fn uses_guids(&self) -> bool {
        let matches_guid = matches!(&self.response.match_strategy, MatchStrategy::Value { record_template, .. } if record_template.uses_variable(Variable::Guid));
        matches_guid
            || self.request.list_templates().any(|template| template.uses_variable(Variable::Guid))
            || self.lookup.is_some()
    }
}

impl RequestConfig {
    fn parse(section: &Section<'_>, default_method: Method, allowed_variables: AllowedVariables) -> Result<Self> {
        let url = section.get_required("url", "`url = \"https://...\"`")?;
        let template = url.parse_template(allowed_variables)?;
        let parse_method = |method: &Setting<'_>| {
            let names = ["GET", "HEAD", "POST", "PUT", "PATCH"];
            let name = method.parse_choice(&names.map(|name| (name, name)))?;
            name.parse::<Method>().map_err(|error| method.error(error))
        };
        let headers = section.parse_optional("headers", Setting::list_entries)?.unwrap_or_default();
        let request = Self {
            method: section.parse_optional("method", parse_method)?.unwrap_or(default_method),
            address: validate_url(url, &template.to_literal_pattern())?,
            url: template,
            headers: headers
                .iter()
                .map(|(name, value)| parse_header(name, value, allowed_variables))
                .collect::<Result<_>>()?,
            body: section.parse_optional("body", |body| body.as_secret().parse_template(allowed_variables))?,
        };
        match section.get("method") {
            Some(method) if request.body.is_some() && request.method.is_safe() => {
                Err(method.error("cannot have a body; use POST, PUT or PATCH"))
            }
            _ => Ok(request),
        }
    }

    pub fn list_templates(&self) -> impl Iterator<Item = &Located<Template>> {
        self.headers.iter().map(|(_, value)| value).chain([&self.url]).chain(&self.body)
    }
}

/// Validates the URL `text`, registers its secrets, and returns it without them.
fn validate_url(setting: &Setting<'_>, text: &str) -> Result<Url> {
    let build_url_error =
        |message: String| setting.error(format!("{message}; write it as https://HOST/PATH, with no spaces"));
    let mut url = Url::parse(text).map_err(|error| build_url_error(error.to_string()))?;
    if !["http", "https"].contains(&url.scheme()) {
        return Err(build_url_error("does not start with https:// or http://".to_owned()));
    }
    text.parse::<Uri>().map_err(|error| build_url_error(error.to_string()))?;
    let before_expressions = setting
        .as_raw_str()?
        .split_once("{{")
        .and_then(|(start, _)| setting.expand_variables(start, str::to_owned).ok());
    if before_expressions.is_some_and(|start| !start.replacen("://", "", 1).contains(['/', '?'])) {
        return Err(setting.error("an expression cannot choose the host; use expressions only in the path and query"));
    }
    if let Some(password) = url.password() {
        secret::register_secret(&percent_decode_str(password).decode_utf8_lossy());
    }
    let (secret_parameters, public_parameters): (Vec<_>, Vec<_>) =
        url.query_pairs().into_owned().partition(|(name, _)| secret::is_secret_name(name));
    for (_, value) in &secret_parameters {
        secret::register_secret(value);
    }
    // These fail only for a URL without a host.
    let _ = url.set_password(None);
    let _ = url.set_username("");
    url.set_query(None);
    if !public_parameters.is_empty() {
        url.query_pairs_mut().extend_pairs(public_parameters);
    }
    Ok(url)
}

fn parse_header_name(name: &str, setting: &Setting<'_>) -> Result<HeaderName> {
    name.parse().map_err(|_| setting.error("is not a header name; use letters, digits and `-`"))
}

fn parse_header(
    name: &str,
    setting: &Setting<'_>,
    allowed_variables: AllowedVariables,
) -> Result<(HeaderName, Located<Template>)> {
    let value = setting.as_secret().parse_template(allowed_variables)?;
    if value.is_constant() {
        let text = value.evaluate_text(&Scope::default()).map_err(|error| setting.error(error))?.unwrap_or_default();
        HeaderValue::from_bytes(text.as_bytes())
            .map_err(|_| setting.error("contains a line break or other control character; check its variable"))?;
        if secret::is_secret_name(name) || name.eq_ignore_ascii_case("cookie") {
            secret::register_secret(text.split_once(' ').map_or(&*text, |(_scheme, token)| token));
        }
    }
    Ok((parse_header_name(name, setting)?, value))
}

impl ResponseConfig {
    fn parse(setting: &Setting<'_>, batch: usize) -> Result<Self> {
        let section = setting.parse_section(&[
            "results",
            "guid",
            "index",
            "match",
            "status",
            "outcome",
            "remote_id",
            "message",
            "unlisted",
        ])?;
        let parse_result_expression =
            |name| section.parse_optional(name, |setting| Ok(setting.parse_expression(RESULT_VARIABLES)?.value));
        section.check_mutually_exclusive(&["guid", "index", "match"])?;
        let match_strategy = if let Some(result_template) = parse_result_expression("guid")? {
            MatchStrategy::Value {
                result_template,
                record_template: setting.with_location(Template::from_variable(Variable::Guid)),
            }
        } else if let Some(pair) = section.parse_optional("match", |pair| pair.parse_section(&["result", "item"]))? {
            MatchStrategy::Value {
                result_template: pair
                    .get_required("result", "`result = \"{{ result.name }}\"`")?
                    .parse_expression(RESULT_VARIABLES)?
                    .value,
                record_template: pair
                    .get_required("item", "`item = \"{{ item.name }}\"`")?
                    .parse_expression(RECORD_VARIABLES)?,
            }
        } else {
            parse_result_expression("index")?.map_or(MatchStrategy::Position, MatchStrategy::Index)
        };
        let parse_result_template =
            |name| section.parse_optional(name, |setting| Ok(setting.parse_template(RESULT_VARIABLES)?.value));
        let reply = Self {
            results: section
                .parse_optional("results", |results| Ok(results.parse_expression(RESPONSE_VARIABLES)?.value))?,
            match_strategy,
            status: parse_result_template("status")?,
            outcome: parse_result_template("outcome")?,
            remote_id: parse_result_expression("remote_id")?,
            message: parse_result_template("message")?,
            lists_only_failures: section
                .parse_optional("unlisted", |unlisted| unlisted.parse_choice(&[("done", ())]))?
                .is_some(),
        };
        match reply.find_inconsistency(batch) {
            Some(message) => Err(setting.error(message)),
            None => Ok(reply),
        }
    }

    fn find_inconsistency(&self, batch: usize) -> Option<&'static str> {
        let indicates_success = self.status.is_some() || self.outcome.is_some() || self.remote_id.is_some();
        let by_position = matches!(self.match_strategy, MatchStrategy::Position);
        Some(match (&self.results, self.lists_only_failures) {
            (None, true) => "`unlisted` needs `results`, the list of failures",
            (None, false) if batch > 1 && (self.remote_id.is_some() || !by_position) => {
                "a batch needs `results`, the list that has one entry for each record"
            }
            (Some(_), true) if by_position && batch > 1 => "`unlisted` needs `guid`, `index` or `match`",
            (Some(_), true) if self.remote_id.is_some() => {
                "an unlisted record has no `remote_id`; remove one of the two"
            }
            (Some(_), false) if !indicates_success => {
                "cannot distinguish a stored record from a rejected one; add `status` or `outcome`"
            }
            _ => return None,
        })
    }

    pub fn list_templates(&self) -> impl Iterator<Item = &Template> {
        let matching = match &self.match_strategy {
            MatchStrategy::Position => None,
            MatchStrategy::Index(of_result) | MatchStrategy::Value { result_template: of_result, .. } => {
                Some(of_result)
            }
        };
        let others = [&self.results, &self.status, &self.outcome, &self.remote_id, &self.message];
        others.into_iter().flatten().chain(matching)
    }
}

impl LookupConfig {
    fn parse(setting: &Setting<'_>, reply: &ResponseConfig, timeout: Duration) -> Result<Self> {
        let section = setting.parse_section(&["url", "method", "headers", "body", "found", "remote_id", "wait"])?;
        let method = if section.get("body").is_some() { Method::POST } else { Method::GET };
        if reply.remote_id.is_some() {
            section.get_required("remote_id", "it, so that a record found by the lookup gets its id too")?;
        }
        let lookup = Self {
            request: RequestConfig::parse(&section, method, RECORD_VARIABLES)?,
            found: section
                .get_required("found", "`found = \"{{ reply.total > 0 }}\"`")?
                .parse_template(LOOKUP_RESPONSE_VARIABLES)?,
            remote_id: section.parse_optional("remote_id", |id| id.parse_expression(LOOKUP_RESPONSE_VARIABLES))?,
            wait: section.parse_optional("wait", Setting::parse_duration)?.unwrap_or(timeout),
        };
        if !lookup
            .request
            .list_templates()
            .chain([&lookup.found])
            .any(|template| template.uses_variable(Variable::Guid))
        {
            return Err(setting.error(
                "does not use `guid`, so it cannot distinguish this job's record from another one; \
                 put {{ guid }} in its url or body, or compare with it in `found`",
            ));
        }
        Ok(lookup)
    }

    pub fn list_templates(&self) -> impl Iterator<Item = &Located<Template>> {
        self.request.list_templates().chain([&self.found]).chain(&self.remote_id)
    }
}

impl AuthConfig {
    fn parse(setting: &Setting<'_>) -> Result<Self> {
        let section = setting.parse_section(&[
            "token_url",
            "client_id",
            "client_secret",
            "scope",
            "audience",
            "client_auth",
            "command",
            "lifetime",
            "header",
            "prefix",
        ])?;
        section.check_mutually_exclusive(&["token_url", "command"])?;
        let token_source = match section.get("command") {
            Some(command) => {
                TokenSource::Command { argv: command.parse_argv()?, directory: setting.file.get_directory().to_owned() }
            }
            None => parse_oauth(&section)?,
        };
        let header = section.parse_optional("header", |header| parse_header_name(&header.parse_string()?, header))?;
        Ok(Self {
            token_source,
            lifetime: section.parse_optional("lifetime", Setting::parse_duration)?,
            header: header.unwrap_or(ureq::http::header::AUTHORIZATION),
            prefix: section.parse_optional("prefix", Setting::parse_string)?.unwrap_or_else(|| "Bearer ".to_owned()),
        })
    }
}

fn parse_oauth(section: &Section<'_>) -> Result<TokenSource> {
    let url = section.get_required("token_url", "it with `client_id` and `client_secret`, or give a `command`")?;
    let id = section.get_required("client_id", "`client_id = \"...\"`")?.parse_string()?;
    let client_secret =
        section.get_required("client_secret", "`client_secret = \"${CLIENT_SECRET}\"`")?.parse_string()?;
    secret::register_secret(&client_secret);

    let mut form = url::form_urlencoded::Serializer::new(String::new());
    form.append_pair("grant_type", "client_credentials");
    for name in ["scope", "audience"] {
        if let Some(value) = section.parse_optional(name, Setting::parse_string)? {
            form.append_pair(name, &value);
        }
    }
    let in_body =
        section.parse_optional("client_auth", |method| method.parse_choice(&[("basic", false), ("body", true)]))?;
    let authorization = if in_body == Some(true) {
        form.extend_pairs([("client_id", id), ("client_secret", client_secret)]);
        None
    } else {
        // RFC 6749 requires form-encoding the id and the secret before joining them.
        let encode = |text: &str| url::form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>();
        let credentials = BASE64_STANDARD.encode(format!("{}:{}", encode(&id), encode(&client_secret)));
        secret::register_secret(&credentials);
        Some(format!("Basic {credentials}"))
    };
    let address = validate_url(url, &url.parse_string()?)?;
    let url = url.parse_string()?.parse().map_err(|error| url.error(error))?;
    Ok(TokenSource::OAuth { url, address, authorization, form: form.finish() })
}

pub fn is_loopback(address: &Url) -> bool {
    match address.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    }
}
