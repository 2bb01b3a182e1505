//! Bearer tokens that expire, and the OAuth2 endpoint that issues them.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use crate::http::{Request, Response};

pub const CLIENT_ID: &str = "ferry-client";
pub const CLIENT_SECRET: &str = "client-secret-8e2d5b";

#[derive(Default)]
pub(super) struct Tokens {
    expires_at: HashMap<String, Instant>,
    issued_count: usize,
}

impl Tokens {
    pub fn issue(&mut self, request: &Request, lifetime: Duration) -> Response {
        let has_field = |name, value| request.form(name).as_deref() == Some(value);
        let basic = format!("Basic {}", BASE64_STANDARD.encode(format!("{CLIENT_ID}:{CLIENT_SECRET}")));
        let is_known_client = request.header("authorization") == Some(&basic)
            || has_field("client_id", CLIENT_ID) && has_field("client_secret", CLIENT_SECRET);
        if !is_known_client || !has_field("grant_type", "client_credentials") {
            return Response::json(401, &json!({"error": "invalid_client"}));
        }
        self.issued_count += 1;
        let token = format!("issued-token-{:04}", self.issued_count);
        self.grant(&token, lifetime);
        Response::json(200, &json!({"access_token": token, "token_type": "Bearer", "expires_in": lifetime.as_secs()}))
    }

    pub fn grant(&mut self, token: &str, lifetime: Duration) {
        self.expires_at.insert(format!("Bearer {token}"), Instant::now() + lifetime);
    }

    pub fn revoke(&mut self) {
        self.expires_at.clear();
    }

    pub fn is_authorized(&self, request: &Request) -> bool {
        let expires_at = request.header("authorization").and_then(|header| self.expires_at.get(header));
        expires_at.is_some_and(|&expires_at| Instant::now() < expires_at)
    }
}
