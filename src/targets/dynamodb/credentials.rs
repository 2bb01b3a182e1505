//! Loads and renews AWS credentials as the AWS CLI does, and signs requests. Only this module depends on reqsign.

mod blocking_io;
mod provider;

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use blocking_io::{BlockingIo, poll_once};
use parking_lot::Mutex;
use provider::Provider;
use reqsign_aws_v4::{Credential, PayloadChecksumMode, PayloadHash, PercentEncodingMode, RequestSigner};
use reqsign_core::{Context, SignRequest, StaticEnv};
use ureq::http::request;

use crate::config::dynamodb::DynamoDbConfig;
use crate::error::{Result, fatal, outage};
use crate::http_client::ConnectionConfig;
use crate::secret;
use crate::subprocess::credential_command::LastFailure;

const MIN_RENEWAL_INTERVAL: Duration = Duration::from_millis(500);

pub struct Signer {
    context: Context,
    io: BlockingIo,
    /// Fixed after its first success, since another provider could return the credentials of another identity.
    provider: OnceLock<Provider>,
    request_signer: RequestSigner,
    cache: Mutex<Option<CachedCredentials>>,
    last_failure: Mutex<LastFailure>,
}

#[derive(Clone)]
pub struct Credentials {
    /// Its own expiry time is removed, since reqsign refuses to sign shortly before it. DynamoDB checks the expiry.
    credential: Arc<Credential>,
    expires_at: Option<SystemTime>,
    _registrations: Arc<[secret::Registration]>,
}

struct CachedCredentials {
    credentials: Credentials,
    renew_at: Option<Instant>,
}

impl Signer {
    pub fn new(config: &DynamoDbConfig, connection_config: &ConnectionConfig) -> Self {
        let mut environment = config.variables.clone();
        environment.entry("AWS_REGION".to_owned()).or_insert_with(|| config.region.clone());
        if let Some(profile) = &config.profile {
            environment.retain(|name, _| !provider::is_overridden_by_profile(name));
            environment.insert("AWS_PROFILE".to_owned(), profile.clone());
        }
        let io = BlockingIo::new(connection_config.clone(), config.sts_endpoint.clone());
        let context = Context::new()
            .with_crypto(reqsign_crypto_rustcrypto::RustCryptoProvider::new())
            .with_env(StaticEnv { home_dir: environment.get("HOME").map(Into::into), envs: environment })
            .with_file_read(io.clone())
            .with_http_send(io.clone())
            .with_sleep(io.clone())
            .with_command_execute(io.clone());
        let request_signer = RequestSigner::new("dynamodb", &config.region)
            .with_payload_checksum_mode(PayloadChecksumMode::NoHeader)
            .with_percent_encoding_mode(PercentEncodingMode::Double);
        Self {
            context,
            io,
            provider: OnceLock::new(),
            request_signer,
            cache: Mutex::default(),
            last_failure: Mutex::default(),
        }
    }

    /// Returns the credentials that were used.
    pub fn sign_request(&self, parts: &mut request::Parts, body: &[u8]) -> Result<Credentials> {
        let credentials = self.get_credentials()?;
        self.add_signature(parts, body, &credentials.credential)
            .map_err(|error| fatal!("cannot sign a request: {error}; check the AWS credentials"))?;
        Ok(credentials)
    }

    fn add_signature(
        &self,
        parts: &mut request::Parts,
        body: &[u8],
        credential: &Credential,
    ) -> reqsign_core::Result<()> {
        let body_hash = reqsign_core::hash::hex_sha256(self.context.crypto_provider()?, body)?;
        parts.extensions.insert(PayloadHash::new(body_hash)?);
        poll_once(self.request_signer.sign_request(&self.context, parts, Some(credential), None))
    }

