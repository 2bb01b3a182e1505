//! Every test that drives the real binary, linked as one program so that they share their servers.

mod association;
mod auth;
mod cases;
mod crash;
mod doubt;
mod examples;
mod identity;
mod inspect;
mod job_file;
mod layers;
mod lookup;
mod outages;
mod pace;
mod records;
mod refusals;
mod replies;
mod resume;
mod retry;
mod run;
mod secrets;
mod signals;
mod source;
mod spreadsheets;
mod state;
mod support;
mod transport;
