//! A minimal blocking HTTP/1.1 server, with low CPU overhead because benchmarks share cores with it.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::ops::Deref;
use std::sync::Arc;

use rustls::{ServerConnection, StreamOwned};
use serde_json::Value;

use crate::net::{Listener, Port};
use crate::tls::Certificates;

pub struct Request<'a> {
    pub method: &'a str,
    /// The path and query, as sent.
    pub target: &'a str,
    pub body: &'a [u8],
    headers: &'a [httparse::Header<'a>],
}

impl Request<'_> {
    pub fn path(&self) -> &str {
        self.target.split_once('?').map_or(self.target, |(path, _)| path)
    }

    /// A query parameter, decoded.
    pub fn query(&self, name: &str) -> Option<String> {
        find_parameter(self.target.split_once('?')?.1.as_bytes(), name)
    }

    /// A field of a form-encoded body, decoded.
    pub fn form(&self, name: &str) -> Option<String> {
        find_parameter(self.body, name)
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        find_header(self.headers, name)
    }

    pub fn count_headers(&self, name: &str) -> usize {
        self.headers.iter().filter(|header| header.name.eq_ignore_ascii_case(name)).count()
    }

    pub fn text(&self) -> &str {
        str::from_utf8(self.body).expect("the request body is UTF-8")
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(self.body).expect("the request body is JSON")
    }
}

fn find_parameter(encoded: &[u8], name: &str) -> Option<String> {
    url::form_urlencoded::parse(encoded).find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
}

fn find_header<'a>(headers: &[httparse::Header<'a>], name: &str) -> Option<&'a str> {
    str::from_utf8(headers.iter().find(|header| header.name.eq_ignore_ascii_case(name))?.value).ok()
}

/// A handler's response, or a transport fault to simulate.
#[derive(Clone, Debug)]
pub enum Response {
    Complete {
        status: u16,
        headers: String,
        body: Vec<u8>,
    },
    /// Sends nothing until the client disconnects.
    Stall,
    /// Closes the connection without a response.
    Drop,
    /// Writes these bytes verbatim, and closes the connection.
    Raw(Vec<u8>),
}

impl Response {
    /// The `Content-Type` is `application/json` regardless of `body`.
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self::Complete { status, headers: String::new(), body: body.into() }
    }

    pub fn status(status: u16) -> Self {
        Self::new(status, Vec::new())
    }

    pub fn json(status: u16, body: &Value) -> Self {
        Self::new(status, body.to_string())
    }

    pub fn header(mut self, name: &str, value: impl std::fmt::Display) -> Self {
        if let Self::Complete { headers, .. } = &mut self {
            headers.push_str(&format!("{name}: {value}\r\n"));
        }
        self
    }
}

/// Serves on 127.0.0.1 until dropped. Dereferences to a [`Listener`], which can simulate outages.
pub struct Server {
    listener: Listener,
    scheme: &'static str,
}

impl Server {
    pub fn start(handler: impl Fn(&Request) -> Response + Send + Sync + 'static) -> Self {
        Self::start_on(Port::reserve(), handler)
    }

    pub fn start_on(port: Port, handler: impl Fn(&Request) -> Response + Send + Sync + 'static) -> Self {
        let listener = Listener::start(port, move |stream| drop(serve_connection(stream, &handler)));
        Self { listener, scheme: "http" }
    }

    pub fn start_tls(
        certificates: &Certificates,
        handler: impl Fn(&Request) -> Response + Send + Sync + 'static,
    ) -> Self {
        let config = certificates.build_server_config();
        let serve = move |stream: &TcpStream| {
            let session = ServerConnection::new(Arc::clone(&config)).expect("start a TLS session");
            drop(serve_connection(StreamOwned::new(session, stream), &handler));
        };
        Self { listener: Listener::start(Port::reserve(), serve), scheme: "https" }
    }

    /// The origin, without a trailing slash.
    pub fn url(&self) -> String {
        format!("{}://{}", self.scheme, self.listener.address())
    }
}

impl Deref for Server {
    type Target = Listener;

    fn deref(&self) -> &Listener {
        &self.listener
    }
}

/// Handles requests until either side closes the connection.
fn serve_connection(mut stream: impl Read + Write, handler: &impl Fn(&Request) -> Response) -> io::Result<()> {
    let mut input = vec![0; 16 << 10];
    let mut filled_length = 0;
    let mut output = Vec::new();
    loop {
        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut head = httparse::Request::new(&mut headers);
        let required_length = match head.parse(&input[..filled_length]).map_err(io::Error::other)? {
            httparse::Status::Partial => filled_length + 1,
            httparse::Status::Complete(start) => {
                let end =
                    start + find_header(head.headers, "content-length").map_or(0, |length| length.parse().unwrap_or(0));
                if end <= filled_length {
                    let method = head.method.unwrap_or_default();
                    let target = head.path.unwrap_or_default();
                    let response =
                        handler(&Request { method, target, headers: head.headers, body: &input[start..end] });
                    if !write_response(&mut stream, response, &mut output)? {
                        return Ok(());
                    }
                    input.copy_within(end..filled_length, 0);
                    filled_length -= end;
                    continue;
                }
                end
            }
        };
        if input.len() < required_length {
            input.resize(required_length.next_power_of_two(), 0);
        }
        while filled_length < required_length {
            match stream.read(&mut input[filled_length..])? {
                0 => return Ok(()),
                byte_count => filled_length += byte_count,
            }
        }
    }
}

/// Returns whether the connection stays open.
fn write_response(stream: &mut (impl Read + Write), response: Response, output: &mut Vec<u8>) -> io::Result<bool> {
    match response {
        Response::Complete { status, headers, body } => {
            output.clear();
            write!(output, "HTTP/1.1 {status} -\r\nContent-Type: application/json\r\n")?;
            write!(output, "Content-Length: {}\r\n{headers}\r\n", body.len())?;
            output.extend_from_slice(&body);
            stream.write_all(output)?;
            stream.flush().map(|()| true)
        }
        Response::Stall => io::copy(stream, &mut io::sink()).map(|_| false),
        Response::Drop => Ok(false),
        Response::Raw(bytes) => stream.write_all(&bytes).map(|()| false),
    }
}
