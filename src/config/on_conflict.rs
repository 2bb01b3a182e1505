//! The `on_conflict` setting of the MySQL and DynamoDB targets.

use super::setting::Section;
use crate::error::Result;

/// What to do when the target holds a different record under the same key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OnConflict {
    #[default]
    Fail,
    Keep,
    Update,
}

impl OnConflict {
    pub(super) fn parse(section: &Section<'_>) -> Result<Self> {
        let choices = [("fail", Self::Fail), ("keep", Self::Keep), ("update", Self::Update)];
        Ok(section.parse_optional("on_conflict", |setting| setting.parse_choice(&choices))?.unwrap_or_default())
    }
}
