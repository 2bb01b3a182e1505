//! The custom filters: those that minijinja lacks, and those whose minijinja version would lose digits or NULLs.
//!
//! No error message includes the input value: messages go to the ledger and the log, and values may be personal data.

mod basic;
mod bytes;
mod call;
mod charset;
mod definition;
mod php;
mod routing;
mod text;
mod time;

pub use charset::Charset;
pub use definition::{Filter, FilterCall};

pub fn list_filters() -> impl Iterator<Item = &'static Filter> {
    [basic::FILTERS, bytes::FILTERS, php::FILTERS, routing::FILTERS, text::FILTERS, time::FILTERS].into_iter().flatten()
}

pub fn find_filter(name: &str) -> Option<&'static Filter> {
    list_filters().find(|filter| filter.name == name)
}
