//! Selects exactly one AWS credential provider, based only on the configuration.
//!
//! reqsign's default chain falls back to the next provider when one fails, and finally to the instance's role, which
//! is another identity. Here, the failure of a configured provider is an error.

use std::fmt;

use reqsign_aws_v4::{
    AssumeRoleWithWebIdentityCredentialProvider, Credential, DefaultCredentialProvider, ECSCredentialProvider,
    EnvCredentialProvider, IMDSv2CredentialProvider, ProcessCredentialProvider, ProfileCredentialProvider,
    SSOCredentialProvider, SharedConfig,
};
use reqsign_core::{Context, Error, ProvideCredential, Result};

const KEY_VARIABLES: [&str; 2] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"];
const WEB_IDENTITY_VARIABLES: [&str; 2] = ["AWS_ROLE_ARN", "AWS_WEB_IDENTITY_TOKEN_FILE"];
const CONTAINER_VARIABLES: [&str; 2] = ["AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"];

const KEY_SETTINGS: [&str; 2] = ["aws_access_key_id", "aws_secret_access_key"];
const SSO_SETTINGS: [&str; 5] = ["sso_session", "sso_start_url", "sso_region", "sso_account_id", "sso_role_name"];
/// Each of these indicates that a profile should provide credentials, but is not sufficient by itself.
const INCOMPLETE_SETTINGS: [&str; 6] = [
    "aws_access_key_id",
    "aws_secret_access_key",
    "source_profile",
    "credential_source",
    "web_identity_token_file",
    "login_session",
];

pub enum Provider {
    Environment,
    Role { profile: String, role_arn: String },
    ProfileKeys { profile: String },
    Sso { profile: String },
    WebIdentity,
    Process { profile: String, command: String },
    Container,
    Instance,
}

/// The variables that a job's `profile` overrides.
pub fn is_overridden_by_profile(variable: &str) -> bool {
    KEY_VARIABLES.contains(&variable) || WEB_IDENTITY_VARIABLES.contains(&variable)
}

impl Provider {
    pub async fn from_context(context: &Context) -> Result<Self> {
        let is_set = |variable: &&str| context.env_var(variable).is_some();
        if KEY_VARIABLES.iter().all(is_set) {
            return Ok(Self::Environment);
        }
        let settings = SharedConfig::new().load(context).await?;
        let has_setting = |name: &&str| settings.get(name).is_some();
        let profile = settings.name().to_owned();
        if let Some(role_arn) = settings.get("role_arn") {
            return Ok(Self::Role { profile, role_arn: role_arn.to_owned() });
        }
        if KEY_SETTINGS.iter().all(has_setting) {
            return Ok(Self::ProfileKeys { profile });
        }
        if SSO_SETTINGS.iter().any(has_setting) {
            return Ok(Self::Sso { profile });
        }
        if let Some(command) = settings.get("credential_process") {
            return Ok(Self::Process { profile, command: command.to_owned() });
        }
        if is_set(&"AWS_PROFILE") || INCOMPLETE_SETTINGS.iter().any(has_setting) {
            return Err(Error::config_invalid(format!(
                "the profile `{profile}` does not exist, or lacks complete keys, a `role_arn`, single sign-on \
                 and a `credential_process`"
            )));
        }
        if WEB_IDENTITY_VARIABLES.iter().all(is_set) {
            return Ok(Self::WebIdentity);
        }
        for [first, second] in [KEY_VARIABLES, WEB_IDENTITY_VARIABLES] {
            if is_set(&first) || is_set(&second) {
                return Err(Error::config_invalid(format!("only one of {first} and {second} is set")));
            }
        }
        Ok(if CONTAINER_VARIABLES.iter().any(is_set) { Self::Container } else { Self::Instance })
    }

    pub async fn fetch_credential(&self, context: &Context) -> Result<Option<Credential>> {
        match self {
            Self::Environment => EnvCredentialProvider::new().provide_credential(context).await,
            Self::Role { role_arn, .. } => {
                // reqsign assumes a profile's role only in its default chain, which ends there if `role_arn` is set.
                if SharedConfig::new().load(context).await?.get("role_arn") != Some(role_arn) {
                    return Err(Error::config_invalid("its `role_arn` has changed"));
                }
                DefaultCredentialProvider::builder().no_env().build().provide_credential(context).await
            }
            Self::ProfileKeys { .. } => ProfileCredentialProvider::new().provide_credential(context).await,
            Self::Sso { .. } => SSOCredentialProvider::new().provide_credential(context).await,
            Self::WebIdentity => AssumeRoleWithWebIdentityCredentialProvider::new().provide_credential(context).await,
            Self::Process { command, .. } => {
                ProcessCredentialProvider::new().with_command(command).provide_credential(context).await
            }
            Self::Container => ECSCredentialProvider::new().provide_credential(context).await,
            Self::Instance => IMDSv2CredentialProvider::default().provide_credential(context).await,
        }
    }
}

impl fmt::Display for Provider {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Environment => formatter.write_str("the environment"),
            Self::Role { profile, role_arn } => write!(formatter, "the role {role_arn} of the profile `{profile}`"),
            Self::ProfileKeys { profile } | Self::Process { profile, .. } => {
                write!(formatter, "the profile `{profile}`")
            }
            Self::Sso { profile } => write!(formatter, "the single sign-on of the profile `{profile}`"),
            Self::WebIdentity => formatter.write_str("the web identity in AWS_WEB_IDENTITY_TOKEN_FILE"),
            Self::Container => formatter.write_str("the container's role"),
            Self::Instance => formatter.write_str("the instance's role"),
        }
    }
}
