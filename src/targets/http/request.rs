//! Builds HTTP requests from the job file's templates.

use ureq::http::{self, HeaderMap, HeaderName, HeaderValue, Method, Uri, header};

use crate::config::http::RequestConfig;
use crate::error::Result;
use crate::expr::{ColumnResolver, Scope, Template, Variable};

/// Each of hundreds of sessions keeps its buffers between requests.
const MAX_IDLE_BUFFER_BYTES: usize = 64 << 10;

/// A request's templates, bound to one source table's columns. Constant parts are evaluated once.
pub struct RequestTemplate {
    method: Method,
    url: Template,
    constant_url: Option<Uri>,
    constant_headers: HeaderMap,
    variable_headers: Vec<(HeaderName, Template)>,
    body: Option<Template>,
}

impl RequestTemplate {
    /// A header in `config` replaces the one of the same name in `inherited_headers`.
    pub fn new(
        config: &RequestConfig,
        inherited_headers: HeaderMap,
        resolve_column: &mut ColumnResolver<'_>,
    ) -> Result<Self> {
        let url = config.url.bind_columns(resolve_column)?;
        let constant_url = if url.is_constant() {
            Some(render_uri(&url, &Scope::default()).map_err(|error| config.url.location.error(error))?)
        } else {
            None
        };
        let body = config.body.as_ref().map(|body| body.bind_columns(resolve_column)).transpose()?;
        let mut constant_headers = inherited_headers;
        let mut variable_headers = Vec::new();
        for (name, template) in &config.headers {
            if !template.is_constant() {
                variable_headers.push((name.clone(), template.bind_columns(resolve_column)?));
            } else if let Some(value) =
                render_header_value(template, &Scope::default()).map_err(|error| template.location.error(error))?
            {
                constant_headers.insert(name.clone(), value);
            }
        }
        if body.is_some() {
            constant_headers.entry(header::CONTENT_TYPE).or_insert(HeaderValue::from_static("application/json"));
        } else {
            constant_headers.remove(header::CONTENT_TYPE);
        }
        Ok(Self { method: config.method.clone(), url, constant_url, constant_headers, variable_headers, body })
    }

    pub fn constant_headers(&self) -> &HeaderMap {
        &self.constant_headers
    }

    /// If true, the URL may identify a record, and a 404 then refers to that record.
    pub fn has_variable_url(&self) -> bool {
        self.constant_url.is_none()
    }

    /// If false, the caller need not build `items`, which is another copy of each record.
    pub fn uses_items(&self) -> bool {
        self.iter_templates().any(|template| template.uses_variable(Variable::Items))
    }

    /// Excludes the constant headers.
    pub fn iter_templates(&self) -> impl Iterator<Item = &Template> {
        let headers = self.variable_headers.iter().map(|(_, template)| template);
        headers.chain(&self.body).chain([&self.url])
    }

    pub fn build_request<'b>(
        &self,
        scope: &Scope<'_>,
        body_buffer: &'b mut Vec<u8>,
    ) -> Result<http::Request<Option<&'b [u8]>>, String> {
        body_buffer.clear();
        if let Some(template) = &self.body {
            template.write_json(scope, false, body_buffer)?;
        }
        let mut request = http::Request::new(self.body.is_some().then_some(body_buffer.as_slice()));
        *request.method_mut() = self.method.clone();
        *request.uri_mut() = match &self.constant_url {
            Some(uri) => uri.clone(),
            None => render_uri(&self.url, scope)?,
        };
        *request.headers_mut() = self.constant_headers.clone();
        for (name, template) in &self.variable_headers {
            let value = render_header_value(template, scope).map_err(|error| format!("the header {name}: {error}"))?;
            if let Some(value) = value {
                request.headers_mut().insert(name.clone(), value);
            }
        }
        Ok(request)
    }
}

/// Clears `buffer` and reserves `record_bytes` plus an envelope, so that the last bytes do not double its capacity.
pub fn reset_buffer(buffer: &mut Vec<u8>, record_bytes: usize) {
    const ENVELOPE_BYTES: usize = 1 << 10;
    buffer.clear();
    buffer.reserve_exact(record_bytes + ENVELOPE_BYTES);
}

pub fn release_large_buffer(buffer: &mut Vec<u8>) {
    if buffer.capacity() > MAX_IDLE_BUFFER_BYTES {
        *buffer = Vec::new();
    }
}

fn render_uri(template: &Template, scope: &Scope<'_>) -> Result<Uri, String> {
    template.render_url(scope)?.parse().map_err(|error| format!("the URL is not valid: {error}"))
}

/// Returns `None` for NULL, which omits the header. `HeaderValue` accepts non-ASCII text only as bytes.
fn render_header_value(template: &Template, scope: &Scope<'_>) -> Result<Option<HeaderValue>, String> {
    let value = template.evaluate_text(scope)?.map(|text| HeaderValue::try_from(text.into_bytes())).transpose();
    value.map_err(|_| "the value contains a line break or other control character".to_owned())
}
