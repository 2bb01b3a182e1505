//! A target's address in the form that may be stored and shown. Its URL may have a token in the path or the query.

use url::Url;

use super::digest::compute_digest;
use crate::binding::BoundJob;
use crate::secret;

const FINGERPRINT_PREFIX: &str = " (redacted, fingerprint ";

pub struct TargetAddress {
    unredacted: String,
    /// Ends with a fingerprint of `unredacted` if a secret was removed, because only the token may identify the tenant.
    pub redacted: String,
}

impl TargetAddress {
    pub fn new(bound_job: &BoundJob) -> Self {
        let unredacted = bound_job.target.get_address();
        let mut redacted = secret::redact_secrets(&unredacted).into_owned();
        if redacted != unredacted {
            redacted += &format_fingerprint(&unredacted);
        }
        Self { unredacted, redacted }
    }

    /// Whether `stored`, from a ledger or a table comment, is this address. Release 0.1.0 stored addresses unredacted.
    pub fn matches(&self, stored: &str) -> bool {
        stored == self.unredacted || stored.ends_with(&format_fingerprint(&self.unredacted))
    }

    /// A stored address that does not match may contain an old token, which is no longer registered as a secret.
    pub fn redact_stored(&self, stored: &str) -> String {
        let may_hold_secret = self.redacted != self.unredacted && !stored.contains(FINGERPRINT_PREFIX);
        match Url::parse(stored) {
            Ok(url) if may_hold_secret && url.scheme().starts_with("http") => {
                format!("{}/{}{}", url.origin().ascii_serialization(), secret::MASK, format_fingerprint(stored))
            }
            _ => stored.to_owned(),
        }
    }
}

fn format_fingerprint(address: &str) -> String {
    format!("{FINGERPRINT_PREFIX}{})", &compute_digest(address)[..8])
}
