//! Limits the load on the sources and on the target.

mod backpressure;
pub mod circuit_breaker;
mod concurrency;
mod load_probe;
pub mod overrides;
mod request_start;
mod request_throttle;
mod row_rate_limiter;
pub mod source_load;
#[cfg(test)]
mod tests;
mod wait_reasons;

pub use load_probe::LoadProbe;
pub use overrides::SettingOverride;
pub use request_start::RequestStart;
pub use request_throttle::RequestThrottle;
pub use row_rate_limiter::get_max_rows_per_query;
pub use wait_reasons::WaitReasons;
