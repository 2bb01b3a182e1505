//! The DynamoDB target, tested against dynalite with fake credentials and loopback access only.

mod conflicts;
mod credentials;
mod faults;
mod items;
