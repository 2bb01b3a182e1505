//! The HTTP target: sends records as JSON to a synchronous API.

mod api;
mod digest;
mod dry_run;
mod excerpt;
mod lookup;
mod matcher;
mod request;
mod response;
mod response_form;
mod route;
mod session;
mod status;
mod target;
mod token;
mod variables;

pub use target::HttpTarget;