    /// Fetches new credentials unless another thread already has. Returns whether they differ from `expired`.
    pub fn replace_expired(&self, expired: &Credentials) -> Result<bool> {
        let requested_at = Instant::now();
        let mut cache = self.cache.lock();
        let is_different = |cached: &CachedCredentials| {
            let credential = &cached.credentials.credential;
            credential.access_key_id != expired.credential.access_key_id
                || credential.session_token != expired.credential.session_token
        };
        if cache.as_ref().is_some_and(is_different) {
            return Ok(true);
        }
        let cached = cache.insert(CachedCredentials::new(self.fetch_credentials(requested_at)?));
        Ok(is_different(cached))
    }

    /// One thread renews the credentials while the others wait for the lock.
    fn get_credentials(&self) -> Result<Credentials> {
        let requested_at = Instant::now();
        let mut cache = self.cache.lock();
        let credentials = match &*cache {
            Some(cached) if cached.renew_at.is_none_or(|renew_at| requested_at < renew_at) => {
                return Ok(cached.credentials.clone());
            }
            Some(cached) => match self.fetch_credentials(requested_at) {
                Err(error) if error.is_outage() && !cached.credentials.is_expired() => cached.credentials.clone(),
                result => result?,
            },
            None => self.fetch_credentials(requested_at)?,
        };
        *cache = Some(CachedCredentials::new(credentials.clone()));
        Ok(credentials)
    }

    fn fetch_credentials(&self, requested_at: Instant) -> Result<Credentials> {
        self.last_failure.lock().fetch_unless_failed(requested_at, || match self.provider.get() {
            Some(provider) => self.fetch_from_provider(provider).map_err(|error| {
                error.with_context("cannot renew the AWS credentials").with_hint("; fix the cause and run again")
            }),
            None => self.fetch_initial_credentials().map_err(|error| {
                fatal!(
                    "no AWS credentials: {error}. Fix the cause, set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or \
                     set `profile`. The instance's role is used only if AWS_PROFILE is unset, no other provider is \
                     configured, and the `endpoint` is within AWS"
                )
            }),
        })
    }

    fn fetch_initial_credentials(&self) -> Result<Credentials> {
        let provider = poll_once(Provider::from_context(&self.context)).map_err(|error| fatal!("{error}"));
        // reqsign treats an unreadable file as empty.
        if let Some(error) = self.io.take_last_error() {
            return Err(error);
        }
        let provider = provider?;
        let credentials = self.fetch_from_provider(&provider)?;
        log::debug!("the AWS credentials come from {provider}");
        self.provider.get_or_init(|| provider);
        Ok(credentials)
    }

    /// The error is an outage only if a credential service was unreachable or overloaded.
    fn fetch_from_provider(&self, provider: &Provider) -> Result<Credentials> {
        let result = poll_once(provider.fetch_credential(&self.context));
        let mut credential = match (result, self.io.take_last_error()) {
            (Ok(Some(credential)), _) => credential,
            (_, Some(error)) => return Err(error.with_context(provider)),
            (Ok(None), None) => return Err(fatal!("{provider} returned no credentials")),
            (Err(error), None) if error.is_retryable() => return Err(outage!("{provider}: {error}")),
            (Err(error), None) => return Err(fatal!("{provider}: {error}")),
        };
        let expires_at = credential.expires_in.take().map(|expiry| expiry.as_system_time());
        let secrets = credential.session_token.iter().chain([&credential.secret_access_key]);
        let registrations = secrets.map(|text| secret::register_renewable_secret(text)).collect();
        Ok(Credentials { credential: Arc::new(credential), expires_at, _registrations: registrations })
    }
}

impl Credentials {
    fn get_remaining_lifetime(&self) -> Option<Duration> {
        Some(self.expires_at?.duration_since(SystemTime::now()).unwrap_or_default())
    }

    fn is_expired(&self) -> bool {
        self.get_remaining_lifetime() == Some(Duration::ZERO)
    }
}

impl CachedCredentials {
    /// Schedules the renewal after half of the remaining lifetime, which allows for clock skew and retries.
    fn new(credentials: Credentials) -> Self {
        let renewal_delay =
            credentials.get_remaining_lifetime().map(|lifetime| (lifetime / 2).max(MIN_RENEWAL_INTERVAL));
        Self { renew_at: renewal_delay.and_then(|delay| Instant::now().checked_add(delay)), credentials }
    }
}
