//! Parses and formats the overrides with which `tune` changes a running job's settings.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::suggest_name;

const MAX_CONCURRENCY: f64 = 1024.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum TunableSetting {
    RowRate,
    RequestRate,
    Concurrency,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum OverrideValue {
    /// Uses the job file's value.
    Default,
    /// Behaves as if the job file omitted the setting.
    Unset,
    #[serde(rename = "At")]
    Number(f64),
}

/// One `NAME=VALUE`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SettingOverride {
    #[serde(rename = "knob")]
    pub setting: TunableSetting,
    #[serde(rename = "position")]
    pub value: OverrideValue,
}

impl TunableSetting {
    const ALL: [Self; 3] = [Self::RowRate, Self::RequestRate, Self::Concurrency];

    /// The setting's name in the job file.
    pub fn name(self) -> &'static str {
        match self {
            Self::RowRate => "max_rows_per_second",
            Self::RequestRate => "max_requests_per_second",
            Self::Concurrency => "concurrency",
        }
    }

    fn matches_name(self, name: &str) -> bool {
        let section = if self == Self::RowRate { "source." } else { "target." };
        name.trim_prefix(section) == self.name()
    }

    fn parse_number(self, text: &str) -> Result<OverrideValue, String> {
        let number = text.replace('_', "").parse::<f64>().ok();
        let (number, expected) = match self {
            Self::Concurrency => (
                number.filter(|count| count.fract() == 0.0 && (1.0..=MAX_CONCURRENCY).contains(count)),
                "a whole number from 1 to 1024, `auto` or `default`; to pause, use max_requests_per_second=0",
            ),
            Self::RowRate | Self::RequestRate => (
                number.filter(|rate| *rate == 0.0 || (0.001..=1e9).contains(rate)).map(f64::abs),
                "a number such as 500, 0 to pause, `none` for no limit, or `default` for the job file's",
            ),
        };
        number.map(OverrideValue::Number).ok_or_else(|| format!("`{}` takes {expected}", self.name()))
    }
}

impl FromStr for SettingOverride {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.to_lowercase();
        let (name, value_text) = text.split_once('=').ok_or("write NAME=VALUE with no spaces, as in concurrency=8")?;
        let name = name.trim().replace('-', "_");
        let setting = TunableSetting::ALL.into_iter().find(|setting| setting.matches_name(&name)).ok_or_else(|| {
            let hint =
                suggest_name(name.rsplit('.').next().unwrap_or(&name), TunableSetting::ALL.map(TunableSetting::name));
            format!("`{name}` cannot be changed while a job runs{hint}")
        })?;
        let value = match value_text.trim().trim_matches('"') {
            "default" => OverrideValue::Default,
            "none" | "auto" | "off" | "unlimited" => OverrideValue::Unset,
            number => setting.parse_number(number)?,
        };
        Ok(Self { setting, value })
    }
}

impl std::fmt::Display for SettingOverride {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let name = self.setting.name();
        match self.value {
            OverrideValue::Default => write!(formatter, "{name}=default"),
            OverrideValue::Unset if self.setting == TunableSetting::Concurrency => write!(formatter, "{name}=auto"),
            OverrideValue::Unset => write!(formatter, "{name}=none"),
            OverrideValue::Number(number) => write!(formatter, "{name}={number}"),
        }
    }
}
