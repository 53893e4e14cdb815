//! Requests to URLs that callers choose.

mod address;
mod fetch;

pub use fetch::{Fetcher, without_secrets};
