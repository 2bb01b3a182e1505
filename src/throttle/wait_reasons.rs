//! Records why components are paused, for progress reports. Reasons are redacted before they are stored.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::secret;

/// The reason why each blocked component is waiting, by component name.
#[derive(Clone, Default)]
pub struct WaitReasons(Arc<Mutex<BTreeMap<String, String>>>);

impl WaitReasons {
    pub fn list_reasons(&self) -> Vec<String> {
        self.0.lock().values().cloned().collect()
    }

    /// A `reason` of `None` means that `component` is no longer waiting.
    pub fn set(&self, component: &str, reason: Option<&str>) {
        match reason {
            Some(reason) => self.0.lock().insert(component.to_owned(), secret::redact_secrets(reason).into_owned()),
            None => self.0.lock().remove(component),
        };
    }
}
